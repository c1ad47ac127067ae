"""Compute the chunked gated delta rule over rows of token trees, in plain JAX.

A token takes its parent's state `S`, lets it decay, and corrects what it holds for one key:

    S = decay * S;  u = beta * (v - k @ S);  S += outer(k, u);  out = q @ S

Inside a chunk, the `u` of all tokens solve a triangular system in which a token sees only its
ancestors. The rest of its past is the state at its **anchor**, which is its nearest ancestor in an
earlier chunk. As in the WY representation, that state changes a token's `u` by `-w @ S`.

Rows are in depth-first order, so later chunks descend only from a chunk's last token and its
ancestors. These have one anchor, whose state is the chunk's **initial state**. Any state that is
needed later follows from an initial state and that chunk's `k` and `u`. So one state is stored for
each chunk, whatever the trees.

A chunk's tokens that have this anchor are its **main branch**, and those with any other anchor form
a **side branch**. Only the initial states depend on each other, in a scan with one iteration for
each chunk. None depends on a side branch, so those are computed afterwards, many at once.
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
"""The chunk size on an accelerator, where an iteration costs its kernel launches at any size."""
ACCELERATOR_SIDE_BRANCHES = 32
"""The number of side branches that are computed at once. A CPU takes one at a time."""
_SMALLEST_BLOCK = 16
_MIN_LOG_DECAY = -200.0
"""A floor whose exponential is 0 in float32 already. -inf, times a mask's 0, would be NaN."""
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
    beta: Gates,
    parents: Int[Array, "rows length"],
    subtree_end: Int[Array, "rows length"],
    chunk: int | None = None,
) -> tuple[Values, State]:
    """Return each token's output, and the state at the last token of each row's first tree.

    Each key head serves a group of consecutive heads.
    """
    rows, length, heads, _ = v.shape
    size = chunk or (CHUNK if target.on_cpu() else ACCELERATOR_CHUNK)
    padding = -length % size

    def chunks(x: Array, fill: int = 0) -> Array:
        """Reshape to (chunks, heads, chunk, ...): each row's first chunk, then its second, etc."""
        x = jnp.pad(x, [(0, 0), (0, padding), *[(0, 0)] * (x.ndim - 2)], constant_values=fill)
        x = x.reshape(rows, -1, size, *x.shape[2:]).swapaxes(0, 1).reshape(-1, size, *x.shape[2:])
        return x if x.ndim == 2 else x.swapaxes(1, 2)

    q, k, v, log_decay, beta = map(chunks, (q, k, v, log_decay, beta))
    slots = chunks(jnp.tile(jnp.arange(length), (rows, 1)), length)[..., None]
    earlier = jnp.tri(size, k=-1, dtype=bool)
    seen = (earlier & (slots < chunks(subtree_end)[:, None])) | jnp.eye(size, dtype=bool)
    trees = _Trees(lax.cummin(chunks(parents, -1), axis=1), seen, rows)
    decayed = _DecayedKeys(k, *_cumulative_log_decay(log_decay, seen))
    pair_decays = decayed.between(seen)
    beta = beta[..., None]

    overlaps = jnp.where(earlier, _repeat_heads(k @ k.mT, heads) * pair_decays * beta, 0)
    u, inter, states = _solve(trees, overlaps, v * beta, beta, q, decayed)
    # The part from earlier chunks, plus the part from ancestors in the token's own chunk.
    out = inter + (_repeat_heads(q @ k.mT, heads) * pair_decays) @ u
    out = out.reshape(-1, rows, *out.shape[1:]).transpose(1, 0, 3, 2, 4)

    last = trees.locate(subtree_end[:, 0] - 1, jnp.arange(rows))
    # The initial state that is stored for this chunk may belong to another tree.
    anchor = trees.anchor_of(last.chunk, last.offset)
    to_anchor = _transition_to(anchor, decayed, trees)
    initial_state = _advance(*to_anchor, u[anchor.chunk], states[anchor.chunk])
    state = _advance(*_transition_to(last, decayed, trees), u[last.chunk], initial_state)
    return out.reshape(rows, length + padding, heads, -1)[:, :length], state


