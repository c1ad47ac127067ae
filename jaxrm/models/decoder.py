"""The decoder: from rows of token trees to hidden states, in training, scoring and generation."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Int

from jaxrm.models.context import Context, Hidden, LayerInputs, Tokens
from jaxrm.models.layer import Layer
from jaxrm.models.spec import DecoderSpec
from jaxrm.nn.ancestors import parents_of
from jaxrm.nn.exchange import own_part
from jaxrm.nn.linear import with_shared_factors
from jaxrm.nn.norm import Norm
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
        self.lower = _stacks(frozen, spec, range(frozen_layers), tp)
        self.layers = _stacks(make, spec, range(frozen_layers, len(spec.layers)), tp)
        self.norm = Norm(make, spec.hidden, spec.norm)
        if with_logits and not spec.tied:
            self.unembed = make.matrix((spec.vocab, spec.hidden), ("vocab", "embed"))

    @property
    def output_table(self) -> Weight:
        return self.embed if self.spec.tied else self.unembed

    def gathered_table(self, dtype: np.dtype) -> OutputTable:
        return OutputTable(self.output_table.gathered(dtype), self.spec.vocab, self.spec.logit_cap)

    def __call__(self, ids: Tokens, context: Context, cache: Any = None) -> Decoded:
        """Takes whole rows, and gives the hidden states of this device's `own_part` of them.

        The cache has an entry for each stack, under the number of its first layer.
        """
        spec, dtype, length = self.spec, context.execution.dtype, ids.shape[1]
        ids, positions, texts = jax.tree.map(own_part, (ids, context.positions, context.texts))
        context = context._replace(texts=texts)
        x = look_up(self.embed, ids, dtype).astype(jnp.float32) * spec.embed_scale
        if spec.learned_positions:
            x += look_up(self.positions, positions, dtype)
        ropes = list(dict.fromkeys(layer.rope for layer in spec.layers))
        context = context._replace(rotations=[r.at(positions) if r else None for r in ropes])
        if spec.has_delta_net and context.subtree_end is not None:
            context = context._replace(parents=parents_of(context.positions, context.subtree_end))

        def inputs(numbers: range) -> LayerInputs:
            windows = [spec.layers[i].window or NO_WINDOW for i in numbers]
            matters = min(windows) < (context.capacity or length)
            which = [ropes.index(spec.layers[i].rope) for i in numbers]
            of_hook = context.hook.layers if context.hook else None
            return LayerInputs(
                jnp.asarray(windows, jnp.int32) if matters else None,
                jnp.asarray(which, jnp.int32) if len(ropes) > 1 else None,
                jax.tree.map(lambda a: a[numbers.start : numbers.stop : numbers.step], of_hook),
                cache[numbers.start] if cache else None,
                jnp.arange(len(numbers)) if cache and spec.experts else None,
            )

        def apply(x: Hidden, one: tuple[Layer, LayerInputs]) -> tuple[Hidden, Any]:
            layer, own = one
            if own.place is not None:
                whole = next(stack for stack in stacks if stack.numbers == layer.numbers)
                own = own._replace(stack=with_shared_factors(whole))
            return with_shared_factors(layer)(x, context, own)

        stacks = jax.tree.leaves([self.lower, self.layers], lambda node: isinstance(node, Layer))
        stacks.sort(key=lambda stack: stack.numbers.start)
        filled: dict[int, Any] = {}
        loads = []
        for _, group in itertools.groupby(stacks, lambda stack: stack.numbers.stop):
            pattern = [(stack, inputs(stack.numbers)) for stack in group]
            x, results = run_stack(apply, x, pattern, context.execution)
            filled |= {s.numbers.start: c for (s, _), (c, _) in zip(pattern, results, strict=True)}
            if routed := [load for _, load in results if load is not None]:
                loads.append(jnp.stack(routed, axis=1).reshape(-1, routed[0].shape[-1]))
        return Decoded(self.norm(x), filled, jnp.concatenate(loads) if loads else None)


def _stacks(make: WeightFactory, spec: DecoderSpec, layers: range, tp: int) -> Any:
    """One `Layer` for each place in a pattern. If there is only one, its weights have no number."""
    structures = tuple(layer.structure for layer in spec.layers[layers.start : layers.stop])
    stacks = []
    for part in repeating_patterns(structures):
        for i in range(part.start, part.start + part.step):
            numbers = range(layers[i], layers.start + part.stop, part.step)
            own = dataclasses.replace(make, layers=numbers)
            stacks.append(Layer(own, structures[i], spec.hidden, tp))
    return nnx.List(stacks) if len(stacks) > 1 else next(iter(stacks), None)
