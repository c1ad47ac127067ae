"""A frozen decoder attends to these vectors in addition to its text, as in LLaMA-Adapter."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxrm.documents.bert import Bert, BertSpec
from jaxrm.forest.batch import SideInputs
from jaxrm.models.context import Heads
from jaxrm.models.layer import Attention
from jaxrm.nn.linear import Linear
from jaxrm.nn.stack import Execution
from jaxrm.nn.weight import WeightFactory

Vectors = Float[Array, "rows documents vectors hidden"]


@dataclasses.dataclass(frozen=True)
class VectorSpec:
    """This gives the encoder, the number of vectors, and the layers that attend to a document."""

    encoder: BertSpec
    document_vectors: int
    learned_vectors: int
    document_layers: tuple[int, ...]
    applied: bool = True


class LayerVectors(NamedTuple):
    """This holds one layer's gate and learned vectors. For a scan, the layers are stacked."""

    gate: Float[Array, ""]
    learned: Float[Array, "vectors hidden"]
    reads_document: Bool[Array, ""]


class VectorHook(NamedTuple):
    """This `AttentionHook` adds attention over one batch's vectors to each decoder layer."""

    layers: LayerVectors
    documents: Vectors | None
    """The documents' vectors. None while the encoder is skipped: their layers then add nothing."""
    document_of: Int[Array, "rows length"] | None
    """The index of the row's document that each token, or the whole row, attends to."""

    def attend(self, q: Heads, attention: Attention, own: LayerVectors) -> Heads:
        """Return the gated attention of `q` over the layer's vectors, with a separate softmax."""

        def learned(q: Heads) -> Heads:
            vectors = jnp.broadcast_to(own.learned, (len(q), 1, *own.learned.shape))
            return _attend_to(vectors, jnp.zeros(q.shape[:2], jnp.int32), q, attention)

        def document(q: Heads) -> Heads:
            if self.documents is None or self.document_of is None:
                return jnp.zeros(q.shape, jnp.float32)
            return _attend_to(self.documents, self.document_of, q, attention)

        return own.gate * lax.cond(own.reads_document, document, learned, q)


def _attend_to(
    vectors: Vectors, choice: Int[Array, "rows length"], q: Heads, attention: Attention
) -> Heads:
    """Attend to the chosen document through the layer's K and V projections, without RoPE.

    The layer's QK norm is not applied either.
    """
    rows, documents, count, hidden = vectors.shape
    _, k, v = attention.project(vectors.reshape(rows, -1, hidden).astype(q.dtype))
    choice = jnp.broadcast_to(choice, q.shape[:2])
    mask = choice[:, None, :, None] == jnp.arange(documents * count) // count
    q, k, v = (a.astype(jnp.float32) for a in (q, k, v))
    return jax.nn.dot_product_attention(q, k, v, mask=mask, scale=attention.spec.scale)


class DocumentNetwork(nnx.Module):
    """This module holds the encoder, the pooling queries, the learned vectors and the gates."""

    def __init__(self, make: WeightFactory, spec: VectorSpec, layers: int, hidden: int) -> None:
        self.spec = spec
        make_encoder = dataclasses.replace(make, group="encoder")
        self.encoder = Bert(make_encoder, spec.encoder)
        self.projection = Linear(make_encoder, (hidden, spec.encoder.hidden), (None, "embed"), True)
        self.queries = make.matrix((spec.document_vectors, hidden), (None, "embed"))
        self.learned = make.matrix((layers, spec.learned_vectors, hidden), (None, None, "embed"))
        self.gates = make.vector(layers)

    def __call__(self, documents: SideInputs | None, execution: Execution) -> VectorHook | None:
        if not self.spec.applied:
            return None
        gates = self.gates.local(jnp.float32)
        reads = jnp.array([i in self.spec.document_layers for i in range(len(gates))])
        layers = LayerVectors(gates, self.learned.gathered(jnp.float32), reads)
        if documents is None:
            return VectorHook(layers, None, None)
        return VectorHook(layers, self._pool(documents.ids, execution), documents.of_node)

    def _pool(self, ids: Int[Array, "rows documents length"], execution: Execution) -> Vectors:
        """Encode the documents, and pool their states by attention with learned queries."""
        flat = ids.reshape(-1, ids.shape[-1])
        states = self.projection(self.encoder(flat, execution).astype(execution.dtype))
        states = states.astype(jnp.float32)[:, :, None]
        queries = self.queries.gathered(jnp.float32)[:, None]
        queries = jnp.broadcast_to(queries, (len(flat), *queries.shape))
        pooled = jax.nn.dot_product_attention(
            queries, states, states, mask=flat[:, None, None] >= 0
        )
        return pooled.reshape(*ids.shape[:2], -1, states.shape[-1])
