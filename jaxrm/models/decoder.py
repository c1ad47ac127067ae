"""The decoder: from rows of token trees to hidden states."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from jaxrm.models.layer import Attend, Hidden, Layer
from jaxrm.models.prefixes import Prefixes
from jaxrm.models.spec import DecoderSpec
from jaxrm.nn.attention import tree_attention
from jaxrm.nn.norm import Norm
from jaxrm.nn.stack import Execution, run_stack
from jaxrm.nn.vocabulary import look_up
from jaxrm.nn.weight import Maker, Weight

Tokens = Int[Array, "rows length"]
NO_WINDOW = np.iinfo(np.int32).max


class Decoder(nnx.Module):
    """The bottom `frozen_layers` form a stack of their own, so no backward pass enters them.

    `frozen` makes their weights and the embeddings under them, and `make` all the others.
    """

    def __init__(
        self,
        make: Maker,
        spec: DecoderSpec,
        *,
        tp: int,
        frozen_layers: int,
        with_logits: bool,
        frozen: Maker | None = None,
    ) -> None:
        self.spec = spec
        frozen = frozen or Maker(trainable=False, frozen_type=make.frozen_type)
        bottom = frozen if frozen_layers else make
        self.embed = bottom.matrix((spec.vocab, spec.hidden), ("vocab", "embed"))
        if spec.rope is None:
            self.positions = bottom.matrix((spec.context, spec.hidden), (None, "embed"))
        lower, upper = range(frozen_layers), range(frozen_layers, spec.layers)
        self.ranges = (lower, upper)
        self.lower = Layer(dataclasses.replace(frozen, layers=lower), spec, tp) if lower else None
        self.layers = Layer(dataclasses.replace(make, layers=upper), spec, tp) if upper else None
        self.norm = Norm(make, spec.hidden, spec.norm)
        if with_logits and not spec.tied:
            self.unembed = make.matrix((spec.vocab, spec.hidden), ("vocab", "embed"))

    @property
    def output_table(self) -> Weight:
        return self.embed if self.spec.tied else self.unembed

    def __call__(
        self,
        ids: Tokens,
        positions: Tokens,
        subtree_end: Tokens,
        execution: Execution,
        prefixes: Prefixes | None = None,
    ) -> Hidden:
        spec = self.spec
        rotate = spec.rope.at(positions) if spec.rope else None

        def apply(x: Hidden, one: tuple[Layer, Any, Any]) -> Hidden:
            layer, window, prefix = one
            attend: Attend = functools.partial(
                tree_attention,
                positions=positions,
                subtree_end=subtree_end,
                scale=spec.attention_scale,
                window=window,
                soft_cap=spec.attention_cap,
                path=execution.attention_path(ids.shape[1]),
            )
            if prefixes:
                attend = prefixes.around(attend, layer.attention, prefix)
            return layer(x, rotate, attend, execution.dtype)

        x = self.embed_tokens(ids, positions, execution.dtype)
        for stack, layers in self.stacks():
            own = prefixes.of_layers(layers) if prefixes else None
            x = run_stack(apply, x, (stack, self.windows(layers, ids.shape[1]), own), execution)
        return self.norm(x)

    def embed_tokens(self, ids: Tokens, positions: Tokens, dtype: DTypeLike) -> Hidden:
        x = look_up(self.embed, ids, dtype).astype(jnp.float32) * self.spec.embed_scale
        return x if self.spec.rope else x + look_up(self.positions, positions, dtype)

    def stacks(self) -> list[tuple[Layer, range]]:
        pairs = zip((self.lower, self.layers), self.ranges, strict=True)
        return [(stack, layers) for stack, layers in pairs if stack is not None]

    def windows(self, layers: range, longest: int) -> Int[Array, " layers"] | None:
        """None if no window is short enough to matter to texts of `longest` tokens."""
        sizes = [size or NO_WINDOW for size in self.spec.windows[layers.start : layers.stop]]
        return jnp.asarray(sizes, jnp.int32) if min(sizes, default=longest) < longest else None
