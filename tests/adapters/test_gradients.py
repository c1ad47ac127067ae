"""LoRA's gradients against PEFT's, on dense and four-bit bases, and what stays frozen."""

import numpy as np
import pytest
import torch

import jaxrm
from jaxrm.hf.adapters import lora
from tests import peft_models, runs, tiny_models
from tests.hf.scores import as_if_trained


def backward(job, model):
    pairs = [item.example.texts for item in job.items(0)]
    scores = [[tiny_models.last_scores(model, text.ids) for text in pair] for pair in pairs]
    loss = -torch.nn.functional.logsigmoid(torch.cat([a - b for a, b in scores])).mean()
    loss.backward()
    return loss.item()


def assert_lora_gradients(job, gradients, model, layers):
    """Ours, in PEFT's layout, are those that `model` holds for `layers`, and nothing else."""
    readers = job.definition.initial_readers() | {n: g.__getitem__ for n, g in gradients.items()}
    param_specs = {
        name: param_spec
        for name, param_spec in job.definition.param_specs.items()
        if ".adapter." not in name
    }
    ours = lora.joined_weights(readers, job.definition.weight_mappings, param_specs)
    theirs = {
        name: module
        for name, module in model.named_modules()
        if hasattr(module, "lora_A") and job.definition.base.family.in_layer(name)[0] in layers
    }
    assert ours.keys() == theirs.keys() and ours
    for name, module in theirs.items():
        for found, factor in ((ours[name].a, module.lora_A), (ours[name].b, module.lora_B)):
            expected = factor["default"].weight.grad
            np.testing.assert_allclose(found.whole(), expected, atol=1e-5, rtol=1e-4, err_msg=name)
    head = model.score.modules_to_save["default"].weight.grad
    np.testing.assert_allclose(gradients["head.kernel"], head, atol=1e-5)


