"""This module runs the checks in order, in every process, and goes on when one fails."""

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

from jaxrm.doctor import CheckResult, machine
from jaxrm.errors import RunError, UserError
from jaxrm.parallel import hosts
from jaxrm.parallel.sharding import AXES


class CheckRunner:
    """This runs the checks, and calls `report` with each one's name, result and seconds.

    A check that hangs can't be interrupted. After `timeout` seconds it counts as failed, and
    another thread calls `abandon`, which must end the process.
    """

    def __init__(
        self, report: Callable[..., None], abandon: Callable[[], None], timeout: float
    ) -> None:
        self._report, self._abandon, self._timeout = report, abandon, timeout
        self._cleanup = contextlib.ExitStack()
        self._folder: Path | None = None

    def run(self, start: Callable[[], Mesh], cpu_devices: int | None, output: str) -> None:
        """Run every check. `start` joins the other processes, starts JAX and returns the mesh."""
        try:
            with self._watching("devices", " from JAX or from another process"):
                mesh = start()
        except UserError:
            raise
        except Exception as error:  # JAX can't start, and every other check needs it.
            self._report("versions", machine.versions(), 0)
            self._report("devices", _failure(error), 0)
            return
        with self._cleanup:
            self._check("versions", machine.versions)
            self._check("devices", machine.devices, mesh)
            for backend in ("portable", "cudnn", "pallas", "mosaic"):
                self._check(f"attention/{backend}", self._attention, mesh, backend)
            self._check("matmul", machine.matmul, mesh)
            for axis in AXES:
                self._check(f"bandwidth/{axis}", machine.bandwidth, mesh, axis)
            self._check("output", self._output, output)
            if self._check("train", self._train, mesh, cpu_devices):
                self._check("resume", self._trial.resume)
                self._check("export", self._trial.export)
            else:
                for name in ("resume", "export"):
                    self._report(name, CheckResult("skipped", "there is no trained model"), 0)

    def _attention(self, mesh: Mesh, backend: Any) -> CheckResult:
        """Check a backend. The import is late, so that a broken library fails only this check."""
        from jaxrm.doctor import attention

        return attention.check(mesh, backend)

    def _output(self, output: str) -> CheckResult:
        self._folder = machine.shared_folder(output, self._cleanup)
        free = shutil.disk_usage(self._folder).free
        who = "writable" if jax.process_count() == 1 else "shared by all processes"
        metrics = {"path": str(self._folder.parent), "free_bytes": free}
        return CheckResult(
            "passed", f"{output} is {who}, with {free / 2**30:.1f} GiB free", metrics
        )

    def _train(self, mesh: Mesh, cpu_devices: int | None) -> CheckResult:
        from jaxrm.doctor.trial import Trial

        try:
            folder = self._folder or machine.shared_folder(tempfile.gettempdir(), self._cleanup)
        except RunError:
            return CheckResult("skipped", "it needs a folder that every host can write to")
        self._trial = Trial(folder, mesh, cpu_devices)
        return self._trial.train()

    def _check(self, name: str, check: Callable[..., CheckResult], *arguments: Any) -> bool:
        """Run a check, and return whether it passed. A failure in one process fails all."""
        start = time.perf_counter()
        result = None

        def run() -> None:
            nonlocal result
            try:
                result = check(*arguments)
            except Exception as error:
                result = _failure(error)
            if result.status == "failed":
                raise RunError(result.summary)

        try:
            with self._watching(name):
                hosts.together(run)
        except Exception as error:
            if not result or result.status != "failed":
                result = _failure(error)
        assert result
        self._report(name, result, time.perf_counter() - start)
        return result.status == "passed"

    @contextlib.contextmanager
    def _watching(self, name: str, source: str = "") -> Iterator[None]:
        """Give up if the block takes longer than the timeout."""

        def give_up() -> None:
            summary = f"no answer{source} in {self._timeout:g} s (--timeout); nothing more can run"
            self._report(name, CheckResult("failed", summary), self._timeout)
            self._cleanup.close()
            self._abandon()

        watchdog = threading.Timer(self._timeout, give_up)
        watchdog.start()
        try:
            yield
        finally:
            watchdog.cancel()


def _failure(error: Exception) -> CheckResult:
    """Return a failure with the start of the error's message. A compiler's can run to megabytes."""
    kind = "" if type(error).__module__.startswith("jaxrm") else f"{type(error).__name__}: "
    return CheckResult("failed", kind + " ".join(str(error)[:600].split()))
