"""Compute tree attention with Mosaic GPU kernels, for Hopper.

A program multiplies one streamed block while the next is on its way to shared memory. Tensor cores
can't multiply float32 exactly, so a float32 matrix is split into three bfloat16 **terms** that add
up to it.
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
from jaxrm.nn.hopper import Barriers, Buffer, Emulator, Hopper, Launch, Ref

_HELD = 64
"""The number of slots in a held block, which is the number of rows in one warpgroup's matmul."""
_STAGES = 2
"""The number of streamed blocks in shared memory. With more, fewer programs would share an SM."""
_MAX_HEAD_DIM_FOR_FUSED_DKV = 128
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
    out, row_max, inv_sum = _launch(
        "forward", _forward_kernel, softmax, trees, [q], [k, v], [q, per_query, per_query]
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
    (d_q,) = _launch(
        "d_queries", _d_queries_kernel, softmax, trees, [q, d_out], [k, v], [q], row_stats
    )

    def gradients(*wanted: str) -> Sequence[Array]:
        name = "d_" + "_and_".join(wanted)
        outputs = [k] * len(wanted)
        kernel = functools.partial(_d_keys_and_values_kernel, wanted)
        return _launch(
            name, kernel, softmax, trees, [k, v], [q, d_out], outputs, row_stats, holds_keys=True
        )

    if q.shape[-1] <= _MAX_HEAD_DIM_FOR_FUSED_DKV:
        d_k, d_v = gradients("keys", "values")
    else:
        (d_k,) = gradients("keys")
        (d_v,) = gradients("values")
    return d_q, d_k, d_v


attend = Kernels(_sizes, _forward, _backward).attend


class _Inputs(NamedTuple):
    """These are arrays outside a kernel, and references inside it. A matrix is a list of terms."""

    trees: Trees
    visits: Visits
    held: list[Terms]
    streamed: list[Terms]
    row_stats: Sequence[Ref]


class _Scratch(NamedTuple):
    """This is a program's shared memory. Streamed blocks have a buffer and barrier per stage."""

    held: Any
    held_arrived: Any
    streamed: Any
    row_stats: Any
    """The streamed statistics, which exist only where queries are streamed."""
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
    machine = Emulator() if target.on_cpu() else Hopper()
    rows, length, heads, width = held[0].shape
    held_terms, streamed_terms = list(map(_terms, held)), list(map(_terms, streamed))
    count = len(held_terms[0])
    dtype = held_terms[0][0].dtype
    size = 64 if count == 1 else 32  # Three terms leave less room in shared memory.
    visits = query_visits(trees, size, _HELD) if holds_keys else key_visits(trees, _HELD, size)
    streamed_stats = len(row_stats) if holds_keys else 0
    scratch = _Scratch(
        held=[[Buffer((_HELD, width), dtype, size)] * count] * len(held),
        held_arrived=Barriers(1, count * len(held)),
        streamed=[[Buffer((_STAGES, size, width), dtype, size)] * count] * len(streamed),
        row_stats=[Buffer((_STAGES, size), jnp.float32)] * streamed_stats,
        arrived=Barriers(_STAGES, count * len(streamed) + streamed_stats),
    )

    def body(
        program_ids: list[Array], inputs: _Inputs, outputs: list[Ref], scratch: _Scratch
    ) -> None:
        row, block, head = program_ids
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
    """Split `x` into 16-bit arrays that add up to it, the largest first."""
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
    """A visit is a streamed block that has arrived in shared memory."""

    matrices: Sequence[Terms]
    row_stats: list[Ref]
    mask: Callable[[Array], Array]
    """Masks a tile of scores."""


class _Program(NamedTuple):
    """A program is one instance of a kernel. Its tiles are held slots by streamed slots."""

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
        """Return float32 zeros in the shape of a held block."""
        return self.machine.full(self.scratch.held[0][0].shape, 0)

    def store(self, output: Ref, block: Array) -> None:
        """Write this program's block of `output`. Call it last: it overwrites the held block."""
        place = output.at[self.row, self.slots, self.head]
        staging = self.scratch.held[0][0]
        self.machine.store(block.astype(output.dtype), place, staging)

    def dots(self, held: Terms, streamed: Terms) -> Array:
        """Return `held @ streamed.T`: the dot product of each held slot with each streamed one."""
        zeros = self.machine.full(self.tile, 0)
        return self.machine.add_matmuls(zeros, _term_pairs(held, streamed), transposed=True)

    def add_matmul(self, sums: Array, tile: Array, streamed: Terms) -> Array:
        """Return `sums + tile @ streamed`."""
        terms = [tile.astype(streamed[0].dtype)]
        for _ in streamed[1:]:
            tile -= terms[-1].astype(jnp.float32)
            terms.append(tile.astype(streamed[0].dtype))
        operands = _term_pairs(terms, streamed)
        if len(terms) == 1:
            return self.machine.add_matmuls(sums, operands, transposed=False)
        # Tensor cores truncate as they add, which over a long row would show in float32.
        return sums + self.machine.add_matmuls(self.zeros(), operands, transposed=False)

    def fold(self, step: Callable[[_Visit, Carry], Carry], carry: Carry) -> Carry:
        """Load the held block, and call `step` for each block that it visits.

        Every copy that starts is waited for: visit `n` is fetched only if `n < count`.
        """
        machine, inputs, scratch = self.machine, self.inputs, self.scratch
        partial_end, count = (
            inputs.visits.ends[self.row, self.block, i] * self._group for i in (0, 1)
        )
        for sources, targets in zip(inputs.held, scratch.held, strict=True):
            for source, buffer in zip(sources, targets, strict=True):
                block = source.at[self.row, self.slots, self.head]
                machine.start_copy(block, buffer, scratch.held_arrived.at[0])
        for n in range(_STAGES):
            pl.when(n < count)(functools.partial(self._fetch, jnp.int32(n)))
        machine.wait(scratch.held_arrived.at[0])

        def visit(masked: bool, n: Array, carry: Carry) -> Carry:
            def mask(tile: Array) -> Array:
                return jnp.where(self._seen(n), tile, -jnp.inf) if masked else tile

            stage = lax.rem(n, _STAGES)
            machine.wait(scratch.arrived.at[stage])
            matrices = [[term.at[stage] for term in terms] for terms in scratch.streamed]
            carry = step(_Visit(matrices, [x.at[stage] for x in scratch.row_stats], mask), carry)
            machine.finish_reading()
            pl.when(n + _STAGES < count)(functools.partial(self._fetch, n + _STAGES))
            return carry

        carry = lax.fori_loop(0, partial_end, functools.partial(visit, True), carry)
        return lax.fori_loop(partial_end, count, functools.partial(visit, False), carry)

    @property
    def _heads(self) -> tuple[int, int]:
        """Return the number of heads of the held arrays, and of the streamed ones."""
        return self.inputs.held[0][0].shape[2], self.inputs.streamed[0][0].shape[2]

    @property
    def _group(self) -> int:
        """Return how often a streamed block is visited: once per query head of a held KV head."""
        held, streamed = self._heads
        return streamed // held if self.holds_keys else 1

    def _streamed(self, n: Array) -> tuple[Array, Any]:
        """Return the first slot of visit `n`, and the slots to read."""
        spans = self.inputs.visits.spans.at[self.row, self.block]
        size = self.tile[1]
        length = self.inputs.trees.positions.shape[1]
        start, read = visited(spans, lax.div(n, self._group), length, size)
        return start, pl.ds(read, size)

    def _fetch(self, n: Array) -> None:
        """Start to copy the block of visit `n` to shared memory."""
        inputs, scratch = self.inputs, self.scratch
        stage = lax.rem(n, _STAGES)
        _, slots = self._streamed(n)
        barrier = scratch.arrived.at[stage]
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
        """Return the mask for the tile of visit `n`."""
        trees = self.inputs.trees
        start, streamed = self._streamed(n)
        starts = self.block * _HELD, start
        slots = self.slots, streamed
        query_axis, key_axis = (1, 0) if self.holds_keys else (0, 1)

        def along(axis: int, per_slot: Ref) -> Array:
            vector = per_slot.at[self.row, slots[axis]]
            return lax.broadcast_in_dim(self.machine.load(vector, axis), self.tile, [axis])

        query, key = (
            starts[axis] + self.machine.iota(self.tile, axis) for axis in (query_axis, key_axis)
        )
        ends = along(key_axis, trees.subtree_end)
        if trees.window is None:
            return visible(query, key, ends, query, key, None)
        positions = along(query_axis, trees.positions), along(key_axis, trees.positions)
        return visible(query, key, ends, *positions, trees.window[0])


def _term_pairs(left: Terms, right: Terms) -> list[tuple[Any, Ref]]:
    """Return the pairs of terms whose product matters in float32, the smallest first."""
    orders = reversed(range(len(right)))
    return [(left[i], right[order - i]) for order in orders for i in range(order + 1)]


def _by_row(stat: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(stat, like.shape, [0])


def _forward_kernel(
    softmax: Softmax, program: _Program, out: Ref, max_ref: Ref, inv_sum_ref: Ref
) -> None:
    """Compute the output of a block of queries with an online softmax."""
    (queries,) = program.scratch.held

    def step(visit: _Visit, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        keys, values = visit.matrices
        acc, row_max, row_sum = carry
        scores = visit.mask(softmax.scores(program.dots(queries, keys)))
        new_max = jnp.maximum(row_max, scores.max(1))
        probs = softmax.exp(scores - _by_row(new_max, scores))
        rescale = softmax.exp(row_max - new_max)
        row_sum = row_sum * rescale + probs.sum(1)
        return program.add_matmul(acc * _by_row(rescale, acc), probs, values), new_max, row_sum

    row_max, row_sum = (program.machine.full((_HELD,), value) for value in (INITIAL_MAX, 0))
    acc, row_max, row_sum = program.fold(step, (program.zeros(), row_max, row_sum))
    inv_sum = 1 / row_sum
    at = program.row, program.head, program.slots
    program.store(out, acc * _by_row(inv_sum, acc))
    max_ref[at], inv_sum_ref[at] = row_max, inv_sum


def _d_queries_kernel(softmax: Softmax, program: _Program, d_q: Ref) -> None:
    """Compute `dq` for a block of queries."""
    queries, d_out = program.scratch.held
    at = program.row, program.head, program.slots
    row_stats = [program.machine.load(x.at[at], axis=0) for x in program.inputs.row_stats]

    def step(visit: _Visit, d_queries: Array) -> Array:
        keys, values = visit.matrices
        scores = softmax.scores(program.dots(queries, keys))
        row_max, inv_sum, delta = (_by_row(stat, scores) for stat in row_stats)
        probs = softmax.exp(visit.mask(scores) - row_max) * inv_sum
        d_logits = probs * (program.dots(d_out, values) - delta)
        return program.add_matmul(d_queries, softmax.d_qk(d_logits, scores), keys)

    program.store(d_q, program.fold(step, program.zeros()))


def _d_keys_and_values_kernel(
    wanted: Sequence[str], softmax: Softmax, program: _Program, *outputs: Ref
) -> None:
    """Compute `dk`, `dv` or both for a block of keys, as `wanted` says."""
    keys, values = program.scratch.held

    def by_query(stat: Ref) -> Array:
        return lax.broadcast_in_dim(program.machine.load(stat, axis=1), program.tile, [1])

    def step(visit: _Visit, sums: dict[str, Array]) -> dict[str, Array]:
        queries, d_out = visit.matrices
        row_max, inv_sum, delta = visit.row_stats
        sums = dict(sums)
        scores = softmax.scores(program.dots(keys, queries))
        probs = softmax.exp(visit.mask(scores) - by_query(row_max)) * by_query(inv_sum)
        if "values" in sums:
            sums["values"] = program.add_matmul(sums["values"], probs, d_out)
        if "keys" in sums:
            d_logits = probs * (program.dots(values, d_out) - by_query(delta))
            d_qk = softmax.d_qk(d_logits, scores)
            sums["keys"] = program.add_matmul(sums["keys"], d_qk, queries)
        return sums

    sums = program.fold(step, {name: program.zeros() for name in wanted})
    for name, output in zip(wanted, outputs, strict=True):
        program.store(output, sums[name])
