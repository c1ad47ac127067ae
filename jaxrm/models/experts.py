"""An MLP of many experts, of which a router chooses a few for each token."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from jaxrm.models.context import Context, Hidden
from jaxrm.models.spec import ACTIVATIONS, ExpertsSpec, MlpSpec
from jaxrm.nn.experts import Expert, mix_experts
from jaxrm.nn.linear import Linear
from jaxrm.nn.weight import FLOAT32, Weight, WeightFactory, bind, weights_of
from jaxrm.parallel.sharding import HEAD_AXES

Load = Int[Array, " experts"]
"""The tokens that chose each expert. A token counts once for each text that it is in."""


class RoutedMlps(nnx.Module):
    """Gated MLPs with stacked weights, each of which is split over the mesh as a dense one is."""

    def __init__(self, make: WeightFactory, spec: MlpSpec, hidden: int) -> None:
        self.activation = spec.activation
        self.up, self.gate = (
            Linear(make, (spec.width, hidden), ("mlp", "embed"), False, f"mlp.experts.{name}")
            for name in ("up", "gate")
        )
        self.down = Linear(make, (hidden, spec.width), ("embed", "mlp"), False, "mlp.experts.down")
        self.down.inputs_are_split = False  # The sum over `tp` follows the one over experts.

    def __call__(self, x: Float[Array, "tokens hidden"], chosen: Array, shares: Array) -> Array:
        weights, dtype = weights_of(self), x.dtype
        trained = {n: w.gathered(dtype) for n, w in weights.items() if w.slot.trainable}
        frozen = {n: w.gathered(w.slot.dtype) for n, w in weights.items() if n not in trained}
        empty = jax.tree.map(_unsplit, self, is_leaf=lambda node: isinstance(node, Weight))

        def widen(arrays: dict[str, Array], x: Array) -> tuple[Array, Array]:
            one = bind(empty, arrays)
            return one.gate(x), one.up(x)

        def narrow(arrays: dict[str, Array], wide: tuple[Array, Array], shares: Array) -> Array:
            gate, up = (half.astype(jnp.float32) for half in wide)
            inner = ACTIVATIONS[empty.activation](gate) * up * shares[:, None]
            return bind(empty, arrays).down(inner.astype(dtype))

        mixed = mix_experts(Expert(widen, narrow), trained, frozen, x, chosen, shares)
        return lax.psum(mixed, HEAD_AXES)


def _unsplit(weight: Weight) -> Weight:
    """The place of a weight that has been gathered already."""
    return Weight.empty(dataclasses.replace(weight.slot, axes=(None,) * len(weight.slot.axes)))


class Experts(nnx.Module):
    """The router and the shared expert's gate are held and computed in float32."""

    def __init__(
        self,
        make: WeightFactory,
        spec: ExpertsSpec,
        hidden: int,
        shared: Callable[[Hidden], Hidden] | None,
    ) -> None:
        self.spec, self.shared = spec, shared
        self.experts = RoutedMlps(dataclasses.replace(make, experts=spec.count), spec.each, hidden)
        exact = dataclasses.replace(make, frozen_type=FLOAT32, code_book="")
        self.router = Linear(exact, (spec.count, hidden), (None, "embed"), False, "mlp.router")
        if shared is not None:
            self.shared_gate = Linear(exact, (1, hidden), (None, "embed"), False, "mlp.shared_gate")

    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, Load]:
        """`x` is still in float32."""
        spec, dtype, flat = self.spec, context.execution.dtype, x.reshape(-1, x.shape[-1])
        with jax.default_matmul_precision("highest"):
            logits = self.router(flat)
            gate = None if self.shared is None else jax.nn.sigmoid(self.shared_gate(x))
        # Computed again for the backward pass, a near tie could fall the other way.
        chosen = checkpoint_name(lax.top_k(lax.stop_gradient(logits), spec.chosen)[1], "choices")
        if spec.normalized:
            shares = jax.nn.softmax(jnp.take_along_axis(logits, chosen, axis=1))
        else:
            shares = jnp.take_along_axis(jax.nn.softmax(logits), chosen, axis=1)
        texts = jnp.ones(len(flat), jnp.int32) if context.texts is None else context.texts
        texts = texts.reshape(-1, 1)
        load = jnp.zeros(spec.count, jnp.int32).at[chosen].add(texts)
        chosen = jnp.where(texts > 0, chosen, spec.count)
        mixed = self.experts(flat.astype(dtype), chosen, shares).reshape(x.shape)
        if self.shared is not None and gate is not None:
            mixed += gate * self.shared(x.astype(dtype))
        return mixed, load
