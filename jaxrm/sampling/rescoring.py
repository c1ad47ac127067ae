"""Score texts that grow from one call to the next, and compute each of their tokens once.

Every token's keys and values stay in a `Table`, and the head's outputs at it stay on the host.
"""

import collections
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Int

from jaxrm.data.example import Floats, Ints
from jaxrm.forest.readouts import Readouts
from jaxrm.forest.rows import ROW_MULTIPLE
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.runners import Runner
from jaxrm.models.context import Context
from jaxrm.models.forward import ROWS, Result, ShardedForward, Weights
from jaxrm.models.kv_cache import KeysAndValues, Past
from jaxrm.models.network import Network
from jaxrm.nn.weight import bind
from jaxrm.parallel.runtime import Hardware
from jaxrm.parallel.sharding import BATCH_AXES, MeshShape
from jaxrm.planning.sizes import row_class
from jaxrm.sampling.cache import MEMORY_SHARE, NOWHERE, PrefixIndex, Table, send_by_shard
from jaxrm.sampling.programs import PER_DEVICE, cache_shapes

ROW_TOKENS = 128
"""The new tokens in a row, all of one record. Each is compared with all of the row's past."""
CPU_ROWS = (1,)
ACCELERATOR_ROWS = (1, 4, 16)
"""How many rows a device may compute at once."""


class _Rows(NamedTuple):
    """A row's keys are those of its past, and then those of its new tokens."""

    ids: Int[Array, "rows new"]
    """-1 is padding."""
    positions: Int[Array, "rows keys"]
    seen: Bool[Array, "rows new keys"]


class _Text(NamedTuple):
    ids: list[int]
    reads: Ints
    scores: Floats
    """[reads, outputs], to be filled in."""


class _Row:
    """One of `_Rows`, while it is filled."""

    def __init__(self, past: int) -> None:
        self.ids = np.full(ROW_TOKENS, -1, np.int32)
        self.positions = np.zeros(past + ROW_TOKENS, np.int32)
        self.seen = np.eye(ROW_TOKENS, past + ROW_TOKENS, past, bool)
        self.cells = np.full(past + ROW_TOKENS, NOWHERE, np.int32)
        self._key_of: dict[int, int] = {}
        self._past, self._past_used, self.used = past, 0, 0

    def has_room(self, path: Sequence[int]) -> bool:
        """For a token that follows those cells."""
        unknown = sum(cell not in self._key_of for cell in path)
        return self.used < ROW_TOKENS and self._past_used + unknown <= self._past

    def add(self, path: Sequence[int], ids: Sequence[int], cells: Sequence[int]) -> None:
        """A run of new tokens, which follow `path` and are to be kept in `cells`."""
        for position, cell in enumerate(path):
            if cell not in self._key_of:
                self._note(self._past_used, cell, position)
                self._past_used += 1
        own, first = slice(self.used, self.used + len(ids)), self._past + self.used
        for step, cell in enumerate(cells):
            self._note(first + step, cell, len(path) + step)
        self.ids[own] = ids
        self.seen[own, [self._key_of[cell] for cell in path]] = True
        self.seen[own, first : first + len(ids)] = np.tri(len(ids), dtype=bool)
        self.used += len(ids)

    def _note(self, key: int, cell: int, position: int) -> None:
        self._key_of[cell], self.cells[key], self.positions[key] = key, cell, position


