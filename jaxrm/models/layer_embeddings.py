"""Define Gemma's per-layer embeddings, and the block that adds one to the residual stream."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxrm.models.context import Hidden
from jaxrm.models.spec import ACTIVATIONS, DecoderSpec, MlpSpec
from jaxrm.nn.ancestors import Tokens
from jaxrm.nn.linear import Linear
from jaxrm.nn.norm import Norm, NormSpec
from jaxrm.nn.vocabulary import look_up
from jaxrm.nn.weight import WeightFactory
from jaxrm.parallel.sharding import HEAD_AXES


class LayerEmbeddings(nnx.Module):
    """This gives each token a narrow embedding for each layer.

    Each is the sum of a row of a table and a projection of the token's usual embedding.
    """

    def __init__(self, make: WeightFactory, spec: DecoderSpec) -> None:
        self.width = spec.layer_embedding_width
        features = len(spec.layers) * self.width
        name = "layer_embeddings.projection"
        self.table = make.matrix((spec.vocab, features), ("vocab", "embed"))
        self.projection = Linear(make, (features, spec.hidden), (None, "embed"), False, name)
        self.norm = Norm(make, self.width, spec.norm)

    def __call__(
        self, ids: Tokens, embedded: Hidden, dtype: DTypeLike
    ) -> Float[Array, "layers rows length width"]:
        by_layer = (*ids.shape, -1, self.width)
        looked_up = look_up(self.table, ids, dtype).reshape(by_layer).astype(jnp.float32)
        projected = self.projection(embedded.astype(dtype)).reshape(by_layer).astype(jnp.float32)
        both = self.norm(projected * embedded.shape[-1] ** -0.5) + looked_up * self.width**0.5
        return jnp.moveaxis(both * 2**-0.5, 2, 0).astype(dtype)


class EmbeddingBlock(nnx.Module):
    """This is a gated MLP in which the layer's embedding takes the place of the up projection."""

    def __init__(self, make: WeightFactory, spec: MlpSpec, hidden: int, norm: NormSpec) -> None:
        self.spec = spec
        self.gate = Linear(make, (spec.width, hidden), ("mlp", "embed"), False, "embedding.gate")
        self.down = Linear(make, (hidden, spec.width), ("embed", "mlp"), False, "embedding.down")
        self.norm = Norm(make, hidden, norm)

    def __call__(self, x: Hidden, embedding: Float[Array, "rows length width"]) -> Hidden:
        gate = ACTIVATIONS[self.spec.activation](self.gate(x).astype(jnp.float32))
        local_width = gate.shape[-1]
        padding = local_width * lax.axis_size(HEAD_AXES) - self.spec.width
        padded = jnp.pad(embedding, ((0, 0), (0, 0), (0, padding)))
        local = lax.dynamic_slice_in_dim(
            padded, lax.axis_index(HEAD_AXES) * local_width, local_width, axis=2
        )
        return self.norm(self.down((gate * local).astype(x.dtype)))
