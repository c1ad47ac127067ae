"""Tree attention as three Pallas kernels: the forward pass, the queries' gradient, and the rest.

A program holds one block of a row, and streams past it the blocks that meet it: keys past queries
in the first two kernels, and queries past keys in the third. So no two programs write to one place,
and no result depends on their order. On a GPU they go through Triton; a CPU interprets them.
"""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from jaxrm.nn import target
from jaxrm.nn.attention.portable import visible
from jaxrm.nn.attention.visits import Trees, Visits, key_visits, query_visits
from jaxrm.parallel.runtime import Hardware

# It is the only back end that covers Ampere, and its successor is nothing a user can choose. JAX
# warns as it lowers the caller's program, so the filter can't be kept to a block of ours.
warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated", DeprecationWarning)

MAX_HEAD_DIM = 256
_SMALLEST_SIDE = 16
"""Of a matrix that Triton multiplies. Each side is also a power of two."""
_NO_PEAK = -1e30
"""Finite, because a query may see nothing in the first blocks that it visits."""

Ref = Any
Carry = TypeVar("Carry")
Queries = Float[Array, "rows length heads head_dim"]
Keys = Float[Array, "rows length kv_heads head_dim"]
PerQuery = Float[Array, "rows heads length"]


def why_not_kernel(hardware: Hardware, head_dim: int) -> str | None:
    """What keeps the kernel from being compiled, or None."""
    if hardware.capability < 8:
        return "the kernel needs an NVIDIA GPU, Ampere or later"
    if head_dim > MAX_HEAD_DIM:
        return f"the kernel needs a head size of up to {MAX_HEAD_DIM}, not {head_dim}"
    return None


class _Tiling(NamedTuple):
    held: int
    streamed: int
    warps: int


def _tilings(head_dim: int, dtype: np.dtype) -> tuple[_Tiling, _Tiling]:
    """For the forward and the backward pass. Wider heads leave less room in shared memory."""
    if dtype == jnp.float32:
        tiling = _Tiling(64, 32, 8) if head_dim <= 128 else _Tiling(32, 16, 8)
        return tiling, tiling
    if head_dim > 128:
        return _Tiling(64, 32, 4), _Tiling(64, 16, 8)
    warps = 4 if head_dim <= 64 else 8
    return _Tiling(128, 64, warps), _Tiling(128, 32, warps)


class _Softmax(NamedTuple):
    """A logit is a score times a constant, which is applied after the peak is taken off.

    The difference is then exact, even where logits reach 100,000, as pythia's do.
    """

    scale: float
    soft_cap: float | None

    def scores(self, a: Array, b: Array) -> Array:
        products = _dot(a, b, b_axis=1)
        if self.soft_cap is None:
            return products
        return jnp.tanh(products * (self.scale / self.soft_cap))

    def exp(self, below_peak: Array) -> Array:
        return jnp.exp2(below_peak * ((self.soft_cap or self.scale) * math.log2(math.e)))

    def d_products(self, d_logits: Array, scores: Array) -> Array:
        d_products = d_logits * self.scale
        return d_products if self.soft_cap is None else d_products * (1 - scores * scores)


def kernel_attention(
    q: Queries,
    k: Keys,
    v: Keys,
    positions: Int[Array, "rows length"],
    subtree_end: Int[Array, "rows length"],
    *,
    scale: float,
    window: Int[Array, ""] | None,
    soft_cap: float | None,
) -> Queries:
    """Attend from each token to its ancestors, with logits and softmax in float32.

    What the backward pass needs of the forward pass is named "attention", for remat policies.
    """
    _, length, _, head_dim = q.shape
    width = max(pl.next_power_of_2(head_dim), _SMALLEST_SIDE)
    extra = -length % max(tiling.held for tiling in _tilings(width, q.dtype))
    room = (0, 0), (0, extra), (0, 0), (0, width - head_dim)
    trees = Trees(
        jnp.pad(positions, room[:2]),
        # A slot that fills the last block sees only itself.
        jnp.pad(subtree_end, room[:2]).clip(jnp.arange(length + extra) + 1),
        None if window is None else jnp.reshape(window, 1),
    )
    padded = (jnp.pad(x.astype(q.dtype), room) for x in (q, k, v))
    return _attend(*padded, trees, _Softmax(scale, soft_cap))[:, :length, :, :head_dim]


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _attend(q: Queries, k: Keys, v: Keys, trees: Trees, softmax: _Softmax) -> Queries:
    return _forward(q, k, v, trees, softmax)[0]


