"""Squared error between the last token's raw scores and the text's labels."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxrm.objectives.base import Values
from jaxrm.objectives.labelled import Labelled

TOLERANCE = 0.1
"""A score that is this close to its label, once clipped to [0, 1], counts as accurate."""


class Regression(Labelled):
    """The mean squared error of each label."""

    name = "regression"
    scale = "value"

    def label_values(self, score: Array, label: Array, outputs: int) -> Values:
        values = {"loss": jnp.square(score - label)}
        if outputs == 1:  # Attributes have scales of their own.
            values["accuracy"] = is_near(score, label)
        return values


def is_near(score: Array, label: Array) -> Array:
    """Return whether a score counts as accurate."""
    return jnp.abs(score.clip(0, 1) - label) <= TOLERANCE
