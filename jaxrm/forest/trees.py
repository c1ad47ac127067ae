"""Gather a step's texts into trees that each fit in a row, and lay a tree out depth first."""

import bisect
import collections
import dataclasses
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from jaxrm.data.example import Ints
from jaxrm.data.prefixes import common_length, sort_key
from jaxrm.forest.readouts import Readouts, SideInput

MIN_SHARED = 16
"""Examples with fewer tokens in common stay in separate trees, which pack and attend better."""


class Forest(NamedTuple):
    """A forest holds some sequences, merged into tries and laid out depth first.

    Node `i` attends to node `j` when `j <= i < subtree_end[j]`.
    """

    ids: Ints
    positions: Ints
    subtree_end: Ints
    texts: Ints
    """How many sequences each node is in."""
    paths: list[Ints]
    """For each sequence, the node of each of its tokens, or of those that were wanted."""


def merge(
    sequences: Sequence[Ints], share: bool = True, wanted: Sequence[Ints] | None = None
) -> Forest:
    """Merge sequences into a forest in which, with `share`, common prefixes appear once.

    In sorted order, each sequence leaves the one before at one node, and adds a single branch. If
    `wanted` gives some positions for each sequence, `paths` holds only the nodes at those, and the
    work is linear in the nodes.
    """
    order = sorted(range(len(sequences)), key=lambda i: sort_key(sequences[i]))
    forks = [0] * len(order)
    if share:
        forks[1:] = (common_length(sequences[a], sequences[b]) for a, b in pairwise(order))
    lengths = [len(sequences[i]) for i in order]
    ids, positions, subtree_end, texts = np.empty((4, sum(lengths) - sum(forks)), np.int32)
    counting = np.arange(len(ids), dtype=np.int32)
    path = np.empty(max(lengths), np.int32)
    paths = [path] * len(order)
    end = 0
    for rank, (i, length) in enumerate(zip(order, lengths, strict=True)):
        fork, start = forks[rank], end
        end += length - fork
        ids[start:end] = sequences[i][fork:]
        positions[start:end] = counting[fork:length]
        path[fork:length] = counting[start:end]
        texts[start:end] = -rank  # Adding the rank after a node's last sequence gives its count.
        paths[i] = path[:length].copy() if wanted is None else path[wanted[i]]
        # No later sequence passes through the nodes that the next one does not.
        next_fork = forks[rank + 1] if rank + 1 < len(order) else 0
        finished = path[next_fork:length]
        subtree_end[finished] = end
        texts[finished] += rank + 1
    return Forest(ids, positions, subtree_end, texts, paths)


class TrieSize:
    """This counts the nodes that `merge` would make, as sequences are added in any order."""

    def __init__(self, share: bool = True) -> None:
        self.nodes = 0
        self.share = share
        self.attended = 0
        """The number of (query, key) pairs that attention computes."""
        self._keys: list[Any] = []
        self._sorted: list[Ints] = []

    def shared(self, sequence: Ints) -> int:
        """Return how many of the sequence's tokens are nodes already."""
        if len(self._sorted) == 1:
            return common_length(sequence, self._sorted[0])
        at = bisect.bisect(self._keys, sort_key(sequence))
        most = 0
        for neighbour in self._sorted[max(at - 1, 0) : at + 1]:
            most = max(most, common_length(sequence, neighbour))
        return most

    def add(self, sequence: Ints, shared: int | None = None) -> None:
        """Add a sequence. A caller that has the result of `shared` already can pass it on."""
        if shared is None:
            shared = self.shared(sequence)
        length = len(sequence)
        self.nodes += length - shared
        self.attended += (length * (length + 1) - shared * (shared + 1)) // 2
        if self.share:
            key = sort_key(sequence)
            at = bisect.bisect(self._keys, key)
            self._keys.insert(at, key)
            self._sorted.insert(at, sequence)


@dataclasses.dataclass(slots=True)
class Tree:
    """A tree is a group of texts that are merged and packed into a row together."""

    trie: TrieSize
    side_input: SideInput | None
    members: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    """Its texts, as (example in the step, text in the example)."""
    load: int = 0
    """The length that its texts need in a row's lists of reads and of targets."""

    @property
    def size(self) -> int:
        """Return the slots that it takes. A row has no more reads or targets than it has nodes."""
        return max(self.trie.nodes, self.load, self.side_input.room if self.side_input else 0)


def grow_trees(
    items: Sequence[Readouts], limit: int, share: bool, long_limit: int = 0
) -> list[Tree]:
    """Group texts into trees of at most `limit` slots.

    A tree that would be larger is split, and its parts repeat their common prefix. An example with
    a text that exceeds `limit` by itself may take `long_limit` slots. Without `share`, an example's
    texts still travel together, but each is computed in full.
    """
    trees: list[Tree] = []
    keys = [[sort_key(text.ids) for text in item.texts] for item in items]
    previous = None
    order = sorted((items[i].side_key, text_keys[0], i) for i, text_keys in enumerate(keys))
    unstarted = _by_prompt(items)
    for side_key, _, i in order:
        item = items[i]
        joining = unstarted.pop(item.example.prompt_key, None) or [item]
        texts = item.texts
        is_long = long_limit > limit and any(len(text.ids) > limit for text in texts)
        max_size = long_limit if is_long else limit
        # In sorted order, only an example that starts as the one before it can share a tree.
        start = side_key or texts[0].ids[:MIN_SHARED].tobytes()
        if start != previous or not _can_join(trees[-1], joining, max_size):
            trees.append(Tree(TrieSize(share), item.side_input))
        tree = trees[-1]
        previous = start
        for t in sorted(range(len(texts)), key=keys[i].__getitem__):
            ids, load = texts[t].ids, item.load(t)
            shared = tree.trie.shared(ids) if tree.members else 0
            if (
                tree.members
                and max(tree.trie.nodes + len(ids) - shared, tree.load + load) > max_size
            ):
                tree = Tree(TrieSize(share), item.side_input)
                shared = 0
                trees.append(tree)
            tree.members.append((i, t))
            tree.trie.add(ids, shared)
            tree.load += load
    return trees


def _by_prompt(items: Sequence[Readouts]) -> dict[int, list[Readouts]]:
    """Group a judge's items by prompt. A group joins a tree whole, or else starts its own."""
    groups = collections.defaultdict(list)
    for item in items:
        if item.options:
            groups[item.example.prompt_key].append(item)
    return groups


def _can_join(tree: Tree, items: Sequence[Readouts], limit: int) -> bool:
    """Return whether all of some examples fit the tree, and share enough tokens or a side input."""
    texts = [text for item in items for text in item.texts]
    shared = min(tree.trie.shared(text.ids) for text in texts)
    if shared < MIN_SHARED and not items[0].side_input:
        return False
    branch = TrieSize()
    for text in texts:
        branch.add(text.ids)
    load = sum(item.load(t) for item in items for t in range(len(item.texts)))
    return max(tree.trie.nodes + branch.nodes - shared, tree.load + load) <= limit
