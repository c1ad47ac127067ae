"""Pack one step for a mesh, fill a process's rows, and find each text's results again."""

import copy
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxrm.data.example import Ints
from jaxrm.forest.batch import Batch, Reads, SideInputs, Targets, TermRows
from jaxrm.forest.readouts import Readouts
from jaxrm.forest.rows import BatchShape, MicroBatch, pack
from jaxrm.forest.terms import Scores, StepTerms
from jaxrm.forest.trees import grow_trees, merge

MOST_SIDE_INPUTS = 256
"""The limit for one row. Each token is compared with all, so it must not grow with the row."""
OPTION_ROOMS = {16: 64, 256: 576}
"""The lengths to which a read's options are padded, each with the room for all reads' labels."""


def read_capacities(length: int, fewest: int) -> list[int]:
    """Return the lengths that a row's list of reads may be padded to, shortest first.

    They start at `fewest`, unless that is 0, and end at the row's `length`. Each compiles a
    program, so they are far apart.
    """
    rooms = []
    room = fewest
    while 0 < room < length:
        rooms.append(room)
        room *= 16
    return [*rooms, length]


class Place(NamedTuple):
    """A place says in which micro-batch and row, and where in its lists, a text's read-outs are."""

    batch: int
    row: int
    reads: slice
    targets: slice


