"""Move data between the devices that split a row's tokens (context parallelism).

Every device along `TOKEN_AXES` has the row's integers whole, and a part of its hidden states. Most
of a layer works on each token alone. Around attention or a delta net, an all-to-all trades that
part of all heads for the whole row of some heads, as in DeepSpeed-Ulysses. So the kernel sees what
it would see on one device. Where the row is not split, these functions move nothing.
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


def _cp_size() -> int:
    return lax.axis_size(TOKEN_AXES)


def _padded(x: Array, axis: int) -> Array:
    """Pad `axis` with zeros at its end, so that the devices divide it."""
    padding = [(0, 0)] * x.ndim
    padding[axis] = (0, -x.shape[axis] % _cp_size())
    return jnp.pad(x, padding)


def local_part(x: Array, axis: int = 1) -> Array:
    """Return this device's slice of an array that all have whole, such as ids or a head's bias."""
    if _cp_size() == 1:
        return x
    x = _padded(x, axis)
    size = x.shape[axis] // _cp_size()
    return lax.dynamic_slice_in_dim(x, lax.axis_index(TOKEN_AXES) * size, size, axis)


def joined(
    x: Shaped[Array, "rows local_length ..."], length: int
) -> Shaped[Array, "rows length ..."]:
    """Gather the slices of all devices along the row, which undoes `local_part`."""
    if _cp_size() == 1:
        return x
    return lax.all_gather(x, TOKEN_AXES, axis=1, tiled=True)[:, :length]


def split_by_heads(
    x: Float[Array, "rows local_length heads ..."], length: int
) -> Float[Array, "rows length local_heads ..."]:
    """Trade this device's tokens of all heads for all tokens of its own heads."""
    if _cp_size() == 1:
        return x
    return lax.all_to_all(x, TOKEN_AXES, 2, 1, tiled=True)[:, :length]


def split_by_tokens(
    x: Float[Array, "rows length local_heads ..."],
) -> Float[Array, "rows local_length heads ..."]:
    """Trade all tokens of this device's heads for its own tokens of all heads."""
    if _cp_size() == 1:
        return x
    return lax.all_to_all(_padded(x, 1), TOKEN_AXES, 1, 2, tiled=True)


def split_attention(
    q: Float[Array, "rows local_length heads head_dim"],
    k: Float[Array, "rows local_length kv_heads head_dim"],
    v: Float[Array, "rows local_length kv_heads head_dim"],
    positions: Tokens,
    subtree_end: Tokens,
    **options: Any,
) -> Float[Array, "rows local_length heads head_dim"]:
    """Compute `tree_attention` on a split row. Pass the `local_part` of any per-head option."""
    copies = _cp_size() // math.gcd(_cp_size(), k.shape[2])
    if copies > 1:  # So that each device gets whole KV heads, and those that its queries use.
        k, v = (jnp.repeat(x, copies, axis=2) for x in (k, v))
    q, k, v = (split_by_heads(x, positions.shape[1]) for x in (q, k, v))
    return split_by_tokens(tree_attention(q, k, v, positions, subtree_end, **options))


def states_at(
    hidden: Float[Array, "rows local_length hidden"], nodes: Int[Array, "rows reads"]
) -> Float[Array, "rows local_reads hidden"]:
    """Return the hidden states at `local_part(nodes)`, from whichever devices have them."""
    local_length, width = hidden.shape[1:]
    if _cp_size() == 1:
        return _take(hidden, nodes)
    if nodes.shape[1] > local_length:
        # These are too many states for one device to hold, unless it has only some features.
        some_features = split_by_heads(_padded(hidden, 2), local_length * _cp_size())
        return split_by_tokens(_take(some_features, nodes))[..., :width]
    nodes = _padded(nodes, 1) - lax.axis_index(TOKEN_AXES) * local_length
    is_local = (nodes >= 0) & (nodes < local_length)
    states = jnp.where(is_local[..., None], _take(hidden, nodes.clip(0, local_length - 1)), 0)
    return lax.psum_scatter(states, TOKEN_AXES, scatter_dimension=1, tiled=True)


def _take(hidden: Array, nodes: Array) -> Array:
    states = jnp.take_along_axis(hidden, nodes[..., None], axis=1, mode="promise_in_bounds")
    return jax.vmap(taken_at)(states, nodes)
