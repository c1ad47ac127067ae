"""Compute tree attention with Pallas kernels that go through Triton. A CPU interprets them."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array

from jaxrm.nn import target
from jaxrm.nn.attention.kernels import (
    INITIAL_MAX,
    Kernels,
    Keys,
    PerQuery,
    Queries,
    RowStats,
    Softmax,
)
from jaxrm.nn.attention.portable import visible
from jaxrm.nn.attention.visits import Trees, Visits, key_visits, query_visits, visited

_SMALLEST_SIDE = 16
"""The smallest side of a matrix that Triton multiplies. Each side is also a power of two."""

Ref = Any
Carry = TypeVar("Carry")


class _Tiling(NamedTuple):
    """A tiling gives the sizes of the held and the streamed blocks, and a program's warps."""

    held: int
    streamed: int
    warps: int


def _tilings(head_dim: int, dtype: np.dtype) -> tuple[_Tiling, _Tiling]:
    """Return the tilings of both passes. Wider heads leave less room in shared memory."""
    if dtype == jnp.float32:
        tiling = _Tiling(64, 32, 8) if head_dim <= 128 else _Tiling(32, 16, 8)
        return tiling, tiling
    if head_dim > 128:
        return _Tiling(64, 32, 4), _Tiling(64, 16, 8)
    warps = 4 if head_dim <= 64 else 8
    return _Tiling(128, 64, warps), _Tiling(128, 32, warps)


def _sizes(head_dim: int, dtype: np.dtype) -> tuple[int, int]:
    width = max(pl.next_power_of_2(head_dim), _SMALLEST_SIDE)
    return max(tiling.held for tiling in _tilings(width, dtype)), width


def _forward(
    q: Queries, k: Keys, v: Keys, trees: Trees, softmax: Softmax
) -> tuple[Queries, PerQuery, PerQuery]:
    rows, length, heads, width = q.shape
    tiling = _tilings(width, q.dtype)[0]
    block, per_block, row = _specs_by_query(q, k, tiling)
    per_query = jax.ShapeDtypeStruct((rows, heads, length), jnp.float32)
    out, row_max, inv_sum = _launch(
        _forward_kernel,
        softmax,
        tiling,
        trees,
        key_visits(trees, tiling.held, tiling.streamed),
        inputs=[(q, block), (k, row), (v, row)],
        outputs=[(q, block), (per_query, per_block), (per_query, per_block)],
    )
    return out, row_max, inv_sum


def _backward(
    q: Queries,
    k: Keys,
    v: Keys,
    trees: Trees,
    softmax: Softmax,
    d_out: Queries,
    row_stats: RowStats,
) -> tuple[Queries, Keys, Keys]:
    _, length, heads, width = q.shape
    tiling = _tilings(width, q.dtype)[1]
    group = heads // k.shape[2]

    block, per_block, row = _specs_by_query(q, k, tiling)
    (d_q,) = _launch(
        _d_queries_kernel,
        softmax,
        tiling,
        trees,
        key_visits(trees, tiling.held, tiling.streamed),
        inputs=[
            (q, block),
            (k, row),
            (v, row),
            (d_out, block),
            *((x, per_block) for x in row_stats),
        ],
        outputs=[(q, block)],
    )

    # A program gets the whole rows of all the query heads that share its key head.
    row = pl.BlockSpec((None, length, group, width), lambda _, head, r: (r, 0, head, 0))
    per_row = pl.BlockSpec((None, group, length), lambda _, head, r: (r, head, 0))
    d_k, d_v = _launch(
        _d_keys_and_values_kernel,
        softmax,
        tiling,
        trees,
        query_visits(trees, tiling.streamed, tiling.held),
        inputs=[(q, row), (k, block), (v, block), (d_out, row), *((x, per_row) for x in row_stats)],
        outputs=[(k, block), (v, block)],
    )
    return d_q, d_k, d_v


attend = Kernels(_sizes, _forward, _backward).attend


