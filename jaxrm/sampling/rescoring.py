"""The rescorer scores texts that grow from call to call, and computes each token only once.

Every token's keys and values stay in a `KVPool`, and the head's outputs for it stay on the host.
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
from jaxrm.sampling.cache import MEMORY_DIVISOR, NO_SLOT, KVPool, PrefixCache, send_by_shard
from jaxrm.sampling.programs import PER_DEVICE, cache_shapes

ROW_TOKENS = 128
"""The number of new tokens in a row. They belong to one record, and attend to its cached tokens."""
CPU_ROWS = (1,)
ACCELERATOR_ROWS = (1, 4, 16)
"""How many rows a device may compute at once."""


class _Rows(NamedTuple):
    """These are the inputs of `extend`. A row's keys are its cached tokens, then its new ones."""

    ids: Int[Array, "rows new"]
    """The new tokens, padded with -1."""
    positions: Int[Array, "rows keys"]
    mask: Bool[Array, "rows new keys"]


class _Text(NamedTuple):
    """This is a text to score, with the positions at which it is read."""

    ids: list[int]
    reads: Ints
    scores: Floats
    """The array of shape [reads, outputs] that receives the scores."""


class _Row:
    """This builds one row of `_Rows` on the host. `past` is its room for cached tokens."""

    def __init__(self, past: int) -> None:
        self.ids = np.full(ROW_TOKENS, -1, np.int32)
        self.positions = np.zeros(past + ROW_TOKENS, np.int32)
        self.mask = np.eye(ROW_TOKENS, past + ROW_TOKENS, past, bool)
        self.slots = np.full(past + ROW_TOKENS, NO_SLOT, np.int32)
        self._key_of: dict[int, int] = {}
        self._past = past
        self._past_used = 0
        self.used = 0

    def has_room(self, prefix: Sequence[int]) -> bool:
        """Return whether the row can take a new token that follows the slots in `prefix`."""
        unknown = sum(slot not in self._key_of for slot in prefix)
        return self.used < ROW_TOKENS and self._past_used + unknown <= self._past

    def add(self, prefix: Sequence[int], ids: Sequence[int], slots: Sequence[int]) -> None:
        """Add consecutive new tokens, which follow the slots in `prefix` and go into `slots`."""
        for position, slot in enumerate(prefix):
            if slot not in self._key_of:
                self._set_key(self._past_used, slot, position)
                self._past_used += 1
        queries = slice(self.used, self.used + len(ids))
        first_key = self._past + self.used
        for step, slot in enumerate(slots):
            self._set_key(first_key + step, slot, len(prefix) + step)
        self.ids[queries] = ids
        self.mask[queries, [self._key_of[slot] for slot in prefix]] = True
        self.mask[queries, first_key : first_key + len(ids)] = np.tri(len(ids), dtype=bool)
        self.used += len(ids)

    def _set_key(self, key: int, slot: int, position: int) -> None:
        self._key_of[slot] = key
        self.slots[key] = slot
        self.positions[key] = position


class _Shard:
    """This is what the host keeps for one data shard."""

    def __init__(self, outputs: int) -> None:
        self.prefix_cache = PrefixCache(with_states=False)
        self.outputs = np.zeros((0, outputs), np.float32)
        """The head's outputs for the token in each slot."""
        self.queues: list[collections.deque[_Text]] = []
        """For each record, its texts that still have tokens to compute."""
        self._complete: list[tuple[_Text, list[int]]] = []

    def resize(self, slots: int) -> None:
        self.prefix_cache.tokens.resize(slots)
        self.outputs = np.pad(self.outputs, ((0, slots - len(self.outputs)), (0, 0)))

    def next_rows(self, most: int, past: int) -> list[_Row]:
        """Return at most `most` rows for the next batch, filled from the queues."""
        self.prefix_cache.tokens.next_batch()
        rows: list[_Row] = []
        pending: set[int] = set()
        for queue in self.queues:
            while queue and len(rows) < most:
                row = self._fill(_Row(past), queue, pending)
                if not row.used:
                    break
                rows.append(row)
                pending.update(row.slots[past : past + row.used].tolist())
        self.queues = [queue for queue in self.queues if queue]
        return rows

    def _fill(self, row: _Row, queue: collections.deque[_Text], pending: set[int]) -> _Row:
        """Fill `row` from `queue`. A text waits while another row computes its prefix."""
        while queue:
            text = queue[0]
            prefix = self.prefix_cache.match_prefix(b"", text.ids).slots
            if len(prefix) == len(text.ids):
                self._complete.append((queue.popleft(), [prefix[read] for read in text.reads]))
                continue
            if not row.has_room(prefix) or (prefix and prefix[-1] in pending):
                break
            end = len(prefix) + ROW_TOKENS - row.used
            given = self.prefix_cache.insert(b"", text.ids[:end]).slots[len(prefix) :]
            slots = list(itertools.takewhile(lambda slot: slot != NO_SLOT, given))
            if not slots:  # This batch uses every slot of the pool.
                break
            row.add(prefix, text.ids[len(prefix) : len(prefix) + len(slots)], slots)
        return row

    def fill_in_scores(self) -> None:
        """Copy the scores of the finished texts. Call this after the rows' outputs have arrived."""
        for text, slots in self._complete:
            text.scores[:] = self.outputs[slots]
        self._complete = []


