"""The base of the losses on pairs and rankings."""

import math

import jax.numpy as jnp
from jaxtyping import Array

from jaxrm.objectives.base import Objective, Values

LONG_RANKING = 64
"""Evaluation holds all the pairs of a ranking at once only up to so many texts."""


class Preference(Objective):
    """A loss on ranked texts, which reports an accuracy over the pairs that have a winner.

    A pair with equal scores counts as half right, and in `ties`.
    """

    kinds = ("preference",)

    @staticmethod
    def verdicts(lead: Array, decided: Array) -> Values:
        """Return the terms of the accuracy, from the winner's `lead` and the pair's weight."""
        return {
            "accuracy": decided * (jnp.sign(lead) + 1) / 2,
            "ties": decided * (lead == 0),
            "decided": decided,
        }

    def derive(self, metrics: dict[str, float]) -> dict[str, float]:
        metrics = dict(metrics)
        decided = metrics.pop("decided") or math.nan
        return metrics | {name: metrics[name] / decided for name in ("accuracy", "ties")}
