"""Expert models against `transformers` and PEFT: their files, LoRA, NF4 and the logged load."""

import json
import shutil

import bitsandbytes.functional as bnb
import numpy as np
import peft
import pytest
import safetensors.torch
import torch

import jaxrm
from jaxrm.checkpoints.run_folder import RunFolder
from jaxrm.hf.adapters import lora, stacked
from jaxrm.hf.reading.folder import ModelFolder
from jaxrm.hf.writing.export import export
from jaxrm.inference.engine import InferenceEngine
from jaxrm.loading.opening import open_trained
from tests import peft_models, runs, tiny_models
from tests.hf import scores

IDS = torch.tensor(scores.IDS[1:2])


def backward(job, score):
    pairs = [[score(text.ids) for text in item.example.texts] for item in job.items(0)]
    loss = -torch.nn.functional.logsigmoid(torch.cat([a - b for a, b in pairs])).mean()
    loss.backward()
    return loss.item()


def test_a_text_of_one_token_is_routed(tiny):
    folder, texts = tiny("mixtral", "sequence", num_labels=3), [[0], [7], [9, 4]]
    expected = scores.theirs(tiny_models.load(folder), texts)
    scores.assert_close(scores.ours(open_trained(folder), texts), expected)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "qwen3_5_moe_text"])
def test_both_spellings_give_the_same_weights(family, tiny, tmp_path):
    source = tiny(family)
    shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    held, path = tiny_models.load(source).state_dict(), tmp_path / "model.safetensors"
    separate = safetensors.torch.load_file(source / path.name)
    assert any(".experts.0." in name for name in separate)
    safetensors.torch.save_file(held, path)
    np.testing.assert_equal(*(scores.weights(open_trained(f)) for f in (tmp_path, source)))

    name = "model.layers.1.mlp.experts.down_proj"
    safetensors.torch.save_file(held | {name: held[name].mT.contiguous()}, path)
    with pytest.raises(jaxrm.UserError, match=f"{name} has the shape"):
        open_trained(tmp_path)
    safetensors.torch.save_file(separate | {name: held[name]}, path)
    with pytest.raises(jaxrm.UserError, match=f"holds both {name} and"):
        open_trained(tmp_path)


@pytest.mark.parametrize(
    "settings", [{"decoder_sparse_step": 2, "mlp_only_layers": [3]}, {"num_experts": 0}]
)
def test_the_layers_with_experts_are_those_of_transformers(settings, tiny):
    folder = tiny("qwen3_moe", num_hidden_layers=6, **settings)
    theirs = [hasattr(layer.mlp, "experts") for layer in tiny_models.load(folder).model.layers]
    assert [
        hasattr(layer.mlp, "chosen") for layer in ModelFolder(str(folder)).spec.layers
    ] == theirs


@pytest.mark.parametrize(
    "setting", [{"num_experts_per_tok": 6}, {"decoder_sparse_step": 0}, {"num_experts": 3}]
)
def test_impossible_settings_are_refused_by_name(setting, tiny, tmp_path):
    raw = json.loads((tiny("qwen3_moe") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(raw | {"num_local_experts": 5} | setting))
    with pytest.raises(jaxrm.UserError, match=next(iter(setting))):
        ModelFolder(str(tmp_path))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "qwen3_5_moe_text"])
def test_lora_reaches_what_all_linear_does_and_returns_to_peft(family, tiny, tmp_path):
    model = peft_models.save_adapter(tmp_path / "theirs", tiny(family), "CAUSAL_LM")
    trained = open_trained(tmp_path / "theirs")
    config = runs.config(tiny(family), runs.pairs(7), tmp_path, {"model.tune": "lora"})
    new = runs.TrainingJob(config, runs.runtime.start("dp=1", 1)).definition
    assert new._lora_factors(0).keys() == trained.factors().keys()

    expected = model(IDS).logits
    export(trained, tmp_path / "merged", form="merged")
    merged = tiny_models.load(tmp_path / "merged")(IDS).logits
    # Merging rounds the weights, which moves this family's logits by up to 1.1e-5.
    wider = {"atol": 5e-5, "rtol": 0} if family == "qwen3_5_moe_text" else {}
    torch.testing.assert_close(merged, expected, **wider)
    export(trained, tmp_path / "ours")
    again = peft.PeftModel.from_pretrained(tiny_models.load(tiny(family)), tmp_path / "ours")
    torch.testing.assert_close(again(IDS).logits, expected)
    ranks = [
        {module: term.rank for module, term in one.factors().items()}
        for one in (trained, open_trained(tmp_path / "ours"))
    ]
    assert ranks[0] == ranks[1]


