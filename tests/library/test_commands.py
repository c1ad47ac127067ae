"""A loss in a user's file works in the commands, and what it trains is used without that file."""

import dataclasses
import inspect
import json
import types

import optax
import pytest

import jaxrm
from jaxrm.json_files import read_json, write_json
from jaxrm.loading.options import ScoreOptions
from tests import runs

LOSSES = """
import jax.numpy as jnp
import jaxrm

@jaxrm.pair_loss
def hinge(chosen, rejected, width=1.0):
    return jnp.maximum(0, width - (chosen - rejected))

@jaxrm.label_loss
def absolute(score, label):
    return jnp.abs(score - label)

class Early(jaxrm.Objective):
    kinds = ("preference",)

    def readouts(self, example):
        terms = jaxrm.Terms(reads=[[0, 1]], targets=[[]], weights=[1], mass=1)
        return jaxrm.Readouts(example, reads=[[-4], [-4]], terms=terms)

    def loss(self, scores, targets):
        return {"loss": jnp.exp(scores[1, 0] - scores[0, 0]), "gap": scores[0, 0] - scores[1, 0]}

def undecorated(chosen, rejected):
    return rejected - chosen
"""


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    """A finished run of `hinge`, whose file would now fail if it were loaded."""
    folder = tmp_path_factory.mktemp("own")
    (losses := folder / "losses.py").write_text(LOSSES)
    pairs = runs.write_jsonl(folder / "pairs.jsonl", runs.pairs(30))
    changes = {"objective.name": f"{losses}:hinge", "objective.options": "width=2"}
    changes |= {"data.valid_fraction": 0.3, "train.max_steps": 3, "model.tune": "lora"}
    config = runs.config(tiny("llama"), pairs, folder / "run", changes)
    summary = jaxrm.train(config)
    losses.write_text(f"open({str(folder / 'loaded')!r}, 'w')\nraise SystemExit(9)")
    return types.SimpleNamespace(folder=folder, config=config, summary=summary, pairs=pairs)


def test_the_run_is_used_without_its_code(run, capsys, tmp_path):
    path, one = run.config.output, ("--cpu-devices", 1)
    assert runs.metrics(path)[0] == pytest.approx(2)
    assert read_json(run.folder / "run/export/jaxrm.json")["objective"]["name"] == "losses.py:hinge"
    scores = [
        runs.command(capsys, "score", model, run.pairs, *one)[1].splitlines()[0]
        for model in (path, f"{path}/checkpoints/3", jaxrm.export(path, tmp_path, format="merged"))
    ]
    first, *others = map(json.loads, scores)
    assert first["chosen_score"] and others == [pytest.approx(first, abs=1e-5)] * 2
    metrics = json.loads(runs.command(capsys, "eval", path, "--json", *one)[1])
    assert metrics["accuracy"] == pytest.approx(run.summary["valid/accuracy"])
    assert (metrics["count"], metrics["objective"]) == (run.summary["valid/count"], "bradley_terry")
    assert "examples held out from" in jaxrm.report(path, cpu_devices=1).read_text()
    assert (
        runs.command(capsys, "reshard", path, "--output", tmp_path / "moved", "--mesh", "fsdp=2")[0]
        == 0
    )
    jaxrm.load_model(path + "/checkpoints/3", cpu_devices=1)
    assert not (run.folder / "loaded").exists()


def test_a_stored_name_is_not_loaded_even_without_its_description(run, tmp_path):
    export = jaxrm.export(run.config.output, tmp_path)
    notes = read_json(export / "jaxrm.json")
    del notes["score"]
    write_json(export / "jaxrm.json", notes | {"objective": {"name": run.config.objective.name}})
    assert jaxrm.Scorer(export, cpu_devices=1).evaluate(run.pairs)["count"] == 30
    with pytest.raises(jaxrm.UserError, match="came from Python"):
        jaxrm.inspect(config=jaxrm.Config.from_json(run.config.to_json()))
    assert not (run.folder / "loaded").exists()


def test_a_run_resumes_with_the_same_loss_from_any_file_and_with_no_other(run, tmp_path):
    moved = tmp_path / "moved.py"
    config = run.config.override(
        {"objective.name": f"{moved}:hinge", "objective.options": "width=2"}
    )
    moved.write_text(LOSSES.replace("jnp.maximum(0,", "jnp.maximum(1,"))
    with pytest.raises(jaxrm.UserError, match="hinge now gives other values"):
        jaxrm.train(config)
    moved.write_text("# A remark.\n" + LOSSES)
    assert jaxrm.train(config)["resumed_from"] == 3


