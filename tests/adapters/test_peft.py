"""Adapters between jaxrm and PEFT, in both directions."""

import shutil

import peft
import pytest
import torch

import jaxrm
from jaxrm.hf.writing.export import export, export_bytes
from jaxrm.loading.opening import open_trained
from tests import peft_models, tiny_models
from tests.hf import folders, scores
from tests.peft_models import WIDE

LORA = {"model.tune": "lora", "model.lora_rank": 4}
OURS = {
    "every projection": ("llama", {}, ("score",)),
    "three outputs, on top": ("gpt2", {"model.freeze_layers": 1}, ("a", "b", "c")),
    "a name that two modules end in": (
        "gpt2",
        {"model.lora_targets": ("attn.c_proj",)},
        ("score",),
    ),
    "a head with a bias": (
        "gpt_neox",
        {"model.head": "vocabulary", "model.head_bias": True},
        ("v",),
    ),
    "a verifier on NF4": ("mistral", {"model.head": "verifier", "model.quantize": "nf4"}, ("v",)),
}


@pytest.mark.parametrize("case", OURS)
def test_our_adapter_scores_the_same_in_peft_merged_and_not(case, tiny, tmp_path):
    family, changes, names = OURS[case]
    trained = scores.as_if_trained(tiny(family, **WIDE), LORA | changes, names)
    export(trained, adapter := tmp_path / "adapter")
    assert sum(t.nbytes for t in folders.tensors_of(adapter).values()) <= export_bytes(
        trained.definition
    )
    model, expected = (
        scores.assert_card_scores_equal(adapter, trained)["model"],
        scores.ours(trained),
    )
    if "model.quantize" not in changes:  # PEFT would quantize the merged kernels again.
        scores.assert_close(scores.theirs(model.merge_and_unload()), expected)

    reloaded = open_trained(adapter)
    assert reloaded.score_spec.outputs == names
    for source in (trained, reloaded):
        export(source, tmp_path / "merged", form="merged")
        scores.assert_close(scores.theirs(tiny_models.load(tmp_path / "merged")), expected)


UNEVEN = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"1.mlp.up_proj": 20}, "use_rslora": True}
THEIRS = {
    "uneven ranks": ("llama", "SEQ_CLS", None, UNEVEN),
    "one layer": (
        "gpt2",
        "TOKEN_CLS",
        None,
        {"target_modules": ["c_attn"], "layers_to_transform": 1},
    ),
    "exclusions": ("gpt_neo", "SEQ_CLS", None, {"exclude_modules": ["k_proj", "0.mlp.c_fc"]}),
    "QLoRA": ("gpt_neox", "SEQ_CLS", {}, {}),
}


@pytest.mark.parametrize("case", THEIRS)
def test_their_adapter_scores_the_same_here_and_survives_an_export(case, tiny, tmp_path):
    family, task, four_bit, settings = THEIRS[case]
    base = tiny(family, **WIDE)
    model = peft_models.save_adapter(tmp_path / "theirs", base, task, four_bit, **settings)
    expected = scores.theirs(model)
    trained = open_trained(tmp_path / "theirs", quantize=None if four_bit is None else "nf4")
    scores.assert_close(scores.ours(trained), expected)
    export(trained, tmp_path / "again")
    scores.assert_close(scores.theirs(scores.run_card(tmp_path / "again")["model"]), expected)
    export(trained, tmp_path / "merged", form="merged")
    scores.assert_close(scores.theirs(tiny_models.load(tmp_path / "merged")), expected)


def test_a_language_models_adapter_goes_both_ways(tiny, tmp_path):
    model = peft_models.save_adapter(tmp_path / "theirs", tiny("llama"), "CAUSAL_LM")
    trained = open_trained(tmp_path / "theirs")
    scores.assert_logits_equal(trained, model)
    export(trained, tmp_path / "again")
    scores.assert_logits_equal(trained, scores.run_card(tmp_path / "again")["model"])


def test_a_frozen_adapter_is_exported_together_with_the_new_one(tiny, tmp_path):
    generator = tmp_path / "generator"
    model = peft_models.save_adapter(
        generator, tiny("llama"), "CAUSAL_LM", target_modules=["q_proj"]
    )
    changes = {"model.adapter": str(generator), "model.adapter_mode": "frozen"}
    trained = scores.as_if_trained(tiny("llama"), LORA | changes)
    export(trained, tmp_path / "both")
    both = scores.assert_card_scores_equal(tmp_path / "both", trained)["model"]

    old, joined = (m.get_base_model().model.layers[1].self_attn.q_proj for m in (model, both))
    a, b = (torch.tensor(trained.read(f"decoder.layers.attention.q.lora.{x}")[1]) for x in "ab")
    expected = old.get_delta_weight("default") + 32 / 4 * b @ a
    torch.testing.assert_close(joined.get_delta_weight("default"), expected)
    assert not any(".adapter." in name for name in trained.definition.trainable)


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    peft_models.save_adapter(folder := tmp_path_factory.mktemp("adapter"), tiny("llama"))
    return folder


def test_an_old_pickled_adapter_whose_base_has_moved(adapter, tiny, tmp_path):
    old = shutil.copytree(adapter, tmp_path / "old", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(folders.tensors_of(adapter), old / "adapter_model.bin")
    gone = {"base_model_name_or_path": str(tmp_path / "gone")}
    folders.change_json(old / "adapter_config.json", gone)
    with pytest.raises(jaxrm.UserError, match=r"base of the adapter .* --base"):
        open_trained(old)
    model = peft.AutoPeftModelForSequenceClassification.from_pretrained(adapter)
    scores.assert_close(
        scores.ours(open_trained(old, base=str(tiny("llama")))), scores.theirs(model)
    )


Q = "base_model.model.model.layers.0.self_attn.q_proj"
EMBED = "base_model.model.model.embed_tokens.weight"
REFUSED = {
    "lacks the tensor base_model.model.score.weight": ({}, {"base_model.model.score.weight": None}),
    f"lacks the tensor {Q}.lora_B.weight": ({}, {f"{Q}.lora_B.weight": None}),
    f"holds the tensor {Q}.lora_B.bias": ({}, {f"{Q}.lora_B.bias": torch.ones(64)}),
    "does not implement added tokens": ({}, {EMBED: torch.ones(264, 32)}),
    "(4, 32), not (8, 32)": ({"r": 8}, {}),
    "sets trainable_token_indices": ({"trainable_token_indices": [259]}, {}),
    "sets modules_to_save to ['norm']": ({"modules_to_save": ["score", "norm"]}, {}),
    "sets use_dora": ({"use_dora": True}, {}),
    "sets init_lora_weights to 'pissa'": ({"init_lora_weights": "pissa"}, {}),
    "sets bias to 'all'": ({"bias": "all"}, {}),
    "lora_alpha must be a number above 0, not nan": ({"lora_alpha": float("nan")}, {}),
    "peft_type IA3": ({"peft_type": "IA3"}, {}),
    "adapter_config.json is not valid": ({"target_modules": "(q_proj"}, {}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_change_the_scores_is_refused(message, adapter, tmp_path):
    """OpenRLHF/OpenRLHF#1342 for the head, and huggingface/transformers#12842 for added tokens."""
    settings, tensors = REFUSED[message]
    folder = folders.changed(adapter, tmp_path / "adapter", tensors=tensors)
    folders.change_json(folder / "adapter_config.json", settings)
    with pytest.raises(jaxrm.UserError) as error:
        open_trained(folder)
    assert message in str(error.value)
