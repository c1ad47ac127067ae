"""One decoder layer. It branches on the spec's features, never on a family."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from jaxrm.models.context import Context, Heads, Hidden, LayerInputs
from jaxrm.models.delta_net import DeltaNet
from jaxrm.models.experts import Experts
from jaxrm.models.kv_cache import KeysAndValues
from jaxrm.models.spec import ACTIVATIONS, AttentionSpec, ExpertsSpec, LayerSpec, MlpSpec
from jaxrm.nn.exchange import split_attention
from jaxrm.nn.linear import Linear
from jaxrm.nn.norm import Norm, NormOfHeads, NormSpec
from jaxrm.nn.weight import WeightFactory
from jaxrm.parallel.sharding import HEAD_AXES


def _kept(x: Array) -> Array:
    return checkpoint_name(x, "projection")


def _linear_factory(make: WeightFactory, block: str) -> Callable[..., Linear]:
    return lambda name, shape, axes, bias: Linear(make, shape, axes, bias, f"{block}.{name}")


class Attention(nnx.Module):
    def __init__(
        self, make: WeightFactory, spec: AttentionSpec, hidden: int, norm: NormSpec, tp: int
    ) -> None:
        self.spec = spec
        linear = _linear_factory(make, "attention")
        # With more devices than KV heads, each holds them all and uses the one its queries need.
        self.kv_replicated = tp > spec.kv_heads
        width, kv_width = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        kv_axes = (None if self.kv_replicated else "heads", "embed")
        if spec.fused_qkv:
            self.qkv = linear("qkv", (3 * width, hidden), ("heads", "embed"), spec.qkv_bias)
        else:
            q_shape = ((1 + spec.gated) * width, hidden)
            self.q = linear("q", q_shape, ("heads", "embed"), spec.qkv_bias)
            self.k = linear("k", (kv_width, hidden), kv_axes, spec.qkv_bias)
            self.v = linear("v", (kv_width, hidden), kv_axes, spec.qkv_bias)
        self.out = linear("out", (hidden, width), ("embed", "heads"), spec.out_bias)
        if spec.qk_norm:
            self.q_norm, self.k_norm = (
                NormOfHeads(make, size, norm)
                if spec.qk_norm_spans_heads
                else Norm(make, spec.head_dim, norm)
                for size in (width, kv_width)
            )

    def __call__(self, x: Hidden, context: Context, own: LayerInputs) -> tuple[Hidden, Any]:
        spec, positions = self.spec, context.positions
        q, k, v = self.project(x)
        if spec.gated:
            q, gate = jnp.unstack(q.reshape(*x.shape[:-1], -1, 2, spec.head_dim), axis=-2)
        if spec.qk_norm:
            q, k = self.q_norm(_kept(q)).astype(x.dtype), self.k_norm(_kept(k)).astype(x.dtype)
        q, k, v = map(_kept, (own.rotate(q, context), own.rotate(k, context), v))
        cache = KeysAndValues(k, v) if context.capacity else None
        if context.subtree_end is None:
            mixed = own.cache.attend(q, cache, context, own.window, spec)
        else:
            mixed = split_attention(
                *(q, k, v, positions, context.subtree_end),
                scale=spec.scale,
                window=own.window,
                soft_cap=spec.soft_cap,
                path=context.execution.attention_path(positions.shape[1]),
            )
        if context.hook:
            mixed = (mixed + context.hook.attend(q, self, own.hook)).astype(q.dtype)
        if spec.gated:
            mixed = (mixed * jax.nn.sigmoid(_kept(gate).astype(jnp.float32))).astype(q.dtype)
        return _kept(self.out(mixed.reshape(*x.shape[:-1], -1))), cache

    def project(self, x: Hidden) -> tuple[Heads, Heads, Heads]:
        """This device's queries, keys and values, before any norm or rotation.

        If attention is gated, each query is followed by its gate.
        """
        lead, head_dim = x.shape[:-1], self.spec.head_dim
        if self.spec.fused_qkv:
            q, k, v = jnp.unstack(self.qkv(x).reshape(*lead, -1, 3, head_dim), axis=-2)
            return q, k, v
        q, k, v = (linear(x).reshape(*lead, -1, head_dim) for linear in (self.q, self.k, self.v))
        if self.kv_replicated:
            head = lax.axis_index(HEAD_AXES) * self.spec.kv_heads // lax.axis_size(HEAD_AXES)
            k, v = (lax.dynamic_slice_in_dim(a, head, 1, axis=-2) for a in (k, v))
        return q, k, v


class Mlp(nnx.Module):
    def __init__(self, make: WeightFactory, spec: MlpSpec, hidden: int, block: str = "mlp") -> None:
        self.spec = spec
        linear = _linear_factory(make, block)
        self.up = linear("up", (spec.width, hidden), ("mlp", "embed"), spec.bias)
        if spec.gated:
            self.gate = linear("gate", (spec.width, hidden), ("mlp", "embed"), spec.bias)
        self.down = linear("down", (hidden, spec.width), ("embed", "mlp"), spec.bias)

    def __call__(self, x: Hidden) -> Hidden:
        activate = ACTIVATIONS[self.spec.activation]
        up = _kept(self.up(x)).astype(jnp.float32)
        if self.spec.gated:
            inner = activate(_kept(self.gate(x)).astype(jnp.float32)) * up
        else:
            inner = activate(up)
        return _kept(self.down(inner.astype(x.dtype)))


def _mlp(make: WeightFactory, spec: MlpSpec | ExpertsSpec, hidden: int) -> Mlp | Experts:
    if isinstance(spec, MlpSpec):
        return Mlp(make, spec, hidden)
    shared = Mlp(make, spec.shared, hidden, "mlp.shared") if spec.shared else None
    return Experts(make, spec, hidden, shared)


class Layer(nnx.Module):
    """The layers `make.layers`, which have one structure, with their weights stacked."""

    def __init__(self, make: WeightFactory, spec: LayerSpec, hidden: int, tp: int) -> None:
        self.spec, self.numbers = spec, make.layers
        if isinstance(spec.mixer, AttentionSpec):
            self.attention = Attention(make, spec.mixer, hidden, spec.norm, tp)
        else:
            self.delta = DeltaNet(make, spec.mixer, hidden)
        self.mlp = _mlp(make, spec.mlp, hidden)
        self.attention_norm, self.mlp_norm, self.post_attention_norm, self.post_mlp_norm = (
            Norm(make, hidden, spec.norm) if present else None
            for present in (spec.pre_norms, spec.pre_norms, spec.post_norms, spec.post_norms)
        )

    def __call__(self, x: Hidden, context: Context, own: LayerInputs) -> tuple[Hidden, Any]:
        """The residual stream `x` stays in float32; the blocks compute in the execution's type.

        Also returns the layer's cache and the load on its experts, each of which may be None.
        """
        dtype = context.execution.dtype
        name = "attention" if isinstance(self.spec.mixer, AttentionSpec) else "delta"
        with jax.named_scope(name):
            mixer_input = _normed(self.attention_norm, x).astype(dtype)
            mixed, cache = getattr(self, name)(mixer_input, context, own)
            mixed = _normed(self.post_attention_norm, mixed)
        with jax.named_scope("mlp"):
            mlp_input = _normed(self.mlp_norm, x if self.spec.parallel_residual else x + mixed)
            if isinstance(self.mlp, Experts):
                transformed, load = self.mlp(mlp_input, context, own)
            else:
                transformed, load = self.mlp(mlp_input.astype(dtype)), None
        return x + mixed + _normed(self.post_mlp_norm, transformed), (cache, load)


def _normed(norm: Norm | None, x: Hidden) -> Hidden:
    return x if norm is None else norm(x)
