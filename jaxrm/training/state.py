"""All that a step changes: the weights, the optimizer's state, and float16's loss scale."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

INITIAL_LOSS_SCALE = 2.0**14
GROWTH_INTERVAL = 2000
"""The loss scale doubles after this many finite steps, and halves at each that is not."""


class Counters(NamedTuple):
    updates: jax.Array
    loss_scale: jax.Array
    finite_streak: jax.Array

    @staticmethod
    def initial(dtype: np.dtype) -> dict[str, float]:
        scale = INITIAL_LOSS_SCALE if dtype == jnp.float16 else 1.0
        return {"updates": 0, "loss_scale": scale, "finite_streak": 0}

    def advanced(self, finite: jax.Array, scales_loss: bool) -> "Counters":
        streak, scale = jnp.where(finite, self.finite_streak + 1, 0), self.loss_scale
        if scales_loss:
            grown = jnp.where(streak % GROWTH_INTERVAL == 0, scale * 2, scale)
            scale = jnp.where(finite, grown, jnp.maximum(scale / 2, 1))
        return Counters(self.updates + finite, scale, streak)


class State(NamedTuple):
    weights: dict[str, jax.Array]
    """Those that train."""
    optimizer: dict[str, jax.Array]
    counters: Counters
