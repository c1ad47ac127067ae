"""Run the decoder with a cache of keys and values: a prompt at once, then a token at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxrm.models.decoder import Decoder, Tokens
from jaxrm.models.layer import Heads, Hidden
from jaxrm.models.prefixes import Prefixes
from jaxrm.models.spec import DecoderSpec
from jaxrm.nn.attention import tree_attention
from jaxrm.nn.stack import Execution


class Entries(NamedTuple):
    """A token's place in a row is its position, so rows need no padding on the left."""

    keys: Float[Array, "layers rows capacity kv_heads head_dim"]
    values: Float[Array, "layers rows capacity kv_heads head_dim"]


Cache = list[Entries]
"""One for each of the decoder's stacks."""

_Mix = Callable[[Heads, Heads, Heads, Any, Any], tuple[Heads, Entries]]
"""From queries, keys, values, a layer's window and its entries, to the mix and new entries."""


def prefill(
    decoder: Decoder, ids: Tokens, capacity: int, prefixes: Prefixes | None, execution: Execution
) -> tuple[Hidden, Cache]:
    """Prompts are padded on the right. What the padding caches is overwritten before it is seen."""
    spec, length = decoder.spec, ids.shape[1]
    positions = jnp.broadcast_to(jnp.arange(length), ids.shape)

    def mix(q: Heads, k: Heads, v: Heads, window: Any, _: None) -> tuple[Heads, Entries]:
        mixed = tree_attention(
            *(q, k, v, positions, jnp.full_like(positions, length)),
            scale=spec.attention_scale,
            window=window,
            soft_cap=spec.attention_cap,
            path=execution.attention_path(length),
        )
        room = ((0, 0), (0, capacity - length), (0, 0), (0, 0))
        return mixed, Entries(jnp.pad(k, room), jnp.pad(v, room))

    empty = [None] * len(decoder.stacks())
    return _run(decoder, ids, positions, empty, capacity, mix, prefixes, execution)


def extend(
    decoder: Decoder,
    ids: Int[Array, "rows 1"],
    positions: Int[Array, "rows 1"],
    cache: Cache,
    prefixes: Prefixes | None,
    execution: Execution,
) -> tuple[Hidden, Cache]:
    def mix(q: Heads, k: Heads, v: Heads, window: Any, old: Entries) -> tuple[Heads, Entries]:
        at = jnp.arange(len(ids))[:, None], positions
        new = Entries(old.keys.at[at].set(k), old.values.at[at].set(v))
        return _attend_to_cache(q, new, positions, window, decoder.spec), new

    return _run(decoder, ids, positions, cache, cache[0].keys.shape[2], mix, prefixes, execution)


def _attend_to_cache(
    q: Heads, entries: Entries, positions: Int[Array, "rows 1"], window: Any, spec: DecoderSpec
) -> Heads:
    rows, capacity, kv_heads, head_dim = entries.keys.shape
    grouped = q.reshape(rows, kv_heads, -1, head_dim)
    logits = spec.attention_scale * jnp.einsum(
        "rhgd,rchd->rhgc", grouped, entries.keys, preferred_element_type=jnp.float32
    )
    if spec.attention_cap is not None:
        logits = spec.attention_cap * jnp.tanh(logits / spec.attention_cap)
    age = (positions - jnp.arange(capacity))[:, None, None]
    seen = (age >= 0) if window is None else (age >= 0) & (age < window)
    shares = jax.nn.softmax(jnp.where(seen, logits, -jnp.inf))
    return jnp.einsum("rhgc,rchd->rhgd", shares.astype(q.dtype), entries.values).reshape(q.shape)


def _run(
    decoder: Decoder,
    ids: Tokens,
    positions: Tokens,
    cache: list[Any],
    capacity: int,
    mix: _Mix,
    prefixes: Prefixes | None,
    execution: Execution,
) -> tuple[Hidden, Cache]:
    rotate = decoder.spec.rope.at(positions) if decoder.spec.rope else None

    def apply(x: Hidden, one: tuple[Any, ...]) -> tuple[Hidden, Entries]:
        layer, window, prefix, old = one
        written = []

        def attend(q: Heads, k: Heads, v: Heads) -> Heads:
            mixed, new = mix(q, k, v, window, old)
            written.append(new)
            return mixed

        whole = prefixes.around(attend, layer.attention, prefix) if prefixes else attend
        return layer(x, rotate, whole, execution.dtype), written[0]

    x, filled = decoder.embed_tokens(ids, positions, execution.dtype), []
    for (stack, layers), entries in zip(decoder.stacks(), cache, strict=True):
        own = prefixes.of_layers(layers) if prefixes else None
        x, entries = lax.scan(apply, x, (stack, decoder.windows(layers, capacity), own, entries))
        filled.append(entries)
    return decoder.norm(x), filled
