"""Qwen3.5 on deep trees and on any pattern of layers, against `transformers`."""

import json
import random

import numpy as np
import pytest
import torch

import jaxrm
from jaxrm.hf.reading.folder import ModelFolder
from tests import runs, tiny_models
from tests.resume import states

FAMILY = "qwen3_5_text"
KINDS = {"d": "linear_attention", "a": "full_attention"}


def pattern(letters):
    return {"num_hidden_layers": len(letters), "layer_types": [KINDS[one] for one in letters]}


def branching_records(count):
    """Each text leaves an earlier one at any letter, and many add a single token."""
    rng, texts = random.Random(0), ["a"]
    while len(texts) <= count:
        old = rng.choice([max(texts, key=len), rng.choice(texts)])
        start = old[: max(rng.randint(1, len(old)), rng.randint(1, len(old)))]
        text = start + "".join(rng.choices("abc", k=rng.choice([1, 1, 2, 9, 40])))
        texts += [text] * (len(text) < 120 and text not in texts)
    return [{"text": text, "label": rng.random()} for text in texts[1:]]


@pytest.mark.slow
@pytest.mark.parametrize(("layers", "fused"), [("add", False), ("da", True)])
def test_deep_trees_give_the_loss_and_gradients_of_the_separate_texts(
    layers, fused, tiny, tmp_path
):
    folder = tiny(FAMILY, "sequence", **pattern(layers), linear_conv_kernel_dim=3)
    changes = {"train.batch_size": 40, "train.micro_batch_tokens": 512, "data.terminator": "none"}
    if fused:
        changes |= runs.on_mesh("cp=2") | {"model.attention": "mosaic"}
    config = runs.config(folder, branching_records(40), tmp_path, changes)
    job, figures, gradients = runs.first_gradients(config)
    assert job.forward.execution.fused_delta_rule == fused

    model, texts = tiny_models.load(folder), [item.example.texts[0] for item in job.items(0)]
    errors = [tiny_models.last_scores(model, text.ids) - text.labels[0] for text in texts]
    (loss := torch.cat(errors).square().mean()).backward()
    assert 3 * 64 < job.prepare(0).packing.tokens < job.prepare(0).packing.text_tokens / 2
    assert figures["loss"] == pytest.approx(loss.item(), abs=1e-5)
    runs.assert_decoder_gradients(job, gradients, model, atol=5e-5)


@pytest.mark.slow
def test_a_model_without_attention_trains_and_restores_on_another_mesh(tiny, tmp_path):
    folder = tiny(FAMILY, "sequence", **pattern("d"))
    config = runs.config(folder, runs.pairs(7), tmp_path, {"train.epochs": 6})
    states.train_until(config, 2)
    elsewhere = config.override(runs.on_mesh("fsdp=2,tp=2"))
    states.assert_restored(runs.start(elsewhere)[1], states.latest(tmp_path))
    assert (np.diff(runs.metrics(tmp_path)) < 0).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layer_types": ["linear_attention", "sliding_attention"]}, "has 'sliding_attention'"),
        ({"linear_num_value_heads": 3}, r"\(3\) must be a multiple"),
        ({"linear_conv_kernel_dim": 0}, "linear_conv_kernel_dim must be at least 1"),
        ({}, "tp=4 can't split this model's 2 key heads in each delta net.*: 1, 2"),
    ],
)
def test_what_cannot_be_computed_is_named(settings, message, tmp_path):
    config = tiny_models.make_config(FAMILY).to_diff_dict() | settings
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(jaxrm.UserError, match=message):
        ModelFolder(str(tmp_path)).spec.check_tp(4)