def test_a_wrong_weight_gradient_gives_way_to_the_loop(offered, tiny, caplog):
    offered(spoil=lambda tiles: tiles._replace(starts=tiles.starts - 1))  # It drops a tile.
    for attention in ("portable", "auto"):
        engine = InferenceEngine(tiny("mixtral"), cpu_devices=1, attention=attention)
        assert not engine.forward(64).execution.grouped_moe
        assert ("grouped GEMM failed its check" in caplog.text) == (attention == "auto")


@pytest.mark.slow
@pytest.mark.parametrize("is_grouped", [False, True])
def test_lora_gradients_on_nf4_experts_equal_peft(is_grouped, offered, tiny, tmp_path):
    if is_grouped:
        offered()
    base = tiny("mixtral", "sequence")
    model = peft_models.save_adapter(tmp_path / "adapter", base).get_base_model()
    for name, weight in model.named_parameters():
        if "_proj" in name and "lora" not in name:
            for kernel in weight.data.view(
                -1, 44 if "gate_up" in name else weight.shape[-2], weight.shape[-1]
            ):
                codes = bnb.quantize_4bit(kernel.reshape(1, -1), quant_type="nf4")
                kernel.copy_(bnb.dequantize_4bit(*codes).view(kernel.shape))
    changes = runs.on_mesh("fsdp=2,tp=2") | {"model.tune": "lora", "model.quantize": "nf4"}
    config = runs.config(tmp_path / "adapter", runs.pairs(7), tmp_path, changes)
    job, figures, gradients = runs.first_gradients(config)

    loss = backward(job, lambda ids: tiny_models.last_scores(model, ids))
    assert figures["loss"] == pytest.approx(loss, abs=1e-5)
    assert job.forward.execution.grouped_moe == is_grouped
    assert (
        job.definition.param_specs["decoder.layers.mlp.experts.up.kernel.codes"].dtype == np.uint8
    )
    narrow = job.definition.for_inference(np.dtype("float16"), tp=1)
    assert narrow.param_specs["decoder.layers.mlp.router.kernel"].dtype == np.float32
    readers = job.definition.initial_readers() | {n: g.__getitem__ for n, g in gradients.items()}
    ours = lora.joined_weights(readers, job.definition.weight_mappings, job.definition.param_specs)
    parameters = stacked.parameters(job.definition.base.family, job.definition.spec)
    holders = stacked.holders([parameter.name for parameter in parameters])
    for (_, modules, _), holder in zip(parameters, holders, strict=True):
        theirs = model.get_submodule(holder)
        a, b = (factor["default"].weight.grad for factor in (theirs.lora_A, theirs.lora_B))
        # PEFT's gate and up share one `a`, so its gradient is the sum of ours.
        found_a = np.concatenate([sum(ours[m].a.whole() for m in own) for own in modules])
        found_b = np.dstack([np.vstack([ours[m].b.whole() for m in own]) for own in modules])
        np.testing.assert_allclose(found_a, a, atol=1e-5, rtol=1e-4)
        np.testing.assert_allclose(found_b.reshape(b.shape), b, atol=1e-5, rtol=1e-4)


@pytest.mark.slow
def test_a_run_resumes_on_another_mesh_and_logs_the_same_load(tiny, tmp_path):
    changes = {"train.max_steps": 3, "checkpoint.every": 1, "checkpoint.keep": 3}
    base = tiny("qwen3_moe", "sequence")
    config = runs.config(base, runs.pairs(21), tmp_path / "first", changes)
    jaxrm.train(config)
    shutil.copytree(tmp_path / "first", second := tmp_path / "second")
    run = RunFolder(second)
    run.summary.unlink()
    for later in (2, 3):
        shutil.rmtree(run.checkpoints / str(later))
    moved = config.override(runs.on_mesh("fsdp=2,tp=2") | {"output": str(second)})
    assert jaxrm.train(moved)["resumed_from"] == 1
    for key in ("loss", "expert_load", "expert_load_max", "experts_idle"):
        assert runs.metrics(second, key) == pytest.approx(
            runs.metrics(config.output, key), abs=1e-5
        )
    assert all(1 < load <= 5 / 2 for load in runs.metrics(second, "expert_load"))
    exported = tiny_models.load(run.export)
    scores.assert_close(scores.ours(open_trained(run.export)), scores.theirs(exported))
    assert json.loads((run.export / "config.json").read_text())["num_experts"] == 5
