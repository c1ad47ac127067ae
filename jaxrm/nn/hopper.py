"""Wrap the few Hopper instructions that the Mosaic kernels use, and emulate them on a CPU.

JAX's own interpreter for Mosaic GPU is private, calls Python for each instruction, and runs neither
under remat nor on a mesh. So tests use it to look for races, and a CPU uses Pallas's plain one.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array

Ref = Any
Operands = Sequence[tuple[Array | Ref, Ref]]
"""Pairs of matrices. The right one is in shared memory, and the left may also be in registers."""

_GRID_NAMES = ("x", "y", "z")
_TILE = plgpu.Layout.WGMMA


def _layout(shape: tuple[int, ...]) -> Any:
    return _TILE if len(shape) == 2 else _TILE.reduce(1)


class Buffer(NamedTuple):
    """A buffer is an array in shared memory."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    panel: int = 0
    """The width of a swizzled tile in columns for an operand of a matmul, and otherwise 0."""


class Barriers(NamedTuple):
    """These barriers signal that copies to shared memory have arrived."""

    number: int
    copies: int
    """The number of copies that each barrier waits for at a time."""


class Launch(NamedTuple):
    """A launch runs `body(program_ids, inputs, outputs, scratch)` on references, over a grid."""

    name: str
    body: Callable[..., None]
    grid: tuple[int, int, int]
    inputs: Any
    outputs: list[jax.ShapeDtypeStruct]
    scratch: Any
    """A tree of `Buffer`s and `Barriers`."""
    infers_layouts: bool = True
    """Whether Mosaic infers layouts. If not, an array in registers keeps its first layout."""

    def flat(
        self, program_ids: Callable[[], list[Array]]
    ) -> tuple[Callable[..., None], list, list]:
        """Return the body as a function of flat references, with the flat inputs and scratch."""
        inputs, input_tree = jax.tree.flatten(self.inputs)
        scratch, scratch_tree = jax.tree.flatten(
            self.scratch, lambda node: isinstance(node, Buffer | Barriers)
        )
        first_output, first_scratch = len(inputs), len(inputs) + len(self.outputs)

        def body(*refs: Ref) -> None:
            self.body(
                program_ids(),
                jax.tree.unflatten(input_tree, refs[:first_output]),
                refs[first_output:first_scratch],
                jax.tree.unflatten(scratch_tree, refs[first_scratch:]),
            )

        return body, inputs, scratch


