"""QLoRA from end to end: `jaxrm train`, `jaxrm export` and `jaxrm score`."""

import contextlib
import json
import shlex
import shutil
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch

from jaxrm.checkpoints.opening import find_checkpoint
from jaxrm.cli.main import main
from jaxrm.loading.opening import open_trained
from tests import peft_models, runs, tiny_models
from tests.hf import folders, scores

TRAIN = shlex.split(
    "train --config rm_llama --model.name base --model.adapter generator --model.tune lora "
    "--model.quantize nf4 --model.adapter_mode frozen --model.lora_rank 4 --model.lora_targets "
    "q_proj down_proj --data.train pairs.jsonl --data.max_length 64 --train.batch_size 1 "
    "--optim.lr 1e-2 --optim.schedule constant --mesh fsdp=2 --cpu-devices 2 --output run"
)


@pytest.fixture(scope="module")
def home(tiny, tmp_path_factory):
    """A folder in which a run has finished. Its command named every file by a relative path."""
    folder = tmp_path_factory.mktemp("qlora")
    folders.changed(tiny("llama", **peft_models.WIDE), folder / "base")
    peft_models.save_adapter(folder / "generator", folder / "base", "CAUSAL_LM")
    runs.write_jsonl(folder / "pairs.jsonl", runs.pairs(1))
    runs.write_jsonl(folder / "texts.jsonl", [{"text": text} for text in scores.TEXTS])
    with contextlib.chdir(folder):
        main([*TRAIN, "--train.max_steps", "4"])
    return folder


@pytest.fixture(scope="module")
def trained(home):
    return open_trained(find_checkpoint(home / "run").folder)


def test_it_learns_and_saves_only_what_trains(home):
    losses = runs.metrics(home / "run")
    assert losses[-1] < losses[0] - 0.1
    lora = {f"decoder.layers.{m}.lora.{x}" for m in ("attention.q", "mlp.down") for x in "ab"}
    for param_specs in find_checkpoint(home / "run").groups.values():
        assert {name.partition(".0.")[0] for name in param_specs} == lora | {"head.kernel"}


def test_the_adapter_scores_the_same_in_peft_and_in_a_fresh_process(home, trained):
    """OpenRLHF/OpenRLHF#1342"""
    assert trained.read("decoder.layers.mlp.down.lora.b").all()
    torch.manual_seed(7)
    card = scores.assert_card_scores_equal(home / "run" / "export", trained)
    argv = [sys.executable, "-m", "jaxrm", "score", home / "run", home / "texts.jsonl"]
    done = subprocess.run([*argv, "--cpu-devices", "1"], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr
    found = [json.loads(line)["score"] for line in done.stdout.splitlines()]
    scores.assert_close(found, card["score"](scores.TEXTS))


def test_merging_keeps_the_scores_unless_the_originals_are_asked_for(home, trained, capsys):
    """unslothai/unsloth-zoo#810"""
    status, out, err = runs.command(capsys, "export", home / "run", "--format", "merged")
    assert (status, out.strip(), err) == (0, str(home / "run" / "export-merged"), "")
    model = tiny_models.load(out.strip())
    scores.assert_close(scores.theirs(model), scores.ours(trained))
    np.testing.assert_array_equal(model.score.weight.detach(), trained.read("head.kernel"))

    _, out, err = runs.command(capsys, "export", home / "run", "--format", "merged_unquantized")
    assert "drift by 9." in err
    base = peft_models.load_base(home / "base", "sequence")
    on_originals = peft.PeftModel.from_pretrained(base, home / "run" / "export")
    found = scores.theirs(tiny_models.load(out.strip()))
    scores.assert_close(found, scores.theirs(on_originals))
    assert np.abs(found - scores.ours(trained)).max() > 1e-3


@pytest.mark.parametrize(
    ("source", "tensor"),
    [
        ("base", "model.layers.1.mlp.up_proj.weight"),
        ("generator", "base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"),
    ],
)
def test_a_changed_base_is_noticed(source, tensor, home, monkeypatch, capsys):
    monkeypatch.chdir(home)
    kept = (home / source).rename(home / "kept")
    folders.changed(kept, home / source, tensors={tensor: folders.tensors_of(kept)[tensor] * 1.01})
    try:
        status, _, err = runs.command(capsys, *TRAIN, "--train.max_steps", 5)
        assert status == 2 and "fingerprint" in err
        status, _, err = runs.command(capsys, "export", "run", "--output", "other")
        assert status == 2 and "has changed" in " ".join(err.split())
        if source == "base":
            merge = ("export", "run/export", "--format", "merged", "--output", "other")
            status, _, err = runs.command(capsys, *merge)
            assert status == 2 and "differs in its weights" in err
            status, _, err = runs.command(capsys, *merge, "--base", "base")
            assert status == 0 and "warning: base differs in its weights" in err
            assert runs.command(capsys, *merge, "--base", "kept")[::2] == (0, "")
    finally:
        shutil.rmtree(home / source)
        kept.rename(home / source)


def test_it_resumes_on_the_same_base(home, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(home)
    run = shutil.copytree(home / "run", tmp_path / "run")
    status, _, err = runs.command(capsys, *TRAIN[:-1], run, "--train.max_steps", 5)
    assert status == 0, err
    assert json.loads((run / "summary.json").read_text())["resumed_from"] == 4
    *_, before, after = runs.metrics(run)
    assert after < before