# As on the portable path, the log-sum-exp is kept as two terms: the peak, and 1 / the sum below it.
Residuals = tuple[Queries, Keys, Keys, Trees, Queries, PerQuery, PerQuery]


def _forward(
    q: Queries, k: Keys, v: Keys, trees: Trees, softmax: _Softmax
) -> tuple[Queries, Residuals]:
    rows, length, heads, width = q.shape
    tiling = _tilings(width, q.dtype)[0]
    block, per_block, row = _specs_by_query(q, k, tiling)
    per_query = jax.ShapeDtypeStruct((rows, heads, length), jnp.float32)
    results = _launch(
        _forward_kernel,
        softmax,
        tiling,
        trees,
        key_visits(trees, tiling.held, tiling.streamed),
        inputs=[(q, block), (k, row), (v, row)],
        outputs=[(q, block), (per_query, per_block), (per_query, per_block)],
    )
    out, peak, norm = (checkpoint_name(x, "attention") for x in results)
    return out, (q, k, v, trees, out, peak, norm)


def _backward(
    softmax: _Softmax, residuals: Residuals, d_out: Queries
) -> tuple[Queries, Keys, Keys, None]:
    q, k, v, trees, out, peak, norm = residuals
    _, length, heads, width = q.shape
    tiling, group = _tilings(width, q.dtype)[1], heads // k.shape[2]
    mean_d_weights = (d_out.astype(jnp.float32) * out.astype(jnp.float32)).sum(-1).mT
    figures = peak, norm, mean_d_weights

    block, per_block, row = _specs_by_query(q, k, tiling)
    (d_q,) = _launch(
        _d_queries_kernel,
        softmax,
        tiling,
        trees,
        key_visits(trees, tiling.held, tiling.streamed),
        inputs=[(q, block), (k, row), (v, row), (d_out, block), *((x, per_block) for x in figures)],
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
        inputs=[(q, row), (k, block), (v, block), (d_out, row), *((x, per_row) for x in figures)],
        outputs=[(k, block), (v, block)],
    )
    return d_q, d_k, d_v, None


_attend.defvjp(_forward, _backward)


