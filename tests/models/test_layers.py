"""Decoders of unlike layers, against `transformers`."""

import dataclasses
import subprocess
import sys

import pytest
import torch

from jaxrm.hf.families import FAMILIES, llama
from jaxrm.hf.family import decoder
from jaxrm.nn.stack import repeating_patterns
from tests import runs, tiny_models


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


@pytest.mark.parametrize("frozen", [0, 1])
def test_unlike_layers_give_the_gradients_of_transformers(frozen, tiny, tmp_path, monkeypatch):
    def spec(config):
        """`swish` is `silu` by another name, so only the stacks differ from Llama's."""
        plain = llama.layer(config)
        other = dataclasses.replace(plain, mlp=dataclasses.replace(plain.mlp, activation="swish"))
        return decoder(config, [other, other, plain, other, plain, other, plain][::-1])

    monkeypatch.setitem(FAMILIES, "llama", dataclasses.replace(llama.FAMILY, spec=spec))
    folder = tiny("llama", "sequence", num_hidden_layers=7)
    changes = runs.on_mesh("fsdp=2") | {"model.freeze_layers": frozen}
    job, _, gradients = runs.first_gradients(runs.config(folder, runs.pairs(3), tmp_path, changes))

    model = tiny_models.load(folder)
    texts = (item.example.texts for item in job.items(0))
    pairs = [[tiny_models.last_scores(model, text.ids) for text in pair] for pair in texts]
    (-torch.nn.functional.logsigmoid(torch.cat([a - b for a, b in pairs])).mean()).backward()
    assert len([name for name in gradients if name.endswith("mlp.up.kernel")]) in (3, 4)
    runs.assert_decoder_gradients(job, gradients, model)


def test_scoring_loads_no_training_code():
    code = "import sys, jaxrm; jaxrm.Scorer; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "jaxrm.inference.engine" in imported
    assert not [m for m in imported if m.startswith(("jaxrm.training", "jaxrm.documents", "grain"))]
