"""The compiler's FLOPs for a layer of 128 experts, of which a token chooses 8."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
from hlo_cost import Program
from jax.sharding import PartitionSpec as P

from jaxrm.nn.linear.matmul import project
from jaxrm.nn.moe import Blocking, Expert, mix_experts
from jaxrm.parallel.programs import program
from jaxrm.parallel.sharding import MeshShape

TOKENS, EXPERTS, CHOSEN, HIDDEN, WIDTH = 16384, 128, 8, 2048, 768
EXPERT = Expert(
    lambda w, x: project(x, w["up"]),
    lambda w, up, shares: project(jnp.tanh(up) * shares[:, None], w["down"]),
)


def counted(compiled):
    return compiled.cost_analysis()["flops"]


def of_products(compiled):
    """From the program's text. The compiler gives no count for a card that is absent."""
    return sum(charge.flops for charge in Program(compiled.as_text(), turns=1, keys=0).whole())


def share_of_chosen(device, count=counted):
    """A forward and backward pass at the worst routing, over the matmuls of the chosen experts.

    The compiler counts a loop's body once. So a turn costs what a second copy of the body adds.
    """
    mesh, dtype, turns = MeshShape().build([device]), jnp.dtype("bfloat16"), []

    def both_passes(weights, x, chosen, shares):
        turns.append(Blocking.of(chosen.size, EXPERTS).iterations)
        y, backward = jax.vjp(
            lambda w, x: mix_experts(EXPERT, w, {}, x, chosen, shares), weights, x
        )
        return backward(y)

    def flops(copies):
        def loop(first, last, body, state, real=jax.lax.fori_loop):
            def repeated(turn, state):
                return functools.reduce(lambda s, i: body(turn + i, s), range(copies), state)

            return real(first, last, repeated, state)

        shapes = {"up": (EXPERTS, WIDTH, HIDDEN), "down": (EXPERTS, HIDDEN, WIDTH)}
        with mock.patch("jax.lax.fori_loop", loop):
            lowered = program(both_passes, mesh, P(), P(), dtype).lower(
                {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()},
                jax.ShapeDtypeStruct((TOKENS, HIDDEN), dtype),
                jax.ShapeDtypeStruct((TOKENS, CHOSEN), jnp.int32),
                jax.ShapeDtypeStruct((TOKENS, CHOSEN), jnp.float32),
            )
        return count(lowered.compile())

    once, twice = flops(1), flops(2)
    chosen = 3 * 2 * TOKENS * CHOSEN * 2 * HIDDEN * WIDTH
    return (once + (turns[0] - 1) * (twice - once)) / chosen
