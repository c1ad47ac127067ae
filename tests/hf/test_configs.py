"""Open-Athena/MarinFold#184: `transformers` 4 and 5 spell a config differently."""

import json

import pytest

import jaxrm
from jaxrm.hf.reading.folder import ModelFolder
from jaxrm.hf.writing.export import export
from jaxrm.inference.loading import open_trained
from tests import tiny_models
from tests.hf import folders, scores

ROPE = {"rope_type": "linear", "factor": 4.0, "rope_theta": 5e5}
V4 = {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 4.0}}
V4_ONLY = {"rope_parameters": None, "dtype": None}
SPELLINGS = {
    "version 4": V4_ONLY | V4 | {"torch_dtype": "float32"},
    "version 5": {"rope_parameters": ROPE},
    "both": V4 | {"rope_parameters": ROPE, "torch_dtype": "float32"},
    "by layer type": {"rope_parameters": {"full_attention": ROPE, "sliding_attention": ROPE}},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_model(spelling, tiny, tmp_path):
    folder = folders.changed(tiny("qwen2"), tmp_path / "model", SPELLINGS[spelling])
    spec = ModelFolder(str(folder)).spec
    assert spec.layers[0].rope.frequencies == pytest.approx([5e5 ** (-i / 4) / 4 for i in range(4)])
    assert spec == ModelFolder(str(tiny("qwen2", rope_parameters=dict(ROPE)))).spec


OTHER = ROPE | {"rope_theta": 1e4}
CONFLICTS = {
    "but rope_theta is 10000": {"rope_parameters": ROPE, "rope_theta": 1e4},
    "but rope_scaling.factor is 2": {"rope_parameters": ROPE, "rope_scaling": {"factor": 2.0}},
    "but rope_parameters.sliding_attention": {
        "rope_parameters": {"full_attention": ROPE, "sliding_attention": OTHER}
    },
    "but torch_dtype is 'float16'": {"torch_dtype": "float16"},
    "RoPE scaling 'spiral' is not supported": {"rope_parameters": ROPE | {"rope_type": "spiral"}},
    "rope_scaling must be an object": {"rope_scaling": "linear"},
    "partial_rotary_factor": {"rope_parameters": ROPE | {"partial_rotary_factor": 0.5}},
}


@pytest.mark.parametrize("message", CONFLICTS)
def test_conflicts_and_unknown_scalings_are_named(message, tiny, tmp_path):
    folder = folders.changed(tiny("qwen2"), tmp_path / "model", CONFLICTS[message])
    with pytest.raises(jaxrm.UserError, match=message):
        ModelFolder(str(folder))


@pytest.mark.parametrize(
    ("family", "old_keys"),
    [("llama", {"rope_theta": 5e5}), ("gpt_neox", {"rotary_emb_base": 5e5, "rotary_pct": 0.5})],
)
def test_an_export_means_the_same_with_only_the_keys_of_version_4(family, old_keys, tiny, tmp_path):
    source = tiny(family, "sequence", rope_parameters=dict(ROPE))
    export(open_trained(source), tmp_path / "export")
    written = json.loads((tmp_path / "export" / "config.json").read_text())
    assert written.items() >= (old_keys | {"torch_dtype": "float32"}).items()
    expected = scores.theirs(tiny_models.load(source))
    for folder in (
        tmp_path / "export",
        folders.changed(tmp_path / "export", tmp_path / "4", V4_ONLY),
    ):
        scores.assert_close(scores.theirs(tiny_models.load(folder)), expected)
