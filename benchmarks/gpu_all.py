"""Everything that needs a GPU, in under 10 minutes and with no network, most important first.

    python benchmarks/gpu_all.py                    # one GPU with 80 GB
    python benchmarks/gpu_all.py --only tests long  # some stages, which share the 10 minutes
    python benchmarks/gpu_all.py --tiny             # the same script at a size for a CPU

A stage that outlasts its budget is stopped, and one that ends early leaves its time to the next.
Each line is added to log.txt in --output as it comes, and each figure to figures.jsonl.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

from gpu_suite.child import ROOT, Figures, environment

SECONDS = 590


class Stage(NamedTuple):
    budget: float
    """In seconds, when all stages run."""
    arguments: list[str]
    """Python's."""
    libraries: tuple[str, ...] = ()
    """Without one of these it is skipped."""


def stages(tiny: bool, output: Path) -> dict[str, Stage]:
    size = ["--tiny"] if tiny else []
    # The tests' time goes into compiling, so several processes share the GPU.
    workers = 0 if tiny else min(8, (os.cpu_count() or 0) // 2)
    pytest = "-m pytest -v --tb=short -pno:cacheprovider --continue-on-collection-errors"
    return {
        "doctor": Stage(100, ["-m", "jaxrm", "doctor", "--json", "--output", str(output)]),
        "hh": Stage(120, ["benchmarks/gpu.py", *size]),
        "tests": Stage(80, [*pytest.split(), f"-n{workers}", "tests/gpu"], ("xdist", "torch")),
        "kernel": Stage(50, ["benchmarks/gpu_attention.py", *size]),
        "long": Stage(60, ["benchmarks/gpu.py", "--pairs", "long", *size]),
        "experts": Stage(80, ["benchmarks/gpu.py", "--pairs", "experts", *size], ("tokamax",)),
        "hybrid": Stage(60, ["benchmarks/gpu.py", "--pairs", "hybrid", *size]),
        # Last, since a kernel that hangs may leave the card unusable.
        "mosaic": Stage(40, ["benchmarks/gpu_attention.py", "--kernel", "mosaic", *size]),
    }


class Record:
    """Each line is on disk before the next is read, so a killed script loses none."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder

    def add(self, stage: str, line: str) -> None:
        print(line, flush=True)
        self._append("log.txt", line)
        if line.startswith('{"'):
            with contextlib.suppress(ValueError):
                self._append("figures.jsonl", json.dumps({"stage": stage} | json.loads(line)))

    def _append(self, name: str, line: str) -> None:
        with (self._folder / name).open("a", encoding="utf-8") as file:
            print(line, file=file)


def run_stage(name: str, stage: Stage, seconds: float, record: Record) -> Figures:
    for library in stage.libraries:
        if importlib.util.find_spec(library) is None:
            return {"ending": "skipped", "reason": f"{library} is not installed"}
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:  # A stage that is stopped can't tidy up.
        process = subprocess.Popen(
            [sys.executable, *stage.arguments],
            cwd=ROOT,
            env=environment() | {"JAXRM_TEST_GPU": "1", "TMPDIR": scratch},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )

        def copy() -> None:
            for line in process.stdout:
                record.add(name, line.rstrip())

        reader = threading.Thread(target=copy, daemon=True)
        reader.start()
        try:
            ending = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            ending = "out of time"
        finally:
            _stop_group(process)
            reader.join(1)
    return {"ending": ending, "seconds": round(time.monotonic() - start)}


def _stop_group(process: subprocess.Popen) -> None:
    """With its children, which would keep the GPU's memory from the next stage."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(2)


def run(chosen: dict[str, Stage], seconds: float, record: Record) -> bool:
    """Returns whether every stage passed or was skipped."""
    deadline, total = time.monotonic(), sum(stage.budget for stage in chosen.values())
    endings = {}
    for name, stage in chosen.items():
        deadline += seconds * stage.budget / total
        left = max(deadline - time.monotonic(), 0)
        record.add(name, f"== {name}, for at most {left:.0f} s")
        result = run_stage(name, stage, left, record)
        record.add(name, json.dumps(result))
        endings[name] = result["ending"]
    record.add("all", "== " + "; ".join(f"{name}: {ending}" for name, ending in endings.items()))
    return set(endings.values()) <= {"passed", "skipped"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="sizes for a CPU")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu"))
    parser.add_argument("--only", nargs="+", choices=stages(False, Path()), help="stages to run")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for all stages together")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    every = stages(args.tiny, args.output.resolve())
    chosen = {name: every[name] for name in args.only or every}
    sys.exit(not run(chosen, args.seconds, Record(args.output)))


if __name__ == "__main__":
    main()
