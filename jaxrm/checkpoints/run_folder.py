"""Name, lock and write the files of a run. Only process 0 writes them."""

import contextlib
import json
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxrm import migrations
from jaxrm.checkpoints.arrays import STATE_FILE
from jaxrm.checkpoints.checkpoint import saved_steps
from jaxrm.config.run import Config
from jaxrm.errors import UserError
from jaxrm.hf.writing.replacing import refuse_occupied
from jaxrm.json_files import (
    DamagedFile,
    finite_or_null,
    read_json,
    read_versioned,
    replace_text,
    write_versioned,
)
from jaxrm.parallel import hosts
from jaxrm.storage import buckets, files, locks
from jaxrm.storage.lease import Lease
from jaxrm.storage.paths import absolute, has_scheme

SYNC_SECONDS = 60
"""The time between uploads of the metrics to a bucket."""


class RunFolder:
    """A run folder holds the config, metrics, checkpoints and export of one training run."""

    def __init__(self, path: str | Path) -> None:
        self.path = absolute(path)
        self.in_bucket = has_scheme(self.path)
        self.lease = Lease(self.path / ".lease")
        self.local = self.path
        """The local folder for the logs of libraries that can't write to a bucket."""
        self.config = self.path / "config.json"
        self.metrics = self.path / "metrics.jsonl"
        self.summary = self.path / "summary.json"
        self.skipped = self.path / "skipped_records.txt"
        self.checkpoints = self.path / "checkpoints"
        self.export = self.path / "export"
        self.reference = self.path / "reference.json"
        self.predictions = self.path / "predictions.json"
        self.wandb_id = self.path / "wandb_id.txt"
        self._unsent: list[str] = []
        self._sent = b""
        self._sent_at = time.monotonic()

    @property
    def profile(self) -> Path:
        return self.local / "profile"

    def exists(self) -> bool:
        return files.exists(self.checkpoints) or files.exists(self.summary)

    def exported_step(self) -> int | None:
        """Return the step of the model that the run exported, or None if it has not finished."""
        summary = read_versioned(self.summary) if files.exists(self.summary) else {}
        if not summary.get("finished"):
            return None
        return migrations.exported_step(summary)

    def refuse_foreign(self) -> None:
        """Raise a `UserError` if a run here would overwrite files that jaxrm did not write."""
        if files.is_file(self.path):
            raise UserError(f"--output {self.path} is a file. Choose a folder.")
        run_files = (
            self.config,
            self.metrics,
            self.summary,
            self.skipped,
            self.predictions,
            self.wandb_id,
            self.reference,
        )
        taken = [path for path in run_files if files.exists(path)]
        taken += filter(files.is_occupied, (self.checkpoints, self.export))
        if taken and not self.is_a_run():
            raise UserError(
                f"--output {self.path} holds a {taken[0].name} that is not a run's. "
                "Choose another folder."
            )
        refuse_occupied(self.export)

    def is_a_run(self) -> bool:
        """Return whether jaxrm wrote this folder's config or checkpoints."""
        try:
            read_json(self.config)
        except DamagedFile:  # A run that has lost this file is known by its checkpoints.
            states = (self.checkpoints / str(n) / STATE_FILE for n in saved_steps(self.checkpoints))
            return any(_is_jaxrm_file(path, "config", "progress") for path in states)
        return _is_jaxrm_file(self.config, "model", "objective", "optim")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder's lock, or its lease in a bucket. Raise if another run holds it."""
        with contextlib.ExitStack() as stack:
            try:
                if self.in_bucket:
                    stack.enter_context(self.lease.held())
                    stack.enter_context(self._staging_logs())
                else:
                    self.checkpoints.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(locks.locked(self.path / ".lock"))
            except locks.LockHeld:
                message = f"Another run is using {self.path}. Choose another --output."
                raise UserError(message) from None
            except OSError as error:
                raise UserError(f"Can't write to --output {self.path}: {error.strerror}.") from None
            yield

    @contextlib.contextmanager
    def _staging_logs(self) -> Iterator[None]:
        """Point `local` at a temporary folder, and upload its logs on leaving."""
        with buckets.staging() as staging:
            self.local = staging / self.path.name
            self.local.mkdir()
            if (saved := buckets.read(self.wandb_id)) is not None:
                (self.local / self.wandb_id.name).write_bytes(saved)
            yield
            self._upload_logs()

    def _upload_logs(self) -> None:
        names = buckets.local_names(self.local)
        buckets.upload(self.local, self.path, [n for n in names if not n.startswith("wandb/")])

    def begin(self, config: Config, step: int, skipped: list[str]) -> None:
        """Prepare the folder to train on from `step`. Later metrics are dropped, as they recur."""
        write_versioned(self.config, config.to_json())
        files.remove(self.summary)
        if skipped:
            replace_text(self.skipped, "\n".join(skipped) + "\n")
        else:
            files.remove(self.skipped)
        self.rewrite_metrics(self.metrics_until(step))

    def metrics_until(self, step: int) -> list[dict[str, Any]]:
        """Return the metrics logged up to `step`, without those of the final test set."""
        return [
            line
            for line in self.read_metrics()
            if line["step"] <= step and not any(key.startswith("test/") for key in line)
        ]

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return all logged metrics, skipping any line that a killed process left incomplete."""
        lines = []
        saved = files.read(self.metrics) if files.exists(self.metrics) else b""
        for text in (saved + "".join(self._unsent).encode()).splitlines():
            with contextlib.suppress(ValueError):
                lines.append(json.loads(text))
        return [line for line in lines if isinstance(line, dict) and "step" in line]

    def rewrite_metrics(self, lines: list[dict[str, Any]]) -> None:
        self._sent = "".join(json.dumps(line) + "\n" for line in lines).encode()
        files.replace(self.metrics, self._sent)

    def log(self, line: Mapping[str, Any]) -> None:
        """Append a line of metrics. In a bucket, lines are uploaded every `SYNC_SECONDS`."""
        text = json.dumps(finite_or_null(line)) + "\n"
        if not self.in_bucket:
            with self.metrics.open("a", encoding="utf-8") as file:
                file.write(text)
            return
        self._unsent.append(text)
        if time.monotonic() - self._sent_at > SYNC_SECONDS:
            self.sync_metrics()

    def sync_metrics(self) -> None:
        """Flush the metrics. Call this before a checkpoint, so that no earlier line is lost."""
        if not self.in_bucket:
            with self.metrics.open("a") as file:
                os.fsync(file.fileno())
            return
        self.lease.check()
        self._sent += "".join(self._unsent).encode()  # An object can't be appended to.
        self._unsent = []
        self._sent_at = time.monotonic()
        files.replace(self.metrics, self._sent)
        self._upload_logs()


@contextlib.contextmanager
def claimed(output: str | Path) -> Iterator[RunFolder]:
    """Yield the run folder once process 0 has created and locked it. Every process calls this."""

    def open_folder() -> RunFolder:
        folder = RunFolder(output)
        locks.require_locks(folder.path)
        if hosts.is_primary():
            stack.enter_context(folder.locked())
        return folder

    with contextlib.ExitStack() as stack:
        # No other process may look before the folder is there: NFS caches "not found".
        yield hosts.primary_first(open_folder)


def _is_jaxrm_file(path: Path, *keys: str) -> bool:
    """Return whether `path` is a JSON file with a format version and all of `keys`."""
    try:
        return read_versioned(path).keys() >= set(keys)
    except DamagedFile:
        return False
