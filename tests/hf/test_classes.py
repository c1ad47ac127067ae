"""Multimodal checkpoints, and heads for which `transformers` has no class."""

import dataclasses
import logging

import numpy as np
import peft
import pytest
import torch

from jaxrm.hf.writing.export import export
from jaxrm.inference.loading import open_trained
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
    assert again.model.spec == trained.model.spec
    np.testing.assert_equal(scores.weights(again), scores.weights(trained))


def test_a_multimodal_classifier_and_its_adapter_score_as_in_transformers(tiny, tmp_path):
    source = tiny("gemma3", "sequence")
    scores.assert_close(scores.ours(open_trained(source)), scores.theirs(tiny_models.load(source)))
    adapted = peft_models.save_adapter(tmp_path, tiny("gemma3"))
    assert any("vision_tower" in name for name in folders.tensors_of(tmp_path))
    scores.assert_close(scores.ours(open_trained(tmp_path)), scores.theirs(adapted))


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
        job.log_surprises()
    messages = list(dict.fromkeys(caplog.messages))
    assert all(part in message for part, message in zip(said, messages, strict=True))
