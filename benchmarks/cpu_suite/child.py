"""Run one side in a process of its own, with empty caches, and watch its time and memory."""

import contextlib
import dataclasses
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Literal

import psutil

from cpu_suite import ours
from cpu_suite.task import RECIPES, Answer, Task

Side = Literal["ours", "peer"]


@dataclasses.dataclass(frozen=True)
class Measurement:
    seconds: list[float]
    values: list[float]
    start_up: float | None
    """The seconds of imports, loading and compilation: all the time outside the passes."""
    peak_bytes: int
    cores_lost: float
    """The cores that other programs used meanwhile. Unless it is near 0, the times mean little."""


def measure(side: Side, task: Task) -> Measurement:
    """Measure one side. A task without repeats is timed from the command's start to its exit."""
    with tempfile.TemporaryDirectory() as folder:
        task = dataclasses.replace(task, folder=folder)
        began, used_before = time.time(), _others_cpu_seconds()
        peak = _run(_command(side, task), Path(folder))
        elapsed = time.time() - began
        lost = max(_others_cpu_seconds() - used_before, 0) / elapsed
        if not task.repeats:
            return Measurement([elapsed], [], None, peak, lost)
        answer = Answer(**json.loads(Path(folder, "answer.json").read_text()))
    start_up = answer.ended - began - answer.passes * statistics.mean(answer.seconds)
    return Measurement(answer.seconds, answer.values, start_up, peak, lost)


def _command(side: Side, task: Task) -> list[str]:
    if side == "ours" and not task.repeats:
        flags = [f"--{name}={value}" for name, value in ours.settings(task).items()]
        return [sys.executable, "-m", "jaxrm", "train", "--config", RECIPES[task.data], *flags]
    return [sys.executable, "-m", f"cpu_suite.{side}", json.dumps(dataclasses.asdict(task))]


def _run(command: list[str], folder: Path) -> int:
    """Run a command, and return its peak resident memory. `getrusage` would count ours too."""
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        "XDG_CACHE_HOME": str(folder),
    }
    log, peak = folder / "log", 0
    with (
        log.open("w") as output,
        subprocess.Popen(
            command, cwd=Path(__file__).parents[1], env=environment, stdout=output, stderr=output
        ) as process,
    ):
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            if found := re.search(r"VmHWM:\s*(\d+) kB", status):
                peak = int(found[1]) * 1024
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
    if process.returncode:
        sys.exit(f"{log.read_text()[-4000:]}\n{command} ended with status {process.returncode}.")
    return peak


def _others_cpu_seconds() -> float:
    machine, own = psutil.cpu_times(), os.times()
    return machine.user + machine.nice + machine.system - own.children_user - own.children_system
