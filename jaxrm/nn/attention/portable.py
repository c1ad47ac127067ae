"""Tree attention in plain JAX: a block of queries at a time, over only the key blocks it sees.

Both passes work as FlashAttention's do, so memory is linear in the row's length. Which blocks are
live depends on the trees in the row, so the loop over them has a trip count known only at run
time, and the backward pass is written by hand.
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
    """Whether a key is the query or one of its ancestors inside the window. Arguments broadcast."""
    ancestor = (key_index <= query_index) & (query_index < key_subtree_end)
    return ancestor if window is None else ancestor & (query_positions - key_positions < window)


def drain(
    out: Float[Array, "rows length heads head_dim"],
    log_sum: Float[Array, "rows length heads"],
    sinks: Float[Array, " heads"],
) -> Float[Array, "rows length heads head_dim"]:
    """`out` less the share of each softmax that its head's sink takes."""
    kept = jax.nn.sigmoid(log_sum - sinks.astype(jnp.float32))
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
        """Query heads that share a key head go side by side, making one tall matmul."""
        shape = (rows * padded // block, block, kv_heads, -1, head_dim)
        return pad(jnp.asarray(x, dtype)).reshape(shape).transpose(0, 2, 3, 1, 4)

    # A slot that fills the last block sees only itself.
    plan = _plan(pad(positions), pad(subtree_end).clip(jnp.arange(padded) + 1), window, block)
    keys, values = to_blocks(k)[:, :, 0], to_blocks(v)[:, :, 0]
    out, log_sum = _attend(to_blocks(q), keys, values, plan, scale, soft_cap)
    out = out.transpose(0, 3, 1, 2, 4).reshape(rows, padded, heads, head_dim)
    if sinks is not None:
        out = drain(out, log_sum.transpose(0, 3, 1, 2).reshape(rows, padded, heads), sinks)
    return out[:, :length].astype(q.dtype)


Queries = Float[Array, "blocks kv_heads group block head_dim"]
Keys = Float[Array, "blocks kv_heads block head_dim"]
PerQuery = Float[Array, "blocks kv_heads group block"]
Tile = Float[Array, "kv_heads group block block"]


class _Plan(NamedTuple):
    """The mask, by blocks. They are numbered across rows."""

    slots: Int[Array, "blocks block"]
    positions: Int[Array, "blocks block"]
    subtree_end: Int[Array, "blocks block"]
    window: Int[Array, ""] | None
    row_starts: Int[Array, " blocks_per_row"]
    last_positions: Int[Array, "rows blocks_per_row"]  # the largest of each block
    last_ends: Int[Array, "rows blocks_per_row"]

    def key_blocks(self, i: Array) -> tuple[Int[Array, " blocks_per_row"], Int[Array, ""]]:
        """Those that block `i` sees, nearest first, and their number. Dead ones follow them."""
        count = len(self.row_starts)
        row = i // count
        # A pair of blocks is dead if even its most favourable query and key would not meet.
        nearest = self.positions[i].min(), self.last_positions[row], self.window
        live = visible(self.slots[i, 0], self.row_starts, self.last_ends[row], *nearest)
        return -jnp.sort(jnp.where(live, -row * count - jnp.arange(count), 1)), live.sum()

    def mask(self, i: Array, j: Array) -> Bool[Array, "block block"]:
        index, positions = self.slots[i][:, None], self.positions[i][:, None]
        return visible(
            index, self.slots[j], self.subtree_end[j], positions, self.positions[j], self.window
        )


def _plan(positions: Array, subtree_end: Array, window: Array | None, block: int) -> _Plan:
    rows, length = positions.shape
    count = length // block
    positions = jnp.asarray(positions).reshape(rows, count, block)
    subtree_end = jnp.asarray(subtree_end).reshape(rows, count, block)
    return _Plan(
        slots=jnp.tile(jnp.arange(length), rows).reshape(-1, block),
        positions=positions.reshape(-1, block),
        subtree_end=subtree_end.reshape(-1, block),
        window=window,
        row_starts=jnp.arange(count) * block,
        last_positions=positions.max(-1),
        last_ends=subtree_end.max(-1),
    )


def _matmul(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)


def _logits(q: Array, k: Array, scale: float, soft_cap: float | None) -> Tile:
    logits = _matmul("hgqd,hkd->hgqk", q, k) * scale
    return logits if soft_cap is None else soft_cap * jnp.tanh(logits / soft_cap)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _attend(
    q: Queries, k: Keys, v: Keys, plan: _Plan, scale: float, soft_cap: float | None
) -> tuple[Queries, PerQuery]:
    """Also gives the log-sum-exp of each query's logits."""
    return _forward(q, k, v, plan, scale, soft_cap)[0]


# The log-sum-exp is kept as its two terms, the largest logit and the sum below it: added up in
# float32 they would lose the sum where logits reach 100,000, as pythia's do.
Residuals = tuple[Queries, Keys, Keys, _Plan, Queries, PerQuery, PerQuery]


def _forward(
    q: Queries, k: Keys, v: Keys, plan: _Plan, scale: float, soft_cap: float | None
) -> tuple[tuple[Queries, PerQuery], Residuals]:
    def query_block(i: Array) -> tuple[Array, Array, Array]:
        # Or JAX sees that no layer changes the lists, and keeps one for every block of the row.
        i, queries = lax.optimization_barrier((i, q[i]))
        key_blocks, live = plan.key_blocks(i)

        def key_block(n: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            out, peak, total = carry
            j = key_blocks[n]
            logits = jnp.where(plan.mask(i, j), _logits(queries, k[j], scale, soft_cap), -jnp.inf)
            # Finite from the first block on: that is the diagonal, where a query sees itself.
            new_peak = jnp.maximum(peak, logits.max(-1))
            weights = jnp.exp(logits - new_peak[..., None])
            decay = jnp.exp(peak - new_peak)
            out = out * decay[..., None] + _matmul("hgqk,hkd->hgqd", weights.astype(v.dtype), v[j])
            return out, new_peak, total * decay + weights.sum(-1)

        zeros = jnp.zeros(queries.shape[:-1], jnp.float32)
        start = jnp.zeros(queries.shape, jnp.float32), zeros - jnp.inf, zeros
        out, peak, total = lax.fori_loop(0, live, key_block, start)
        return (out / total[..., None]).astype(q.dtype), peak, total

    results = lax.map(query_block, jnp.arange(len(q)))
    out, peak, total = (checkpoint_name(x, "attention") for x in results)
    return (out, peak + jnp.log(total)), (q, k, v, plan, out, peak, total)


def _backward(
    scale: float, soft_cap: float | None, residuals: Residuals, cotangents: tuple[Queries, PerQuery]
) -> tuple[Queries, Keys, Keys, None]:
    q, k, v, plan, out, peak, total = residuals
    d_out, d_log_sum = cotangents
    mean_d_weights = (d_out.astype(jnp.float32) * out).sum(-1) - d_log_sum

    def query_block(d_kv: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], Array]:
        queries, d_result = q[i], d_out[i]
        key_blocks, live = plan.key_blocks(i)
        queries_t, d_result_t = (x.transpose(0, 3, 1, 2) for x in (queries, d_result))
        shift, norm, mean = (
            peak[i][..., None],
            1 / total[i][..., None],
            mean_d_weights[i][..., None],
        )

        def key_block(n: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            d_queries, d_k, d_v = carry
            j = key_blocks[n]
            logits = _logits(queries, k[j], scale, soft_cap)
            weights = jnp.where(plan.mask(i, j), jnp.exp(logits - shift) * norm, 0)
            d_logits = weights * (_matmul("hgqd,hkd->hgqk", d_result, v[j]) - mean) * scale
            if soft_cap is not None:
                d_logits *= 1 - jnp.square(logits / soft_cap)
            weights, d_logits = weights.astype(q.dtype), d_logits.astype(q.dtype)
            return (
                d_queries + _matmul("hgqk,hkd->hgqd", d_logits, k[j]),
                d_k.at[j].add(_matmul("hdgq,hgqk->hdk", queries_t, d_logits)),
                d_v.at[j].add(_matmul("hdgq,hgqk->hdk", d_result_t, weights)),
            )

        start = jnp.zeros(queries.shape, jnp.float32), *d_kv
        d_queries, d_k, d_v = lax.fori_loop(0, live, key_block, start)
        return (d_k, d_v), d_queries.astype(q.dtype)

    # Summed transposed, which spares transposing every tile.
    zeros = jnp.zeros_like(k.mT, jnp.float32)
    (d_k, d_v), d_q = lax.scan(query_block, (zeros, zeros), jnp.arange(len(q)))
    return d_q, d_k.mT.astype(k.dtype), d_v.mT.astype(v.dtype), None


_attend.defvjp(_forward, _backward)
