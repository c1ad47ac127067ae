"""The sampler has two programs: prefill computes prompts, and decode adds a token at a time."""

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
from jaxrm.sampling.settings import SamplingParams
from jaxrm.sampling.stops import MATCHED
from jaxrm.sampling.tokens import pick

PER_DEVICE = P(AXES)
"""The sharding of caches, which stay on the device that made them."""


class Cache(NamedTuple):
    """This is a model's cache, with an entry for each stack of layers."""

    tokens: dict[int, KeysAndValues]
    """Attention's keys and values, of shape [layers, rows, length, kv_heads, head_dim]."""
    states: dict[int, Any]
    """The delta nets' states, of shape [layers, rows, ...]."""

    @classmethod
    def of(cls, entries: dict[int, Any]) -> "Cache":
        """Split the decoder's cache entries by their kind."""
        tokens = {n: entry for n, entry in entries.items() if isinstance(entry, KeysAndValues)}
        return cls(tokens, {n: entry for n, entry in entries.items() if n not in tokens})


class PrefillInputs(NamedTuple):
    """These are the prompts of a prefill, one in each row and padded on the right."""

    ids: Int[Array, "rows length"]
    lengths: Int[Array, " rows"]
    side_inputs: SideInputs | None


class Groups(NamedTuple):
    """These are decode's inputs. A group is a prompt and its samples, each in its own row."""

    cached: Int[Array, " groups"]
    """How many of the prompt's tokens are in the cache."""
    rest: Int[Array, "groups most"]
    """The prompt's other tokens (at least one), padded with -1. Decode feeds them in first."""
    limits: Int[Array, "groups samples"]
    """The most tokens that each sample may have. It is 0 for padding."""
    keys: UInt32[Array, "groups samples 2"]
    """Each sample's random key."""
    stop_states: Int[Array, " groups"]
    side_inputs: SideInputs | None


class DecodeState(NamedTuple):
    """This is the state of the decode loop for each row. It stays on the devices."""

    running: Bool[Array, " rows"]
    stop_states: Int[Array, " rows"]
    tokens: Int[Array, "rows iterations"]
    """The token that each iteration sampled, or -1 if it sampled none."""
    logprobs: Float[Array, "rows iterations"]
    new_cache: Cache
    """The cache of the tokens that each row has added to its prompt."""


def compile_prefill(forward: ShardedForward) -> Any:
    """Return the program that computes the cache of a batch of prompts."""

    def prefill(weights: Weights, rows: PrefillInputs) -> Cache:
        network: Network = bind(forward.network, weights)
        slots = jnp.arange(rows.ids.shape[1])
        ends = rows.lengths[:, None]
        # As in training, a padding slot is a tree of one node.
        positions = jnp.where(slots < ends, slots, 0)
        subtree_end = jnp.maximum(ends, slots + 1)
        hook = network.hook(rows.side_inputs, forward.execution)
        context = Context(forward.execution, positions, subtree_end, len(slots), hook)
        context = context._replace(texts=jnp.int32(slots < ends))
        return Cache.of(network.decoder(rows.ids, context).cache)

    return forward.compile(prefill, (forward.specs, ROWS), PER_DEVICE, forward_only=True)


def cache_shapes(forward: ShardedForward, rows: int, length: int, side_inputs: Any = None) -> Cache:
    """Return the shapes of a prefill's cache, for `rows` rows on each data shard."""
    weights = {
        name: spec.abstract(forward.mesh) for name, spec in param_specs_of(forward.network).items()
    }
    ids: Any = jax.ShapeDtypeStruct((rows * forward.shards, length), jnp.int32)
    lengths: Any = jax.ShapeDtypeStruct(ids.shape[:1], jnp.int32)
    return jax.eval_shape(
        compile_prefill(forward), weights, PrefillInputs(ids, lengths, side_inputs)
    )


