"""These functions find the common prefixes of strings and of token sequences."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrm.data.example import Ints, Spliced

Indices = NDArray[np.int64]

_TOKENS_AT_ONCE = 1 << 21


def common_start(*texts: str) -> str:
    """Return the longest text that all of `texts` start with."""
    first = min(texts)
    last = max(texts)
    if last.startswith(first):
        return first
    lengths = range(1, len(first) + 1)
    return first[: bisect.bisect(lengths, False, key=lambda n: not last.startswith(first[:n]))]


def common_end(first: str, second: str) -> str:
    """Return the longest text that both end with."""
    lengths = range(1, min(len(first), len(second)) + 1)
    length = bisect.bisect(lengths, False, key=lambda n: not second.endswith(first[-n:]))
    return first[len(first) - length :]


def common_length(a: Ints, b: Ints) -> int:
    """Return the length of the common prefix of two token sequences."""
    if isinstance(a, Spliced) or isinstance(b, Spliced):
        return _common_length_of_branches(a, b)
    length = min(len(a), len(b))
    first = (a[:length] != b[:length]).tobytes().find(1)
    return length if first < 0 else first


def _common_length_of_branches(a: Any, b: Any) -> int:
    """Return `common_length`, skipping what both have from one trunk."""
    (trunk, start), (other_trunk, other_start) = (
        (x.trunk, x.shared) if isinstance(x, Spliced) else (x, len(x)) for x in (a, b)
    )
    start = min(start, other_start) if trunk is other_trunk else 0
    width = 256
    while (same := common_length(a[start : start + width], b[start : start + width])) == width:
        start = start + width
        width = 2 * width
    return start + same


def sort_key(sequence: Ints) -> Any:
    """Return a key that sorts sequences with a common prefix next to each other."""
    return _BranchKey(sequence) if isinstance(sequence, Spliced) else sequence.tobytes()


class _BranchKey:
    """This key sorts a `Spliced` sequence as its bytes would sort, without building it."""

    def __init__(self, sequence: Any) -> None:
        self.sequence = sequence

    def __lt__(self, other: "_BranchKey | bytes") -> bool:
        token, other_token = self._first_difference(other)
        return token < other_token

    def __gt__(self, other: "_BranchKey | bytes") -> bool:
        token, other_token = self._first_difference(other)
        return token > other_token

    def _first_difference(self, other: "_BranchKey | bytes") -> tuple[bytes, bytes]:
        other_ids = np.frombuffer(other, np.int32) if isinstance(other, bytes) else other.sequence
        at = common_length(self.sequence, other_ids)
        return self.sequence[at : at + 1].tobytes(), other_ids[at : at + 1].tobytes()


def tree_size(sequences: Sequence[Ints]) -> int:
    """Return how many tokens are left when common prefixes are merged."""
    if len(sequences) > 2:
        sequences = sorted(sequences, key=sort_key)
    shared = sum(common_length(a, b) for a, b in itertools.pairwise(sequences))
    return sum(map(len, sequences)) - shared


def sort_sequences(tokens: Ints, starts: Indices, lengths: Indices) -> tuple[Indices, Indices]:
    """Sort slices of `tokens` lexicographically, without holding them in memory.

    Return their order and, for each place in it, the length of the prefix that it shares with the
    one before. Each round reads a few more tokens of only the sequences that are still tied.
    """
    order = np.arange(len(starts))
    shared = np.zeros(len(starts), np.int64)
    tied = np.arange(len(starts))  # Places in `order`.
    follows_tie = tied > 0  # For each of `tied`: is it equal so far to the place before it?
    depth = 0
    while len(tied) > 1:
        width = int(np.clip(_TOKENS_AT_ONCE // 16 // len(tied), 8, 256))
        members = order[tied]
        window = _window(tokens, starts[members] + depth, lengths[members] - depth, width)
        resorted = np.lexsort((window.view(f"S{4 * width}")[:, 0], np.cumsum(~follows_tie)))
        order[tied] = members[resorted]
        window = window[resorted]
        same = (window[1:] == window[:-1]) & (window[1:] != 0)
        run = np.where(same.all(axis=1), width, same.argmin(axis=1)) * follows_tie[1:]
        shared[tied[1:]] += run
        follows_tie = np.append(False, run == width)
        still = follows_tie | np.append(follows_tie[1:], False)
        tied = tied[still]
        follows_tie = follows_tie[still]
        depth = depth + width
    return order, shared


def _window(tokens: Ints, starts: Indices, lengths: Indices, width: int) -> NDArray[np.uint32]:
    """Return each sequence's next tokens plus one, or 0 past its end, in big-endian order."""
    window = np.zeros((len(starts), width), ">u4")
    offsets = np.arange(width)
    for row in range(0, len(starts), _TOKENS_AT_ONCE // width):
        rows = slice(row, row + _TOKENS_AT_ONCE // width)
        ids = tokens.take(starts[rows, None] + offsets, mode="clip")
        window[rows] = np.where(offsets < lengths[rows, None], ids + 1, 0)
    return window
