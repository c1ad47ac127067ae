"""The gated delta rule over rows of token trees, in chunks.

A token takes its parent's state `S`, lets it decay, and corrects what it holds for one key:

    S = decay * S;  update = rate * (v - k @ S);  S += outer(k, update);  result = q @ S

Inside a chunk, the updates solve a triangular system in which a token sees only its ancestors.
The rest of its past is the state of its **anchor**: its nearest ancestor in an earlier chunk.
A chunk may have many anchors, and a loop takes one turn for each.

Rows are in depth-first order, so later chunks hang only from the path to a chunk's last token.
That path has one anchor, whose state is the chunk's **base**. Any state that is needed later is
a base plus some of its chunk's updates, so one state is stored for each chunk, whatever the trees.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

CHUNK = 64
_LEAST_LOG_DECAY = -200.0
"""Its exponential is 0 in float32 already. An infinite one, times a mask's 0, would be NaN."""

Keys = Float[Array, "rows length key_heads key_dim"]
Values = Float[Array, "rows length heads value_dim"]
Gates = Float[Array, "rows length heads"]
State = Float[Array, "rows heads key_dim value_dim"]


def tree_delta_rule(
    q: Keys,
    k: Keys,
    v: Values,
    log_decay: Gates,
    rate: Gates,
    parents: Int[Array, "rows length"],
    subtree_end: Int[Array, "rows length"],
    chunk: int = CHUNK,
) -> tuple[Values, State]:
    """Each token's result, and the state at the last token of each row's first tree.

    Each key head serves a group of consecutive heads.
    """
    rows, length, heads, _ = v.shape
    padding = -length % chunk

    def chunks(x: Array, fill: int = 0) -> Array:
        """(chunks, heads, chunk, ...), with one row's chunks after another's."""
        x = jnp.pad(x, [(0, 0), (0, padding), *[(0, 0)] * (x.ndim - 2)], constant_values=fill)
        x = x.reshape(-1, chunk, *x.shape[2:])
        return x if x.ndim == 2 else x.swapaxes(1, 2)

    def for_each_head(x: Array) -> Array:
        return jnp.repeat(x, heads // x.shape[1], axis=1)

    q, k, v, log_decay, rate = map(chunks, (q, k, v, log_decay, rate))
    slots = jnp.tile(jnp.arange(length + padding), rows).reshape(-1, chunk, 1)
    earlier = jnp.tri(chunk, k=-1, dtype=bool)
    ancestors = earlier & (slots < chunks(subtree_end)[:, None])
    from_anchor, between = _decays(log_decay, ancestors)

    overlaps = for_each_head(k @ k.mT) * between * rate[..., None]
    solve = _inverse(jnp.where(earlier, overlaps, 0)) * rate[..., None, :]
    attention = for_each_head(q @ k.mT) * between
    q, k = for_each_head(q), for_each_head(k)
    erasers = (solve * from_anchor[..., None, :]) @ k
    paths = _Paths(k, from_anchor, between)
    anchors = lax.cummin(chunks(parents, -1), axis=1).reshape(rows, -1, chunk)
    updates, recalled, bases = _carry_states(solve @ v, erasers, q, paths, anchors)
    result = from_anchor[..., None] * recalled + attention @ updates

    last = _place(subtree_end[:, 0] - 1, anchors)
    anchor = anchors.reshape(-1, chunk)[*last]  # Its chunk's base may be another tree's.
    base = _state(*_parts_at(_place(jnp.maximum(anchor, 0), anchors), paths, updates, bases))
    base = jnp.where(anchor[:, None, None, None] >= 0, base, 0)
    keys, left, decays, own_updates, _ = _parts_at(last, paths, updates, bases)
    state = _state(keys, left, decays, own_updates, base)
    return result.swapaxes(1, 2).reshape(rows, length + padding, heads, -1)[:, :length], state


def next_token(
    q: Keys, k: Keys, v: Values, log_decay: Gates, rate: Gates, state: State
) -> tuple[Values, State]:
    """The rule itself, for rows of one token that continue `state`."""
    q, k = (jnp.repeat(x[:, 0], v.shape[2] // x.shape[2], axis=1)[..., None] for x in (q, k))
    state *= jnp.exp(log_decay[:, 0, :, None, None])
    update = rate[:, 0, :, None] * (v[:, 0] - (k * state).sum(-2))
    state += k * update[..., None, :]
    return (q * state).sum(-2)[:, None], state


def _decays(
    log_decay: Float[Array, "chunks heads chunk"], ancestors: Bool[Array, "chunks chunk chunk"]
) -> tuple[Float[Array, "chunks heads chunk"], Float[Array, "chunks heads chunk chunk"]]:
    """What is left at each token of its anchor's state, and of each update in its chunk.

    Each path is summed by itself. A difference of running sums would lose a small decay that
    comes after a large one.
    """
    seen = (ancestors | jnp.eye(ancestors.shape[-1], dtype=bool))[:, None]
    on_path = jnp.where(seen, jnp.maximum(log_decay, _LEAST_LOG_DECAY)[..., None, :], 0)
    sums = jnp.einsum("chim,cmj->chij", on_path, ancestors.astype(jnp.float32), precision="highest")
    return jnp.exp(on_path.sum(-1)), jnp.where(seen, jnp.exp(sums), 0)


@jax.custom_vjp
def _inverse(lower: Array) -> Array:
    """Of `1 + lower`, from those of its diagonal blocks, which double in size.

    A series of its powers overflows where keys repeat. And LAPACK's solver, which JAX would call
    on a CPU, can hang when several emulated devices share the threads.
    """
    slots = jnp.arange(size := lower.shape[-1])
    apart = slots[:, None] ^ slots

    def double(level: Array, inverse: Array) -> Array:
        joining = jnp.where(apart >> level == 1, lower, 0)
        with jax.default_matmul_precision("highest"):
            return inverse - inverse @ joining @ inverse

    pairs = jnp.eye(size) - jnp.where(apart == 1, lower, 0)
    return lax.fori_loop(1, (size - 1).bit_length(), double, pairs)


_inverse.defvjp(
    lambda lower: (_inverse(lower),) * 2,
    lambda inverse, cotangent: (-inverse.mT @ cotangent @ inverse.mT,),
)


class _Paths(NamedTuple):
    """With a chunk's base and updates, these give the state at a token on its last path."""

    keys: Float[Array, "chunks heads chunk key_dim"]
    from_anchor: Float[Array, "chunks heads chunk"]
    between: Float[Array, "chunks heads chunk chunk"]


class _Place(NamedTuple):
    """Of one token in each row."""

    chunk: Int[Array, " rows"]
    offset: Int[Array, " rows"]


class _Turn(NamedTuple):
    """In each row, the tokens of one chunk that hang from one anchor. A finished row has none."""

    anchor: _Place
    chunk: Int[Array, " rows"]
    members: Bool[Array, "rows 1 chunk 1"]


Anchors = Int[Array, "rows chunks chunk"]
"""Each token's, as a slot of its row; -1 if its tree starts in its own chunk."""


def _place(slots: Int[Array, " rows"], anchors: Anchors) -> _Place:
    rows, chunks, chunk = anchors.shape
    return _Place(jnp.arange(rows) * chunks + slots // chunk, slots % chunk)


def _first_members(anchors: Anchors) -> tuple[Int[Array, "rows length"], Int[Array, ""]]:
    """The first slot of each turn, then zeros; and the most turns that a row has."""
    new = (anchors >= 0) & (jnp.diff(anchors, prepend=-1) != 0)
    new = new.reshape(len(new), -1)
    firsts = jax.vmap(lambda row: jnp.flatnonzero(row, size=len(row)))(new)
    return firsts, new.sum(1).max()


def _turn(first: Int[Array, " rows"], anchors: Anchors) -> _Turn:
    chunk, offset = _place(first, anchors)
    of_chunk = _take(anchors.reshape(-1, anchors.shape[-1]), chunk)
    anchor = jnp.take_along_axis(of_chunk, offset[:, None], axis=1)
    members = (of_chunk == anchor) & (anchor >= 0)
    return _Turn(_place(jnp.maximum(anchor[:, 0], 0), anchors), chunk, members[:, None, :, None])


def _take(array: Array, index: Any) -> Array:
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _add(array: Array, index: Any, values: Array) -> Array:
    return array.at[index].add(
        values, unique_indices=True, mode="promise_in_bounds", wrap_negative_indices=False
    )


def _indices(place: _Place) -> tuple[Any, ...]:
    """Into the three arrays of `_Paths`, the updates and the bases."""
    token = place.chunk, slice(None), place.offset
    return place.chunk, token, token, place.chunk, place.chunk


def _parts_at(place: _Place, paths: _Paths, updates: Array, bases: Array) -> list[Array]:
    return list(map(_take, (*paths, updates, bases), _indices(place)))


def _state(keys: Array, from_anchor: Array, between: Array, updates: Array, base: Array) -> State:
    return from_anchor[..., None, None] * base + (keys * between[..., None]).mT @ updates


@jax.custom_vjp
def _carry_states(
    updates: Array, erasers: Array, q: Array, paths: _Paths, anchors: Anchors
) -> tuple[Array, Array, Array]:
    """The updates, corrected for the anchors' states; what `q` reads from those; and the bases."""
    firsts, turns = _first_members(anchors)

    def forward(i: Array, carried: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        updates, recalled, bases = carried
        anchor, chunk, members = _turn(firsts[:, i], anchors)
        state = _state(*_parts_at(anchor, paths, updates, bases))
        return (
            _add(updates, chunk, jnp.where(members, -(_take(erasers, chunk) @ state), 0)),
            _add(recalled, chunk, jnp.where(members, _take(q, chunk) @ state, 0)),
            _add(bases, chunk, jnp.where(members[:, :, -1:], state, 0)),
        )

    bases = jnp.zeros((*q.shape[:2], q.shape[-1], updates.shape[-1]), updates.dtype)
    return lax.fori_loop(0, turns, forward, (updates, jnp.zeros_like(updates), bases))


def _carry_and_save(
    updates: Array, erasers: Array, q: Array, paths: _Paths, anchors: Anchors
) -> tuple[Any, Any]:
    updates, recalled, bases = _carry_states(updates, erasers, q, paths, anchors)
    return (updates, recalled, bases), (updates, bases, erasers, q, paths, anchors)


def _carry_back(saved: Any, cotangents: tuple[Array, Array, Array]) -> tuple[Any, ...]:
    """The turns in reverse. Each adds its share to its anchor's chunk, so children sum up.

    JAX can't reverse a loop whose length is data, and would keep a state for every turn.
    """
    updates, bases, erasers, q, paths, anchors = saved
    of_updates, of_recalled, of_bases = cotangents
    firsts, turns = _first_members(anchors)

    def backward(i: Array, carried: Any) -> Any:
        of_erasers, of_q, of_parts = carried
        anchor, chunk, members = _turn(firsts[:, turns - 1 - i], anchors)
        state, to_parts = jax.vjp(_state, *_parts_at(anchor, paths, updates, bases))
        erased = jnp.where(members, -_take(of_parts[-2], chunk), 0)
        read = jnp.where(members, _take(of_recalled, chunk), 0)
        of_state = _take(erasers, chunk).mT @ erased + _take(q, chunk).mT @ read
        of_state += jnp.where(members[:, :, -1:], _take(of_parts[-1], chunk), 0)
        return (
            _add(of_erasers, chunk, erased @ state.mT),
            _add(of_q, chunk, read @ state.mT),
            list(map(_add, of_parts, _indices(anchor), to_parts(of_state))),
        )

    of_erasers, of_q, *of_paths = map(jnp.zeros_like, (erasers, q, *paths))
    start = of_erasers, of_q, [*of_paths, of_updates, of_bases]
    of_erasers, of_q, (*of_paths, of_updates, _) = lax.fori_loop(0, turns, backward, start)
    return of_updates, of_erasers, of_q, _Paths(*of_paths), None


_carry_states.defvjp(_carry_and_save, _carry_back)
