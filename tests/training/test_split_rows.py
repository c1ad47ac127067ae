"""`cp` splits each row's tokens over devices, and never changes the result."""

import math
import random
import re

import numpy as np
import pytest

import jaxrm
from jaxrm.data.example import Example, Text
from jaxrm.inference.engine import InferenceEngine
from jaxrm.nn import vocabulary
from jaxrm.parallel import runtime
from jaxrm.parallel.sharding import MeshShape
from jaxrm.training import plan
from jaxrm.training.job import TrainingJob
from jaxrm.training.plan import Plan, temporaries
from tests import peft_models, runs

ROW = 320
THIRDS = {"num_attention_heads": 6, "num_key_value_heads": 1}
THIRDS |= {"linear_num_key_heads": 3, "linear_num_value_heads": 6}


def long_pairs():
    """Trunks of about 130 tokens and branches of about 50: both cross the devices' borders."""
    rng = random.Random(0)
    prompts = [runs.words(rng, 28, 32) for _ in range(2)]
    return [
        {
            "prompt": prompts[i % 2],
            "chosen": f" yes {runs.words(rng, 8, 14)}",
            "rejected": f" no {runs.words(rng, 8, 14)}",
        }
        for i in range(4)
    ]


def long_solutions():
    return [
        {"prompt": pair["prompt"], "response": pair[side], "label": side == "chosen"}
        for pair in long_pairs()
        for side in ("chosen", "rejected")
    ]


def long_config(model, records, output, changes):
    sizes = {"data.max_length": ROW, "train.micro_batch_tokens": ROW, "train.batch_size": 8}
    return runs.config(model, records, output, sizes | changes)


CASES = {
    "a window longer than a device's part, too few KV heads, experts, dropout": (
        "fsdp=2,cp=4",
        ("mixtral", "sequence", {"sliding_window": 100}),
        long_pairs(),
        {"model.head_dropout": 0.2},
    ),
    "a delta net, a row that cp doesn't divide, every token read and predicted": (
        "cp=3",
        ("qwen3_5_text", "causal", THIRDS),
        long_solutions(),
        {"objective.name": "verifier", "model.head_init": "normal"},
    ),
    "tp, LoRA on NF4, the kernel": (
        "cp=2,tp=2",
        ("mistral", "sequence", peft_models.WIDE),
        long_pairs(),
        {"model.tune": "lora", "model.quantize": "nf4", "model.attention": "pallas"},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_figures_and_gradients_equal_those_of_one_device(case, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "CHUNK", 16)  # It divides the row, and not a third of it.
    mesh, (family, task, sizes), records, changes = CASES[case]
    config = long_config(tiny(family, task, **sizes), records, tmp_path, changes)
    _, figures, gradients = runs.first_gradients(config.override({"model.attention": "portable"}))
    _, found_figures, found = runs.first_gradients(config.override(runs.on_mesh(mesh)))
    for name, figure in figures.items():
        np.testing.assert_allclose(found_figures[name], figure, atol=1e-5, err_msg=name)
    assert any(gradient.any() for name, gradient in gradients.items() if "layers" in name)
    for name, gradient in gradients.items():
        np.testing.assert_allclose(found[name], gradient, atol=1e-5, rtol=1e-4, err_msg=name)


@pytest.mark.parametrize(("mesh", "sizes"), [("cp=4", "1, 2, 3, 6"), ("cp=2,tp=2", "1, 3")])
def test_a_cp_that_splits_heads_is_refused_with_the_sizes_that_work(mesh, sizes, tiny, tmp_path):
    folder = tiny("llama", hidden_size=36, num_attention_heads=6)
    with pytest.raises(jaxrm.UserError, match=rf"Valid sizes for cp: {sizes}\."):
        jaxrm.train(runs.config(folder, runs.pairs(3), tmp_path, runs.on_mesh(mesh)))


def lowered_step(folder, mesh, length, output, changes=()):
    sizes = {"data.max_length": length, "train.micro_batch_tokens": length, "train.remat": "full"}
    config = runs.config(folder, runs.pairs(1), output, sizes | runs.on_mesh(mesh) | dict(changes))
    mesh = runtime.start(config.mesh, config.cpu_devices)
    return Plan.make(config, MeshShape.of(mesh), runtime.Hardware.of(mesh)).lower(mesh)


def test_a_quarter_of_each_row_takes_at_most_35_percent_of_the_memory(tiny, tmp_path):
    whole, split = (
        temporaries(lowered_step(tiny("llama", "sequence"), mesh, 8192, tmp_path).compile())
        for mesh in ("cp=1", "cp=4")
    )
    assert split <= 0.35 * whole


@pytest.mark.parametrize("attention", ["portable", "pallas"])
def test_no_array_grows_with_the_square_of_a_row(attention, tiny, tmp_path, monkeypatch):
    """Besides its longest axis, none has as many entries as the row has blocks."""
    monkeypatch.setattr(plan, "_is_cpu", lambda mesh: False)  # Or it would take the portable path.
    length, folder = 2**23, tiny("qwen3_5_text", head_dim=16)
    text = lowered_step(folder, "cp=2", length, tmp_path, {"model.attention": attention}).as_text()
    shapes = [sorted(map(int, x.split("x")[:-1])) for x in re.findall(r"tensor<((?:\d+x)+)", text)]
    assert max(shape[-1] for shape in shapes) >= length
    assert {tuple(shape) for shape in shapes if math.prod(shape[:-1]) >= length // 128} == set()


def test_with_no_mesh_the_datas_longest_text_decides(tiny, tmp_path, monkeypatch):
    """Devices of 12 MB hold 1,536 tokens of this model, and not 4,096."""
    monkeypatch.setattr(runtime.Hardware, "of", lambda mesh: runtime.Hardware("cpu", 12_000_000))
    folder, long = tiny("llama", "sequence"), {"prompt": "x" * 4000, "chosen": "a", "rejected": "b"}

    def trained_on(records):
        changes = {"data.max_length": 8192, "train.micro_batch_tokens": None, "cpu_devices": 2}
        config = runs.config(folder, records, tmp_path, changes)
        return MeshShape.of(TrainingJob(config, runtime.start(config.mesh, 2)).mesh)

    assert trained_on(runs.pairs(3)) == MeshShape(fsdp=2)
    assert trained_on([*runs.pairs(3), long]) == MeshShape(cp=2)

    engine = InferenceEngine(folder, cpu_devices=2, max_length=8192)
    (before,) = engine.score_records(runs.pairs(1))
    assert MeshShape.of(engine.mesh) == MeshShape(dp=2)
    after, _ = engine.score_records([*runs.pairs(1), long])
    assert MeshShape.of(engine.mesh) == MeshShape(cp=2)
    assert after["chosen_score"] == pytest.approx(before["chosen_score"], abs=1e-5)

    forward = engine.forward(4096)
    sample = engine.lines().readouts(Example((Text(np.zeros(2, np.int32)),)))
    rooms = [kind.blank(0).reads.nodes.shape[1] for kind in forward.every_kind_of_packing(sample)]
    assert rooms == [256, 4096, 256, 2048, 256, 1024, 256]
