"""These are the bodies of the delta rule's four kernels.

`nn/delta_rule.py` explains chunks, anchors and initial states. Let `S` be the state at a token's
anchor, `a` the decay from there to the token, and `D[i, j]` the decay from token `j` to its
descendant `i`:

    W = D * beta[j];  T = inverse(I + strictly_lower(k @ k.T * W));  P = q @ k.T * W
    u = T @ (v - a * k @ S);  out = a * q @ S + P @ u

So here `u` is a token's correction before beta scales it, and its gradient through `T` is `dv`.
"""

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array

from jaxrm.nn.delta_kernels.program import (
    CHUNK,
    SQUARE,
    WIDTH,
    Named,
    Program,
    Segment,
    broadcast,
    scale_rows,
)
from jaxrm.nn.hopper import Ref


def prepare(p: Program) -> None:
    """Compute `T` and `P`. The inverse is built from diagonal blocks that double in size."""
    inputs = p.blocks()
    decays, earlier = p.decays()
    weights = decays * broadcast(p.machine.load(p.vector("beta"), 1), SQUARE, 1)
    scores = p.stage(p.matmul(inputs["q"], inputs["k"], transposed=True) * weights, "P")
    lower = jnp.where(earlier, p.matmul(inputs["k"], inputs["k"], transposed=True) * weights, 0)
    apart = p.machine.iota(SQUARE, 0) ^ p.machine.iota(SQUARE, 1)
    inverse = jnp.where(apart == 0, 1, jnp.where(apart == 1, -lower, 0))
    overlaps = p.stage(lower, "overlaps")
    for size in (2**level for level in range(1, CHUNK.bit_length() - 1)):
        blocks = p.stage(inverse, "inverse")
        corners = p.matmul(p.matmul(blocks, overlaps).astype(blocks.dtype), blocks)
        inverse = jnp.where((size <= apart) & (apart < 2 * size), -corners, inverse)
    p.machine.copy_out((p.stage(inverse, "T"), p.matrix("T")), (scores, p.matrix("P")))


def forward(program: Program) -> None:
    """Compute the initial states, `u` and the outputs."""
    machine = program.machine

    def step(p: Program, inputs: Named) -> None:
        def read_state(segment: Segment, sums: list[Array]) -> list[Array]:
            state = p.anchor_state(segment)
            weights = p.from_anchor(segment)
            p.state("at_start")[...] = state  # The last segment writes last.
            staged = p.stage(state, "state")
            reads = (scale_rows(p.matmul(inputs[name], staged), weights) for name in ("k", "q"))
            return list(map(jnp.add, sums, reads))

        k_read, q_read = p.fold(p.trees.by_chunk, read_state, [machine.full((CHUNK, WIDTH), 0)] * 2)

        @pl.when(p.last_anchor(p.chunk) < 0)
        def _() -> None:
            p.state("at_start")[...] = machine.full(p.state("at_start").shape, 0)

        targets = p.stage(inputs["v"][...].astype(jnp.float32) - k_read, "out")
        u = p.stage(p.matmul(inputs["T"], targets), "u")
        out = p.stage(machine.add_matmuls(q_read, [(inputs["P"], u)], transposed=False), "out")
        machine.copy_out((u, p.matrix("u")), (out, p.matrix("out")))

    program.sweep(step)


