"""One attention layer's keys and values, kept while texts are generated or scored again."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrm.models.context import Context, Heads
from jaxrm.models.spec import AttentionSpec
from jaxrm.nn import target


class KeysAndValues(NamedTuple):
    keys: Float[Array, "..."]
    values: Float[Array, "..."]


class KVCache(NamedTuple):
    """Consecutive rows form a group, whose prompt is held and read once."""

    shared: KeysAndValues
    """[groups, kv_heads, length, head_dim], padded on the right."""
    own: KeysAndValues
    """[rows, kv_heads, turns, head_dim]: what each row has added to its prompt."""

    def attend(
        self,
        q: Heads,
        new: KeysAndValues,
        context: Context,
        window: Any,
        spec: AttentionSpec,
        sinks: Array | None,
    ) -> Heads:
        """For rows of one token, whose own keys and values are `new`."""
        assert context.prompt_lengths is not None
        groups, kv_heads, length, head_dim = self.shared.keys.shape
        rows, turns = len(q), self.own.keys.shape[2]
        queries = q.reshape(rows, kv_heads, -1, head_dim)
        in_groups = queries.reshape(groups, -1, *queries.shape[1:])
        k, v = (a[:, 0, :, None] for a in new)
        parts = [
            _matmul("grhqd,ghcd->grhqc", in_groups, self.shared.keys),
            _matmul("rhqd,rhcd->rhqc", queries, self.own.keys),
            _matmul("rhqd,rhcd->rhqc", queries, k),
        ]
        parts[0] = parts[0].reshape(*queries.shape[:3], length)
        here, start = context.positions, context.prompt_lengths
        of_prompt = jnp.where(jnp.arange(length) < start, jnp.arange(length), here)
        age = here - jnp.concatenate([of_prompt, start + jnp.arange(turns)], axis=1)
        seen = age > 0 if window is None else (age > 0) & (age < window)
        seen = jnp.pad(seen, ((0, 0), (0, 1)), constant_values=True)[:, None, None]
        shares = _shares(jnp.concatenate(parts, axis=-1), seen, spec, sinks).astype(q.dtype)
        to_prompt, to_own, to_self = jnp.split(shares, [length, length + turns], axis=-1)
        to_prompt = to_prompt.reshape(*in_groups.shape[:4], length)
        mixed = _matmul("grhqc,ghcd->grhqd", to_prompt, self.shared.values)
        mixed = mixed.reshape(queries.shape) + to_self.astype(jnp.float32) * v
        mixed += _matmul("rhqc,rhcd->rhqd", to_own, self.own.values)
        return mixed.astype(q.dtype).reshape(q.shape)


class Past(NamedTuple):
    """[rows, kv_heads, length, head_dim]: earlier tokens, of which each new one sees its own."""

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
        """As `KVCache.attend`, for rows of many tokens."""
        assert context.ages is not None
        keys, values = (
            jnp.concatenate([old, own.swapaxes(1, 2)], axis=2)
            for old, own in zip(self, new, strict=True)
        )
        rows, kv_heads, length, head_dim = keys.shape
        queries = q.swapaxes(1, 2).reshape(rows, kv_heads, -1, head_dim)
        products = _matmul("rhqd,rhcd->rhqc", queries, keys)
        ages = context.ages[:, None, None]
        seen = ages >= 0 if window is None else (ages >= 0) & (ages < window)
        products = products.reshape(rows, kv_heads, -1, q.shape[1], length)
        shares = _shares(products, seen, spec, sinks).astype(q.dtype)
        shares = shares.reshape(rows, kv_heads, -1, length)
        mixed = _matmul("rhqc,rhcd->rhqd", shares, values).astype(q.dtype)
        return mixed.reshape(rows, -1, q.shape[1], head_dim).swapaxes(1, 2)


def _matmul(subscripts: str, a: Array, b: Array) -> Array:
    """Multiply `a` and `b` into a float32 result."""
    if target.on_cpu():  # For some shapes, XLA has no CPU kernel from bfloat16 to float32.
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)


def _shares(
    products: Float[Array, "rows kv_heads group ... keys"],
    seen: Array,
    spec: AttentionSpec,
    sinks: Array | None,
) -> Array:
    logits = spec.scale * products
    if spec.soft_cap is not None:
        logits = spec.soft_cap * jnp.tanh(logits / spec.soft_cap)
    logits = jnp.where(seen, logits, -jnp.inf)
    shares = jax.nn.softmax(logits)
    if sinks is None:
        return shares
    # A sink takes its share from all the tokens alike.
    sinks = jnp.expand_dims(sinks.reshape(logits.shape[1:3]), range(2, logits.ndim - 1))
    return shares * jax.nn.sigmoid(jax.nn.logsumexp(logits, axis=-1, keepdims=True) - sinks)
