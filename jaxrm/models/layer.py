"""Define one decoder layer. It branches on the spec's features, never on a model family."""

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
from jaxrm.models.kv_cache import KeysAndValues
from jaxrm.models.layer_embeddings import EmbeddingBlock
from jaxrm.models.moe import Load, MoE
from jaxrm.models.spec import ACTIVATIONS, AttentionSpec, LayerSpec, MlpSpec, MoESpec
from jaxrm.nn.context_parallel import local_part, split_attention, states_at
from jaxrm.nn.linear import Linear
from jaxrm.nn.norm import Norm, NormOfHeads, NormSpec
from jaxrm.nn.weight import FLOAT32, WeightFactory
from jaxrm.parallel.sharding import HEAD_AXES


def _saved(x: Array) -> Array:
    """Mark `x` as a value that the remat policy `projections` saves."""
    return checkpoint_name(x, "projection")


def _linear_factory(make: WeightFactory, block: str) -> Callable[..., Linear]:
    return lambda name, shape, axes, bias: Linear(make, shape, axes, bias, f"{block}.{name}")


class Attention(nnx.Module):
    """This is a layer's self-attention. Over trees it calls a backend, and otherwise the cache."""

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
            q_shape = (2 * width if spec.gated else width, hidden)
            self.q = linear("q", q_shape, ("heads", "embed"), spec.qkv_bias)
            if spec.kv_source is None:
                self.k = linear("k", (kv_width, hidden), kv_axes, spec.qkv_bias)
            if spec.kv_source is None and not spec.keys_as_values:
                self.v = linear("v", (kv_width, hidden), kv_axes, spec.qkv_bias)
        self.out = linear("out", (hidden, width), ("embed", "heads"), spec.out_bias)

        def qk_norm(size: int) -> Norm | NormOfHeads:
            if spec.qk_norm_spans_heads:
                return NormOfHeads(make, size, norm)
            return Norm(make, spec.head_dim, norm)

        self.q_norm = qk_norm(width) if spec.qk_norm else None
        self.k_norm = qk_norm(kv_width) if spec.qk_norm and spec.kv_source is None else None
        self.v_norm = Norm(make, None, norm) if spec.value_norm else None
        in_float32 = dataclasses.replace(make, frozen_type=FLOAT32)
        self.sinks = in_float32.vector(spec.heads, "heads") if spec.sinks else None

    def __call__(
        self, x: Hidden, context: Context, layer_inputs: LayerInputs
    ) -> tuple[Hidden, Any]:
        """Return the output, and the new keys and values if a cache or a later layer needs them."""
        spec, positions = self.spec, context.positions
        if spec.kv_source is None:
            q, k, v = self.project(x)
            k = layer_inputs.rotate(_heads_normed(self.k_norm, k), context)
            v = _heads_normed(self.v_norm, v)
            new = KeysAndValues(
                _saved_unless_normed(self.k_norm, k), _saved_unless_normed(self.v_norm, v)
            )
            past = layer_inputs.cache
        else:
            q = self._heads(self.q, x)
            new, past = context.shared_kv[spec.kv_source]
        if spec.gated:
            q, gate = jnp.unstack(q.reshape(*x.shape[:-1], -1, 2, spec.head_dim), axis=-2)
        q = layer_inputs.rotate(_heads_normed(self.q_norm, q), context)
        if spec.query_growth:
            spans = local_part(positions)[..., None, None] // spec.query_growth.span
            q = (q * (1 + spec.query_growth.rate * jnp.log1p(spans))).astype(q.dtype)
        q = _saved_unless_normed(self.q_norm, q)
        sinks = None if self.sinks is None else local_part(self.sinks.local(jnp.float32), axis=0)
        if context.subtree_end is None:
            out = past.attend(q, new, context, layer_inputs.window, spec, sinks)
        else:
            out = split_attention(
                q,
                new.keys,
                new.values,
                positions,
                context.subtree_end,
                scale=spec.scale,
                window=layer_inputs.window,
                soft_cap=spec.soft_cap,
                sinks=sinks,
                backend=context.execution.attention_backend(positions.shape[1], spec.requirements),
            )
        if context.hook:
            out = (out + context.hook.attend(q, self, layer_inputs.hook)).astype(q.dtype)
        if spec.gated:
            out = (out * jax.nn.sigmoid(_saved(gate).astype(jnp.float32))).astype(q.dtype)
        if context.capacity:  # Without the barrier, XLA computes the values again for the cache.
            new = lax.optimization_barrier(new)
        returns_kv = spec.kv_source is None and (context.capacity or context.shares_kv)
        return _saved(self.out(out.reshape(*x.shape[:-1], -1))), new if returns_kv else None

    def project(self, x: Hidden) -> tuple[Heads, Heads, Heads]:
        """Return this device's queries, keys and values, before any norm or rotation.

        If attention is gated, each query is followed by its gate.
        """
        batch_shape = x.shape[:-1]
        head_dim = self.spec.head_dim
        if self.spec.fused_qkv:
            q, k, v = jnp.unstack(self.qkv(x).reshape(*batch_shape, -1, 3, head_dim), axis=-2)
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
    return x if norm is None else norm(_saved(x)).astype(x.dtype)


