"""The gated delta rule over rows of token trees, in chunks.

A token takes its parent's state `S`, lets it decay, and corrects what it holds for one key:

    S = decay * S;  update = rate * (v - k @ S);  S += outer(k, update);  result = q @ S

Inside a chunk, the updates solve a triangular system in which a token sees only its ancestors.
The rest of its past is the state of its **anchor**: its nearest ancestor in an earlier chunk.

Rows are in depth-first order, so later chunks hang only from the path to a chunk's last token.
That path has one anchor, whose state is the chunk's **base**. Any state that is needed later is
a base plus some of its chunk's updates, so one state is stored for each chunk, whatever the trees.

Only the bases follow from each other, in a loop of one turn for each chunk. Tokens that hang from
another anchor than their chunk's last token are a **twig**. No state depends on a twig, so twigs
are computed afterwards, many at once.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxrm.nn import target
from jaxrm.nn.repeats import merge_repeats, taken_at

CHUNK = 64
ACCELERATOR_CHUNK = 128
"""There, a turn of the loop costs its kernels' launches, whatever their size."""
ACCELERATOR_TWIGS = 32
"""So many twigs are computed at once. A CPU takes one at a time."""
_SMALLEST_BLOCK = 16
_LEAST_LOG_DECAY = -200.0
"""Its exponential is 0 in float32 already. An infinite one, times a mask's 0, would be NaN."""
_GRID = 2.0**-8
"""Float32 holds any sum of a chunk's log-decays exactly, if each is a multiple of this."""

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
    chunk: int | None = None,
) -> tuple[Values, State]:
    """Each token's result, and the state at the last token of each row's first tree.

    Each key head serves a group of consecutive heads.
    """
    rows, length, heads, _ = v.shape
    size = chunk or (CHUNK if target.on_cpu() else ACCELERATOR_CHUNK)
    padding = -length % size

    def chunks(x: Array, fill: int = 0) -> Array:
        """(chunks, heads, chunk, ...): the first chunk of each row, then the second, and so on."""
        x = jnp.pad(x, [(0, 0), (0, padding), *[(0, 0)] * (x.ndim - 2)], constant_values=fill)
        x = x.reshape(rows, -1, size, *x.shape[2:]).swapaxes(0, 1).reshape(-1, size, *x.shape[2:])
        return x if x.ndim == 2 else x.swapaxes(1, 2)

    q, k, v, log_decay, rate = map(chunks, (q, k, v, log_decay, rate))
    slots = chunks(jnp.tile(jnp.arange(length), (rows, 1)), length)[..., None]
    earlier = jnp.tri(size, k=-1, dtype=bool)
    seen = (earlier & (slots < chunks(subtree_end)[:, None])) | jnp.eye(size, dtype=bool)
    trees = _Trees(lax.cummin(chunks(parents, -1), axis=1), seen, rows)
    paths = _Paths(k, *_path_sums(log_decay, seen))
    between, rate = paths.between(seen), rate[..., None]

    overlaps = jnp.where(earlier, _for_each_head(k @ k.mT, heads) * between * rate, 0)
    updates, recalled, bases = _solve(trees, overlaps, v * rate, rate, q, paths)
    result = recalled + (_for_each_head(q @ k.mT, heads) * between) @ updates
    result = result.reshape(-1, rows, *result.shape[1:]).transpose(1, 0, 3, 2, 4)

    last = trees.place(subtree_end[:, 0] - 1, jnp.arange(rows))
    anchor = trees.anchor_of(last.chunk, last.offset)  # Its chunk's base may be another tree's.
    base = _state(*_way_to(anchor, paths, trees), updates[anchor.chunk], bases[anchor.chunk])
    state = _state(*_way_to(last, paths, trees), updates[last.chunk], base)
    return result.reshape(rows, length + padding, heads, -1)[:, :length], state


