"""Tree attention through cuDNN, and the cases in which that is right."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrm.nn.attention.portable import visible
from jaxrm.parallel.runtime import Hardware

MAX_ROW_LENGTH = 4096
"""cuDNN takes the tree as a dense mask and skips nothing, so its cost is quadratic in the row."""

TILE = 128


def why_not_fused(
    hardware: Hardware, dtype: np.dtype, head_dim: int, soft_cap: float | None
) -> str | None:
    """What rules cuDNN out even for short rows, or None."""
    if hardware.capability < 8:
        return "cuDNN needs an NVIDIA GPU, Ampere or later"
    if dtype != jnp.bfloat16:
        # In float16 it masks by adding -32,768, and real attention logits are larger than that.
        return f"cuDNN masks exactly only in bfloat16, not in {dtype.name}"
    if soft_cap is not None:
        return "cuDNN has no soft cap"
    widest = 256 if hardware.capability >= 9 else 128
    if head_dim % 8 or head_dim > widest:
        return f"cuDNN needs a head size that is a multiple of 8 up to {widest}, not {head_dim}"
    return None


def fused_attention(
    q: Float[Array, "rows length heads head_dim"],
    k: Float[Array, "rows length kv_heads head_dim"],
    v: Float[Array, "rows length kv_heads head_dim"],
    positions: Int[Array, "rows length"],
    subtree_end: Int[Array, "rows length"],
    *,
    scale: float,
    window: Int[Array, ""] | None,
) -> Float[Array, "rows length heads head_dim"]:
    index = jnp.arange(q.shape[1])
    pairs = positions[:, :, None], positions[:, None, :]
    mask = visible(index[:, None], index, subtree_end[:, None, :], *pairs, window)
    return jax.nn.dot_product_attention(
        q, k, v, mask=mask[:, None], scale=scale, implementation="cudnn"
    )
