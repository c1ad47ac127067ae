"""Which blocks of a row each of the kernel's programs visits, and which of them need the mask."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxrm.nn.attention.portable import visible


class Trees(NamedTuple):
    """Arrays outside a kernel and references inside it, like `Visits`."""

    positions: Any
    """[rows, length]"""
    subtree_end: Any
    """[rows, length]"""
    window: Any
    """[1], or None."""


class Visits(NamedTuple):
    blocks: Any
    """[rows, own blocks, other blocks]: those partly seen, those wholly seen, then the dead."""
    ends: Any
    """[rows, own blocks, 2]: where the first two kinds end."""


def key_visits(trees: Trees, queries: int, keys: int) -> Visits:
    """For each block of `queries` slots, the blocks of `keys` slots that it sees."""
    return _list(*_meetings(trees, queries, keys))


def query_visits(trees: Trees, queries: int, keys: int) -> Visits:
    """For each block of `keys` slots, the blocks of `queries` slots that see it."""
    return _list(*(x.mT for x in _meetings(trees, queries, keys)))


def _meetings(
    trees: Trees, queries: int, keys: int
) -> tuple[Bool[Array, "rows query_blocks key_blocks"], ...]:
    """Whether the most favourable query and key of two blocks would meet, and whether all do."""
    rows, length = trees.positions.shape
    first_query, first_key = jnp.arange(0, length, queries)[:, None], jnp.arange(0, length, keys)
    last_query, last_key = first_query + queries - 1, first_key + keys - 1
    of_queries = trees.positions.reshape(rows, -1, 1, queries)
    of_keys, ends = (x.reshape(rows, 1, -1, keys) for x in (trees.positions, trees.subtree_end))
    nearest = of_queries.min(-1), of_keys.max(-1), trees.window
    farthest = of_queries.max(-1), of_keys.min(-1), trees.window
    query = jnp.clip(first_key, first_query, last_query)
    live = visible(query, first_key, ends.max(-1), *nearest)
    whole = (last_key <= first_query) & visible(last_query, last_key, ends.min(-1), *farthest)
    return live, whole


def _list(live: Array, whole: Array) -> Visits:
    kind = jnp.where(live, whole.astype(jnp.int32), 2)
    ends = jnp.stack([(kind == 0).sum(-1), live.sum(-1)], -1)
    return Visits(jnp.argsort(kind, -1).astype(jnp.int32), ends.astype(jnp.int32))