def _saved_unless_normed(norm: Norm | NormOfHeads | None, x: Heads) -> Heads:
    """Save `x` for the backward pass, unless its norm's input is saved and can give it again."""
    return _saved(x) if norm is None else x


class Mlp(nnx.Module):
    """This is a dense MLP, which may be gated."""

    def __init__(self, make: WeightFactory, spec: MlpSpec, hidden: int, block: str = "mlp") -> None:
        self.spec = spec
        linear = _linear_factory(make, block)
        self.up = linear("up", (spec.width, hidden), ("mlp", "embed"), spec.bias)
        if spec.gated:
            self.gate = linear("gate", (spec.width, hidden), ("mlp", "embed"), spec.bias)
        self.down = linear("down", (hidden, spec.width), ("embed", "mlp"), spec.bias)

    def __call__(self, x: Hidden) -> Hidden:
        up = _saved(self.up(x))
        if self.spec.gated:
            inner = self.spec.gating(_saved(self.gate(x)), up)
        else:
            inner = ACTIVATIONS[self.spec.activation](up.astype(jnp.float32))
        return _saved(self.down(inner.astype(x.dtype)))


class ParallelDenseMlp(nnx.Module):
    """This runs a dense MLP beside a layer's MoE, with norms of its own for each of the two."""

    def __init__(self, make: WeightFactory, spec: MlpSpec, hidden: int, norm: NormSpec) -> None:
        self.dense = Mlp(make, spec, hidden)  # LoRA knows its projections as a plain MLP's.
        self.router_norm, self.experts_norm = Norm(make, hidden, norm), Norm(make, hidden, norm)
        self.post_dense_norm = Norm(make, hidden, norm)
        self.post_experts_norm = Norm(make, hidden, norm)

    def __call__(
        self,
        residual_stream: Hidden,
        normed: Hidden,
        experts: MoE,
        context: Context,
        layer_inputs: LayerInputs,
    ) -> tuple[Hidden, Load]:
        router_input = self.router_norm(residual_stream) * residual_stream.shape[-1] ** -0.5
        routed, load = experts(
            self.experts_norm(residual_stream), context, layer_inputs, router_input
        )
        dense = self.dense(normed.astype(context.execution.dtype))
        return self.post_dense_norm(dense) + self.post_experts_norm(routed), load


def _mlp(make: WeightFactory, spec: MlpSpec | MoESpec, hidden: int) -> Mlp | MoE:
    if isinstance(spec, MlpSpec):
        return Mlp(make, spec, hidden)
    shared = Mlp(make, spec.shared, hidden, "mlp.shared") if spec.shared else None
    return MoE(make, spec, hidden, shared)


