"""A head maps the hidden state at a read-out to its scores, always in float32.

Every new head is affine in the hidden state, which is what lets each be exported as a stock one.
"""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, UInt32

from jaxrm.models.decoder import Decoder
from jaxrm.nn.weight import Weight, WeightFactory, gather_shards
from jaxrm.parallel.sharding import HEAD_AXES

HeadKind = Literal["hidden", "vocabulary", "verifier"]


@dataclasses.dataclass(frozen=True)
class HeadSpec:
    """The form of a head, which by its `kind` computes one of these.

    - `hidden`: `kernel @ h + bias`.
    - `vocabulary`: `kernel @ logits(h) + bias`.
    - `verifier`: `kernel @ (gain * h + shift) + bias`, with scalar `gain` and `shift`.

    Dropout acts on what the kernel multiplies (for `vocabulary`, on `h`).
    """

    kind: HeadKind = "hidden"
    outputs: int = 1
    bias: bool = False
    dropout: float = 0.0
    two_layers: bool = False
    """Whether `h` first goes through a square layer and a ReLU, as in some published models."""


class Head(nnx.Module):
    """The weights of a `HeadSpec`, which always train."""

    def __init__(self, spec: HeadSpec, hidden: int, vocab: int) -> None:
        self.spec = spec
        make = WeightFactory(trainable=True)
        if spec.kind == "vocabulary":
            self.kernel = make.matrix((spec.outputs, vocab), (None, "vocab"))
        else:
            self.kernel = make.matrix((spec.outputs, hidden), (None, None))
        self.bias: Weight | None = make.vector(spec.outputs) if spec.bias else None
        if spec.kind == "verifier":
            self.gain, self.shift = make.vector(1), make.vector(1)
        if spec.two_layers:
            self.inner_kernel = make.matrix((hidden, hidden), (None, None))
            self.inner_bias = make.vector(hidden)

    def __call__(
        self,
        hidden: Float[Array, "rows reads hidden"],
        decoder: Decoder,
        dropout_keys: UInt32[Array, "rows reads 2"] | None,
    ) -> Float[Array, "rows reads outputs"]:
        kernel = self.kernel.local(jnp.float32)
        if self.spec.kind == "vocabulary":
            # The two projections are joined first, so no logit is ever computed.
            table, kernel = (
                decoder.output_table.local(jnp.float32),
                kernel * decoder.spec.logit_scale,
            )
            kernel = lax.psum(jnp.matmul(kernel, table, precision="highest"), HEAD_AXES)
            kernel = gather_shards(kernel, 1, hidden.shape[-1])
        if self.spec.kind == "verifier":
            hidden = self.gain.local(jnp.float32) * hidden + self.shift.local(jnp.float32)
        if self.spec.two_layers:
            inner = jnp.matmul(hidden, self.inner_kernel.local(jnp.float32).T, precision="highest")
            hidden = jax.nn.relu(inner + self.inner_bias.local(jnp.float32))
        if dropout_keys is not None:
            hidden = _dropout(hidden, dropout_keys, self.spec.dropout)
        scores = jnp.matmul(hidden, kernel.T, precision="highest")
        return scores if self.bias is None else scores + self.bias.local(jnp.float32)


def _dropout(hidden: Array, keys: Array, rate: float) -> Array:
    def draw(key: Array) -> Array:
        key = jax.random.wrap_key_data(key, impl="threefry2x32")
        return jax.random.bernoulli(key, 1 - rate, hidden.shape[-1:])

    return jnp.where(jax.vmap(jax.vmap(draw))(keys), hidden / (1 - rate), 0)
