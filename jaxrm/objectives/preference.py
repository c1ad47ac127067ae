"""What the losses on pairs and rankings have in common: their accuracy."""

import math

import jax.numpy as jnp
from jaxtyping import Array

from jaxrm.objectives.base import Objective, Values

LONG_RANKING = 64
"""Evaluation holds all the pairs of a ranking at once only up to so many texts."""


class Preference(Objective):
    """Accuracy is over the pairs that have a winner. Equal scores count half, and as `ties`."""

    kinds = ("preference",)

    @staticmethod
    def verdicts(lead: Array, decided: Array) -> Values:
        """`lead` is the winner's, and `decided` the weight of a pair that has one."""
        return {
            "accuracy": decided * (jnp.sign(lead) + 1) / 2,
            "ties": decided * (lead == 0),
            "decided": decided,
        }

    def derive(self, metrics: dict[str, float]) -> dict[str, float]:
        metrics = dict(metrics)
        decided = metrics.pop("decided") or math.nan
        return metrics | {name: metrics[name] / decided for name in ("accuracy", "ties")}
