"""Define one attention layer's KV cache, for generation and for scoring texts that grow."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrm.models.context import Context, Heads
from jaxrm.models.spec import AttentionSpec
from jaxrm.nn import target


class KeysAndValues(NamedTuple):
    """These are a layer's keys and values, which have the same shape."""

    keys: Float[Array, "..."]
    values: Float[Array, "..."]


class KVCache(NamedTuple):
    """In this cache, consecutive rows form a group whose prompt is stored and read once."""

    shared: KeysAndValues
    """Each group's prompt: [groups, kv_heads, length, head_dim], padded on the right."""
    own: KeysAndValues
    """The tokens that each row has generated: [rows, kv_heads, steps, head_dim]."""

    def attend(
        self,
        q: Heads,
        new: KeysAndValues,
        context: Context,
        window: Any,
        spec: AttentionSpec,
        sinks: Array | None,
    ) -> Heads:
        """Attend from one new token in each row to the cache, and to itself through `new`."""
        assert context.prompt_lengths is not None
        groups, kv_heads, length, head_dim = self.shared.keys.shape
        rows = len(q)
        steps = self.own.keys.shape[2]
        queries = q.reshape(rows, kv_heads, -1, head_dim)
        in_groups = queries.reshape(groups, -1, *queries.shape[1:])
        k, v = (a[:, 0, :, None] for a in new)
        parts = [
            _matmul("grhqd,ghcd->grhqc", in_groups, self.shared.keys),
            _matmul("rhqd,rhcd->rhqc", queries, self.own.keys),
            _matmul("rhqd,rhcd->rhqc", queries, k),
        ]
        parts[0] = parts[0].reshape(*queries.shape[:3], length)
        positions, prompt_lengths = context.positions, context.prompt_lengths
        prompt_positions = jnp.where(
            jnp.arange(length) < prompt_lengths, jnp.arange(length), positions
        )
        age = positions - jnp.concatenate(
            [prompt_positions, prompt_lengths + jnp.arange(steps)], axis=1
        )
        seen = age > 0 if window is None else (age > 0) & (age < window)
        seen = jnp.pad(seen, ((0, 0), (0, 1)), constant_values=True)[:, None, None]
        probs = _attention_probs(jnp.concatenate(parts, axis=-1), seen, spec, sinks).astype(q.dtype)
        to_prompt, to_own, to_self = jnp.split(probs, [length, length + steps], axis=-1)
        to_prompt = to_prompt.reshape(*in_groups.shape[:4], length)
        out = _matmul("grhqc,ghcd->grhqd", to_prompt, self.shared.values)
        out = out.reshape(queries.shape) + to_self.astype(jnp.float32) * v
        out += _matmul("rhqc,rhcd->rhqd", to_own, self.own.values)
        return out.astype(q.dtype).reshape(q.shape)


class Past(NamedTuple):
    """These are cached keys and values, of which `Context.ages` says which each new token sees.

    Both have the axes [rows, kv_heads, length, head_dim].
    """

    keys: Float[Array, "..."]
    values: Float[Array, "..."]

    def attend(
        self,
        q: Heads,
        new: KeysAndValues,
        context: Context,
        window: Any,
        spec: AttentionSpec,
        sinks: Array | None,
    ) -> Heads:
        """Attend from many new tokens in each row to the cache, and to each other through `new`."""
        assert context.ages is not None
        keys, values = (
            jnp.concatenate([cached, added.swapaxes(1, 2)], axis=2)
            for cached, added in zip(self, new, strict=True)
        )
        rows, kv_heads, length, head_dim = keys.shape
        queries = q.swapaxes(1, 2).reshape(rows, kv_heads, -1, head_dim)
        qk = _matmul("rhqd,rhcd->rhqc", queries, keys)
        ages = context.ages[:, None, None]
        seen = ages >= 0 if window is None else (ages >= 0) & (ages < window)
        qk = qk.reshape(rows, kv_heads, -1, q.shape[1], length)
        probs = _attention_probs(qk, seen, spec, sinks).astype(q.dtype)
        probs = probs.reshape(rows, kv_heads, -1, length)
        out = _matmul("rhqc,rhcd->rhqd", probs, values).astype(q.dtype)
        return out.reshape(rows, -1, q.shape[1], head_dim).swapaxes(1, 2)


def _matmul(subscripts: str, a: Array, b: Array) -> Array:
    """Multiply `a` and `b` into a float32 result."""
    if target.on_cpu():  # For some shapes, XLA has no CPU kernel from bfloat16 to float32.
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)


def _attention_probs(
    qk: Float[Array, "rows kv_heads group ... keys"],
    seen: Array,
    spec: AttentionSpec,
    sinks: Array | None,
) -> Array:
    """Return the softmax over the keys that are `seen`, after the scale, soft cap and sinks."""
    logits = spec.scale * qk
    if spec.soft_cap is not None:
        logits = spec.soft_cap * jnp.tanh(logits / spec.soft_cap)
    logits = jnp.where(seen, logits, -jnp.inf)
    probs = jax.nn.softmax(logits)
    if sinks is None:
        return probs
    # A sink takes its share from all the tokens alike.
    sinks = jnp.expand_dims(sinks.reshape(logits.shape[1:3]), range(2, logits.ndim - 1))
    return probs * jax.nn.sigmoid(jax.nn.logsumexp(logits, axis=-1, keepdims=True) - sinks)