def next_token(
    q: Keys, k: Keys, v: Values, log_decay: Gates, rate: Gates, state: State
) -> tuple[Values, State]:
    """The rule itself, for rows of one token that continue `state`."""
    q, k = (jnp.repeat(x[:, 0], v.shape[2] // x.shape[2], axis=1)[..., None] for x in (q, k))
    state *= jnp.exp(log_decay[:, 0, :, None, None])
    update = rate[:, 0, :, None] * (v[:, 0] - (k * state).sum(-2))
    state += k * update[..., None, :]
    return (q * state).sum(-2)[:, None], state


def _for_each_head(x: Array, heads: int) -> Array:
    return jnp.repeat(x, heads // x.shape[1], axis=1)


def _path_sums(
    log_decay: Float[Array, "chunks heads chunk"], seen: Bool[Array, "chunks chunk chunk"]
) -> list[Float[Array, "chunks heads chunk"]]:
    """Of the log-decays from each token's anchor to the token, in a coarse part and a fine one.

    The coarse part is exact. In one number, a small decay would be lost after a large one.
    """
    log_decay = jnp.maximum(log_decay, _LEAST_LOG_DECAY)
    coarse = jnp.round(log_decay / _GRID) * _GRID
    return [
        jnp.where(seen[:, None], x[:, :, None], 0).sum(-1) for x in (coarse, log_decay - coarse)
    ]


def _inverse(lower: Array) -> Array:
    """Of `1 + lower`, from those of its diagonal blocks, which double in size.

    A series of its powers overflows where keys repeat. And LAPACK's solver, which JAX would call
    on a CPU, can hang when several emulated devices share the threads.
    """
    size = lower.shape[-1]
    if size > _SMALLEST_BLOCK:
        half = size // 2
        first, second = _inverse(jnp.stack([lower[..., :half, :half], lower[..., half:, half:]]))
        with jax.default_matmul_precision("highest"):
            corner = -second @ lower[..., half:, :half] @ first
        return jnp.block([[first, jnp.zeros_like(first)], [corner, second]])
    # Products of smaller blocks are slow, so these are masked out of the whole.
    slots = jnp.arange(size)
    apart = slots[:, None] ^ slots

    def double(level: Array, inverse: Array) -> Array:
        joining = jnp.where(apart >> level == 1, lower, 0)
        with jax.default_matmul_precision("highest"):
            return inverse - inverse @ joining @ inverse

    pairs = jnp.eye(size) - jnp.where(apart == 1, lower, 0)
    return lax.fori_loop(1, (size - 1).bit_length(), double, pairs)


class _Paths(NamedTuple):
    """With a chunk's base and updates, these give the state at a token on its last path."""

    keys: Float[Array, "chunks key_heads chunk key_dim"]
    coarse: Float[Array, "chunks heads chunk"]
    fine: Float[Array, "chunks heads chunk"]
    """See `_path_sums`."""

    def from_anchor(self) -> Float[Array, "chunks heads chunk 1"]:
        """What is left at each token of its anchor's state."""
        return jnp.exp(self.coarse + self.fine)[..., None]

    def between(
        self, seen: Bool[Array, "chunks tokens chunk"], at: "_Paths | None" = None
    ) -> Float[Array, "chunks heads tokens chunk"]:
        """What is left of each update in a chunk at each of its tokens, or at those of `at`."""
        at = at or self
        coarse = at.coarse[..., None] - self.coarse[:, :, None]
        fine = at.fine[..., None] - self.fine[:, :, None]
        return jnp.exp(jnp.where(seen[:, None], coarse + fine, -jnp.inf))

    def way_to(self, place: "_Place", trees: "_Trees") -> tuple[Array, Array]:
        """What is left at one token of each chunk: of its anchor's state, and of each key."""
        offsets = place.offset[:, None, None]
        coarse, fine = (jnp.take_along_axis(x, offsets, 2, mode="clip") for x in self[1:])
        at = self._replace(coarse=coarse, fine=fine)
        seen = trees.seen[place.chunk, place.offset] & place.exists[:, None]
        left = jnp.where(place.exists[:, None, None, None], at.from_anchor(), 0)
        keys = _for_each_head(self.keys, left.shape[1])
        return left, keys * self.between(seen[:, None], at).mT


class _Place(NamedTuple):
    """Of some tokens."""

    chunk: Int[Array, " tokens"]
    offset: Int[Array, " tokens"]
    exists: Bool[Array, " tokens"]
    """Where a root's anchor is asked for, there is none. Its state is zero."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Trees:
    anchors: Int[Array, "chunks chunk"]
    """Each token's, as a slot of its row; -1 if its tree starts in its own chunk."""
    seen: Bool[Array, "chunks chunk chunk"]
    """For each token: itself, and its ancestors in its chunk."""
    rows: int = dataclasses.field(metadata={"static": True})

    def place(self, slots: Array, rows: Array) -> _Place:
        number, offset = jnp.divmod(jnp.maximum(slots, 0), self.anchors.shape[1])
        return _Place(number * self.rows + rows, offset, slots >= 0)

    def anchor_of(self, chunks: Array, offsets: Any) -> _Place:
        return self.place(self.anchors[chunks, offsets], chunks % self.rows)

    def members(self, chunks: Array, offsets: Any) -> Bool[Array, "tokens 1 chunk 1"]:
        """The tokens of each chunk that hang from the same anchor as the one at its offset."""
        return (self.anchors[chunks] == self.anchors[chunks, offsets][:, None])[:, None, :, None]

    def twigs(self) -> tuple[Int[Array, "turns together"], Int[Array, ""]]:
        """Each twig's first token, counted through all chunks, then -1; and the turns in use."""
        has_own_anchor = (self.anchors >= 0) & (self.anchors != self.anchors[:, -1:])
        is_first = has_own_anchor & (jnp.diff(self.anchors, prepend=-1) != 0)
        together = 1 if target.on_cpu() else min(ACCELERATOR_TWIGS, self.anchors.shape[1])
        firsts = jnp.flatnonzero(is_first, size=is_first.size, fill_value=-1)
        return firsts.reshape(-1, together), -(-is_first.sum() // together)


def _take(arrays: Any, index: Array) -> Any:
    def take(array: Array) -> Array:
        values = array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return taken_at(values, index)

    return jax.tree.map(take, arrays)


def _add(arrays: Any, index: Array, values: Any, unique: bool = False) -> Any:
    def add(array: Array, own: Array) -> Array:
        own = own if unique else merge_repeats(own, index)
        return array.at[index].add(
            own, unique_indices=unique, mode="promise_in_bounds", wrap_negative_indices=False
        )

    return jax.tree.map(add, arrays, values)


def _way_to(place: _Place, paths: _Paths, trees: _Trees) -> tuple[Array, Array]:
    return _take(paths, place.chunk).way_to(place, trees)


def _state(left: Array, keys: Array, updates: Array, base: Array) -> State:
    return left * base + keys.mT @ updates


def _with_inverse(
    trees: _Trees, inverse: Array, targets: Array, rate: Array, q: Array, paths: _Paths
) -> tuple[Array, Array, Array]:
    heads, from_anchor = targets.shape[1], paths.from_anchor()
    erasers = inverse @ (_for_each_head(paths.keys, heads) * from_anchor * rate)
    every, last = jnp.arange(len(q)), q.shape[2] - 1
    on_base, base_anchors = trees.members(every, last), trees.anchor_of(every, last)
    chain = _Chain(base_anchors.chunk, on_base, erasers, *_way_to(base_anchors, paths, trees))
    updates, bases = _follow_bases(trees.rows, chain, inverse @ targets)
    recalled = (_for_each_head(q, heads) * jnp.where(on_base, from_anchor, 0)) @ bases
    of_twigs = _OfTwigs(erasers, q, paths.coarse + paths.fine)
    return *_add_twigs(trees, recalled, of_twigs, _OfAnchors(paths, updates, bases)), bases


@jax.custom_vjp
def _solve(trees: _Trees, overlaps: Array, *inputs: Any) -> tuple[Array, Array, Array]:
    """The updates, what `q` recalls from the anchors' states, and the bases.

    `(1 + overlaps) @ updates` is the targets, less what the keys recall from those states.
    """
    return _with_inverse(trees, _inverse(overlaps), *inputs)


def _solve_and_save(trees: _Trees, overlaps: Array, *inputs: Any) -> tuple[Any, Any]:
    results, backward = jax.vjp(
        functools.partial(_with_inverse, trees, _inverse(overlaps)), *inputs
    )
    return results, (backward, results[0])


def _solve_back(saved: Any, cotangents: Any) -> tuple[Any, ...]:
    """To add to the overlaps is to take their product with the updates from the targets."""
    backward, updates = saved
    of_targets, *of_others = backward(cotangents)
    return None, -of_targets @ updates.mT, of_targets, *of_others


_solve.defvjp(_solve_and_save, _solve_back)


class _Chain(NamedTuple):
    """For each chunk, all that its turn needs and no state changes."""

    source: Int[Array, " chunks"]
    """The chunk of its base's anchor."""
    members: Bool[Array, "chunks 1 chunk 1"]
    erasers: Float[Array, "chunks heads chunk key_dim"]
    left: Float[Array, "chunks heads 1 1"]
    keys: Float[Array, "chunks heads chunk key_dim"]
    """With `left`, the way from the source's base to that anchor."""


def _over_chunks(
    turn: Callable[..., Any],
    updates: Array,
    bases: Array,
    chain: _Chain,
    reads: Int[Array, "turns rows"],
    reverse: bool = False,
) -> tuple[Array, Array]:
    """A loop of known length, for which no device asks the host. Rows take their turns together.

    A turn is given the bases at its `reads`. A CPU reads them in the turn before, once that has
    written its own: to read first and then write, it would copy all the bases.
    """
    turns, rows = reads.shape

    def step(carried: Any, indices: tuple[Array, ...]) -> tuple[Any, None]:
        (updates, bases, read_ahead), (start, own_reads, next_reads) = carried, indices
        read = read_ahead if target.on_cpu() else _take(bases, own_reads)

        def own(array: Array) -> Array:
            return lax.dynamic_slice_in_dim(array, start, rows, allow_negative_indices=False)

        def put(array: Array, values: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(
                array, values, start, 0, allow_negative_indices=False
            )

        updates, bases = turn(updates, bases, read, jax.tree.map(own, chain), own, put)
        return (updates, bases, _take(bases, next_reads)), None

    carried = updates, bases, _take(bases, reads[-1 if reverse else 0])
    indices = rows * jnp.arange(turns), reads, jnp.roll(reads, 1 if reverse else -1, axis=0)
    return lax.scan(step, carried, indices, reverse=reverse)[0][:2]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _follow_bases(rows: int, chain: _Chain, updates: Array) -> tuple[Array, Array]:
    """The updates, of which those that hang from a base are corrected for it; and the bases."""

    def turn(updates: Array, bases: Array, above: Array, link: _Chain, own: Any, put: Any) -> Any:
        base = _state(link.left, link.keys, _take(updates, link.source), above)
        erased = jnp.where(link.members, link.erasers @ base, 0)
        return put(updates, own(updates) - erased), put(bases, base)

    bases = jnp.zeros((*updates.shape[:2], chain.keys.shape[-1], updates.shape[-1]), updates.dtype)
    return _over_chunks(turn, updates, bases, chain, chain.source.reshape(-1, rows))


def _follow_and_save(rows: int, chain: _Chain, updates: Array) -> tuple[Any, Any]:
    results = _follow_bases(rows, chain, updates)
    return results, (chain, *results)


def _follow_back(rows: int, saved: Any, cotangents: tuple[Array, Array]) -> tuple[_Chain, Array]:
    """The turns in reverse. Each adds its share to its source, so children sum up.

    JAX's own gradient would copy all the bases in every turn.
    """
    chain, updates, bases = saved

    def turn(
        of_updates: Array, of_bases: Array, of_base: Array, link: _Chain, own: Any, put: Any
    ) -> Any:
        of_base -= link.erasers.mT @ jnp.where(link.members, own(of_updates), 0)
        return (
            _add(of_updates, link.source, link.keys @ of_base, unique=True),
            _add(put(of_bases, of_base), link.source, link.left * of_base, unique=True),
        )

    every = jnp.arange(len(bases)).reshape(-1, rows)
    of_updates, of_bases = _over_chunks(turn, *cotangents, chain, every, reverse=True)
    of_erasers = jnp.where(chain.members, -of_updates, 0) @ bases.mT
    of_left = (of_bases * _take(bases, chain.source)).sum((-2, -1), keepdims=True)
    of_keys = _take(updates, chain.source) @ of_bases.mT
    return _Chain(None, None, of_erasers, of_left, of_keys), of_updates  # type: ignore[arg-type]


_follow_bases.defvjp(_follow_and_save, _follow_back)


class _OfTwigs(NamedTuple):
    """What a twig needs of its own chunk."""

    erasers: Float[Array, "chunks heads chunk key_dim"]
    q: Float[Array, "chunks key_heads chunk key_dim"]
    log_from_anchor: Float[Array, "chunks heads chunk"]


class _OfAnchors(NamedTuple):
    """What a twig needs of its anchor's chunk."""

    paths: _Paths
    updates: Float[Array, "chunks heads chunk value_dim"]
    bases: Float[Array, "chunks heads key_dim value_dim"]


def _twig_turn(trees: _Trees, firsts: Array) -> tuple[Array, Array, Callable[..., Any]]:
    """The chunks of some twigs, those of their anchors, and a function of what both hold.

    That gives what to add to the updates of the twigs' chunks, and to what they recall.
    """
    chunks, offsets = jnp.divmod(jnp.maximum(firsts, 0), trees.anchors.shape[1])
    members = trees.members(chunks, offsets) & (firsts >= 0)[:, None, None, None]
    anchor = trees.anchor_of(chunks, offsets)

    def additions(own: _OfTwigs, above: _OfAnchors) -> tuple[Array, Array]:
        state = _state(*above.paths.way_to(anchor, trees), above.updates, above.bases)
        q = _for_each_head(own.q, state.shape[1]) * jnp.exp(own.log_from_anchor)[..., None]
        return jnp.where(members, -(own.erasers @ state), 0), jnp.where(members, q @ state, 0)

    return chunks, anchor.chunk, additions


@jax.custom_vjp
def _add_twigs(
    trees: _Trees, recalled: Array, own: _OfTwigs, above: _OfAnchors
) -> tuple[Array, Array]:
    """The updates, corrected for the twigs' anchors too; and what `q` recalls from all anchors."""
    firsts, turns = trees.twigs()

    def turn(i: Array, carried: tuple[Array, Array]) -> tuple[Array, Array]:
        updates, recalled = carried
        chunks, sources, additions = _twig_turn(trees, firsts[i])
        erased, read = additions(
            _take(own, chunks), _take(above._replace(updates=updates), sources)
        )
        return _add(updates, chunks, erased), _add(recalled, chunks, read)

    return lax.fori_loop(0, turns, turn, (above.updates, recalled))


def _add_twigs_and_save(
    trees: _Trees, recalled: Array, own: _OfTwigs, above: _OfAnchors
) -> tuple[Any, Any]:
    updates, recalled = _add_twigs(trees, recalled, own, above)
    return (updates, recalled), (trees, own, above._replace(updates=updates))


def _twigs_back(saved: Any, cotangents: tuple[Array, Array]) -> tuple[Any, ...]:
    """JAX can't reverse a loop whose length is data."""
    trees, own, above = saved
    of_updates, of_recalled = cotangents
    firsts, turns = trees.twigs()

    def turn(i: Array, sums: tuple[_OfTwigs, _OfAnchors]) -> tuple[_OfTwigs, _OfAnchors]:
        of_own, of_above = sums
        chunks, sources, additions = _twig_turn(trees, firsts[i])
        _, backward = jax.vjp(additions, _take(own, chunks), _take(above, sources))
        to_own, to_above = backward(_take((of_above.updates, of_recalled), chunks))
        return _add(of_own, chunks, to_own), _add(of_above, sources, to_above)

    of_own, of_above = jax.tree.map(jnp.zeros_like, (own, above))
    sums = lax.fori_loop(0, turns, turn, (of_own, of_above._replace(updates=of_updates)))
    return None, of_recalled, *sums


_add_twigs.defvjp(_add_twigs_and_save, _twigs_back)
