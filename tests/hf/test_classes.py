"""Multimodal checkpoints, and heads for which `transformers` has no class."""

import dataclasses
import json
import logging

import numpy as np
import peft
import pytest
import torch
import transformers

from jaxrm.hf.writing.export import export
from jaxrm.loading.opening import open_trained
from jaxrm.parallel import runtime
from jaxrm.training.job import TrainingJob
from tests import peft_models, runs, tiny_models
from tests.hf import folders, scores

LORA = {"model.tune": "lora", "model.lora_rank": 2}
BIAS = {"model.head_bias": True}


@pytest.mark.parametrize("family", tiny_models.MULTIMODAL)
def test_a_multimodal_model_is_its_text_model(family, tiny, tmp_path):
    trained, whole = open_trained(tiny(family)), tiny_models.load(tiny(family))
    export(trained, tmp_path)
    text, ids = tiny_models.load(tmp_path), torch.tensor(scores.IDS[1:2])
    assert text.config.model_type == tiny_models.MULTIMODAL[family][0]
    torch.testing.assert_close(text(ids).logits, whole(ids).logits)
    again = open_trained(tmp_path)
    assert again.definition.spec == trained.definition.spec
    np.testing.assert_equal(scores.weights(again), scores.weights(trained))


def test_a_multimodal_classifier_and_its_adapter_score_as_in_transformers(tiny, tmp_path):
    source = tiny("gemma3", "sequence")
    scores.assert_close(scores.ours(open_trained(source)), scores.theirs(tiny_models.load(source)))
    adapted = peft_models.save_adapter(tmp_path, tiny("gemma3"))
    assert any("vision_tower" in name for name in folders.tensors_of(tmp_path))
    scores.assert_close(scores.ours(open_trained(tmp_path)), scores.theirs(adapted))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize(
    "family",
    [
        *tiny_models.MULTIMODAL,
        "olmo3",
        "phi3",
        "qwen3_5_text",
        "olmo_hybrid",
        "granite",
        "gpt_oss",
    ],
)
def test_the_card_loads_the_export_with_either_head(family, tiny, tmp_path):
    biased = scores.as_if_trained(tiny(family), LORA | BIAS)
    plain = dataclasses.replace(scores.as_if_trained(tiny(family), LORA), readers=biased.readers)
    ids = [scores.ids_of(biased, text) for text in scores.TEXTS]
    ours = scores.ours(biased, ids)
    for trained, expected in ((biased, ours), (plain, ours - biased.read("head.bias"))):
        for form in ("adapter", "merged"):
            export(trained, folder := tmp_path / trained.task / form, form=form)
            card = scores.run_card(folder)
            assert isinstance(card["model"], peft.PeftModel) == (form == "adapter")
            assert [card["encode"](text) for text in scores.TEXTS] == ids
            scores.assert_close(card["score"](scores.TEXTS), expected)
            export(open_trained(folder), tmp_path / form, form="merged")
        torch.testing.assert_close(
            *(folders.tensors_of(tmp_path / f) for f in ("adapter", "merged"))
        )


PAD_IN_TEXTS = {"pad_token_id": 1}


@pytest.mark.parametrize(
    ("family", "settings", "changes", "said"),
    [
        ("olmo2", {}, BIAS, ["no Olmo2ForTokenClassification"]),
        ("olmo2", {"pad_token_id": 0}, {}, []),
        ("olmo2", PAD_IN_TEXTS, {}, ["the token 1, which is the model's pad_token_id"]),
        ("olmo2", PAD_IN_TEXTS, LORA, []),
        ("gpt2", PAD_IN_TEXTS, BIAS, []),
    ],
)
def test_a_run_says_first_how_it_differs_from_transformers(
    family, settings, changes, said, tiny, tmp_path, caplog, monkeypatch
):
    config = runs.config(tiny(family, **settings), runs.pairs(7), tmp_path, changes)
    job = TrainingJob(config, runtime.start(config.mesh, config.cpu_devices))
    monkeypatch.setattr(logging.getLogger("jaxrm"), "propagate", True)
    caplog.clear()
    with caplog.at_level(logging.INFO, "jaxrm"):
        job.log_warnings()
    messages = list(dict.fromkeys(caplog.messages))
    assert all(part in message for part, message in zip(said, messages, strict=True))


CRITIC = {"objective.name": "critic"}


@pytest.mark.parametrize(
    ("family", "form", "said"),
    [
        ("llama", "merged", ""),
        ("llama", "adapter", "load no adapter"),
        ("granite", "merged", "no token classifier for granite"),
        ("qwen3_5_text", "merged", "random head"),
        ("qwen3_5", "merged", "random head unless"),
    ],
)
def test_a_critics_card_claims_only_what_verl_loads(family, form, said, tiny, tmp_path, caplog):
    export(scores.as_if_trained(tiny(family), CRITIC | LORA), tmp_path, form=form)
    card = (tmp_path / "README.md").read_text()
    assert ("verl loads it" in card) == ("verl" not in caplog.text) == (not said)
    assert said in card and said in caplog.text


def test_openrlhf_finds_the_width_of_a_multimodal_critic(tiny, tmp_path):
    """It makes its head from the outer config's `hidden_size`."""
    export(scores.as_if_trained(tiny("qwen3_5"), CRITIC), tmp_path)
    config, head = transformers.AutoConfig.from_pretrained(tmp_path), folders.tensors_of(tmp_path)
    assert head[f"{config.value_head_prefix}.weight"].shape == (1, config.hidden_size)


def test_a_gemma_4_export_has_its_global_heads_under_their_older_keys_too(tiny, tmp_path):
    """Without `per_layer_config`, `transformers` reads those keys, as its version 5.9 does."""
    export(open_trained(tiny("gemma4_text")), tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["per_layer_config"]
    folders.change_json(tmp_path / "config.json", {"per_layer_config": None})
    ids = torch.tensor(scores.IDS[:1])
    logits = (tiny_models.load(folder)(ids).logits for folder in (tmp_path, tiny("gemma4_text")))
    torch.testing.assert_close(*logits)
