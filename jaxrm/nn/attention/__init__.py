"""Compute attention over a row of token trees, with any backend of `backends.BACKENDS`."""

from jaxtyping import Array, Float, Int

from jaxrm.nn.attention.backends import BACKENDS, AttentionChoice, BackendName, Requirements

__all__ = ["AttentionChoice", "BackendName", "Requirements", "tree_attention"]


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
    backend: BackendName,
    sinks: Float[Array, " heads"] | None = None,
) -> Float[Array, "rows length heads head_dim"]:
    """Attend from each token to itself and its ancestors, with the backend that `backend` names.

    An attention sink is one more logit in each softmax of its head. It has no value, scale or cap.
    """
    return BACKENDS[backend].load()(
        q, k, v, positions, subtree_end, scale=scale, window=window, soft_cap=soft_cap, sinks=sinks
    )
