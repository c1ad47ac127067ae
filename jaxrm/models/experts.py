"""An MLP of many experts, of which a router chooses a few for each token."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from jaxrm.models.context import Context, Hidden, LayerInputs
from jaxrm.models.spec import MlpSpec, MoESpec
from jaxrm.nn.experts import FEW_TOKENS, Arrays, Expert, mix_experts, mix_from_stack
from jaxrm.nn.grouped import Groups
from jaxrm.nn.linear import Linear
from jaxrm.nn.repeats import taken_at
from jaxrm.nn.weight import FLOAT32, Weight, WeightFactory, bind, weights_of
from jaxrm.parallel.sharding import HEAD_AXES

Load = Int[Array, " experts"]
"""The tokens that chose each expert. A token counts once for each text that it is in."""
Flat = Float[Array, "tokens hidden"]
Project = Callable[[Sequence[Linear], Array], list[Array]]
"""Applies several projections to one input."""


class RoutedMlps(nnx.Module):
    """Gated MLPs with stacked weights, each of which is split over the mesh as a dense one is."""

    def __init__(self, make: WeightFactory, spec: MlpSpec, hidden: int) -> None:
        self.spec, self.count = spec, make.experts
        self.up, self.gate = (
            Linear(make, (spec.width, hidden), ("mlp", "embed"), spec.bias, f"mlp.experts.{name}")
            for name in ("up", "gate")
        )
        self.down = Linear(make, (hidden, spec.width), ("embed", "mlp"), False, "mlp.experts.down")
        self.down.inputs_are_split = False  # The sum over `tp` follows the one over experts.

    def widen(self, project: Project, x: Array) -> list[Array]:
        """The first half of an expert. Each way to compute them brings its own `project`."""
        return project([self.gate, self.up], x)

    def narrow(self, project: Project, wide: list[Array], shares: Array) -> Array:
        """The second half, times the expert's share in each token."""
        inner = self.spec.gating(*wide) * shares[:, None]
        return project([self.down], inner.astype(wide[0].dtype))[0]

    def in_blocks(self, x: Flat, chosen: Array, shares: Array) -> Flat:
        """The sum over each token's `chosen` experts. A number past the last expert names none."""
        return mix_experts(self._expert(), *self._gathered(x.dtype), x, chosen, shares)

    def in_groups(self, x: Flat, chosen: Array, shares: Array) -> Flat:
        trained, frozen = self._gathered(x.dtype)
        whole, groups = bind(self._empty(), trained | frozen), Groups.of(chosen, self.count)
        wide = whole.widen(groups.project, groups.spread(x))
        wide = jax.tree.map(lambda half: checkpoint_name(half, "projection"), wide)
        return groups.collected(whole.narrow(groups.project, wide, groups.shares(shares)))

    def from_stack(self, layer: Array, x: Flat, chosen: Array, shares: Array) -> Flat:
        """Where this module still holds the weights of all its layers."""
        stack = {name: weight.get_value() for name, weight in weights_of(self).items()}
        return mix_from_stack(self._expert(), stack, layer, x, chosen, shares)

    def _gathered(self, dtype: np.dtype) -> tuple[Arrays, Arrays]:
        """Those that train, and the others."""
        weights = weights_of(self)
        trained = {n: w.gathered(dtype) for n, w in weights.items() if w.param_spec.trainable}
        frozen = {n: w.gathered(w.param_spec.dtype) for n, w in weights.items() if n not in trained}
        return trained, frozen

    def _empty(self) -> "RoutedMlps":
        return jax.tree.map(_unsplit, self, is_leaf=lambda node: isinstance(node, Weight))

    def _expert(self) -> Expert:
        empty = self._empty()
        return Expert(
            lambda arrays, x: bind(empty, arrays).widen(_one_by_one, x),
            lambda arrays, *inner: bind(empty, arrays).narrow(_one_by_one, *inner),
        )


def _one_by_one(linears: Sequence[Linear], x: Array) -> list[Array]:
    return [linear(x) for linear in linears]


def _unsplit(weight: Weight) -> Weight:
    """The place of a weight that has been gathered already."""
    return Weight.empty(
        dataclasses.replace(weight.param_spec, axes=(None,) * len(weight.param_spec.axes))
    )


class MoE(nnx.Module):
    """The router and the shared expert's gate are held and computed in float32."""

    def __init__(
        self,
        make: WeightFactory,
        spec: MoESpec,
        hidden: int,
        shared: Callable[[Hidden], Hidden] | None,
    ) -> None:
        self.spec, self.shared = spec, shared
        each = dataclasses.replace(make, experts=spec.count)
        self.experts = RoutedMlps(each, spec.each, hidden)
        self.down_bias = each.vector(hidden) if spec.each.bias else None
        exact = dataclasses.replace(make, frozen_type=FLOAT32, code_book="")
        self.router = Linear(
            exact, (spec.count, hidden), (None, "embed"), spec.router_bias, "mlp.router"
        )
        self.expert_scales = exact.vector(spec.count) if spec.scaled else None
        if shared is not None:
            self.shared_gate = Linear(exact, (1, hidden), (None, "embed"), False, "mlp.shared_gate")

    def __call__(
        self, x: Hidden, context: Context, own: LayerInputs, routed_by: Hidden | None = None
    ) -> tuple[Hidden, Load]:
        """`x` is still in float32. The router reads it too, unless it is given `routed_by`."""
        spec, dtype, flat = self.spec, context.execution.dtype, x.reshape(-1, x.shape[-1])
        logits = self.router(flat if routed_by is None else routed_by.reshape(flat.shape))
        gate = None if self.shared is None else jax.nn.sigmoid(self.shared_gate(x))
        # Computed again for the backward pass, a near tie could fall the other way.
        chosen = checkpoint_name(lax.top_k(lax.stop_gradient(logits), spec.chosen)[1], "choices")
        if spec.normalized:
            shares = jax.nn.softmax(jnp.take_along_axis(logits, chosen, axis=1))
        else:
            shares = jnp.take_along_axis(jax.nn.softmax(logits), chosen, axis=1)
        if self.expert_scales is not None:
            shares *= taken_at(self.expert_scales.local(jnp.float32)[chosen], chosen)
        texts = jnp.ones(len(flat), jnp.int32) if context.texts is None else context.texts
        texts = texts.reshape(-1, 1)
        load = jnp.zeros(spec.count, jnp.int32).at[chosen].add(texts)
        chosen = jnp.where(texts > 0, chosen, spec.count)
        with jax.named_scope("experts"):
            mixed = self._way(context, own, len(flat))(flat.astype(dtype), chosen, shares)
        mixed = lax.psum(mixed, HEAD_AXES).reshape(x.shape)
        if self.down_bias is not None:  # After the sum over devices, each of which has all of it.
            by_expert = (jax.nn.one_hot(chosen, spec.count) * shares[..., None]).sum(1)
            mixed += (by_expert @ self.down_bias.local(jnp.float32)).reshape(x.shape)
        if self.shared is not None and gate is not None:
            mixed += gate * self.shared(x.astype(dtype))
        return mixed, load

    def _way(self, context: Context, own: LayerInputs, tokens: int) -> Callable[..., Flat]:
        is_whole = not any(weight.is_split for weight in weights_of(self.experts).values())
        if own.stack is not None and is_whole and tokens <= FEW_TOKENS:
            return functools.partial(own.stack.mlp.experts.from_stack, own.place)
        if context.execution.grouped_experts:
            return self.experts.in_groups
        return self.experts.in_blocks
