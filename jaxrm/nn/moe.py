"""Compute a dropless MoE in plain JAX: each token's top-k experts, and no others.

As in MegaBlocks, the (token, expert) choices are sorted into blocks that each belong to one expert.
A loop runs over the blocks that are in use. An expert's last block is padded with zeros, and that
is the only wasted work.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from jaxrm.nn import target
from jaxrm.nn.repeats import merge_repeats

FEW_TOKENS = 512
"""The number of tokens up to which reading all experts takes as long as computing them all."""

Arrays = dict[str, Array]
"""Weights by name. Where they hold all experts, the leading axis runs over those."""


@dataclasses.dataclass(frozen=True)
class Blocking:
    """This says how the sorted choices are cut into blocks, and the blocks into iterations."""

    size: int
    """The number of tokens in a block."""
    per_iteration: int
    """The number of blocks in one iteration of the loop."""
    iterations: int
    """A number of iterations that is enough for any routing."""

    @classmethod
    def of(cls, choices: int, experts: int) -> "Blocking":
        """Choose the blocking for the device that the program will run on.

        A block holds about a quarter of an expert's mean load, if that is a matmul worth starting.
        An accelerator takes many blocks at once, to fill its cores.
        """
        min_size, max_size, per_iteration = (64, 256, 1) if target.on_cpu() else (128, 512, 32)
        # The mean load is rounded up to a power of two.
        mean_load = 1 << (-(-choices // experts) - 1).bit_length()
        size = min(max(mean_load // 4, min(mean_load, min_size)), max_size)
        return cls.sized(size, choices, experts, min(per_iteration, max(experts // 4, 1)))

    @classmethod
    def sized(cls, size: int, choices: int, experts: int, per_iteration: int = 1) -> "Blocking":
        """Return a blocking with blocks of `size` tokens, and enough of them for any routing."""
        blocks = (choices + min(experts, choices) * (size - 1)) // size
        per_iteration = min(per_iteration, blocks)
        return cls(size, per_iteration, -(-blocks // per_iteration))

    @property
    def blocks(self) -> tuple[int, ...]:
        """Return the leading axes of an array that has an entry for each block."""
        return (
            (self.iterations, self.per_iteration) if self.per_iteration > 1 else (self.iterations,)
        )

    def over_blocks(self, block_fn: Callable[..., Any]) -> Callable[..., Any]:
        """Turn a function of one block into a function of an iteration's blocks."""
        return jax.vmap(block_fn) if self.per_iteration > 1 else block_fn


