"""Continue token sequences on any mesh, from the longest prefix that was computed before."""

import collections
import dataclasses
import logging
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrm.data.example import Ints
from jaxrm.errors import UserError
from jaxrm.forest.batch import SideInputs
from jaxrm.forest.rows import ROW_MULTIPLE, round_up
from jaxrm.inference.engine import InferenceEngine
from jaxrm.parallel.runtime import Hardware
from jaxrm.parallel.sharding import MeshShape
from jaxrm.planning import memory
from jaxrm.planning.sizes import row_class
from jaxrm.sampling.cache import MEMORY_SHARE, NOWHERE, Prefix, PrefixIndex, Table, send_by_shard
from jaxrm.sampling.policy import Prompt, Request
from jaxrm.sampling.programs import (
    Cached,
    Groups,
    Prompts,
    cache_shapes,
    compile_decode,
    compile_prefill,
)
from jaxrm.sampling.settings import Sampling

logger = logging.getLogger(__name__)

MOST_FED = 16
"""A prompt that lacks up to so many tokens in the cache may be fed them one at a time."""
USUAL_STEP = 64
"""A step first gets room for so many tokens, and four times as much whenever that runs out."""
USUAL_SAMPLE = 256
"""A whole sample's limit is quartered for its first room, as long as so many tokens are left."""


class Drawn(NamedTuple):
    ids: list[int]
    logprobs: list[float]


@dataclasses.dataclass
class _Group:
    """Some of a request's samples."""

    request: Request
    numbers: range
    results: list[Drawn]

    def __post_init__(self) -> None:
        assert isinstance(self.request.prompt, Prompt)
        self.prompt = self.request.prompt
        self.ids: list[int] = self.prompt.ids.tolist()
        self.root = b"" if self.prompt.side_input is None else self.prompt.side_input.tobytes()


class _Shape(NamedTuple):
    """Of one data shard's part of a batch."""

    groups: int
    width: int
    """The samples in a group."""


_Batch = list[list[_Group]]
"""For each data shard."""


