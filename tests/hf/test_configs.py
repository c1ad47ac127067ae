"""Open-Athena/MarinFold#184: `transformers` 4 and 5 spell a config differently."""

import json

import pytest
import torch
import transformers

import jaxrm
from jaxrm.hf.reading.folder import ModelFolder
from jaxrm.hf.writing.export import export
from jaxrm.loading.opening import open_trained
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
    "turns is_causal off": {"is_causal": False},
    "sets per_layer_config": {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}},
    "sets transformers_weights": {"transformers_weights": "other.safetensors"},
    "layer_types has 'chunked_attention'": {"layer_types": ["chunked_attention"] * 2},
    "window must hold at least one token": {"sliding_window": 0},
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


@pytest.mark.parametrize("family", ["gemma3_text", "olmo3", "phi3"])
def test_both_spellings_of_an_export_give_its_ropes(family, tiny, tmp_path):
    export(source := open_trained(tiny(family)), tmp_path / "export")
    old = folders.changed(tmp_path / "export", tmp_path / "4", V4_ONLY)
    assert ModelFolder(str(old)).spec == source.definition.spec
    ids = torch.tensor(scores.IDS[1:2])
    assert torch.equal(*(tiny_models.load(folder)(ids).logits for folder in (old, tiny(family))))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma3", {"is_causal": False}, "turns is_causal off"),
        ("gemma3", {"text_config": {"is_causal": False}}, "turns is_causal off"),
        ("gemma3", {"text_config": []}, "text_config must be an object"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"rope_local_base_freq": 7.0}, "ignore rope_local_base_freq"),
        ("gemma3_text", {"rope_scaling": {"factor": 2.0}}, "but rope_scaling.factor is 2"),
        ("gemma3_text", V4_ONLY | V4, "ignore rope_scaling.type"),
        ("olmo3", V4_ONLY | {"rope_theta": 1e4}, "ignore rope_theta for sliding_attention"),
        ("olmo3", {"rope_parameters": ROPE}, "rope_parameters"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 5}, "layer 1 no full_attention layer"),
        ("gemma4_text", {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "sets per_layer_config"),
        ("gemma4_text", {"top_k_experts": None}, "but not top_k_experts"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "mistral3 around mistral4"),
        ("ministral3", {"rope_parameters": ROPE}, "needs llama_4_scaling_beta"),
    ],
)
def test_what_a_family_would_get_wrong_is_refused(family, changes, message, tiny, tmp_path):
    with pytest.raises(jaxrm.UserError, match=message):
        ModelFolder(str(folders.changed(tiny(family), tmp_path / "model", changes)))


def test_keys_that_transformers_does_not_read_are_harmless(tiny, tmp_path):
    unread = {"rope_interleaved": False, "is_llama_config": True, "sliding_window": 4}
    unread |= {"use_bidirectional_attention": True, "is_causal": True}
    folder = folders.changed(tiny("llama"), tmp_path / "model", unread)
    assert ModelFolder(str(folder)).spec == ModelFolder(str(tiny("llama"))).spec
    ids = torch.tensor(scores.IDS[1:2])
    logits = (tiny_models.load(f)(ids, use_cache=False).logits for f in (folder, tiny("llama")))
    assert torch.equal(*logits)


def test_mistral_with_layer_types_is_ministral(tiny, tmp_path):
    kinds = {"layer_types": ["sliding_attention", "full_attention"]}
    folder = folders.changed(tiny("mistral", "sequence", num_labels=3), tmp_path / "model", kinds)
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    scores.assert_close(scores.ours(open_trained(folder)), scores.theirs(theirs))