class Packing:
    """A packing assigns one step's texts to trees, and the trees to rows of micro-batches.

    Every process computes the same packing, and fills only the rows of its own data shards.
    """

    def __init__(
        self,
        items: Sequence[Readouts],
        shapes: Sequence[BatchShape],
        shards: int,
        share: bool = True,
        fewest_reads: int = 0,
    ) -> None:
        """Pack `items` into micro-batches of `shapes`, for so many data `shards`.

        Without `share`, each text is computed in full. With `fewest_reads`, a row lists as few
        reads as it can, but at least so many.
        """
        longest = max(shape.length for shape in shapes)
        if items[0].side_input:
            items = [_with_room(item, longest // MOST_SIDE_INPUTS) for item in items]
        self.items = items
        self.shards = shards
        self.fewest_reads = fewest_reads
        trees = grow_trees(items, shapes[0].length, share, longest)
        self.batches = pack(trees, shapes, shards)
        self.tokens = sum(tree.trie.nodes for tree in trees)
        self.text_tokens = sum(len(text.ids) for item in items for text in item.texts)
        self.slots = sum(batch.shape.tokens for batch in self.batches) * shards

    @functools.cached_property
    def places(self) -> dict[tuple[int, int], Place]:
        """Return each text's place, by the indices of its example and of the text in that."""
        rows = ((b, r) for b, batch in enumerate(self.batches) for r in range(len(batch.rows)))
        return {member: place for b, r in rows for member, place in self._places_in(b, r)}

    def _places_in(self, b: int, row: int) -> Iterator[tuple[tuple[int, int], Place]]:
        reads = targets = 0
        for tree in self.batches[b].rows[row]:
            for member in tree.members:
                example, text = member
                item = self.items[example]
                reads_end = reads + item.read(text)
                targets_end = targets + item.predicted(text)
                yield member, Place(b, row, slice(reads, reads_end), slice(targets, targets_end))
                reads, targets = reads_end, targets_end

    @functools.cached_property
    def _token_mass(self) -> float:
        """Return the weighted number of tokens to predict, by which the token loss is divided."""
        texts = ((item, t) for item in self.items for t in range(len(item.texts)))
        return sum(item.example.weight * item.predicted(t) for item, t in texts)

    @functools.cached_property
    def _terms(self) -> StepTerms | None:
        return None if self.items[0].terms is None else StepTerms(self.items, self.batches)

    @functools.cached_property
    def _labels(self) -> Ints:
        """Return the sorted ids of all the labels of a judge's options."""
        return np.unique(np.concatenate([ids for item in self.items for ids in item.options or ()]))

    @functools.cached_property
    def option_room(self) -> int:
        """Return how many scores a judge gives at each read, or 0 if the items are for no judge."""
        most = max((len(ids) for item in self.items for ids in item.options or ()), default=0)
        return most and next(room for room in OPTION_ROOMS if room >= most)

    @functools.cached_property
    def _most_reads(self) -> int:
        rows = (row for batch in self.batches for row in batch.rows)
        return max(
            sum(self.items[i].read(t) for tree in row for i, t in tree.members) for row in rows
        )

    def _read_room(self, b: int) -> int:
        """Return the length to which each row of micro-batch `b` pads its list of reads."""
        rooms = read_capacities(self.batches[b].shape.length, self.fewest_reads)
        return next((room for room in rooms[:-1] if room >= self._most_reads), rooms[-1])

    def _own_rows(self, b: int, own_shards: Sequence[int]) -> list[int]:
        rows = self.batches[b].shape.rows
        return [shard * rows + row for shard in own_shards for row in range(rows)]

    def with_empty(self, shapes: Sequence[BatchShape]) -> "Packing":
        """Return this packing, followed by an empty micro-batch of each of `shapes`."""
        longer = copy.copy(self)
        empty = (MicroBatch(s, [[] for _ in range(s.rows * self.shards)]) for s in shapes)
        longer.batches = [*self.batches, *empty]
        return longer

    def blank(self, b: int, shards: int = 1) -> Batch:
        """Return the arrays of micro-batch `b` for so many data shards, with only padding."""
        rows, length = self.batches[b].shape
        batch = _padding((shards * rows, length), self._read_room(b), self.items[0])
        if batch.reads and (room := self.option_room):
            labels = np.zeros((shards * rows, OPTION_ROOMS[room]), np.int32)
            labels[:, : len(self._labels)] = self._labels
            options = np.zeros((*batch.reads.nodes.shape, room), np.int32)
            batch = batch._replace(reads=batch.reads._replace(labels=labels, options=options))
        return batch._replace(texts=np.zeros_like(batch.ids))

    def fill(self, b: int, own_shards: Sequence[int]) -> Batch:
        """Return the rows of micro-batch `b` for `own_shards`, without its loss terms."""
        batch = self.blank(b, len(own_shards))
        assert batch.texts is not None
        for out, row in enumerate(self._own_rows(b, own_shards)):
            start = 0
            places = dict(self._places_in(b, row))
            for number, tree in enumerate(self.batches[b].rows[row]):
                texts = [self.items[i].texts[t].ids for i, t in tree.members]
                wanted = [self.items[i].positions(t) for i, t in tree.members]
                forest = merge(texts, tree.trie.share, wanted)
                nodes = slice(start, start + len(forest.ids))
                batch.ids[out, nodes] = forest.ids
                batch.positions[out, nodes] = forest.positions
                batch.subtree_end[out, nodes] = forest.subtree_end + start
                batch.texts[out, nodes] = forest.texts
                if batch.side_inputs and tree.side_input:
                    batch.side_inputs.ids[out, number] = tree.side_input.ids
                    batch.side_inputs.of_node[out, nodes] = number
                for member, path in zip(tree.members, forest.paths, strict=True):
                    self._fill_readouts(batch, out, member, places[member], path + start)
                start = nodes.stop
        return batch

    def _fill_readouts(
        self, batch: Batch, row: int, member: tuple[int, int], place: Place, nodes: Ints
    ) -> None:
        """Write one text's read-outs. `nodes` are the slots of its `Readouts.positions`."""
        example, text = member
        item = self.items[example]
        if batch.reads and item.reads:
            batch.reads.nodes[row, place.reads] = nodes[: item.read(text)]
            if batch.reads.options is not None and item.options:
                options = np.searchsorted(self._labels, item.options[text])
                batch.reads.options[row, place.reads, : len(options)] = options
            if batch.reads.dropout_keys is not None and item.dropout_seed:
                keys = batch.reads.dropout_keys[row, place.reads]
                keys[:] = np.random.SeedSequence([*item.dropout_seed, text]).generate_state(2)
                keys[:, 1] ^= item.reads[text].astype(np.uint32)
        if batch.targets and item.predict:
            at = row, place.targets
            batch.targets.nodes[at] = nodes[item.read(text) :]
            batch.targets.ids[at] = item.texts[text].ids[item.predict[text]]
            batch.targets.weights[at] = item.example.weight / (self._token_mass or 1)
            batch.targets.used[at] = True
            batch.targets.reads[at] = place.reads.start

    @property
    def compares_reads(self) -> bool:
        """Return whether a term takes several reads, which could lie in different micro-batches."""
        terms = self.items[0].terms
        return terms is not None and terms.reads.shape[1] > 1

    def needing_scores(self) -> list[int]:
        """Return the micro-batches that hold only part of a term, and so must be scored first."""
        return self._terms.straddled() if self._terms else []

    def fill_terms(
        self, b: int, own_shards: Sequence[int], outputs: int, scores: Scores | None
    ) -> TermRows | None:
        """Return the terms of micro-batch `b`. `scores` has the results of `needing_scores`."""
        if self._terms is None:
            return None
        outputs = self.option_room or outputs
        rows = self._terms.rows(
            b, self.batches[b].shape, self._read_room(b), self.shards, outputs, scores
        )
        return TermRows(*(field[list(own_shards)] for field in rows))


def _with_room(item: Readouts, least: int) -> Readouts:
    """Return `item` with a side input that takes at least `least` slots."""
    if item.side_input is None or item.side_input.room >= least:
        return item
    return dataclasses.replace(item, side_input=item.side_input._replace(room=least))


def _padding(shape: tuple[int, int], read_room: int, like: Readouts) -> Batch:
    """Return a batch of only padding, with the arrays that read-outs such as `like` need."""

    def slots() -> Ints:
        return np.tile(np.arange(shape[1], dtype=np.int32), (shape[0], 1))

    def zeros(dtype: type = np.int32) -> np.ndarray:
        return np.zeros(shape, dtype)

    keys = np.zeros((shape[0], read_room, 2), np.uint32) if like.dropout_seed else None
    reads = Reads(slots()[:, :read_room], keys) if like.reads else None
    targets = Targets(slots(), zeros(), zeros(np.float32), zeros(np.bool_), zeros())
    batch = Batch(zeros(), zeros(), slots() + 1, reads, targets if like.predict else None)
    if like.side_input is None:
        return batch
    side_shape = (shape[0], max(shape[1] // like.side_input.room, 1), len(like.side_input.ids))
    return batch._replace(side_inputs=SideInputs(np.full(side_shape, -1, np.int32), zeros()))
