"""Attention over a row of token trees: one function, on any of three paths."""

from typing import Literal

from jaxtyping import Array, Float, Int

from jaxrm.nn.attention.cudnn import fused_attention
from jaxrm.nn.attention.pallas import kernel_attention
from jaxrm.nn.attention.portable import blockwise_attention

AttentionPath = Literal["portable", "cudnn", "pallas"]


def tree_attention(
    q: Float[Array, "rows length heads head_dim"],
    k: Float[Array, "rows length kv_heads head_dim"],
    v: Float[Array, "rows length kv_heads head_dim"],
    positions: Int[Array, "rows length"],
    subtree_end: Int[Array, "rows length"],
    *,
    scale: float,
    window: Int[Array, ""] | None,
    soft_cap: float | None,
    path: AttentionPath,
) -> Float[Array, "rows length heads head_dim"]:
    """Each token attends to itself and its ancestors. `Execution` says by which path."""
    if path == "cudnn":
        if soft_cap is not None:
            raise ValueError("cuDNN has no soft cap.")
        return fused_attention(q, k, v, positions, subtree_end, scale=scale, window=window)
    attend = {"portable": blockwise_attention, "pallas": kernel_attention}[path]
    return attend(q, k, v, positions, subtree_end, scale=scale, window=window, soft_cap=soft_cap)
