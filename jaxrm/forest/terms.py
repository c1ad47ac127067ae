"""Distribute a step's loss terms to the micro-batches that compute their members."""

from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np

from jaxrm.data.example import Floats, Ints
from jaxrm.forest.batch import TermRows
from jaxrm.forest.readouts import Readouts
from jaxrm.forest.rows import BatchShape, MicroBatch

Scores = Mapping[int, Floats]
"""The scores of each micro-batch, by its index: [rows, reads, outputs]."""


class StepTerms:
    """This holds all of a step's loss terms, and the place of each read that they take.

    Every device gets all of a micro-batch's scores, so any device can take any of its terms.
    """

    def __init__(self, items: Sequence[Readouts], batches: Sequence[MicroBatch]) -> None:
        terms = [item.terms for item in items if item.terms]
        first_texts = np.cumsum([0, *[len(item.texts) for item in items[:-1]]])
        counts = np.array([len(reads) for item in items for reads in item.reads or ()])
        batch, row, start = _places(batches, first_texts, counts)
        before = np.cumsum(counts) - counts
        text = np.repeat(np.arange(len(counts)), counts)
        slot = np.arange(len(text)) + (start - before)[text]

        offsets = np.repeat(before[first_texts], [len(item_terms.weights) for item_terms in terms])
        reads = np.concatenate([item_terms.reads for item_terms in terms]) + offsets[:, None]
        # Each of these is [terms, members].
        self._batch, self._row, self._slot = batch[text[reads]], row[text[reads]], slot[reads]
        self._targets = np.concatenate([item_terms.targets for item_terms in terms])
        mass = sum(item_terms.mass for item_terms in terms)
        self._weights = np.concatenate([item_terms.weights for item_terms in terms]) / (mass or 1)

    def straddled(self) -> list[int]:
        """Return the micro-batches that hold part of a term whose other part is elsewhere."""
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
        """Return the terms with a member in micro-batch `b`, as one row for each data shard.

        A row of tokens lists `reads` reads. Without `scores`, members outside `b` score zero.
        """
        has_member = (self._batch == b).any(1)
        batch, row, slot = self._batch[has_member], self._row[has_member], self._slot[has_member]
        inside = batch == b
        outside = np.zeros((*batch.shape, outputs), np.float32)
        if scores is not None:
            for other in np.unique(batch[~inside]).tolist():
                is_there = batch == other
                outside[is_there] = scores[other][row[is_there], slot[is_there]]
        # Nearly always the first size will do. A large ranking compiles one more program.
        room = -(-2 * shape.rows * min(shape.length, 16 * reads) // max(batch.shape[1], 2))
        while room * shards < len(batch):
            room *= 4

        def to_shards(values: np.ndarray, padding: int = 0) -> np.ndarray:
            filled = np.full((shards * room, *values.shape[1:]), padding, values.dtype)
            filled[: len(values)] = values
            return filled.reshape(shards, room, *values.shape[1:])

        members = np.where(inside, row * reads + slot, -1).astype(np.int32)
        return TermRows(
            members=to_shards(members, padding=-1),
            outside=to_shards(outside),
            targets=to_shards(self._targets[has_member]),
            weights=to_shards(self._weights[has_member]),
            counted=to_shards(inside[:, 0]),
        )


def _places(batches: Sequence[MicroBatch], first_texts: Ints, counts: Ints) -> Ints:
    """Return each text's micro-batch, row and first read in that row, from its count of reads."""
    rows = [(b, r, row) for b, batch in enumerate(batches) for r, row in enumerate(batch.rows)]
    members = [[member for tree in row for member in tree.members] for _, _, row in rows]
    flat = np.fromiter(chain.from_iterable(chain.from_iterable(members)), np.int64)
    texts = first_texts[flat[::2]] + flat[1::2]
    sizes = np.array([len(row) for row in members])
    before = np.append(0, np.cumsum(counts[texts]))
    starts = before[:-1] - np.repeat(before[np.cumsum(sizes) - sizes], sizes)
    places = np.repeat([row[:2] for row in rows], sizes, axis=0).T
    return np.vstack([places, starts])[:, np.argsort(texts)]
