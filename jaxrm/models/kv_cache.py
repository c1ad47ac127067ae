"""One attention layer's keys and values, kept while texts are generated."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrm.models.context import Context, Heads
from jaxrm.models.spec import AttentionSpec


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
        wide: dict[str, Any] = {"preferred_element_type": jnp.float32}
        parts = [
            jnp.einsum("grhqd,ghcd->grhqc", in_groups, self.shared.keys, **wide),
            jnp.einsum("rhqd,rhcd->rhqc", queries, self.own.keys, **wide),
            jnp.einsum("rhqd,rhcd->rhqc", queries, k, **wide),
        ]
        parts[0] = parts[0].reshape(*queries.shape[:3], length)
        logits = spec.scale * jnp.concatenate(parts, axis=-1)
        if spec.soft_cap is not None:
            logits = spec.soft_cap * jnp.tanh(logits / spec.soft_cap)

        here, start = context.positions, context.prompt_lengths
        of_prompt = jnp.where(jnp.arange(length) < start, jnp.arange(length), here)
        age = here - jnp.concatenate([of_prompt, start + jnp.arange(turns)], axis=1)
        seen = age > 0 if window is None else (age > 0) & (age < window)
        seen = jnp.pad(seen, ((0, 0), (0, 1)), constant_values=True)[:, None, None]
        logits = jnp.where(seen, logits, -jnp.inf)
        shares = jax.nn.softmax(logits)
        if sinks is not None:  # Each takes its share from all the tokens alike.
            log_sum = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
            shares *= jax.nn.sigmoid(log_sum - sinks.reshape(kv_heads, -1, 1))
        shares = shares.astype(q.dtype)
        to_prompt, to_own, to_self = jnp.split(shares, [length, length + turns], axis=-1)
        to_prompt = to_prompt.reshape(*in_groups.shape[:4], length)
        mixed = jnp.einsum("grhqc,ghcd->grhqd", to_prompt, self.shared.values, **wide)
        mixed = mixed.reshape(queries.shape) + to_self.astype(jnp.float32) * v
        mixed += jnp.einsum("rhqc,rhcd->rhqd", to_own, self.own.values, **wide)
        return mixed.astype(q.dtype).reshape(q.shape)
