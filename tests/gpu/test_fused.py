"""cuDNN and the kernel against the portable path, and the GPU against the CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrm
from jaxrm.data.example import Example, Text
from jaxrm.forest.packing import Packing
from jaxrm.forest.readouts import Readouts
from jaxrm.forest.rows import BatchShape
from jaxrm.nn.attention import tree_attention
from tests import runs, tiny_models

GPU = {"cpu_devices": None}


def relative_error(found, expected):
    found, expected = np.float64(found), np.float64(expected)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def packed_trees():
    """Rows as the trainer lays them out: prompts with one to four replies, and padding."""
    rng = np.random.default_rng(0)

    def draw(most):
        return rng.integers(0, 50, rng.integers(1, most), np.int32)

    prompts = [draw(200) for _ in range(7)]
    replies = [[np.append(p, draw(70)) for _ in range(1 + i % 4)] for i, p in enumerate(prompts)]
    items = [Readouts(Example(tuple(map(Text, texts)))) for texts in replies]
    return Packing(items, [BatchShape(4, 512)], shards=1).fill(0, [0])


@pytest.mark.parametrize(
    ("kv_heads", "head_dim", "window"), [(2, 64, None), (8, 128, 37), (1, 80, None)]
)
@pytest.mark.parametrize("path", ["cudnn", "pallas"])
def test_values_and_gradients_equal_the_portable_path(path, kv_heads, head_dim, window):
    batch, rng = packed_trees(), np.random.default_rng(1)
    q, k, v, cotangent = (
        jnp.asarray(rng.normal(size=(4, 512, heads, head_dim)), jnp.bfloat16)
        for heads in (8, kv_heads, kv_heads, 8)
    )

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def run(path, dtype):
        attend = functools.partial(
            tree_attention,
            positions=jnp.asarray(batch.positions),
            subtree_end=jnp.asarray(batch.subtree_end),
            scale=head_dim**-0.5,
            window=window and jnp.int32(window),
            soft_cap=None,
            backend=path,
        )
        with jax.default_matmul_precision("highest"):
            out, backward = jax.vjp(attend, *(a.astype(dtype) for a in (q, k, v)))
            return out, *backward(cotangent.astype(dtype))

    for found, expected in zip(run(path, jnp.bfloat16), run("portable", jnp.float32), strict=True):
        assert relative_error(found, expected) < 1e-2


@pytest.mark.parametrize("family", ["mistral", "gpt_neox"])
def test_a_step_on_the_gpu_has_the_gradient_of_the_cpu(family, tiny, tmp_path):
    config = runs.config(tiny(family, "sequence"), runs.pairs(7), tmp_path)
    _, figures, expected = runs.first_gradients(config)
    for dtype, tolerance in (("float32", 1e-4), ("bfloat16", 5e-2), ("float16", 1e-2)):
        job, found_figures, found = runs.first_gradients(
            config.override(GPU | {"model.dtype": dtype})
        )
        assert job.hardware.platform == "gpu"
        assert job.forward.execution.attention in ("mosaic", "pallas")
        assert found_figures["loss"] == pytest.approx(figures["loss"], abs=tolerance)
        scale = 2**14 if dtype == "float16" else 1
        flat = [np.concatenate([g[n].ravel() for n in expected]) for g in (found, expected)]
        assert relative_error(flat[0] / scale, flat[1]) < tolerance, dtype


def test_a_default_run_has_a_kernel_and_an_export_that_transformers_reads(tiny, tmp_path, caplog):
    caplog.set_level("INFO", "jaxrm")
    changes = GPU | {
        "data.valid": runs.pairs(9, 1),
        "train.epochs": 4,
        "train.micro_batch_tokens": None,
    }
    summary = jaxrm.train(runs.config(tiny(), runs.pairs(30), tmp_path, changes))
    assert "kernel, because" in caplog.text
    assert summary["valid/loss"] < 0.68

    model = tiny_models.load(tmp_path / "export")
    for line in jaxrm.Scorer(tmp_path).score(["a cat", "red " * 25], ids=True):
        expected = tiny_models.last_scores(model, line["input_ids"]).item()
        assert line["score"] == pytest.approx(expected, abs=0.02)