def compile_decode(
    forward: ShardedForward,
    sampling: SamplingParams,
    end_ids: Sequence[int],
    with_logprobs: bool,
    room: int,
) -> Any:
    """Return the program that samples until every row has ended or has `room` new tokens.

    The program starts from the prompts, or from the `DecodeState` of a call with less room. It
    returns all rows' `running`, `tokens` and `logprobs` to every process, and then the
    `DecodeState`.
    """

    def decode(
        weights: Weights,
        groups: Groups,
        cache: Cache,
        automaton: Array | None,
        state: DecodeState | None,
    ) -> Any:
        network: Network = bind(forward.network, weights)
        decoder, execution = network.decoder, forward.execution
        embedding = decoder.gathered_table(execution.dtype)
        samples = groups.limits.shape[1]
        limits = groups.limits.ravel()
        rows = len(limits)
        iterations = groups.rest.shape[1] - 1 + room
        start, rest = _repeat_for_samples((groups.cached[:, None], groups.rest), samples)
        first_sampled = (rest >= 0).sum(1) - 1
        prompt_cache = _swap_head_axis(cache).tokens
        longest = max((a.shape[3] for a in jax.tree.leaves(prompt_cache)), default=0) + iterations
        hook = network.hook(_repeat_for_samples(groups.side_inputs, samples), execution)
        context = Context(execution, start, None, longest, hook, prompt_lengths=start)

        def decode_one_token(carry: tuple[Array, DecodeState]) -> tuple[Array, DecodeState]:
            iteration, (running, stop_states, tokens, logprobs, new_cache) = carry
            fed = rest[:, jnp.minimum(iteration, rest.shape[1] - 1)]
            last = jnp.where(iteration <= first_sampled, fed, tokens[:, iteration - 1])[:, None]
            kv_caches = {n: KVCache(prompt_cache[n], new_cache.tokens[n]) for n in prompt_cache}
            caches = kv_caches | new_cache.states
            hidden, entries, _ = decoder(
                last, context._replace(positions=start + iteration), caches
            )
            logits = lax.all_gather(embedding.logits(hidden[:, 0]), HEAD_AXES, axis=1, tiled=True)
            logits = logits[:, : embedding.size]
            sample_index = iteration - first_sampled  # It is negative while the prompt is fed.
            drawn = jax.vmap(functools.partial(pick, sampling))(
                sample_index, logits, groups.keys.reshape(rows, 2)
            )
            is_sampling = running & (sample_index >= 0)
            if with_logprobs:
                chosen = jax.nn.log_softmax(logits)[jnp.arange(rows), drawn]
                logprobs = logprobs.at[:, iteration].set(chosen)
            if automaton is not None:
                stop_states = jnp.where(is_sampling, automaton[drawn, stop_states], stop_states)
            ends = jnp.isin(drawn, jnp.array(end_ids, jnp.int32)) | (stop_states == MATCHED)
            return iteration + 1, DecodeState(
                running & ~(is_sampling & (ends | (sample_index + 1 >= limits))),
                stop_states,
                tokens.at[:, iteration].set(jnp.where(is_sampling, drawn, -1)),
                logprobs,
                _append_to_cache(new_cache, Cache.of(entries), iteration, running),
            )

        def should_continue(carry: tuple[Array, DecodeState]) -> Array:
            iteration, current = carry
            return (iteration < iterations) & (lax.psum(current.running.sum(), BATCH_AXES) > 0)

        state = state or _initial_state(groups, cache)
        carry = jnp.int32(state.tokens.shape[1]), _with_room(state, iterations)
        _, final = lax.while_loop(should_continue, decode_one_token, carry)
        results = (final.running, final.tokens, final.logprobs)
        results = lax.all_gather(results, BATCH_AXES, tiled=True)
        return results, final._replace(new_cache=_swap_head_axis(final.new_cache))

    inputs = (forward.specs, ROWS, PER_DEVICE, P(), PER_DEVICE)
    return forward.compile(decode, inputs, (P(), PER_DEVICE), forward_only=True)


def _repeat_for_samples(group_arrays: Any, samples: int, axis: int = 0) -> Any:
    return jax.tree.map(lambda a: jnp.repeat(a, samples, axis), group_arrays)


def _swap_head_axis(cache: Cache) -> Cache:
    """Swap the token and head axes, from a KV pool's layout to that of `KVCache`, or back."""
    return cache._replace(tokens=jax.tree.map(lambda a: a.swapaxes(2, 3), cache.tokens))


def _initial_state(groups: Groups, cache: Cache) -> DecodeState:
    """Return the state before the first iteration, with room for no tokens."""
    rows = groups.limits.size
    samples = groups.limits.shape[1]
    empty = cache._replace(tokens=jax.tree.map(lambda a: a[:, :, :0], cache.tokens))
    return DecodeState(
        groups.limits.ravel() > 0,
        _repeat_for_samples(groups.stop_states, samples).astype(jnp.int16),
        jnp.zeros((rows, 0), jnp.int32),
        jnp.zeros((rows, 0)),
        _repeat_for_samples(empty, samples, axis=1),
    )


def _with_room(state: DecodeState, iterations: int) -> DecodeState:
    """Pad the state's arrays so that they have room for `iterations` iterations in all."""

    def longer(a: Array, axis: int, fill: int = 0) -> Array:
        padding = [(0, iterations - a.shape[axis] if i == axis else 0) for i in range(a.ndim)]
        return jnp.pad(a, padding, constant_values=fill)

    new_cache = _swap_head_axis(state.new_cache)
    return state._replace(
        tokens=longer(state.tokens, 1, fill=-1),
        logprobs=longer(state.logprobs, 1),
        new_cache=new_cache._replace(tokens=jax.tree.map(lambda a: longer(a, 3), new_cache.tokens)),
    )


def _append_to_cache(cache: Cache, new: Cache, iteration: Array, running: Array) -> Cache:
    """Add one iteration's keys, values and states. A row that has ended keeps its last state."""

    def appended(old: Array, update: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(old, update.swapaxes(2, 3), iteration, axis=3)

    def advanced(old: Array, update: Array) -> Array:
        return jnp.where(running.reshape(-1, *[1] * (old.ndim - 2)), update, old)

    return Cache(
        jax.tree.map(appended, cache.tokens, new.tokens),
        jax.tree.map(advanced, cache.states, new.states),
    )
