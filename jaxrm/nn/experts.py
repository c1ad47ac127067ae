"""Compute each token's chosen experts and no others, and drop no token.

The choices are sorted into blocks that each belong to one expert, and a loop runs over the blocks
that are in use. An expert's last block is filled up with zeros, which is all the waste there is.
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
"""Up to about here, an accelerator computes every expert in the time that it needs to read them."""

Arrays = dict[str, Array]
"""Weights by name. Those of all experts have a leading axis over them."""


@dataclasses.dataclass(frozen=True)
class Blocking:
    size: int
    """The tokens in a block."""
    together: int
    """The blocks in one turn of the loop."""
    turns: int
    """Enough for any routing."""

    @classmethod
    def of(cls, choices: int, experts: int) -> "Blocking":
        """A block holds about a quarter of an expert's mean load, if that is a product worth
        starting. An accelerator takes many blocks at once, to fill its cores.
        """
        least, most, together = (64, 256, 1) if target.on_cpu() else (128, 512, 32)
        mean = 1 << (-(-choices // experts) - 1).bit_length()
        size = min(max(mean // 4, min(mean, least)), most)
        return cls.sized(size, choices, experts, min(together, max(experts // 4, 1)))

    @classmethod
    def sized(cls, size: int, choices: int, experts: int, together: int = 1) -> "Blocking":
        blocks = (choices + min(experts, choices) * (size - 1)) // size
        together = min(together, blocks)
        return cls(size, together, -(-blocks // together))

    @property
    def blocks(self) -> tuple[int, ...]:
        return (self.turns, self.together) if self.together > 1 else (self.turns,)

    def over_turn(self, of_block: Callable[..., Any]) -> Callable[..., Any]:
        return jax.vmap(of_block) if self.together > 1 else of_block


class Routes(NamedTuple):
    """Where each choice is computed. An index past the end of its array stands for nothing."""

    places: Int[Array, "tokens chosen"]
    """Among the rows of all blocks."""
    choices: Int[Array, "*blocks size"]
    """The inverse: each row's place among all choices."""
    experts: Int[Array, " *blocks"]
    turns: Int[Array, ""]
    """Those that have a block in use."""
    starts: Int[Array, " experts+1"]
    """Each expert's first block, and then the number of blocks in use."""

    @classmethod
    def of(cls, chosen: Int[Array, "tokens chosen"], experts: int, blocking: Blocking) -> "Routes":
        """A choice of the expert number `experts` gets no place."""
        count, size = chosen.size, blocking.size
        blocks = blocking.turns * blocking.together
        in_order, order = lax.sort_key_val(chosen.ravel(), jnp.arange(count))
        firsts = jnp.searchsorted(in_order, jnp.arange(experts + 1), method="compare_all")
        starts = jnp.cumulative_sum(-(-jnp.diff(firsts) // size), include_initial=True)
        rows = jnp.arange(count) + _rows_at(starts * size - firsts, in_order)
        rows = jnp.where(in_order < experts, rows, blocks * size)
        owners = jnp.sum(jnp.arange(blocks)[:, None] >= starts[1:-1], axis=1)
        choices = jnp.full(blocks * size, count).at[rows].set(order, mode="drop")
        return cls(
            jnp.zeros_like(rows).at[order].set(rows, unique_indices=True).reshape(chosen.shape),
            choices.reshape(*blocking.blocks, size),
            owners.reshape(blocking.blocks),
            -(-starts[-1] // blocking.together),
            starts,
        )

    def tokens(self, turn: Array) -> Array:
        return self.choices[turn] // self.places.shape[1]

    def collected(self, rows: Float[Array, "*blocks size width"]) -> Array:
        """The sum of each token's rows, in an order that is always the same."""
        flat = rows.reshape(-1, rows.shape[-1])
        parts = (_rows_at(flat, places).astype(jnp.float32) for places in self.places.T)
        return functools.reduce(jnp.add, parts).astype(rows.dtype)


class Expert(NamedTuple):
    """One expert, in two halves. The backward pass starts from what lies between them."""

    widen: Callable[[Arrays, Array], Any]
    """From its weights and a block of tokens."""
    narrow: Callable[[Arrays, Any, Array], Array]
    """From its weights, the result of `widen`, and its share in each token."""

    def whole(self, weights: Arrays, x: Array, shares: Array) -> Array:
        return self.narrow(weights, self.widen(weights, x), shares)


def mix_experts(
    expert: Expert,
    trained: Arrays,
    frozen: Arrays,
    x: Float[Array, "tokens hidden"],
    chosen: Int[Array, "tokens chosen"],
    shares: Float[Array, "tokens chosen"],
) -> Float[Array, "tokens hidden"]:
    """The sum over each token's `chosen` experts. A number past the last expert names none."""
    experts = len(next(iter((trained | frozen).values())))
    blocking = Blocking.of(chosen.size, experts)
    return _mix(expert, blocking, trained, x, shares, frozen, Routes.of(chosen, experts, blocking))


def mix_from_stack(
    expert: Expert,
    stack: Arrays,
    layer: Int[Array, ""],
    x: Float[Array, "tokens hidden"],
    chosen: Int[Array, "tokens chosen"],
    shares: Float[Array, "tokens chosen"],
) -> Float[Array, "tokens hidden"]:
    """`mix_experts` for a few tokens, with no gradient, from the weights of all layers' experts.

    To take a layer out of those would copy more than is then read.
    """
    experts = next(iter(stack.values())).shape[1]
    weights = {name: all_.reshape(-1, *all_.shape[2:]) for name, all_ in stack.items()}
    first = layer * experts
    if target.on_cpu():
        blocking = Blocking.of(chosen.size, experts)
        routes = Routes.of(chosen, experts, blocking)
        routes = routes._replace(experts=first + routes.experts)
        return _forward(expert, blocking, {}, x, shares, weights, routes)[0]
    # Every turn of a loop would wait for the host.
    if chosen.size > experts:
        of_experts = (jax.nn.one_hot(chosen, experts) * shares[..., None]).sum(1).T
        own = {name: all_[layer] for name, all_ in stack.items()}
        rows = jax.vmap(expert.whole, (0, None, 0))(own, x, of_experts)
        return rows.astype(jnp.float32).sum(0).astype(x.dtype)
    own = _of_experts(weights, first + jnp.minimum(chosen, experts - 1).ravel())
    tokens = jnp.repeat(x, chosen.shape[1], axis=0)[:, None]
    rows = jax.vmap(expert.whole)(
        own, tokens, jnp.where(chosen < experts, shares, 0).reshape(-1, 1)
    )
    return rows.reshape(*chosen.shape, -1).astype(jnp.float32).sum(1).astype(x.dtype)


def _rows_at(array: Array, indices: Array) -> Array:
    return array.at[indices].get(mode="fill", fill_value=0)


def _of_experts(weights: Arrays, experts: Array) -> Arrays:
    return {name: all_.at[experts].get(mode="promise_in_bounds") for name, all_ in weights.items()}


def _over_turns(one_turn: Callable[[Any, Any], Any], sums: Any, routes: Routes) -> Any:
    """As `lax.scan`, but it stops after the turns in use. The others' results are zero."""

    def body(turn: Array, state: Any) -> Any:
        sums, results = one_turn(state[0], turn)
        return sums, jax.tree.map(lambda all_, one: put(all_, one, turn), state[1], results)

    def put(stacked: Array, one: Array, turn: Array) -> Array:
        return lax.dynamic_update_index_in_dim(stacked, one.astype(stacked.dtype), turn, 0)

    def zeros(one: Any) -> Array:
        # To write into 16 bits, a CPU's compiler converts the whole array in every turn.
        dtype = jnp.float32 if target.on_cpu() else one.dtype
        return jnp.zeros((len(routes.experts), *one.shape), dtype)

    _, like = jax.eval_shape(one_turn, sums, routes.turns)
    sums, stacked = lax.fori_loop(0, routes.turns, body, (sums, jax.tree.map(zeros, like)))
    return sums, jax.tree.map(lambda all_, one: all_.astype(one.dtype), stacked, like)


def _forward(
    expert: Expert,
    blocking: Blocking,
    trained: Arrays,
    x: Array,
    shares: Array,
    frozen: Arrays,
    routes: Routes,
) -> tuple[Array, Any]:
    @blocking.over_turn
    def compute(weights: Arrays, x: Array, shares: Array) -> tuple[Array, Any]:
        inner = expert.widen(weights, x)
        return expert.narrow(weights, inner, shares), inner

    def one_turn(_: None, turn: Array) -> Any:
        weights = _of_experts(trained | frozen, routes.experts[turn])
        tokens = _rows_at(x, routes.tokens(turn))
        return None, compute(weights, tokens, _rows_at(shares.ravel(), routes.choices[turn]))

    _, (rows, inner) = _over_turns(one_turn, None, routes)
    inner = jax.tree.map(lambda a: checkpoint_name(a, "projection"), inner)
    return routes.collected(rows), (trained, x, shares, frozen, routes, inner)


def _backward(expert: Expert, blocking: Blocking, saved: Any, cotangent: Array) -> tuple[Any, ...]:
    trained, x, shares, frozen, routes, inner = saved

    @blocking.over_turn
    def compute(own: Arrays, rest: Arrays, x: Array, shares: Array, inner: Any, of_y: Array) -> Any:
        # The results of the two halves are not used, so the compiler leaves their products out.
        _, narrow = jax.vjp(lambda w, *args: expert.narrow(w | rest, *args), own, inner, shares)
        _, widen = jax.vjp(lambda w, x: expert.widen(w | rest, x), own, x)
        from_narrow, of_inner, of_shares = narrow(of_y)
        from_widen, of_x = widen(of_inner)
        return jax.tree.map(jnp.add, from_narrow, from_widen), of_x, of_shares

    def one_turn(sums: Arrays, turn: Array) -> Any:
        experts, tokens = routes.experts[turn], routes.tokens(turn)
        of_weights, of_x, of_shares = compute(
            *(_of_experts(weights, experts) for weights in (trained, frozen)),
            _rows_at(x, tokens),
            _rows_at(shares.ravel(), routes.choices[turn]),
            jax.tree.map(lambda a: a[turn], inner),
            _rows_at(cotangent, tokens),
        )
        sums = {name: _add_at(sums[name], experts, part) for name, part in of_weights.items()}
        return sums, (of_x, of_shares)

    zeros = {name: jnp.zeros(weight.shape, jnp.float32) for name, weight in trained.items()}
    sums, (of_x, of_shares) = _over_turns(one_turn, zeros, routes)
    of_weights = {name: sums[name].astype(weight.dtype) for name, weight in trained.items()}
    of_shares = _rows_at(of_shares.ravel(), routes.places)
    return of_weights, routes.collected(of_x), of_shares, None, None


def _add_at(sums: Array, experts: Array, parts: Array) -> Array:
    if experts.ndim:
        merged = merge_repeats(parts.astype(sums.dtype), experts)
        return sums.at[experts].add(merged, mode="promise_in_bounds")
    return lax.dynamic_update_index_in_dim(sums, sums[experts] + parts, experts, 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _mix(expert: Expert, blocking: Blocking, *arrays: Any) -> Array:
    """JAX can't differentiate a loop whose length is data."""
    return _forward(expert, blocking, *arrays)[0]


_mix.defvjp(_forward, _backward)
