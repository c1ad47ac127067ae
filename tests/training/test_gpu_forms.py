"""The forms that the step takes on a GPU, run on a CPU: each must give the CPU's gradient."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.interpreters import mlir
from jax._src.lax import slicing

from jaxrm.nn import target
from tests import peft_models, runs, tiny_models


@pytest.fixture(autouse=True)
def _few_reads(monkeypatch):
    """So that in short rows too, the last of unrolled layers has its MLP only at the reads."""
    for name in ("UNROLLED_READS", "SPLIT_READS"):
        monkeypatch.setattr(f"jaxrm.models.forward.{name}", 16)


def assert_same_gradients(found, expected):
    for name, figure in expected[1].items():
        np.testing.assert_allclose(found[1][name], figure, atol=1e-5, err_msg=name)
    assert any(gradient.any() for name, gradient in expected[2].items() if "layers" in name)
    for name, gradient in expected[2].items():
        np.testing.assert_allclose(found[2][name], gradient, atol=2e-5, rtol=1e-4, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sizes", "changes"),
    [
        ("gemma4_text", tiny_models.SHALLOW_GEMMA4 | {"enable_moe_block": False}, {}),
        (
            "qwen3_moe",
            {"decoder_sparse_step": 2, "num_hidden_layers": 4},
            runs.on_mesh("fsdp=3,cp=2"),
        ),
    ],
)
def test_unrolled_layers_have_the_gradient_of_scanned_ones(family, sizes, changes, tiny, tmp_path):
    changes = changes | {"model.head_init": "normal"}
    config = runs.config(tiny(family, **sizes), runs.pairs(7), tmp_path, changes)
    unrolled = runs.first_gradients(config.override({"train.unroll": "always"}))
    assert unrolled[0].prepare(0).batches[0].reads.nodes.shape[1] == 16
    assert_same_gradients(unrolled, runs.first_gradients(config))


@pytest.mark.slow
def test_lora_inside_unrolled_gemms_has_the_plain_gradient(tiny, tmp_path, monkeypatch):
    """With so wide an MLP, some projections take LoRA into their GEMM and others don't."""
    peft_models.save_adapter(tmp_path / "lora", tiny("llama", "sequence", intermediate_size=400))
    changes = runs.on_mesh("fsdp=2,tp=2") | {"model.tune": "lora", "model.quantize": "nf4"}
    config = runs.config(tmp_path / "lora", runs.pairs(7), tmp_path, changes)
    expected = runs.first_gradients(config)
    monkeypatch.setattr(target, "on_cpu", lambda: False)
    assert_same_gradients(
        runs.first_gradients(config.override({"train.unroll": "always"})), expected
    )


@contextlib.contextmanager
def scatters_in_reverse(monkeypatch):
    """A GPU's atomics may add in any order, and a CPU adds from first to last."""
    real, usual = mlir._platform_specific_lowerings["cpu"], mlir._lowerings[slicing.scatter_add_p]

    def reverse(ctx, operand, indices, updates, *, dimension_numbers, **params):
        _, of_indices, of_updates = ctx.avals_in
        places = [
            a for a in range(of_updates.ndim) if a not in dimension_numbers.update_window_dims
        ]
        axes = [
            a
            for a in range(len(places))
            if a not in dimension_numbers.scatter_indices_batching_dims
        ]

        def flipped(value, aval, axes):
            rule = mlir.lower_fun(lambda x: jnp.flip(x, axes), multiple_results=False)
            return rule(ctx.replace(primitive=None, avals_in=[aval], avals_out=[aval]), value)[0]

        indices = flipped(indices, of_indices, axes)
        updates = flipped(updates, of_updates, [places[a] for a in axes])
        return usual.rule(
            ctx, operand, indices, updates, dimension_numbers=dimension_numbers, **params
        )

    with monkeypatch.context() as patch:
        patch.setitem(real, slicing.scatter_add_p, type(usual)(reverse, usual.inline))
        jax.clear_caches()
        yield
    jax.clear_caches()


LM_LOSS = {"model.head_init": "normal", "objective.lm_weight": 1}


def rankings():
    """Many branches leave one token, some texts are equal, and tokens repeat."""
    replies = [" red cat", " blue dog sat", " cat cat cat red", " a", " dog " * 30, " red cat"]
    return [
        {
            "prompt": f"{i} " + "the cat sat " * 12,
            "responses": replies,
            "scores": [5, 4, 3, 2, 1, 0],
        }
        for i in range(3)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [("qwen3_5_moe_text", {"model.head_init": "normal"}), ("gpt2", LM_LOSS)],
)
def test_no_gradient_depends_on_the_order_of_atomics(family, changes, tiny, tmp_path, monkeypatch):
    changes = changes | {"train.micro_batch_tokens": 1024, "data.max_length": 512}
    sizes = {"num_experts": 16} if "moe" in family else {}
    records = rankings() if "moe" in family else runs.pairs(7)
    config = runs.config(tiny(family, **sizes), records, tmp_path, changes)
    on_cpu = runs.first_gradients(config)
    monkeypatch.setattr(target, "on_cpu", lambda: False)
    forward = runs.first_gradients(config)
    assert_same_gradients(forward, on_cpu)
    with scatters_in_reverse(monkeypatch):
        np.testing.assert_equal(runs.first_gradients(config)[1:], forward[1:])
        if family == "gpt2":  # The order does show in plain scatters.
            monkeypatch.setattr(target, "on_cpu", lambda: True)
            plain = runs.first_gradients(config)[2]
            assert not np.array_equal(plain["decoder.embed"], on_cpu[2]["decoder.embed"])
