"""RMS and layer normalization, computed in float32."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jaxrm.nn.weight import Weight, WeightFactory


@dataclasses.dataclass(frozen=True)
class NormSpec:
    eps: float
    centred: bool = False
    """Layer normalization, with a bias, rather than RMS."""
    scale_offset: float = 0.0
    """Added to the stored scale."""


class Norm(nnx.Module):
    def __init__(self, make: WeightFactory, size: int, spec: NormSpec) -> None:
        self.spec = spec
        self.scale = make.vector(size)
        self.bias: Weight | None = make.vector(size) if spec.centred else None

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        # Given more than two axes, XLA's CPU backend takes eight times as long for the gradient.
        shape, x = x.shape, x.reshape(-1, x.shape[-1]).astype(jnp.float32)
        if self.spec.centred:
            x -= x.mean(-1, keepdims=True)
        x *= lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.spec.eps)
        x *= self.scale.local(jnp.float32) + self.spec.scale_offset
        if self.bias is not None:
            x += self.bias.local(jnp.float32)
        return x.reshape(shape)
