"""FP8 GEMMs, against PyTorch's own rounding and its scaled matmul."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch

import jaxrm
from jaxrm.nn.linear.fp8 import FP8, project_in_fp8, quantize
from jaxrm.nn.linear.fp8_check import compare_with_float32
from jaxrm.parallel import placement
from jaxrm.rewards import Reward
from jaxrm.sampling.rescoring import Rescorer
from tests import runs, tiny_models
from tests.inference.references import some_texts, stock, stock_scores
from tests.inference.servers import engine_of, post, serving
from tests.sampling.test_rescoring import item_of, never

TEXTS = some_texts(12)
IN_FP8 = {"model.matmul": "fp8"}
NARROW = ("score", "lm_head", "mlp.gate", "shared_expert_gate", "in_proj_ba")


def scaled(rows):
    scales = 2 ** (rows.abs().amax(-1, keepdim=True).clamp(1e-20).log2().floor() - 7)
    return (rows / scales).to(torch.float8_e4m3fn), scales


def rounded(rows):
    codes, scales = scaled(rows)
    return codes.float() * scales


class InFp8(torch.autograd.Function):
    @staticmethod
    def forward(context, x, kernel):
        context.save_for_backward(x, kernel)
        return rounded(x) @ rounded(kernel).T

    @staticmethod
    def backward(context, dy):
        x, kernel = context.saved_tensors
        codes, scales = scaled(kernel)
        return rounded(dy * scales.T) @ codes.float(), dy.flatten(0, -2).T @ x.flatten(0, -2)


def in_fp8(model):
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and not name.endswith(NARROW):
            module.forward = lambda x, m=module: (
                InFp8.apply(x, m.weight) + (0 if m.bias is None else m.bias)
            )
        elif name.endswith(".experts"):
            for kernel in module.parameters():
                kernel.data = rounded(kernel.data)
    return model


def scores(model, texts=TEXTS, **options):
    scorer = jaxrm.Scorer(model, **{"cpu_devices": 1} | options)
    return np.array([line["score"] for line in scorer.score(texts)])


def assert_mostly_close(found, expected):
    """A last bit in float32 now and then tips a rounding to FP8, which moves that text's score."""
    assert np.median(abs(found - expected)) < 1e-5


def test_a_projection_is_pytorchs_scaled_matmul_whatever_a_rows_size():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(32, 64)) * 10.0 ** rng.integers(-12, 12, (32, 1))
    x, kernel = x.astype("float32"), rng.normal(size=(48, 64)).astype("float32")
    x[3] = 0
    (a, a_scales), (b, b_scales) = scaled(torch.tensor(x)), scaled(torch.tensor(kernel))
    one = torch.tensor(1.0)
    expected = torch._scaled_mm(a, b.T, one, one, out_dtype=torch.float32) * a_scales * b_scales.T
    for held in (kernel, quantize(jnp.array(kernel))):
        found = jax.jit(project_in_fp8)(x, held)
        np.testing.assert_allclose(found / a_scales.numpy(), expected / a_scales, atol=1e-2)
    x[5, 0] = np.inf
    is_finite = np.isfinite(jax.jit(project_in_fp8)(x, kernel))
    assert not is_finite[5].any() and np.delete(is_finite, 5, 0).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_rows_are_rounded_only_once(dtype):
    rng = np.random.default_rng(0)
    rows = jnp.array(rng.normal(size=(32, 64)) * 10.0 ** rng.integers(-6, 4, (32, 1)), dtype)
    expected = scaled(torch.tensor(np.float32(rows)))
    for found, part in zip(jax.jit(quantize)(rows), expected, strict=True):
        np.testing.assert_array_equal(np.float32(found), part.float().squeeze())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_start_up_check_passes_with_lora(dtype):
    comparison = compare_with_float32(jax.devices()[0], jnp.dtype(dtype))
    assert comparison.ok, str(comparison)


@pytest.mark.parametrize(
    ("family", "mesh"),
    [
        ("llama", "fsdp=2,tp=2"),
        pytest.param("qwen3_next", "dp=1", marks=pytest.mark.slow),
        pytest.param("qwen2", "fsdp=3,cp=2", marks=pytest.mark.slow),
    ],
)
def test_scores_are_those_of_transformers_with_rounded_operands(tiny, family, mesh, monkeypatch):
    monkeypatch.setattr(placement, "STAGING_BYTES", 10_000)  # Some stacks come layer by layer.
    folder = tiny(family, "sequence")
    model, tokenizer = in_fp8(tiny_models.load(folder)), stock(folder)[1]
    expected = [tiny_models.last_scores(model, tokenizer.encode(t)).item() for t in TEXTS]
    found = scores(folder, matmul="fp8", **runs.on_mesh(mesh))
    assert_mostly_close(found, expected)
    assert np.median(abs(found - stock_scores(folder, TEXTS))) > 1e-3


def test_a_score_does_not_depend_on_the_batch(tiny):
    scorer = jaxrm.Scorer(tiny("llama", "sequence"), matmul="fp8", cpu_devices=1)
    alone = [scorer.score([text])[0]["score"] for text in TEXTS]
    assert_mostly_close(np.array(alone), [line["score"] for line in scorer.score(TEXTS)])


