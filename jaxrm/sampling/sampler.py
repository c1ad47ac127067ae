"""Continue token sequences on any mesh, from the longest prefix that was computed before."""

import collections
import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrm.data.example import Ints
from jaxrm.forest.batch import SideInputs
from jaxrm.forest.rows import ROW_MULTIPLE, round_up
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.sizes import row_class
from jaxrm.models.forward import ShardedForward
from jaxrm.parallel.runtime import Hardware
from jaxrm.sampling.prefix_index import NOWHERE, Prefix, PrefixIndex
from jaxrm.sampling.programs import Cached, Groups, Prompts, compile_decode, compile_prefill
from jaxrm.sampling.settings import Sampling
from jaxrm.sampling.table import Table

MOST_FED = 16
"""A prompt that lacks up to so many tokens in the cache may be fed them one at a time."""
MEMORY_SHARE = 16
"""Between batches, each of the two tables may keep one part in so many of a device's memory."""
USUAL_STEP = 64


class Prompt(NamedTuple):
    ids: Ints
    side_input: Ints | None = None
    """Padded to one length for all prompts, as in `Readouts`."""


class Order(NamedTuple):
    prompt: Prompt
    record: int
    """It seeds the draws, and chooses the data shard, so a record finds its own prefixes."""
    samples: int
    limit: int
    """The most tokens in a sample."""
    draw: int = 0


class Tokens(NamedTuple):
    ids: list[int]
    logprobs: list[float]


@dataclasses.dataclass
class _Group:
    """Some of an order's samples."""

    order: Order
    numbers: range
    results: list[Tokens]

    def __post_init__(self) -> None:
        ids, side = self.order.prompt
        self.ids: list[int] = ids.tolist()
        self.root = b"" if side is None else side.tobytes()


_Batch = list[list[_Group]]
"""For each data shard."""


