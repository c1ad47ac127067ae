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
from jaxrm.nn.weight import bind
from jaxrm.parallel.sharding import AXES, BATCH_AXES, HEAD_AXES
from jaxrm.sampling.settings import Sampling
from jaxrm.sampling.stops import MATCHED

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
    side_inputs: SideInputs | None


class _Loop(NamedTuple):
    turn: Int[Array, ""]
    going: Bool[Array, " rows"]
    matched: Int[Array, " rows"]
    """The state of the automaton of stops."""
    tokens: Int[Array, "rows turns"]
    logprobs: Float[Array, "rows turns"]
    own: Cached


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

    return forward.compile(prefill, (forward.specs, ROWS), PER_DEVICE)


def compile_decode(
    forward: ShardedForward, sampling: Sampling, end_ids: Sequence[int], with_logprobs: bool
) -> Any:
    """Gives each turn's tokens (-1 where none is drawn), their log-probabilities and cache."""

    def decode(weights: Weights, groups: Groups, cache: Cached, automaton: Array | None) -> Any:
        network: Network = bind(forward.network, weights)
        decoder, execution = network.decoder, forward.execution
        table = decoder.gathered_table(execution.dtype)
        samples, limits = groups.limits.shape[1], groups.limits.ravel()
        rows, turns = len(limits), groups.rest.shape[1] - 1 + sampling.max_new_tokens

        def each_row(tree: Any, axis: int = 0) -> Any:
            return jax.tree.map(lambda a: jnp.repeat(a, samples, axis), tree)

        start, rest = each_row((groups.cached[:, None], groups.rest))
        first_draw = (rest >= 0).sum(1) - 1
        shared = jax.tree.map(lambda a: a.swapaxes(2, 3), cache.tokens)
        longest = max((a.shape[3] for a in jax.tree.leaves(shared)), default=0) + turns
        hook = network.hook(each_row(groups.side_inputs), execution)
        context = Context(execution, start, None, longest, hook, prompt_lengths=start)

        def one_token(loop: _Loop) -> _Loop:
            turn, going, own = loop.turn, loop.going, loop.own
            given = rest[:, jnp.minimum(turn, rest.shape[1] - 1)]
            last = jnp.where(turn <= first_draw, given, loop.tokens[:, turn - 1])[:, None]
            caches = {n: KVCache(shared[n], own.tokens[n]) for n in shared} | own.states
            hidden, entries, _ = decoder(last, context._replace(positions=start + turn), caches)
            logits = lax.all_gather(table.logits(hidden[:, 0]), HEAD_AXES, axis=1, tiled=True)
            logits, number = logits[:, : table.size], turn - first_draw
            drawn = jax.vmap(functools.partial(pick, sampling))(
                number, logits, groups.keys.reshape(rows, 2)
            )
            draws, logprobs, matched = going & (number >= 0), loop.logprobs, loop.matched
            if with_logprobs:
                chosen = jax.nn.log_softmax(logits)[jnp.arange(rows), drawn]
                logprobs = logprobs.at[:, turn].set(chosen)
            if automaton is not None:
                matched = jnp.where(draws, automaton[matched, drawn], matched)
            ends = jnp.isin(drawn, jnp.array(end_ids, jnp.int32)) | (matched == MATCHED)
            return _Loop(
                turn + 1,
                going & ~(draws & (ends | (number + 1 >= limits))),
                matched,
                loop.tokens.at[:, turn].set(jnp.where(draws, drawn, -1)),
                logprobs,
                _extended(own, Cached.of(entries), turn, going),
            )

        def room(a: Array) -> Array:
            return jnp.zeros((len(a), rows, a.shape[2], turns, a.shape[4]), a.dtype)

        own = Cached(jax.tree.map(room, shared), each_row(cache.states, axis=1))
        nothing = jnp.full((rows, turns), -1), jnp.zeros((rows, turns))
        loop = _Loop(jnp.int32(0), limits > 0, jnp.zeros(rows, jnp.int16), *nothing, own)
        loop = lax.while_loop(lambda s: lax.psum(s.going.sum(), BATCH_AXES) > 0, one_token, loop)
        results = lax.all_gather((loop.tokens, loop.logprobs), BATCH_AXES, tiled=True)
        own_tokens = jax.tree.map(lambda a: a.swapaxes(2, 3), loop.own.tokens)
        return results, Cached(own_tokens, loop.own.states)

    return forward.compile(decode, (forward.specs, ROWS, PER_DEVICE, P()), (P(), PER_DEVICE))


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


def pick(
    sampling: Sampling, turn: Any, logits: Float[Array, " vocab"], key: UInt32[Array, "2"]
) -> Int[Array, ""]:
    if not sampling.temperature:
        return logits.argmax()
    logits /= sampling.temperature
    if 0 < sampling.top_k < len(logits):
        logits = jnp.where(logits >= lax.top_k(logits, sampling.top_k)[0].min(), logits, -jnp.inf)
    if sampling.top_p < 1:
        falling = jnp.sort(logits, descending=True)
        shares = jax.nn.softmax(falling)
        kept = jnp.sum(jnp.cumsum(shares) - shares < sampling.top_p)
        logits = jnp.where(logits >= falling[kept - 1], logits, -jnp.inf)
    key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), turn)
    return jax.random.categorical(key, logits)
