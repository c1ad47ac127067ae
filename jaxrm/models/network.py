"""A decoder and its head, computed at the read-outs of a batch."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from jaxrm.forest.batch import Batch, Reads, SideInputs, Targets
from jaxrm.models.context import AttentionHook, Context, Hidden
from jaxrm.models.decoder import Decoder
from jaxrm.models.heads import Head
from jaxrm.nn.context_parallel import joined, local_part, states_at
from jaxrm.nn.repeats import merge_repeats
from jaxrm.nn.stack import Execution
from jaxrm.nn.vocabulary import cross_entropy, divergence, look_up, scaled_logits
from jaxrm.parallel.sharding import TOKEN_AXES


class Outputs(NamedTuple):
    """A network's results. A field is None if the batch has no read-outs of its sort."""

    scores: Float[Array, "rows reads outputs"] | None = None
    token_losses: Float[Array, "rows reads"] | None = None
    predictions: Int[Array, "rows reads"] | None = None
    divergences: Float[Array, "rows reads"] | None = None
    expert_load: Int[Array, "layers experts"] | None = None
    """The tokens of all rows that chose each expert, or None for a model without MoE layers."""


class Network(nnx.Module):
    """A decoder with its head. It is called inside a `shard_map`, with a device's shards."""

    def __init__(self, decoder: Decoder, head: Head | None, **extensions: nnx.Module) -> None:
        """Take at most one extension, whose weights are named after its keyword."""
        self.decoder, self.head, self._extension = decoder, head, next(iter(extensions), "")
        for name, module in extensions.items():
            setattr(self, name, module)

    def hook(self, side_inputs: SideInputs | None, execution: Execution) -> AttentionHook | None:
        return getattr(self, self._extension)(side_inputs, execution) if self._extension else None

    def __call__(self, batch: Batch, execution: Execution, compare: bool = False) -> Outputs:
        """Compute a batch. `compare` adds the divergences from a pass without the extension.

        The devices that share a row, by its tokens or by heads, all get the same outputs.
        """
        decoder, reads, side_inputs = self.decoder, batch.reads, batch.side_inputs
        if side_inputs is not None:
            side_inputs = side_inputs._replace(of_node=local_part(side_inputs.of_node))
        context = Context(execution, batch.positions, batch.subtree_end, texts=batch.texts)
        hook = self.hook(side_inputs, execution)
        only = reads.nodes if reads is not None and batch.targets is None else None
        hidden, _, expert_load = decoder(batch.ids, context._replace(hook=hook), reads=only)
        outputs = Outputs()
        if batch.targets is not None:
            plain = decoder(batch.ids, context).hidden if compare else None
            outputs = self._predict(hidden, plain, batch.targets, execution.dtype)
        scores = None
        if reads is not None and (self.head is not None or reads.options is not None):
            keys = jax.tree.map(local_part, reads.dropout_keys)
            states = states_at(hidden, reads.nodes) if only is None else hidden
            scores = self.scores(states, reads.labels, keys)
            if reads.options is not None:
                scores = jnp.take_along_axis(scores, local_part(reads.options), axis=-1)
            scores = joined(scores, reads.nodes.shape[1])
        elif reads is not None and batch.targets is not None:
            scores = _log_probabilities(outputs.token_losses, batch.targets, reads)
        return outputs._replace(scores=scores, expert_load=lax.psum(expert_load, TOKEN_AXES))

    def scores(
        self, states: Hidden, labels: Int[Array, "rows labels"] | None, dropout_keys: Any = None
    ) -> Float[Array, "rows reads outputs"]:
        """Return the head's outputs or, for a judge, the LM head's logits of only some tokens."""
        if labels is None:
            assert self.head is not None
            return self.head(states, self.decoder, dropout_keys)
        spec = self.decoder.spec
        (rows,) = look_up(self.decoder.output_table, labels[:1], jnp.float32)
        logits = jnp.matmul(states, rows.T, precision="highest")
        return scaled_logits(logits, spec.logit_scale, spec.logit_cap)

    def _predict(
        self, hidden: Hidden, plain: Hidden | None, targets: Targets, dtype: np.dtype
    ) -> Outputs:
        table = self.decoder.gathered_table(dtype)
        states, used = states_at(hidden.astype(dtype), targets.nodes), local_part(targets.used)
        losses, predictions = cross_entropy(states, local_part(targets.ids), used, table)
        divergences = None
        if plain is not None:
            reference = states_at(plain.astype(dtype), targets.nodes)
            divergences = divergence(states, reference, used, table)
        own = Outputs(None, losses, predictions, divergences)
        return jax.tree.map(lambda part: joined(part, targets.nodes.shape[1]), own)


def _log_probabilities(losses: Any, targets: Targets, reads: Reads) -> Float[Array, "rows reads 1"]:
    """Return the summed log-probability of each text's targets, at the text's read."""
    rows, own = jnp.arange(len(losses))[:, None], jnp.where(targets.used, -losses, 0)
    own = jax.vmap(merge_repeats)(own, targets.reads)
    return jnp.zeros(reads.nodes.shape).at[rows, targets.reads].add(own)[..., None]
