"""The delta rule and the convolution on random forests, against `transformers` on each text."""

import functools

import jax
import numpy as np
import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from jaxrm.forest.trees import merge
from jaxrm.nn import target
from jaxrm.nn.ancestors import convolve, parents_of
from jaxrm.nn.delta_kernels.rule import fused_delta_rule
from jaxrm.nn.delta_rule import tree_delta_rule

ROWS, LENGTH, KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM = 3, 150, 2, 4, 8, 6


def random_texts(rng, longest_run):
    """Each leaves an earlier text anywhere, or nearly at its end, or starts a new tree."""
    texts, size = [np.empty(0, np.int32)], 0
    while size + (run := rng.integers(1, longest_run + 1)) <= LENGTH - 3:
        old = max(texts, key=len) if rng.random() < 0.6 else texts[rng.integers(len(texts))]
        shared = rng.choice([0, rng.integers(len(old) + 1), len(old) - 1], p=[0.05, 0.45, 0.5])
        texts.append(np.r_[old[:shared], rng.integers(0, 250, run)].astype(np.int32))
        size += run
    return texts[1:]


def comb(rng):
    """A trunk, and then a leaf on each of its tokens: every leaf has an anchor of its own."""
    trunk = np.zeros(LENGTH // 2, np.int32)
    return [trunk, *(np.r_[trunk[:i], 1].astype(np.int32) for i in range(len(trunk)))]


FORESTS = {
    "short runs": functools.partial(random_texts, longest_run=3),
    "long runs": functools.partial(random_texts, longest_run=40),
    "comb": comb,
    "one text": lambda rng: [np.zeros(rng.integers(1, LENGTH + 1), np.int32)],
}


def rows_of(forests):
    positions, subtree_end = (
        np.zeros((ROWS, LENGTH), int),
        np.tile(np.arange(LENGTH) + 1, (ROWS, 1)),
    )
    for row, forest in enumerate(forests):
        positions[row, : len(forest.ids)] = forest.positions
        subtree_end[row, : len(forest.ids)] = forest.subtree_end
    return positions, subtree_end


def random_inputs(rng, case):
    def unit(x):
        return x / np.linalg.norm(x, axis=-1, keepdims=True)

    q, k = unit(rng.normal(size=(2, ROWS, LENGTH, KEY_HEADS, KEY_DIM)))
    v = rng.normal(size=(ROWS, LENGTH, HEADS, VALUE_DIM))
    log_decay, beta = rng.uniform(size=(2, ROWS, LENGTH, HEADS))
    log_decay *= -np.logspace(-3, 0, HEADS)
    if case == "one key":
        k, log_decay, beta = k[:, :1].repeat(LENGTH, 1), 0 * log_decay, 1 - beta / 100
    if case == "underflow":
        log_decay -= rng.choice([0, 90, 1e6, np.inf], log_decay.shape, p=[0.88, 0.04, 0.04, 0.04])
    return [x.astype(np.float32) for x in (q, k, v, log_decay, beta)]


@functools.partial(jax.jit, static_argnums=0)
def ours(chunk, inputs, cotangent, positions, subtree_end):
    """Without a `chunk`, the kernels are interpreted. They give no state."""

    def rule(q, *rest):
        trees = parents_of(positions, subtree_end), subtree_end
        if chunk is None:
            return fused_delta_rule(q * KEY_DIM**-0.5, *rest, *trees), ()
        return tree_delta_rule(q * KEY_DIM**-0.5, *rest, *trees, chunk)

    result, backward, state = jax.vjp(rule, *inputs, has_aux=True)
    return result, state, backward(cotangent)


def assert_equal_on_separate_texts(forests, case, chunk, rng):
    inputs = random_inputs(rng, case)
    tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
    texts = [(row, path) for row, forest in enumerate(forests) for path in forest.paths]
    rows, paths = np.array([[row] for row, _ in texts]), [torch.tensor(p) for _, p in texts]
    slots = torch.nn.utils.rnn.pad_sequence(paths, batch_first=True, padding_value=-1).numpy()
    expected, _ = torch_recurrent_gated_delta_rule(*(x[rows, slots] for x in tensors))
    weights = rng.normal(size=expected.shape).astype(np.float32) * (slots >= 0)[..., None, None]
    expected.backward(torch.tensor(weights))
    np.add.at(cotangent := np.zeros_like(inputs[2]), (rows, slots), weights)

    result, states, gradients = ours(chunk, inputs, cotangent, *rows_of(forests))
    found = np.asarray(result)[rows, slots]
    atol = 5e-6 if chunk else 2e-5  # The kernels hold a sum of log-decays in one number.
    np.testing.assert_allclose(found[slots >= 0], expected.detach()[slots >= 0], atol=atol)
    for gradient, tensor in zip(gradients, tensors, strict=True):
        scale = max(tensor.grad.abs().max().item(), 5)  # With one key, terms of that size cancel.
        np.testing.assert_allclose(gradient, tensor.grad, atol=2e-5 * scale)
    for row, (forest, ours_at_end) in enumerate(zip(forests, states, strict=bool(chunk))):
        path = next(path for path in forest.paths if path[-1] == forest.subtree_end[0] - 1)
        text = (x.detach()[None, row, path] for x in tensors)
        _, state = torch_recurrent_gated_delta_rule(*text, output_final_state=True)
        np.testing.assert_allclose(ours_at_end, state[0], atol=1e-5)


@pytest.mark.parametrize(("chunk", "on_cpu"), [(4, False), (64, True), (128, False), (None, True)])
@pytest.mark.parametrize("case", ["plain", "one key", "underflow"])
def test_results_gradients_and_states_equal_those_of_the_separate_texts(
    case, chunk, on_cpu, monkeypatch
):
    monkeypatch.setattr(target, "on_cpu", lambda: on_cpu)
    rng = np.random.default_rng([chunk or 0, len(case)])
    for _ in range(3):
        kinds = rng.permutation(list(FORESTS))[:ROWS]
        forests = [merge(FORESTS[kind](rng)) for kind in kinds]
        assert_equal_on_separate_texts(forests, case, chunk, rng)


@pytest.mark.parametrize("on_cpu", [True, False])
def test_the_convolution_and_its_gradients_equal_those_of_the_separate_texts(on_cpu, monkeypatch):
    monkeypatch.setattr(target, "on_cpu", lambda: on_cpu)

    @jax.jit
    def both_passes(x, taps, cotangent, *trees):
        y, backward = jax.vjp(lambda *given: convolve(*given, parents_of(*trees)), x, taps)
        return y, backward(cotangent)

    rng = np.random.default_rng(0)
    for kind in FORESTS:
        forests = [merge(FORESTS[kind](rng)) for _ in range(ROWS)]
        inputs = [np.float32(rng.integers(-3, 4, (n, 2))) for n in (ROWS * LENGTH, 4)]
        x, taps = (torch.tensor(a, requires_grad=True) for a in inputs)
        expected, cotangent = np.zeros((2, *x.shape), np.float32)
        for slots in (row * LENGTH + p for row, one in enumerate(forests) for p in one.paths):
            y = torch.conv1d(x[slots].T, taps.T[:, None], padding=3, groups=2).T[: len(slots)]
            y.backward(torch.tensor(weights := np.float32(rng.integers(-3, 4, y.shape))))
            expected[slots] = y.detach()
            cotangent[slots] += weights
        found, gradients = both_passes(*inputs, cotangent, *rows_of(forests))
        in_use = np.concatenate([np.arange(LENGTH) < len(forest.ids) for forest in forests])
        np.testing.assert_array_equal(found[in_use], expected[in_use])
        np.testing.assert_equal(jax.device_get(gradients), (x.grad.numpy(), taps.grad.numpy()))
