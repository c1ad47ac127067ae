"""`jaxrm plan --gpu`: the 7B step, through the compiler of the card itself."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from jaxrm.parallel.cards import CARDS

RECIPE = Path(__file__).parents[2] / "configs" / "vm_mistral.py"
LAYERS, LAYER_BYTES = 32, 416 << 20


def plan(folder, *flags, config=None, **sizes):
    """The folder holds nothing but a `config.json`, by default Mistral-7B's but for `sizes`."""
    (config or transformers.MistralConfig(vocab_size=32001, **sizes)).save_pretrained(folder)
    command = [sys.executable, "-m", "jaxrm", "plan", "--config", RECIPE, "--model.name", folder]
    done = subprocess.run([*command, *flags], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    flags = ["--gpu", "h100", "--mesh", "dp=2,fsdp=4", "--json"]
    return json.loads(plan(tmp_path_factory.mktemp("mistral"), *flags))


def test_the_7b_step_compiles_for_8_h100s(report):
    compiled = report["compiled"]
    assert report["fits"] and report["devices"] == 8 and compiled["target"] == "h100"
    assert (compiled["attention"], compiled["stands_in_for"]) == ("mosaic", None)
    assert report["bytes"]["usable"] == pytest.approx(0.9 * 0.9 * CARDS["h100"].memory)


def test_the_estimate_covers_the_compilers_temporaries(report):
    estimate = report["bytes"]["activations"]
    assert 0.7 * estimate < report["compiled"]["temporaries"] <= estimate


def test_the_layers_collectives_overlap_with_products(report):
    compiled = report["compiled"]
    # Two gathers of each layer, and a quarter of its gradient.
    assert compiled["collective_bytes"] == pytest.approx(2.25 * LAYERS * LAYER_BYTES, rel=0.01)
    exposed = compiled["exposed_collectives"]
    assert {one["place"] for one in exposed} == {"outside"}
    assert sum(one["runs"] * one["bytes"] for one in exposed) < 3 * LAYER_BYTES


def test_the_text_names_the_card(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    text = plan(tmp_path, "--gpu", "A100", "--devices", "2", **sizes, **heads)
    assert "On the mesh dp=1,fsdp=2,tp=1" in text and "compiles for the A100" in text
    assert "x all-gather" in text


def test_qwen3_5_at_9b_compiles_for_8_h100s_as_estimated(tmp_path):
    flags = ["--gpu", "h100", "--devices", "8", "--json", "--train.batch_size", "256"]
    report = json.loads(plan(tmp_path, *flags, config=transformers.Qwen3_5Config()))
    assert report["fits"] and report["trainable_weights"] > 8.9e9
    estimate = report["bytes"]["activations"]
    assert estimate == pytest.approx(report["compiled"]["temporaries"], rel=0.25)
