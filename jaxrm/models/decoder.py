"""The decoder: from rows of token trees to hidden states, in training, scoring and generation."""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Int

from jaxrm.models.context import Context, Hidden, LayerInputs, Tokens
from jaxrm.models.layer import Layer
from jaxrm.models.layer_embeddings import LayerEmbeddings
from jaxrm.models.spec import DecoderSpec
from jaxrm.nn.ancestors import parents_of
from jaxrm.nn.exchange import own_part, states_at
from jaxrm.nn.linear import with_shared_factors
from jaxrm.nn.norm import Norm
from jaxrm.nn.rope import Rope
from jaxrm.nn.stack import repeating_patterns, run_stack
from jaxrm.nn.vocabulary import OutputTable, look_up
from jaxrm.nn.weight import Weight, WeightFactory

NO_WINDOW = np.iinfo(np.int32).max


class Decoded(NamedTuple):
    hidden: Hidden
    cache: Any
    expert_load: Int[Array, "layers experts"] | None
    """A row for each layer that has experts, from the bottom up."""


class Decoder(nnx.Module):
    """The bottom `frozen_layers` are scanned apart, so no backward pass enters them.

    `frozen` makes their weights and the embeddings under them, and `make` all the others.
    """

    def __init__(
        self,
        make: WeightFactory,
        spec: DecoderSpec,
        *,
        tp: int,
        frozen_layers: int,
        with_logits: bool,
        frozen: WeightFactory | None = None,
    ) -> None:
        self.spec = spec
        frozen = frozen or WeightFactory(trainable=False, frozen_type=make.frozen_type)
        bottom = frozen if frozen_layers else make
        self.embed = bottom.matrix((spec.vocab, spec.hidden), ("vocab", "embed"))
        if spec.learned_positions:
            self.positions = bottom.matrix((spec.context, spec.hidden), (None, "embed"))
        if spec.layer_embedding_width:
            self.layer_embeddings = LayerEmbeddings(bottom, spec)
        self.lower = _stacks(frozen, spec, range(frozen_layers), tp)
        self.layers = _stacks(make, spec, range(frozen_layers, len(spec.layers)), tp)
        self.norm = Norm(make, spec.hidden, spec.norm)
        if with_logits and not spec.tied:
            self.unembed = make.matrix((spec.vocab, spec.hidden), ("vocab", "embed"))

    @property
    def output_table(self) -> Weight:
        return self.embed if self.spec.tied else self.unembed

    def gathered_table(self, dtype: np.dtype) -> OutputTable:
        spec, shard = self.spec, self.output_table.gathered(dtype)
        return OutputTable(shard, spec.vocab, spec.logit_cap, spec.logit_scale)

    def __call__(
        self, ids: Tokens, context: Context, cache: Any = None, reads: Tokens | None = None
    ) -> Decoded:
        """Takes whole rows, and gives the hidden states of this device's `own_part` of them.

        The cache has an entry for each stack that keeps one, under the number of its first layer.
        Given `reads`, it gives only the states at those slots, as `states_at` does.
        """
        spec, dtype, length = self.spec, context.execution.dtype, ids.shape[1]
        ids, positions, texts = jax.tree.map(own_part, (ids, context.positions, context.texts))
        context = context._replace(texts=texts)
        x = look_up(self.embed, ids, dtype).astype(jnp.float32) * spec.embed_scale
        if spec.learned_positions:
            x += look_up(self.positions, positions, dtype)
        embeddings = self.layer_embeddings(ids, x, dtype) if spec.layer_embedding_width else None
        every_layer = range(len(spec.layers))
        rotations = {r: r.at(positions) if r else None for r in _ropes(spec, every_layer)}
        lenders = {layer.lender for layer in spec.layers if layer.lender is not None}
        lent: dict[int, tuple[Any, Any]] = {}
        if spec.has_delta_net and context.subtree_end is not None:
            context = context._replace(parents=parents_of(context.positions, context.subtree_end))

        def inputs(numbers: range) -> LayerInputs:
            windows = [spec.layers[i].window or NO_WINDOW for i in numbers]
            matters = min(windows) < (context.capacity or length)
            ropes = _ropes(spec, numbers)
            which = [ropes.index(spec.layers[i].rope) for i in numbers]
            of_hook = context.hook.layers if context.hook else None
            own = slice(numbers.start, numbers.stop, numbers.step)
            return LayerInputs(
                jnp.asarray(windows, jnp.int32) if matters else None,
                jnp.asarray(which, jnp.int32) if len(ropes) > 1 else None,
                _at(of_hook, own),
                cache.get(numbers.start) if cache else None,
                _at(embeddings, own),
                jnp.arange(len(numbers)) if cache and spec.moe else None,
            )

        def apply(
            x: Hidden, layer: Layer, own: LayerInputs, reads: Tokens | None = None
        ) -> tuple[Hidden, Any]:
            if own.place is not None:
                whole = next(stack for stack in stacks if stack.numbers == layer.numbers)
                own = own._replace(stack=with_shared_factors(whole))
            told = context._replace(
                rotations=[rotations[rope] for rope in _ropes(spec, layer.numbers)],
                lends=not lenders.isdisjoint(layer.numbers),
                lent=lent,
            )
            return with_shared_factors(layer)(x, told, own, reads)

        stacks = jax.tree.leaves([self.lower, self.layers], lambda node: isinstance(node, Layer))
        stacks.sort(key=lambda stack: stack.numbers.start)
        filled: dict[int, Any] = {}
        loads = []
        ends_at_reads = reads is not None and context.execution.unrolled and reads.shape[1] < length
        for _, group in itertools.groupby(stacks, lambda stack: stack.numbers.stop):
            pattern = list(group)
            owns = [inputs(stack.numbers) for stack in pattern]
            last = None
            if ends_at_reads and pattern[0].numbers.stop == len(spec.layers):
                last = functools.partial(apply, reads=reads)
            x, results = run_stack(apply, x, pattern, owns, context.execution, last)
            for stack, own, (kept, _) in zip(pattern, owns, results, strict=True):
                if context.capacity and kept is not None:
                    filled[stack.numbers.start] = kept
                for number in sorted(lenders.intersection(stack.numbers)):
                    lent[number] = _at((kept, own.cache), stack.numbers.index(number))
            if routed := [load for _, load in results if load is not None]:
                loads.append(jnp.stack(routed, axis=1).reshape(-1, routed[0].shape[-1]))
        if reads is not None and not ends_at_reads:
            x = states_at(x, reads)
        return Decoded(self.norm(x), filled, jnp.concatenate(loads) if loads else None)


def _ropes(spec: DecoderSpec, numbers: range) -> list[Rope | None]:
    return list(dict.fromkeys(spec.layers[i].rope for i in numbers))


def _at(by_layer: Any, index: int | slice) -> Any:
    return jax.tree.map(lambda a: a[index], by_layer)


def _stacks(make: WeightFactory, spec: DecoderSpec, layers: range, tp: int) -> Any:
    """One `Layer` for each place in a pattern. If there is only one, its weights have no number.

    Layers that borrow keys and values are scanned after all their lenders.
    """
    borrowing = next((i for i in layers if spec.layers[i].lender is not None), layers.stop)
    stacks = []
    for start, stop in itertools.pairwise([layers.start, borrowing, layers.stop]):
        structures = tuple(layer.structure for layer in spec.layers[start:stop])
        for part in repeating_patterns(structures):
            for i in range(part.start, part.start + part.step):
                own = dataclasses.replace(
                    make, layers=range(start + i, start + part.stop, part.step)
                )
                stacks.append(Layer(own, structures[i], spec.hidden, tp))
    return nnx.List(stacks) if len(stacks) > 1 else next(iter(stacks), None)
