"""Time saves and exports of a random model, each against a plain write of as many bytes.

python benchmarks/checkpoints.py [--layers 8] [--tune lora] [--mesh M] [--cpu-devices N]

Both sides end with an fsync. The script needs Linux, and uses the GPUs if there are any. All files
go to the temporary folder, so `TMPDIR` chooses the disk.
"""

import argparse
import json
import os
import pkgutil
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from local_runs.inputs import save_model, save_pairs
from local_runs.processes import Children, Ending

GIB = 1 << 30


def large_run(folder: Path, layers: int) -> dict[str, object]:
    """Return the settings of a run with cheap steps. With 8 layers, its model has 127M weights."""
    sizes = {"hidden": 1024, "mlp": 2816, "layers": layers, "vocab": 32000, "heads": 16}
    return {
        "model.name": save_model(folder / "model", **sizes),
        "data.train": save_pairs(folder / "train.jsonl", 8),
        "data.max_length": 64,
        "objective.name": "bradley_terry",
        "train.batch_size": 1,
        "train.micro_batch_tokens": 64,
        "output": folder / "run",
    }


def note(**figures: float | str) -> None:
    print("measured:", json.dumps(figures), file=sys.stderr, flush=True)


def notes(ending: Ending, status: int) -> list[dict[str, Any]]:
    if ending.status != status:
        sys.exit(f"{ending.err}\nThe child ended with status {ending.status}.")
    return [json.loads(found) for found in re.findall("measured: (.*)", ending.err)]


def folder_gib(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / GIB


def report(**figures: Any) -> None:
    print(json.dumps(figures), flush=True)


def timed(action: Callable[[], object]) -> tuple[float, float]:
    """Return the wall-clock seconds and the CPU seconds that `action` takes."""
    wall, cpu = time.perf_counter(), time.process_time()
    action()
    return time.perf_counter() - wall, time.process_time() - cpu


def plain_write(folder: Path, size: int) -> tuple[float, float]:
    """Time a write of `size` bytes from memory to one new file, with its fsync."""
    block = memoryview(os.urandom(16 << 20))

    def write() -> None:
        with path.open("wb", buffering=0) as file:
            while left := size - file.tell():
                file.write(block[:left])
            os.fsync(file.fileno())

    try:
        path = folder / "plain"
        return timed(write)
    finally:
        path.unlink()
        os.sync()


def compare(case: str, action: Callable[[], object], written: Path) -> None:
    """Log the time of `action` and of syncing its files, beside that of a plain write."""

    def act() -> None:
        action()
        for path in filter(Path.is_file, written.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())

    os.sync()
    seconds, cpu = timed(act)
    size = round(folder_gib(written) * GIB)
    # In a virtual machine, the first may pay for touching fresh memory, which would flatter ours.
    plain, plain_cpu = min(plain_write(written.parent, size) for _ in range(2))
    note(case=case, gb=size / 1e9, seconds=seconds, cpu=cpu, plain=plain, plain_cpu=plain_cpu)


def watch_writes(run: Path, index: int) -> None:
    """Compare each save, and then the end of the run, which exports, with a plain write."""
    from jaxrm.training import run as running
    from jaxrm.training.loop import Loop

    save, finish = Loop._save, running._finish

    def timed_save(loop: Loop) -> None:
        step = loop.progress.step
        if step > 1:  # Deleting is not timed, here or after a plain write.
            shutil.rmtree(run / f"checkpoints/{step - 1}")
        case = "save" if step > 1 else "first save"
        compare(case, lambda: (save(loop), loop.saver.wait()), run / f"checkpoints/{step}")

    def timed_finish(loop: Loop) -> dict[str, Any]:
        summary: dict[str, Any] = {}
        compare("export by train", lambda: summary.update(finish(loop)), run / "export")
        return summary

    Loop._save, running._finish = timed_save, timed_finish


def watch_export(case: str, output: Path, repeats: int, index: int) -> None:
    """Compare `jaxrm export` with a plain write, after a first export has done the imports."""
    command = pkgutil.resolve_name("jaxrm.cli.export")
    export = command.main

    def repeated(arguments: list[str]) -> None:
        export(arguments)
        for _ in range(repeats):
            shutil.rmtree(output)
            compare(case, partial(export, arguments), output)
        shutil.rmtree(output)

    command.main = repeated


def measure_writes(folder: Path, settings: dict[str, object], repeats: int) -> None:
    """Report each case's fastest time. The first save compiles, so it has its own line."""
    run, output = folder / "run", folder / "export"
    changes = {"train.max_steps": repeats + 1, "checkpoint.every": 1, "checkpoint.keep": 100}
    flags = [f"--{name}={value}" for name, value in (settings | changes).items() if value]
    with Children([["train", *flags]], folder, [partial(watch_writes, run)]) as children:
        found = notes(children.wait(3600)[0], 0)
    for dtype in ("float32", "bfloat16"):
        command = ["export", str(run), f"--output={output}", "--format=merged", f"--dtype={dtype}"]
        watch = partial(watch_export, f"jaxrm export, {dtype}", output, repeats)
        with Children([command], folder, [watch]) as children:
            found += notes(children.wait(3600)[0], 0)
    for case in dict.fromkeys(line["case"] for line in found):
        lines = [line for line in found if line["case"] == case]
        gb, seconds, plain, cpu, plain_cpu = (
            min(line[key] for line in lines)
            for key in ("gb", "seconds", "plain", "cpu", "plain_cpu")
        )
        report(
            case=case,
            gb=round(gb, 3),
            seconds=round(seconds, 2),
            plain_seconds=round(plain, 2),
            ratio=round(seconds / plain, 2),
            cpu_seconds_per_gb=round(cpu / gb, 2),
            plain_cpu_seconds_per_gb=round(plain_cpu / gb, 2),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--mesh")
    parser.add_argument("--cpu-devices", type=int)
    parser.add_argument("--tune", choices=["all", "lora"], default="all")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = large_run(folder, options.layers) | {
            "mesh": options.mesh,
            "cpu_devices": options.cpu_devices,
            "model.tune": options.tune,
        }
        measure_writes(folder, settings, options.repeats)


if __name__ == "__main__":
    main()
