"""The files of a run. Only process 0 writes them."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from jaxrm.config.run import Config
from jaxrm.errors import UserError
from jaxrm.json_files import DamagedFile, finite_or_null, read_stamped, replace_text, write_stamped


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
        self.predictions = self.path / "predictions.json"

    def exists(self) -> bool:
        return self.checkpoints.is_dir() or self.summary.exists()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock with its process, so a killed run leaves none behind."""
        if self.config.exists():
            try:
                read_stamped(self.config)
            except DamagedFile:
                if not self.exists():
                    raise UserError(
                        f"--output {self.path} holds a config.json that is not a run's. "
                        "Choose another folder."
                    ) from None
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
