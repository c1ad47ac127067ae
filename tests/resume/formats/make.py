"""Archive runs in the current format: PYTHONPATH=.:benchmarks python tests/resume/formats/make.py

Run it once for each new format version. An archive that has been released is never made again.
"""

import contextlib
import dataclasses
import json
import shutil
import tempfile
from pathlib import Path

from local_runs.inputs import small_run

import jaxrm
from jaxrm.checkpoints.checkpoint import Checkpoint
from jaxrm.json_files import LATER_VERSIONS
from tests import runs
from tests.resume import states

KINDS = {"all": {}, "lora": {"model.tune": "lora", "model.lora_rank": 2}}


def make():
    settings, expected = small_run(Path()) | {"train.max_steps": 8, "checkpoint.keep": 1}, {}
    for kind, changes in KINDS.items():
        config = jaxrm.Config().override(settings | changes | runs.on_mesh("fsdp=2"))
        states.train_until(config.override({"output": f"{kind}/stopped"}), 3)
        jaxrm.train(config.override({"output": "unbroken"}))
        expected[kind] = {
            "settings": settings | changes,
            "losses": runs.metrics("unbroken"),
            "scores": jaxrm.Scorer("unbroken/export").score("valid.jsonl"),
        }
        shutil.move("unbroken/export", f"{kind}/export")
        shutil.rmtree("unbroken")
    Path("expected.json").write_text(json.dumps(expected, indent=2))
    for state in Path().rglob("state.json"):  # Its checksum must follow its paths.
        saved = Checkpoint.open(state.parent)
        config = json.loads(json.dumps(saved.config.to_json()).replace(f"{Path.cwd()}/", ""))
        moved = dataclasses.replace(saved, config=jaxrm.Config.from_json(config))
        moved.write_state(saved.folder, saved.checksums)
    for path in (path for end in ("json", "md", "txt") for path in Path().rglob(f"*.{end}")):
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name(f"v{max(LATER_VERSIONS.values())}")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        make()
        shutil.make_archive(str(archive), "zip")