class Routes(NamedTuple):
    """Routes say in which row of which block each choice is computed.

    An index past the end of its array stands for padding.
    """

    rows_of_choices: Int[Array, "tokens chosen"]
    """Each choice's row, counted through all blocks."""
    choices: Int[Array, "*blocks size"]
    """The inverse permutation: each row's index among all choices."""
    experts: Int[Array, " *blocks"]
    """Each block's expert."""
    iterations: Int[Array, ""]
    """The number of iterations that have a block in use."""
    starts: Int[Array, " experts+1"]
    """Each expert's first block, and then the number of blocks in use."""

    @classmethod
    def of(cls, chosen: Int[Array, "tokens chosen"], experts: int, blocking: Blocking) -> "Routes":
        """Sort the choices by expert. The number `experts` marks padding, which gets no row."""
        count, size = chosen.size, blocking.size
        blocks = blocking.iterations * blocking.per_iteration
        in_order, order = lax.sort_key_val(chosen.ravel(), jnp.arange(count))
        firsts = jnp.searchsorted(in_order, jnp.arange(experts + 1), method="compare_all")
        starts = jnp.cumulative_sum(-(-jnp.diff(firsts) // size), include_initial=True)
        rows = jnp.arange(count) + _rows_at(starts * size - firsts, in_order)
        rows = jnp.where(in_order < experts, rows, blocks * size)
        block_experts = jnp.sum(jnp.arange(blocks)[:, None] >= starts[1:-1], axis=1)
        choices = jnp.full(blocks * size, count).at[rows].set(order, mode="drop")
        return cls(
            jnp.zeros_like(rows).at[order].set(rows, unique_indices=True).reshape(chosen.shape),
            choices.reshape(*blocking.blocks, size),
            block_experts.reshape(blocking.blocks),
            -(-starts[-1] // blocking.per_iteration),
            starts,
        )

    def tokens(self, iteration: Array) -> Array:
        """Return the token in each row of an iteration's blocks."""
        return self.choices[iteration] // self.rows_of_choices.shape[1]

    def combine(self, rows: Float[Array, "*blocks size width"]) -> Array:
        """Sum each token's rows, in an order that is always the same."""
        flat = rows.reshape(-1, rows.shape[-1])
        parts = (_rows_at(flat, indices).astype(jnp.float32) for indices in self.rows_of_choices.T)
        return functools.reduce(jnp.add, parts).astype(rows.dtype)


class Expert(NamedTuple):
    """An expert is an MLP in two halves. The backward pass starts from the values between them."""

    up: Callable[[Arrays, Array], Any]
    """The function from its weights and a block of tokens to the inner activations."""
    down: Callable[[Arrays, Any, Array], Array]
    """The function from its weights, those activations and each token's gate to the output."""

    def whole(self, weights: Arrays, x: Array, gates: Array) -> Array:
        return self.down(weights, self.up(weights, x), gates)


def mix_experts(
    expert: Expert,
    trained: Arrays,
    frozen: Arrays,
    x: Float[Array, "tokens hidden"],
    chosen: Int[Array, "tokens chosen"],
    gates: Float[Array, "tokens chosen"],
) -> Float[Array, "tokens hidden"]:
    """Sum the outputs of each token's `chosen` experts, weighted by the router's `gates`.

    A number past the last expert chooses none.
    """
    experts = len(next(iter((trained | frozen).values())))
    blocking = Blocking.of(chosen.size, experts)
    return _mix(expert, blocking, trained, x, gates, frozen, Routes.of(chosen, experts, blocking))


def mix_from_stack(
    expert: Expert,
    stack: Arrays,
    layer: Int[Array, ""],
    x: Float[Array, "tokens hidden"],
    chosen: Int[Array, "tokens chosen"],
    gates: Float[Array, "tokens chosen"],
) -> Float[Array, "tokens hidden"]:
    """Compute `mix_experts` for a few tokens, with no gradient, from all layers' stacked weights.

    Slicing one layer out of the stack would copy more than is then read.
    """
    experts = next(iter(stack.values())).shape[1]
    weights = {name: array.reshape(-1, *array.shape[2:]) for name, array in stack.items()}
    first_expert = layer * experts
    if target.on_cpu():
        blocking = Blocking.of(chosen.size, experts)
        routes = Routes.of(chosen, experts, blocking)
        routes = routes._replace(experts=first_expert + routes.experts)
        return _forward(expert, blocking, {}, x, gates, weights, routes)[0]
    # On an accelerator, every iteration of a dynamic loop would wait for the host.
    if chosen.size > experts:  # Compute every expert on every token.
        dense_gates = (jax.nn.one_hot(chosen, experts) * gates[..., None]).sum(1).T
        selected = {name: array[layer] for name, array in stack.items()}
        rows = jax.vmap(expert.whole, (0, None, 0))(selected, x, dense_gates)
        return rows.astype(jnp.float32).sum(0).astype(x.dtype)
    selected = _select_experts(weights, first_expert + jnp.minimum(chosen, experts - 1).ravel())
    tokens = jnp.repeat(x, chosen.shape[1], axis=0)[:, None]
    rows = jax.vmap(expert.whole)(
        selected, tokens, jnp.where(chosen < experts, gates, 0).reshape(-1, 1)
    )
    return rows.reshape(*chosen.shape, -1).astype(jnp.float32).sum(1).astype(x.dtype)


def _rows_at(array: Array, indices: Array) -> Array:
    """Gather along the first axis, with zeros for an index past its end."""
    return array.at[indices].get(mode="fill", fill_value=0)


def _select_experts(weights: Arrays, experts: Array) -> Arrays:
    return {
        name: array.at[experts].get(mode="promise_in_bounds") for name, array in weights.items()
    }


def _scan_used_blocks(step: Callable[[Any, Any], Any], sums: Any, routes: Routes) -> Any:
    """Work as `lax.scan` does, but stop after the iterations in use. Later results are zero."""

    def body(iteration: Array, state: Any) -> Any:
        sums, results = step(state[0], iteration)
        return sums, jax.tree.map(
            lambda array, result: put(array, result, iteration), state[1], results
        )

    def put(stacked: Array, result: Array, iteration: Array) -> Array:
        return lax.dynamic_update_index_in_dim(stacked, result.astype(stacked.dtype), iteration, 0)

    def zeros(result: Any) -> Array:
        # To write into 16 bits, a CPU's compiler converts the whole array in every iteration.
        dtype = jnp.float32 if target.on_cpu() else result.dtype
        return jnp.zeros((len(routes.experts), *result.shape), dtype)

    _, shapes = jax.eval_shape(step, sums, routes.iterations)
    sums, stacked = lax.fori_loop(0, routes.iterations, body, (sums, jax.tree.map(zeros, shapes)))
    return sums, jax.tree.map(lambda array, result: array.astype(result.dtype), stacked, shapes)


def _forward(
    expert: Expert,
    blocking: Blocking,
    trained: Arrays,
    x: Array,
    gates: Array,
    frozen: Arrays,
    routes: Routes,
) -> tuple[Array, Any]:
    """Compute the blocks in use, and return the output with what the backward pass needs."""

    @blocking.over_blocks
    def compute(weights: Arrays, x: Array, gates: Array) -> tuple[Array, Any]:
        inner = expert.up(weights, x)
        return expert.down(weights, inner, gates), inner

    def step(_: None, iteration: Array) -> Any:
        weights = _select_experts(trained | frozen, routes.experts[iteration])
        tokens = _rows_at(x, routes.tokens(iteration))
        return None, compute(weights, tokens, _rows_at(gates.ravel(), routes.choices[iteration]))

    _, (rows, inner) = _scan_used_blocks(step, None, routes)
    inner = jax.tree.map(lambda a: checkpoint_name(a, "projection"), inner)
    return routes.combine(rows), (trained, x, gates, frozen, routes, inner)


def _backward(expert: Expert, blocking: Blocking, saved: Any, cotangent: Array) -> tuple[Any, ...]:
    """Compute the gradients block by block, from the saved inner activations."""
    trained, x, gates, frozen, routes, inner = saved

    @blocking.over_blocks
    def compute(
        trained: Arrays, frozen: Arrays, x: Array, gates: Array, inner: Any, dy: Array
    ) -> Any:
        # The results of the two halves are not used, so the compiler leaves their matmuls out.
        _, down_vjp = jax.vjp(
            lambda w, *args: expert.down(w | frozen, *args), trained, inner, gates
        )
        _, up_vjp = jax.vjp(lambda w, x: expert.up(w | frozen, x), trained, x)
        d_from_down, d_inner, d_gates = down_vjp(dy)
        d_from_up, dx = up_vjp(d_inner)
        return jax.tree.map(jnp.add, d_from_down, d_from_up), dx, d_gates

    def step(sums: Arrays, iteration: Array) -> Any:
        experts = routes.experts[iteration]
        tokens = routes.tokens(iteration)
        d_weights, dx, d_gates = compute(
            _select_experts(trained, experts),
            _select_experts(frozen, experts),
            _rows_at(x, tokens),
            _rows_at(gates.ravel(), routes.choices[iteration]),
            jax.tree.map(lambda a: a[iteration], inner),
            _rows_at(cotangent, tokens),
        )
        sums = {name: _add_at(sums[name], experts, part) for name, part in d_weights.items()}
        return sums, (dx, d_gates)

    zeros = {name: jnp.zeros(weight.shape, jnp.float32) for name, weight in trained.items()}
    sums, (dx, d_gates) = _scan_used_blocks(step, zeros, routes)
    d_weights = {name: sums[name].astype(weight.dtype) for name, weight in trained.items()}
    d_gates = _rows_at(d_gates.ravel(), routes.rows_of_choices)
    return d_weights, routes.combine(dx), d_gates, None, None


def _add_at(sums: Array, experts: Array, parts: Array) -> Array:
    """Add the weight gradients of one or several blocks to those of their experts."""
    if experts.ndim:
        merged = merge_repeats(parts.astype(sums.dtype), experts)
        return sums.at[experts].add(merged, mode="promise_in_bounds")
    return lax.dynamic_update_index_in_dim(sums, sums[experts] + parts, experts, 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _mix(expert: Expert, blocking: Blocking, *arrays: Any) -> Array:
    """Run the loop, with a custom gradient: JAX can't reverse a loop with a dynamic trip count."""
    return _forward(expert, blocking, *arrays)[0]


_mix.defvjp(_forward, _backward)
