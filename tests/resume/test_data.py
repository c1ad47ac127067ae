"""A run tells the user's changes to its data from corrections to how that is read."""

import json
import shutil
from pathlib import Path

import datasets
import pandas as pd
import pytest

import jaxrm
from jaxrm.data.record import Record
from jaxrm.training.changes import refuse_changes
from tests import runs
from tests.resume import states

ALLOW = {"train.allow_changed_data": True}
PAIRS = runs.pairs(20)


def correct(monkeypatch, config, tmp_path):
    """Stand in for a later version, which renders every prompt otherwise and has its own cache."""
    raw = Record.raw

    def shouted(record, name):
        value = raw(record, name)
        return value.upper() if name == "prompt" and value else value

    monkeypatch.setattr(Record, "raw", shouted)
    return config.override({"data.cache_dir": str(tmp_path / "later")})


def job_of(config):
    return runs.TrainingJob(config, runs.runtime.start("dp=1", 1))


def check(config):
    refuse_changes(job_of(config), states.latest(config.output))


def as_released(state):
    progress = state["progress"]
    del progress["held_out"], state["config"]["train"]["allow_changed_data"]
    progress["fingerprints"] = {
        name: value for name, value in progress["fingerprints"].items() if "records" not in name
    } | {"reading": "2"}


@pytest.mark.slow
@pytest.mark.parametrize("form", ["file", "data set", "list"])
def test_a_correction_goes_on_with_the_same_split_and_other_records_do_not(
    form, tiny, run, tmp_path, monkeypatch, caplog
):
    def source(records, name):
        if form == "file":
            return runs.write_jsonl(tmp_path / name, records)
        return datasets.Dataset.from_list(records) if form == "data set" else records

    def held_out(config):
        return job_of(config).splits.valid["valid"].column("record").tolist()

    changes = {"data.valid_fraction": 0.3, "train.max_steps": 1, "optim.schedule": "constant"}
    config = runs.config(tiny(), source(PAIRS, "a.jsonl"), run.path, changes)
    jaxrm.train(config)
    held = held_out(config)

    config = correct(monkeypatch, config, tmp_path).override({"train.max_steps": 2})
    flipped = [PAIRS[0] | {"chosen": PAIRS[0]["rejected"], "rejected": " z"}, *PAIRS[1:]]
    with pytest.raises(jaxrm.UserError, match=r"other contents.*--train\.allow_changed_data"):
        check(config.override({"data.train": source(flipped, "b.jsonl")}))
    with pytest.raises(jaxrm.UserError, match=r"--data\.prefix was '' and is now 'x'"):
        check(config.override({"data.prefix": "x"}))

    config = config.override({"data.train": source(PAIRS, "moved.jsonl")})
    assert jaxrm.train(config)["resumed_from"] == 1
    assert "only their reading was corrected" in caplog.text
    assert held_out(config) == held != held_out(config.override({"output": tmp_path / "new"}))
    caplog.clear()
    runs.start(config)
    assert "The tokens of" not in caplog.text


def test_a_converted_file_is_the_same_data_also_after_a_later_correction(
    stopped, config, tmp_path, monkeypatch, caplog
):
    frame = pd.DataFrame(map(json.loads, Path(config.data.train).read_text().splitlines()))
    frame.rename(columns={"chosen": "good"}).to_parquet(path := tmp_path / "train.parquet")
    changes = {"data.train": str(path), "data.columns": "chosen=good", "train.max_steps": 8}
    jaxrm.train(config := config.override(changes))
    assert "The tokens of" not in caplog.text
    runs.start(correct(monkeypatch, config, tmp_path))
    assert "only their reading was corrected" in caplog.text


def test_another_weight_of_a_source_is_other_data(stopped, config):
    with pytest.raises(jaxrm.UserError, match="with other contents"):
        check(config.override({"data.train": f"{config.data.train}@2"}))


def test_the_best_model_is_measured_again_on_corrected_validation_data(
    stopped, config, tmp_path, monkeypatch
):
    before = states.latest(stopped.path).progress.best_metrics["loss"]
    config = correct(monkeypatch, config, tmp_path).override({"train.max_steps": 7})
    summary = jaxrm.train(config)
    scorer = jaxrm.Scorer(stopped.checkpoints / "4", cpu_devices=1)
    records = map(json.loads, Path(config.data.valid).read_text().splitlines())
    expected = scorer.evaluate(list(records))["loss"]
    assert summary["exported_step"] == 4 and abs(expected - before) > 1e-4
    assert summary["valid/loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("records", "end"), [(30, 10), (9, 4), (3, 3)])
def test_an_old_checkpoint_goes_on_with_other_tokens_only_when_asked(
    records, end, tiny, run, tmp_path, caplog
):
    """It has taken 3 of 6 steps, in epochs of 3."""
    config = runs.config(tiny(), PAIRS, run.path, {"train.epochs": 2, "checkpoint.every": 3})
    jaxrm.train(config)
    shutil.rmtree(run.checkpoints / "6")
    states.rewrite_as_format_3(run.checkpoints / "3/state.json", as_released)
    check(config)

    config = config.override({"data.train": runs.pairs(records, seed=1)})
    with pytest.raises(jaxrm.UserError, match=r"too old to tell.*--train\.allow_changed_data"):
        check(config)
    summary = jaxrm.train(config.override(ALLOW | {"data.skip_bad_records": True}))
    assert (summary["resumed_from"], summary["step"], summary["exported_step"]) == (3, end, end)
    rates = [1e-3 * (end - step) / end for step in range(3, end)]
    assert runs.metrics(run.path, "lr")[3:] == pytest.approx(rates)
    assert "as --train.allow_changed_data asks" in caplog.text

    again = jaxrm.load_config(run.config).override({"data.train": runs.pairs(records, seed=2)})
    with pytest.raises(jaxrm.UserError, match="can't resume on other data"):
        check(again)


def test_the_flag_allows_no_other_change(stopped, config):
    with pytest.raises(jaxrm.UserError, match=r"other settings: --data\.max_group was 8"):
        check(config.override(ALLOW | {"data.max_group": 2}))