def test_a_verifier_with_a_prefix_cache_scores_in_fp8_too(tiny):
    folder = tiny("llama", "sequence")
    model, rescorer = in_fp8(tiny_models.load(folder)), Rescorer(engine_of(folder, matmul="fp8"))
    texts = [list(range(3, end)) for end in range(30, 45, 3)]
    found = [rescorer.run([0], [item_of(ids)], never)[0].scores[0][-1, 0] for ids in texts]
    assert_mostly_close(np.array(found), [tiny_models.last_scores(model, t).item() for t in texts])
    assert rescorer.computed < 2 * len(texts[-1])


@pytest.mark.slow
def test_greedy_samples_are_those_of_transformers_with_rounded_operands(tiny):
    folder = tiny("llama", "causal")
    model, tokenizer = in_fp8(tiny_models.load(folder)), stock(folder)[1]
    generator = jaxrm.Generator(folder, matmul="fp8", cpu_devices=1)
    lines = generator.generate(TEXTS, max_new_tokens=4, ids=True, logprobs=True)
    found, expected = [], []
    for text, line in zip(TEXTS, lines, strict=True):
        prompt = tokenizer.encode(text)
        with torch.no_grad():
            logits = model(torch.tensor([prompt + line["ids"]])).logits[0, len(prompt) - 1 : -1]
        found += line["logprobs"]
        expected += logits.log_softmax(-1).amax(-1).tolist()
    assert_mostly_close(np.array(found), expected)


def test_the_gradient_is_pytorchs(tiny, tmp_path):
    folder, record = tiny("llama", "sequence"), {"text": "a red cat", "label": 1}
    changes = (
        IN_FP8 | runs.on_mesh("fsdp=2") | {"data.terminator": "none", "objective.name": "binary"}
    )
    job, _, gradients = runs.first_gradients(runs.config(folder, [record], tmp_path, changes))
    model, tokenizer = in_fp8(tiny_models.load(folder)), stock(folder)[1]
    score = model(**tokenizer(record["text"], return_tensors="pt")).logits
    torch.nn.functional.softplus(-score).sum().backward()
    runs.assert_decoder_gradients(job, gradients, model)


def test_only_a_frozen_layers_kernels_are_held_in_fp8(tiny):
    model = jaxrm.load_model(tiny(), outputs=1, tune="lora", matmul="fp8", cpu_devices=1)
    held = {name for name, array in model.weights.items() if array.dtype == FP8}
    assert len(held) == 7
    assert all(name.startswith("decoder.layers.") and name.endswith(".kernel") for name in held)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [{}, {"model.tune": "lora"}, {"model.tune": "lora", "model.quantize": "nf4"}],
    ids=["all", "lora", "qlora"],
)
def test_a_run_resumes_on_another_mesh_and_without_fp8_exports_and_serves(tiny, tmp_path, changes):
    def train(output, steps, more):
        settings = {"train.max_steps": steps, "optim.schedule": "constant", "optim.warmup": 0}
        config = runs.config(tiny(), runs.pairs(28), tmp_path / output, settings | changes | more)
        jaxrm.train(config)
        return np.array(runs.metrics(tmp_path / output))

    whole, plain = train("whole", 4, IN_FP8), train("plain", 4, {})
    train("moved", 2, IN_FP8)
    shutil.copytree(tmp_path / "moved", tmp_path / "switched")
    moved = train("moved", 4, IN_FP8 | runs.on_mesh("dp=2,fsdp=2,tp=2"))
    switched = train("switched", 4, {})
    np.testing.assert_allclose(moved, whole, atol=5e-3)
    np.testing.assert_allclose(switched, plain, atol=0.05)
    assert (switched[:2] == whole[:2]).all() and (switched[2:] != whole[2:]).all()

    export = tmp_path / "whole/export"
    if not changes:
        ended = [f"{text}</s>" for text in TEXTS]
        np.testing.assert_allclose(scores(export), stock_scores(export, ended), atol=1e-5)
    elif "model.quantize" not in changes:
        stored = peft.AutoPeftModelForSequenceClassification.from_pretrained(
            export
        ).merge_and_unload()
        ids = [stock(tiny())[1].encode(f"{text}</s>") for text in TEXTS]
        expected = [tiny_models.last_scores(stored, one).item() for one in ids]
        np.testing.assert_allclose(scores(export), expected, atol=1e-5)
    as_trained = scores(tmp_path / "whole/checkpoints/4", matmul="fp8")
    with serving(engine_of(export, matmul="fp8")) as client:
        lines = post(client, "/score", {"records": [{"text": text} for text in TEXTS]})
        assert "--matmul" in client.get("/health").text
        with pytest.raises(jaxrm.UserError, match="matmul"):
            Reward(client.server.url, matmul="fp8")
    assert_mostly_close(np.array([line["score"] for line in lines["results"]]), as_trained)
    assert np.median(abs(as_trained - scores(tmp_path / "whole/checkpoints/4"))) > 1e-4


@pytest.mark.slow
def test_a_dpo_run_that_changes_its_matmul_computes_its_reference_again(tiny, tmp_path):
    still = {"objective.name": "dpo", "optim.lr": 1e-12, "optim.schedule": "constant"}
    for steps, matmul in ((1, "fp8"), (2, "default")):
        changes = still | {"train.max_steps": steps, "model.matmul": matmul}
        jaxrm.train(runs.config(tiny(), runs.pairs(7), tmp_path, changes))
    np.testing.assert_allclose(runs.metrics(tmp_path), np.log(2), atol=1e-4)
