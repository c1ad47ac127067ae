"""Pack trees into rows of a few fixed shapes, and give each device a like share of the work."""

import bisect
import functools
import heapq
import itertools
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from jaxrm.forest.trees import Tree

ROW_MULTIPLE = 64
_SPREAD_SHARES = (1, 7 / 8, 3 / 4, 1 / 2, 1 / 4)
"""Of the trees, largest first. Where rows are nearly full, the smallest must go where they fit."""


def round_up(value: float, multiple: int) -> int:
    return int(-(-value // multiple)) * multiple


class BatchShape(NamedTuple):
    """One data shard's part of a micro-batch. Each shape is compiled once."""

    rows: int
    length: int

    @property
    def tokens(self) -> int:
        return self.rows * self.length


class MicroBatch(NamedTuple):
    shape: BatchShape
    rows: list[list[Tree]]
    """`shape.rows` rows for each data shard in turn."""


def pack(trees: Sequence[Tree], shapes: Sequence[BatchShape], shards: int) -> list[MicroBatch]:
    """Few micro-batches, mostly of `shapes[0]`. Longer rows are only for trees that need them."""
    by_size = sorted(((tree.size, tree) for tree in trees), key=itemgetter(0), reverse=True)
    sizes, trees = zip(*by_size, strict=True)
    chosen, homes = fewest_rows(sizes, shapes, shards)
    if shards > 1:
        attended = np.array([tree.trie.attended for tree in trees])
        costs = (np.divide(sizes, sum(sizes)) + attended / attended.sum()).tolist()
        tries = (costs[: int(share * len(costs))] for share in _SPREAD_SHARES)
        homes = next(filter(None, (_spread(sizes, some, chosen, shards) for some in tries)), homes)
    batches = [MicroBatch(shape, [[] for _ in range(shape.rows * shards)]) for shape in chosen]
    rows = [row for batch in batches for row in batch.rows]
    for tree, home in zip(trees, homes, strict=True):
        rows[home].append(tree)
    return [batch for batch in batches if any(batch.rows)]


class Fit(NamedTuple):
    shapes: list[BatchShape]
    homes: list[int]
    """Each tree's row, counted through all micro-batches."""


def fewest_rows(sizes: Sequence[int], shapes: Sequence[BatchShape], shards: int) -> Fit:
    """Fill micro-batches of the usual shape, then search for the best ending."""
    usual = tuple(shape for shape in shapes if shape.length <= shapes[0].length)
    roomy = [shape for shape in shapes if shape.length >= sizes[0]]
    if not roomy:
        raise ValueError(f"A tree of {sizes[0]} slots fits in none of the shapes {shapes}.")
    too_long = [size for size in sizes if size > shapes[0].length]
    long = _first_fit(too_long, itertools.repeat(min(roomy, key=lambda s: s.length)), shards)
    assert long is not None
    plain = _first_fit(sizes, itertools.chain(long.shapes, itertools.repeat(shapes[0])), shards)
    assert plain is not None
    kept = plain.shapes[: max(len(plain.shapes) - 2, len(long.shapes))]
    first_row, homes = sum(shape.rows for shape in kept) * shards, plain.homes
    last = [i for i, home in enumerate(homes) if home >= first_row]
    rest = [sizes[i] for i in last]
    choices = _by_capacity(usual, sum(rest) / shards)
    ending = next(filter(None, (_first_fit(rest, choice, shards) for choice in choices)))
    for i, home in zip(last, ending.homes, strict=True):
        homes[i] = first_row + home
    return Fit(kept + ending.shapes, homes)


def _first_fit(sizes: Sequence[int], shapes: Iterable[BatchShape], shards: int) -> Fit | None:
    """Put each tree in the first row with room, opening micro-batches as they are needed."""
    unopened, fit, left, rows = iter(shapes), Fit([], [0] * len(sizes)), _Left(sizes), 0
    while left.sizes:
        if (shape := next(unopened, None)) is None or shape.length < left.sizes[-1]:
            return None
        fit.shapes.append(shape)
        for row in range(rows, rows := rows + shape.rows * shards):
            left.fill(row, shape.length, fit.homes)
    return fit


class _Left:
    """The trees from `first` on, of which `sizes` is in falling order, that have no row yet."""

    def __init__(self, sizes: Sequence[int], first: int = 0) -> None:
        self.sizes, self._trees = [*sizes[first:]][::-1], [*range(first, len(sizes))][::-1]

    def fill(self, row: int, room: int, homes: list[int]) -> None:
        while fitting := bisect.bisect(self.sizes, room):
            room -= self.sizes.pop(fitting - 1)
            homes[self._trees.pop(fitting - 1)] = row


def _spread(
    sizes: Sequence[int], costs: Sequence[float], shapes: Sequence[BatchShape], shards: int
) -> list[int] | None:
    """Each tree that has a cost goes to the least busy device with room, and the others to the
    first row with room. A cost weighs a tree's share of the tokens and of attention alike.
    """
    room: list[int] = []
    devices = []  # A heap of (work for each slot, first row, rows, slots), for each micro-batch.
    for shape in (shape for shape in shapes for _ in range(shards)):
        devices.append((0.0, len(room), shape.rows, shape.tokens))
        room += [shape.length] * shape.rows
    homes = [0] * len(sizes)
    full: list[tuple[int, tuple[float, int, int, int]]] = []  # Those with no room for now.
    for tree, (size, cost) in enumerate(zip(sizes, costs, strict=False)):
        while full and -full[0][0] >= size:
            heapq.heappush(devices, heapq.heappop(full)[1])
        while devices:
            busy, first, rows, slots = devices[0]
            if (most := max(room[first : first + rows])) >= size:
                break
            heapq.heappush(full, (-most, heapq.heappop(devices)))
        else:
            return None
        while room[first] < size:
            first += 1
        homes[tree], room[first] = first, room[first] - size
        heapq.heapreplace(devices, (busy + cost / slots, *devices[0][1:]))
    left = _Left(sizes, len(costs))
    for row, spare in enumerate(room):
        left.fill(row, spare, homes)
    return None if left.sizes else homes


def _by_capacity(shapes: tuple[BatchShape, ...], tokens: float) -> Iterator[tuple[BatchShape, ...]]:
    """Every choice of many largest shapes and a few others that could hold `tokens`, in order."""
    largest = shapes[0].tokens
    for band in itertools.count(int(tokens // largest)):
        choices = [
            (shapes[0],) * (band - capacity // largest) + tail
            for capacity, tail in _tails(shapes)
            if capacity // largest <= band and band * largest + capacity % largest >= tokens
        ]
        yield from sorted(choices, key=lambda c: (sum(shape.tokens for shape in c), len(c)))


@functools.cache
def _tails(shapes: tuple[BatchShape, ...]) -> list[tuple[int, tuple[BatchShape, ...]]]:
    counts = range(4)
    tails = (t for n in counts for t in itertools.combinations_with_replacement(shapes[1:], n))
    return [(sum(shape.tokens for shape in tail), tail) for tail in tails]