class Sampler:
    def __init__(self, engine: InferenceEngine, end_ids: Collection[int]) -> None:
        self._engine, self._end_ids = engine, sorted(end_ids)
        self._programs: dict[Any, Any] = {}
        self._indexes: list[PrefixIndex] = []
        self._further_homes: dict[int, list[int]] = {}
        """By record: the data shards that took what its first one had no room for."""
        self._has_shrunk = False
        self.prefilled = self.fed = 0
        """How many tokens of prompts were computed whole, and in each sample's own row."""

    def sample(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        automaton: jax.Array | None = None,
        *,
        logprobs: bool = False,
        keep: bool = False,
    ) -> list[list[Drawn]]:
        """Each sample runs up to and with its end token. `keep` caches it, to be continued.

        Each request's prompt is a `Prompt`, and `automaton` is an `Automaton`'s table.
        """
        results = [[Drawn([], [])] * request.samples for request in requests]
        wholes = [
            _Group(r, range(r.samples), own) for r, own in zip(requests, results, strict=True)
        ]
        self._forward = self._engine.forward(max(len(group.ids) for group in wholes))
        if not self._indexes:
            self._make_tables(wholes[0])
        shape, spare = self._shape_that_fits(wholes, sampling)
        parts = [
            _Group(whole.request, whole.numbers[start : start + shape.width], whole.results)
            for whole in wholes
            for start in range(0, len(whole.numbers), shape.width)
        ]
        queues = self._queues(parts, shape)
        self._reserve(queues, shape, keep, spare)
        for start in range(0, max(map(len, queues)), shape.groups):
            batch = [queue[start : start + shape.groups] for queue in queues]
            prefixes = self._prefill(batch, shape.width)
            inputs = self._inputs(batch, prefixes, shape, sampling)
            drawn, added = self._decode((*inputs, automaton), sampling, logprobs, in_steps=keep)
            self._collect(batch, prefixes, shape, drawn, added if keep else None)
        return results

    def _make_tables(self, example: _Group) -> None:
        forward = self._forward
        side_inputs = _side_inputs([[example]] * forward.shards, 1)
        like = cache_shapes(forward, 1, ROW_MULTIPLE, jax.tree.map(np.concatenate, side_inputs))
        self._tokens = Table(forward, like.tokens, leading_axes=2)
        self._states = Table(forward, like.states, leading_axes=1)
        self._indexes = [PrefixIndex(bool(like.states)) for _ in range(forward.shards)]

    def _shape_that_fits(self, wholes: list[_Group], sampling: Sampling) -> tuple[_Shape, int]:
        """The batch that was asked for, or a smaller one; and the bytes that it leaves."""
        forward, longest = self._forward, max(len(group.ids) for group in wholes)
        rows = asked = -(-sampling.batch_for(forward.mesh.size) // forward.shards)
        whole = Hardware.of(forward.mesh).memory
        usable = int(whole * memory.USABLE)
        while True:
            shape = _shape([len(group.numbers) for group in wholes], rows, forward.shards)
            need = self._bytes_needed(shape, longest, sampling.max_new_tokens)
            if need <= usable or shape == (1, 1):
                break
            rows = shape.groups * shape.width // 2
        if need > whole:
            raise UserError(
                f"One sample of {sampling.max_new_tokens:,} tokens after a prompt of {longest:,} "
                f"needs about {need / 2**30:.1f} GiB on each device, which has "
                f"{whole / 2**30:.1f}. Lower --max-new-tokens, or put more devices on tp with "
                "--mesh."
            )
        if rows < asked and not self._has_shrunk:
            self._has_shrunk = True
            at_once = shape.groups * shape.width * forward.shards
            logger.info("Samples are drawn %d at a time, so that their cache fits.", at_once)
        return shape, usable - need

    def _bytes_needed(self, shape: _Shape, longest: int, new: int) -> int:
        """On one device. A cache is held twice while it changes its order or its length."""
        model, dtype = self._engine.model, self._forward.execution.dtype
        mesh, rows = MeshShape.of(self._forward.mesh), shape.groups * shape.width
        token, state = self._tokens.cell_bytes, self._states.cell_bytes
        held = memory.shard_bytes(model.param_specs.values(), mesh)
        if mesh.fsdp > 1:
            held += memory.gathered_bytes(model, mesh, dtype)
        held += token * max(self._tokens.size, shape.groups * longest)
        held += state * max(self._states.size, 2 * shape.groups)
        prompts = _power_of_two(shape.groups) * _padded_length(longest)
        prefill = prompts * (token + memory.working_bytes(model, mesh, dtype))
        cached = shape.groups * row_class(longest) + rows * (new + MOST_FED)
        logits = 4 * model.spec.vocab
        return held + max(prefill, 2 * token * cached + rows * (2 * state + 3 * logits))

    def _queues(self, groups: list[_Group], shape: _Shape) -> _Batch:
        """A group goes where most of its prompt is cached, unless that shard has its share."""
        queues: _Batch = [[] for _ in self._indexes]
        share = round_up(-(-len(groups) // len(queues)), shape.groups)

        def place_at_home(group: _Group) -> bool:
            record = group.request.record
            homes = [record % len(queues), *self._further_homes.get(record, ())]
            homes = [shard for shard in homes if len(queues[shard]) < share]
            if len(homes) > 1:
                homes.sort(
                    key=lambda s: -len(self._indexes[s].longest(group.root, group.ids).cells)
                )
            if homes:
                queues[homes[0]].append(group)
            return bool(homes)

        left_over = [group for group in groups if not place_at_home(group)]
        for group in left_over:
            if not place_at_home(group):
                emptiest = min(range(len(queues)), key=lambda shard: len(queues[shard]))
                self._further_homes.setdefault(group.request.record, []).append(emptiest)
                queues[emptiest].append(group)
        for queue in queues:  # A prompt then finds the cache of those that it is a prefix of.
            queue.sort(key=lambda group: -len(group.ids))
        return queues

    def _reserve(self, queues: _Batch, shape: _Shape, keep: bool, spare: int) -> None:
        """Room for a batch, and if memory allows, for this call, the one before and the next."""
        longest = max(len(queue[0].ids) for queue in queues if queue)
        kept = max(sum(len(group.numbers) for group in queue) for queue in queues) * keep
        tokens = max(sum(len(group.ids) for group in queue) for queue in queues)
        step = min(max(group.request.limit for queue in queues for group in queue), USUAL_STEP)
        budget = min(Hardware.of(self._forward.mesh).memory // MEMORY_SHARE, spare // 2)
        calls = 3 if keep else 1
        self._tokens.reserve(shape.groups * longest, calls * (tokens + kept * step), budget)
        self._states.reserve(2 * shape.groups, calls * (max(map(len, queues)) + kept), budget)
        for index in self._indexes:
            index.tokens.resize(self._tokens.size)
            index.states.resize(self._states.size)

    def _decode(
        self, inputs: tuple[Any, ...], sampling: Sampling, logprobs: bool, in_steps: bool
    ) -> tuple[Any, Cached]:
        """The tokens and their log-probabilities, and their cache. A token reads all its room."""
        filters = Sampling(
            temperature=sampling.temperature, top_p=sampling.top_p, top_k=sampling.top_k
        )
        most, progress = sampling.max_new_tokens, None
        room = min(USUAL_STEP, most) if in_steps else most
        while room >= 4 * USUAL_SAMPLE:
            room = -(-room // 4)
        while True:
            key = (self._forward, filters, logprobs, room)
            if key not in self._programs:
                self._programs[key] = compile_decode(
                    self._forward, filters, self._end_ids, logprobs, room
                )
            (going, *drawn), progress = self._programs[key](self._engine.weights, *inputs, progress)
            if room == most or not np.asarray(going).any():
                return drawn, progress.own
            room = min(4 * room, most)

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
                lacking = len(group.ids) - len(index.longest(group.root, group.ids[:-1]).cells)
                if lacking > max(min(MOST_FED, len(group.ids) // (2 * width)), 1):
                    missing[shard].append(group)
                    places[shard].append(index.add(group.root, group.ids[:-1]))
                    self.prefilled += len(group.ids) - 1
        if any(missing):
            rows = _power_of_two(max(map(len, missing)))
            length = _padded_length(max(len(g[0].ids) for g in missing if g))
            prompts = self._prompts(missing, rows, length)
            if self._forward not in self._programs:
                self._programs[self._forward] = compile_prefill(self._forward)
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
        shape: _Shape,
        sampling: Sampling,
    ) -> tuple[Groups, Cached]:
        limits = np.zeros((len(batch), *shape), np.int32)
        stop_states = np.zeros(limits.shape[:2], np.int32)
        keys, rest = np.zeros((*limits.shape, 2), np.uint32), collections.defaultdict(list)
        for shard, groups in enumerate(batch):
            for row, (group, prefix) in enumerate(zip(groups, prefixes[shard], strict=True)):
                request, own = group.request, (shard, row, slice(len(group.numbers)))
                limits[own] = request.limit
                keys[own] = [sampling.key(request.record, n, request.draw) for n in group.numbers]
                stop_states[shard, row] = group.prompt.stop_state
                rest[shard].append(group.ids[len(prefix.cells) :])
                self.fed += len(rest[shard][-1])
        most = max(len(ids) for each in rest.values() for ids in each)
        fed = _filled(
            [rest[shard] for shard in range(len(batch))],
            (shape.groups, 1 if most == 1 else max(most, MOST_FED)),
            -1,
        )
        length = row_class(max(MOST_FED, *(len(p.cells) for each in prefixes for p in each)))
        cells, states = _places(prefixes, shape.groups, length)
        cached = (cells != NOWHERE).sum(-1, np.int32)
        fields = cached, fed, limits, keys, stop_states, _side_inputs(batch, shape.groups)
        cache = Cached(self._tokens.read(self._send(cells)), self._states.read(self._send(states)))
        return Groups(*self._send(fields)), cache

    def _collect(
        self,
        batch: _Batch,
        prefixes: list[list[Prefix]],
        shape: _Shape,
        drawn: Any,
        added: Cached | None,
    ) -> None:
        tokens, logprobs = (np.asarray(a).reshape(len(batch), *shape, -1) for a in drawn)
        places = [[Prefix([], NOWHERE)] * (shape.groups * shape.width) for _ in batch]
        for shard, groups in enumerate(batch):
            for row, group in enumerate(groups):
                for column, number in enumerate(group.numbers):
                    used = tokens[shard, row, column] >= 0
                    ids, own = (a[shard, row, column, used].tolist() for a in (tokens, logprobs))
                    group.results[number] = Drawn(ids, own)
                    if added is not None and ids[-1] not in self._end_ids:
                        cells, state = self._indexes[shard].add(group.root, group.ids + ids[:-1])
                        start = len(prefixes[shard][row].cells)
                        places[shard][row * shape.width + column] = Prefix(cells[start:], state)
        if added is not None:
            self._write(added, places, shape.groups * shape.width)

    def _write(self, computed: Cached, places: list[list[Prefix]], rows: int) -> None:
        longest = max(len(place.cells) for each in places for place in each)
        length = max((a.shape[2] for a in jax.tree.leaves(computed.tokens)), default=longest)
        cells, states = _places(places, rows, length)
        self._tokens.write(self._send(cells), computed.tokens)
        self._states.write(self._send(states), computed.states)

    def _send(self, arrays: Any) -> Any:
        return send_by_shard(self._forward, arrays)


def _shape(samples: list[int], rows: int, shards: int) -> _Shape:
    """For requests of so many `samples`, of up to `rows` rows. Few are spread over all shards."""
    most = max(samples)
    widest = min(rows, _power_of_two(-(-sum(samples) // shards)))
    width = -(-most // -(-most // widest))
    groups = sum(-(-count // width) for count in samples)
    return _Shape(min(rows // width, _power_of_two(-(-groups // shards))), width)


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
    cells = _filled([[p.cells for p in each] for each in prefixes], (rows, length), NOWHERE)
    states = _filled([[[p.state] for p in each] for each in prefixes], (rows, 1), NOWHERE)
    return cells, states[..., 0]


def _side_inputs(batch: _Batch, rows: int) -> SideInputs | None:
    if (first := next(g for groups in batch for g in groups).prompt.side_input) is None:
        return None
    ids: Any = np.tile(first, (len(batch), rows, 1, 1))
    for shard, groups in enumerate(batch):
        for row, group in enumerate(groups):
            ids[shard, row, 0] = group.prompt.side_input
    return SideInputs(ids, np.zeros((len(batch), rows, 1), np.int32))
