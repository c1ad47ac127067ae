"""Sampling's two programs: one computes prompts, and one continues them a token at a time."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxrm.forest.batch import SideInputs
from jaxrm.models.context import Context
from jaxrm.models.forward import ROWS, ShardedForward, Weights
from jaxrm.models.kv_cache import KeysAndValues, KVCache
from jaxrm.models.network import Network
from jaxrm.nn.weight import bind, param_specs_of
from jaxrm.parallel.sharding import AXES, BATCH_AXES, HEAD_AXES
from jaxrm.sampling.settings import Sampling
from jaxrm.sampling.stops import MATCHED
from jaxrm.sampling.tokens import pick

PER_DEVICE = P(AXES)
"""For caches, which stay on the device that made them."""


class Cached(NamedTuple):
    """Each has an entry for each stack of layers of its kind."""

    tokens: dict[int, KeysAndValues]
    """[layers, rows, length, kv_heads, head_dim]"""
    states: dict[int, Any]
    """[layers, rows, ...]"""

    @classmethod
    def of(cls, entries: dict[int, Any]) -> "Cached":
        tokens = {n: entry for n, entry in entries.items() if isinstance(entry, KeysAndValues)}
        return cls(tokens, {n: entry for n, entry in entries.items() if n not in tokens})


class Prompts(NamedTuple):
    ids: Int[Array, "rows length"]
    lengths: Int[Array, " rows"]
    side_inputs: SideInputs | None


class Groups(NamedTuple):
    """A group is a prompt and its samples, each of which is a row."""

    cached: Int[Array, " groups"]
    """How many of the prompt's tokens are in the cache."""
    rest: Int[Array, "groups most"]
    """The others, at least one, and then -1. They are fed in before anything is drawn."""
    limits: Int[Array, "groups samples"]
    """The most tokens to draw; 0 for padding."""
    keys: UInt32[Array, "groups samples 2"]
    stop_states: Int[Array, " groups"]
    side_inputs: SideInputs | None


class Progress(NamedTuple):
    """Of rows that are being continued. It stays on their devices."""

    going: Bool[Array, " rows"]
    stop_states: Int[Array, " rows"]
    tokens: Int[Array, "rows turns"]
    """-1 where none is drawn."""
    logprobs: Float[Array, "rows turns"]
    own: Cached
    """What the rows have added to their prompts."""


def compile_prefill(forward: ShardedForward) -> Any:
    def prefill(weights: Weights, rows: Prompts) -> Cached:
        network: Network = bind(forward.network, weights)
        slots, ends = jnp.arange(rows.ids.shape[1]), rows.lengths[:, None]
        # As in training, a padding slot is a tree of one node.
        places, subtree_end = jnp.where(slots < ends, slots, 0), jnp.maximum(ends, slots + 1)
        hook = network.hook(rows.side_inputs, forward.execution)
        context = Context(forward.execution, places, subtree_end, len(slots), hook)
        context = context._replace(texts=jnp.int32(slots < ends))
        return Cached.of(network.decoder(rows.ids, context).cache)

    return forward.compile(prefill, (forward.specs, ROWS), PER_DEVICE, forward_only=True)


def cache_shapes(
    forward: ShardedForward, rows: int, length: int, side_inputs: Any = None
) -> Cached:
    """Of the prefill of so many rows on each data shard. Nothing is compiled or allocated."""
    weights = {
        name: slot.abstract(forward.mesh) for name, slot in param_specs_of(forward.network).items()
    }
    ids: Any = jax.ShapeDtypeStruct((rows * forward.shards, length), jnp.int32)
    lengths: Any = jax.ShapeDtypeStruct(ids.shape[:1], jnp.int32)
    return jax.eval_shape(compile_prefill(forward), weights, Prompts(ids, lengths, side_inputs))


