"""A step's loss terms, dealt out to the micro-batches that compute their members."""

from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np

from jaxrm.data.example import Floats, Ints
from jaxrm.forest.batch import TermRows
from jaxrm.forest.readouts import Readouts
from jaxrm.forest.rows import BatchShape, MicroBatch

Scores = Mapping[int, Floats]
"""By micro-batch: [rows, reads, outputs]."""


class StepTerms:
    """Every device gets all of a micro-batch's scores, so any device can take any of its terms."""

    def __init__(self, items: Sequence[Readouts], batches: Sequence[MicroBatch]) -> None:
        terms = [item.terms for item in items if item.terms]
        first_texts = np.cumsum([0, *[len(item.texts) for item in items[:-1]]])
        counts = np.array([len(reads) for item in items for reads in item.reads or ()])
        batch, row, start = _places(batches, first_texts, counts)
        before = np.cumsum(counts) - counts
        text = np.repeat(np.arange(len(counts)), counts)
        slot = np.arange(len(text)) + (start - before)[text]

        offsets = np.repeat(before[first_texts], [len(own.weights) for own in terms])
        reads = np.concatenate([own.reads for own in terms]) + offsets[:, None]
        # Each of these is [terms, members].
        self._batch, self._row, self._slot = batch[text[reads]], row[text[reads]], slot[reads]
        self._targets = np.concatenate([own.targets for own in terms])
        mass = sum(own.mass for own in terms)
        self._weights = np.concatenate([own.weights for own in terms]) / (mass or 1)

    def straddled(self) -> list[int]:
        """The micro-batches that hold part of a term whose other part is elsewhere."""
        return np.unique(self._batch[(self._batch != self._batch[:, :1]).any(1)]).tolist()

    def rows(
        self,
        b: int,
        shape: BatchShape,
        reads: int,
        shards: int,
        outputs: int,
        scores: Scores | None,
    ) -> TermRows:
        """The terms with a member in micro-batch `b`, as one row for each data shard.

        A row has room for so many `reads`. Without `scores`, members outside it score zero.
        """
        mine = (self._batch == b).any(1)
        batch, row, slot = self._batch[mine], self._row[mine], self._slot[mine]
        inside = batch == b
        outside = np.zeros((*batch.shape, outputs), np.float32)
        if scores is not None:
            for other in np.unique(batch[~inside]).tolist():
                there = batch == other
                outside[there] = scores[other][row[there], slot[there]]
        # Nearly always the first size will do. A large ranking compiles one more program.
        room = -(-2 * shape.rows * min(shape.length, 16 * reads) // max(batch.shape[1], 2))
        while room * shards < len(batch):
            room *= 4

        def dealt(values: np.ndarray, padding: int = 0) -> np.ndarray:
            filled = np.full((shards * room, *values.shape[1:]), padding, values.dtype)
            filled[: len(values)] = values
            return filled.reshape(shards, room, *values.shape[1:])

        members = np.where(inside, row * reads + slot, -1).astype(np.int32)
        rest = outside, self._targets[mine], self._weights[mine], inside[:, 0]
        return TermRows(dealt(members, -1), *map(dealt, rest))


def _places(batches: Sequence[MicroBatch], first_texts: Ints, counts: Ints) -> Ints:
    """Each text's micro-batch, row and first slot of reads, from how many reads each has."""
    rows = [(b, r, row) for b, batch in enumerate(batches) for r, row in enumerate(batch.rows)]
    members = [[member for tree in row for member in tree.members] for _, _, row in rows]
    flat = np.fromiter(chain.from_iterable(chain.from_iterable(members)), np.int64)
    texts, sizes = first_texts[flat[::2]] + flat[1::2], np.array([len(row) for row in members])
    before = np.append(0, np.cumsum(counts[texts]))
    starts = before[:-1] - np.repeat(before[np.cumsum(sizes) - sizes], sizes)
    places = np.repeat([row[:2] for row in rows], sizes, axis=0).T
    return np.vstack([places, starts])[:, np.argsort(texts)]
