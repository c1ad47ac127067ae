"""What each format version wrote still resumes and scores as it did."""

import json
import shutil
from pathlib import Path

import pytest

import jaxrm
from jaxrm.json_files import LATER_VERSIONS
from tests import runs
from tests.resume import states


@pytest.mark.parametrize("kind", ["all", "lora"])
@pytest.mark.parametrize("version", range(1, max(LATER_VERSIONS.values()) + 1))
def test_an_archived_run_resumes_and_its_export_scores(version, kind, tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parent / "formats" / f"v{version}.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    expected = json.loads(Path("expected.json").read_text())[kind]
    settings = expected["settings"] | {"output": f"{kind}/stopped", "cpu_devices": 1}

    assert jaxrm.train(jaxrm.Config().override(settings))["resumed_from"]
    assert runs.metrics(f"{kind}/stopped") == pytest.approx(expected["losses"], abs=1e-5)
    scores = jaxrm.Scorer(f"{kind}/export", cpu_devices=1).score("valid.jsonl")
    assert scores == [pytest.approx(line, abs=1e-5) for line in expected["scores"]]


def test_reshard_upgrades_format_1(tmp_path, monkeypatch, capsys):
    shutil.unpack_archive(Path(__file__).parent / "formats" / "v1.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    assert runs.command(capsys, "reshard", "all/stopped", "--mesh=fsdp=1", "--output=new")[0] == 0
    old, new = states.latest("all/stopped"), states.latest("new")
    stamps = [
        json.loads(p.read_text())["format_version"]
        for p in (new.folder / "state.json", Path("new/config.json"))
    ]
    assert stamps == [4, 1]
    states.assert_same_arrays(states.arrays(new), states.arrays(old))

    expected = json.loads(Path("expected.json").read_text())["all"]
    config = jaxrm.Config().override(expected["settings"] | {"output": "new", "cpu_devices": 1})
    assert jaxrm.train(config)["resumed_from"] == old.progress.step
    assert runs.metrics("new") == pytest.approx(expected["losses"], abs=1e-5)
