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
    # One gather of each unrolled layer, and a quarter of its gradient.
    assert compiled["collective_bytes"] == pytest.approx(1.25 * LAYERS * LAYER_BYTES, rel=0.01)
    exposed = compiled["exposed_collectives"]
    assert sum(one["runs"] * one["bytes"] for one in exposed) < 3 * LAYER_BYTES


def test_the_text_names_the_card(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    text = plan(tmp_path, "--gpu", "A100", "--devices", "2", **sizes, **heads)
    assert "On the mesh dp=1,fsdp=2,tp=1" in text and "compiles for the A100" in text
    assert "x all-gather" in text


def test_the_collectives_of_scanned_layers_overlap_too(tmp_path):
    flags = ["--gpu", "h100", "--mesh", "dp=2,fsdp=4", "--json", "--train.unroll", "never"]
    report = json.loads(plan(tmp_path, *flags))
    compiled = report["compiled"]
    assert compiled["temporaries"] <= report["bytes"]["activations"]
    assert compiled["collective_bytes"] == pytest.approx(2.25 * LAYERS * LAYER_BYTES, rel=0.01)
    assert {one["place"] for one in compiled["exposed_collectives"]} == {"outside"}


QWEN3_30B = transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128, norm_topk_prob=True)
GEMMA4_31B = {"hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 60}
GEMMA4_31B |= {"num_attention_heads": 32, "num_key_value_heads": 16, "sliding_window": 1024}
GEMMA4_31B |= {"num_global_key_value_heads": 4, "attention_k_eq_v": True}


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (transformers.Qwen3_5Config(), "--train.batch_size 256 --train.unroll never"),
        (QWEN3_30B, "--model.tune lora"),
        (
            transformers.Gemma4TextConfig(**GEMMA4_31B, hidden_size_per_layer_input=0),
            "--model.tune lora",
        ),
    ],
    ids=["Qwen3.5-9B", "Qwen3-30B-A3B", "Gemma 4 31B"],
)
def test_the_estimate_covers_large_models_on_8_h100s(config, flags, tmp_path):
    flags = ["--config", "rm_llama", "--gpu", "h100", "--mesh", "fsdp=8", "--json", *flags.split()]
    report = json.loads(plan(tmp_path, *flags, config=config))
    estimate = report["bytes"]["activations"]
    assert report["fits"] and 0.7 * estimate < report["compiled"]["temporaries"] <= estimate
