"""Define the mixture-of-experts (MoE) layer, whose router picks top-k experts for each token."""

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
from jaxrm.nn.grouped_moe import Groups
from jaxrm.nn.linear import Linear
from jaxrm.nn.moe import FEW_TOKENS, Arrays, Expert, mix_experts, mix_from_stack
from jaxrm.nn.repeats import taken_at
from jaxrm.nn.weight import FLOAT32, Weight, WeightFactory, bind, weights_of
from jaxrm.parallel.sharding import HEAD_AXES

Load = Int[Array, " experts"]
"""The number of tokens that chose each expert. A token counts once for each text that it is in."""
Flat = Float[Array, "tokens hidden"]
Project = Callable[[Sequence[Linear], Array], list[Array]]
"""A function that applies several projections to one input."""


class RoutedMlps(nnx.Module):
    """These are the routed experts: gated MLPs with stacked weights, sharded as a dense MLP is."""

    def __init__(self, make: WeightFactory, spec: MlpSpec, hidden: int) -> None:
        self.spec = spec
        self.count = make.experts
        self.up, self.gate = (
            Linear(make, (spec.width, hidden), ("mlp", "embed"), spec.bias, f"mlp.experts.{name}")
            for name in ("up", "gate")
        )
        self.down = Linear(make, (hidden, spec.width), ("embed", "mlp"), False, "mlp.experts.down")
        self.down.inputs_are_split = False  # The sum over `tp` follows the one over experts.

    def up_half(self, project: Project, x: Array) -> list[Array]:
        """Apply the gate and up projections. Each backend brings its own `project`."""
        return project([self.gate, self.up], x)

    def down_half(self, project: Project, gate_and_up: list[Array], gates: Array) -> Array:
        """Apply the activation, the router's `gates` and the down projection."""
        inner = self.spec.gating(*gate_and_up) * gates[:, None]
        return project([self.down], inner.astype(gate_and_up[0].dtype))[0]

    def by_loop(self, x: Flat, chosen: Array, gates: Array) -> Flat:
        """Sum the outputs of each token's `chosen` experts, by the portable loop.

        A number past the last expert chooses none.
        """
        return mix_experts(self._expert(), *self._gathered(x.dtype), x, chosen, gates)

    def by_grouped_gemm(self, x: Flat, chosen: Array, gates: Array) -> Flat:
        """Compute what `by_loop` does, by grouped GEMMs."""
        trained, frozen = self._gathered(x.dtype)
        mlps = bind(self._skeleton(), trained | frozen)
        groups = Groups.of(chosen, self.count)
        gate_and_up = mlps.up_half(groups.project, groups.dispatch(x))
        gate_and_up = jax.tree.map(lambda half: checkpoint_name(half, "projection"), gate_and_up)
        return groups.combine(
            mlps.down_half(groups.project, gate_and_up, groups.dispatch_gates(gates))
        )

    def from_stack(self, layer: Array, x: Flat, chosen: Array, gates: Array) -> Flat:
        """Compute what `by_loop` does for one `layer`, where this module holds all layers."""
        stack = {name: weight.get_value() for name, weight in weights_of(self).items()}
        return mix_from_stack(self._expert(), stack, layer, x, chosen, gates)

    def _gathered(self, dtype: np.dtype) -> tuple[Arrays, Arrays]:
        """Gather the weights, and return those that train and those that are frozen."""
        weights = weights_of(self)
        trained = {n: w.gathered(dtype) for n, w in weights.items() if w.param_spec.trainable}
        frozen = {n: w.gathered(w.param_spec.dtype) for n, w in weights.items() if n not in trained}
        return trained, frozen

    def _skeleton(self) -> "RoutedMlps":
        """Return an empty copy of this module, to which gathered weights can be bound."""
        return jax.tree.map(_unsplit, self, is_leaf=lambda node: isinstance(node, Weight))

    def _expert(self) -> Expert:
        skeleton = self._skeleton()
        return Expert(
            lambda arrays, x: bind(skeleton, arrays).up_half(_project_each, x),
            lambda arrays, *inner: bind(skeleton, arrays).down_half(_project_each, *inner),
        )


