"""One decoder layer. It branches on the spec's features, never on a family."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from jaxrm.models.context import Context, Heads, Hidden, LayerInputs, Tokens
from jaxrm.models.delta_net import DeltaNet
from jaxrm.models.experts import Load, MoE
from jaxrm.models.kv_cache import KeysAndValues
from jaxrm.models.layer_embeddings import EmbeddingBlock
from jaxrm.models.spec import ACTIVATIONS, AttentionSpec, LayerSpec, MlpSpec, MoESpec
from jaxrm.nn.exchange import own_part, split_attention, states_at
from jaxrm.nn.linear import Linear
from jaxrm.nn.norm import Norm, NormOfHeads, NormSpec
from jaxrm.nn.weight import FLOAT32, WeightFactory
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
            if spec.lender is None:
                self.k = linear("k", (kv_width, hidden), kv_axes, spec.qkv_bias)
            if spec.lender is None and not spec.keys_as_values:
                self.v = linear("v", (kv_width, hidden), kv_axes, spec.qkv_bias)
        self.out = linear("out", (hidden, width), ("embed", "heads"), spec.out_bias)

        def qk_norm(size: int) -> Norm | NormOfHeads:
            if spec.qk_norm_spans_heads:
                return NormOfHeads(make, size, norm)
            return Norm(make, spec.head_dim, norm)

        self.q_norm = qk_norm(width) if spec.qk_norm else None
        self.k_norm = qk_norm(kv_width) if spec.qk_norm and spec.lender is None else None
        self.v_norm = Norm(make, None, norm) if spec.value_norm else None
        exact = dataclasses.replace(make, frozen_type=FLOAT32)
        self.sinks = exact.vector(spec.heads, "heads") if spec.sinks else None

    def __call__(self, x: Hidden, context: Context, own: LayerInputs) -> tuple[Hidden, Any]:
        spec, positions = self.spec, context.positions
        if spec.lender is None:
            q, k, v = self.project(x)
            k, v = own.rotate(_heads_normed(self.k_norm, k), context), _heads_normed(self.v_norm, v)
            new = KeysAndValues(_kept_once(self.k_norm, k), _kept_once(self.v_norm, v))
            past = own.cache
        else:
            q = self._heads(self.q, x)
            new, past = context.lent[spec.lender]
        if spec.gated:
            q, gate = jnp.unstack(q.reshape(*x.shape[:-1], -1, 2, spec.head_dim), axis=-2)
        q = own.rotate(_heads_normed(self.q_norm, q), context)
        if spec.query_growth:
            spans = own_part(positions)[..., None, None] // spec.query_growth.span
            q = (q * (1 + spec.query_growth.rate * jnp.log1p(spans))).astype(q.dtype)
        q = _kept_once(self.q_norm, q)
        sinks = None if self.sinks is None else own_part(self.sinks.local(jnp.float32), axis=0)
        if context.subtree_end is None:
            mixed = past.attend(q, new, context, own.window, spec, sinks)
        else:
            mixed = split_attention(
                *(q, *new, positions, context.subtree_end),
                scale=spec.scale,
                window=own.window,
                soft_cap=spec.soft_cap,
                sinks=sinks,
                path=context.execution.attention_backend(positions.shape[1], spec.requirements),
            )
        if context.hook:
            mixed = (mixed + context.hook.attend(q, self, own.hook)).astype(q.dtype)
        if spec.gated:
            mixed = (mixed * jax.nn.sigmoid(_kept(gate).astype(jnp.float32))).astype(q.dtype)
        if context.capacity:  # Or XLA computes the values twice: for attention, and for the cache.
            new = lax.optimization_barrier(new)
        is_wanted = spec.lender is None and (context.capacity or context.lends)
        return _kept(self.out(mixed.reshape(*x.shape[:-1], -1))), new if is_wanted else None

    def project(self, x: Hidden) -> tuple[Heads, Heads, Heads]:
        """This device's queries, keys and values, before any norm or rotation.

        If attention is gated, each query is followed by its gate.
        """
        lead, head_dim = x.shape[:-1], self.spec.head_dim
        if self.spec.fused_qkv:
            q, k, v = jnp.unstack(self.qkv(x).reshape(*lead, -1, 3, head_dim), axis=-2)
            return q, k, v
        q, k = self._heads(self.q, x), self._heads(self.k, x)
        v = k if self.spec.keys_as_values else self._heads(self.v, x)
        if self.kv_replicated:
            head = lax.axis_index(HEAD_AXES) * self.spec.kv_heads // lax.axis_size(HEAD_AXES)
            k, v = (lax.dynamic_slice_in_dim(a, head, 1, axis=-2) for a in (k, v))
        return q, k, v

    def _heads(self, linear: Linear, x: Hidden) -> Heads:
        return linear(x).reshape(*x.shape[:-1], -1, self.spec.head_dim)


def _heads_normed(norm: Norm | NormOfHeads | None, x: Heads) -> Heads:
    return x if norm is None else norm(_kept(x)).astype(x.dtype)


def _kept_once(norm: Norm | NormOfHeads | None, x: Heads) -> Heads:
    """Keep `x`, unless it can be made again from its norm's input, which is kept."""
    return _kept(x) if norm is None else x


