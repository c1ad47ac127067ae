"""`jaxrm train` as a user runs it."""

import collections
import json
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jaxrm
from jaxrm.cli.arguments import parse_config
from jaxrm.config.recipes import recipe_names
from tests import runs

ROOT = Path(__file__).parents[2]


def test_the_value_recipe_validates_and_tests_and_exports_its_best_model(tiny, tmp_path):
    """Validation labels are 0.2 and training labels 1, so the best model is an early one."""
    (tmp_path / "data").mkdir()
    for name, count, label in (("train", 30, 1), ("valid", 9, 0.2), ("test", 5, 0.3)):
        records = [record | {"label": label} for record in runs.values(count, seed=count)]
        runs.write_jsonl(tmp_path / "data" / f"{name}_en.json", records)
    without_torch = (
        "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__'); "
        "assert 'torch' not in sys.modules"
    )
    flags = (
        f"--config {ROOT}/configs/vm_mistral.py --mesh dp=2,fsdp=4 --cpu-devices 8 --optim.lr 1e-3 "
        f"--model.name {tiny('mistral')} --train.batch-size 7 --data.max_length 128 --eval.every 2"
    )
    argv = [sys.executable, "-c", without_torch, ROOT / "bin" / "train.py", *flags.split()]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "tokens/s" in done.stderr and "left" in done.stderr and "spmd" not in done.stderr.lower()

    run = tmp_path / "runs" / "vm_mistral"
    summary = json.loads((run / "summary.json").read_text())
    assert json.loads(done.stdout).items() <= summary.items()
    assert json.loads((run / "config.json").read_text())["train"]["batch_size"] == 7
    assert summary["resumed_from"] is None
    assert runs.metrics(run, "records") == [7, 7, 7, 7, 2] * 2
    losses = runs.metrics(run, "valid/loss")
    assert summary["valid/loss"] == min(losses) < losses[-1]
    assert summary["best_step"] == 2 * (losses.index(min(losses)) + 1)

    scorer = jaxrm.Scorer(run / "export", cpu_devices=1)
    for name, count in (("valid", 9), ("test", 5)):
        found = scorer.evaluate(str(tmp_path / "data" / f"{name}_en.json"))
        assert found["count"] == summary[f"{name}/count"] == count
        assert found["loss"] == pytest.approx(summary[f"{name}/loss"], abs=1e-5)


def test_each_shape_compiles_once_also_after_a_resume(tiny, tmp_path):
    compiled = collections.Counter()

    def count(event, seconds, fun_name="", **details):
        compiled[fun_name] += event.endswith("jaxpr_to_mlir_module_duration")

    changes = {"data.valid": runs.pairs(9, 1), "checkpoint.every": 4}
    config = runs.config(tiny("llama", "sequence"), runs.pairs(30), tmp_path, changes)
    job, _, _ = runs.start(config)
    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        for steps in (range(15), range(15, 30)):
            compiled.clear()
            jaxrm.train(config.override({"train.max_steps": steps.stop}))
            shapes = {batch.shape for step in steps for batch in job.prepare(step).packing.batches}
            assert compiled["jit(_accumulate)"] == len(shapes) > 1
            assert compiled["jit(_update)"] == 1
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    for key in ("tokens_per_second", "row_fill", "tokens_saved", "utilization"):
        assert len(runs.metrics(tmp_path, key)) == 30 and min(runs.metrics(tmp_path, key)) > 0


def test_a_profile_holds_three_steps(tiny, tmp_path):
    changes = {"train.max_steps": 9, "train.profile": True}
    jaxrm.train(runs.config(tiny("llama", "sequence"), runs.pairs(7), tmp_path, changes))
    (trace,) = tmp_path.glob("profile/**/*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(trace)).planes
    names = [event.name for plane in planes for line in plane.lines for event in line.events]
    assert sum(name.endswith(" _take_step") for name in names) == 3


@pytest.fixture
def weightless(tiny, tmp_path, monkeypatch):
    """Flags for a model whose weights are missing: reaching them would give another message."""
    monkeypatch.chdir(tmp_path)
    for name, changes in (
        ("model", {}),
        ("t5", {"model_type": "t5"}),
        ("small", {"vocab_size": 200}),
    ):
        (tmp_path / name).mkdir()
        for file in tiny().glob("*.json"):
            (tmp_path / name / file.name).write_bytes(file.read_bytes())
        config = tmp_path / name / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    runs.write_jsonl(tmp_path / "good.jsonl", runs.pairs(4))
    runs.write_jsonl(tmp_path / "bad.jsonl", [*runs.pairs(2), {"prompt": "p", "chosen": "c"}])
    (tmp_path / "broken.py").write_text("def get_config():\n    return nothing\n")
    return "train --config rm_llama --model.name model --data.train good.jsonl --cpu-devices 8"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--data.train missing.jsonl", ["missing.jsonl"]),
        ("--data.train bad.jsonl", ["bad.jsonl", "line 3", "rejected"]),
        ("--model.name t5", ["'t5'", "llama", "gpt_neox", "mistral"]),
        ("--model.name small", ["embedding table has only 200 rows"]),
        ("--mesh dp=3", ["needs 3 devices", "there are 8"]),
        ("--mesh dp=-1,fsdp=-1", ["only one axis"]),
        ("--mesh pp=8", ["'pp'", "dp, fsdp, cp and tp"]),
        ("--mesh tp=3 --cpu-devices 3", ["8 attention heads", "1, 2, 4, 8"]),
        ("--train.batchsize 8", ["Did you mean --train.batch_size?"]),
        ("--lr=1e-5", ["Did you mean --optim.lr?"]),
        ("--train.batch_size 0", ["--train.batch_size must be at least 1"]),
        ("--optim.lr nan", ["--optim.lr"]),
        ("--train.batch_size many", ["many"]),
        ("--objective.name regression", ["good.jsonl"]),
        ("--config nonesuch", ["nonesuch", "quickstart"]),
        ("--config broken.py", ["broken.py, line 2", "nothing"]),
        ("--output model", ["not a run's"]),
        ("", ["has no weights"]),
    ],
)
def test_a_mistake_gives_status_2_and_names_its_cause(flags, words, weightless, capsys):
    status, out, err = runs.command(capsys, *weightless.split(), *flags.split())
    assert (status, out) == (2, "")
    assert all(word in err for word in words), err
    assert "Traceback" not in err


def test_flags_take_either_spelling_and_any_form_of_boolean():
    flags = (
        "--train.max-steps=3 --data.share_prefixes=False --train.profile --checkpoint.blocking true"
    )
    config = parse_config(["--config", "quickstart", *flags.split(), "--data.valid", ""], "train")
    assert (config.train.max_steps, config.data.share_prefixes) == (3, False)
    assert config.train.profile and config.checkpoint.blocking
    assert config.data.valid == "" and len(config.data.train) == 240


@pytest.mark.parametrize("name", recipe_names())
def test_a_recipe_survives_the_command_line_and_json(name):
    config = jaxrm.load_config(name)
    assert parse_config(["--config", name], "train") == config
    saved = json.loads(json.dumps(config.to_json()))
    assert jaxrm.Config.from_json(saved).to_json() == config.to_json()
