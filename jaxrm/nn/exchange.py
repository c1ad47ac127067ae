"""A row whose tokens are split over `TOKEN_AXES`, and all that has to move because of it.

Every device has the row's integers whole, and a stretch of its hidden states. Most of a layer works
on each token alone. A mixer trades that stretch of all heads for the whole row of some heads, so
its kernel sees what it would see on one device. Where the row is not split, nothing here acts.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from jaxrm.nn.ancestors import Tokens
from jaxrm.nn.attention import tree_attention
from jaxrm.nn.repeats import taken_at
from jaxrm.parallel.sharding import TOKEN_AXES


def _parts() -> int:
    return lax.axis_size(TOKEN_AXES)


def _padded(x: Array, axis: int) -> Array:
    """With zeros at the end of `axis`, so that the devices divide it."""
    padding = [(0, 0)] * x.ndim
    padding[axis] = (0, -x.shape[axis] % _parts())
    return jnp.pad(x, padding)


def own_part(x: Array, axis: int = 1) -> Array:
    """This device's stretch of what all have whole: a row's tokens, or a weight's heads."""
    if _parts() == 1:
        return x
    x = _padded(x, axis)
    size = x.shape[axis] // _parts()
    return lax.dynamic_slice_in_dim(x, lax.axis_index(TOKEN_AXES) * size, size, axis)


def joined(x: Shaped[Array, "rows own ..."], length: int) -> Shaped[Array, "rows length ..."]:
    """Undoes `own_part`."""
    if _parts() == 1:
        return x
    return lax.all_gather(x, TOKEN_AXES, axis=1, tiled=True)[:, :length]


def by_heads(
    x: Float[Array, "rows own heads ..."], length: int
) -> Float[Array, "rows length own_heads ..."]:
    if _parts() == 1:
        return x
    return lax.all_to_all(x, TOKEN_AXES, 2, 1, tiled=True)[:, :length]


def by_tokens(x: Float[Array, "rows length own_heads ..."]) -> Float[Array, "rows own heads ..."]:
    if _parts() == 1:
        return x
    return lax.all_to_all(_padded(x, 1), TOKEN_AXES, 1, 2, tiled=True)


def split_attention(
    q: Float[Array, "rows own heads head_dim"],
    k: Float[Array, "rows own kv_heads head_dim"],
    v: Float[Array, "rows own kv_heads head_dim"],
    positions: Tokens,
    subtree_end: Tokens,
    **options: Any,
) -> Float[Array, "rows own heads head_dim"]:
    """`tree_attention`. An option with an entry for each head needs `own_part` first."""
    copies = _parts() // math.gcd(_parts(), k.shape[2])
    if copies > 1:  # So that each device gets whole KV heads, and those that its queries use.
        k, v = (jnp.repeat(x, copies, axis=2) for x in (k, v))
    q, k, v = (by_heads(x, positions.shape[1]) for x in (q, k, v))
    return by_tokens(tree_attention(q, k, v, positions, subtree_end, **options))


def states_at(
    hidden: Float[Array, "rows own hidden"], nodes: Int[Array, "rows reads"]
) -> Float[Array, "rows own_reads hidden"]:
    """The states at `own_part(nodes)`, from whichever devices have them."""
    own, width = hidden.shape[1:]
    if _parts() == 1:
        return _take(hidden, nodes)
    if nodes.shape[1] > own:  # Too many for one device to hold, unless it has only some features.
        some_features = by_heads(_padded(hidden, 2), own * _parts())
        return by_tokens(_take(some_features, nodes))[..., :width]
    nodes = _padded(nodes, 1) - lax.axis_index(TOKEN_AXES) * own
    held = (nodes >= 0) & (nodes < own)
    found = jnp.where(held[..., None], _take(hidden, nodes.clip(0, own - 1)), 0)
    return lax.psum_scatter(found, TOKEN_AXES, scatter_dimension=1, tiled=True)


def _take(hidden: Array, nodes: Array) -> Array:
    states = jnp.take_along_axis(hidden, nodes[..., None], axis=1, mode="promise_in_bounds")
    return jax.vmap(taken_at)(states, nodes)
