"""What was computed of texts: tables on the devices, and an index of their cells on the host."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxrm.models.forward import ROWS, ShardedForward
from jaxrm.sampling.programs import PER_DEVICE

NOWHERE = np.iinfo(np.int32).max
"""A cell that reads as zeros, and drops what is written to it."""
MEMORY_SHARE = 16
"""Between batches, a table may keep one part in so many of a device's memory."""


def send_by_shard(forward: ShardedForward, arrays: Any) -> Any:
    """From [shards, rows, ...] on every host."""
    return forward.send(jax.tree.map(lambda a: np.concatenate(a[forward.own_shards]), arrays))


class Table:
    """A tree of [layers, cells, ...]. Each data shard reads and writes only its own cells."""

    def __init__(self, forward: ShardedForward, like: Any, leading_axes: int) -> None:
        """The arrays of `like` have so many axes in place of the cells."""
        sharding = NamedSharding(forward.mesh, PER_DEVICE)

        def empty(a: Any) -> jax.Array:
            return jnp.zeros((a.shape[0], 1, *a.shape[1 + leading_axes :]), a.dtype)

        def grow(arrays: Any, more: int) -> Any:
            padding = [(0, 0), (0, more)]
            return jax.tree.map(lambda a: jnp.pad(a, padding + [(0, 0)] * (a.ndim - 2)), arrays)

        def read(arrays: Any, cells: jax.Array) -> Any:
            return jax.tree.map(lambda a: a.at[:, cells].get(mode="fill", fill_value=0), arrays)

        def write(arrays: Any, cells: jax.Array, new: Any) -> Any:
            return jax.tree.map(lambda a, b: a.at[:, cells].set(b, mode="drop"), arrays, new)

        self._arrays = jax.jit(lambda: jax.tree.map(empty, like), out_shardings=sharding)()
        self._grow = jax.jit(grow, static_argnums=1, out_shardings=sharding)
        self._read = forward.compile(read, (PER_DEVICE, ROWS), PER_DEVICE)
        inputs = (PER_DEVICE, ROWS, PER_DEVICE)
        self._write = forward.compile(write, inputs, PER_DEVICE, donate_argnums=0)
        self.size = 1
        self.cell_bytes = sum(a.nbytes for a in jax.tree.leaves(self._arrays)) // forward.mesh.size

    def reserve(self, least: int, wanted: int, budget: int) -> None:
        """Grow to `wanted` cells if `budget` bytes allow it. Powers of two seldom compile anew."""
        affordable = 1 << max(budget // max(self.cell_bytes, 1), 1).bit_length() - 1
        size = max(least, min(1 << (wanted - 1).bit_length(), affordable))
        if size > self.size:
            self._arrays, self.size = self._grow(self._arrays, size - self.size), size

    def read(self, cells: jax.Array) -> Any:
        return self._read(self._arrays, cells) if self.cell_bytes else {}

    def write(self, cells: jax.Array, new: Any) -> None:
        if self.cell_bytes:
            self._arrays = self._write(self._arrays, cells, new)


class Cells:
    """Cells by key. A new key takes the cell that has been unused for longest."""

    def __init__(self) -> None:
        self.of: dict[Hashable, int] = {}
        self._keys: list[Hashable] = []
        self._last_use = np.zeros(0, np.int64)
        self._now, self._oldest = 1, iter(list[int]())

    def resize(self, size: int) -> None:
        self._keys += [None] * (size - len(self._keys))
        self._last_use = np.pad(self._last_use, (0, size - len(self._last_use)))

    def next_batch(self) -> None:
        """A cell that is used from now on is not taken until this is called again."""
        self._now += 1
        self._oldest = self._unused()

    def _unused(self) -> Iterator[int]:
        for cell in np.argsort(self._last_use, kind="stable"):
            if self._last_use[cell] < self._now:
                yield int(cell)

    def use(self, cells: Sequence[int]) -> None:
        self._last_use[cells] = self._now

    def take(self, key: Hashable) -> int:
        if (cell := next(self._oldest, NOWHERE)) != NOWHERE:
            self.of.pop(self._keys[cell], None)
            self.of[key], self._keys[cell], self._last_use[cell] = cell, key, self._now
        return cell


class Prefix(NamedTuple):
    cells: list[int]
    """Of its tokens' keys and values."""
    state: int
    """The cell of the delta nets' states after its last token."""


class PrefixIndex:
    """A trie. A model `with_states` can continue only where a state was kept."""

    def __init__(self, with_states: bool) -> None:
        self.tokens, self.states = Cells(), Cells()
        self._with_states = with_states
        self._node_in: dict[int, int] = {}
        """No two nodes ever have one number, so a cell's new token inherits no children."""
        self._numbers = itertools.count()

    def _walk(self, root: bytes, ids: Sequence[int]) -> tuple[list[int], Hashable]:
        cells: list[int] = []
        node: Hashable = root
        for token in ids:
            if (cell := self.tokens.of.get((node, token))) is None:
                break
            cells.append(cell)
            node = self._node_in[cell]
        self.tokens.use(cells)
        return cells, node

    def longest(self, root: bytes, ids: Sequence[int]) -> Prefix:
        """Texts with different roots share nothing."""
        cells, _ = self._walk(root, ids)
        while self._with_states and cells:
            if (state := self.states.of.get(self._node_in[cells[-1]])) is not None:
                self.states.use([state])
                return Prefix(cells, state)
            cells.pop()
        return Prefix(cells, NOWHERE)

    def add(self, root: bytes, ids: Sequence[int]) -> Prefix:
        """Where to write what was computed: `NOWHERE` for what is held already or finds no room."""
        held, node = self._walk(root, ids)
        cells = [NOWHERE] * len(ids)
        for position in range(len(held), len(ids)):
            cells[position] = cell = self.tokens.take((node, ids[position]))
            if cell == NOWHERE:
                return Prefix(cells, NOWHERE)
            node = self._node_in[cell] = next(self._numbers)
        if node in self.states.of:
            self.states.use([self.states.of[node]])
        elif self._with_states:
            return Prefix(cells, self.states.take(node))
        return Prefix(cells, NOWHERE)
