"""Vectors that a frozen decoder attends to beside its text, as in LLaMA-Adapter."""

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
    encoder: BertSpec
    document_vectors: int
    learned_vectors: int
    document_layers: tuple[int, ...]
    applied: bool = True


class LayerVectors(NamedTuple):
    """One layer's vectors and gate; stacked along a leading axis for a scan."""

    gate: Float[Array, ""]
    learned: Float[Array, "vectors hidden"]
    reads_document: Bool[Array, ""]


class VectorHook(NamedTuple):
    """All that the decoder needs of them for one batch."""

    layers: LayerVectors
    documents: Vectors | None
    """None in the stage that skips the encoder: the layers that read documents then add nothing."""
    document_of: Int[Array, "rows length"] | None
    """For each token, or for all of a row's, which of the row's documents it attends to."""

    def attend(self, q: Heads, attention: Attention, own: LayerVectors) -> Heads:
        """A gated softmax of its own, over the layer's vectors."""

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
    """The layer's own projections give keys and values, with no norm and no rotation."""
    rows, documents, count, hidden = vectors.shape
    _, k, v = attention.project(vectors.reshape(rows, -1, hidden).astype(q.dtype))
    choice = jnp.broadcast_to(choice, q.shape[:2])
    mask = choice[:, None, :, None] == jnp.arange(documents * count) // count
    q, k, v = (a.astype(jnp.float32) for a in (q, k, v))
    return jax.nn.dot_product_attention(q, k, v, mask=mask, scale=attention.spec.scale)


class DocumentNetwork(nnx.Module):
    """The weights that train beside a frozen LM."""

    def __init__(self, make: WeightFactory, spec: VectorSpec, layers: int, hidden: int) -> None:
        self.spec = spec
        slower = dataclasses.replace(make, group="encoder")
        self.encoder = Bert(slower, spec.encoder)
        self.projection = Linear(slower, (hidden, spec.encoder.hidden), (None, "embed"), True)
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
        """One attention head, in which each learned query averages the projected states."""
        flat = ids.reshape(-1, ids.shape[-1])
        states = self.projection(self.encoder(flat, execution).astype(execution.dtype))
        states = states.astype(jnp.float32)[:, :, None]
        queries = self.queries.gathered(jnp.float32)[:, None]
        queries = jnp.broadcast_to(queries, (len(flat), *queries.shape))
        pooled = jax.nn.dot_product_attention(
            queries, states, states, mask=flat[:, None, None] >= 0
        )
        return pooled.reshape(*ids.shape[:2], -1, states.shape[-1])
