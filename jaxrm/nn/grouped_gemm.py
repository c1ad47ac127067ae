"""Grouped GEMMs for Hopper, as Mosaic GPU kernels.

Each expert's rows are padded to whole tiles. So no tile spans two experts, no kernel needs a mask,
and no operand is transposed in memory. One program computes one tile of the result, in float32
and in a fixed order. Every side of a matrix must be a multiple of `DEPTH`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

TILE = 128
"""The rows and columns of a tile. A side that this does not divide gets tiles of `DEPTH`."""
DEPTH = 64
"""How much of the contracted axis is copied to shared memory at once."""
_STAGES = 3
"""The blocks in shared memory, which leave room for two programs on a core."""
_SWIZZLED = plgpu.TilingTransform((8, DEPTH)), plgpu.SwizzleTransform(128)

Ref = Any
Rows = Float[Array, "rows features"]
Kernels = Float[Array, "experts outputs inputs"]


class Tiles(NamedTuple):
    """Which tiles of rows belong to which expert."""

    experts: Int[Array, " tiles"]
    starts: Int[Array, " experts+1"]
    """Each expert's first tile, and then the number of tiles in use."""


def grouped_gemm(terms: Sequence[tuple[Rows, Kernels]], tiles: Tiles, transposed: bool) -> Rows:
    """Sum `rows @ kernels[expert]` over the terms, or `rows @ kernels[expert].T` if `transposed`.

    The rows of tiles that are not in use are left unwritten, and may hold anything.
    """
    (rows, kernels), *_ = terms
    columns = kernels.shape[1 if transposed else 2]
    width = math.gcd(columns, TILE)

    def body(experts: Ref, starts: Ref, *refs: Ref) -> None:
        i, j, (*factors, out) = lax.axis_index("rows"), lax.axis_index("columns"), refs
        expert = experts[i]

        @pl.when(i < starts[len(kernels)])
        def _() -> None:
            products = [
                _Product(
                    _Factor(left, (TILE, DEPTH), lambda k: (i, k)),
                    _Factor(right.at[expert], (width, DEPTH), lambda k: (j, k), transposed=True)
                    if transposed
                    else _Factor(right.at[expert], (DEPTH, width), lambda k: (k, j)),
                    steps=left.shape[1] // DEPTH,
                )
                for left, right in zip(factors[::2], factors[1::2], strict=True)
            ]
            _write_sum(products, out.at[pl.ds(i * TILE, TILE), pl.ds(j * width, width)])

    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((len(rows), columns), rows.dtype),
        grid=(len(rows) // TILE, columns // width),
        grid_names=("rows", "columns"),
        kernel_name="grouped_gemm",
    )(*tiles, *(factor for term in terms for factor in term))


def grouped_weight_gradient(dy: Rows, x: Rows, tiles: Tiles) -> Kernels:
    """Return `dy.T @ x` over each expert's rows, which is zero for an expert that has none."""
    shape = len(tiles.starts) - 1, dy.shape[1], x.shape[1]
    height, width = (math.gcd(size, TILE) for size in shape[1:])

    def body(starts: Ref, dy: Ref, x: Ref, out: Ref) -> None:
        expert, i, j = map(lax.axis_index, ("experts", "rows", "columns"))
        first, last = (starts[expert + n] * (TILE // DEPTH) for n in (0, 1))
        product = _Product(
            _Factor(dy, (DEPTH, height), lambda k: (first + k, i), transposed=True),
            _Factor(x, (DEPTH, width), lambda k: (first + k, j)),
            steps=last - first,
        )
        _write_sum([product], out.at[expert, pl.ds(i * height, height), pl.ds(j * width, width)])

    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(shape, x.dtype),
        grid=(shape[0], shape[1] // height, shape[2] // width),
        grid_names=("experts", "rows", "columns"),
        kernel_name="grouped_weight_gradient",
    )(tiles.starts, dy, x)


class _Factor(NamedTuple):
    """A matrix in global memory, and the block of it that each step multiplies."""

    matrix: Ref
    block: tuple[int, int]
    at_step: Callable[[Array], tuple[Any, Any]]
    transposed: bool = False


class _Product(NamedTuple):
    left: _Factor
    right: _Factor
    steps: int | Array

    def add_to(self, total: Ref) -> None:
        factors = self.left, self.right

        def step(_: Any, *blocks: Ref) -> None:
            pairs = zip(blocks, factors, strict=True)
            plgpu.wgmma(total, *(b.transpose((1, 0)) if f.transposed else b for b, f in pairs))
            plgpu.wgmma_wait(1)  # This step's product goes on, so its blocks are released late.

        specs = [
            plgpu.BlockSpec(f.block, f.at_step, transforms=_SWIZZLED, delay_release=1)
            for f in factors
        ]
        pipeline = plgpu.emit_pipeline(
            step, grid=(self.steps,), in_specs=specs, max_concurrent_steps=_STAGES
        )
        pipeline(self.left.matrix, self.right.matrix)
        # What follows reuses the blocks' shared memory, so all four warps must be done with it.
        plgpu.wgmma_wait(0)
        plgpu.commit_smem()


def _write_sum(products: Sequence[_Product], tile: Ref) -> None:
    def add_up(total: Ref) -> Array:
        for product in products:
            product.add_to(total)
        return total[...]

    def write(staging: Ref) -> None:
        staging[...] = result.astype(tile.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staging, tile)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    result = pl.run_scoped(add_up, plgpu.ACC(tile.shape))
    pl.run_scoped(write, plgpu.SMEM(tile.shape, tile.dtype, transforms=_SWIZZLED))
