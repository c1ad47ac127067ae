"""Tree attention as Mosaic GPU kernels, for Hopper.

A program multiplies one streamed block while the next is on its way to shared memory. Tensor cores
can't multiply float32 exactly, so a float32 matrix is taken as the sum of three bfloat16 **terms**.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from jaxrm.nn import target
from jaxrm.nn.attention.kernels import NO_PEAK, Kernels, Keys, PerQuery, Queries, RowStats, Softmax
from jaxrm.nn.attention.portable import visible
from jaxrm.nn.attention.visits import Trees, Visits, key_visits, query_visits, visited
from jaxrm.nn.hopper import Barriers, Buffer, Hopper, Launch, Ref, StandIn

_HELD = 64
"""The rows of one warpgroup's product."""
_STAGES = 2
"""Streamed blocks in shared memory. With more, fewer programs would share a core."""
_WIDEST_WITH_TWO_SUMS = 128
"""For wider heads, the keys' and the values' gradients don't fit the registers together."""

Carry = TypeVar("Carry")
Terms = Sequence[Ref]


def _sizes(head_dim: int, dtype: np.dtype) -> tuple[int, int]:
    return _HELD, head_dim + -head_dim % 64


def _forward(
    q: Queries, k: Keys, v: Keys, trees: Trees, softmax: Softmax
) -> tuple[Queries, PerQuery, PerQuery]:
    rows, length, heads, _ = q.shape
    per_query = jax.ShapeDtypeStruct((rows, heads, length), jnp.float32)
    out, peak, norm = _launch(
        "forward", _forward_kernel, softmax, trees, [q], [k, v], [q, per_query, per_query]
    )
    return out, peak, norm


def _backward(
    q: Queries,
    k: Keys,
    v: Keys,
    trees: Trees,
    softmax: Softmax,
    d_out: Queries,
    row_stats: RowStats,
) -> tuple[Queries, Keys, Keys]:
    (d_q,) = _launch(
        "d_queries", _d_queries_kernel, softmax, trees, [q, d_out], [k, v], [q], row_stats
    )

    def gradients(*wanted: str) -> Sequence[Array]:
        name, outputs = "d_" + "_and_".join(wanted), [k] * len(wanted)
        kernel = functools.partial(_d_keys_and_values_kernel, wanted)
        return _launch(
            name, kernel, softmax, trees, [k, v], [q, d_out], outputs, row_stats, holds_keys=True
        )

    if q.shape[-1] <= _WIDEST_WITH_TWO_SUMS:
        d_k, d_v = gradients("keys", "values")
    else:
        d_k, d_v = *gradients("keys"), *gradients("values")
    return d_q, d_k, d_v


attend = Kernels(_sizes, _forward, _backward).attend


class _Inputs(NamedTuple):
    """Arrays outside a kernel and references inside it. Each matrix is a list of its terms."""

    trees: Trees
    visits: Visits
    held: list[Terms]
    streamed: list[Terms]
    row_stats: Sequence[Ref]


class _Scratch(NamedTuple):
    """Shared memory. What is streamed has a place and a barrier for each stage."""

    held: Any
    held_arrived: Any
    streamed: Any
    row_stats: Any
    """Only where queries are streamed."""
    arrived: Any


def _launch(
    name: str,
    kernel: Callable[..., None],
    softmax: Softmax,
    trees: Trees,
    held: list[Array],
    streamed: list[Array],
    outputs: list[Any],
    row_stats: Sequence[Array] = (),
    holds_keys: bool = False,
) -> Sequence[Array]:
    """Run a program for each row, head and block of the `held` arrays."""
    machine = StandIn() if target.on_cpu() else Hopper()
    rows, length, heads, width = held[0].shape
    held_terms, streamed_terms = list(map(_terms, held)), list(map(_terms, streamed))
    count, dtype = len(held_terms[0]), held_terms[0][0].dtype
    size = 64 if count == 1 else 32  # Three terms leave less room in shared memory.
    visits = query_visits(trees, size, _HELD) if holds_keys else key_visits(trees, _HELD, size)
    streamed_figures = len(row_stats) if holds_keys else 0
    scratch = _Scratch(
        held=[[Buffer((_HELD, width), dtype, size)] * count] * len(held),
        held_arrived=Barriers(1, count * len(held)),
        streamed=[[Buffer((_STAGES, size, width), dtype, size)] * count] * len(streamed),
        row_stats=[Buffer((_STAGES, size), jnp.float32)] * streamed_figures,
        arrived=Barriers(_STAGES, count * len(streamed) + streamed_figures),
    )

    def body(place: list[Array], inputs: _Inputs, outputs: list[Ref], scratch: _Scratch) -> None:
        row, block, head = place
        if not holds_keys:  # Late queries see the most keys, so their programs start first.
            block = length // _HELD - 1 - block
        kernel(softmax, _Program(machine, inputs, scratch, row, head, block, holds_keys), *outputs)

    launch = Launch(
        f"tree_attention_{name}",
        body,
        (rows, length // _HELD, heads),
        _Inputs(trees, visits, held_terms, streamed_terms, list(row_stats)),
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs],
        scratch,
    )
    # The fast exponential is right to float32's last bits, but the fast tanh only to 11.
    return machine.run(launch, approximate=softmax.soft_cap is None)