class Rescorer:
    """This scores a search's candidates, and keeps a prefix cache between its rounds."""

    def __init__(self, engine: InferenceEngine) -> None:
        self._engine, self._hardware = engine, Hardware.of(engine.mesh)
        self._shards: list[_Shard] = []
        self.computed = 0
        """How many tokens it has computed."""

    @staticmethod
    def serves(engine: InferenceEngine) -> bool:
        """Return whether the engine's model and mesh can use a prefix cache for scoring.

        A delta net would need a state at every token, and `fsdp` would gather all weights for every
        row.
        """
        mesh, model = MeshShape.of(engine.mesh), engine.definition
        is_plain = engine.has_head and not model.extension and not model.spec.has_delta_net
        return is_plain and mesh.fsdp == mesh.cp == 1

    def run(
        self, records: Sequence[int], items: Sequence[Readouts], fallback: Runner
    ) -> list[Result]:
        """Score `items`. Each has a number in `records`, which chooses its data shard.

        `fallback` scores them without the cache if the texts are too long for it, or if a score is
        not finite, since attention spreads an infinity to all later tokens in a row.
        """
        if not self.serves(self._engine):  # A long text has moved it to another mesh.
            return list(fallback(items))
        if not self._shards:
            self._start()
        outputs = self._shards[0].outputs.shape[1]
        by_record = collections.defaultdict(list)
        results = [Result([], [], []) for _ in items]
        for record, item, result in zip(records, items, results, strict=True):
            for text, reads in zip(item.texts, item.reads or (), strict=True):
                result.scores.append(np.zeros((len(reads), outputs), np.float32))
                by_record[record].append(_Text(text.ids.tolist(), reads, result.scores[-1]))
        if not self._score(by_record):
            return list(fallback(items))
        for item, result in zip(items, results, strict=True):
            for own, options in enumerate(item.options or ()):
                result.scores[own] = result.scores[own][:, np.searchsorted(self._labels, options)]
        return results

    def clear_cache(self) -> None:
        self._shards = [_Shard(shard.outputs.shape[1]) for shard in self._shards]

    def _start(self) -> None:
        self._forward = forward = self._engine.forward(ROW_TOKENS)
        head, labels = forward.network.head, self._engine.tokenization_for().labels
        spellings = [] if head else [labels.ids(labels.words, spaced) for spaced in (False, True)]
        self._labels = np.unique(spellings).astype(np.int32)
        """For a judge, the ids of its two words, with and without a space."""
        self._extend = _compile_extend(forward, None if head else self._labels[None])
        self._kv_pool = KVPool(
            forward, cache_shapes(forward, 1, ROW_MULTIPLE).tokens, leading_axes=2
        )
        outputs = head.spec.outputs if head else len(self._labels)
        self._shards = [_Shard(outputs) for _ in range(forward.shards)]

    def _score(self, by_record: dict[int, list[_Text]]) -> bool:
        """Fill in the texts' scores. Return False if they don't fit the cache or are not finite."""
        longest = max(len(text.ids) for texts in by_record.values() for text in texts)
        past = row_class(longest + ROW_TOKENS // 2)
        budget = self._hardware.memory // MEMORY_DIVISOR
        allowed = CPU_ROWS if self._hardware.platform == "cpu" else ACCELERATOR_ROWS
        counts = [count for count in allowed if count * self._row_bytes(past) <= budget]
        if not counts:
            return False
        for record, texts in by_record.items():
            in_order = collections.deque(sorted(texts, key=lambda text: text.ids))
            self._shards[record % len(self._shards)].queues.append(in_order)
        # Room for this call's texts, and for those of a few calls before, as a search goes back.
        wanted = max(sum(longest + 3 * ROW_TOKENS * len(q) for q in s.queues) for s in self._shards)
        self._kv_pool.reserve(longest, wanted, budget)
        for shard in self._shards:
            shard.resize(self._kv_pool.size)
        while any(shard.queues for shard in self._shards):
            batch = [shard.next_rows(counts[-1], past) for shard in self._shards]
            if any(batch) and not self._compute(batch, counts, past):
                self.clear_cache()
                return False
            for shard in self._shards:
                shard.fill_in_scores()
        return True

    def _row_bytes(self, past: int) -> int:
        """Estimate a row's memory: its cached keys and values, and one layer's attention."""
        heads = max(attention.heads for attention in self._engine.definition.spec.attentions)
        local_heads = heads // MeshShape.of(self._engine.mesh).tp
        return past * (self._kv_pool.slot_bytes + 8 * local_heads * ROW_TOKENS)

    def _compute(self, batch: list[list[_Row]], counts: Sequence[int], past: int) -> bool:
        """Compute and cache one batch of rows, and return whether all its outputs are finite."""
        count = next(count for count in counts if count >= max(map(len, batch)))
        batch = [rows + [_Row(past)] * (count - len(rows)) for rows in batch]
        ids, positions, mask, slots = (
            np.array([[getattr(row, name) for row in rows] for rows in batch])
            for name in (*_Rows._fields, "slots")
        )
        old, new = slots[..., :past], slots[..., past:]
        inputs = _Rows._make([ids, positions, mask])
        rows, old_slots, new_slots = send_by_shard(self._forward, (inputs, old, new))
        outputs, added = self._extend(self._engine.weights, rows, self._kv_pool.read(old_slots))
        self._kv_pool.write(new_slots, added)
        outputs = np.asarray(outputs).reshape(*ids.shape, -1)
        used = ids >= 0
        for number, shard in enumerate(self._shards):
            shard.outputs[new[number, used[number]]] = outputs[number, used[number]]
        self.computed += int(used.sum())
        return bool(np.isfinite(outputs).all())


_RESCORERS: weakref.WeakKeyDictionary[InferenceEngine, Rescorer] = weakref.WeakKeyDictionary()


def rescorer_for(engine: InferenceEngine) -> Rescorer | None:
    """Return the engine's rescorer with an empty cache, or None if the engine can't use one.

    It keeps the compiled programs of the engine's last search.
    """
    if not Rescorer.serves(engine):
        return None
    if engine not in _RESCORERS:
        _RESCORERS[engine] = Rescorer(weakref.proxy(engine))
    _RESCORERS[engine].clear_cache()
    return _RESCORERS[engine]


def _compile_extend(forward: ShardedForward, labels: Any) -> Any:
    """Return the program that computes new tokens after cached ones.

    It returns the head's outputs for all new tokens to every process, and then their keys and
    values. A judge's outputs are the logits of its `labels`.
    """

    def extend(weights: Weights, rows: _Rows, kept: dict[int, KeysAndValues]) -> Any:
        network: Network = bind(forward.network, weights)
        positions = rows.positions[:, -rows.ids.shape[1] :]
        ages = jnp.where(rows.mask, positions[..., None] - rows.positions[:, None], -1)
        context = Context(forward.execution, positions, None, rows.positions.shape[1], ages=ages)
        context = context._replace(texts=jnp.int32(rows.ids >= 0))
        pasts = jax.tree.map(lambda a: a.swapaxes(2, 3), {n: Past(*kv) for n, kv in kept.items()})
        hidden, added, _ = network.decoder(rows.ids.clip(0), context, pasts)
        outputs = network.scores(hidden, labels)
        return lax.all_gather(outputs, BATCH_AXES, tiled=True), added

    inputs = (forward.specs, ROWS, PER_DEVICE)
    return forward.compile(extend, inputs, (P(), PER_DEVICE), forward_only=True)
