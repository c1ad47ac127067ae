"""Time jaxrm against TRL and `transformers` on the CPU.

python benchmarks/cpu.py [--rows train-hh score-hh ...] [--repeats 3] [--ours-only]

The script needs Linux and the `test` extra. Both sides get SmolLM2-135M-Instruct in float32 and the
same records, and run one after the other in fresh processes with empty caches. In training, each
side repeats the batch whose token counts are nearest the mean over 20 epochs. The peer uses SDPA
and fused AdamW, and needs gradient checkpointing for whole batches. In scoring, it takes batches of
4 texts, sorted by length.

The script stops if the sides' losses or scores disagree. It cannot compare them for the
length-grouped peer, which has another batch, or in `whole-command`. The start-up time covers
imports, loading and compilation.
"""

import argparse
import dataclasses
import functools
import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import transformers
from cpu_suite.child import Measurement, Side, measure
from cpu_suite.task import Data, Task
from cpu_suite.workloads import SMOLLM, Workloads, save_classifier

PYTHIA = "EleutherAI/pythia-70m"
WHOLE_COMMAND_PAIRS = 320
ONE_AT_A_TIME = "peer, one record a micro-batch"
TOLERANCE = 1e-3


class Entry(NamedTuple):
    """An entry is one line of a table. jaxrm's comes first, and the others are compared with it."""

    name: str
    side: Side
    task: Task


class Suite:
    """A suite builds each table's entries. Those that only explain a result are timed once."""

    def __init__(self, folder: Path, repeats: int, peer_repeats: int) -> None:
        self.folder, self.repeats, self.peer_repeats = folder, repeats, peer_repeats
        self.model = functools.cache(lambda name: save_classifier(name, folder / name))
        self.workloads = functools.cache(lambda data: Workloads(data, self.model(SMOLLM), folder))

    def training(self, data: Data) -> list[Entry]:
        task = self._training_task(data)
        once = functools.partial(dataclasses.replace, task, repeats=1)
        grouped = self._write(f"{data}-grouped", self.workloads(data).length_grouped_batch())
        # Whole batches need gradient checkpointing to fit in memory. Single records don't.
        slow = dataclasses.replace(task, repeats=self.peer_repeats, checkpointing=True)
        return [
            Entry("jaxrm", "ours", task),
            Entry(ONE_AT_A_TIME, "peer", once(micro_batch=1)),
            Entry("peer, default batches", "peer", slow),
            Entry("peer, length-grouped", "peer", once(records=grouped, checkpointing=True)),
            Entry("jaxrm, sharing off", "ours", once(share=False)),
        ]

    def whole_command(self) -> list[Entry]:
        records = self._write("hh-first", self.workloads("hh").records[:WHOLE_COMMAND_PAIRS])
        task = Task("train", "hh", self.model(PYTHIA), records, repeats=None)
        return [Entry("jaxrm", "ours", task), Entry("peer, default batches", "peer", task)]

    def scoring(self, data: Data) -> list[Entry]:
        records = self._write(f"{data}-sample", self.workloads(data).scoring_sample())
        task = Task("score", data, self.model(SMOLLM), records, self.repeats)
        return [Entry("jaxrm", "ours", task), Entry("peer, length-sorted", "peer", task)]

    def _training_task(self, data: Data) -> Task:
        records = self._write(f"{data}-batch", self.workloads(data).typical_batch())
        return Task("train", data, self.model(SMOLLM), records, self.repeats)

    def _write(self, name: str, records: list[dict]) -> str:
        path = self.folder / f"{name}.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return str(path)


ROWS: dict[str, Callable[[Suite], list[Entry]]] = {
    "train-hh": lambda suite: suite.training("hh"),
    "train-value": lambda suite: suite.training("value"),
    "score-hh": lambda suite: suite.scoring("hh"),
    "score-value": lambda suite: suite.scoring("value"),
    "whole-command": Suite.whole_command,
}
COLUMNS = (
    "side",
    "records/s (range)",
    "seconds",
    "jaxrm's speed-up",
    "peak GiB",
    "start-up s",
    "loss or score differs by",
    "cores lost to others",
)


def difference(entry: Entry, result: Measurement, first: Entry, ours: Measurement) -> float | None:
    """Return the largest difference from jaxrm's results, and exit if it exceeds rounding."""
    count = min(len(result.values), len(ours.values))
    if entry is first or entry.task.records != first.task.records or not count:
        return None
    worst = float(np.abs(np.subtract(result.values[:count], ours.values[:count])).max())
    if not worst <= TOLERANCE:
        sys.exit(f"{entry.name} computed {result.values}, but jaxrm {ours.values}.")
    return worst


def print_table(entries: list[Entry]) -> None:
    print("", " | ".join(COLUMNS), " | ".join("---" for _ in COLUMNS), sep="\n")
    ours = measure(entries[0].side, entries[0].task)
    for entry in entries:
        result = ours if entry is entries[0] else measure(entry.side, entry.task)
        differs = difference(entry, result, entries[0], ours)
        rates = sorted(len(entry.task.read()) / seconds for seconds in result.seconds)
        spread = f" ({rates[0]:.3f} to {rates[-1]:.3f})" if len(rates) > 1 else ""
        cells = (
            entry.name,
            f"{statistics.median(rates):.3f}{spread}",
            f"{statistics.median(result.seconds):.1f}",
            f"{statistics.median(result.seconds) / statistics.median(ours.seconds):.2f}",
            f"{result.peak_bytes / 2**30:.1f}",
            "included" if result.start_up is None else f"{result.start_up:.0f}",
            "" if differs is None else f"{differs:.0e}",
            f"{result.cores_lost:.2f}",
        )
        print(" | ".join(cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--repeats", type=int, default=3, help="timed passes for the main figures")
    parser.add_argument(
        "--peer-repeats", type=int, default=2, help="likewise for the peer's default batches"
    )
    parser.add_argument("--ours-only", action="store_true", help="time nothing but jaxrm")
    arguments = parser.parse_args()
    if min(arguments.repeats, arguments.peer_repeats) < 1:
        parser.error("repeats must be at least 1")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        suite = Suite(Path(folder), arguments.repeats, arguments.peer_repeats)
        for row in arguments.rows:
            print(f"\n## {row}\n")
            entries = ROWS[row](suite)
            print_table(entries[:1] if arguments.ours_only else entries)


if __name__ == "__main__":
    main()
