"""Host memory and time in loading, saving and exporting a random model. Linux only.

python benchmarks/checkpoints.py memory
python benchmarks/checkpoints.py stall [--layers 22]
python benchmarks/checkpoints.py write [--layers 8] [--tune lora] [--mesh M] [--cpu-devices N]

`write` times saves and exports, each beside a plain write of as many bytes. It runs on the
GPUs if there are any. All files are in the temporary folder, so `TMPDIR` chooses the disk.
"""

import argparse
import json
import os
import pkgutil
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from signal import SIGTERM
from typing import Any

from local_runs.faults import Signal, before
from local_runs.inputs import save_model, save_pairs
from local_runs.processes import Children, Ending, Topology, train

GIB = 1 << 30


def large_run(folder: Path, layers: int) -> dict[str, object]:
    """With 22 layers, 292M weights. A step is one short pair, so that it costs little."""
    sizes = {"hidden": 1024, "mlp": 2816, "layers": layers, "vocab": 32000, "heads": 16}
    return {
        "model.name": save_model(folder / "model", **sizes),
        "data.train": save_pairs(folder / "train.jsonl", 8),
        "data.max_length": 64,
        "objective.name": "bradley_terry",
        "train.batch_size": 1,
        "train.micro_batch_tokens": 64,
        "train.max_steps": 100,
        "checkpoint.keep": 1,
        "output": folder / "run",
    }


def resident(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20


def note(**figures: float | str) -> None:
    print("measured:", json.dumps(figures), file=sys.stderr, flush=True)


def notes(ending: Ending, status: int) -> list[dict[str, Any]]:
    if ending.status != status:
        sys.exit(f"{ending.err}\nThe child ended with status {ending.status}.")
    return [json.loads(found) for found in re.findall("measured: (.*)", ending.err)]


def watch_memory(start: str, end: str, index: int) -> None:
    """Notes the resident memory at one call, and the peak by the time of another."""
    before(start, lambda *args: note(before=resident("VmRSS")))
    before(end, lambda *args: note(peak=resident("VmHWM")))


def folder_gib(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / GIB


def largest(endings: list[Ending], status: int) -> dict[str, float]:
    pairs = [notes(ending, status) for ending in endings]
    return {
        "peak_gib": round(max(end["peak"] for _, end in pairs), 2),
        "beyond_interpreter_gib": round(max(end["peak"] - at["before"] for at, end in pairs), 2),
    }


def report(**figures: Any) -> None:
    print(json.dumps(figures), flush=True)


def measure_memory(folder: Path, settings: dict[str, object]) -> None:
    """An emulated device's arrays are in host memory too, so the peaks include its state."""
    watch = partial(watch_memory, "jaxrm.training.run:_start", "jaxrm.training.loop:Loop.__init__")

    def load(case: str) -> None:
        for count in (1, 2, 4):
            topology = Topology(f"fsdp={count}", count, count)
            endings = train(settings, topology, watch, Signal(SIGTERM, "load"))
            report(case=case, processes=count, **largest(endings, 143))

    load("import")
    notes(train(settings, Topology("fsdp=1", 1), Signal(SIGTERM, "step"))[0], 143)
    report(model_gib=round(folder_gib(folder / "model"), 2))
    report(checkpoint_gib=round(folder_gib(folder / "run"), 2))
    load("restore")

    watch = partial(watch_memory, "jaxrm.cli.reshard:reshard", "jaxrm.cli.reshard:plain")
    command = ["reshard", f"{folder}/run", "--mesh", "fsdp=4,tp=2", "--output", f"{folder}/copy"]
    with Children([command], folder, [watch]) as children:
        report(case="reshard", **largest(children.wait(), 0))


def watch_saves(index: int) -> None:
    """Notes how long the loop spends in each save, and how long each step takes."""
    from jaxrm.training.loop import Loop

    save = Loop._save

    def timed(loop: Loop) -> None:
        began = time.perf_counter()
        loop.saver.wait()
        waited = time.perf_counter()
        save(loop)
        note(previous=waited - began, held=time.perf_counter() - waited)

    Loop._save = timed


def measure_stall(folder: Path, settings: dict[str, object], every: int = 3) -> None:
    """Three saves of each kind. The disk is idle when a run starts."""
    for blocking in (True, False):
        os.sync()
        changes = {"checkpoint.every": every, "checkpoint.blocking": blocking}
        stop = Signal(SIGTERM, "step", 3 * every)
        (ending,) = train(settings | changes, Topology("fsdp=1", 1), watch_saves, stop)
        saves = notes(ending, 143)
        lines = (folder / "run" / "metrics.jsonl").read_text().splitlines()[every:]
        report(
            blocking=blocking,
            checkpoint_gib=round(folder_gib(folder / "run"), 2),
            held_s=[round(save["held"], 2) for save in saves],
            waited_for_previous_s=[round(save["previous"], 2) for save in saves],
            mean_step_s=round(statistics.mean(json.loads(line)["seconds"] for line in lines), 2),
        )
        shutil.rmtree(folder / "run")


def timed(action: Callable[[], object]) -> tuple[float, float]:
    """Return the seconds that `action` takes on the clock, and on the cores of this process."""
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
    """Note the time of `action` with a flush of its files, and that of as many plain bytes."""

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
    """Report the least of each time. The first save compiles, and so has a line of its own."""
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
    parser.add_argument("what", choices=["memory", "stall", "write"])
    parser.add_argument("--layers", type=int, help="By default 22, or 8 for `write`.")
    writes = parser.add_argument_group("write")
    writes.add_argument("--mesh")
    writes.add_argument("--cpu-devices", type=int)
    writes.add_argument("--tune", choices=["all", "lora"], default="all")
    writes.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = large_run(folder, options.layers or (8 if options.what == "write" else 22))
        if options.what == "write":
            devices = {"mesh": options.mesh, "cpu_devices": options.cpu_devices}
            settings |= devices | {"model.tune": options.tune}
            measure_writes(folder, settings, options.repeats)
        else:
            (measure_memory if options.what == "memory" else measure_stall)(folder, settings)


if __name__ == "__main__":
    main()
