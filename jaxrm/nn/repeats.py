"""Make scatter-adds with repeated indices deterministic.

A GPU scatters with atomics, so the values for one index are added in no fixed order. If they are
first summed into one of them, the others are exact zeros and the order no longer matters.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxrm.nn import target

_BLOCK = 64
"""The number of values, sorted by index, that one matmul sums."""


def merge_repeats(values: Float[Array, "..."], indices: Int[Array, "..."]) -> Array:
    """Give the first value of each index the sum of all its values, and make the others zero.

    The leading axes of `values` are those of `indices`. A CPU scatters in order, so there the
    values stay as they are.
    """
    count = indices.size
    if target.on_cpu() or count == 1:
        return values
    size = min(_BLOCK, count)
    sorted_indices, order = lax.sort_key_val(indices.ravel(), jnp.arange(count))
    sorted_indices = jnp.pad(sorted_indices, (0, -count % size), mode="edge").reshape(-1, size)
    rows = values.reshape(count, -1).at[order].get(mode="promise_in_bounds", unique_indices=True)
    rows = jnp.pad(rows, ((0, -count % size), (0, 0))).reshape(*sorted_indices.shape, -1)
    in_block = _sum_where(sorted_indices[:, :, None] == sorted_indices[:, None], rows)
    # An index that goes on past its block's end is the first one of each later block that has it.
    firsts, lasts = sorted_indices[:, 0], sorted_indices[:, -1]
    continues = jnp.append(lasts[:-1] == firsts[1:], False)[:, None]
    later = merge_repeats(jnp.where(continues, jnp.roll(in_block[:, 0], -1, axis=0), 0), lasts)
    sums = in_block + jnp.where((sorted_indices == lasts[:, None])[..., None], later[:, None], 0)
    is_first = jnp.diff(sorted_indices.ravel(), prepend=firsts[0] - 1) != 0
    merged = jnp.where(is_first[:, None], sums.reshape(is_first.size, -1), 0)
    inverse_order = jnp.zeros_like(order).at[order].set(jnp.arange(count), unique_indices=True)
    merged = merged.at[inverse_order].get(mode="promise_in_bounds", unique_indices=True)
    return merged.astype(values.dtype).reshape(values.shape)


def _sum_where(mask: Array, rows: Array) -> Array:
    ones = mask.astype(rows.dtype)
    return jnp.matmul(ones, rows, precision="highest", preferred_element_type=jnp.float32)


def taken_at(values: Float[Array, "..."], indices: Int[Array, "..."]) -> Array:
    """Return `values`, which were gathered at `indices`, with a deterministic gradient."""
    return values if target.on_cpu() else _taken_at(values, indices)


@jax.custom_vjp
def _taken_at(values: Array, indices: Array) -> Array:
    return values


_taken_at.defvjp(
    lambda values, indices: (values, indices),
    lambda indices, cotangent: (merge_repeats(cotangent, indices), None),
)
