"""Merge token sequences into tries, laid out depth first."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxrm.data.example import Ints
from jaxrm.data.prefixes import common_length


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
