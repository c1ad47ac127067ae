"""The prefix cache keeps a KV pool on the devices, and a trie of its slots on the host."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxrm.models.forward import ROWS, ShardedForward
from jaxrm.sampling.programs import PER_DEVICE

NO_SLOT = np.iinfo(np.int32).max
"""A slot index that reads as zeros, and discards what is written to it."""
MEMORY_DIVISOR = 16
"""Between batches, a KV pool may keep a device's memory divided by this number."""


def send_by_shard(forward: ShardedForward, arrays: Any) -> Any:
    """Put host arrays of shape [shards, rows, ...] on the devices. Every host has all shards."""
    return forward.send(jax.tree.map(lambda a: np.concatenate(a[forward.own_shards]), arrays))


def next_power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class KVPool:
    """A KV pool is a pytree of device arrays of shape [layers, slots, ...].

    A slot holds one token's keys and values, or one text's delta-net states. Each data shard reads
    and writes only its own slots.
    """

    def __init__(self, forward: ShardedForward, like: Any, leading_axes: int) -> None:
        """Start with one slot. In the arrays of `like`, `leading_axes` axes replace the slots."""
        sharding = NamedSharding(forward.mesh, PER_DEVICE)

        def empty(a: Any) -> jax.Array:
            return jnp.zeros((a.shape[0], 1, *a.shape[1 + leading_axes :]), a.dtype)

        def grow(arrays: Any, more: int) -> Any:
            padding = [(0, 0), (0, more)]
            return jax.tree.map(lambda a: jnp.pad(a, padding + [(0, 0)] * (a.ndim - 2)), arrays)

        def read(arrays: Any, slots: jax.Array) -> Any:
            return jax.tree.map(lambda a: a.at[:, slots].get(mode="fill", fill_value=0), arrays)

        def write(arrays: Any, slots: jax.Array, new: Any) -> Any:
            return jax.tree.map(lambda a, b: a.at[:, slots].set(b, mode="drop"), arrays, new)

        self._arrays = jax.jit(lambda: jax.tree.map(empty, like), out_shardings=sharding)()
        self._grow = jax.jit(grow, static_argnums=1, out_shardings=sharding)
        self._read = forward.compile(read, (PER_DEVICE, ROWS), PER_DEVICE)
        inputs = (PER_DEVICE, ROWS, PER_DEVICE)
        self._write = forward.compile(write, inputs, PER_DEVICE, donate_argnums=0)
        self.size = 1
        self.slot_bytes = sum(a.nbytes for a in jax.tree.leaves(self._arrays)) // forward.mesh.size

    def reserve(self, least: int, wanted: int, budget: int) -> None:
        """Grow to `least` slots, and on to `wanted` slots if they fit in `budget` bytes.

        Sizes above `least` are powers of two, so that the programs are seldom compiled again.
        """
        fitting = max(budget // max(self.slot_bytes, 1), 1)
        affordable = 1 << (fitting.bit_length() - 1)
        size = max(least, min(next_power_of_two(wanted), affordable))
        if size > self.size:
            self._arrays = self._grow(self._arrays, size - self.size)
            self.size = size

    def read(self, slots: jax.Array) -> Any:
        return self._read(self._arrays, slots) if self.slot_bytes else {}

    def write(self, slots: jax.Array, new: Any) -> None:
        if self.slot_bytes:
            self._arrays = self._write(self._arrays, slots, new)


class SlotAllocator:
    """This maps keys to a pool's slots. A new key evicts the least recently used slot."""

    def __init__(self) -> None:
        self.slot_of: dict[Hashable, int] = {}
        self._keys: list[Hashable] = []
        self._last_use = np.zeros(0, np.int64)
        self._now = 1
        self._evictable: Iterator[int] = iter(())

    def resize(self, size: int) -> None:
        self._keys += [None] * (size - len(self._keys))
        self._last_use = np.pad(self._last_use, (0, size - len(self._last_use)))

    def next_batch(self) -> None:
        """Start a batch. A slot that is used from now on is not evicted until the next batch."""
        self._now += 1
        self._evictable = self._least_recently_used()

    def _least_recently_used(self) -> Iterator[int]:
        for slot in np.argsort(self._last_use, kind="stable"):
            if self._last_use[slot] < self._now:
                yield int(slot)

    def touch(self, slots: Sequence[int]) -> None:
        self._last_use[slots] = self._now

    def allocate(self, key: Hashable) -> int:
        """Return a slot for `key`, or `NO_SLOT` if the current batch uses every slot."""
        slot = next(self._evictable, NO_SLOT)
        if slot != NO_SLOT:
            self.slot_of.pop(self._keys[slot], None)
            self.slot_of[key] = slot
            self._keys[slot] = key
            self._last_use[slot] = self._now
        return slot


class PrefixSlots(NamedTuple):
    """These are the slots in which the KV pools hold a prefix."""

    slots: list[int]
    """The slot of each token's keys and values."""
    state: int
    """The slot of the delta nets' states after the last token."""


class PrefixCache:
    """This trie of token ids says which prefixes are in the KV pools, and in which slots.

    A model with delta nets (`with_states`) can continue only from a token whose state was kept.
    Each text has a `root`, and texts with different roots share nothing.
    """

    def __init__(self, with_states: bool) -> None:
        self.tokens, self.states = SlotAllocator(), SlotAllocator()
        self._with_states = with_states
        self._node_in: dict[int, int] = {}
        """The trie node in each slot. Ids are never reused, so a new token inherits no children."""
        self._node_ids = itertools.count()

    def _walk(self, root: bytes, ids: Sequence[int]) -> tuple[list[int], Hashable]:
        """Return the slots of the longest cached prefix of `ids`, and its last trie node."""
        slots: list[int] = []
        node: Hashable = root
        for token in ids:
            if (slot := self.tokens.slot_of.get((node, token))) is None:
                break
            slots.append(slot)
            node = self._node_in[slot]
        self.tokens.touch(slots)
        return slots, node

    def match_prefix(self, root: bytes, ids: Sequence[int]) -> PrefixSlots:
        """Return the longest cached prefix of `ids` from which the model can continue."""
        slots, _ = self._walk(root, ids)
        while self._with_states and slots:
            if (state := self.states.slot_of.get(self._node_in[slots[-1]])) is not None:
                self.states.touch([state])
                return PrefixSlots(slots, state)
            slots.pop()
        return PrefixSlots(slots, NO_SLOT)

    def insert(self, root: bytes, ids: Sequence[int]) -> PrefixSlots:
        """Add `ids` to the trie, and return the slots to which their cache must be written.

        A token that is cached already, or for which no slot is free, gets `NO_SLOT`.
        """
        cached, node = self._walk(root, ids)
        slots = [NO_SLOT] * len(ids)
        for position in range(len(cached), len(ids)):
            slots[position] = slot = self.tokens.allocate((node, ids[position]))
            if slot == NO_SLOT:
                return PrefixSlots(slots, NO_SLOT)
            node = self._node_in[slot] = next(self._node_ids)
        if node in self.states.slot_of:
            self.states.touch([self.states.slot_of[node]])
        elif self._with_states:
            return PrefixSlots(slots, self.states.allocate(node))
        return PrefixSlots(slots, NO_SLOT)
