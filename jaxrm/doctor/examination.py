"""Run the checks in order, in every process, whatever becomes of each."""

import contextlib
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from jaxrm.doctor import Finding, machine
from jaxrm.errors import RunError, UserError
from jaxrm.parallel import hosts
from jaxrm.parallel.sharding import AXES


class Examination:
    """`tell` gets each check's name, finding and seconds as it ends.

    A check that hangs can't be interrupted. After `patience` seconds it counts as failed, and
    another thread calls `abandon`, which must end the process.
    """

    def __init__(
        self, tell: Callable[..., None], abandon: Callable[[], None], patience: float
    ) -> None:
        self._tell, self._abandon, self._patience = tell, abandon, patience
        self._tidying = contextlib.ExitStack()
        self._folder: Path | None = None

    def run(self, start: Callable[[], Mesh], cpu_devices: int | None, output: str) -> None:
        """`start` joins the other processes and starts JAX."""
        try:
            with self._watching("devices", " from JAX or from another process"):
                mesh = start()
        except UserError:
            raise
        except Exception as error:  # JAX can't start, and every other check needs it.
            self._tell("versions", machine.versions(), 0)
            self._tell("devices", _failure(error), 0)
            return
        with self._tidying:
            self._check("versions", machine.versions)
            self._check("devices", machine.devices, mesh)
            for path in ("portable", "cudnn", "pallas", "mosaic"):
                self._check(f"attention/{path}", self._attention, mesh, path)
            self._check("matmul", machine.matmul, mesh)
            for axis in AXES:
                self._check(f"bandwidth/{axis}", machine.bandwidth, mesh, axis)
            self._check("output", self._output, output)
            if self._check("train", self._train, mesh, cpu_devices):
                self._check("resume", self._trial.resume)
                self._check("export", self._trial.export)
            else:
                for name in ("resume", "export"):
                    self._tell(name, Finding("skipped", "there is no trained model"), 0)

    def _attention(self, mesh: Mesh, path: Any) -> Finding:
        """Imported late, as the trial is: a broken library must fail only what needs it."""
        from jaxrm.doctor import attention

        return attention.check(mesh, path)

    def _output(self, output: str) -> Finding:
        self._folder = machine.shared_folder(output, self._tidying)
        free = shutil.disk_usage(self._folder).free
        who = "writable" if jax.process_count() == 1 else "shared by all processes"
        figures = {"path": str(self._folder.parent), "free_bytes": free}
        return Finding("passed", f"{output} is {who}, with {free / 2**30:.1f} GiB free", figures)

    def _train(self, mesh: Mesh, cpu_devices: int | None) -> Finding:
        from jaxrm.doctor.trial import Trial

        try:
            folder = self._folder or machine.shared_folder(tempfile.gettempdir(), self._tidying)
        except RunError:
            return Finding("skipped", "it needs a folder that every host can write to")
        self._trial = Trial(folder, mesh, cpu_devices)
        return self._trial.train()

    def _check(self, name: str, check: Callable[..., Finding], *arguments: Any) -> bool:
        """Whether it passed. A check that fails in one process fails in all, so all go on alike."""
        start, finding = time.perf_counter(), None

        def run() -> None:
            nonlocal finding
            try:
                finding = check(*arguments)
            except Exception as error:
                finding = _failure(error)
            if finding.status == "failed":
                raise RunError(finding.summary)

        try:
            with self._watching(name):
                hosts.together(run)
        except Exception as error:
            if not finding or finding.status != "failed":
                finding = _failure(error)
        assert finding
        self._tell(name, finding, time.perf_counter() - start)
        return finding.status == "passed"

    @contextlib.contextmanager
    def _watching(self, name: str, whence: str = "") -> Iterator[None]:
        def give_up() -> None:
            summary = f"no answer{whence} in {self._patience:g} s (--timeout); nothing more can run"
            self._tell(name, Finding("failed", summary), self._patience)
            self._tidying.close()
            self._abandon()

        watchdog = threading.Timer(self._patience, give_up)
        watchdog.start()
        try:
            yield
        finally:
            watchdog.cancel()


def _failure(error: Exception) -> Finding:
    """With the start of the message, since a compiler's can run to megabytes."""
    kind = "" if type(error).__module__.startswith("jaxrm") else f"{type(error).__name__}: "
    return Finding("failed", kind + " ".join(str(error)[:600].split()))
