"""These functions sample one token from logits, with a temperature, top-k and top-p."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from jaxrm.sampling.settings import SamplingParams

Logits = Float[Array, " vocab"]

_DIGIT_BITS = 2
"""How many of a cutoff's 32 bits one pass over the vocabulary finds."""
_SMALLEST_TOP_P = float(jnp.finfo(jnp.float32).tiny)
"""A lower top-p would round to 0, and keep no token."""


def pick(
    sampling: SamplingParams, step: Any, logits: Logits, key: UInt32[Array, "2"]
) -> Int[Array, ""]:
    """Return the token that a sample with this `key` draws at this `step`."""
    if not sampling.temperature:
        return logits.argmax()
    key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), step)
    return jax.random.categorical(key, filtered(sampling, logits))


def filtered(sampling: SamplingParams, logits: Logits) -> Logits:
    """Apply the temperature, top-k and top-p in turn. A token tied with a kept one is kept too."""
    logits /= sampling.temperature
    if 0 < sampling.top_k < len(logits):
        lowest = _cutoff(logits, lambda kept: kept.sum() >= sampling.top_k)
        logits = jnp.where(logits < lowest, -jnp.inf, logits)
    if sampling.top_p < 1:
        probs = jax.nn.softmax(logits)
        top_p = max(sampling.top_p, _SMALLEST_TOP_P)
        lowest = _cutoff(probs, lambda kept: jnp.where(kept, probs, 0).sum() >= top_p)
        logits = jnp.where(probs < lowest, -jnp.inf, logits)
    return logits


def _cutoff(values: Float[Array, " vocab"], is_enough: Callable[[Array], Array]) -> Array:
    """Return the highest cutoff for which the mask `values >= cutoff` is enough, or else NaN.

    This is a radix search. It only reads the values, so it is much cheaper than a sort.
    """

    def next_digit(place: Array, rank: Array) -> Array:
        unit = jnp.uint32(1 << (32 - _DIGIT_BITS)) >> jnp.uint32(place * _DIGIT_BITS)
        cutoffs = (_float_of_rank(rank + digit * unit) for digit in range(1, 1 << _DIGIT_BITS))
        return rank + unit * sum(jnp.uint32(is_enough(values >= cutoff)) for cutoff in cutoffs)

    return _float_of_rank(lax.fori_loop(0, 32 // _DIGIT_BITS, next_digit, jnp.uint32(0)))


def _float_of_rank(rank: UInt32[Array, ""]) -> Float[Array, ""]:
    """Return the float32 that has this place when all are in rising order, with NaN at each end."""
    sign = jnp.uint32(1 << 31)
    return lax.bitcast_convert_type(jnp.where(rank >= sign, rank ^ sign, ~rank), jnp.float32)
