"""Which prefixes a data shard has computed, and in which slots of its tables they lie."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

NOWHERE = np.iinfo(np.int32).max
"""A slot that reads as zeros, and drops what is written to it."""


class Slots:
    """Slots by key. A new key takes the slot that has been unused for longest."""

    def __init__(self) -> None:
        self.of: dict[Hashable, int] = {}
        self._keys: list[Hashable] = []
        self._last_use = np.zeros(0, np.int64)
        self._now, self._oldest = 1, iter(list[int]())

    def resize(self, size: int) -> None:
        self._keys += [None] * (size - len(self._keys))
        self._last_use = np.pad(self._last_use, (0, size - len(self._last_use)))

    def next_batch(self) -> None:
        """A slot that is used from now on is not taken until this is called again."""
        self._now += 1
        self._oldest = self._unused()

    def _unused(self) -> Iterator[int]:
        for slot in np.argsort(self._last_use, kind="stable"):
            if self._last_use[slot] < self._now:
                yield int(slot)

    def use(self, slots: Sequence[int]) -> None:
        self._last_use[slots] = self._now

    def take(self, key: Hashable) -> int:
        if (slot := next(self._oldest, NOWHERE)) != NOWHERE:
            self.of.pop(self._keys[slot], None)
            self.of[key], self._keys[slot], self._last_use[slot] = slot, key, self._now
        return slot


class Prefix(NamedTuple):
    slots: list[int]
    """Of its tokens' keys and values."""
    state: int
    """The slot of the delta nets' states after its last token."""


class PrefixIndex:
    """A trie. A model `with_states` can continue only where a state was kept."""

    def __init__(self, with_states: bool) -> None:
        self.tokens, self.states = Slots(), Slots()
        self._with_states = with_states
        self._node_in: dict[int, int] = {}
        """No two nodes ever have one number, so a slot's new token inherits no children."""
        self._numbers = itertools.count()

    def _walk(self, root: bytes, ids: Sequence[int]) -> tuple[list[int], Hashable]:
        slots: list[int] = []
        node: Hashable = root
        for token in ids:
            if (slot := self.tokens.of.get((node, token))) is None:
                break
            slots.append(slot)
            node = self._node_in[slot]
        self.tokens.use(slots)
        return slots, node

    def longest(self, root: bytes, ids: Sequence[int]) -> Prefix:
        """Texts with different roots share nothing."""
        slots, _ = self._walk(root, ids)
        while self._with_states and slots:
            if (state := self.states.of.get(self._node_in[slots[-1]])) is not None:
                self.states.use([state])
                return Prefix(slots, state)
            slots.pop()
        return Prefix(slots, NOWHERE)

    def add(self, root: bytes, ids: Sequence[int]) -> Prefix:
        """Where to write what was computed: `NOWHERE` for what is held already or finds no room."""
        held, node = self._walk(root, ids)
        slots = [NOWHERE] * len(ids)
        for position in range(len(held), len(ids)):
            slots[position] = slot = self.tokens.take((node, ids[position]))
            if slot == NOWHERE:
                return Prefix(slots, NOWHERE)
            node = self._node_in[slot] = next(self._numbers)
        if node in self.states.of:
            self.states.use([self.states.of[node]])
        elif self._with_states:
            return Prefix(slots, self.states.take(node))
        return Prefix(slots, NOWHERE)
