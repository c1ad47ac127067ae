"""No command destroys a file of the user's, or changes what a run means."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import jaxrm
from jaxrm.checkpoints.opening import find_checkpoint, load_trained
from jaxrm.hf.writing import replacing
from jaxrm.hf.writing.export import export
from jaxrm.json_files import read_json, write_json
from jaxrm.loading.opening import open_trained
from tests import runs
from tests.resume import states


@pytest.fixture
def finished(unbroken, run):
    shutil.copytree(unbroken.path, run.path)
    return run


@pytest.fixture
def trained(unbroken):
    return load_trained(find_checkpoint(unbroken.path))


def head(model):
    return open_trained(model).read("head.kernel")


@pytest.mark.parametrize(
    "files",
    [
        {"metrics.jsonl": '{"step": 1}\n'},
        {"summary.json": "{}"},
        {"predictions.json": "[]"},
        {"export/notes.txt": "mine"},
        {"checkpoints/5/model.pt": "mine"},
        {"config.json": '{"lr": 1}', "checkpoints/last.pt": "mine"},
        {"config.json": '{"format_version": 1}'},
        {"config.json": "{not json", "checkpoints/5/state.json": "{}"},
    ],
    ids=" ".join,
)
def test_a_run_takes_the_name_of_no_file(files, config, run):
    for name, text in files.items():
        (run.path / name).parent.mkdir(parents=True, exist_ok=True)
        (run.path / name).write_text(text)
    before = states.contents(run.path)
    with pytest.raises(jaxrm.UserError, match="that is not a run's"):
        jaxrm.train(config.override({"data.train": "not read yet"}))
    assert states.contents(run.path) == before


def test_a_run_may_share_its_folder_and_outlives_its_config_file(stopped):
    (stopped.path / "pairs.jsonl").write_text("{}")
    stopped.config.write_text("{")
    stopped.refuse_foreign()
    stopped.export.mkdir()
    (stopped.export / "mine.txt").touch()
    with pytest.raises(jaxrm.UserError, match="not an export of jaxrm's"):
        stopped.refuse_foreign()


def test_a_resumed_run_removes_only_what_it_wrote(stopped, config):
    shutil.copytree(stopped.checkpoints / "6", stopped.checkpoints / "2-pruned")
    names = ["pruned/a", "old.orbax-checkpoint-tmp/a", "1/model.pt", "6/notes.txt", "7.damaged/a"]
    for name in names:
        (stopped.checkpoints / name).parent.mkdir(exist_ok=True)
        (stopped.checkpoints / name).write_text("mine")
    (stopped.checkpoints / "7/state.json").write_text("{")
    before = states.contents(stopped.checkpoints)
    mine = {p: before[p] for p in before if p.relative_to(stopped.checkpoints).parts[0] not in "47"}

    assert jaxrm.train(config.override({"checkpoint.keep": 1}))["resumed_from"] == 6
    assert mine.items() <= states.contents(stopped.checkpoints).items()
    assert (stopped.checkpoints / "7.damaged1").is_dir()
    assert not (stopped.checkpoints / "9").exists()


def test_a_report_replaces_only_a_report(finished, tmp_path, capsys):
    report = ("report", finished.path, "--max-examples", 0, "--output")
    for text in ('{"prompt": "Hi"}\n', "<!doctype html>\n<title>Mine</title>"):
        (tmp_path / "mine").write_text(text)
        status, _, err = runs.command(capsys, *report, tmp_path / "mine")
        assert (status, (tmp_path / "mine").read_text()) == (2, text) and "not a report" in err
    assert [runs.command(capsys, *report, tmp_path / "page.html")[0] for _ in "12"] == [0, 0]


def test_edits_and_additions_outlive_new_exports(trained, tmp_path):
    export(trained, tmp_path)
    card, config = (tmp_path / "README.md").read_text(), (tmp_path / "config.json").read_text()
    mine = {"README.md": card + "Mine.", "adapter_notes.txt": "a", "model_old.safetensors": "b"}
    for name, text in (mine | {"config.json": config + " "}).items():
        (tmp_path / name).write_text(text)
    for _ in range(2):
        export(trained, tmp_path)
    expected = mine | {"README.jaxrm.md": card, "config.json": config}
    expected["config.json.before"] = config + " "
    assert {name: (tmp_path / name).read_text() for name in expected} == expected
    assert len(list(tmp_path.glob("*.before*"))) == 1


def test_an_export_that_lists_no_files_keeps_its_card_too(trained, tmp_path):
    export(trained, tmp_path)
    notes = read_json(tmp_path / "jaxrm.json")
    write_json(tmp_path / "jaxrm.json", {key: notes[key] for key in notes.keys() - {"files"}})
    (tmp_path / "README.md").write_text("Mine.")
    export(trained, tmp_path)
    assert [path.read_text() for path in tmp_path.glob("*.before*")] == ["Mine."]


def test_a_kill_while_an_export_is_replaced_loses_nothing(trained, tmp_path, monkeypatch):
    export(trained, folder := tmp_path / "export")
    (folder / "results.json").write_text("mine")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(replacing, "_salvage", lambda *_: sys.exit())
        export(trained, folder)
    export(trained, folder)
    assert (folder / "results.json").read_text() == "mine" and list(tmp_path.iterdir()) == [folder]


def test_exports_to_one_folder_take_turns(unbroken, tmp_path):
    models = {step: load_trained(find_checkpoint(unbroken.path, step)) for step in (3, 6, 9, 12)}
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda model: export(model, tmp_path / "out"), models.values()))
    step = read_json(tmp_path / "out" / "jaxrm.json")["step"]
    np.testing.assert_array_equal(head(tmp_path / "out"), models[step].read("head.kernel"))
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_run_means_its_best_model_whatever_is_exported(finished, capsys, caplog):
    best = head(finished.path)
    for flags, name in (
        (("--step", 3), "export-step-3"),
        (("--dtype", "float16"), "export-float16"),
    ):
        status, out, _ = runs.command(capsys, "export", finished.path, *flags)
        assert (status, out) == (0, f"{finished.path / name}\n")
        assert (head(out.strip()) != best).any()
        np.testing.assert_array_equal(head(finished.export), best)
    assert read_json(finished.path / "export-step-3" / "jaxrm.json")["step"] == 3
    assert not caplog.text

    for flags in (("--step", 3), ("--dtype", "float16")):
        argv = ("export", finished.path, *flags, "--output", finished.export)
        assert runs.command(capsys, *argv)[0] == 0
        np.testing.assert_array_equal(head(finished.path), best)
    assert caplog.text.count("Using the checkpoint") == 2
    shutil.rmtree(finished.checkpoints / str(finished.exported_step()))
    with pytest.raises(jaxrm.UserError, match="whose checkpoint is gone"):
        head(finished.path)


def test_an_export_without_its_notes_is_noticed(finished, tmp_path):
    (finished.export / "jaxrm.json").unlink()
    assert open_trained(finished.path).tokenization.settings.max_length == 64
    with pytest.raises(jaxrm.UserError, match=r"has lost its jaxrm\.json"):
        open_trained(finished.export)
    card = shutil.copytree(finished.export, tmp_path / "copy") / "README.md"
    with pytest.raises(jaxrm.UserError, match=r"remove the line `tags: \[jaxrm\]`"):
        open_trained(card.parent)
    card.write_text(card.read_text().replace("tags: [jaxrm]\n", ""))
    assert not open_trained(card.parent).score_spec.tokens_known


def test_an_export_s_weights_have_the_mode_of_its_other_files(finished):
    modes = {path.name: path.stat().st_mode for path in finished.export.iterdir()}
    assert modes["model.safetensors"] == modes["README.md"] == finished.metrics.stat().st_mode


def test_the_latest_checkpoint_does_not_pass_for_a_best_that_is_gone(stopped):
    shutil.rmtree(stopped.checkpoints / "4")
    with pytest.raises(jaxrm.UserError, match=r"best checkpoint .* is gone.*checkpoints/7"):
        open_trained(stopped.path)


@pytest.mark.parametrize(
    ("file", "edit", "part"),
    [
        ("config.json", {"rms_norm_eps": 0.1}, "config.json"),
        ("tokenizer_config.json", {"chat_template": "{{ messages }}"}, "tokenizer"),
        ("config.json", {"transformers_version": "9"}, None),
    ],
)
def test_a_base_that_was_edited_in_place_is_noticed(file, edit, part, stopped, config):
    path = Path(config.model.name) / file
    original = path.read_bytes()
    write_json(path, edit | json.loads(original))
    try:
        for use in (lambda: runs.start(config), lambda: open_trained(stopped.path)):
            if part:
                with pytest.raises(jaxrm.UserError, match=f"changed.* in its {part}"):
                    use()
            else:
                use()
    finally:
        path.write_bytes(original)


def test_the_summary_counts_skipped_steps_and_names_what_was_exported(finished, config):
    lines = finished.read_metrics()
    lines[0]["skipped"] = lines[1]["skipped"] = True
    finished.rewrite_metrics(lines)
    best = finished.exported_step()
    assert best == read_json(finished.summary)["best_step"] != 12
    shutil.rmtree(finished.checkpoints / str(best))
    summary = jaxrm.train(config)
    assert (summary["skipped_steps"], summary["exported_step"]) == (2, 12)
    assert summary["valid/loss"] == runs.metrics(finished.path, "valid/loss")[-1]
    assert open_trained(finished.path).step == find_checkpoint(finished.path).progress.step == 12


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("buffering", [[], ["-u"]])
def test_a_full_disk_on_stdout_is_one_message(buffering):
    with open("/dev/full", "w") as full:
        argv = [sys.executable, *buffering, "-m", "jaxrm", "--help"]
        done = subprocess.run(argv, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert done.returncode == 1
    assert "No space left" in done.stderr and len(done.stderr.splitlines()) == 1
