"""Compute tree attention in plain JAX, a block of queries at a time.

Both passes work as FlashAttention's do, so memory is linear in the row's length. A block of queries
visits only the key blocks that it may see. Those depend on the trees in the row, so the loop has a
dynamic trip count, and the backward pass is written by hand.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from jaxrm.nn import target

# A CPU wants a tile of logits to stay in its cache; an accelerator wants few, large kernels.
CPU_BLOCK = 128
ACCELERATOR_BLOCK = 1024


def visible(
    query_index: Int[Array, "..."],
    key_index: Int[Array, "..."],
    key_subtree_end: Int[Array, "..."],
    query_positions: Int[Array, "..."],
    key_positions: Int[Array, "..."],
    window: Int[Array, ""] | None,
) -> Bool[Array, "..."]:
    """Return whether a key is the query or one of its ancestors, inside the window.

    The arguments broadcast.
    """
    ancestor = (key_index <= query_index) & (query_index < key_subtree_end)
    return ancestor if window is None else ancestor & (query_positions - key_positions < window)


def apply_sinks(
    out: Float[Array, "rows length heads head_dim"],
    lse: Float[Array, "rows length heads"],
    sinks: Float[Array, " heads"],
) -> Float[Array, "rows length heads head_dim"]:
    """Scale `out` down by the share of each softmax that its head's sink takes."""
    kept = jax.nn.sigmoid(lse - sinks.astype(jnp.float32))
    return (out * kept[..., None]).astype(out.dtype)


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
    """Attend from each token to its ancestors, with logits and softmax in float32.

    What the backward pass needs of the forward pass is named "attention", for remat policies.
    """
    rows, length, heads, head_dim = q.shape
    kv_heads = k.shape[2]
    on_cpu = target.on_cpu()
    block = math.gcd(length, CPU_BLOCK) if on_cpu else min(length, ACCELERATOR_BLOCK)
    dtype = jnp.float32 if on_cpu else q.dtype  # A CPU would widen a tile at each use.
    padded = length + -length % block

    def pad(x: Array) -> Array:
        return jnp.pad(x, [(0, 0), (0, padded - length), *[(0, 0)] * (x.ndim - 2)])

    def to_blocks(x: Array) -> Array:
        """Cut `x` into blocks, with a KV head's query heads side by side for one tall matmul."""
        shape = (rows * padded // block, block, kv_heads, -1, head_dim)
        return pad(jnp.asarray(x, dtype)).reshape(shape).transpose(0, 2, 3, 1, 4)

    # A slot that pads the last block sees only itself.
    block_mask = _block_mask(
        pad(positions), pad(subtree_end).clip(jnp.arange(padded) + 1), window, block
    )
    keys, values = to_blocks(k)[:, :, 0], to_blocks(v)[:, :, 0]
    out, lse = _attend(to_blocks(q), keys, values, block_mask, scale, soft_cap)
    out = out.transpose(0, 3, 1, 2, 4).reshape(rows, padded, heads, head_dim)
    if sinks is not None:
        out = apply_sinks(out, lse.transpose(0, 3, 1, 2).reshape(rows, padded, heads), sinks)
    return out[:, :length].astype(q.dtype)


Queries = Float[Array, "blocks kv_heads group block head_dim"]
Keys = Float[Array, "blocks kv_heads block head_dim"]
PerQuery = Float[Array, "blocks kv_heads group block"]
Tile = Float[Array, "kv_heads group block block"]


class _BlockMask(NamedTuple):
    """This holds the inputs of the mask, cut into blocks that are numbered across rows."""

    slots: Int[Array, "blocks block"]
    positions: Int[Array, "blocks block"]
    subtree_end: Int[Array, "blocks block"]
    window: Int[Array, ""] | None
    block_starts: Int[Array, " blocks_per_row"]
    max_positions: Int[Array, "rows blocks_per_row"]
    max_ends: Int[Array, "rows blocks_per_row"]

    def key_blocks(self, i: Array) -> tuple[Int[Array, " blocks_per_row"], Int[Array, ""]]:
        """Return the key blocks that block `i` may see, nearest first, and their number.

        The rest of the list is filler.
        """
        count = len(self.block_starts)
        row = i // count
        # A pair of blocks is skipped if even its most favourable query and key are masked.
        nearest = self.positions[i].min(), self.max_positions[row], self.window
        nonempty = visible(self.slots[i, 0], self.block_starts, self.max_ends[row], *nearest)
        return -jnp.sort(jnp.where(nonempty, -row * count - jnp.arange(count), 1)), nonempty.sum()

    def mask(self, i: Array, j: Array) -> Bool[Array, "block block"]:
        index, positions = self.slots[i][:, None], self.positions[i][:, None]
        return visible(
            index, self.slots[j], self.subtree_end[j], positions, self.positions[j], self.window
        )


def _block_mask(
    positions: Array, subtree_end: Array, window: Array | None, block: int
) -> _BlockMask:
    rows, length = positions.shape
    count = length // block
    positions = jnp.asarray(positions).reshape(rows, count, block)
    subtree_end = jnp.asarray(subtree_end).reshape(rows, count, block)
    return _BlockMask(
        slots=jnp.tile(jnp.arange(length), rows).reshape(-1, block),
        positions=positions.reshape(-1, block),
        subtree_end=subtree_end.reshape(-1, block),
        window=window,
        block_starts=jnp.arange(count) * block,
        max_positions=positions.max(-1),
        max_ends=subtree_end.max(-1),
    )


def _matmul(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)


def _logits(q: Array, k: Array, scale: float, soft_cap: float | None) -> Tile:
    logits = _matmul("hgqd,hkd->hgqk", q, k) * scale
    return logits if soft_cap is None else soft_cap * jnp.tanh(logits / soft_cap)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _attend(
    q: Queries, k: Keys, v: Keys, block_mask: _BlockMask, scale: float, soft_cap: float | None
) -> tuple[Queries, PerQuery]:
    """Return the output and the log-sum-exp of each query's logits."""
    return _forward(q, k, v, block_mask, scale, soft_cap)[0]


# The log-sum-exp is kept as its two terms, the largest logit and the sum below it: added up in
# float32 they would lose the sum where logits reach 100,000, as Pythia's do.
Residuals = tuple[Queries, Keys, Keys, _BlockMask, Queries, PerQuery, PerQuery]


def _forward(
    q: Queries, k: Keys, v: Keys, block_mask: _BlockMask, scale: float, soft_cap: float | None
) -> tuple[tuple[Queries, PerQuery], Residuals]:
    """Compute the output with an online softmax, and save what the backward pass needs."""

    def query_block(i: Array) -> tuple[Array, Array, Array]:
        # Without the barrier, JAX hoists the lists out of the layers' scan, and keeps them all.
        i, queries = lax.optimization_barrier((i, q[i]))
        key_blocks, count = block_mask.key_blocks(i)

        def key_block(n: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            out, row_max, row_sum = carry
            j = key_blocks[n]
            logits = jnp.where(
                block_mask.mask(i, j), _logits(queries, k[j], scale, soft_cap), -jnp.inf
            )
            # Finite from the first block on: that is the diagonal, where a query sees itself.
            new_max = jnp.maximum(row_max, logits.max(-1))
            probs = jnp.exp(logits - new_max[..., None])
            rescale = jnp.exp(row_max - new_max)
            out = out * rescale[..., None] + _matmul("hgqk,hkd->hgqd", probs.astype(v.dtype), v[j])
            return out, new_max, row_sum * rescale + probs.sum(-1)

        zeros = jnp.zeros(queries.shape[:-1], jnp.float32)
        start = jnp.zeros(queries.shape, jnp.float32), zeros - jnp.inf, zeros
        out, row_max, row_sum = lax.fori_loop(0, count, key_block, start)
        return (out / row_sum[..., None]).astype(q.dtype), row_max, row_sum

    results = lax.map(query_block, jnp.arange(len(q)))
    out, row_max, row_sum = (checkpoint_name(x, "attention") for x in results)
    return (out, row_max + jnp.log(row_sum)), (q, k, v, block_mask, out, row_max, row_sum)


def _backward(
    scale: float, soft_cap: float | None, residuals: Residuals, cotangents: tuple[Queries, PerQuery]
) -> tuple[Queries, Keys, Keys, None]:
    """Compute `dq`, `dk` and `dv`, recomputing each tile of probabilities."""
    q, k, v, block_mask, out, row_max, row_sum = residuals
    d_out, d_lse = cotangents
    deltas = (d_out.astype(jnp.float32) * out).sum(-1) - d_lse

    def query_block(d_kv: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], Array]:
        queries, d_block = q[i], d_out[i]
        key_blocks, count = block_mask.key_blocks(i)
        queries_t, d_block_t = (x.transpose(0, 3, 1, 2) for x in (queries, d_block))
        shift = row_max[i][..., None]
        inv_sum = 1 / row_sum[i][..., None]
        delta = deltas[i][..., None]

        def key_block(n: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            d_queries, d_k, d_v = carry
            j = key_blocks[n]
            logits = _logits(queries, k[j], scale, soft_cap)
            probs = jnp.where(block_mask.mask(i, j), jnp.exp(logits - shift) * inv_sum, 0)
            d_logits = probs * (_matmul("hgqd,hkd->hgqk", d_block, v[j]) - delta) * scale
            if soft_cap is not None:
                d_logits *= 1 - jnp.square(logits / soft_cap)
            probs, d_logits = probs.astype(q.dtype), d_logits.astype(q.dtype)
            return (
                d_queries + _matmul("hgqk,hkd->hgqd", d_logits, k[j]),
                d_k.at[j].add(_matmul("hdgq,hgqk->hdk", queries_t, d_logits)),
                d_v.at[j].add(_matmul("hdgq,hgqk->hdk", d_block_t, probs)),
            )

        start = jnp.zeros(queries.shape, jnp.float32), *d_kv
        d_queries, d_k, d_v = lax.fori_loop(0, count, key_block, start)
        return (d_k, d_v), d_queries.astype(q.dtype)

    # dk and dv are summed transposed, which spares transposing every tile.
    zeros = jnp.zeros_like(k.mT, jnp.float32)
    (d_k, d_v), d_q = lax.scan(query_block, (zeros, zeros), jnp.arange(len(q)))
    return d_q, d_k.mT.astype(k.dtype), d_v.mT.astype(v.dtype), None


_attend.defvjp(_forward, _backward)