class Layer(nnx.Module):
    """This is a stack of the layers `make.layers`, which have one structure.

    Its weights have a leading axis over those layers. `run_stack` slices it, and calls one layer.
    """

    def __init__(self, make: WeightFactory, spec: LayerSpec, hidden: int, tp: int) -> None:
        assert make.layers is not None
        self.spec = spec
        self.numbers = make.layers
        if isinstance(spec.mixer, AttentionSpec):
            self.attention = Attention(make, spec.mixer, hidden, spec.norm, tp)
        else:
            self.delta = DeltaNet(make, spec.mixer, hidden)
        self.mlp = _mlp(make, spec.mlp, hidden)

        def norm(present: bool) -> Norm | None:
            return Norm(make, hidden, spec.norm) if present else None

        self.attention_norm = norm(spec.pre_norms)
        self.mlp_norm = norm(spec.pre_norms)
        self.post_attention_norm = norm(spec.post_norms)
        self.post_mlp_norm = norm(spec.post_norms)
        beside = spec.mlp.beside if isinstance(spec.mlp, MoESpec) else None
        self.beside = ParallelDenseMlp(make, beside, hidden, spec.norm) if beside else None
        block = spec.embedding
        self.embedding = EmbeddingBlock(make, block, hidden, spec.norm) if block else None
        frozen = dataclasses.replace(make, trainable=False, frozen_type=FLOAT32)
        self.output_scale = frozen.vector(1) if spec.scaled_output else None

    def __call__(
        self, x: Hidden, context: Context, layer_inputs: LayerInputs, reads: Tokens | None = None
    ) -> tuple[Hidden, Any]:
        """Return the new residual stream, with the layer's cache and its experts' load, or None.

        The stream `x` stays in float32, while the blocks compute in the execution's type. Given
        `reads`, all that follows the mixer is computed only at those slots.
        """
        dtype = context.execution.dtype
        name = "attention" if isinstance(self.spec.mixer, AttentionSpec) else "delta"
        with jax.named_scope(name):
            mixer_input = _normed(self.attention_norm, x).astype(dtype)
            mixer_out, cache = getattr(self, name)(mixer_input, context, layer_inputs)
            mixer_out = self._residual(self.post_attention_norm, mixer_out)
        with jax.named_scope("mlp"):
            mlp_out, load = self._apply_mlp(x, mixer_out, context, layer_inputs)
            if reads is not None:
                # Only `load` is then used of the call above, so XLA drops the rest of it.
                x, mixer_out = states_at(x, reads), states_at(mixer_out, reads)
                if layer_inputs.embedding is not None:
                    layer_inputs = layer_inputs._replace(
                        embedding=states_at(layer_inputs.embedding, reads)
                    )
                mlp_out, _ = self._apply_mlp(
                    x, mixer_out, context._replace(texts=None), layer_inputs
                )
        x = x + mixer_out + self._residual(self.post_mlp_norm, mlp_out)
        if self.embedding is not None and layer_inputs.embedding is not None:
            x += self.embedding(x.astype(dtype), layer_inputs.embedding)
        if self.output_scale is not None:
            x *= self.output_scale.local(jnp.float32)
        return x, (cache, load)

    def _apply_mlp(
        self, x: Hidden, mixer_out: Hidden, context: Context, layer_inputs: LayerInputs
    ) -> tuple[Hidden, Load | None]:
        x = x if self.spec.parallel_residual else x + mixer_out
        normed = _normed(self.mlp_norm, x)
        if isinstance(self.mlp, Mlp):
            return self.mlp(normed.astype(context.execution.dtype)), None
        if self.beside is not None:
            return self.beside(x, normed, self.mlp, context, layer_inputs)
        return self.mlp(normed, context, layer_inputs)

    def _residual(self, norm: Norm | None, result: Hidden) -> Hidden:
        """Return what a block's result adds to the residual stream."""
        result = _normed(norm, result)
        scale = self.spec.residual_scale
        return result if scale == 1 else result.astype(jnp.float32) * scale


def _normed(norm: Norm | None, x: Hidden) -> Hidden:
    return x if norm is None else norm(x)
