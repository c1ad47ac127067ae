"""List the blocks that each of a kernel's programs visits, and which of them need the mask.

As in FlexAttention's block mask, a pair of blocks is partial, full or empty. Empty pairs are
skipped, and only partial ones are masked.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxrm.nn.attention.portable import visible

MOST_SPANS = 512
"""The longest list of visits, so that all lists together are linear in the row's length.

A list names **spans** of neighbouring blocks. Up to this many blocks, a span is one block. The last
span may reach past the row's end. Its programs then read the row's last block, and the mask hides
it.
"""


class Trees(NamedTuple):
    """These inputs of the mask are arrays outside a kernel, and references inside it."""

    positions: Any
    """[rows, length]"""
    subtree_end: Any
    """[rows, length]"""
    window: Any
    """[1], or None."""

    def padded(self, multiple: int) -> "Trees":
        """Pad the rows to a multiple of `multiple`. A padding slot sees only itself."""
        length = self.positions.shape[1]
        padding = (0, 0), (0, -length % multiple)
        subtree_end = jnp.pad(self.subtree_end, padding)
        subtree_end = subtree_end.clip(jnp.arange(subtree_end.shape[1]) + 1)
        return Trees(jnp.pad(self.positions, padding), subtree_end, self.window)


class Visits(NamedTuple):
    """For each held block, this lists the streamed blocks that it visits."""

    spans: Any
    """[rows, held blocks, spans]: the partial spans, then the full ones, then the empty ones."""
    ends: Any
    """[rows, held blocks, 2]: the numbers of blocks after which the partial and full spans end."""


def key_visits(trees: Trees, queries: int, keys: int) -> Visits:
    """For each block of `queries` slots, list the blocks of `keys` slots that it sees."""
    blocks = _blocks_in_span(trees.positions.shape[1], keys)
    nonempty, full = _block_mask(trees, trees.padded(keys * blocks), queries, keys * blocks)
    return _sorted_visits(nonempty, full, blocks)


def query_visits(trees: Trees, queries: int, keys: int) -> Visits:
    """For each block of `keys` slots, list the blocks of `queries` slots that see it."""
    blocks = _blocks_in_span(trees.positions.shape[1], queries)
    nonempty, full = _block_mask(trees.padded(queries * blocks), trees, queries * blocks, keys)
    return _sorted_visits(nonempty.mT, full.mT, blocks)


def visited(spans: Any, n: Array, length: int, size: int) -> tuple[Array, Array]:
    """Return the first slot of visit `n`, once for the mask and once clipped for reading."""
    blocks = _blocks_in_span(length, size)
    if blocks == 1:
        start = spans[n] * size
        return start, start
    start = (spans[lax.div(n, blocks)] * blocks + lax.rem(n, blocks)) * size
    return start, jnp.minimum(start, length - size)


def _blocks_in_span(length: int, size: int) -> int:
    return -(-length // (size * MOST_SPANS))


def _block_mask(
    query_trees: Trees, key_trees: Trees, queries: int, keys: int
) -> tuple[Bool[Array, "rows query_blocks key_blocks"], ...]:
    """Return for each pair of blocks whether any query may see a key, and whether all do.

    The queries' trees and the keys' differ only in their padding.
    """
    rows = len(query_trees.positions)
    window = query_trees.window
    first_query = jnp.arange(0, query_trees.positions.shape[1], queries)[:, None]
    first_key = jnp.arange(0, key_trees.positions.shape[1], keys)
    last_query, last_key = first_query + queries - 1, first_key + keys - 1
    query_positions = query_trees.positions.reshape(rows, -1, 1, queries)
    key_positions = key_trees.positions.reshape(rows, 1, -1, keys)
    ends = key_trees.subtree_end.reshape(rows, 1, -1, keys)
    nearest = query_positions.min(-1), key_positions.max(-1), window
    farthest = query_positions.max(-1), key_positions.min(-1), window
    query = jnp.clip(first_key, first_query, last_query)
    nonempty = visible(query, first_key, ends.max(-1), *nearest)
    full = (last_key <= first_query) & visible(last_query, last_key, ends.min(-1), *farthest)
    return nonempty, full


def _sorted_visits(nonempty: Array, full: Array, blocks_in_span: int) -> Visits:
    kind = jnp.where(nonempty, full.astype(jnp.int32), 2)  # 0 is partial, 1 full and 2 empty.
    ends = jnp.stack([(kind == 0).sum(-1), nonempty.sum(-1)], -1) * blocks_in_span
    return Visits(jnp.argsort(kind, -1).astype(jnp.int32), ends.astype(jnp.int32))
