"""Which blocks of a row each of a kernel's programs visits, and which of them need the mask."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxrm.nn.attention.portable import visible

MOST_SPANS = 512
"""A list names **spans** of neighbouring blocks, so that all lists together are linear in the row.

Up to this many blocks, a span is one block. The last span may reach past the row's end. Its
programs then read the row's last block, and the mask hides it.
"""


class Trees(NamedTuple):
    """Arrays outside a kernel and references inside it, like `Visits`."""

    positions: Any
    """[rows, length]"""
    subtree_end: Any
    """[rows, length]"""
    window: Any
    """[1], or None."""

    def padded(self, multiple: int) -> "Trees":
        """A slot that fills the last block sees only itself."""
        length = self.positions.shape[1]
        room = (0, 0), (0, -length % multiple)
        subtree_end = jnp.pad(self.subtree_end, room)
        subtree_end = subtree_end.clip(jnp.arange(subtree_end.shape[1]) + 1)
        return Trees(jnp.pad(self.positions, room), subtree_end, self.window)


class Visits(NamedTuple):
    spans: Any
    """[rows, own blocks, spans]: those partly seen, those wholly seen, then the dead."""
    ends: Any
    """[rows, own blocks, 2]: after how many blocks the first two kinds end."""


def key_visits(trees: Trees, queries: int, keys: int) -> Visits:
    """For each block of `queries` slots, the blocks of `keys` slots that it sees."""
    blocks = _blocks_in_span(trees.positions.shape[1], keys)
    live, whole = _meetings(trees, trees.padded(keys * blocks), queries, keys * blocks)
    return _list(live, whole, blocks)


def query_visits(trees: Trees, queries: int, keys: int) -> Visits:
    """For each block of `keys` slots, the blocks of `queries` slots that see it."""
    blocks = _blocks_in_span(trees.positions.shape[1], queries)
    live, whole = _meetings(trees.padded(queries * blocks), trees, queries * blocks, keys)
    return _list(live.mT, whole.mT, blocks)


def visited(spans: Any, n: Array, length: int, size: int) -> tuple[Array, Array]:
    """Where visit `n` of one list starts: the slot that the mask takes, and the slot to read."""
    blocks = _blocks_in_span(length, size)
    if blocks == 1:
        start = spans[n] * size
        return start, start
    start = (spans[lax.div(n, blocks)] * blocks + lax.rem(n, blocks)) * size
    return start, jnp.minimum(start, length - size)


def _blocks_in_span(length: int, size: int) -> int:
    return -(-length // (size * MOST_SPANS))


def _meetings(
    asking: Trees, asked: Trees, queries: int, keys: int
) -> tuple[Bool[Array, "rows query_blocks key_blocks"], ...]:
    """Whether the most favourable query and key of two blocks would meet, and whether all do.

    The queries' trees and the keys' differ only in their padding.
    """
    rows, window = len(asking.positions), asking.window
    first_query = jnp.arange(0, asking.positions.shape[1], queries)[:, None]
    first_key = jnp.arange(0, asked.positions.shape[1], keys)
    last_query, last_key = first_query + queries - 1, first_key + keys - 1
    of_queries = asking.positions.reshape(rows, -1, 1, queries)
    of_keys, ends = (x.reshape(rows, 1, -1, keys) for x in (asked.positions, asked.subtree_end))
    nearest = of_queries.min(-1), of_keys.max(-1), window
    farthest = of_queries.max(-1), of_keys.min(-1), window
    query = jnp.clip(first_key, first_query, last_query)
    live = visible(query, first_key, ends.max(-1), *nearest)
    whole = (last_key <= first_query) & visible(last_query, last_key, ends.min(-1), *farthest)
    return live, whole


def _list(live: Array, whole: Array, blocks_in_span: int) -> Visits:
    kind = jnp.where(live, whole.astype(jnp.int32), 2)
    ends = jnp.stack([(kind == 0).sum(-1), live.sum(-1)], -1) * blocks_in_span
    return Visits(jnp.argsort(kind, -1).astype(jnp.int32), ends.astype(jnp.int32))
