"""What may change when a run resumes, and when checkpoints are written."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from local_runs.inputs import save_model, save_pairs

import jaxrm
from tests import runs
from tests.resume import states


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"train.batch_size": 6}, "--train.batch_size was 5 and is now 6"),
        ({"train.seed": 1}, "--train.seed was 0 and is now 1"),
        ({"optim.lr": 0.5}, "--optim.lr was 0.001 and is now 0.5"),
        ({"model.dtype": "bfloat16"}, "--model.dtype was 'auto' and is now 'bfloat16'"),
        ({"eval.best_by": "accuracy"}, "--eval.best_by was 'loss' and is now 'accuracy'"),
        ({"data.valid": ""}, "is now '', with other contents"),
        ({"train.max_steps": 6}, "has taken 7 steps, and this command ends at step 6"),
    ],
    ids=str,
)
def test_a_change_that_alters_the_run_is_refused(changes, words, stopped, config):
    before = states.contents(stopped.path)
    with pytest.raises(jaxrm.UserError) as refusal:
        jaxrm.train(config.override(changes))
    assert words in str(refusal.value)
    assert states.contents(stopped.path) == before


def test_the_way_to_start_anew_that_a_refusal_names_works(stopped, config, tmp_path, capsys):
    config = config.override({"optim.lr": 0.5})
    with pytest.raises(jaxrm.UserError) as refusal:
        jaxrm.train(config)
    command = str(refusal.value).split("`")[1].replace("WEIGHTS", str(tmp_path / "weights"))
    assert runs.command(capsys, *shlex.split(command)[1:])[0] == 0
    anew = {"model.name": str(tmp_path / "weights"), "output": str(tmp_path / "anew")}
    found = states.held(runs.start(config.override(anew))[1])
    for name, saved in states.arrays(states.latest(stopped.path)).items():
        np.testing.assert_array_equal(found[name], saved * name.startswith("weights/"))


def test_inputs_may_move_but_not_change(stopped, config, tmp_path):
    moved = {
        "model.name": str(shutil.copytree(config.model.name, tmp_path / "model")),
        "data.train": str(shutil.copy(config.data.train, tmp_path)),
        "model.dtype": "float32",
    }
    config = config.override(moved)
    assert runs.start(config)[1].counters.updates == 7

    with pytest.raises(jaxrm.UserError, match=r"--model\.name was .* and is now .*other"):
        runs.start(config.override({"model.name": str(save_model(tmp_path / "other", mlp=23))}))
    save_pairs(Path(config.data.train), 23, seed=5)
    with pytest.raises(jaxrm.UserError, match=r"--data\.train .* other contents"):
        runs.start(config)


@pytest.mark.slow
def test_a_longer_run_learns_to_its_new_end(stopped, config):
    def rate(step, total):
        return 1e-3 * (total - step + 1) / (total - 2)

    jaxrm.train(config)
    longer = config.override({"train.max_steps": 14})
    with pytest.raises(jaxrm.UserError, match=r"Pass --optim\.schedule_steps 14"):
        jaxrm.train(longer.override({"optim.schedule_steps": 12}))
    jaxrm.train(longer)
    jaxrm.train(config.override({"train.max_steps": 16, "optim.schedule_steps": 20}))
    totals = [12] * 10 + [14] * 2 + [20] * 2
    expected = [rate(step, total) for step, total in enumerate(totals, 3)]
    np.testing.assert_allclose(runs.metrics(stopped.path, "lr")[2:], expected, rtol=1e-6)


def test_new_runs_hold_out_the_same_prompts_and_a_stored_run_keeps_its_own(config, run):
    def held_out(changes):
        job = runs.TrainingJob(split.override(changes), runs.runtime.start("dp=1", 1))
        return job.splits.valid["valid"].fingerprint

    split = config.override({"data.valid": None, "data.valid_fraction": 0.4, "train.max_steps": 1})
    usual, own = held_out({}), held_out({"data.split_seed": 5})
    assert held_out({"train.seed": 5}) == usual != own

    jaxrm.train(split.override({"train.seed": 5, "data.split_seed": 5}))
    path = run.checkpoints / "1/state.json"
    states.rewrite_as_format_3(path, lambda state: state["config"]["data"].pop("split_seed"))
    assert jaxrm.train(split.override({"train.seed": 5, "train.max_steps": 2}))["resumed_from"] == 1
    assert states.latest(run.path).config.data.split_seed == 5


def test_a_tilde_is_the_home_folder_unless_a_run_lies_in_a_folder_of_that_name(
    stopped, config, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(config.model.name, home / "model")
    (home / "base.yaml").write_text("model.name: ~/model\noutput: ~/new\ntrain.max_steps: 1")
    (home / "mine.yaml").write_text("extends: ~/base.yaml")
    named = jaxrm.load_config("~/mine.yaml").flatten()
    jaxrm.train(config.override({k: named[k] for k in ("model.name", "output", "train.max_steps")}))
    jaxrm.Critic("~/new", cpu_devices=1).save("~/critic")
    assert jaxrm.Scorer("~/new/export", cpu_devices=1).output_names == ("score",)
    assert (home / "critic/checkpoints/0").is_dir() and not Path("~").exists()

    shutil.copytree(stopped.path, "~/old")
    assert runs.start(config.override({"output": "~/old"}))[1].counters.updates == 7


def test_a_run_that_changes_its_compute_type_says_so_and_resets_its_loss_scale(
    stopped, config, caplog
):
    """As when `auto` meant float16 on an older GPU."""

    def in_float16(state):
        state["progress"]["compute_type"] = "float16"
        state["progress"]["counters"]["loss_scale"] = 4096.0

    states.rewrite_as_format_3(stopped.checkpoints / "7/state.json", in_float16)
    counters = runs.start(config)[1].counters
    assert (counters.updates, counters.loss_scale) == (7, 1)
    assert "computed in float16, and continues in float32" in caplog.text


def test_checkpoints_fall_on_epochs_and_the_best_outlives_the_latest(config, run, tmp_path):
    """The validation pairs are the training pairs reversed, so the first validation is the best."""
    pairs = map(json.loads, Path(config.data.train).read_text().splitlines())
    reverse = [pair | {"chosen": pair["rejected"], "rejected": pair["chosen"]} for pair in pairs]
    changes = {"checkpoint.every": None, "checkpoint.every_epochs": 1, "train.max_steps": 17}
    changes["data.valid"] = runs.write_jsonl(tmp_path / "reverse.jsonl", reverse)
    assert jaxrm.train(config.override(changes))["best_step"] == 4
    assert sorted(path.name for path in run.checkpoints.iterdir()) == ["15", "17", "4"]


def test_a_misspelt_metric_is_refused_before_training(config, run):
    with pytest.raises(jaxrm.UserError, match=r"'acuracy' is not one of accuracy, "):
        jaxrm.train(config.override({"eval.best_by": "acuracy"}))
    assert not run.path.exists()
    runs.start(config.override({"eval.best_by": "accuracy"}))


def test_a_stop_ends_the_profile_and_keeps_it(config, run):
    assert states.train_until(config.override({"train.profile": True}), 5) == 6
    assert list(run.profile.glob("**/*.xplane.pb"))