def next_token(
    q: Keys, k: Keys, v: Values, log_decay: Gates, beta: Gates, state: State
) -> tuple[Values, State]:
    """Apply one step of the recurrent rule, for rows of one token that continue `state`."""
    q, k = (jnp.repeat(x[:, 0], v.shape[2] // x.shape[2], axis=1)[..., None] for x in (q, k))
    state *= jnp.exp(log_decay[:, 0, :, None, None])
    u = beta[:, 0, :, None] * (v[:, 0] - (k * state).sum(-2))
    state += k * u[..., None, :]
    return (q * state).sum(-2)[:, None], state


def _repeat_heads(x: Array, heads: int) -> Array:
    """Repeat each key head for the heads of its group."""
    return jnp.repeat(x, heads // x.shape[1], axis=1)


def _cumulative_log_decay(
    log_decay: Float[Array, "chunks heads chunk"], seen: Bool[Array, "chunks chunk chunk"]
) -> list[Float[Array, "chunks heads chunk"]]:
    """Sum the log-decays from each token's anchor to the token, as a coarse part and a fine one.

    The coarse part is exact. In a single float32, a small decay would be lost after a large one.
    """
    log_decay = jnp.maximum(log_decay, _MIN_LOG_DECAY)
    coarse = jnp.round(log_decay / _GRID) * _GRID
    return [
        jnp.where(seen[:, None], x[:, :, None], 0).sum(-1) for x in (coarse, log_decay - coarse)
    ]


def _inverse(lower: Array) -> Array:
    """Invert `I + lower`, from the inverses of its diagonal blocks, which double in size.

    A Neumann series overflows where keys repeat. And LAPACK's solver, which JAX would call on a
    CPU, can hang when several emulated devices share the threads.
    """
    size = lower.shape[-1]
    if size > _SMALLEST_BLOCK:
        half = size // 2
        first, second = _inverse(jnp.stack([lower[..., :half, :half], lower[..., half:, half:]]))
        with jax.default_matmul_precision("highest"):
            corner = -second @ lower[..., half:, :half] @ first
        return jnp.block([[first, jnp.zeros_like(first)], [corner, second]])
    # Matmuls of smaller blocks are slow, so these are masked out of the whole.
    slots = jnp.arange(size)
    apart = slots[:, None] ^ slots

    def double(level: Array, inverse: Array) -> Array:
        joining = jnp.where(apart >> level == 1, lower, 0)
        with jax.default_matmul_precision("highest"):
            return inverse - inverse @ joining @ inverse

    pairs = jnp.eye(size) - jnp.where(apart == 1, lower, 0)
    return lax.fori_loop(1, (size - 1).bit_length(), double, pairs)


class _DecayedKeys(NamedTuple):
    """These keys and decays carry a chunk's initial state to a token on its main branch."""

    keys: Float[Array, "chunks key_heads chunk key_dim"]
    coarse: Float[Array, "chunks heads chunk"]
    fine: Float[Array, "chunks heads chunk"]
    """With `coarse`, the log-decay since the anchor. See `_cumulative_log_decay`."""

    def from_anchor(self) -> Float[Array, "chunks heads chunk 1"]:
        """Return the decay from each token's anchor to the token."""
        return jnp.exp(self.coarse + self.fine)[..., None]

    def between(
        self, seen: Bool[Array, "chunks tokens chunk"], at: "_DecayedKeys | None" = None
    ) -> Float[Array, "chunks heads tokens chunk"]:
        """Return the decay from each token of a chunk to each other one, or to those of `at`.

        It is 0 where the first is not `seen` by the second.
        """
        at = at or self
        coarse = at.coarse[..., None] - self.coarse[:, :, None]
        fine = at.fine[..., None] - self.fine[:, :, None]
        return jnp.exp(jnp.where(seen[:, None], coarse + fine, -jnp.inf))

    def transition_to(self, location: "_Location", trees: "_Trees") -> tuple[Array, Array]:
        """Return the decay of the anchor's state, and the decayed keys, at one token per chunk."""
        offsets = location.offset[:, None, None]
        coarse, fine = (
            jnp.take_along_axis(x, offsets, 2, mode="clip") for x in (self.coarse, self.fine)
        )
        at = self._replace(coarse=coarse, fine=fine)
        seen = trees.seen[location.chunk, location.offset] & location.exists[:, None]
        decay = jnp.where(location.exists[:, None, None, None], at.from_anchor(), 0)
        keys = _repeat_heads(self.keys, decay.shape[1])
        return decay, keys * self.between(seen[:, None], at).mT


class _Location(NamedTuple):
    """A location names some tokens by their chunks and their offsets in those."""

    chunk: Int[Array, " tokens"]
    offset: Int[Array, " tokens"]
    exists: Bool[Array, " tokens"]
    """False for the anchor of a root, which has none. Its state is zero."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Trees:
    """This is the structure of a row's trees, cut into chunks."""

    anchors: Int[Array, "chunks chunk"]
    """Each token's anchor, as a slot of its row, or -1 if its tree starts in its own chunk."""
    seen: Bool[Array, "chunks chunk chunk"]
    """A mask of each token itself, and of its ancestors in its chunk."""
    rows: int = dataclasses.field(metadata={"static": True})

    def locate(self, slots: Array, rows: Array) -> _Location:
        number, offset = jnp.divmod(jnp.maximum(slots, 0), self.anchors.shape[1])
        return _Location(number * self.rows + rows, offset, slots >= 0)

    def anchor_of(self, chunks: Array, offsets: Any) -> _Location:
        return self.locate(self.anchors[chunks, offsets], chunks % self.rows)

    def members(self, chunks: Array, offsets: Any) -> Bool[Array, "tokens 1 chunk 1"]:
        """Mark the tokens of each chunk that have the same anchor as the one at its offset."""
        return (self.anchors[chunks] == self.anchors[chunks, offsets][:, None])[:, None, :, None]

    def side_branches(self) -> tuple[Int[Array, "batches batch_size"], Int[Array, ""]]:
        """Return each side branch's first token, in batches, and the number of batches in use.

        Tokens are counted through all chunks, and -1 fills the rest.
        """
        has_own_anchor = (self.anchors >= 0) & (self.anchors != self.anchors[:, -1:])
        is_first = has_own_anchor & (jnp.diff(self.anchors, prepend=-1) != 0)
        batch_size = 1 if target.on_cpu() else min(ACCELERATOR_SIDE_BRANCHES, self.anchors.shape[1])
        firsts = jnp.flatnonzero(is_first, size=is_first.size, fill_value=-1)
        return firsts.reshape(-1, batch_size), -(-is_first.sum() // batch_size)


def _gather(arrays: Any, index: Array) -> Any:
    """Index each of `arrays` along its first axis, with a deterministic gradient."""

    def take(array: Array) -> Array:
        values = array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return taken_at(values, index)

    return jax.tree.map(take, arrays)


def _scatter_add(arrays: Any, index: Array, values: Any, unique: bool = False) -> Any:
    """Add `values` to each of `arrays` at `index`, deterministically."""

    def add(array: Array, summands: Array) -> Array:
        summands = summands if unique else merge_repeats(summands, index)
        return array.at[index].add(
            summands, unique_indices=unique, mode="promise_in_bounds", wrap_negative_indices=False
        )

    return jax.tree.map(add, arrays, values)


def _transition_to(
    location: _Location, decayed: _DecayedKeys, trees: _Trees
) -> tuple[Array, Array]:
    return _gather(decayed, location.chunk).transition_to(location, trees)


def _advance(decay: Array, keys: Array, u: Array, initial_state: Array) -> State:
    """Return the state at a token, from `transition_to` it and its chunk's initial state."""
    return decay * initial_state + keys.mT @ u


def _solve_with_inverse(
    trees: _Trees, inverse: Array, targets: Array, beta: Array, q: Array, decayed: _DecayedKeys
) -> tuple[Array, Array, Array]:
    """Compute what `_solve` does, from the inverse of `I + overlaps`."""
    heads = targets.shape[1]
    from_anchor = decayed.from_anchor()
    w = inverse @ (_repeat_heads(decayed.keys, heads) * from_anchor * beta)
    all_chunks = jnp.arange(len(q))
    last = q.shape[2] - 1
    on_main_branch = trees.members(all_chunks, last)
    main_anchors = trees.anchor_of(all_chunks, last)
    decay, keys = _transition_to(main_anchors, decayed, trees)
    inputs = _ScanInputs(main_anchors.chunk, on_main_branch, w, decay, keys)
    u, states = _scan_states(trees.rows, inputs, inverse @ targets)
    inter = (_repeat_heads(q, heads) * jnp.where(on_main_branch, from_anchor, 0)) @ states
    branch_inputs = _BranchInputs(w, q, decayed.coarse + decayed.fine)
    u, inter = _add_side_branches(trees, inter, branch_inputs, _AnchorInputs(decayed, u, states))
    return u, inter, states


@jax.custom_vjp
def _solve(trees: _Trees, overlaps: Array, *inputs: Any) -> tuple[Array, Array, Array]:
    """Return `u`, the inter-chunk part of the outputs, and each chunk's initial state.

    The inter-chunk part is what `q` reads from its anchor's state. `(I + overlaps) @ u` equals the
    targets, `beta * v`, less what the keys read from those states.
    """
    return _solve_with_inverse(trees, _inverse(overlaps), *inputs)


def _solve_fwd(trees: _Trees, overlaps: Array, *inputs: Any) -> tuple[Any, Any]:
    results, backward = jax.vjp(
        functools.partial(_solve_with_inverse, trees, _inverse(overlaps)), *inputs
    )
    return results, (backward, results[0])


def _solve_bwd(saved: Any, cotangents: Any) -> tuple[Any, ...]:
    """Compute the gradients. Adding `x` to the overlaps is like taking `x @ u` from the targets."""
    backward, u = saved
    d_targets, *d_others = backward(cotangents)
    return None, -d_targets @ u.mT, d_targets, *d_others


_solve.defvjp(_solve_fwd, _solve_bwd)


class _ScanInputs(NamedTuple):
    """These are the inputs of each chunk's iteration, none of which depends on a state."""

    source: Int[Array, " chunks"]
    """The chunk that holds the anchor of this chunk's last token."""
    members: Bool[Array, "chunks 1 chunk 1"]
    """A mask of the chunk's main branch."""
    w: Float[Array, "chunks heads chunk key_dim"]
    decay: Float[Array, "chunks heads 1 1"]
    keys: Float[Array, "chunks heads chunk key_dim"]
    """With `decay`, the transition from the source's initial state to that anchor."""


def _scan_chunks(
    iteration: Callable[..., Any],
    u: Array,
    states: Array,
    inputs: _ScanInputs,
    reads: Int[Array, "iterations rows"],
    reverse: bool = False,
) -> tuple[Array, Array]:
    """Call `iteration` for each chunk of all rows together, and return `u` and the states.

    The trip count is static, so no device waits for the host. An iteration is given the states at
    its `reads`. A CPU reads them at the end of the iteration before, once that has written its own:
    to read first and then write, it would copy all the states.
    """
    iterations, rows = reads.shape

    def step(carry: Any, indices: tuple[Array, ...]) -> tuple[Any, None]:
        u, states, read_ahead = carry
        start, current_reads, next_reads = indices
        read = read_ahead if target.on_cpu() else _gather(states, current_reads)

        def get(array: Array) -> Array:
            return lax.dynamic_slice_in_dim(array, start, rows, allow_negative_indices=False)

        def put(array: Array, values: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(
                array, values, start, 0, allow_negative_indices=False
            )

        u, states = iteration(u, states, read, jax.tree.map(get, inputs), get, put)
        return (u, states, _gather(states, next_reads)), None

    carry = u, states, _gather(states, reads[-1 if reverse else 0])
    indices = rows * jnp.arange(iterations), reads, jnp.roll(reads, 1 if reverse else -1, axis=0)
    (u, states, _), _ = lax.scan(step, carry, indices, reverse=reverse)
    return u, states


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scan_states(rows: int, inputs: _ScanInputs, u: Array) -> tuple[Array, Array]:
    """Compute each chunk's initial state, and correct the `u` of its main branch for it."""

    def iteration(
        u: Array, states: Array, source_state: Array, chunk: _ScanInputs, get: Any, put: Any
    ) -> Any:
        state = _advance(chunk.decay, chunk.keys, _gather(u, chunk.source), source_state)
        correction = jnp.where(chunk.members, chunk.w @ state, 0)
        return put(u, get(u) - correction), put(states, state)

    states = jnp.zeros((*u.shape[:2], inputs.keys.shape[-1], u.shape[-1]), u.dtype)
    return _scan_chunks(iteration, u, states, inputs, inputs.source.reshape(-1, rows))


def _scan_states_fwd(rows: int, inputs: _ScanInputs, u: Array) -> tuple[Any, Any]:
    results = _scan_states(rows, inputs, u)
    return results, (inputs, *results)


def _scan_states_bwd(
    rows: int, saved: Any, cotangents: tuple[Array, Array]
) -> tuple[_ScanInputs, Array]:
    """Run the scan in reverse. Each chunk adds its gradient to its source's, so children sum up.

    JAX's own gradient would copy all the states in every iteration.
    """
    inputs, u, states = saved

    def iteration(
        du: Array, d_states: Array, d_state: Array, chunk: _ScanInputs, get: Any, put: Any
    ) -> Any:
        d_state -= chunk.w.mT @ jnp.where(chunk.members, get(du), 0)
        return (
            _scatter_add(du, chunk.source, chunk.keys @ d_state, unique=True),
            _scatter_add(put(d_states, d_state), chunk.source, chunk.decay * d_state, unique=True),
        )

    all_chunks = jnp.arange(len(states)).reshape(-1, rows)
    du, d_states = _scan_chunks(iteration, *cotangents, inputs, all_chunks, reverse=True)
    dw = jnp.where(inputs.members, -du, 0) @ states.mT
    d_decay = (d_states * _gather(states, inputs.source)).sum((-2, -1), keepdims=True)
    d_keys = _gather(u, inputs.source) @ d_states.mT
    d_inputs = _ScanInputs(None, None, dw, d_decay, d_keys)  # type: ignore[arg-type]
    return d_inputs, du


_scan_states.defvjp(_scan_states_fwd, _scan_states_bwd)


class _BranchInputs(NamedTuple):
    """A side branch needs these arrays of its own chunk."""

    w: Float[Array, "chunks heads chunk key_dim"]
    q: Float[Array, "chunks key_heads chunk key_dim"]
    log_from_anchor: Float[Array, "chunks heads chunk"]


class _AnchorInputs(NamedTuple):
    """A side branch needs these arrays of its anchor's chunk."""

    decayed: _DecayedKeys
    u: Float[Array, "chunks heads chunk value_dim"]
    states: Float[Array, "chunks heads key_dim value_dim"]


def _branch_batch(trees: _Trees, firsts: Array) -> tuple[Array, Array, Callable[..., Any]]:
    """Return the chunks of some side branches, the chunks of their anchors, and a function.

    From the inputs at both, it computes what to add to `u` and to the inter-chunk outputs.
    """
    chunks, offsets = jnp.divmod(jnp.maximum(firsts, 0), trees.anchors.shape[1])
    members = trees.members(chunks, offsets) & (firsts >= 0)[:, None, None, None]
    anchor = trees.anchor_of(chunks, offsets)

    def additions(branch: _BranchInputs, source: _AnchorInputs) -> tuple[Array, Array]:
        state = _advance(*source.decayed.transition_to(anchor, trees), source.u, source.states)
        q = _repeat_heads(branch.q, state.shape[1]) * jnp.exp(branch.log_from_anchor)[..., None]
        return jnp.where(members, -(branch.w @ state), 0), jnp.where(members, q @ state, 0)

    return chunks, anchor.chunk, additions


@jax.custom_vjp
def _add_side_branches(
    trees: _Trees, inter: Array, branches: _BranchInputs, anchors: _AnchorInputs
) -> tuple[Array, Array]:
    """Add the side branches' part to `u` and to the inter-chunk outputs, and return both."""
    firsts, iterations = trees.side_branches()

    def iteration(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        u, inter = carry
        chunks, sources, additions = _branch_batch(trees, firsts[i])
        correction, read = additions(
            _gather(branches, chunks), _gather(anchors._replace(u=u), sources)
        )
        return _scatter_add(u, chunks, correction), _scatter_add(inter, chunks, read)

    return lax.fori_loop(0, iterations, iteration, (anchors.u, inter))


def _add_side_branches_fwd(
    trees: _Trees, inter: Array, branches: _BranchInputs, anchors: _AnchorInputs
) -> tuple[Any, Any]:
    u, inter = _add_side_branches(trees, inter, branches, anchors)
    return (u, inter), (trees, branches, anchors._replace(u=u))


def _add_side_branches_bwd(saved: Any, cotangents: tuple[Array, Array]) -> tuple[Any, ...]:
    """Compute the gradients by hand, as JAX can't reverse a loop with a dynamic trip count."""
    trees, branches, anchors = saved
    du, d_inter = cotangents
    firsts, iterations = trees.side_branches()

    def iteration(
        i: Array, sums: tuple[_BranchInputs, _AnchorInputs]
    ) -> tuple[_BranchInputs, _AnchorInputs]:
        d_branches, d_anchors = sums
        chunks, sources, additions = _branch_batch(trees, firsts[i])
        _, backward = jax.vjp(additions, _gather(branches, chunks), _gather(anchors, sources))
        d_branch, d_anchor = backward(_gather((d_anchors.u, d_inter), chunks))
        return _scatter_add(d_branches, chunks, d_branch), _scatter_add(
            d_anchors, sources, d_anchor
        )

    d_branches, d_anchors = jax.tree.map(jnp.zeros_like, (branches, anchors))
    sums = lax.fori_loop(0, iterations, iteration, (d_branches, d_anchors._replace(u=du)))
    return None, d_inter, *sums


_add_side_branches.defvjp(_add_side_branches_fwd, _add_side_branches_bwd)
