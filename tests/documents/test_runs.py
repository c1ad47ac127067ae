"""Both stages, across meshes and a resume; then the export, `eval` and `generate`."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxrm
from jaxrm.checkpoints.opening import find_checkpoint
from jaxrm.data.example import Example, Text
from jaxrm.documents.evaluation import exact_match, f1
from jaxrm.forest.readouts import Readouts, SideInput
from jaxrm.inference.engine import InferenceEngine
from jaxrm.parallel.placement import whole
from tests import runs

TWO_STAGES = {"train.epochs": 2, "checkpoint.every": 2, "optim.lr": 1e-2}


@pytest.fixture(scope="module")
def run(configure, records, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    jaxrm.train(configure(folder, TWO_STAGES | {"data.test": records}))
    return folder


@pytest.mark.slow
def test_another_mesh_and_a_resume_across_the_stages_give_the_same_losses(run, configure, tmp_path):
    first = runs.on_mesh("fsdp=2,cp=2,tp=2") | {"train.max_steps": 1, "optim.schedule_steps": 4}
    jaxrm.train(configure(tmp_path, TWO_STAGES | first))
    jaxrm.train(configure(tmp_path, TWO_STAGES | first | {"train.max_steps": 3}))
    assert jaxrm.train(configure(tmp_path, TWO_STAGES))["resumed_from"] == 3
    np.testing.assert_allclose(runs.metrics(tmp_path), runs.metrics(run), atol=1e-5)


def test_only_the_prefixes_are_saved_and_the_encoder_waits_for_its_stage(run, configure, tmp_path):
    job, state, frozen = runs.start(configure(tmp_path, TWO_STAGES))
    before = {name: np.array(array) for name, array in (state.weights | frozen).items()}

    def change(step, name):
        saved = find_checkpoint(run, step).readers()
        assert all(name.startswith("prefixes.") for name in saved)
        return np.abs(saved[name](whole(before[name].shape)) - before[name]).max()

    assert change(2, "prefixes.encoder.embed") == 0 < change(4, "prefixes.encoder.embed")
    assert change(2, "prefixes.learned") > 0
    state, _ = job.stepper.step(state, frozen, job.prepare(2), 0.03)
    moved = {name: np.abs(state.weights[name] - before[name]).max() for name in state.weights}
    assert moved["prefixes.projection.bias"] == pytest.approx(0.01, rel=0.01)
    assert moved["prefixes.gates"] == pytest.approx(0.03, rel=0.01)
    assert all(np.array_equal(frozen[name], before[name]) for name in frozen)


@pytest.mark.slow
def test_the_export_alone_evaluates_and_answers(run, lm, bert, records, tmp_path, capsys):
    export = shutil.copytree(run / "export", tmp_path / "export")
    moved = shutil.copytree(lm, tmp_path / "lm")
    file = runs.write_jsonl(tmp_path / "records.jsonl", records)
    flags = ["--base", moved, "--cpu-devices", 1]
    status, out, _ = runs.command(capsys, "eval", export, file, "--json", *flags)
    metrics = json.loads(out)
    assert status == 0
    assert str(bert) not in (export / "jaxrm.json").read_text()
    assert metrics["loss"] == pytest.approx(runs.metrics(run, "test/loss")[0], abs=1e-5)
    assert len({metrics[f"{p}loss"] for p in ("", "wrong_document/", "no_document/")}) == 3
    for other in ("wrong_document", "no_document"):
        difference = metrics[f"{other}/difference"]
        low, high = metrics[f"{other}/difference_interval"]
        assert difference == pytest.approx(metrics["loss"] - metrics[f"{other}/loss"], abs=1e-6)
        assert low < difference < high

    # The cache must give the tokens that a whole pass over the answer finds likeliest.
    engine = InferenceEngine(export, cpu_devices=1)
    prompts = [prompt for prompt, _ in engine.definition.extension.prompts(engine, file)]
    named = [record | {"id": f"q{i}"} for i, record in enumerate(records)]
    lines = jaxrm.Generator(export, cpu_devices=1).generate(named, max_new_tokens=6, ids=True)
    assert [line["id"] for line in lines] == [record["id"] for record in named]
    items = [
        Readouts(
            Example((Text(np.append(prompt.ids, line["ids"]).astype(np.int32)),)),
            predict=(len(prompt.ids) + np.arange(len(line["ids"])),),
            side_input=SideInput(prompt.side_input, 64),
        )
        for prompt, line in zip(prompts, lines, strict=True)
    ]
    results = engine.forward(128).run(engine.weights, items)
    assert [result.predictions[0].tolist() for result in results] == [x["ids"] for x in lines]


def test_the_exported_weights_have_the_mode_of_any_new_file(run, tmp_path):
    (tmp_path / "new").touch()
    modes = {path.stat().st_mode for path in (run / "export").rglob("*") if path.is_file()}
    assert modes == {(tmp_path / "new").stat().st_mode}


def test_a_damaged_export_or_another_lm_is_refused(run, tiny, tmp_path, capsys):
    export = shutil.copytree(run / "export", tmp_path / "export")
    ask = ["generate", export, "--prompt", "Which?", "--document", "red cat"]
    status, _, err = runs.command(capsys, *ask, "--base", tiny("llama"))
    assert (status, "other weights" in err) == (2, True)
    weights = load_file(export / "documents.safetensors")
    del weights["prefixes.queries"]
    save_file(weights, export / "documents.safetensors")
    status, _, err = runs.command(capsys, *ask)
    assert (status, "prefixes.queries is missing" in err) == (2, True)


def test_a_warm_start_says_what_it_loaded_and_left(run, configure, tmp_path, caplog):
    changes = {"model.warm_start": str(run), "model.learned_vectors": 3}
    _, state, _ = runs.start(configure(tmp_path, changes))
    assert "prefixes.encoder.*, prefixes.gates" in caplog.text
    assert "Left as they start: prefixes.learned." in caplog.text
    saved = load_file(run / "export" / "documents.safetensors")
    np.testing.assert_array_equal(state.weights["prefixes.queries"], saved["prefixes.queries"])


def test_answers_are_compared_as_squad_does():
    assert exact_match(" The Beatles.", ["Queen", "beatles"])
    assert not exact_match("Beatles band", ["beatles"])
    assert f1("Toby Gad and Jean", ["BC Jean", "Toby Gad"]) == pytest.approx(2 / 3)
