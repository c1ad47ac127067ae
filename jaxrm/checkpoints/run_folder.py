"""The files of a run. Only process 0 writes them."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from jaxrm.checkpoints.arrays import STATE_FILE
from jaxrm.config.run import Config
from jaxrm.errors import UserError
from jaxrm.hf.writing.replacing import refuse_occupied
from jaxrm.json_files import (
    DamagedFile,
    finite_or_null,
    read_json,
    read_stamped,
    replace_text,
    write_stamped,
)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).resolve()
        self.config = self.path / "config.json"
        self.metrics = self.path / "metrics.jsonl"
        self.summary = self.path / "summary.json"
        self.skipped = self.path / "skipped_records.txt"
        self.checkpoints = self.path / "checkpoints"
        self.export = self.path / "export"
        self.profile = self.path / "profile"
        self.reference = self.path / "reference.json"
        self.predictions = self.path / "predictions.json"
        self.wandb_id = self.path / "wandb_id.txt"

    def exists(self) -> bool:
        return self.checkpoints.is_dir() or self.summary.exists()

    def exported_step(self) -> int | None:
        """The step whose model a finished run stands for."""
        summary = read_stamped(self.summary) if self.summary.exists() else {}
        if not summary.get("finished"):
            return None
        return summary.get("exported_step") or summary.get("best_step") or summary["step"]

    def refuse_foreign(self) -> None:
        """A run may share its folder with the user's files, but takes the name of none."""
        if self.path.is_file():
            raise UserError(f"--output {self.path} is a file. Choose a folder.")
        files = (self.config, self.metrics, self.summary, self.skipped, self.predictions)
        taken = [path for path in (*files, self.wandb_id) if path.exists()]
        for path in (self.checkpoints, self.export):
            taken += [path] if path.is_file() or any(path.glob("*")) else []
        if taken and not self._is_a_run():
            raise UserError(
                f"--output {self.path} holds a {taken[0].name} that is not a run's. "
                "Choose another folder."
            )
        refuse_occupied(self.export)

    def _is_a_run(self) -> bool:
        try:
            read_json(self.config)
        except DamagedFile:  # Its checkpoints can vouch for a run that has lost this file.
            states = self.checkpoints.glob(f"*/{STATE_FILE}")
            return any(_has_stamp(path, "config", "progress") for path in states)
        return _has_stamp(self.config, "model", "objective", "optim")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock with its process, so a killed run leaves none behind."""
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        try:
            self.checkpoints.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise UserError(f"Another run is using {self.path}. Choose another --output.") from None
        except OSError as error:
            raise UserError(f"Can't write to --output {self.path}: {error.strerror}.") from None
        try:
            yield
        finally:
            lock.release()

    def begin(self, config: Config, step: int, skipped: list[str]) -> None:
        """Forget whatever was logged after the checkpoint of `step`: it will be logged again."""
        write_stamped(self.config, config.to_json())
        self.summary.unlink(missing_ok=True)
        if skipped:
            self.skipped.write_text("\n".join(skipped) + "\n", encoding="utf-8")
        else:
            self.skipped.unlink(missing_ok=True)
        self.rewrite_metrics(self.metrics_until(step))

    def metrics_until(self, step: int) -> list[dict[str, Any]]:
        """The lines that a checkpoint of `step` follows. The test set's comes after them all."""
        return [
            line
            for line in self.read_metrics()
            if line["step"] <= step and not any(key.startswith("test/") for key in line)
        ]

    def read_metrics(self) -> list[dict[str, Any]]:
        """All but a line that a kill cut short."""
        lines = []
        for text in self.metrics.read_bytes().splitlines() if self.metrics.exists() else ():
            with contextlib.suppress(ValueError):
                lines.append(json.loads(text))
        return [line for line in lines if isinstance(line, dict) and "step" in line]

    def rewrite_metrics(self, lines: list[dict[str, Any]]) -> None:
        replace_text(self.metrics, "".join(json.dumps(line) + "\n" for line in lines))

    def log(self, line: Mapping[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite_or_null(line)) + "\n")

    def sync_metrics(self) -> None:
        with self.metrics.open("a") as file:
            os.fsync(file.fileno())


def _has_stamp(path: Path, *keys: str) -> bool:
    try:
        return read_stamped(path).keys() >= set(keys)
    except DamagedFile:
        return False