def compile_decode(
    forward: ShardedForward,
    sampling: Sampling,
    end_ids: Sequence[int],
    with_logprobs: bool,
    room: int,
) -> Any:
    """Draws until every row has ended or has `room` tokens, from the start or from a `Progress`.

    Gives all rows' `going`, `tokens` and `logprobs` to every process, and then the `Progress`.
    """

    def decode(
        weights: Weights,
        groups: Groups,
        cache: Cached,
        automaton: Array | None,
        before: Progress | None,
    ) -> Any:
        network: Network = bind(forward.network, weights)
        decoder, execution = network.decoder, forward.execution
        table = decoder.gathered_table(execution.dtype)
        samples, limits = groups.limits.shape[1], groups.limits.ravel()
        rows, turns = len(limits), groups.rest.shape[1] - 1 + room
        start, rest = _each_row((groups.cached[:, None], groups.rest), samples)
        first_draw = (rest >= 0).sum(1) - 1
        shared = _heads_first(cache).tokens
        longest = max((a.shape[3] for a in jax.tree.leaves(shared)), default=0) + turns
        hook = network.hook(_each_row(groups.side_inputs, samples), execution)
        context = Context(execution, start, None, longest, hook, prompt_lengths=start)

        def one_token(carried: tuple[Array, Progress]) -> tuple[Array, Progress]:
            turn, (going, stop_states, tokens, logprobs, own) = carried
            given = rest[:, jnp.minimum(turn, rest.shape[1] - 1)]
            last = jnp.where(turn <= first_draw, given, tokens[:, turn - 1])[:, None]
            caches = {n: KVCache(shared[n], own.tokens[n]) for n in shared} | own.states
            hidden, entries, _ = decoder(last, context._replace(positions=start + turn), caches)
            logits = lax.all_gather(table.logits(hidden[:, 0]), HEAD_AXES, axis=1, tiled=True)
            logits, number = logits[:, : table.size], turn - first_draw
            drawn = jax.vmap(functools.partial(pick, sampling))(
                number, logits, groups.keys.reshape(rows, 2)
            )
            draws = going & (number >= 0)
            if with_logprobs:
                chosen = jax.nn.log_softmax(logits)[jnp.arange(rows), drawn]
                logprobs = logprobs.at[:, turn].set(chosen)
            if automaton is not None:
                stop_states = jnp.where(draws, automaton[drawn, stop_states], stop_states)
            ends = jnp.isin(drawn, jnp.array(end_ids, jnp.int32)) | (stop_states == MATCHED)
            return turn + 1, Progress(
                going & ~(draws & (ends | (number + 1 >= limits))),
                stop_states,
                tokens.at[:, turn].set(jnp.where(draws, drawn, -1)),
                logprobs,
                _extended(own, Cached.of(entries), turn, going),
            )

        def goes_on(carried: tuple[Array, Progress]) -> Array:
            turn, progress = carried
            return (turn < turns) & (lax.psum(progress.going.sum(), BATCH_AXES) > 0)

        before = before or _at_start(groups, cache)
        carried = jnp.int32(before.tokens.shape[1]), _with_room(before, turns)
        _, after = lax.while_loop(goes_on, one_token, carried)
        results = (after.going, after.tokens, after.logprobs)
        results = lax.all_gather(results, BATCH_AXES, tiled=True)
        return results, after._replace(own=_heads_first(after.own))

    inputs = (forward.specs, ROWS, PER_DEVICE, P(), PER_DEVICE)
    return forward.compile(decode, inputs, (P(), PER_DEVICE), forward_only=True)


def _each_row(of_groups: Any, samples: int, axis: int = 0) -> Any:
    return jax.tree.map(lambda a: jnp.repeat(a, samples, axis), of_groups)


def _heads_first(cache: Cached) -> Cached:
    """From the order of a table to that of `KVCache`, or back."""
    return cache._replace(tokens=jax.tree.map(lambda a: a.swapaxes(2, 3), cache.tokens))


def _at_start(groups: Groups, cache: Cached) -> Progress:
    """With no turn taken, and room for none."""
    rows, samples = groups.limits.size, groups.limits.shape[1]
    empty = cache._replace(tokens=jax.tree.map(lambda a: a[:, :, :0], cache.tokens))
    return Progress(
        groups.limits.ravel() > 0,
        _each_row(groups.stop_states, samples).astype(jnp.int16),
        jnp.zeros((rows, 0), jnp.int32),
        jnp.zeros((rows, 0)),
        _each_row(empty, samples, axis=1),
    )


def _with_room(progress: Progress, turns: int) -> Progress:
    def longer(a: Array, axis: int, fill: int = 0) -> Array:
        padding = [(0, turns - a.shape[axis] if i == axis else 0) for i in range(a.ndim)]
        return jnp.pad(a, padding, constant_values=fill)

    own = _heads_first(progress.own)
    return progress._replace(
        tokens=longer(progress.tokens, 1, fill=-1),
        logprobs=longer(progress.logprobs, 1),
        own=own._replace(tokens=jax.tree.map(lambda a: longer(a, 3), own.tokens)),
    )


def _extended(own: Cached, new: Cached, turn: Array, going: Array) -> Cached:
    """A row that has ended keeps its last state."""

    def appended(old: Array, one: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(old, one.swapaxes(2, 3), turn, axis=3)

    def advanced(old: Array, one: Array) -> Array:
        return jnp.where(going.reshape(-1, *[1] * (old.ndim - 2)), one, old)

    return Cached(
        jax.tree.map(appended, own.tokens, new.tokens),
        jax.tree.map(advanced, own.states, new.states),
    )
