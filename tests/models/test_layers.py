"""Decoders of unlike layers, against `transformers`."""

import dataclasses
import subprocess
import sys

import pytest
import torch

from jaxrm.hf.families import FAMILIES
from jaxrm.hf.family import decoder
from jaxrm.hf.writing.export import export
from jaxrm.loading.opening import open_trained
from jaxrm.nn.stack import repeating_patterns
from tests import peft_models, runs, tiny_models
from tests.adapters.test_gradients import assert_lora_gradients, backward
from tests.hf import scores


@pytest.mark.parametrize(
    ("layers", "runs"),
    [
        ("a" * 32, [range(32)]),
        ("aaab" * 8, [range(0, 32, 4)]),
        ("c" + "ab" * 9 + "d", [range(1), range(1, 19, 2), range(19, 20)]),
        ("aaa" + "b" * 20, [range(3), range(3, 23)]),
        ("", []),
    ],
)
def test_the_scan_runs_over_the_shortest_pattern(layers, runs):
    def spelt(ranges):
        return [(run.start, run.stop, run.step) for run in ranges]

    assert spelt(repeating_patterns(layers)) == spelt(runs)


@pytest.fixture
def unlike(monkeypatch):
    """Phi-3, with its fused tensors, in seven layers of two kinds."""

    phi3 = FAMILIES["phi3"]

    def spec(config):
        """`swish` is `silu` by another name, so only the stacks differ from Phi-3's."""
        plain = phi3.spec(config).layers[0]
        other = dataclasses.replace(plain, mlp=dataclasses.replace(plain.mlp, activation="swish"))
        return decoder(config, [other, other, plain, other, plain, other, plain][::-1])

    monkeypatch.setitem(FAMILIES, "phi3", dataclasses.replace(phi3, spec=spec))


@pytest.mark.parametrize("frozen", [0, 1])
def test_unlike_layers_give_the_gradients_of_transformers(frozen, unlike, tiny, tmp_path):
    folder = tiny("phi3", "sequence", num_hidden_layers=7)
    changes = runs.on_mesh("fsdp=2") | {"model.freeze_layers": frozen}
    job, _, gradients = runs.first_gradients(runs.config(folder, runs.pairs(3), tmp_path, changes))

    model = tiny_models.load(folder)
    texts = (item.example.texts for item in job.items(0))
    pairs = [[tiny_models.last_scores(model, text.ids) for text in pair] for pair in texts]
    (-torch.nn.functional.logsigmoid(torch.cat([a - b for a, b in pairs])).mean()).backward()
    assert len([name for name in gradients if name.endswith("mlp.up.kernel")]) in (3, 4)
    runs.assert_decoder_gradients(job, gradients, model)


def test_lora_on_unlike_four_bit_layers_above_frozen_ones_equals_peft(unlike, tiny, tmp_path):
    ranks = {"rank_pattern": {"3.self_attn.qkv_proj": 2}}
    base = tiny("phi3", num_hidden_layers=7)
    model = peft_models.save_adapter(adapter := tmp_path / "adapter", base, **ranks)
    peft_models.round_to_nf4(model)
    changes = {"model.tune": "lora", "model.quantize": "nf4", "model.freeze_layers": 3}
    job, figures, gradients = runs.first_gradients(
        runs.config(adapter, runs.pairs(3), tmp_path, changes)
    )

    assert figures["loss"] == pytest.approx(backward(job, model.get_base_model()), abs=1e-5)
    assert "decoder.layers.1.attention.v.lora.b" in gradients
    assert_lora_gradients(job, gradients, model.get_base_model(), range(3, 7))
    export(open_trained(adapter, quantize="nf4"), merged := tmp_path / "merged", form="merged")
    scores.assert_close(scores.theirs(tiny_models.load(merged)), scores.theirs(model))


def test_scoring_loads_no_training_code():
    code = "import sys, jaxrm; jaxrm.Scorer; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "jaxrm.inference.engine" in imported
    assert not [m for m in imported if m.startswith(("jaxrm.training", "jaxrm.documents", "grain"))]