class _Shard:
    """The host's side of one data shard."""

    def __init__(self, outputs: int) -> None:
        self.index = PrefixIndex(with_states=False)
        self.outputs = np.zeros((0, outputs), np.float32)
        """The head's, by cell."""
        self.queues: list[collections.deque[_Text]] = []
        """For each record, its texts that still have tokens to compute."""
        self._complete: list[tuple[_Text, list[int]]] = []

    def resize(self, cells: int) -> None:
        self.index.tokens.resize(cells)
        self.outputs = np.pad(self.outputs, ((0, cells - len(self.outputs)), (0, 0)))

    def next_rows(self, most: int, past: int) -> list[_Row]:
        self.index.tokens.next_batch()
        rows: list[_Row] = []
        pending: set[int] = set()
        for queue in self.queues:
            while queue and len(rows) < most:
                row = self._fill(_Row(past), queue, pending)
                if not row.used:
                    break
                rows.append(row)
                pending.update(row.cells[past : past + row.used].tolist())
        self.queues = [queue for queue in self.queues if queue]
        return rows

    def _fill(self, row: _Row, queue: collections.deque[_Text], pending: set[int]) -> _Row:
        """A text must wait if it follows a token that is `pending` in another row."""
        while queue:
            text = queue[0]
            path = self.index.longest(b"", text.ids).cells
            if len(path) == len(text.ids):
                self._complete.append((queue.popleft(), [path[read] for read in text.reads]))
                continue
            if not row.has_room(path) or (path and path[-1] in pending):
                break
            end = len(path) + ROW_TOKENS - row.used
            given = self.index.add(b"", text.ids[:end]).cells[len(path) :]
            cells = list(itertools.takewhile(lambda cell: cell != NOWHERE, given))
            if not cells:  # This batch uses the whole table.
                break
            row.add(path, text.ids[len(path) : len(path) + len(cells)], cells)
        return row

    def fill_in_scores(self) -> None:
        """Once the rows' outputs have arrived."""
        for text, cells in self._complete:
            text.scores[:] = self.outputs[cells]
        self._complete = []