def _specs_by_query(q: Queries, k: Keys, tiling: _Tiling) -> tuple[pl.BlockSpec, ...]:
    """Return the specs of a head's block, of its per-query statistics, and of its KV head's row."""
    _, length, heads, width = q.shape
    group = heads // k.shape[2]
    return (
        pl.BlockSpec((None, tiling.held, None, width), lambda i, head, r: (r, i, head, 0)),
        pl.BlockSpec((None, None, tiling.held), lambda i, head, r: (r, head, i)),
        pl.BlockSpec((None, length, None, width), lambda _, head, r: (r, 0, head // group, 0)),
    )


def _launch(
    kernel: Callable[..., None],
    softmax: Softmax,
    tiling: _Tiling,
    trees: Trees,
    visits: Visits,
    *,
    inputs: list[tuple[Array, pl.BlockSpec]],
    outputs: list[tuple[Any, pl.BlockSpec]],
) -> list[Array]:
    """Run a program for each block, head and row of the first output."""
    rows, length, heads, _ = outputs[0][0].shape
    row = pl.BlockSpec((None, length), lambda i, _, r: (r, 0))
    window = None if trees.window is None else pl.BlockSpec((1,), lambda *_: (0,))
    visit_specs = Visits(
        *(pl.BlockSpec((None, None, x.shape[2]), lambda i, _, r: (r, i, 0)) for x in visits)
    )

    def program(trees: Trees, visits: Visits, *refs: Ref) -> None:
        kernel(softmax, _Sweep(tiling, trees, visits, pl.program_id(0) * tiling.held), *refs)

    # It is the only backend that covers Ampere, and its successor is nothing a user can choose.
    # JAX warns as it lowers the caller's program, so the filter can't be kept to a block of ours.
    warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated", DeprecationWarning)
    return pl.pallas_call(
        program,
        grid=(length // tiling.held, heads, rows),
        in_specs=[Trees(row, row, window), visit_specs, *(spec for _, spec in inputs)],
        out_specs=[spec for _, spec in outputs],
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x, _ in outputs],
        compiler_params=triton.CompilerParams(num_warps=tiling.warps, num_stages=2),
        interpret=target.on_cpu(),
        name=f"tree_attention{kernel.__name__}",
    )(trees, visits, *(x for x, _ in inputs))


class _Sweep(NamedTuple):
    """A sweep is one program's loop over the blocks that it streams past its held one."""

    tiling: _Tiling
    trees: Any
    visits: Any
    start: Array

    def fold(
        self,
        step: Callable[[Any, Callable[[Array], Array], Carry], Carry],
        carry: Carry,
        *,
        holds_keys: bool = False,
    ) -> Carry:
        """Call `step(slots, mask, carry)` for each block. `mask` masks a tile of scores."""
        size = self.tiling.streamed
        length = self.trees.positions.shape[0]

        def visit(masked: bool, n: Array, carry: Carry) -> Carry:
            start, read = visited(self.visits.spans, n, length, size)
            slots = pl.ds(pl.multiple_of(read, size), size)

            def mask(tile: Array) -> Array:
                if not masked:
                    return tile
                return jnp.where(self._seen(start, slots, holds_keys), tile, -jnp.inf)

            return step(slots, mask, carry)

        partial_end, full_end = self.visits.ends[0], self.visits.ends[1]
        carry = lax.fori_loop(0, partial_end, functools.partial(visit, True), carry)
        return lax.fori_loop(partial_end, full_end, functools.partial(visit, False), carry)

    def _seen(self, start: Array, slots: Any, holds_keys: bool) -> Array:
        def mask_inputs(start: Array, slots: Any, axis: int) -> list[Array]:
            index = start + jnp.arange(slots.size)
            arrays = index, self.trees.positions[slots], self.trees.subtree_end[slots]
            return [jnp.expand_dims(x, 1 - axis) for x in arrays]

        held = mask_inputs(self.start, pl.ds(self.start, self.tiling.held), 0)
        streamed = mask_inputs(start, slots, 1)
        queries, keys = (streamed, held) if holds_keys else (held, streamed)
        query, query_positions, _ = queries
        key, key_positions, end = keys
        window = None if self.trees.window is None else self.trees.window[0]
        return visible(query, key, end, query_positions, key_positions, window)


def _dot(a: Array, b: Array, b_axis: int = 0) -> Array:
    """Multiply in the type of `b`, and sum in float32.

    The precision is explicit, as Triton would round float32 operands to TF32.
    """
    return lax.dot_general(
        a.astype(b.dtype),
        b,
        (((1,), (b_axis,)), ((), ())),
        precision=lax.Precision.HIGHEST if b.dtype == jnp.float32 else lax.Precision.DEFAULT,
        preferred_element_type=jnp.float32,
    )


def _forward_kernel(softmax: Softmax, sweep: _Sweep, *refs: Ref) -> None:
    """Compute the output of a block of queries with an online softmax."""
    q, k, v, out, max_ref, inv_sum_ref = refs
    queries = q[...]

    def step(
        slots: Any, mask: Any, carry: tuple[Array, Array, Array]
    ) -> tuple[Array, Array, Array]:
        acc, row_max, row_sum = carry
        scores = mask(softmax.scores(_dot(queries, k[slots, :], b_axis=1)))
        new_max = jnp.maximum(row_max, scores.max(1))
        probs = softmax.exp(scores - new_max[:, None])
        rescale = softmax.exp(row_max - new_max)
        acc = acc * rescale[:, None] + _dot(probs, v[slots, :])
        return acc, new_max, row_sum * rescale + probs.sum(1)

    zeros = jnp.zeros(max_ref.shape, jnp.float32)
    start = jnp.zeros(q.shape, jnp.float32), zeros + INITIAL_MAX, zeros
    acc, row_max, row_sum = sweep.fold(step, start)
    out[...] = (acc / row_sum[:, None]).astype(out.dtype)
    max_ref[...], inv_sum_ref[...] = row_max, 1 / row_sum


def _d_queries_kernel(softmax: Softmax, sweep: _Sweep, *refs: Ref) -> None:
    """Compute `dq` for a block of queries."""
    q, k, v, d_out, *row_stats, d_q = refs
    queries, d_block = q[...], d_out[...]
    row_max, inv_sum, delta = (x[...][:, None] for x in row_stats)

    def step(slots: Any, mask: Any, d_queries: Array) -> Array:
        keys = k[slots, :]
        scores = softmax.scores(_dot(queries, keys, b_axis=1))
        probs = softmax.exp(mask(scores) - row_max) * inv_sum
        d_logits = probs * (_dot(d_block, v[slots, :], b_axis=1) - delta)
        return d_queries + _dot(softmax.d_qk(d_logits, scores), keys)

    d_q[...] = sweep.fold(step, jnp.zeros(q.shape, jnp.float32)).astype(d_q.dtype)


def _d_keys_and_values_kernel(softmax: Softmax, sweep: _Sweep, *refs: Ref) -> None:
    """Compute `dk` and `dv`. Tiles are keys by queries, so that none has to be transposed."""
    q, k, v, d_out, *row_stats, d_k, d_v = refs
    keys, values = k[...], v[...]

    def step(head: Array, slots: Any, mask: Any, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        queries, d_block = q[slots, head, :], d_out[slots, head, :]
        row_max, inv_sum, delta = (x[head, slots][None] for x in row_stats)
        scores = softmax.scores(_dot(keys, queries, b_axis=1))
        probs = softmax.exp(mask(scores) - row_max) * inv_sum
        d_logits = probs * (_dot(values, d_block, b_axis=1) - delta)
        d_qk = softmax.d_qk(d_logits, scores)
        return sums[0] + _dot(d_qk, queries), sums[1] + _dot(probs, d_block)

    def one_head(head: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        return sweep.fold(functools.partial(step, head), sums, holds_keys=True)

    zeros = jnp.zeros(k.shape, jnp.float32)
    d_keys, d_values = lax.fori_loop(0, q.shape[1], one_head, (zeros, zeros))
    d_k[...], d_v[...] = d_keys.astype(d_k.dtype), d_values.astype(d_v.dtype)
