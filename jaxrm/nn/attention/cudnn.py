"""Compute tree attention with cuDNN, which takes the trees as a dense mask."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrm.nn.attention.portable import visible

MAX_ROW_LENGTH = 4096
"""The longest row for cuDNN. It skips only what lies after a query, so its cost is quadratic."""

TILE = 128


def attend(
    q: Float[Array, "rows length heads head_dim"],
    k: Float[Array, "rows length kv_heads head_dim"],
    v: Float[Array, "rows length kv_heads head_dim"],
    positions: Int[Array, "rows length"],
    subtree_end: Int[Array, "rows length"],
    *,
    scale: float,
    window: Int[Array, ""] | None,
    soft_cap: float | None,
    sinks: Float[Array, " heads"] | None = None,
) -> Float[Array, "rows length heads head_dim"]:
    """Attend from each token to its ancestors, through `jax.nn.dot_product_attention`."""
    if soft_cap is not None or sinks is not None:
        raise ValueError("cuDNN has no soft cap and no sinks.")
    index = jnp.arange(q.shape[1])
    pairs = positions[:, :, None], positions[:, None, :]
    mask = visible(index[:, None], index, subtree_end[:, None, :], *pairs, window)
    # Ancestors come first in a row. Told so, cuDNN skips the half of the mask that is all false.
    return jax.nn.dot_product_attention(
        q, k, v, mask=mask[:, None], scale=scale, is_causal=True, implementation="cudnn"
    )