def _specs_by_query(q: Queries, k: Keys, tiling: _Tiling) -> tuple[pl.BlockSpec, ...]:
    """A head's block, a figure for each slot of it, and the whole row of its key head."""
    _, length, heads, width = q.shape
    group = heads // k.shape[2]
    return (
        pl.BlockSpec((None, tiling.held, None, width), lambda i, head, r: (r, i, head, 0)),
        pl.BlockSpec((None, None, tiling.held), lambda i, head, r: (r, head, i)),
        pl.BlockSpec((None, length, None, width), lambda _, head, r: (r, 0, head // group, 0)),
    )


def _launch(
    kernel: Callable[..., None],
    softmax: _Softmax,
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
    own = Visits(
        *(pl.BlockSpec((None, None, x.shape[2]), lambda i, _, r: (r, i, 0)) for x in visits)
    )

    def program(trees: Trees, visits: Visits, *refs: Ref) -> None:
        kernel(softmax, _Sweep(tiling, trees, visits, pl.program_id(0) * tiling.held), *refs)

    return pl.pallas_call(
        program,
        grid=(length // tiling.held, heads, rows),
        in_specs=[Trees(row, row, window), own, *(spec for _, spec in inputs)],
        out_specs=[spec for _, spec in outputs],
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x, _ in outputs],
        compiler_params=triton.CompilerParams(num_warps=tiling.warps, num_stages=2),
        interpret=target.on_cpu(),
        name=f"tree_attention{kernel.__name__}",
    )(trees, visits, *(x for x, _ in inputs))


class _Sweep(NamedTuple):
    """Inside a program: its row's trees, and the blocks that it streams past its own."""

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
        """Call `step(slots, hide, carry)` for each block. `hide` masks a tile of scores."""
        size = self.tiling.streamed

        def visit(masked: bool, n: Array, carry: Carry) -> Carry:
            start = pl.multiple_of(self.visits.blocks[n] * size, size)

            def hide(tile: Array) -> Array:
                return jnp.where(self._seen(start, holds_keys), tile, -jnp.inf) if masked else tile

            return step(pl.ds(start, size), hide, carry)

        partly, all_live = self.visits.ends[0], self.visits.ends[1]
        carry = lax.fori_loop(0, partly, functools.partial(visit, True), carry)
        return lax.fori_loop(partly, all_live, functools.partial(visit, False), carry)

    def _seen(self, start: Array, holds_keys: bool) -> Array:
        def slots(start: Array, size: int, axis: int) -> list[Array]:
            at = pl.ds(start, size)
            found = start + jnp.arange(size), self.trees.positions[at], self.trees.subtree_end[at]
            return [jnp.expand_dims(x, 1 - axis) for x in found]

        sides = slots(self.start, self.tiling.held, 0), slots(start, self.tiling.streamed, 1)
        (query, query_positions, _), (key, key_positions, end) = sides[:: -1 if holds_keys else 1]
        window = None if self.trees.window is None else self.trees.window[0]
        return visible(query, key, end, query_positions, key_positions, window)


def _dot(a: Array, b: Array, b_axis: int = 0) -> Array:
    """In the type of `b`, summed in float32. Left alone, Triton rounds float32 factors to TF32."""
    return lax.dot_general(
        a.astype(b.dtype),
        b,
        (((1,), (b_axis,)), ((), ())),
        precision=lax.Precision.HIGHEST if b.dtype == jnp.float32 else lax.Precision.DEFAULT,
        preferred_element_type=jnp.float32,
    )


def _forward_kernel(softmax: _Softmax, sweep: _Sweep, *refs: Ref) -> None:
    q, k, v, out, peaks, norms = refs
    queries = q[...]

    def step(at: Any, hide: Any, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        mixed, peak, total = carry
        scores = hide(softmax.scores(queries, k[at, :]))
        new_peak = jnp.maximum(peak, scores.max(1))
        weights, decay = softmax.exp(scores - new_peak[:, None]), softmax.exp(peak - new_peak)
        mixed = mixed * decay[:, None] + _dot(weights, v[at, :])
        return mixed, new_peak, total * decay + weights.sum(1)

    zeros = jnp.zeros(peaks.shape, jnp.float32)
    start = jnp.zeros(q.shape, jnp.float32), zeros + _NO_PEAK, zeros
    mixed, peak, total = sweep.fold(step, start)
    out[...] = (mixed / total[:, None]).astype(out.dtype)
    peaks[...], norms[...] = peak, 1 / total


def _d_queries_kernel(softmax: _Softmax, sweep: _Sweep, *refs: Ref) -> None:
    q, k, v, d_out, *figures, d_q = refs
    queries, d_mixed = q[...], d_out[...]
    peak, norm, mean = (x[...][:, None] for x in figures)

    def step(at: Any, hide: Any, d_queries: Array) -> Array:
        keys = k[at, :]
        scores = softmax.scores(queries, keys)
        weights = softmax.exp(hide(scores) - peak) * norm
        d_logits = weights * (_dot(d_mixed, v[at, :], b_axis=1) - mean)
        return d_queries + _dot(softmax.d_products(d_logits, scores), keys)

    d_q[...] = sweep.fold(step, jnp.zeros(q.shape, jnp.float32)).astype(d_q.dtype)


def _d_keys_and_values_kernel(softmax: _Softmax, sweep: _Sweep, *refs: Ref) -> None:
    """Its tiles are keys by queries, so that none has to be transposed."""
    q, k, v, d_out, *figures, d_k, d_v = refs
    keys, values = k[...], v[...]

    def step(head: Array, at: Any, hide: Any, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        queries, d_mixed = q[at, head, :], d_out[at, head, :]
        peak, norm, mean = (x[head, at][None] for x in figures)
        scores = softmax.scores(keys, queries)
        weights = softmax.exp(hide(scores) - peak) * norm
        d_logits = weights * (_dot(values, d_mixed, b_axis=1) - mean)
        d_products = softmax.d_products(d_logits, scores)
        return sums[0] + _dot(d_products, queries), sums[1] + _dot(weights, d_mixed)

    def one_head(head: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        return sweep.fold(functools.partial(step, head), sums, holds_keys=True)

    zeros = jnp.zeros(k.shape, jnp.float32)
    d_keys, d_values = lax.fori_loop(0, q.shape[1], one_head, (zeros, zeros))
    d_k[...], d_v[...] = d_keys.astype(d_k.dtype), d_values.astype(d_v.dtype)