def _project_each(linears: Sequence[Linear], x: Array) -> list[Array]:
    return [linear(x) for linear in linears]


def _unsplit(weight: Weight) -> Weight:
    """Return an empty weight like `weight`, marked as gathered already."""
    return Weight.empty(
        dataclasses.replace(weight.param_spec, axes=(None,) * len(weight.param_spec.axes))
    )


class MoE(nnx.Module):
    """This is a router with its experts, and perhaps a shared expert.

    The router and the shared expert's gate are held and computed in float32.
    """

    def __init__(
        self,
        make: WeightFactory,
        spec: MoESpec,
        hidden: int,
        shared: Callable[[Hidden], Hidden] | None,
    ) -> None:
        self.spec, self.shared = spec, shared
        per_expert = dataclasses.replace(make, experts=spec.count)
        self.experts = RoutedMlps(per_expert, spec.each, hidden)
        self.down_bias = per_expert.vector(hidden) if spec.each.bias else None
        in_float32 = dataclasses.replace(make, frozen_type=FLOAT32, quant_type="", fp8=False)
        self.router = Linear(
            in_float32, (spec.count, hidden), (None, "embed"), spec.router_bias, "mlp.router"
        )
        self.expert_scales = in_float32.vector(spec.count) if spec.scaled else None
        if shared is not None:
            self.shared_gate = Linear(
                in_float32, (1, hidden), (None, "embed"), False, "mlp.shared_gate"
            )

    def __call__(
        self,
        x: Hidden,
        context: Context,
        layer_inputs: LayerInputs,
        router_input: Hidden | None = None,
    ) -> tuple[Hidden, Load]:
        """Return the layer's output and its experts' load.

        `x` is still in float32. The router reads it too, unless it is given a `router_input`.
        """
        spec = self.spec
        dtype = context.execution.dtype
        flat = x.reshape(-1, x.shape[-1])
        logits = self.router(flat if router_input is None else router_input.reshape(flat.shape))
        shared_gate = None if self.shared is None else jax.nn.sigmoid(self.shared_gate(x))
        # Remat saves the choices: if they were computed again, a near tie could fall the other way.
        chosen = checkpoint_name(lax.top_k(lax.stop_gradient(logits), spec.chosen)[1], "choices")
        if spec.normalized:
            gates = jax.nn.softmax(jnp.take_along_axis(logits, chosen, axis=1))
        else:
            gates = jnp.take_along_axis(jax.nn.softmax(logits), chosen, axis=1)
        if self.expert_scales is not None:
            gates *= taken_at(self.expert_scales.local(jnp.float32)[chosen], chosen)
        texts = jnp.ones(len(flat), jnp.int32) if context.texts is None else context.texts
        texts = texts.reshape(-1, 1)
        load = jnp.zeros(spec.count, jnp.int32).at[chosen].add(texts)
        chosen = jnp.where(texts > 0, chosen, spec.count)  # Padding goes to no expert.
        with jax.named_scope("experts"):
            compute = self._backend(context, layer_inputs, len(flat))
            out = compute(flat.astype(dtype), chosen, gates)
        out = lax.psum(out, HEAD_AXES).reshape(x.shape)
        if self.down_bias is not None:  # After the sum over devices, each of which has all of it.
            by_expert = (jax.nn.one_hot(chosen, spec.count) * gates[..., None]).sum(1)
            out += (by_expert @ self.down_bias.local(jnp.float32)).reshape(x.shape)
        if self.shared is not None and shared_gate is not None:
            out += shared_gate * self.shared(x.astype(dtype))
        return out, load

    def _backend(
        self, context: Context, layer_inputs: LayerInputs, tokens: int
    ) -> Callable[..., Flat]:
        """Return the function that computes the routed experts for so many tokens."""
        is_whole = not any(weight.is_split for weight in weights_of(self.experts).values())
        if layer_inputs.stack is not None and is_whole and tokens <= FEW_TOKENS:
            return functools.partial(
                layer_inputs.stack.mlp.experts.from_stack, layer_inputs.stack_index
            )
        if context.execution.grouped_moe:
            return self.experts.by_grouped_gemm
        return self.experts.by_loop
