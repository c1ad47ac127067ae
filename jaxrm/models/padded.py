"""Run a network on a padded batch, as a function that a user can jit and differentiate."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxrm.forest.batch import Batch, Reads
from jaxrm.forest.rows import round_up
from jaxrm.models.context import Context
from jaxrm.models.forward import ROWS, Weights
from jaxrm.models.network import Network
from jaxrm.nn.attention import cudnn
from jaxrm.nn.context_parallel import joined
from jaxrm.nn.stack import Execution
from jaxrm.nn.weight import bind, param_specs_of
from jaxrm.parallel.programs import on_each_device
from jaxrm.parallel.sharding import MeshShape


def padded_shape(texts: int, length: int, mesh: MeshShape) -> tuple[int, int]:
    """Return the shape in which a batch is computed: one that the mesh and every kernel divide."""
    return round_up(texts, mesh.data_shards), round_up(length, cudnn.TILE)


def is_padded_on_left(ids: Any, lengths: Any, pad: tuple[int, int]) -> Any:
    """Return, for each text, whether its padding is at its start and not at its end.

    `pad` is the pad's id, and how many of them a text can't start with, as one may be its BOS.
    """
    pad_id, fewest = pad
    missing = ids.shape[1] - lengths
    starts_with_pads = ((ids == pad_id) | (np.arange(ids.shape[1]) >= missing[:, None])).all(1)
    return (lengths > 0) & (missing >= fewest) & starts_with_pads & (ids[:, -1] != pad_id)


class PaddedForward:
    """Computes each text of a padded batch in a row of its own, so no prefix is shared."""

    def __init__(self, network: Network, mesh: Mesh, pad: tuple[int, int]) -> None:
        self._network, self._mesh, self.pad = network, mesh, pad
        # A jit with compiler options could not be called inside the user's own.
        self.compute = jax.jit(self._compute, static_argnames=("execution", "hidden"))

    def _compute(
        self,
        weights: Weights,
        ids: Int[Array, "texts length"],
        lengths: Int[Array, " texts"],
        *,
        execution: Execution,
        hidden: bool,
    ) -> Float[Array, "texts ..."]:
        """Return the hidden states or the scores. Padding gets 0, and a bad text NaN."""
        texts, length = ids.shape
        spec = self._network.decoder.spec
        is_token = jnp.arange(length) < lengths[:, None]
        is_known = (ids >= 0) & (ids < spec.vocab)
        longest = min(length, spec.context) if spec.context_is_hard else length
        is_valid = (lengths >= 0) & (lengths <= longest) & (is_known | ~is_token).all(1)
        is_valid &= ~is_padded_on_left(ids, lengths, self.pad)

        batch = _batch(ids, is_token & is_valid[:, None], MeshShape.of(self._mesh))
        specs = {n: spec.partition_spec for n, spec in param_specs_of(self._network).items()}
        body = functools.partial(self._on_device, execution=execution, hidden=hidden)
        spread = on_each_device(body, self._mesh, (specs, ROWS), ROWS, execution.dtype)
        result = spread(weights, batch)[:texts]
        if hidden:
            result = jnp.where(is_token[..., None], result[:, :length], 0)
        else:
            result = jnp.where(lengths[:, None] > 0, result[:, 0], 0)
        return jnp.where(jnp.expand_dims(is_valid, range(1, result.ndim)), result, jnp.nan)

    def _on_device(
        self, weights: Weights, batch: Batch, execution: Execution, hidden: bool
    ) -> Array:
        network = bind(self._network, weights)
        if hidden:
            context = Context(execution, batch.positions, batch.subtree_end, texts=batch.texts)
            return joined(network.decoder(batch.ids, context).hidden, batch.ids.shape[1])
        scores = network(batch, execution).scores
        assert scores is not None
        return scores


def _batch(ids: Array, is_token: Array, mesh: MeshShape) -> Batch:
    """Return rows in which each text is a tree without branches, and is read at its last token."""
    rows, length = padded_shape(ids.shape[0], ids.shape[1], mesh)
    padding = (0, rows - ids.shape[0]), (0, length - ids.shape[1])
    is_token, slots = jnp.pad(is_token, padding), jnp.arange(length, dtype=jnp.int32)
    lengths = is_token.sum(1, dtype=jnp.int32, keepdims=True)
    return Batch(
        ids=jnp.where(is_token, jnp.pad(ids, padding), 0).astype(jnp.int32),
        positions=jnp.where(is_token, slots, 0),
        subtree_end=jnp.where(is_token, lengths, slots + 1),
        reads=Reads(jnp.maximum(lengths - 1, 0), None),
        texts=is_token.astype(jnp.int32),
    )
