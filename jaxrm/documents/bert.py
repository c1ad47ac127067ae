"""This is the bidirectional encoder of BERT and RoBERTa, sharded like the decoder."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxrm.models.spec import ACTIVATIONS
from jaxrm.nn.linear import Linear
from jaxrm.nn.norm import Norm, NormSpec
from jaxrm.nn.stack import Execution, run_stack
from jaxrm.nn.vocabulary import look_up
from jaxrm.nn.weight import WeightFactory

States = Float[Array, "documents length hidden"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BertSpec:
    """This gives an encoder's sizes. RoBERTa's positions start at `first_position`, not 0."""

    vocab: int
    hidden: int
    layers: int
    heads: int
    mlp: int
    activation: str
    norm: NormSpec
    positions: int
    first_position: int
    token_types: int


class BertLayer(nnx.Module):
    """This is a post-norm transformer layer with bidirectional attention."""

    def __init__(self, make: WeightFactory, spec: BertSpec) -> None:
        self.spec = spec
        square = (spec.hidden, spec.hidden)
        self.q, self.k, self.v = (Linear(make, square, ("heads", "embed"), True) for _ in "qkv")
        self.out = Linear(make, square, ("embed", "heads"), True)
        self.attention_norm = Norm(make, spec.hidden, spec.norm)
        self.up = Linear(make, (spec.mlp, spec.hidden), ("mlp", "embed"), True)
        self.down = Linear(make, (spec.hidden, spec.mlp), ("embed", "mlp"), True)
        self.mlp_norm = Norm(make, spec.hidden, spec.norm)

    def __call__(
        self, x: States, is_token: Bool[Array, "documents length"], dtype: DTypeLike
    ) -> States:
        by_head = (*is_token.shape, -1, self.spec.hidden // self.spec.heads)
        q, k, v = (linear(x.astype(dtype)).reshape(by_head) for linear in (self.q, self.k, self.v))
        q, k, v = (a.astype(jnp.float32) for a in (q, k, v))
        attended = jax.nn.dot_product_attention(q, k, v, mask=is_token[:, None, None, :])
        x = self.attention_norm(x + self.out(attended.reshape(*is_token.shape, -1).astype(dtype)))
        inner = ACTIVATIONS[self.spec.activation](self.up(x.astype(dtype)))
        return self.mlp_norm(x + self.down(inner))


class Bert(nnx.Module):
    """This is BERT's embeddings and layers, without its pooler."""

    def __init__(self, make: WeightFactory, spec: BertSpec) -> None:
        self.spec = spec
        self.embed = make.matrix((spec.vocab, spec.hidden), ("vocab", "embed"))
        self.positions = make.matrix((spec.positions, spec.hidden), (None, "embed"))
        self.token_types = make.matrix((spec.token_types, spec.hidden), (None, None))
        self.norm = Norm(make, spec.hidden, spec.norm)
        self.layers = BertLayer(dataclasses.replace(make, layers=range(spec.layers)), spec)

    def __call__(self, ids: Int[Array, "documents length"], execution: Execution) -> States:
        """Return the last hidden states. Padding has the id -1, and its states are meaningless."""
        positions = self.spec.first_position + jnp.arange(ids.shape[1])
        x = (
            look_up(self.embed, ids, jnp.float32)
            + self.positions.gathered(jnp.float32)[positions]
            + self.token_types.local(jnp.float32)[jnp.zeros(1, jnp.int32)]
        )

        def apply(x: States, layer: BertLayer, _: None) -> tuple[States, None]:
            return layer(x, ids >= 0, execution.dtype), None

        return run_stack(apply, self.norm(x), [self.layers], [None], execution)[0]
