"""This is `jaxrm doctor`. It imports little, so that it can report a broken library."""

import collections
import contextlib
import dataclasses
import json
import logging
import math
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any

import tyro
from jax.sharding import Mesh

from jaxrm.cli import console
from jaxrm.cli.processes import leaving_on_failure, stdout_to_stderr
from jaxrm.doctor import CheckResult
from jaxrm.doctor.runner import CheckRunner
from jaxrm.errors import UserError
from jaxrm.parallel import launchers, runtime
from jaxrm.parallel.hosts import HostsConfig, is_primary
from jaxrm.storage.paths import on_disk


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Check that this machine or cluster can train. Start it as you would start `train`."""

    mesh: str = "auto"
    """The sizes of the mesh axes, as in dp=2,fsdp=4. One may be -1. `auto` is as in `train`."""
    cpu_devices: int | None = None
    """Emulate this many devices on the CPU, in each process."""
    hosts: HostsConfig = dataclasses.field(default_factory=HostsConfig)
    output: str = "runs/default"
    """The folder that your run will write to. The doctor leaves it as it was."""
    timeout: float = 120
    """The seconds after which a check counts as hung."""
    json: bool = False
    """Print the results as one JSON object."""


def main(argv: list[str]) -> None:
    options = tyro.cli(
        Options, args=argv, prog="jaxrm doctor", config=(tyro.conf.FlagCreatePairsOff,)
    )
    on_disk(options.output, "The doctor's --output")
    if not 0 < options.timeout < math.inf:
        raise UserError(f"--timeout must be above 0, not {options.timeout:g}.")
    results: list[dict[str, Any]] = []
    should_print = True  # Until JAX has started, no process knows that another will.

    def start() -> Mesh:
        nonlocal should_print
        with runtime.taking_most_memory():
            runtime.emulate(options.cpu_devices)
            launchers.join(options.hosts, emulated=options.cpu_devices is not None)
            mesh = runtime.start(options.mesh, options.cpu_devices)
        logging.getLogger("jaxrm").setLevel(logging.WARNING)
        should_print = is_primary()
        return mesh

    def report(name: str, result: CheckResult, seconds: float) -> None:
        ok = result.status != "failed"
        results.append(
            {
                "name": name,
                "ok": ok,
                "seconds": round(seconds, 2),
                "status": result.status,
                "summary": result.summary,
                "figures": result.metrics or {},
            }
        )
        if should_print or not ok:
            line = f"{result.status:<8}{name:<20}{result.summary}"
            print(console.plain(line), file=sys.stderr, flush=True)

    def abandon() -> None:
        os.dup2(stdout, 1)
        if should_print:
            _print_summary(results, options.json)
        os._exit(1)

    with leaving_on_failure(), stdout_to_stderr() as stdout, _unwinding_on_sigterm():
        CheckRunner(report, abandon, options.timeout).run(
            start, options.cpu_devices, options.output
        )
    if should_print:
        _print_summary(results, options.json)
    if not all(result["ok"] for result in results):
        with leaving_on_failure():
            sys.exit(1)


def _print_summary(results: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        report = json.dumps({"ok": all(result["ok"] for result in results), "checks": results})
        # JSON has no NaN, which is what a broken device may well compute.
        print(json.dumps(json.loads(report, parse_constant=lambda _: None)), flush=True)
    else:
        counts = collections.Counter(result["status"] for result in results)
        print(", ".join(f"{counts[s]} {s}" for s in ("passed", "failed", "skipped")), flush=True)


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into an exit, so that a job that runs out of time cleans up --output too."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)
