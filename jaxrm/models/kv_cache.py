"""One attention layer's keys and values, kept while a text is generated."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrm.models.context import Heads, Tokens
from jaxrm.models.spec import AttentionSpec


class KVCache(NamedTuple):
    """A token's place in a row is its position, so rows need no padding on the left."""

    keys: Float[Array, "rows capacity kv_heads head_dim"]
    values: Float[Array, "rows capacity kv_heads head_dim"]

    @classmethod
    def of_prompts(cls, k: Heads, v: Heads, capacity: int) -> "KVCache":
        """Prompts are padded on the right. What that caches is overwritten before it is seen."""
        room = ((0, 0), (0, capacity - k.shape[1]), (0, 0), (0, 0))
        return cls(jnp.pad(k, room), jnp.pad(v, room))

    def with_token(self, k: Heads, v: Heads, positions: Tokens) -> "KVCache":
        at = jnp.arange(len(k))[:, None], positions
        return KVCache(self.keys.at[at].set(k), self.values.at[at].set(v))

    def attend(self, q: Heads, positions: Tokens, window: Any, spec: AttentionSpec) -> Heads:
        rows, capacity, kv_heads, head_dim = self.keys.shape
        grouped = q.reshape(rows, kv_heads, -1, head_dim)
        logits = spec.scale * jnp.einsum(
            "rhgd,rchd->rhgc", grouped, self.keys, preferred_element_type=jnp.float32
        )
        if spec.soft_cap is not None:
            logits = spec.soft_cap * jnp.tanh(logits / spec.soft_cap)
        age = (positions - jnp.arange(capacity))[:, None, None]
        seen = (age >= 0) if window is None else (age >= 0) & (age < window)
        shares = jax.nn.softmax(jnp.where(seen, logits, -jnp.inf))
        return jnp.einsum("rhgc,rchd->rhgd", shares.astype(q.dtype), self.values).reshape(q.shape)
