"""AdamW with clipping, a guard against non-finite gradients, and float16's loss scale."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrm.config.run import OptimConfig
from jaxrm.parallel.sharding import Slot

Arrays = dict[str, jax.Array]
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


class State(NamedTuple):
    """All that a step changes. The three trees have the same names: the weights that train."""

    weights: Arrays
    mean: Arrays
    mean_square: Arrays
    counters: Counters


def apply_update(
    state: State,
    gradients: Arrays,
    norm: jax.Array,
    rates: Arrays,
    config: OptimConfig,
    slots: Mapping[str, Slot],
    scales_loss: bool,
) -> State:
    """`gradients` still carry the loss scale, and `norm` is their global norm without it.

    If that is not finite, only the loss scale changes.
    """
    shrink = jnp.minimum(config.clip / (norm + 1e-6), 1) if config.clip else 1
    gradients = optax.tree.scale(shrink / state.counters.loss_scale, gradients)
    finite, count = jnp.isfinite(norm), state.counters.updates + 1
    moments = (
        optax.tree.update_moment(gradients, state.mean, config.beta1, 1),
        optax.tree.update_moment(gradients, state.mean_square, config.beta2, 2),
    )
    mean, mean_square = optax.tree.where(finite, moments, (state.mean, state.mean_square))

    def move(weights: Arrays, mean: Arrays, mean_square: Arrays) -> Arrays:
        mean = optax.tree.bias_correction(mean, config.beta1, count)
        mean_square = optax.tree.bias_correction(mean_square, config.beta2, count)
        moved = {}
        for name, weight in weights.items():
            direction = mean[name] / (jnp.sqrt(mean_square[name]) + config.eps)
            decay = config.weight_decay * slots[name].decays
            moved[name] = weight - rates[name] * (direction + decay * weight)
        return moved

    # The branch also keeps XLA from fusing the two stages, for which it would copy both moments.
    weights = jax.lax.cond(
        finite, move, lambda weights, *_: weights, state.weights, mean, mean_square
    )
    return State(weights, mean, mean_square, _count(state.counters, finite, scales_loss))


def _count(counters: Counters, finite: jax.Array, scales_loss: bool) -> Counters:
    streak = jnp.where(finite, counters.finite_streak + 1, 0)
    scale = counters.loss_scale
    if scales_loss:
        grown = jnp.where(streak % GROWTH_INTERVAL == 0, scale * 2, scale)
        scale = jnp.where(finite, grown, jnp.maximum(scale / 2, 1))
    return Counters(counters.updates + finite, scale, streak)
