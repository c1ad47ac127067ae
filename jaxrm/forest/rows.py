"""Pack trees into rows of a few fixed shapes, and balance the work between the devices."""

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
"""The shares of the trees, largest trees first, that are placed to balance the devices.

Each is tried in turn. Where rows are nearly full, the smallest trees must go where they fit.
"""


def round_up(value: float, multiple: int) -> int:
    return int(-(-value // multiple)) * multiple


class BatchShape(NamedTuple):
    """This is the shape of one data shard's part of a micro-batch. Each is compiled once."""

    rows: int
    length: int

    @property
    def tokens(self) -> int:
        return self.rows * self.length


class MicroBatch(NamedTuple):
    """This lists the trees in each row of one micro-batch."""

    shape: BatchShape
    rows: list[list[Tree]]
    """`shape.rows` rows for each data shard in turn."""


def pack(trees: Sequence[Tree], shapes: Sequence[BatchShape], shards: int) -> list[MicroBatch]:
    """Pack trees into few micro-batches, mostly of `shapes[0]`.

    Shapes with longer rows are only for trees that need them.
    """
    by_size = sorted(((tree.size, tree) for tree in trees), key=itemgetter(0), reverse=True)
    sizes, trees = zip(*by_size, strict=True)
    chosen, tree_rows = fewest_rows(sizes, shapes, shards)
    if shards > 1:
        attended = np.array([tree.trie.attended for tree in trees])
        costs = (np.divide(sizes, sum(sizes)) + attended / attended.sum()).tolist()
        for share in _SPREAD_SHARES:
            balanced = _spread(sizes, costs[: int(share * len(costs))], chosen, shards)
            if balanced:
                tree_rows = balanced
                break
    batches = [MicroBatch(shape, [[] for _ in range(shape.rows * shards)]) for shape in chosen]
    rows = [row for batch in batches for row in batch.rows]
    for tree, row_index in zip(trees, tree_rows, strict=True):
        rows[row_index].append(tree)
    return [batch for batch in batches if any(batch.rows)]


class Fit(NamedTuple):
    """A fit gives the shape of each micro-batch, and the row of each tree."""

    shapes: list[BatchShape]
    tree_rows: list[int]
    """Each tree's row, counted through all micro-batches."""


def fewest_rows(sizes: Sequence[int], shapes: Sequence[BatchShape], shards: int) -> Fit:
    """Fit trees of these `sizes`, in falling order, into as few slots as this search finds.

    It fills micro-batches of the first shape, and then tries smaller shapes for the last two.
    """
    usual = tuple(shape for shape in shapes if shape.length <= shapes[0].length)
    long_enough = [shape for shape in shapes if shape.length >= sizes[0]]
    if not long_enough:
        raise ValueError(f"A tree of {sizes[0]} slots fits in none of the shapes {shapes}.")
    too_long = [size for size in sizes if size > shapes[0].length]
    long = _first_fit(too_long, itertools.repeat(min(long_enough, key=lambda s: s.length)), shards)
    assert long is not None
    plain = _first_fit(sizes, itertools.chain(long.shapes, itertools.repeat(shapes[0])), shards)
    assert plain is not None
    kept = plain.shapes[: max(len(plain.shapes) - 2, len(long.shapes))]
    first_row = sum(shape.rows for shape in kept) * shards
    tree_rows = plain.tree_rows
    last = [i for i, row_index in enumerate(tree_rows) if row_index >= first_row]
    rest = [sizes[i] for i in last]
    choices = _by_capacity(usual, sum(rest) / shards)
    ending = next(filter(None, (_first_fit(rest, choice, shards) for choice in choices)))
    for i, row_index in zip(last, ending.tree_rows, strict=True):
        tree_rows[i] = first_row + row_index
    return Fit(kept + ending.shapes, tree_rows)


def _first_fit(sizes: Sequence[int], shapes: Iterable[BatchShape], shards: int) -> Fit | None:
    """Put each tree in the first row with room, opening micro-batches as they are needed."""
    unopened = iter(shapes)
    fit = Fit([], [0] * len(sizes))
    unplaced = _Unplaced(sizes)
    first_row = 0
    while unplaced.sizes:
        shape = next(unopened, None)
        if shape is None or shape.length < unplaced.sizes[-1]:
            return None
        fit.shapes.append(shape)
        end_row = first_row + shape.rows * shards
        for row in range(first_row, end_row):
            unplaced.fill(row, shape.length, fit.tree_rows)
        first_row = end_row
    return fit


class _Unplaced:
    """This holds the trees that have no row yet: at first, those from the index `first` on.

    The `sizes` that it is given are in falling order, and it keeps them in rising order.
    """

    def __init__(self, sizes: Sequence[int], first: int = 0) -> None:
        self.sizes = list(sizes[first:])[::-1]
        self._trees = list(range(first, len(sizes)))[::-1]

    def fill(self, row: int, room: int, tree_rows: list[int]) -> None:
        """Move the largest trees that fit into `row`, which has `room` free slots."""
        while fitting := bisect.bisect(self.sizes, room):
            room -= self.sizes.pop(fitting - 1)
            tree_rows[self._trees.pop(fitting - 1)] = row


def _spread(
    sizes: Sequence[int], costs: Sequence[float], shapes: Sequence[BatchShape], shards: int
) -> list[int] | None:
    """Return a row for each tree that balances the devices, or None if the trees don't fit.

    Each tree that has a cost goes to the least busy device with room, and the others to the first
    row with room. A cost weighs a tree's share of the tokens and of attention alike.
    """
    room: list[int] = []
    devices = []  # A heap of (work for each slot, first row, rows, slots), for each micro-batch.
    for shape in (shape for shape in shapes for _ in range(shards)):
        devices.append((0.0, len(room), shape.rows, shape.tokens))
        room += [shape.length] * shape.rows
    tree_rows = [0] * len(sizes)
    full: list[tuple[int, tuple[float, int, int, int]]] = []  # Those with no room for now.
    for tree, (size, cost) in enumerate(zip(sizes, costs, strict=False)):
        while full and -full[0][0] >= size:
            heapq.heappush(devices, heapq.heappop(full)[1])
        while devices:
            busy, first, rows, slots = devices[0]
            most = max(room[first : first + rows])
            if most >= size:
                break
            heapq.heappush(full, (-most, heapq.heappop(devices)))
        else:
            return None
        while room[first] < size:
            first += 1
        tree_rows[tree] = first
        room[first] -= size
        heapq.heapreplace(devices, (busy + cost / slots, *devices[0][1:]))
    unplaced = _Unplaced(sizes, len(costs))
    for row, spare in enumerate(room):
        unplaced.fill(row, spare, tree_rows)
    return None if unplaced.sizes else tree_rows


def _by_capacity(shapes: tuple[BatchShape, ...], tokens: float) -> Iterator[tuple[BatchShape, ...]]:
    """Yield the sequences of shapes that could hold `tokens`, smallest first, without end.

    Each is some number of the largest shape, and up to three others.
    """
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
    """Return each choice of up to three shapes besides the first, with its total of slots."""
    counts = range(4)
    tails = (t for n in counts for t in itertools.combinations_with_replacement(shapes[1:], n))
    return [(sum(shape.tokens for shape in tail), tail) for tail in tails]
