"""Experts, through the compiler of the H100."""

import json
import subprocess
import sys

import pytest
import transformers

from jaxrm.parallel.cards import CARDS
from tests.nn import expert_cost

QWEN3_30B = {"num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True}
"""Where Qwen3-30B-A3B differs from the config's defaults."""


def test_the_compiler_counts_the_chosen_experts():
    (card,) = CARDS["h100"].devices(1)
    assert 1 <= expert_cost.share_of_chosen(card, expert_cost.of_products) < 1.35


def test_qwen3_30b_compiles_for_8_h100s_within_the_estimate(tmp_path):
    transformers.Qwen3MoeConfig(**QWEN3_30B).save_pretrained(tmp_path)
    flags = ["--config", "rm_llama", "--model.name", tmp_path, "--model.tune", "lora"]
    command = [sys.executable, "-m", "jaxrm", "plan", *flags, "--gpu", "h100", "--mesh", "fsdp=8"]
    report = json.loads(subprocess.check_output([*command, "--json"]))
    assert report["fits"]
    estimate, found = report["bytes"]["activations"], report["compiled"]["temporaries"]
    assert estimate == pytest.approx(found, rel=0.25)