UNEVEN = {
    "target_modules": r".*(\.0\..*(q|down)_proj|\.1\..*(q|v|o)_proj)",
    "rank_pattern": {"1.self_attn.q_proj": 2, "o_proj": 5},
    "alpha_pattern": {"0.self_attn.q_proj": 11},
    "use_rslora": True,
    "lora_dropout": 0.5,
}
NF4 = {"model.quantize": "nf4"}
CASES = {
    "uneven ranks": ("llama", {}, UNEVEN, runs.on_mesh("dp=2,fsdp=3")),
    "NF4, blocks span rows": ("gpt2", {}, {}, NF4 | runs.on_mesh("fsdp=3,tp=2")),
    "NF4, padded inputs": ("gpt_neox", {}, {}, NF4 | runs.on_mesh("fsdp=2,tp=4")),
    "NF4, fused tensors": ("phi3", {}, {}, NF4 | runs.on_mesh("fsdp=2,tp=4")),
    "NF4, tp splits blocks": (
        *("qwen2", peft_models.WIDE, {}),
        NF4 | {"model.freeze_layers": 1} | runs.on_mesh("fsdp=3,tp=2"),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_lora_gradients_equal_peft(case, tiny, tmp_path):
    family, sizes, settings, changes = CASES[case]
    four_bit = {} if "model.quantize" in changes and sizes else None
    adapter = tmp_path / "adapter"
    model = peft_models.save_adapter(adapter, tiny(family, **sizes), four_bit=four_bit, **settings)
    if "model.quantize" in changes and four_bit is None:
        peft_models.round_to_nf4(model)
    config = runs.config(adapter, runs.pairs(7), tmp_path, changes | {"model.tune": "lora"})
    job, figures, gradients = runs.first_gradients(config)

    assert figures["loss"] == pytest.approx(backward(job, model.get_base_model()), abs=1e-5)
    layers = range(changes.get("model.freeze_layers", 0), 2)
    assert_lora_gradients(job, gradients, model.get_base_model(), layers)


def test_gradients_above_frozen_layers_equal_pytorch(tiny, tmp_path):
    """The adapter is merged into the layer that trains, and stays beside the one that doesn't."""
    adapter = tmp_path / "adapter"
    model = peft_models.save_adapter(adapter, tiny("gpt2")).merge_and_unload().requires_grad_()
    changes = {"model.adapter": str(adapter), "model.freeze_layers": 0.5}
    config = runs.config(tiny("gpt2"), runs.pairs(7), tmp_path, changes)
    job, figures, gradients = runs.first_gradients(config)

    assert figures["loss"] == pytest.approx(backward(job, model), abs=1e-5)
    runs.assert_decoder_gradients(job, gradients, model)
    assert {name.split(".")[1] for name in gradients} == {"layers", "norm", "kernel"}
    assert gradients["decoder.layers.mlp.up.kernel"].shape[0] == 1


def scans(jaxpr):
    """Every loop over layers in a traced program: its length, and whether it runs backwards."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "scan" and "dot_general" in str(equation.params["jaxpr"]):
            yield equation.params["length"], equation.params["reverse"]
            continue
        for value in equation.params.values():
            if hasattr(inner := getattr(value, "jaxpr", value), "eqns"):
                yield from scans(inner)


@pytest.mark.parametrize(
    ("changes", "backwards", "flops"),
    [
        ({"model.tune": "head"}, [], 2),
        ({"model.freeze_layers": 3}, [2], 2 + 4 * 2 / 5),
        ({"model.tune": "lora", "model.freeze_layers": 0.8, "model.lora_rank": 1}, [1], 2 + 2 / 5),
    ],
    ids=["head", "bottom frozen", "LoRA on top"],
)
def test_frozen_weights_are_in_the_compute_type_and_get_no_backward_pass(
    changes, backwards, flops, tiny, tmp_path
):
    changes = changes | {"model.dtype": "bfloat16"}
    config = runs.config(tiny("llama", num_hidden_layers=5), runs.pairs(7), tmp_path, changes)
    job, state, frozen = runs.start(config)
    assert {a.dtype.name for n, a in frozen.items() if ".lora." not in n} == {"bfloat16"}
    moments = [array for name, array in state.optimizer.items() if not name.endswith(".count")]
    assert {a.dtype.name for a in (*state.weights.values(), *moments)} == {"float32"}
    assert {name.partition(".0.")[0] for name in state.optimizer} == state.weights.keys()
    assert job.stepper.abstract_totals().keys() == state.weights.keys()
    assert "head.kernel" in state.weights and not state.weights.keys() & frozen.keys()

    batch = job.forward.send(job.prepare(0).batches[0])
    traced = job.stepper.accumulate.trace(
        job.stepper.abstract_totals(), state.weights, frozen, batch, state.counters.loss_scale
    )
    loops = list(scans(traced.jaxpr.jaxpr))
    assert sum(length for length, reverse in loops if not reverse) == 5
    assert [length for length, reverse in loops if reverse] == backwards
    assert job.definition.trained_layers == sum(backwards)
    assert job.definition.flops_per_token / job.definition.spec.layer_weights == pytest.approx(
        flops, 0.03
    )


def test_no_backward_pass_runs_below_an_adapter_that_is_continued(tiny, tmp_path):
    upper = {"target_modules": ["q_proj"], "layers_to_transform": [3, 4]}
    peft_models.save_adapter(tmp_path, tiny("llama", num_hidden_layers=5), **upper)
    model = as_if_trained(tmp_path, {"model.tune": "lora"}).definition
    assert model.trainable["decoder.layers.attention.q.lora.a"].layers == range(3, 5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.tune": "lora", "model.lora_targets": ("c_attn",)}, "no projection 'c_attn'.*q_pr"),
        ({"model.lora_rank": 0}, "lora_rank must be at least 1"),
        ({"model.freeze_layers": 3}, "is 3, but the model has 2"),
        ({"model.tune": "head", "objective.name": "causal_lm"}, "Nothing would train"),
    ],
)
def test_mistakes_are_named(changes, message, tiny):
    with pytest.raises(jaxrm.UserError, match=message):
        as_if_trained(tiny("llama"), changes)