def _terms(x: Array) -> Terms:
    """16-bit arrays that add up to `x`, the largest first."""
    if x.dtype != jnp.float32:
        return [x]
    terms = []
    for _ in range(3):
        # XLA may drop a cast to bfloat16 and back, but not this.
        term = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
        terms.append(term.astype(jnp.bfloat16))
        x -= term
    return terms


class _Visit(NamedTuple):
    """A streamed block that has arrived."""

    matrices: Sequence[Terms]
    row_stats: list[Ref]
    hide: Callable[[Array], Array]
    """Masks a tile of scores."""


class _Program(NamedTuple):
    """Inside a kernel. Its tiles are held slots by streamed ones."""

    machine: Hopper
    inputs: _Inputs
    scratch: _Scratch
    row: Array
    head: Array
    block: Array
    holds_keys: bool

    @property
    def slots(self) -> Any:
        return pl.ds(self.block * _HELD, _HELD)

    @property
    def tile(self) -> tuple[int, int]:
        return _HELD, self.scratch.streamed[0][0].shape[1]

    def zeros(self) -> Array:
        """In the shape of a held block."""
        return self.machine.full(self.scratch.held[0][0].shape, 0)

    def store(self, output: Ref, block: Array) -> None:
        """After `fold`, since it overwrites what is held."""
        place, staging = output.at[self.row, self.slots, self.head], self.scratch.held[0][0]
        self.machine.store(block.astype(output.dtype), place, staging)

    def products(self, held: Terms, streamed: Terms) -> Array:
        """Of each held slot with each streamed one."""
        zeros = self.machine.full(self.tile, 0)
        return self.machine.add_products(zeros, _pairs(held, streamed), transposed=True)

    def add_mixture(self, sums: Array, tile: Array, streamed: Terms) -> Array:
        """`sums + tile @ streamed`"""
        terms = [tile.astype(streamed[0].dtype)]
        for _ in streamed[1:]:
            tile -= terms[-1].astype(jnp.float32)
            terms.append(tile.astype(streamed[0].dtype))
        factors = _pairs(terms, streamed)
        if len(terms) == 1:
            return self.machine.add_products(sums, factors, transposed=False)
        # Tensor cores truncate as they add, which over a long row would show in float32.
        return sums + self.machine.add_products(self.zeros(), factors, transposed=False)

    def fold(self, step: Callable[[_Visit, Carry], Carry], carry: Carry) -> Carry:
        """Load the held block, and call `step` for each block that meets it.

        Every copy that starts is waited for: visit `n` is fetched only if `n < count`.
        """
        machine, inputs, scratch = self.machine, self.inputs, self.scratch
        partly, count = (inputs.visits.ends[self.row, self.block, i] * self._group for i in (0, 1))
        for sources, targets in zip(inputs.held, scratch.held, strict=True):
            for source, buffer in zip(sources, targets, strict=True):
                block = source.at[self.row, self.slots, self.head]
                machine.start_copy(block, buffer, scratch.held_arrived.at[0])
        for n in range(_STAGES):
            pl.when(n < count)(functools.partial(self._fetch, jnp.int32(n)))
        machine.wait(scratch.held_arrived.at[0])

        def visit(masked: bool, n: Array, carry: Carry) -> Carry:
            def hide(tile: Array) -> Array:
                return jnp.where(self._seen(n), tile, -jnp.inf) if masked else tile

            stage = lax.rem(n, _STAGES)
            machine.wait(scratch.arrived.at[stage])
            matrices = [[term.at[stage] for term in terms] for terms in scratch.streamed]
            carry = step(_Visit(matrices, [x.at[stage] for x in scratch.row_stats], hide), carry)
            machine.finish_reading()
            pl.when(n + _STAGES < count)(functools.partial(self._fetch, n + _STAGES))
            return carry

        carry = lax.fori_loop(0, partly, functools.partial(visit, True), carry)
        return lax.fori_loop(partly, count, functools.partial(visit, False), carry)

    @property
    def _heads(self) -> tuple[int, int]:
        """Of what is held, and of what is streamed."""
        return self.inputs.held[0][0].shape[2], self.inputs.streamed[0][0].shape[2]

    @property
    def _group(self) -> int:
        """How often a streamed block is visited: once for each query head of a held key head."""
        held, streamed = self._heads
        return streamed // held if self.holds_keys else 1

    def _streamed(self, n: Array) -> tuple[Array, Any]:
        """The first slot of visit `n`, and the slots to read."""
        spans, size = self.inputs.visits.spans.at[self.row, self.block], self.tile[1]
        length = self.inputs.trees.positions.shape[1]
        start, read = visited(spans, lax.div(n, self._group), length, size)
        return start, pl.ds(read, size)

    def _fetch(self, n: Array) -> None:
        inputs, scratch, stage = self.inputs, self.scratch, lax.rem(n, _STAGES)
        (_, slots), barrier = self._streamed(n), scratch.arrived.at[stage]
        if self.holds_keys:
            head = self.head * self._group + lax.rem(n, self._group)
            for source, buffer in zip(inputs.row_stats, scratch.row_stats, strict=True):
                self.machine.start_copy(source.at[self.row, head, slots], buffer.at[stage], barrier)
        else:
            head = lax.div(self.head, self._heads[0] // self._heads[1])
        for sources, targets in zip(inputs.streamed, scratch.streamed, strict=True):
            for source, buffer in zip(sources, targets, strict=True):
                self.machine.start_copy(source.at[self.row, slots, head], buffer.at[stage], barrier)

    def _seen(self, n: Array) -> Array:
        trees, (start, streamed) = self.inputs.trees, self._streamed(n)
        starts, slots = (self.block * _HELD, start), (self.slots, streamed)
        queries, keys = (1, 0) if self.holds_keys else (0, 1)

        def along(axis: int, of_slots: Ref) -> Array:
            vector = of_slots.at[self.row, slots[axis]]
            return lax.broadcast_in_dim(self.machine.load(vector, axis), self.tile, [axis])

        query, key = (starts[axis] + self.machine.iota(self.tile, axis) for axis in (queries, keys))
        ends = along(keys, trees.subtree_end)
        if trees.window is None:
            return visible(query, key, ends, query, key, None)
        positions = along(queries, trees.positions), along(keys, trees.positions)
        return visible(query, key, ends, *positions, trees.window[0])


def _pairs(left: Terms, right: Terms) -> list[tuple[Any, Ref]]:
    """The products of terms that float32 can tell, the smallest first."""
    orders = reversed(range(len(right)))
    return [(left[i], right[order - i]) for order in orders for i in range(order + 1)]


def _by_row(figure: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(figure, like.shape, [0])


def _forward_kernel(softmax: Softmax, program: _Program, out: Ref, peaks: Ref, norms: Ref) -> None:
    (queries,) = program.scratch.held

    def step(visit: _Visit, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (keys, values), (mixed, peak, total) = visit.matrices, carry
        scores = visit.hide(softmax.scores(program.products(queries, keys)))
        new_peak = jnp.maximum(peak, scores.max(1))
        weights = softmax.exp(scores - _by_row(new_peak, scores))
        decay = softmax.exp(peak - new_peak)
        total = total * decay + weights.sum(1)
        return program.add_mixture(mixed * _by_row(decay, mixed), weights, values), new_peak, total

    peak, total = (program.machine.full((_HELD,), value) for value in (NO_PEAK, 0))
    mixed, peak, total = program.fold(step, (program.zeros(), peak, total))
    norm, at = 1 / total, (program.row, program.head, program.slots)
    program.store(out, mixed * _by_row(norm, mixed))
    peaks[at], norms[at] = peak, norm


def _d_queries_kernel(softmax: Softmax, program: _Program, d_q: Ref) -> None:
    queries, d_mixed = program.scratch.held
    at = program.row, program.head, program.slots
    row_stats = [program.machine.load(x.at[at], axis=0) for x in program.inputs.row_stats]

    def step(visit: _Visit, d_queries: Array) -> Array:
        keys, values = visit.matrices
        scores = softmax.scores(program.products(queries, keys))
        peak, norm, mean = (_by_row(figure, scores) for figure in row_stats)
        weights = softmax.exp(visit.hide(scores) - peak) * norm
        d_logits = weights * (program.products(d_mixed, values) - mean)
        return program.add_mixture(d_queries, softmax.d_products(d_logits, scores), keys)

    program.store(d_q, program.fold(step, program.zeros()))


def _d_keys_and_values_kernel(
    wanted: Sequence[str], softmax: Softmax, program: _Program, *outputs: Ref
) -> None:
    keys, values = program.scratch.held

    def by_query(figure: Ref) -> Array:
        return lax.broadcast_in_dim(program.machine.load(figure, axis=1), program.tile, [1])

    def step(visit: _Visit, sums: dict[str, Array]) -> dict[str, Array]:
        (queries, d_mixed), (peak, norm, mean), sums = visit.matrices, visit.row_stats, dict(sums)
        scores = softmax.scores(program.products(keys, queries))
        weights = softmax.exp(visit.hide(scores) - by_query(peak)) * by_query(norm)
        if "values" in sums:
            sums["values"] = program.add_mixture(sums["values"], weights, d_mixed)
        if "keys" in sums:
            d_logits = weights * (program.products(values, d_mixed) - by_query(mean))
            d_products = softmax.d_products(d_logits, scores)
            sums["keys"] = program.add_mixture(sums["keys"], d_products, queries)
        return sums

    sums = program.fold(step, {name: program.zeros() for name in wanted})
    for name, output in zip(wanted, outputs, strict=True):
        program.store(output, sums[name])
