"""Compute RMSNorm and LayerNorm, in float32."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jaxrm.nn.weight import Weight, WeightFactory
from jaxrm.parallel.sharding import HEAD_AXES


@dataclasses.dataclass(frozen=True)
class NormSpec:
    """A norm spec describes a model's RMSNorm or LayerNorm."""

    eps: float
    centred: bool = False
    """Whether it is a LayerNorm, with a bias, and not an RMSNorm."""
    scale_offset: float = 0.0
    """A number that is added to the stored scale, which is 1 in Gemma."""


class Norm(nnx.Module):
    """This layer normalizes the last axis. Without a `size`, it has no weights."""

    def __init__(self, make: WeightFactory, size: int | None, spec: NormSpec) -> None:
        self.spec = spec
        self.scale: Weight | None = make.vector(size) if size else None
        self.bias: Weight | None = make.vector(size) if size and spec.centred else None

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        # Given more than two axes, XLA's CPU backend takes eight times as long for the gradient.
        shape = x.shape
        x = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
        if self.spec.centred:
            x -= x.mean(-1, keepdims=True)
        x *= lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.spec.eps)
        if self.scale is not None:
            x *= self.scale.local(jnp.float32) + self.spec.scale_offset
        if self.bias is not None:
            x += self.bias.local(jnp.float32)
        return x.reshape(shape)


class NormOfHeads(nnx.Module):
    """This RMSNorm spans all heads together, though a device along `tp` has only some of them.

    Several devices may hold the same head, as long as every head has equally many copies.
    """

    def __init__(self, make: WeightFactory, size: int, spec: NormSpec) -> None:
        self.spec = spec
        self.scale = make.vector(size)

    def __call__(self, x: Float[Array, "... heads head_dim"]) -> Float[Array, "... heads head_dim"]:
        local_width = x.shape[-2] * x.shape[-1]
        flat = x.reshape(-1, local_width).astype(jnp.float32)
        mean_square = lax.pmean(jnp.square(flat).mean(-1, keepdims=True), HEAD_AXES)
        scales = self.scale.local(jnp.float32).reshape(-1, local_width) + self.spec.scale_offset
        scale = scales[lax.axis_index(HEAD_AXES) * len(scales) // lax.axis_size(HEAD_AXES)]
        return (flat * lax.rsqrt(mean_square + self.spec.eps) * scale).reshape(x.shape)
