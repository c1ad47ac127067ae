"""What each format version wrote still resumes and scores as it did."""

import json
import shutil
from pathlib import Path

import pytest

import jaxrm
from jaxrm.json_files import FORMAT_VERSION
from tests import runs


@pytest.mark.parametrize("kind", ["all", "lora"])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_an_archived_run_resumes_and_its_export_scores(version, kind, tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parent / "formats" / f"v{version}.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    expected = json.loads(Path("expected.json").read_text())[kind]
    settings = expected["settings"] | {"output": f"{kind}/stopped", "cpu_devices": 1}

    assert jaxrm.train(jaxrm.Config().override(settings))["resumed_from"]
    assert runs.metrics(f"{kind}/stopped") == pytest.approx(expected["losses"], abs=1e-5)
    scores = jaxrm.Scorer(f"{kind}/export", cpu_devices=1).score("valid.jsonl")
    assert scores == [pytest.approx(line, abs=1e-5) for line in expected["scores"]]
