"""The sampler batches requests on any mesh, and continues each from its longest cached prefix."""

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
from jaxrm.sampling.cache import (
    MEMORY_DIVISOR,
    NO_SLOT,
    KVPool,
    PrefixCache,
    PrefixSlots,
    next_power_of_two,
    send_by_shard,
)
from jaxrm.sampling.policy import Prompt, Request
from jaxrm.sampling.programs import (
    Cache,
    Groups,
    PrefillInputs,
    cache_shapes,
    compile_decode,
    compile_prefill,
)
from jaxrm.sampling.settings import SamplingParams

logger = logging.getLogger(__name__)

MAX_FED_TOKENS = 16
"""A prompt with at most this many uncached tokens may skip prefill, and be fed to decode."""
FIRST_STEP_ROOM = 64
"""The tokens for which a step first gets KV-cache room. The room grows fourfold when it is full."""
MIN_SAMPLE_ROOM = 256
"""A whole sample's first room is its limit, quartered as long as this many tokens remain."""


class SampledTokens(NamedTuple):
    """These are the tokens of one sample, with their log-probabilities."""

    ids: list[int]
    logprobs: list[float]


@dataclasses.dataclass
class _Group:
    """A group is those samples of a request that are decoded together, and share its prompt."""

    request: Request
    numbers: range
    """The samples' indices in the request."""
    results: list[SampledTokens]
    """The results of the whole request, in which this group fills in its own."""

    def __post_init__(self) -> None:
        assert isinstance(self.request.prompt, Prompt)
        self.prompt = self.request.prompt
        self.ids: list[int] = self.prompt.ids.tolist()
        self.root = b"" if self.prompt.side_input is None else self.prompt.side_input.tobytes()


class _Shape(NamedTuple):
    """This is the shape of one data shard's part of a batch."""

    groups: int
    width: int
    """The number of samples in a group."""


_Batch = list[list[_Group]]
"""The groups of each data shard."""