@pytest.mark.slow
def test_inspect_plan_and_train_take_a_label_loss(tiny, capsys, tmp_path):
    (losses := tmp_path / "losses.py").write_text(LOSSES)
    records = [record | {"label": round(record["label"])} for record in runs.values(12)]
    values = runs.write_jsonl(tmp_path / "values.jsonl", records)
    flags = ["--model.name", tiny("llama"), "--objective.name", f"{losses}:absolute"]
    flags += ["--data.train", values, "--data.max_length", 128, "--cpu-devices", 1]
    shown = json.loads(runs.command(capsys, "inspect", "--json", *flags)[1])
    assert shown == jaxrm.inspect(values, model=tiny("llama"), objective=f"{losses}:absolute")
    assert shown["examples"][0]["texts"][0]["readouts"][0]["target"] == records[0]["label"]
    assert runs.command(capsys, "plan", *flags)[0] == 0
    flags += ["--data.valid", values, "--eval.best_by", "auc", "--output", tmp_path / "run"]
    summary = json.loads(runs.command(capsys, "train", *flags)[1])
    assert runs.metrics(tmp_path / "run") == [pytest.approx(sum(r["label"] for r in records) / 12)]
    metrics = jaxrm.Scorer(tmp_path / "run", cpu_devices=1).evaluate()
    assert metrics["objective"] == "regression"
    assert metrics["auc"] == pytest.approx(summary["valid/auc"])


@pytest.mark.slow
def test_an_objective_s_own_read_outs_and_metrics(tiny, capsys, tmp_path):
    (losses := tmp_path / "losses.py").write_text(LOSSES)
    pairs = runs.write_jsonl(tmp_path / "pairs.jsonl", runs.pairs(14))
    changes = {"objective.name": f"{losses}:Early", "data.valid": pairs, "eval.best_by": "gap"}
    config = runs.config(tiny("llama"), pairs, tmp_path / "run", changes)
    flags = ["--model.name", tiny("llama"), "--objective.name", f"{losses}:Early"]
    assert runs.command(capsys, "plan", *flags, "--data.max_length", 64, "--cpu-devices", 1)[0] == 0
    with pytest.raises(jaxrm.UserError, match="your own metric"):
        jaxrm.train(config)
    config = config.override({"eval.best_by": "accuracy"})
    summary = jaxrm.train(config)
    assert summary["valid/accuracy"] == jaxrm.Scorer(config.output).evaluate()["accuracy"]
    losses.write_text(LOSSES.replace("[[-4], [-4]]", "[[-3], [-3]]"))
    with pytest.raises(jaxrm.UserError, match="now gives other values"):
        jaxrm.train(config)


def test_a_model_of_one_attribute_is_evaluated_on_that_column(tiny, tmp_path):
    records = [{"text": "a", "tone": 0.25, "label": 1}, {"text": "b", "tone": 0.75, "label": 1}]
    model = jaxrm.load_model(tiny("llama"), outputs=1, tune="head", cpu_devices=1)
    jaxrm.Trainer(model, "regression", optax.sgd(0), data={"attributes": "tone"}).step(records)
    scorer = jaxrm.Scorer(model)
    assert scorer.evaluate(records)["loss"] == pytest.approx((0.25**2 + 0.75**2) / 2)
    assert scorer.evaluate([{"text": "a", "label": 0.5}])["loss"] == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["losses.py:hing"], "defines no 'hing'"),
        (["loses.py:hinge"], "there is no file"),
        (["hinge"], "as in losses.py:hinge"),
        (["losses.py:undecorated"], "@jaxrm.pair_loss"),
        (["broken.py:hinge"], "broken.py, line 2: NameError"),
        (["losses.py:hinge", "--objective.options", "wide=2"], "It has width"),
        (["losses.py:hinge", "--objective.options", "width=two"], "valid number"),
        (["losses.py:hinge", "--objective.beta", "2"], "takes --objective.options"),
        (["binary", "--objective.options", "width=2"], "a loss of your own"),
    ],
    ids=str,
)
def test_mistakes_are_named(tiny, capsys, tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "losses.py").write_text(LOSSES)
    (tmp_path / "broken.py").write_text("\nhinge = jnp")
    pairs = runs.write_jsonl(tmp_path / "pairs.jsonl", runs.pairs(2))
    status, _, error = runs.command(
        capsys, "inspect", pairs, "--model.name", tiny("llama"), "--objective.name", *flags
    )
    assert status == 2 and words in " ".join(error.split())


def test_a_notebook_shows_a_bar(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    jaxrm.train(runs.config(tiny("llama"), runs.pairs(14), tmp_path))
    assert "2/2" in (shown := capsys.readouterr().err) and "loss=" in shown


def test_public_signatures_name_and_explain_their_parameters():
    defaults = {field.name: field.default for field in dataclasses.fields(ScoreOptions)}
    _, *keywords = inspect.signature(jaxrm.Scorer).parameters.values()
    assert {keyword.name: keyword.default for keyword in keywords} == defaults
    names = ("Scorer", "Critic", "Trainer", "load_model", "train", "export", "inspect", "report")
    for public in (getattr(jaxrm, name) for name in names):
        parameters = inspect.signature(public).parameters
        assert [name for name in parameters if f"    {name}: " not in public.__doc__] == []
