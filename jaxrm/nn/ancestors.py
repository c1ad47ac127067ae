"""Find each token's parent in a row of trees, and run a causal convolution over its ancestors."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxrm.nn import target
from jaxrm.nn.repeats import merge_repeats

Tokens = Int[Array, "rows length"]
"""An integer for each slot of a device's rows."""
Flat = Float[Array, "slots channels"]
"""All rows, concatenated. With three axes, XLA's CPU backend is slow to sum over tokens."""


@jax.vmap
def parents_of(positions: Tokens, subtree_end: Tokens) -> Tokens:
    """Return the slot of each token's parent, or -1 for a root.

    A first child follows its parent. Any other child has the same parent as the previous token at
    its depth.
    """
    slots = jnp.arange(len(positions))
    by_depth = jnp.argsort(positions, stable=True)
    is_first = (jnp.roll(subtree_end, 1) > slots)[by_depth]
    first_sibling = by_depth[lax.cummax(jnp.where(is_first, slots, 0))]
    parents = jnp.zeros_like(slots).at[by_depth].set(first_sibling - 1, unique_indices=True)
    return jnp.where(positions > 0, parents, -1)


def path_ends(
    x: Flat, parents: Tokens, tokens: Int[Array, "rows tokens"], count: int
) -> list[Flat]:
    """Return `x` at the last `count` tokens on the way from the root to each of `tokens`.

    The oldest comes first, and the token itself last. Places above the root are zero.
    """
    return [_at(x, slots) for slots in _last_slots(parents, tokens, count)]


def _last_slots(parents: Tokens, tokens: Array, count: int) -> list[Array]:
    """Return the slots that `path_ends` reads, counted through all rows, or -1 above a root."""
    rows, length = parents.shape
    slots = []
    for _ in range(count):
        exists = tokens >= 0
        index = jnp.maximum(tokens, 0)
        slots.append(jnp.where(exists, index + length * jnp.arange(rows)[:, None], -1).ravel())
        tokens = jnp.where(exists, jnp.take_along_axis(parents, index, axis=1), -1)
    return slots[::-1]


def _at(x: Flat, slots: Array) -> Flat:
    """Gather `x` at `slots`, with zeros for -1."""
    values = x.at[jnp.maximum(slots, 0)].get(mode="promise_in_bounds")
    return jnp.where(slots[:, None] >= 0, values, 0)


def weighted_sum(taps: Float[Array, "taps channels"], window: list[Flat]) -> Flat:
    """Return the convolution's output, from its inputs at each tap."""
    first, *others = map(jnp.multiply, taps, window)
    return sum(others, first)


@jax.custom_vjp
def convolve(x: Flat, taps: Float[Array, "taps channels"], parents: Tokens) -> Flat:
    """Apply a depthwise causal convolution that reads a token's ancestors, not its neighbours.

    `taps` weigh the oldest ancestor first and the token itself last. The result has their type.
    """
    return weighted_sum(taps, [*path_ends(x, parents, parents, len(taps) - 1), x])


def _convolve_bwd(saved: tuple[Flat, Array, Tokens], dy: Flat) -> tuple[Flat, Array, None]:
    """Compute the gradients of `convolve`.

    Nearly every token's ancestors are its neighbours, so their gradient is a shifted row. Only the
    tokens just after a branch scatter theirs, in batches.
    """
    x, taps, parents = saved
    count = len(x)
    ancestors = _last_slots(parents, parents, len(taps) - 1)
    window = [*(_at(x, slots) for slots in ancestors), x]
    d_taps = jnp.stack([(dy * tap_input).sum(0) for tap_input in window])
    shifted, far = [], []
    for distance, slots in zip(range(len(ancestors), 0, -1), ancestors, strict=True):
        is_near = slots == jnp.arange(count) - distance
        near = jnp.where(is_near[:, None], dy, 0)
        shifted.append(jnp.pad(near, ((0, distance), (0, 0)))[distance:])
        far.append(jnp.where(is_near, -1, slots))
    dx = weighted_sum(taps, [*shifted, dy]).astype(x.dtype)
    if not far:
        return dx, d_taps, None
    targets = jnp.concatenate(far)
    batch_size = min(16 if target.on_cpu() else 512, count)
    pending = jnp.flatnonzero(targets >= 0, size=targets.size + batch_size, fill_value=-1)

    def scatter(n: Array, dx: Flat) -> Flat:
        batch = lax.dynamic_slice_in_dim(pending, n * batch_size, batch_size)
        tap, slots = jnp.divmod(jnp.maximum(batch, 0), count)
        destinations = jnp.maximum(targets[batch], 0)
        values = jnp.where(batch[:, None] >= 0, taps[tap] * dy[slots], 0)
        merged = merge_repeats(values, destinations).astype(dx.dtype)
        return dx.at[destinations].add(merged, mode="promise_in_bounds")

    batches = -(-(targets >= 0).sum() // batch_size)
    return lax.fori_loop(0, batches, scatter, dx), d_taps, None


convolve.defvjp(lambda *inputs: (convolve(*inputs), inputs), _convolve_bwd)