class Sampler:
    """This samples token ids from a causal LM, and keeps a prefix cache between calls."""

    def __init__(self, engine: InferenceEngine, end_ids: Collection[int]) -> None:
        self._engine, self._end_ids = engine, sorted(end_ids)
        self._programs: dict[Any, Any] = {}
        self._prefix_caches: list[PrefixCache] = []
        self._overflow_shards: dict[int, list[int]] = {}
        """For each record, the data shards that took the groups that its first shard could not."""
        self._has_warned_of_size = False
        self.prefilled = self.fed = 0
        """How many prompt tokens were computed by prefill, and how many were fed to decode."""

    def sample(
        self,
        requests: Sequence[Request],
        sampling: SamplingParams,
        automaton: jax.Array | None = None,
        *,
        logprobs: bool = False,
        cache_outputs: bool = False,
    ) -> list[list[SampledTokens]]:
        """Return each request's samples, each of which includes its end token.

        Each request's prompt must be a `Prompt`. `automaton` is a `StopAutomaton`'s table.
        `cache_outputs` puts the samples into the prefix cache, so that a later call can continue
        them.
        """
        results = [[SampledTokens([], [])] * request.samples for request in requests]
        unsplit = [
            _Group(request, range(request.samples), samples)
            for request, samples in zip(requests, results, strict=True)
        ]
        self._forward = self._engine.forward(max(len(group.ids) for group in unsplit))
        if not self._prefix_caches:
            self._make_pools(unsplit[0])
        shape, spare = self._shape_that_fits(unsplit, sampling)
        parts = [
            _Group(whole.request, whole.numbers[start : start + shape.width], whole.results)
            for whole in unsplit
            for start in range(0, len(whole.numbers), shape.width)
        ]
        queues = self._assign_to_shards(parts, shape)
        self._reserve(queues, shape, cache_outputs, spare)
        for start in range(0, max(map(len, queues)), shape.groups):
            batch = [queue[start : start + shape.groups] for queue in queues]
            prefixes = self._prefill(batch, shape.width)
            inputs = self._decode_inputs(batch, prefixes, shape, sampling)
            drawn, added = self._decode(
                (*inputs, automaton), sampling, logprobs, by_steps=cache_outputs
            )
            self._collect(batch, prefixes, shape, drawn, added if cache_outputs else None)
        return results

    def _make_pools(self, example: _Group) -> None:
        forward = self._forward
        side_inputs = _side_inputs([[example]] * forward.shards, 1)
        like = cache_shapes(forward, 1, ROW_MULTIPLE, jax.tree.map(np.concatenate, side_inputs))
        self._kv_pool = KVPool(forward, like.tokens, leading_axes=2)
        self._state_pool = KVPool(forward, like.states, leading_axes=1)
        self._prefix_caches = [PrefixCache(bool(like.states)) for _ in range(forward.shards)]

    def _shape_that_fits(
        self, unsplit: list[_Group], sampling: SamplingParams
    ) -> tuple[_Shape, int]:
        """Return the requested batch shape, or a smaller one that fits, and the bytes left free."""
        forward = self._forward
        longest = max(len(group.ids) for group in unsplit)
        rows = requested_rows = -(-sampling.total_batch_size(forward.mesh.size) // forward.shards)
        device_bytes = Hardware.of(forward.mesh).memory
        usable = int(device_bytes * memory.USABLE)
        while True:
            shape = _shape([len(group.numbers) for group in unsplit], rows, forward.shards)
            need = self._bytes_needed(shape, longest, sampling.max_new_tokens)
            if need <= usable or shape == (1, 1):
                break
            rows = shape.groups * shape.width // 2
        if need > device_bytes:
            raise UserError(
                f"One sample of {sampling.max_new_tokens:,} tokens after a prompt of {longest:,} "
                f"needs about {need / 2**30:.1f} GiB on each device, which has "
                f"{device_bytes / 2**30:.1f}. Lower --max-new-tokens, or put more devices on tp "
                "with --mesh."
            )
        if rows < requested_rows and not self._has_warned_of_size:
            self._has_warned_of_size = True
            at_once = shape.groups * shape.width * forward.shards
            logger.info("Samples are drawn %d at a time, so that their cache fits.", at_once)
        return shape, usable - need

    def _bytes_needed(self, shape: _Shape, longest: int, new_tokens: int) -> int:
        """Estimate one device's peak memory. A cache is held twice while it is reshaped."""
        model = self._engine.definition
        dtype = self._forward.execution.dtype
        mesh = MeshShape.of(self._forward.mesh)
        rows = shape.groups * shape.width
        token_bytes, state_bytes = self._kv_pool.slot_bytes, self._state_pool.slot_bytes
        resident = memory.shard_bytes(model.param_specs.values(), mesh)
        if mesh.fsdp > 1:
            resident += memory.gathered_bytes(model, mesh, dtype)
        resident += token_bytes * max(self._kv_pool.size, shape.groups * longest)
        resident += state_bytes * max(self._state_pool.size, 2 * shape.groups)
        prompts = next_power_of_two(shape.groups) * _padded_length(longest)
        prefill = prompts * (token_bytes + memory.working_bytes(model, mesh, dtype))
        cached = shape.groups * row_class(longest) + rows * (new_tokens + MAX_FED_TOKENS)
        logits = 4 * model.spec.vocab
        decode = 2 * token_bytes * cached + rows * (2 * state_bytes + 3 * logits)
        return resident + max(prefill, decode)

    def _assign_to_shards(self, groups: list[_Group], shape: _Shape) -> _Batch:
        """Return each shard's queue. A group goes where its prompt is cached, if there is room."""
        queues: _Batch = [[] for _ in self._prefix_caches]
        per_shard = round_up(-(-len(groups) // len(queues)), shape.groups)

        def cached_tokens(group: _Group, shard: int) -> int:
            return len(self._prefix_caches[shard].match_prefix(group.root, group.ids).slots)

        def try_usual_shards(group: _Group) -> bool:
            """Queue the group on one of its record's shards. Return False if all are full."""
            record = group.request.record
            shards = [record % len(queues), *self._overflow_shards.get(record, ())]
            shards = [shard for shard in shards if len(queues[shard]) < per_shard]
            if len(shards) > 1:
                shards.sort(key=lambda shard: -cached_tokens(group, shard))
            if shards:
                queues[shards[0]].append(group)
            return bool(shards)

        left_over = [group for group in groups if not try_usual_shards(group)]
        for group in left_over:
            if not try_usual_shards(group):
                emptiest = min(range(len(queues)), key=lambda shard: len(queues[shard]))
                self._overflow_shards.setdefault(group.request.record, []).append(emptiest)
                queues[emptiest].append(group)
        for queue in queues:  # Longest first, so that a prefix finds a longer prompt's cache.
            queue.sort(key=lambda group: -len(group.ids))
        return queues

    def _reserve(self, queues: _Batch, shape: _Shape, cache_outputs: bool, spare: int) -> None:
        """Grow the pools for one batch, and if memory allows, for three calls like this one."""
        longest = max(len(queue[0].ids) for queue in queues if queue)
        samples = max(sum(len(group.numbers) for group in queue) for queue in queues)
        kept = samples if cache_outputs else 0
        tokens = max(sum(len(group.ids) for group in queue) for queue in queues)
        step = min(max(group.request.limit for queue in queues for group in queue), FIRST_STEP_ROOM)
        budget = min(Hardware.of(self._forward.mesh).memory // MEMORY_DIVISOR, spare // 2)
        calls = 3 if cache_outputs else 1
        self._kv_pool.reserve(shape.groups * longest, calls * (tokens + kept * step), budget)
        self._state_pool.reserve(2 * shape.groups, calls * (max(map(len, queues)) + kept), budget)
        for prefix_cache in self._prefix_caches:
            prefix_cache.tokens.resize(self._kv_pool.size)
            prefix_cache.states.resize(self._state_pool.size)

    def _decode(
        self, inputs: tuple[Any, ...], sampling: SamplingParams, logprobs: bool, by_steps: bool
    ) -> tuple[Any, Cache]:
        """Return the sampled tokens with their log-probabilities, and the cache that they add.

        Each new token attends to the whole room of the cache, so the room starts small and grows.
        """
        filters = SamplingParams(
            temperature=sampling.temperature, top_p=sampling.top_p, top_k=sampling.top_k
        )
        limit = sampling.max_new_tokens
        state = None
        room = min(FIRST_STEP_ROOM, limit) if by_steps else limit
        while room >= 4 * MIN_SAMPLE_ROOM:
            room = -(-room // 4)
        while True:
            key = (self._forward, filters, logprobs, room)
            if key not in self._programs:
                self._programs[key] = compile_decode(
                    self._forward, filters, self._end_ids, logprobs, room
                )
            (running, *drawn), state = self._programs[key](self._engine.weights, *inputs, state)
            if room == limit or not np.asarray(running).any():
                return drawn, state.new_cache
            room = min(4 * room, limit)

    def _prefill(self, batch: _Batch, width: int) -> list[list[PrefixSlots]]:
        """Prefill the prompts that need it, and return each prompt's cached prefix.

        A prompt's last token is always left for decode, which needs its logits.
        """
        missing: _Batch = [[] for _ in batch]
        destinations: list[list[PrefixSlots]] = [[] for _ in batch]
        for shard, groups in enumerate(batch):
            prefix_cache = self._prefix_caches[shard]
            prefix_cache.tokens.next_batch()
            prefix_cache.states.next_batch()
            for group in groups:  # Or an early prompt could evict a later one's prefix.
                prefix_cache.match_prefix(group.root, group.ids[:-1])
            for group in groups:
                prefix = prefix_cache.match_prefix(group.root, group.ids[:-1])
                uncached = len(group.ids) - len(prefix.slots)
                if uncached > max(min(MAX_FED_TOKENS, len(group.ids) // (2 * width)), 1):
                    missing[shard].append(group)
                    destinations[shard].append(prefix_cache.insert(group.root, group.ids[:-1]))
                    self.prefilled += len(group.ids) - 1
        if any(missing):
            rows = next_power_of_two(max(map(len, missing)))
            length = _padded_length(max(len(g[0].ids) for g in missing if g))
            prompts = self._prefill_inputs(missing, rows, length)
            if self._forward not in self._programs:
                self._programs[self._forward] = compile_prefill(self._forward)
            computed = self._programs[self._forward](self._engine.weights, prompts)
            self._write(computed, destinations, rows)
        return [
            [prefix_cache.match_prefix(group.root, group.ids[:-1]) for group in groups]
            for groups, prefix_cache in zip(batch, self._prefix_caches, strict=True)
        ]

    def _prefill_inputs(self, batch: _Batch, rows: int, length: int) -> PrefillInputs:
        ids: Any = _padded([[g.ids[:-1] for g in groups] for groups in batch], (rows, length), -1)
        lengths = (ids >= 0).sum(-1, np.int32)
        return self._send(PrefillInputs(ids.clip(0), lengths, _side_inputs(batch, rows)))

    def _decode_inputs(
        self,
        batch: _Batch,
        prefixes: list[list[PrefixSlots]],
        shape: _Shape,
        sampling: SamplingParams,
    ) -> tuple[Groups, Cache]:
        """Return a batch's inputs to decode, and the cache of its prompts, on the devices."""
        limits = np.zeros((len(batch), *shape), np.int32)
        stop_states = np.zeros(limits.shape[:2], np.int32)
        keys = np.zeros((*limits.shape, 2), np.uint32)
        rest = collections.defaultdict(list)
        for shard, groups in enumerate(batch):
            for row, (group, prefix) in enumerate(zip(groups, prefixes[shard], strict=True)):
                request = group.request
                samples = (shard, row, slice(len(group.numbers)))
                limits[samples] = request.limit
                keys[samples] = [
                    sampling.key(request.record, n, request.draw) for n in group.numbers
                ]
                stop_states[shard, row] = group.prompt.stop_state
                rest[shard].append(group.ids[len(prefix.slots) :])
                self.fed += len(rest[shard][-1])
        longest_rest = max(len(ids) for each in rest.values() for ids in each)
        fed = _padded(
            [rest[shard] for shard in range(len(batch))],
            (shape.groups, 1 if longest_rest == 1 else max(longest_rest, MAX_FED_TOKENS)),
            -1,
        )
        length = row_class(max(MAX_FED_TOKENS, *(len(p.slots) for each in prefixes for p in each)))
        slots, states = _slot_arrays(prefixes, shape.groups, length)
        cached = (slots != NO_SLOT).sum(-1, np.int32)
        fields = cached, fed, limits, keys, stop_states, _side_inputs(batch, shape.groups)
        cache = Cache(
            self._kv_pool.read(self._send(slots)), self._state_pool.read(self._send(states))
        )
        return Groups(*self._send(fields)), cache

    def _collect(
        self,
        batch: _Batch,
        prefixes: list[list[PrefixSlots]],
        shape: _Shape,
        drawn: Any,
        added: Cache | None,
    ) -> None:
        """Store a batch's results, and put the cache in `added`, if any, into the prefix cache."""
        tokens, logprobs = (np.asarray(a).reshape(len(batch), *shape, -1) for a in drawn)
        destinations = [[PrefixSlots([], NO_SLOT)] * (shape.groups * shape.width) for _ in batch]
        for shard, groups in enumerate(batch):
            for row, group in enumerate(groups):
                for column, number in enumerate(group.numbers):
                    used = tokens[shard, row, column] >= 0
                    ids = tokens[shard, row, column, used].tolist()
                    sample_logprobs = logprobs[shard, row, column, used].tolist()
                    group.results[number] = SampledTokens(ids, sample_logprobs)
                    if added is not None and ids[-1] not in self._end_ids:
                        text = group.ids + ids[:-1]
                        slots, state = self._prefix_caches[shard].insert(group.root, text)
                        start = len(prefixes[shard][row].slots)
                        sample_row = row * shape.width + column
                        destinations[shard][sample_row] = PrefixSlots(slots[start:], state)
        if added is not None:
            self._write(added, destinations, shape.groups * shape.width)

    def _write(self, computed: Cache, destinations: list[list[PrefixSlots]], rows: int) -> None:
        longest = max(len(prefix.slots) for each in destinations for prefix in each)
        length = max((a.shape[2] for a in jax.tree.leaves(computed.tokens)), default=longest)
        slots, states = _slot_arrays(destinations, rows, length)
        self._kv_pool.write(self._send(slots), computed.tokens)
        self._state_pool.write(self._send(states), computed.states)

    def _send(self, arrays: Any) -> Any:
        return send_by_shard(self._forward, arrays)


def _shape(samples: list[int], rows: int, shards: int) -> _Shape:
    """Choose a shape of at most `rows` rows, for requests with these numbers of `samples`.

    A small number of samples is spread over all shards.
    """
    most = max(samples)
    widest = min(rows, next_power_of_two(-(-sum(samples) // shards)))
    width = -(-most // -(-most // widest))
    groups = sum(-(-count // width) for count in samples)
    return _Shape(min(rows // width, next_power_of_two(-(-groups // shards))), width)


def _padded_length(longest: int) -> int:
    return round_up(longest, ROW_MULTIPLE if longest < 1024 else row_class(longest) // 8)


def _padded(rows: Sequence[Sequence[Sequence[int]]], shape: tuple[int, int], fill: int) -> Ints:
    """Stack each shard's ragged rows into one array of shape [shards, *shape]."""
    array = np.full((len(rows), *shape), fill, np.int32)
    for shard_array, shard_rows in zip(array, rows, strict=True):
        for row, values in zip(shard_array, shard_rows, strict=False):
            row[: len(values)] = values
    return array


def _slot_arrays(prefixes: list[list[PrefixSlots]], rows: int, length: int) -> tuple[Ints, Ints]:
    """Return the prefixes' token slots and state slots as arrays, padded with `NO_SLOT`."""
    slots = _padded([[p.slots for p in each] for each in prefixes], (rows, length), NO_SLOT)
    states = _padded([[[p.state] for p in each] for each in prefixes], (rows, 1), NO_SLOT)
    return slots, states[..., 0]


def _side_inputs(batch: _Batch, rows: int) -> SideInputs | None:
    if (first := next(g for groups in batch for g in groups).prompt.side_input) is None:
        return None
    ids: Any = np.tile(first, (len(batch), rows, 1, 1))
    for shard, groups in enumerate(batch):
        for row, group in enumerate(groups):
            ids[shard, row, 0] = group.prompt.side_input
    return SideInputs(ids, np.zeros((len(batch), rows, 1), np.int32))
