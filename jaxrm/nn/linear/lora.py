"""A low-rank term beside a projection, split over the mesh as the projection is."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxrm.nn import target
from jaxrm.nn.linear.matmul import project
from jaxrm.nn.weight import FLOAT32, WeightFactory

_ALIGNMENT = 64
"""cuBLAS is fastest where the contracted axis is a multiple of this."""

Factors = tuple[Float[Array, "*experts rank inputs"], Float[Array, "*experts outputs rank"]]


class LowRank(nnx.Module):
    """`scale * b @ a`. The scale is a frozen weight, because it may differ between layers.

    A layer of lower rank than its stack is padded with zeros, which get no gradient.
    """

    def __init__(
        self,
        make: WeightFactory,
        shape: tuple[int, int],
        axes: tuple[str | None, str | None],
        rank: int,
        borrows_a: bool = False,
    ) -> None:
        if not borrows_a:
            self.a = make.matrix((rank, shape[1]), (None, axes[1]))
        self.b = make.matrix((shape[0], rank), (axes[0], None))
        self.scale = dataclasses.replace(make, trainable=False, frozen_type=FLOAT32).vector(1)

    def factors(self, dtype: DTypeLike) -> Factors:
        """Return `a` and `scale * b`, with any leading axis over experts."""
        scaled = self.b.gathered(dtype) * self.scale.local(jnp.float32)[..., None]
        return self.a.gathered(dtype), scaled.astype(dtype)


def project_with_factors(
    x: Float[Array, "... inputs"], kernel: Float[Array, "outputs inputs"], terms: Sequence[Factors]
) -> Float[Array, "... outputs"]:
    """Return `x @ (kernel + b @ a).T`, summed over the terms, without rounding `b @ a` away.

    Where the inputs are split over `tp`, this is a partial sum, as a plain projection's is.
    """
    a, b = (jnp.concatenate(side, axis) for axis, side in enumerate(zip(*terms, strict=True)))
    if target.on_cpu():
        return project(x, kernel) + project(project(x, a), b)
    return _in_one_gemm(x.reshape(-1, x.shape[-1]), kernel, a, b).reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def _in_one_gemm(x: Array, kernel: Array, a: Array, b: Array) -> Array:
    """On an accelerator, a term's cost is the memory that it moves, and not its arithmetic.

    To add it afterwards takes another pass over the result. So each pass moves it into the main
    GEMM wherever the copies that this needs are smaller than that result.
    """
    return _forward(x, kernel, a, b)[0]


def _forward(x: Array, kernel: Array, a: Array, b: Array) -> tuple[Array, tuple[Array, ...]]:
    narrow = checkpoint_name(project(x, a), "projection")
    if x.size + kernel.size < len(x) * len(kernel):
        room = (0, 0), (0, -len(a) % _ALIGNMENT)
        longer = (
            jnp.hstack([own, jnp.pad(more, room)]) for own, more in ((x, narrow), (kernel, b))
        )
        y = project(*longer)
    else:
        y = project(x, kernel) + project(narrow, b)
    return y, (x, kernel, a, b, narrow)


def _backward(saved: tuple[Array, ...], dy: Array) -> tuple[Array, ...]:
    x, kernel, a, b, narrow = saved
    d_narrow = project(dy, b.T)
    if kernel.size < x.size:
        dx = project(dy, (kernel + project(b, a.T)).T)
    else:
        dx = project(dy, kernel.T) + project(d_narrow, a.T)
    return dx, project(dy.T, x.T), project(d_narrow.T, x.T), project(dy.T, narrow.T)


_in_one_gemm.defvjp(_forward, _backward)