class Mlp(nnx.Module):
    def __init__(self, make: WeightFactory, spec: MlpSpec, hidden: int, block: str = "mlp") -> None:
        self.spec = spec
        linear = _linear_factory(make, block)
        self.up = linear("up", (spec.width, hidden), ("mlp", "embed"), spec.bias)
        if spec.gated:
            self.gate = linear("gate", (spec.width, hidden), ("mlp", "embed"), spec.bias)
        self.down = linear("down", (hidden, spec.width), ("embed", "mlp"), spec.bias)

    def __call__(self, x: Hidden) -> Hidden:
        up = _kept(self.up(x))
        if self.spec.gated:
            inner = self.spec.gating(_kept(self.gate(x)), up)
        else:
            inner = ACTIVATIONS[self.spec.activation](up.astype(jnp.float32))
        return _kept(self.down(inner.astype(x.dtype)))


class Beside(nnx.Module):
    """A dense MLP beside a layer's experts, and the norms that each of the two has for itself."""

    def __init__(self, make: WeightFactory, spec: MlpSpec, hidden: int, norm: NormSpec) -> None:
        self.dense = Mlp(make, spec, hidden)  # LoRA knows its projections as a plain MLP's.
        self.router_norm, self.experts_norm = Norm(make, hidden, norm), Norm(make, hidden, norm)
        self.post_dense_norm = Norm(make, hidden, norm)
        self.post_experts_norm = Norm(make, hidden, norm)

    def __call__(
        self, stream: Hidden, normed: Hidden, experts: MoE, context: Context, own: LayerInputs
    ) -> tuple[Hidden, Load]:
        routed_by = self.router_norm(stream) * stream.shape[-1] ** -0.5
        routed, load = experts(self.experts_norm(stream), context, own, routed_by)
        dense = self.dense(normed.astype(context.execution.dtype))
        return self.post_dense_norm(dense) + self.post_experts_norm(routed), load


def _mlp(make: WeightFactory, spec: MlpSpec | MoESpec, hidden: int) -> Mlp | MoE:
    if isinstance(spec, MlpSpec):
        return Mlp(make, spec, hidden)
    shared = Mlp(make, spec.shared, hidden, "mlp.shared") if spec.shared else None
    return MoE(make, spec, hidden, shared)


class Layer(nnx.Module):
    """The layers `make.layers`, which have one structure, with their weights stacked."""

    def __init__(self, make: WeightFactory, spec: LayerSpec, hidden: int, tp: int) -> None:
        assert make.layers is not None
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
        beside = spec.mlp.beside if isinstance(spec.mlp, MoESpec) else None
        self.beside = Beside(make, beside, hidden, spec.norm) if beside else None
        block = spec.embedding
        self.embedding = EmbeddingBlock(make, block, hidden, spec.norm) if block else None
        fixed = dataclasses.replace(make, trainable=False, frozen_type=FLOAT32)
        self.output_scale = fixed.vector(1) if spec.scaled_output else None

    def __call__(
        self, x: Hidden, context: Context, own: LayerInputs, reads: Tokens | None = None
    ) -> tuple[Hidden, Any]:
        """The residual stream `x` stays in float32; the blocks compute in the execution's type.

        Also returns the layer's cache and the load on its experts, each of which may be None.
        Given `reads`, all that follows the mixer is computed only at those slots.
        """
        dtype = context.execution.dtype
        name = "attention" if isinstance(self.spec.mixer, AttentionSpec) else "delta"
        with jax.named_scope(name):
            mixer_input = _normed(self.attention_norm, x).astype(dtype)
            mixed, cache = getattr(self, name)(mixer_input, context, own)
            mixed = self._added(self.post_attention_norm, mixed)
        with jax.named_scope("mlp"):
            transformed, load = self._transform(x, mixed, context, own)
            if reads is not None:  # Of the line above, only the router's load is then computed.
                x, mixed = states_at(x, reads), states_at(mixed, reads)
                if own.embedding is not None:
                    own = own._replace(embedding=states_at(own.embedding, reads))
                transformed, _ = self._transform(x, mixed, context._replace(texts=None), own)
        x = x + mixed + self._added(self.post_mlp_norm, transformed)
        if self.embedding is not None and own.embedding is not None:
            x += self.embedding(x.astype(dtype), own.embedding)
        if self.output_scale is not None:
            x *= self.output_scale.local(jnp.float32)
        return x, (cache, load)

    def _transform(
        self, x: Hidden, mixed: Hidden, context: Context, own: LayerInputs
    ) -> tuple[Hidden, Load | None]:
        x = x if self.spec.parallel_residual else x + mixed
        normed = _normed(self.mlp_norm, x)
        if isinstance(self.mlp, Mlp):
            return self.mlp(normed.astype(context.execution.dtype)), None
        if self.beside is not None:
            return self.beside(x, normed, self.mlp, context, own)
        return self.mlp(normed, context, own)

    def _added(self, norm: Norm | None, result: Hidden) -> Hidden:
        """What a block's result adds to the stream."""
        result, scale = _normed(norm, result), self.spec.residual_scale
        return result if scale == 1 else result.astype(jnp.float32) * scale


def _normed(norm: Norm | None, x: Hidden) -> Hidden:
    return x if norm is None else norm(x)