class Rescorer:
    def __init__(self, engine: InferenceEngine) -> None:
        self._engine, self._hardware = engine, Hardware.of(engine.mesh)
        self._shards: list[_Shard] = []
        self.computed = 0
        """How many tokens it has computed."""

    @staticmethod
    def serves(engine: InferenceEngine) -> bool:
        """A delta net would need a state at every token, and `fsdp` all weights for every row."""
        mesh, model = MeshShape.of(engine.mesh), engine.model
        is_plain = engine.has_head and not model.extension and not model.spec.has_delta_net
        return is_plain and mesh.fsdp == mesh.cp == 1

    def run(self, records: Sequence[int], items: Sequence[Readouts], anew: Runner) -> list[Result]:
        """Each item is of a record, whose number chooses its data shard.

        `anew` takes over if the texts are too long to keep, or if a score is not finite, since
        attention spreads an infinity to all that follow it in a row.
        """
        if not self.serves(self._engine):  # A long text has moved it to another mesh.
            return list(anew(items))
        if not self._shards:
            self._start()
        outputs = self._shards[0].outputs.shape[1]
        by_record = collections.defaultdict(list)
        results = [Result([], [], []) for _ in items]
        for record, item, result in zip(records, items, results, strict=True):
            for text, reads in zip(item.texts, item.reads or (), strict=True):
                result.scores.append(np.zeros((len(reads), outputs), np.float32))
                by_record[record].append(_Text(text.ids.tolist(), reads, result.scores[-1]))
        return results if self._score(by_record) else list(anew(items))

    def forget(self) -> None:
        self._shards = [_Shard(shard.outputs.shape[1]) for shard in self._shards]

    def _start(self) -> None:
        self._forward = forward = self._engine.forward(ROW_TOKENS)
        assert forward.network.head is not None
        self._extend = _compile_extension(forward)
        self._table = Table(forward, cache_shapes(forward, 1, ROW_MULTIPLE).tokens, leading_axes=2)
        self._shards = [_Shard(forward.network.head.spec.outputs) for _ in range(forward.shards)]

    def _score(self, by_record: dict[int, list[_Text]]) -> bool:
        """Whether it could."""
        longest = max(len(text.ids) for texts in by_record.values() for text in texts)
        past, budget = row_class(longest + ROW_TOKENS // 2), self._hardware.memory // MEMORY_SHARE
        allowed = CPU_ROWS if self._hardware.platform == "cpu" else ACCELERATOR_ROWS
        counts = [count for count in allowed if count * self._row_bytes(past) <= budget]
        if not counts:
            return False
        for record, texts in by_record.items():
            in_order = collections.deque(sorted(texts, key=lambda text: text.ids))
            self._shards[record % len(self._shards)].queues.append(in_order)
        # Room for this call's texts, and for those of a few calls before, as a search goes back.
        wanted = max(sum(longest + 3 * ROW_TOKENS * len(q) for q in s.queues) for s in self._shards)
        self._table.reserve(longest, wanted, budget)
        for shard in self._shards:
            shard.resize(self._table.size)
        while any(shard.queues for shard in self._shards):
            batch = [shard.next_rows(counts[-1], past) for shard in self._shards]
            if any(batch) and not self._compute(batch, counts, past):
                self.forget()
                return False
            for shard in self._shards:
                shard.fill_in_scores()
        return True

    def _row_bytes(self, past: int) -> int:
        """Its past's keys and values, and one layer's attention logits and shares."""
        heads = max(attention.heads for attention in self._engine.model.spec.attentions)
        own_heads = heads // MeshShape.of(self._engine.mesh).tp
        return past * (self._table.cell_bytes + 8 * own_heads * ROW_TOKENS)

    def _compute(self, batch: list[list[_Row]], counts: Sequence[int], past: int) -> bool:
        """Whether all outputs are finite."""
        count = next(count for count in counts if count >= max(map(len, batch)))
        batch = [rows + [_Row(past)] * (count - len(rows)) for rows in batch]
        ids, positions, seen, cells = (
            np.array([[getattr(row, name) for row in rows] for rows in batch])
            for name in (*_Rows._fields, "cells")
        )
        old, new = cells[..., :past], cells[..., past:]
        inputs = _Rows._make([ids, positions, seen])
        rows, *places = send_by_shard(self._forward, (inputs, old, new))
        outputs, added = self._extend(self._engine.weights, rows, self._table.read(places[0]))
        self._table.write(places[1], added)
        outputs, used = np.asarray(outputs).reshape(*ids.shape, -1), ids >= 0
        for number, shard in enumerate(self._shards):
            shard.outputs[new[number, used[number]]] = outputs[number, used[number]]
        self.computed += int(used.sum())
        return bool(np.isfinite(outputs).all())


_RESCORERS: weakref.WeakKeyDictionary[InferenceEngine, Rescorer] = weakref.WeakKeyDictionary()


def rescorer_for(engine: InferenceEngine) -> Rescorer | None:
    """With no text known, but with the programs of the engine's last search."""
    if not Rescorer.serves(engine):
        return None
    if engine not in _RESCORERS:
        _RESCORERS[engine] = Rescorer(weakref.proxy(engine))
    _RESCORERS[engine].forget()
    return _RESCORERS[engine]


def _compile_extension(forward: ShardedForward) -> Any:
    """Gives every process the head's outputs at all new tokens; and their keys and values."""

    def extend(weights: Weights, rows: _Rows, kept: dict[int, KeysAndValues]) -> Any:
        network: Network = bind(forward.network, weights)
        assert network.head is not None
        positions = rows.positions[:, -rows.ids.shape[1] :]
        ages = jnp.where(rows.seen, positions[..., None] - rows.positions[:, None], -1)
        context = Context(forward.execution, positions, None, rows.positions.shape[1], ages=ages)
        context = context._replace(texts=jnp.int32(rows.ids >= 0))
        pasts = jax.tree.map(lambda a: a.swapaxes(2, 3), {n: Past(*kv) for n, kv in kept.items()})
        hidden, added, _ = network.decoder(rows.ids.clip(0), context, pasts)
        outputs = network.head(hidden, network.decoder, None)
        return lax.all_gather(outputs, BATCH_AXES, tiled=True), added

    inputs = (forward.specs, ROWS, PER_DEVICE)
    return forward.compile(extend, inputs, (P(), PER_DEVICE), forward_only=True)
