"""Gather a step's texts into trees that each fit in a row, and lay a tree out depth first."""

import bisect
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxrm.data.example import Ints
from jaxrm.data.prefixes import common_length
from jaxrm.forest.readouts import Readouts, SideInput

MIN_SHARED = 16
"""Examples with fewer tokens in common stay in separate trees, which pack and attend better."""


class Forest(NamedTuple):
    """Node `i` attends to node `j` when `j <= i < subtree_end[j]`."""

    ids: Ints
    positions: Ints
    subtree_end: Ints
    paths: list[Ints]
    """For each sequence, the node of each of its tokens."""


def merge(sequences: Sequence[Ints], share: bool = True) -> Forest:
    """In sorted order each sequence leaves the one before at one node, and adds a single branch."""
    most = sum(map(len, sequences))
    ids, positions, subtree_end = (np.empty(most, np.int32) for _ in range(3))
    previous = path = np.empty(0, np.int32)
    paths = [path] * len(sequences)
    size = 0
    for i in sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes()):
        sequence = sequences[i]
        shared = common_length(previous, sequence) if share else 0
        end = size + len(sequence) - shared
        ids[size:end] = sequence[shared:]
        positions[size:end] = np.arange(shared, len(sequence))
        paths[i] = path = np.concatenate([path[:shared], np.arange(size, end, dtype=np.int32)])
        subtree_end[path] = end
        previous, size = sequence, end
    return Forest(ids[:size], positions[:size], subtree_end[:size], paths)


class TrieSize:
    """Counts the nodes that `merge` would make, as sequences are added in any order."""

    def __init__(self, share: bool = True) -> None:
        self.nodes, self.share = 0, share
        self.attended = 0
        """The pairs of a query and a key that it sees."""
        self._keys: list[bytes] = []
        self._sorted: list[Ints] = []

    def shared(self, sequence: Ints) -> int:
        """How many of the sequence's tokens are nodes already."""
        if len(self._sorted) == 1:
            return common_length(sequence, self._sorted[0])
        at, most = bisect.bisect(self._keys, sequence.tobytes()), 0
        for neighbour in self._sorted[max(at - 1, 0) : at + 1]:
            most = max(most, common_length(sequence, neighbour))
        return most

    def add(self, sequence: Ints, shared: int | None = None) -> None:
        """A caller that has asked for `shared` already can pass it on."""
        length, shared = len(sequence), self.shared(sequence) if shared is None else shared
        self.nodes += length - shared
        self.attended += (length * (length + 1) - shared * (shared + 1)) // 2
        if self.share:
            at = bisect.bisect(self._keys, key := sequence.tobytes())
            self._keys.insert(at, key)
            self._sorted.insert(at, sequence)


@dataclasses.dataclass(slots=True)
class Tree:
    trie: TrieSize
    side_input: SideInput | None
    members: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    """Its texts, as (example in the step, text in the example)."""
    load: int = 0

    @property
    def size(self) -> int:
        """The slots that it takes: a row has as many for each sort of read-out as for nodes."""
        return max(self.trie.nodes, self.load, self.side_input.room if self.side_input else 0)


def grow_trees(
    items: Sequence[Readouts], limit: int, share: bool, long_limit: int = 0
) -> list[Tree]:
    """Trees of at most `limit` slots. One that would be larger is split, repeating its trunk.

    An example with a text that exceeds `limit` by itself may take `long_limit` slots. Without
    `share`, an example's texts still travel together, but each is computed in full.
    """
    trees: list[Tree] = []
    keys = [[text.ids.tobytes() for text in item.texts] for item in items]
    previous = None
    for side_key, first, i in sorted((items[i].side_key, own[0], i) for i, own in enumerate(keys)):
        item = items[i]
        texts = item.texts
        is_long = long_limit > limit and any(len(text.ids) > limit for text in texts)
        most = long_limit if is_long else limit
        # In sorted order, only an example that starts as the one before it can share a tree.
        start = side_key or first[: MIN_SHARED * texts[0].ids.itemsize]
        if start != previous or not _welcomes(trees[-1], item, most):
            trees.append(Tree(TrieSize(share), item.side_input))
        tree, previous = trees[-1], start
        for t in sorted(range(len(texts)), key=keys[i].__getitem__):
            ids, load = texts[t].ids, item.load(t)
            shared = tree.trie.shared(ids) if tree.members else 0
            if tree.members and max(tree.trie.nodes + len(ids) - shared, tree.load + load) > most:
                tree, shared = Tree(TrieSize(share), item.side_input), 0
                trees.append(tree)
            tree.members.append((i, t))
            tree.trie.add(ids, shared)
            tree.load += load
    return trees


def _welcomes(tree: Tree, item: Readouts, limit: int) -> bool:
    """Whether the whole example fits in the tree, and shares enough tokens or its side input."""
    texts = item.texts
    shared = min(tree.trie.shared(text.ids) for text in texts)
    if shared < MIN_SHARED and not item.side_input:
        return False
    branch = TrieSize()
    for text in texts:
        branch.add(text.ids[shared:])
    load = sum(item.load(t) for t in range(len(texts)))
    return max(tree.trie.nodes + branch.nodes, tree.load + load) <= limit
