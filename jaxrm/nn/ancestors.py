"""A token's parent in a row of trees, and a convolution along the path to the token."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxrm.nn.repeats import taken_at

Tokens = Int[Array, "rows length"]
"""An integer for each slot of a device's rows."""


@jax.vmap
def parents_of(positions: Tokens, subtree_end: Tokens) -> Tokens:
    """-1 for a root.

    A first child follows its parent. Any other has the parent of the last token at its depth.
    """
    slots = jnp.arange(len(positions))
    by_depth = jnp.argsort(positions, stable=True)
    is_first = (jnp.roll(subtree_end, 1) > slots)[by_depth]
    first_sibling = by_depth[lax.cummax(jnp.where(is_first, slots, 0))]
    parents = jnp.zeros_like(slots).at[by_depth].set(first_sibling - 1, unique_indices=True)
    return jnp.where(positions > 0, parents, -1)


def path_ends(
    x: Float[Array, "slots channels"],
    parents: Tokens,
    tokens: Int[Array, "rows tokens"],
    count: int,
) -> list[Float[Array, "all_tokens channels"]]:
    """`x` at the last `count` tokens of the paths to `tokens`, oldest first; 0 above a root.

    It has one row after another: with three axes, XLA's CPU backend is slow to sum over tokens.
    """
    rows, length = parents.shape
    found = []
    for _ in range(count):
        there, at = tokens >= 0, jnp.maximum(tokens, 0)
        slots = (at + length * jnp.arange(rows)[:, None]).ravel()
        values = taken_at(x.at[slots].get(mode="promise_in_bounds"), slots)
        found.append(jnp.where(there.reshape(-1, 1), values, 0))
        tokens = jnp.where(there, jnp.take_along_axis(parents, at, axis=1), -1)
    return found[::-1]