def backward(program: Program) -> None:
    """Compute the gradients of the initial states and of `v`.

    Each chunk collects the gradients of the later segments whose anchors it holds.
    """
    machine = program.machine

    def step(p: Program, inputs: Named) -> None:
        def collect(segment: Segment, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            state_decay, token_decays, beta = p.to_anchor(segment.anchor)
            d_state = p.d_anchor_state(segment)
            d_initial_state = sums[0] + state_decay * d_state
            du = scale_rows(p.matmul(inputs["k"], p.stage(d_state, "state")), token_decays * beta)
            return d_initial_state, sums[1] + du

        zeros = machine.full(p.state("at_start").shape, 0), machine.full((CHUNK, WIDTH), 0)
        d_initial_state, du = p.fold(p.trees.by_anchor, collect, zeros)
        p.state("d_at_start")[...] = d_initial_state
        du = machine.add_matmuls(
            du, [(inputs["P"], inputs["d_out"])], transposed=False, left_transposed=True
        )
        operands = [(inputs["T"], p.stage(du, "dv"))]
        dv = machine.add_matmuls(
            machine.full(du.shape, 0), operands, transposed=False, left_transposed=True
        )
        machine.copy_out((p.stage(dv, "dv"), p.matrix("dv")))

    program.sweep(step, reverse=True)


def gradients(p: Program) -> None:
    """Compute one head's part of the gradients of `q`, `k` and the gates.

    Beta's gradient has two parts: "to_own" through the chunk's own tokens, and "to_later" through
    later chunks. The log-decay's is "as_reader", which a token gets by reading a state or by being
    an anchor, less beta times beta's gradient.
    """
    machine = p.machine
    inputs = p.blocks()
    q, k, u, d_out, dv = (inputs[name] for name in ("q", "k", "u", "d_out", "dv"))

    decays, earlier = p.decays()
    betas = broadcast(machine.load(p.vector("beta"), 1), SQUARE, 1)
    d_scores = p.matmul(d_out, u, transposed=True) * decays
    d_overlaps = jnp.where(earlier, -p.matmul(dv, u, transposed=True) * decays, 0)
    d_qk = p.stage(d_scores * betas, "d_qk")
    d_kk = p.stage(d_overlaps * betas, "d_kk")
    d_betas = d_scores * p.matmul(q, k, transposed=True) + d_overlaps * p.matmul(
        k, k, transposed=True
    )
    to_own = d_betas.sum(0)
    as_reader = (d_betas * betas).sum(1)
    p.vector("to_own")[...] = to_own

    def through_state(segment: Segment, sums: list[Array]) -> list[Array]:
        state = p.stage(p.anchor_state(segment), "state")
        weights = p.from_anchor(segment)
        rows = scale_rows(d_out[...], weights), scale_rows(dv[...], -weights)
        return [
            machine.add_matmuls(total, [(x.astype(k.dtype), state)], transposed=True)
            for total, x in zip(sums, rows, strict=True)
        ]

    dq, dk = p.fold(p.trees.by_chunk, through_state, [machine.full(k.shape, 0)] * 2)
    as_reader += _row_dots(dq, q) + _row_dots(dk, k)
    dq = machine.add_matmuls(dq, [(d_qk, k)], transposed=False)
    machine.copy_out((p.stage(dq, "far_keys"), p.matrix("dq")))
    dk = machine.add_matmuls(dk, [(d_kk, k)], transposed=False)
    dk = machine.add_matmuls(dk, [(d_qk, q), (d_kk, k)], transposed=False, left_transposed=True)

    def through_anchor(segment: Segment, sums: list[Array]) -> list[Array]:
        dk, as_reader, to_later = sums
        state_decay, token_decays, beta = p.to_anchor(segment.anchor)
        d_state = p.d_anchor_state(segment)
        via_state = state_decay * (d_state * machine.load(p.state("at_start"))).sum(1).sum()
        d_keys = scale_rows(p.matmul(u, p.stage(d_state, "state"), transposed=True), token_decays)
        d_beta = _row_dots(d_keys, k)
        is_anchor = p.chunk * CHUNK + machine.iota((CHUNK,), 0) == segment.anchor
        as_anchor = jnp.where(is_anchor, via_state + (beta * d_beta).sum(), 0)
        return [dk + scale_rows(d_keys, beta), as_reader + as_anchor, to_later + d_beta]

    sums = [dk, as_reader, machine.full((CHUNK,), 0)]
    dk, as_reader, to_later = p.fold(p.trees.by_anchor, through_anchor, sums)
    p.vector("as_reader")[...] = as_reader
    p.vector("to_later")[...] = to_later
    machine.copy_out((p.stage(dk, "far_keys"), p.matrix("dk")))


def _row_dots(block: Array, other: Ref) -> Array:
    return (block * other[...].astype(jnp.float32)).sum(1)
