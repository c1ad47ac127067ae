"""Run the checks in order, in every process, whatever becomes of each."""

import contextlib
import functools
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from jax.sharding import Mesh

from jaxrm.doctor import devices, rates, versions
from jaxrm.doctor.result import Finding, Result, failed, skipped
from jaxrm.doctor.scratch import Scratch
from jaxrm.errors import RunError, UserError
from jaxrm.parallel import hosts
from jaxrm.parallel.sharding import AXES

if TYPE_CHECKING:
    from jaxrm.nn.attention import AttentionPath

PATHS: "tuple[AttentionPath, ...]" = ("portable", "cudnn", "pallas")
Check = Callable[[], Finding]


class Examination:
    """`tell` gets each result as it ends.

    A check that hangs can't be interrupted. After `patience` seconds it counts as failed, and
    another thread calls `abandon`, which must end the process.
    """

    def __init__(
        self, tell: Callable[[Result], None], abandon: Callable[[], None], patience: float
    ) -> None:
        self._tell, self._abandon, self._patience = tell, abandon, patience
        self._scratch = Scratch()

    def run(self, start: Callable[[], Mesh], cpu_devices: int | None, output: str) -> None:
        """`start` joins the other processes and starts JAX."""
        try:
            with self._watching("devices", " from JAX or from another process"):
                mesh = start()
        except UserError:
            raise
        except Exception as error:  # JAX can't start, and every other check needs it.
            self._tell(Result("versions", versions.check(), 0))
            self._tell(Result("devices", failed(error), 0))
            return
        try:
            self._check("versions", versions.check)
            self._check("devices", lambda: devices.check(mesh))
            for path in PATHS:
                self._check(f"attention/{path}", functools.partial(_attention, mesh, path))
            self._check("matmul", lambda: rates.matmul(mesh))
            for axis in AXES:
                self._check(f"bandwidth/{axis}", functools.partial(rates.bandwidth, mesh, axis))
            self._check("output", lambda: self._scratch.open_in(output))
            self._try_a_run(mesh, cpu_devices)
        finally:
            self._scratch.remove()

    def _try_a_run(self, mesh: Mesh, cpu_devices: int | None) -> None:
        trials = []

        def train() -> Finding:
            from jaxrm.doctor.trial import Trial

            try:
                if not self._scratch.path:
                    self._scratch.open_in(tempfile.gettempdir())
            except RunError:
                return skipped("it needs a folder that every host can write to")
            assert self._scratch.path
            trials.append(Trial(self._scratch.path, mesh, cpu_devices))
            return trials[0].train()

        if self._check("train", train).status == "passed":
            self._check("resume", trials[0].resume)
            self._check("export", trials[0].export)
        else:
            for name in ("resume", "export"):
                self._tell(Result(name, skipped("there is no trained model"), 0))

    def _check(self, name: str, check: Check) -> Finding:
        start = time.perf_counter()
        with self._watching(name):
            finding = _in_every_process(check)
        self._tell(Result(name, finding, time.perf_counter() - start))
        return finding

    @contextlib.contextmanager
    def _watching(self, name: str, whence: str = "") -> Iterator[None]:
        watchdog = threading.Timer(self._patience, self._give_up, [name, whence])
        watchdog.start()
        try:
            yield
        finally:
            watchdog.cancel()

    def _give_up(self, name: str, whence: str) -> None:
        summary = f"no answer{whence} in {self._patience:g} s (--timeout), so nothing more can run"
        self._tell(Result(name, Finding(summary, status="failed"), self._patience))
        self._scratch.remove()
        self._abandon()


def _in_every_process(check: Check) -> Finding:
    """A check that fails in one process fails in all, so that all go on in the same way."""
    own: list[Finding] = []

    def run() -> None:
        try:
            own.append(check())
        except Exception as error:
            own.append(failed(error))
        if own[0].status == "failed":
            raise RunError(own[0].summary)

    try:
        hosts.together(run)
    except Exception as error:
        return own[0] if own and own[0].status == "failed" else failed(error)
    return own[0]


def _attention(mesh: Mesh, path: "AttentionPath") -> Finding:
    """Imported late, as the trial is: both need Flax, and a broken Flax must fail only them."""
    from jaxrm.doctor import attention

    return attention.check(mesh, path)
