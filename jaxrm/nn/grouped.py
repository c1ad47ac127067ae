"""Project the rows of all experts at once by grouped GEMMs, with their LoRA terms and biases.

`experts.py` is the portable way to the same result.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from jaxrm.nn import grouped_gemm as gemm
from jaxrm.nn.attention.backends import why_no_mosaic
from jaxrm.nn.experts import Blocking, Routes
from jaxrm.nn.grouped_gemm import DEPTH, TILE, Kernels, Rows, Tiles
from jaxrm.nn.linear import Linear
from jaxrm.parallel.placement import row_major
from jaxrm.parallel.runtime import Hardware


def why_not_grouped(hardware: Hardware, dtype: np.dtype) -> str:
    """Return why the grouped GEMM can't be used, or nothing."""
    if dtype.itemsize != 2:
        return f"the grouped GEMM does not compute in {dtype.name}"
    return why_no_mosaic(hardware, "the grouped GEMM")


class Groups(NamedTuple):
    """A row for each choice of an expert, sorted by expert and padded with zeros to whole tiles.

    The rows after the tiles in use may hold anything, so nothing that is kept may depend on them.
    """

    routes: Routes

    @classmethod
    def of(cls, chosen: Int[Array, "tokens chosen"], experts: int) -> "Groups":
        routes = Routes.of(chosen, experts, Blocking.sized(TILE, chosen.size, experts))
        return cls(jax.tree.map(lambda a: checkpoint_name(a, "choices"), routes))

    def spread(self, x: Float[Array, "tokens hidden"]) -> Rows:
        """Copy each token to its rows."""
        return _spread(x, self.routes)

    def collected(self, rows: Rows) -> Float[Array, "tokens hidden"]:
        """Sum each token's rows, in an order that is always the same."""
        return _collect(rows, self.routes)

    def shares(self, of_choices: Float[Array, "tokens chosen"]) -> Float[Array, " rows"]:
        zeros = jnp.zeros(self.routes.choices.size, of_choices.dtype)
        return zeros.at[self.routes.places].add(of_choices, mode="drop")

    def project(self, linears: Sequence[Linear], x: Rows) -> list[Rows]:
        """Apply each of `linears` to `x`. They have one shape, with a leading axis over experts."""
        kernels = [jax.vmap(lambda k: k.gathered(x.dtype))(linear.kernel) for linear in linears]
        # Left free, a GPU's compiler keeps a transposed copy of all the layers' experts.
        padded = [_padded(row_major(kernel), TILE, TILE) for kernel in kernels]
        tiles = Tiles(self.routes.experts, self.routes.starts)
        low_rank, trains = _LowRank.of(linears, x.dtype), linears[0].kernel_trains
        ys = _project(trains, _padded(x, TILE, TILE), padded, low_rank, tiles)
        return [
            self._with_bias(linear, y[:, : kernel.shape[1]])
            for linear, kernel, y in zip(linears, kernels, ys, strict=True)
        ]

    def _with_bias(self, linear: Linear, y: Rows) -> Rows:
        if linear.bias is None:
            return y
        experts, bias = self.routes.experts, linear.bias.local(jnp.float32)
        of_tiles = jnp.matmul(jax.nn.one_hot(experts, len(bias)), bias, precision="highest")
        in_use = jnp.arange(len(experts))[:, None] < self.routes.turns
        of_tiles = jnp.where(in_use, of_tiles, 0)  # Or its gradient would sum unwritten rows.
        biased = y.reshape(len(experts), TILE, -1) + of_tiles[:, None]
        return biased.astype(y.dtype).reshape(y.shape)


class _LowRank(NamedTuple):
    """The low-rank terms of projections that share their input, side by side along the rank.

    So one narrow GEMM serves them all, and `b` adds only a step to its projection's own GEMM.
    """

    a: Float[Array, "experts ranks inputs"]
    bs: list[Float[Array, "experts outputs ranks"]]
    """For each projection, scaled. It is zero at the ranks of the others."""

    @classmethod
    def of(cls, linears: Sequence[Linear], dtype: np.dtype) -> "_LowRank | None":
        terms = [(linear, *pair) for linear in linears for pair in linear.factors(dtype)]
        if not terms:
            return None
        a = jnp.concatenate([a for _, a, _ in terms], axis=1)
        bs = [
            jnp.concatenate(
                [b if owner is linear else jnp.zeros_like(b) for owner, _, b in terms], 2
            )
            for linear in linears
        ]
        return cls(_padded(a, DEPTH, TILE), [_padded(b, TILE, DEPTH) for b in bs])


def _padded(matrices: Array, rows: int, columns: int) -> Array:
    """Pad the last two axes with zeros, to multiples of `rows` and `columns`."""
    height, width = matrices.shape[-2:]
    leading = [(0, 0)] * (matrices.ndim - 2)
    return jnp.pad(matrices, [*leading, (0, -height % rows), (0, -width % columns)])


def _project_and_save(
    trains: bool, x: Rows, kernels: list[Kernels], low_rank: _LowRank | None, tiles: Tiles
) -> tuple[list[Rows], Any]:
    terms, narrow = [[(x, kernel)] for kernel in kernels], None
    if low_rank:
        narrow = checkpoint_name(gemm.grouped_gemm([(x, low_rank.a)], tiles, True), "projection")
        terms = [[*own, (narrow, b)] for own, b in zip(terms, low_rank.bs, strict=True)]
    ys = [gemm.grouped_gemm(own, tiles, True) for own in terms]
    return ys, (x, kernels, low_rank, tiles, narrow)


def _project_back(trains: bool, saved: Any, dys: list[Rows]) -> tuple[Any, ...]:
    x, kernels, low_rank, tiles, narrow = saved
    terms, d_low_rank = list(zip(dys, kernels, strict=True)), None
    if low_rank:
        d_narrow = gemm.grouped_gemm(list(zip(dys, low_rank.bs, strict=True)), tiles, False)
        terms.append((d_narrow, low_rank.a))
        d_bs = [gemm.grouped_weight_gradient(dy, narrow, tiles) for dy in dys]
        d_low_rank = _LowRank(gemm.grouped_weight_gradient(d_narrow, x, tiles), d_bs)
    d_kernels = [gemm.grouped_weight_gradient(dy, x, tiles) if trains else None for dy in dys]
    return gemm.grouped_gemm(terms, tiles, False), d_kernels, d_low_rank, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _project(trains: bool, *operands: Any) -> list[Rows]:
    """`trains` says whether the kernels need a gradient."""
    return _project_and_save(trains, *operands)[0]


_project.defvjp(_project_and_save, _project_back)


# Each of these two is the other's transpose, so that no gradient is scattered. Without the
# barriers, XLA would compute a token's input again for each of its rows.
@jax.custom_vjp
def _spread(x: Array, routes: Routes) -> Array:
    with_zeros = lax.optimization_barrier(jnp.pad(x, ((0, 1), (0, 0))))
    tokens = routes.choices.ravel() // routes.places.shape[1]
    return with_zeros.at[tokens].get(mode="promise_in_bounds")


@jax.custom_vjp
def _collect(rows: Array, routes: Routes) -> Array:
    return lax.optimization_barrier(routes.collected(rows))


_spread.defvjp(
    lambda x, routes: (_spread(x, routes), routes),
    lambda routes, cotangent: (_collect(cotangent, routes), None),
)
_collect.defvjp(
    lambda rows, routes: (_collect(rows, routes), routes),
    lambda routes, cotangent: (_spread(cotangent, routes), None),
)
