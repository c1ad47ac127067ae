"""`jaxrm generate` on plain causal LMs."""

import itertools
import json

import jax
import numpy as np
import pytest
import torch
import transformers

from jaxrm.sampling.settings import SamplingParams
from jaxrm.sampling.tokens import filtered, pick
from tests import runs, tiny_models

PROMPTS = ["a", "red green blue cat dog", "one two", "sun rain " * 9, "x up"]


def generate(capsys, model, tmp_path, *flags):
    file = runs.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": text} for text in PROMPTS])
    status, out, err = runs.command(capsys, "generate", model, file, "--ids", *flags)
    assert status == 0, err
    return [json.loads(line)["ids"] for line in out.splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "mesh"),
    [
        *[("mistral", "fsdp=2,tp=4"), ("gemma2", "dp=8"), ("gpt_neo", "dp=2,fsdp=2,tp=2")],
        *[("mixtral", "dp=1"), ("qwen3_moe", "fsdp=2,tp=2"), ("qwen3_5_moe_text", "fsdp=2,tp=2")],
        *itertools.product(("gemma3", "olmo3", "qwen3_5", "granite", "qwen3_next"), ["dp=1"]),
        *itertools.product(("ministral", "olmo2", "phi3"), ["fsdp=2,tp=2"]),
        *itertools.product(("gemma4_text", "gpt_oss", "ministral3", "olmo_hybrid"), ["tp=2"]),
    ],
)
def test_greedy_tokens_equal_transformers_past_the_window(family, mesh, tiny, tmp_path, capsys):
    devices = ("--mesh", mesh, "--cpu-devices", runs.on_mesh(mesh)["cpu_devices"])
    found = generate(capsys, tiny(family), tmp_path, *devices, "--max-new-tokens", 20)
    model, tokenizer = tiny_models.load(tiny(family)), tiny_models.byte_tokenizer()
    for prompt, ours in zip(PROMPTS, found, strict=True):
        ids = torch.tensor([tokenizer.encode(prompt)])
        theirs = model.generate(ids, max_new_tokens=20, do_sample=False)
        assert ours == theirs[0, ids.shape[1] :].tolist()


def test_samples_follow_the_seed_and_not_the_mesh_or_the_batch(tiny, tmp_path, capsys):
    def sample(*flags):
        return generate(capsys, tiny(), tmp_path, "--temperature", 2, "--top-p", 0.9, *flags)

    alone = sample("--cpu-devices", 1)
    assert alone == sample("--mesh", "dp=2,tp=2", "--cpu-devices", 4, "--batch-size", 4)
    assert alone != sample("--cpu-devices", 1, "--seed", 1)
    assert all(2 not in ids[:-1] and (len(ids) == 64 or ids[-1] == 2) for ids in alone)


def test_temperature_and_top_p_give_the_distribution_of_transformers():
    logits = np.random.default_rng(0).normal(size=12).astype(np.float32)
    scores = transformers.TemperatureLogitsWarper(0.7)(None, torch.tensor(logits)[None])
    expected = transformers.TopPLogitsWarper(0.8)(None, scores).softmax(-1)[0].numpy()
    sampling, key = SamplingParams(temperature=0.7, top_p=0.8), np.ones(2, np.uint32)
    drawn = jax.vmap(lambda turn: pick(sampling, turn, jax.numpy.array(logits), key))(
        np.arange(20000)
    )
    shares = np.bincount(drawn, minlength=12) / len(drawn)
    np.testing.assert_array_equal(shares > 0, expected > 0)
    np.testing.assert_allclose(shares, expected, atol=0.015)


@pytest.mark.parametrize(
    ("top_k", "top_p"), [(0, 0.95), (0, 0.3), (0, 1e-60), (1, 1), (50, 1), (990, 1), (50, 0.8)]
)
def test_top_k_and_top_p_keep_the_tokens_of_transformers_and_those_tied_with_them(top_k, top_p):
    noise = np.random.default_rng(0).normal(size=(8, 1000)).astype(np.float32)
    tied, masked = np.round(2 * noise), np.where(noise > 1, noise, -np.inf)
    logits = np.concatenate([noise, 9 * noise, noise - 50, masked, tied, tied - 4, 0 * noise])
    scores = transformers.TemperatureLogitsWarper(0.5)(None, torch.tensor(logits))
    if top_k:
        scores = transformers.TopKLogitsWarper(top_k)(None, scores)
    if top_p < 1:
        scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    # Of equal logits at top-p's edge, `transformers` keeps those that its sort happens to put last.
    lowest = np.where(scores.isfinite(), scores, np.inf).min(axis=1, keepdims=True)
    sampling = SamplingParams(temperature=0.5, top_k=top_k, top_p=top_p)
    found = jax.vmap(lambda row: filtered(sampling, row))(logits)
    np.testing.assert_array_equal(found[:32], scores[:32])
    np.testing.assert_array_equal(found, np.where(2 * logits >= lowest, 2 * logits, -np.inf))


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        (("llama", "sequence"), ["--prompt", "a"], "Only a causal LM"),
        (("gpt2",), ["--prompt", "a", "--max-new-tokens", 600], "limit of 512"),
        (("llama",), [], "either a file"),
        (("llama",), ["--prompt", "a", "--top-p", 0], "--top-p"),
        (("llama",), ["--prompt", "a", "--document", "b"], "document encoder"),
    ],
)
def test_mistakes_are_named(model, flags, message, tiny, capsys):
    status, _, err = runs.command(capsys, "generate", tiny(*model), *flags)
    assert (status, message in err) == (2, True), err


def test_a_large_numpy_seed_is_not_rounded():
    assert SamplingParams(seed=np.int64(2**60 + 1)).seed == 2**60 + 1
