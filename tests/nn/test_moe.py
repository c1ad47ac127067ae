"""Blocks of one expert, against every expert on every token, and what they cost."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrm.nn import moe, target
from tests.nn import expert_cost

TOKENS, EXPERTS, HIDDEN, WIDTH = 150, 9, 6, 5


def every_expert(weights, x, chosen, shares):
    inner = jnp.tanh(jnp.einsum("th,ewh->tew", x, weights["up"]))
    of_expert = (jax.nn.one_hot(chosen, EXPERTS) * shares[..., None]).sum(1)
    return jnp.einsum("tew,ehw,te->th", inner, weights["down"], of_expert)


def in_blocks(weights, x, chosen, shares):
    return moe.mix_experts(expert_cost.EXPERT, weights, {}, x, chosen, shares)


@pytest.mark.parametrize("on_cpu", [True, False])
def test_no_routing_drops_a_token(on_cpu, monkeypatch):
    monkeypatch.setattr(target, "on_cpu", lambda: on_cpu)
    rng = np.random.default_rng(0)
    up, down, x, shares, cotangent = (
        jnp.asarray(rng.standard_normal(shape, np.float32))
        for shape in (
            *((EXPERTS, WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH)),
            *((TOKENS, HIDDEN), (TOKENS, 2), (TOKENS, HIDDEN)),
        )
    )

    def with_gradients(mix):
        def run(chosen):
            weights = {"up": up, "down": down}
            y, backward = jax.vjp(lambda w, x, s: mix(w, x, chosen, s), weights, x, shares)
            return y, backward(cotangent)

        return jax.jit(run)

    ours, reference = with_gradients(in_blocks), with_gradients(every_expert)
    even = rng.integers(0, EXPERTS, (TOKENS, 2))
    crowded = np.full((TOKENS, 2), EXPERTS - 1)
    most_blocks = np.r_[: EXPERTS - 1, crowded.ravel()][: crowded.size].reshape(TOKENS, 2)
    padded = np.where(rng.random((TOKENS, 1)) < 0.5, even, EXPERTS)
    for chosen in (even, crowded, most_blocks, padded, crowded + 1):
        for found, expected in zip(
            *map(jax.tree.leaves, (ours(chosen), reference(chosen))), strict=True
        ):
            np.testing.assert_allclose(found, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(("on_cpu", "tokens"), [(True, 7), (False, 4), (False, 7)])
def test_a_few_tokens_read_their_own_layer_of_a_stack(on_cpu, tokens, monkeypatch):
    monkeypatch.setattr(target, "on_cpu", lambda: on_cpu)
    rng = np.random.default_rng(0)
    up, down = rng.standard_normal((2, 3, EXPERTS, WIDTH, HIDDEN), np.float32)
    stack = {"up": up, "down": down.swapaxes(2, 3)}
    x, shares = (rng.standard_normal((tokens, size), np.float32) for size in (HIDDEN, 2))
    chosen = rng.integers(0, EXPERTS, (tokens, 2))
    chosen[0] = EXPERTS - 1, EXPERTS
    mix = jax.jit(moe.mix_from_stack, static_argnums=0)
    expected = every_expert({name: all_[1] for name, all_ in stack.items()}, x, chosen, shares)
    found = mix(expert_cost.EXPERT, stack, 1, x, chosen, shares)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_padding_takes_no_turn():
    blocking = moe.Blocking(size=4, per_iteration=1, iterations=20)
    chosen = np.full((32, 2), EXPERTS)
    chosen[:5] = 0, 7
    assert jax.jit(lambda c: moe.Routes.of(c, EXPERTS, blocking).iterations)(chosen) == 4


def test_the_compiler_counts_the_chosen_experts():
    assert 1 <= expert_cost.share_of_chosen(jax.devices()[0]) < 1.35
