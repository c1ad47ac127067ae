"""Launch the delta rule's kernels, copy their blocks, and rebuild the states at anchors.

A **segment** is a run of tokens in one chunk that have the same anchor. A chunk's last segment
continues from the chunk's initial state, and any others are side branches.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from jaxrm.nn import target
from jaxrm.nn.ancestors import Tokens
from jaxrm.nn.hopper import Barriers, Buffer, Emulator, Hopper, Launch, Ref

CHUNK = 64
"""The number of tokens in a chunk, which is the number of rows in one warpgroup's matmul."""
WIDTH = 64
"""The width of a block of a head's values. The kernels treat each block as a head of its own."""
SQUARE = CHUNK, CHUNK

Carry = TypeVar("Carry")
Named = Mapping[str, Any]


class Segments(NamedTuple):
    """This lists the first slot of each of a row's segments, grouped by chunk."""

    firsts: Tokens
    bounds: Int[Array, "rows chunks+1"]
    """The index in `firsts` at which each chunk's group starts, and then the last one's end."""

    @classmethod
    def grouped(cls, is_first: Array, chunks: Tokens) -> "Segments":
        count = chunks.shape[1] // CHUNK
        chunks = jnp.where(is_first, chunks, count)
        sizes = jax.vmap(lambda row: jnp.bincount(row + 1, length=count + 1))(chunks)
        return cls(jnp.argsort(chunks, axis=1, stable=True), sizes.cumsum(1))


