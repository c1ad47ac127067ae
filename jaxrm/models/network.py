"""A decoder and its head, computed at the read-outs of a batch."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxrm.forest.batch import Batch, SideInputs
from jaxrm.models.context import AttentionHook, Context
from jaxrm.models.decoder import Decoder
from jaxrm.models.heads import Head
from jaxrm.nn.stack import Execution
from jaxrm.nn.vocabulary import cross_entropy, divergence


class Outputs(NamedTuple):
    """Each is None where the batch has no read-outs of that sort."""

    scores: Float[Array, "rows reads outputs"] | None = None
    token_losses: Float[Array, "rows reads"] | None = None
    predictions: Int[Array, "rows reads"] | None = None
    divergences: Float[Array, "rows reads"] | None = None
    expert_load: Int[Array, "layers experts"] | None = None
    """Of all the rows. None where the model has no experts."""


class Network(nnx.Module):
    def __init__(self, decoder: Decoder, head: Head | None, **extensions: nnx.Module) -> None:
        """An extension's weights are named after its keyword. There is one at most."""
        self.decoder, self.head, self._extension = decoder, head, next(iter(extensions), "")
        for name, module in extensions.items():
            setattr(self, name, module)

    def hook(self, side_inputs: SideInputs | None, execution: Execution) -> AttentionHook | None:
        return getattr(self, self._extension)(side_inputs, execution) if self._extension else None

    def __call__(self, batch: Batch, execution: Execution, compare: bool = False) -> Outputs:
        """`compare` asks for the divergences too, from a second pass without the extension."""
        decoder = self.decoder
        context = Context(execution, batch.positions, batch.subtree_end, texts=batch.texts)
        hook = self.hook(batch.side_inputs, execution)
        hidden, _, expert_load = decoder(batch.ids, context._replace(hook=hook))
        scores = losses = predictions = divergences = None
        if batch.reads is not None and self.head is not None:
            scores = self.head(_at(hidden, batch.reads.nodes), decoder, batch.reads.dropout_keys)
        if (targets := batch.targets) is not None:
            states = _at(hidden.astype(execution.dtype), targets.nodes)
            table = decoder.gathered_table(execution.dtype)
            losses, predictions = cross_entropy(states, targets.ids, targets.used, table)
            if batch.reads is not None and self.head is None:
                rows, own = jnp.arange(len(losses))[:, None], jnp.where(targets.used, -losses, 0)
                scores = jnp.zeros_like(own).at[rows, targets.reads].add(own)[..., None]
            if compare:
                plain = _at(decoder(batch.ids, context)[0].astype(execution.dtype), targets.nodes)
                divergences = divergence(states, plain, targets.used, table)
        return Outputs(scores, losses, predictions, divergences, expert_load)


def _at(
    hidden: Float[Array, "rows length hidden"], nodes: Int[Array, "rows reads"]
) -> Float[Array, "rows reads hidden"]:
    return jnp.take_along_axis(hidden, nodes[..., None], axis=1, mode="promise_in_bounds")