class Hopper:
    """This class emits Hopper's instructions.

    A program is one warpgroup, which starts its own copies. So no other can keep it waiting.
    """

    def run(self, launch: Launch, approximate: bool) -> Sequence[Array]:
        """Launch a kernel and return its outputs. `approximate` allows fast exp and tanh."""

        def allocate(spec: Buffer | Barriers) -> Any:
            if isinstance(spec, Barriers):
                return plgpu.Barrier(num_arrivals=spec.copies, num_barriers=spec.number)
            if not spec.panel:
                return plgpu.SMEM(spec.shape, spec.dtype)
            swizzle = plgpu.SwizzleTransform(spec.panel * jnp.dtype(spec.dtype).itemsize)
            transforms = plgpu.TilingTransform((8, spec.panel)), swizzle
            return plgpu.SMEM(spec.shape, spec.dtype, transforms=transforms)

        body, inputs, scratch = launch.flat(lambda: list(map(lax.axis_index, _GRID_NAMES)))
        semantics = plgpu.LoweringSemantics["Warpgroup" if launch.infers_layouts else "Lane"]
        return plgpu.kernel(
            body,
            out_type=launch.outputs,
            scratch_types=list(map(allocate, scratch)),
            grid=launch.grid,
            grid_names=_GRID_NAMES,
            kernel_name=launch.name,
            compiler_params=plgpu.CompilerParams(
                approx_math=approximate, lowering_semantics=semantics
            ),
        )(*inputs)

    def start_copy(self, source: Ref, target: Ref, barrier: Ref) -> None:
        plgpu.copy_gmem_to_smem(source, target, barrier)

    def wait(self, barrier: Ref) -> None:
        plgpu.barrier_wait(barrier)

    def finish_reading(self) -> None:
        """Synchronize the four warps, so that a copy may overwrite shared memory that they read."""
        plgpu.commit_smem()

    def stage(self, block: Array, buffer: Ref) -> Ref:
        """Write `block` to shared memory, where matmuls and copies can then read it."""
        buffer[...] = block.astype(buffer.dtype)
        self.finish_reading()
        return buffer

    def copy_out(self, *copies: tuple[Ref, Ref]) -> None:
        """Copy each staged buffer to its place in global memory, and wait for them all."""
        for buffer, target in copies:
            plgpu.copy_smem_to_gmem(buffer, target)
        plgpu.wait_smem_to_gmem(0)

    def store(self, block: Array, target: Ref, staging: Ref) -> None:
        """Write `block` to global memory.

        A 16-bit block goes through `staging`, as registers hold it in runs that are too short.
        """
        if block.dtype == jnp.float32:
            target[...] = block
        else:
            self.copy_out((self.stage(block, staging), target))

    def full(self, shape: tuple[int, ...], value: float) -> Array:
        """Return a float32 tile that is filled with `value`, or a vector along a tile's rows."""
        return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), _layout(shape))

    def iota(self, shape: tuple[int, ...], axis: int) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=_layout(shape))

    def load(self, source: Ref, axis: int | None = None) -> Array:
        """Load a tile, or a vector that lies along a tile's `axis`."""
        load: Any = plgpu.load  # Before JAX 0.11.2, where it is never called, it took an index too.
        layout = _TILE if axis is None else _TILE.reduce(1 - axis)
        return load(source, layout=layout, optimized=False)

    def add_matmuls(
        self, sums: Array, operands: Operands, transposed: bool, left_transposed: bool = False
    ) -> Array:
        """Return `sums` plus each `left @ right`. `transposed` applies to the right operands."""

        def multiply(accumulator: Ref) -> None:
            for left, right in operands:
                left = left.transpose((1, 0)) if left_transposed else left
                plgpu.wgmma(accumulator, left, right.transpose((1, 0)) if transposed else right)

        return pl.run_state(multiply)(plgpu.ACC.init(sums))


class Emulator(Hopper):
    """This class runs kernels on a CPU: programs run one by one, and copies finish at once."""

    def run(self, launch: Launch, approximate: bool) -> Sequence[Array]:
        def allocate(spec: Buffer | Barriers) -> Any:
            if isinstance(spec, Barriers):
                return pl.ANY((spec.number,), jnp.int32)
            return pl.ANY(spec.shape, jnp.dtype(spec.dtype))

        body, inputs, scratch = launch.flat(lambda: [pl.program_id(axis) for axis in range(3)])
        return pl.pallas_call(
            body,
            out_shape=launch.outputs,
            scratch_shapes=list(map(allocate, scratch)),
            grid=launch.grid,
            name=launch.name,
            interpret=True,
        )(*inputs)

    def start_copy(self, source: Ref, target: Ref, barrier: Ref) -> None:
        target[...] = source[...]

    def wait(self, barrier: Ref) -> None:
        pass

    def finish_reading(self) -> None:
        pass

    def copy_out(self, *copies: tuple[Ref, Ref]) -> None:
        for buffer, target in copies:
            target[...] = buffer[...]

    def full(self, shape: tuple[int, ...], value: float) -> Array:
        return jnp.full(shape, value, jnp.float32)

    def iota(self, shape: tuple[int, ...], axis: int) -> Array:
        return lax.broadcasted_iota(jnp.int32, shape, axis)

    def load(self, source: Ref, axis: int | None = None) -> Array:
        return source[...]

    def add_matmuls(
        self, sums: Array, operands: Operands, transposed: bool, left_transposed: bool = False
    ) -> Array:
        for pair in operands:
            left, right = (matrix[...].astype(jnp.float32) for matrix in pair)
            if left_transposed:
                left = left.T
            if transposed:
                right = right.T
            sums += jnp.matmul(left, right, precision="highest")
        return sums