class Trees(NamedTuple):
    """This is the structure of the rows' trees, as the kernels read it."""

    subtree_end: Tokens
    anchors: Tokens
    """Each token's anchor, or -1 if its tree starts in its own chunk."""
    by_chunk: Segments
    """The segments that have an anchor, grouped by the chunk that they lie in."""
    by_anchor: Segments
    """The same segments, grouped by their anchor's chunk."""

    @classmethod
    def of(cls, parents: Tokens, subtree_end: Tokens) -> "Trees":
        chunked = lax.cummin(parents.reshape(len(parents), -1, CHUNK), axis=2)
        is_first = (jnp.diff(chunked, prepend=-1) != 0) & (chunked >= 0)
        anchors = chunked.reshape(parents.shape)
        is_first = is_first.reshape(parents.shape)
        slots = lax.broadcasted_iota(jnp.int32, parents.shape, 1)
        by_chunk = Segments.grouped(is_first, slots // CHUNK)
        by_anchor = Segments.grouped(is_first, anchors // CHUNK)
        return cls(subtree_end, anchors, by_chunk, by_anchor)


class Segment(NamedTuple):
    """A segment is known by the chunk that it lies in, and by the slot of its anchor."""

    chunk: Array
    anchor: Array


def launch(
    kernel: Callable[["Program"], None],
    trees: Trees,
    inputs: Named,
    outputs: Named,
    heads: int,
    *,
    streamed: Sequence[str],
    buffers: Mapping[str, Buffer],
    sequential: bool = False,
) -> dict[str, Array]:
    """Run `kernel` for each row, head and chunk, and return its outputs by name.

    A `sequential` kernel runs once for all chunks of a row and head. Each program gets its chunk of
    the `streamed` inputs in shared memory, and the `buffers` besides.
    """
    machine = Emulator() if target.on_cpu() else Hopper()
    rows, length = trees.anchors.shape
    stages = 2 if sequential else 1
    dtype = inputs["k"].dtype
    blocks = {n: Buffer((stages, CHUNK, inputs[n].shape[-1]), dtype, WIDTH) for n in streamed}
    scratch = blocks, Barriers(stages, len(blocks)), dict(buffers), Barriers(1, 2)

    def body(
        program_ids: list[Array], input_refs: Any, output_refs: list[Ref], scratch: Any
    ) -> None:
        tree_refs, named_refs = input_refs
        refs = named_refs | dict(zip(outputs, output_refs, strict=True))
        row, chunk, head = program_ids
        kernel(Program(machine, tree_refs, refs, heads, row, chunk, head, *scratch))

    grid = rows, 1 if sequential else length // CHUNK, heads
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs.values()]
    name = f"delta_rule_{kernel.__name__}"
    # Mosaic's search for layouts gives up on these kernels.
    call = Launch(name, body, grid, (trees, dict(inputs)), shapes, scratch, infers_layouts=False)
    return dict(zip(outputs, machine.run(call, approximate=True), strict=True))


class Program(NamedTuple):
    """A program is one instance of a kernel, at one of its chunks.

    Matrices have the axes (rows, length, heads, features), and vectors (rows, heads, length).
    States have (rows, chunks, heads, key_dim, WIDTH), and the one named "at_start" holds each
    chunk's initial state. An array may have fewer heads than the grid.
    """

    machine: Hopper
    trees: Trees
    refs: Named
    """The inputs and the outputs, in global memory."""
    heads: int
    row: Array
    chunk: Array
    head: Array
    streamed: Named
    """The streamed inputs in shared memory, with a leading axis over the pipeline's stages."""
    arrived: Ref
    """The barriers for the streamed inputs, one for each stage."""
    buffers: Named
    fetched: Ref
    """The barrier for copies from other chunks."""

    def matrix(self, name: str, chunk: Array | None = None) -> Ref:
        return self.refs[name].at[self.row, self._slots(chunk), self._head(name, 2)]

    def vector(self, name: str, chunk: Array | None = None) -> Ref:
        return self.refs[name].at[self.row, self._head(name, 1), self._slots(chunk)]

    def state(self, name: str, chunk: Array | None = None) -> Ref:
        return self.refs[name].at[self.row, self.chunk if chunk is None else chunk, self.head]

    def _slots(self, chunk: Array | None) -> Any:
        return pl.ds((self.chunk if chunk is None else chunk) * CHUNK, CHUNK)

    def _head(self, name: str, axis: int) -> Array:
        return lax.div(self.head, self.heads // self.refs[name].shape[axis])

    def blocks(self) -> Named:
        """Return the chunk of each streamed input, in a kernel that has one chunk."""
        self._start_copies(self.chunk)
        return self._arrived()

    def sweep(self, step: Callable[["Program", Named], None], reverse: bool = False) -> None:
        """Call `step` for each chunk of the row, while the next one's blocks are copied."""
        count = self.trees.anchors.shape[1] // CHUNK
        first, direction = (count - 1, -1) if reverse else (0, 1)

        def iteration(n: Array, _: None) -> None:
            program = self._replace(chunk=first + direction * n)
            pl.when(n + 1 < count)(lambda: self._start_copies(program.chunk + direction))
            step(program, program._arrived())
            self.machine.finish_reading()

        self._start_copies(jnp.int32(first))
        lax.fori_loop(0, count, iteration, None)

    def _start_copies(self, chunk: Array) -> None:
        stage = lax.rem(chunk, self.arrived.shape[0])
        for name, stages in self.streamed.items():
            self.machine.start_copy(
                self.matrix(name, chunk), stages.at[stage], self.arrived.at[stage]
            )

    def _arrived(self) -> Named:
        stage = lax.rem(self.chunk, self.arrived.shape[0])
        self.machine.wait(self.arrived.at[stage])
        return {name: stages.at[stage] for name, stages in self.streamed.items()}

    def stage(self, block: Array, name: str) -> Ref:
        """Write `block` over one of the buffers, which matmuls may have read just now."""
        self.machine.finish_reading()
        return self.machine.stage(block, self.buffers[name])

    def matmul(self, left: Any, right: Ref, transposed: bool = False) -> Array:
        zeros = self.machine.full((CHUNK, right.shape[0 if transposed else 1]), 0)
        return self.machine.add_matmuls(zeros, [(left, right)], transposed)

    def fold(
        self, segments: Segments, step: Callable[[Segment, Carry], Carry], carry: Carry
    ) -> Carry:
        """Call `step` for each of the segments that are grouped under this chunk."""

        def iteration(n: Array, carry: Carry) -> Carry:
            first = segments.firsts[self.row, n]
            return step(Segment(lax.div(first, CHUNK), self.trees.anchors[self.row, first]), carry)

        start, stop = (segments.bounds[self.row, self.chunk + i] for i in (0, 1))
        return lax.fori_loop(start, stop, iteration, carry)

    def last_anchor(self, chunk: Array) -> Array:
        """Return the anchor of the chunk's last token, whose state is the chunk's initial state."""
        return self.trees.anchors[self.row, chunk * CHUNK + CHUNK - 1]

    def decays(self) -> tuple[Array, Array]:
        """Return the decay from each column's token to each row's, and a strictly lower mask."""
        machine = self.machine
        log_decay = self.vector("log_decay")
        reader, writer = (machine.iota(SQUARE, axis) for axis in (0, 1))
        ends = machine.load(self.trees.subtree_end.at[self.row, self._slots(None)], 1)
        seen = (writer <= reader) & (self.chunk * CHUNK + reader < broadcast(ends, SQUARE, 1))
        at_reader, at_writer = (
            broadcast(machine.load(log_decay, axis), SQUARE, axis) for axis in (0, 1)
        )
        return jnp.exp(jnp.where(seen, at_reader - at_writer, -jnp.inf)), writer < reader

    def from_anchor(self, segment: Segment) -> Array:
        """Return the decay from the segment's anchor to each token, or 0 outside the segment."""
        anchors = self.machine.load(self.trees.anchors.at[self.row, self._slots(segment.chunk)], 0)
        log_decay = self.machine.load(self.vector("log_decay", segment.chunk), 0)
        return jnp.where(anchors == segment.anchor, jnp.exp(log_decay), 0)

    def to_anchor(self, anchor: Array) -> tuple[Array, Array, Array]:
        """Return the decays to `anchor` from its chunk's initial state and tokens, and beta."""
        chunk = lax.div(anchor, CHUNK)
        load = self.machine.load
        slots = chunk * CHUNK + self.machine.iota((CHUNK,), 0)
        ends = load(self.trees.subtree_end.at[self.row, self._slots(chunk)], 0)
        log_decay, beta = (load(self.vector(name, chunk), 0) for name in ("log_decay", "beta"))
        at_anchor = self.refs["log_decay"][self.row, self._head("log_decay", 1), anchor]
        on_path = (slots <= anchor) & (anchor < ends)
        return (
            jnp.exp(at_anchor),
            jnp.exp(jnp.where(on_path, at_anchor - log_decay, -jnp.inf)),
            beta,
        )

    def anchor_state(self, segment: Segment) -> Array:
        """Rebuild the state at the segment's anchor, from that chunk's initial state and `u`."""
        chunk = lax.div(segment.anchor, CHUNK)
        self._fetch("k", "u", chunk)
        state_decay, token_decays, beta = self.to_anchor(segment.anchor)
        initial_state = self.machine.load(self.state("at_start", chunk))
        return self._add_outer_products(state_decay * initial_state, token_decays * beta)

    def d_anchor_state(self, segment: Segment) -> Array:
        """Return the gradient that the segment sends to the state at its anchor.

        It comes through the segment's tokens, and for a last segment also through the initial
        state.
        """
        chunk = segment.chunk
        self._fetch("q", "d_out", chunk)
        weights = self.from_anchor(segment)
        d_initial_state = self.machine.load(self.state("d_at_start", chunk))
        is_last = (segment.anchor == self.last_anchor(chunk)).astype(jnp.float32)
        d_state = self._add_outer_products(is_last * d_initial_state, weights)
        self._fetch("k", "dv", chunk)
        return self._add_outer_products(d_state, -weights)

    def _fetch(self, keys: str, values: str, chunk: Array) -> None:
        """Start to copy two matrices of another chunk to "far_keys" and "far_values"."""
        self.machine.finish_reading()
        for name, buffer in ((keys, "far_keys"), (values, "far_values")):
            self.machine.start_copy(
                self.matrix(name, chunk), self.buffers[buffer], self.fetched.at[0]
            )

    def _add_outer_products(self, state: Array, weights: Array) -> Array:
        """Add the outer products of the fetched keys and values, each times its token's weight."""
        self.machine.wait(self.fetched.at[0])
        values = self.stage(scale_rows(self.buffers["far_values"][...], weights), "far_values")
        operands = [(self.buffers["far_keys"], values)]
        return self.machine.add_matmuls(state, operands, transposed=False, left_transposed=True)


def broadcast(vector: Array, shape: tuple[int, ...], axis: int) -> Array:
    """Broadcast `vector` to `shape`, in which it lies along `axis`."""
    return lax.broadcast_in_dim(vector, shape, [axis])


def scale_rows(block: Array, weights: Array) -> Array:
    """Multiply each row of `block` by its weight, in float32."""
    return block.astype(jnp.float32) * broadcast(weights, block.shape, 0)