class Sampler:
    def __init__(self, engine: InferenceEngine, end_ids: Collection[int]) -> None:
        self._engine, self._end_ids = engine, sorted(end_ids)
        self._programs: dict[Any, Any] = {}
        self._indexes: list[PrefixIndex] = []
        self.prefilled = self.fed = 0
        """How many tokens of prompts were computed whole, and in each sample's own row."""

    def sample(
        self,
        orders: Sequence[Order],
        sampling: Sampling,
        automaton: np.ndarray | None = None,
        *,
        logprobs: bool = False,
        keep: bool = False,
    ) -> list[list[Tokens]]:
        """Each sample runs up to and with its end token. `keep` caches it, to be continued."""
        forward = self._forward = self._engine.forward(max(len(o.prompt.ids) for o in orders))
        compiled = ("max_new_tokens", "temperature", "top_p", "top_k")
        settings = Sampling(**{name: getattr(sampling, name) for name in compiled})
        if (key := (forward, settings, logprobs)) not in self._programs:
            self._programs[key] = compile_decode(forward, settings, self._end_ids, logprobs)
            self._programs.setdefault(forward, compile_prefill(forward))
        most = max(order.samples for order in orders)
        rows = -(-sampling.batch_size // forward.shards)
        width = -(-most // -(-most // rows))
        results: list[list[Tokens]] = [[Tokens([], [])] * order.samples for order in orders]
        queues: _Batch = [[] for _ in range(forward.shards)]
        spread = len(orders) < forward.shards and not keep
        for order, own in zip(orders, results, strict=True):
            for part, start in enumerate(range(0, order.samples, width)):
                group = _Group(order, range(order.samples)[start : start + width], own)
                queues[(order.record + part * spread) % forward.shards].append(group)
        for queue in queues:  # A prompt then finds the cache of those that it is a prefix of.
            queue.sort(key=lambda group: -len(group.ids))
        size = min(rows // width, _power_of_two(max(map(len, queues))))
        self._reserve(queues, size, keep)
        for start in range(0, max(map(len, queues)), size):
            batch = [queue[start : start + size] for queue in queues]
            prefixes = self._prefill(batch, width)
            groups, cache = self._inputs(batch, prefixes, (size, width), sampling)
            drawn, added = self._programs[key](self._engine.weights, groups, cache, automaton)
            self._collect(batch, prefixes, (size, width), drawn, added if keep else None)
        return results

    def _reserve(self, queues: _Batch, size: int, keep: bool) -> None:
        """Room for a batch, and if memory allows, for this call, the one before and the next."""
        forward, longest = self._forward, max(len(q[0].ids) for q in queues if q)
        if not self._indexes:
            rows = self._prompts([q[:1] for q in queues], 1, _padded_length(longest))
            like = jax.eval_shape(self._programs[forward], self._engine.weights, rows)
            self._tokens = Table(forward, like.tokens, leading_axes=2)
            self._states = Table(forward, like.states, leading_axes=1)
            self._indexes = [PrefixIndex(bool(like.states)) for _ in queues]
        kept = max(sum(len(group.numbers) for group in queue) for queue in queues) * keep
        tokens = max(sum(len(group.ids) for group in queue) for queue in queues)
        step = min(max(group.order.limit for queue in queues for group in queue), USUAL_STEP)
        budget, calls = Hardware.of(forward.mesh).memory // MEMORY_SHARE, 3 if keep else 1
        self._tokens.reserve(size * longest, calls * (tokens + kept * step), budget)
        self._states.reserve(2 * size, calls * (max(map(len, queues)) + kept), budget)
        for index in self._indexes:
            index.tokens.resize(self._tokens.size)
            index.states.resize(self._states.size)

    def _prefill(self, batch: _Batch, width: int) -> list[list[Prefix]]:
        """What the cache holds of each prompt but its last token, once the missing are computed."""
        missing: _Batch = [[] for _ in batch]
        places: list[list[Prefix]] = [[] for _ in batch]
        for shard, (groups, index) in enumerate(zip(batch, self._indexes, strict=True)):
            index.tokens.next_batch()
            index.states.next_batch()
            for group in groups:  # Or an early prompt could evict a later one's prefix.
                index.longest(group.root, group.ids[:-1])
            for group in groups:
                lacking = len(group.ids) - len(index.longest(group.root, group.ids[:-1]).slots)
                if lacking > max(min(MOST_FED, len(group.ids) // (2 * width)), 1):
                    missing[shard].append(group)
                    places[shard].append(index.add(group.root, group.ids[:-1]))
                    self.prefilled += len(group.ids) - 1
        if any(missing):
            rows = _power_of_two(max(map(len, missing)))
            length = _padded_length(max(len(g[0].ids) for g in missing if g))
            prompts = self._prompts(missing, rows, length)
            self._write(self._programs[self._forward](self._engine.weights, prompts), places, rows)
        return [
            [index.longest(group.root, group.ids[:-1]) for group in groups]
            for groups, index in zip(batch, self._indexes, strict=True)
        ]

    def _prompts(self, batch: _Batch, rows: int, length: int) -> Prompts:
        ids: Any = _filled([[g.ids[:-1] for g in groups] for groups in batch], (rows, length), -1)
        lengths = (ids >= 0).sum(-1, np.int32)
        return self._send(Prompts(ids.clip(0), lengths, _side_inputs(batch, rows)))

    def _inputs(
        self,
        batch: _Batch,
        prefixes: list[list[Prefix]],
        shape: tuple[int, int],
        sampling: Sampling,
    ) -> tuple[Groups, Cached]:
        limits = np.zeros((len(batch), *shape), np.int32)
        keys, rest = np.zeros((*limits.shape, 2), np.uint32), collections.defaultdict(list)
        for shard, groups in enumerate(batch):
            for row, (group, prefix) in enumerate(zip(groups, prefixes[shard], strict=True)):
                order, own = group.order, (shard, row, slice(len(group.numbers)))
                limits[own] = order.limit
                keys[own] = [sampling.key(order.record, n, order.draw) for n in group.numbers]
                rest[shard].append(group.ids[len(prefix.slots) :])
                self.fed += len(rest[shard][-1])
        most = max(len(ids) for each in rest.values() for ids in each)
        fed = _filled(
            [rest[shard] for shard in range(len(batch))],
            (shape[0], 1 if most == 1 else max(most, MOST_FED)),
            -1,
        )
        length = row_class(max(MOST_FED, *(len(p.slots) for each in prefixes for p in each)))
        slots, states = _places(prefixes, shape[0], length)
        cached = (slots != NOWHERE).sum(-1, np.int32)
        fields = cached, fed, limits, keys, _side_inputs(batch, shape[0])
        cache = Cached(self._tokens.read(self._send(slots)), self._states.read(self._send(states)))
        return Groups(*self._send(fields)), cache

    def _collect(
        self,
        batch: _Batch,
        prefixes: list[list[Prefix]],
        shape: tuple[int, int],
        drawn: Any,
        added: Cached | None,
    ) -> None:
        tokens, logprobs = (np.asarray(a).reshape(len(batch), *shape, -1) for a in drawn)
        places = [[Prefix([], NOWHERE)] * (shape[0] * shape[1]) for _ in batch]
        for shard, groups in enumerate(batch):
            for row, group in enumerate(groups):
                for column, number in enumerate(group.numbers):
                    used = tokens[shard, row, column] >= 0
                    ids, own = (a[shard, row, column, used].tolist() for a in (tokens, logprobs))
                    group.results[number] = Tokens(ids, own)
                    if added is not None and ids[-1] not in self._end_ids:
                        slots, state = self._indexes[shard].add(group.root, group.ids + ids[:-1])
                        start = len(prefixes[shard][row].slots)
                        places[shard][row * shape[1] + column] = Prefix(slots[start:], state)
        if added is not None:
            self._write(added, places, shape[0] * shape[1])

    def _write(self, computed: Cached, places: list[list[Prefix]], rows: int) -> None:
        longest = max(len(place.slots) for each in places for place in each)
        length = max((a.shape[2] for a in jax.tree.leaves(computed.tokens)), default=longest)
        slots, states = _places(places, rows, length)
        self._tokens.write(self._send(slots), computed.tokens)
        self._states.write(self._send(states), computed.states)

    def _send(self, arrays: Any) -> Any:
        """From [shards, rows, ...] on every host."""
        forward: ShardedForward = self._forward
        own = jax.tree.map(lambda a: np.concatenate(a[forward.own_shards]), arrays)
        return forward.send(own)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _padded_length(longest: int) -> int:
    return round_up(longest, ROW_MULTIPLE if longest < 1024 else row_class(longest) // 8)


def _filled(rows: Sequence[Sequence[Sequence[int]]], shape: tuple[int, int], fill: int) -> Ints:
    array = np.full((len(rows), *shape), fill, np.int32)
    for of_shard, own in zip(array, rows, strict=True):
        for row, values in zip(of_shard, own, strict=False):
            row[: len(values)] = values
    return array


def _places(prefixes: list[list[Prefix]], rows: int, length: int) -> tuple[Ints, Ints]:
    slots = _filled([[p.slots for p in each] for each in prefixes], (rows, length), NOWHERE)
    states = _filled([[[p.state] for p in each] for each in prefixes], (rows, 1), NOWHERE)
    return slots, states[..., 0]


def _side_inputs(batch: _Batch, rows: int) -> SideInputs | None:
    if (first := next(g for groups in batch for g in groups).order.prompt.side_input) is None:
        return None
    ids: Any = np.tile(first, (len(batch), rows, 1, 1))
    for shard, groups in enumerate(batch):
        for row, group in enumerate(groups):
            ids[shard, row, 0] = group.order.prompt.side_input
    return SideInputs(ids, np.zeros((len(batch), rows, 1), np.int32))
