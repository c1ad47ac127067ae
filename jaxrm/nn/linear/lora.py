"""A low-rank term beside a projection, split over the mesh as the projection is."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxrm.nn.linear.matmul import project
from jaxrm.nn.weight import FLOAT32, WeightFactory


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

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        """Where the inputs are split over `tp`, this is a partial sum, as the projection's is."""
        narrow = project(x, self.a.gathered(x.dtype), jnp.float32) * self.scale.local(jnp.float32)
        return project(narrow, self.b.gathered(x.dtype))
