"""Kill a run at random moments, restart it on another mesh, and compare it with an unbroken run.

python benchmarks/soak.py [--kills 50] [--seed 0]

The script prints one JSON object, and fails if the runs differ by more than float32 rounding.
"""

import argparse
import collections
import json
import random
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from signal import SIGINT, SIGKILL, SIGTERM, Signals
from typing import Any

import numpy as np
from local_runs.faults import RecordOrder, Signal
from local_runs.inputs import small_run
from local_runs.processes import Ending, Topology, train

from jaxrm.checkpoints.checkpoint import Checkpoint, saved_steps
from jaxrm.checkpoints.run_folder import RunFolder
from jaxrm.parallel.placement import whole

TOPOLOGIES = (
    Topology("fsdp=1", 1),
    Topology("tp=2", 2),
    Topology("fsdp=3", 3),
    Topology("tp=4", 4),
    Topology("dp=5", 5),
    Topology("fsdp=3,tp=2", 6),
    Topology("fsdp=7", 7),
    Topology("dp=2,fsdp=2,tp=2", 8),
    Topology("fsdp=2", 2, processes=2),
    Topology("dp=2,fsdp=3", 6, processes=2),
    Topology("fsdp=2,tp=2", 4, processes=4),
    Topology("dp=2,fsdp=4", 8, processes=4),
)
MOST_CALLS = {"load": 30, "compile": 1, "step": 8, "validation": 1, "save": 60}
MOST_CALLS |= {"commit": 1, "prune": 1}
"""The most calls at each point before a kill, which so comes within about a dozen steps."""
POINT_SHARES = {"load": 2, "compile": 1, "step": 7, "validation": 2, "save": 5}
POINT_SHARES |= {"commit": 1, "prune": 2}
STEPS_PER_KILL, SPARE_STEPS = 5, 20
TOLERANCE = 1e-5


def shuffled_forever(items: Sequence[Any], rng: random.Random) -> Iterator[Any]:
    """Yield the items in shuffled rounds, and never the same item twice in a row."""
    last = None
    while True:
        for item in rng.sample(items, len(items)):
            if item != last:
                yield (last := item)


def draw_kill(rng: random.Random, topology: Topology, is_first: bool) -> Signal:
    """Choose a random kill. Three in four are SIGKILL.

    A first start loads fewer arrays than a resume, and only process 0 commits and prunes.
    """
    (point,) = rng.choices(list(POINT_SHARES), list(POINT_SHARES.values()))
    return Signal(
        rng.choice([SIGKILL] * 6 + [SIGTERM, SIGINT]),
        point,
        rng.randint(1, MOST_CALLS[point] // (3 if is_first and point == "load" else 1)),
        rng.randrange(topology.processes) * (point not in ("commit", "prune")),
        delay=rng.uniform(0, 0.01),
    )


def expect(endings: list[Ending], statuses: set[int]) -> None:
    if not {ending.status for ending in endings} <= statuses:
        raise AssertionError(f"Expected the statuses {statuses}, and got {endings}")


def soak(
    folder: Path, kills: int, seed: int, topologies: Sequence[Topology] = TOPOLOGIES
) -> dict[str, Any]:
    """Run the soak test. An unbroken run on one more mesh shows what rounding alone does."""
    steps = STEPS_PER_KILL * kills + SPARE_STEPS
    settings = small_run(folder) | {"train.max_steps": steps}
    runs = {name: RunFolder(folder / name) for name in ("unbroken", "killed", "control")}
    orders = {name: RecordOrder(folder / f"{name}.order", pause=0.005) for name in runs}

    def start(name: str, topology: Topology, *faults: Signal) -> list[Ending]:
        flags = settings | {"output": runs[name].path}
        return train(flags, topology, orders[name], *faults, like_slurm=True)

    expect(start("unbroken", topologies[0]), {0})
    rng, tally = random.Random(seed), collections.Counter[str]()
    turns = shuffled_forever(topologies, random.Random(seed))
    for life in range(1, kills + 1):
        topology = next(turns)
        kill = draw_kill(rng, topology, is_first=not saved_steps(runs["killed"].checkpoints))
        endings = start("killed", topology, kill)
        if kill.number == SIGKILL:
            # The others may notice the loss, and fail or abort, before they are killed too.
            expect([endings[kill.process]], {-SIGKILL})
        else:
            expect(endings, {128 + kill.number})
        torn = any(runs["killed"].checkpoints.glob("*tmp*"))
        tally.update([Signals(kill.number).name, f"in {kill.point}"])
        tally.update([f"{topology.devices} devices", f"{topology.processes} processes"])
        tally["left a half-written checkpoint"] += torn
        saved = saved_steps(runs["killed"].checkpoints)
        print(life, topology, kill, f"saved: {saved}", file=sys.stderr, flush=True)
    for name, topology in zip(("killed", "control"), turns, strict=False):
        expect(start(name, topology), {0})
    same_order = orders["killed"].read() == orders["unbroken"].read()
    return {
        "kills": kills,
        "steps": steps,
        "same_data_order": same_order,
        **compare(runs["unbroken"], runs["killed"]),
        "control": {"mesh": topology.mesh, **compare(runs["unbroken"], runs["control"])},
        "kinds": dict(sorted(tally.items())),
    }


def compare(unbroken: RunFolder, killed: RunFolder) -> dict[str, Any]:
    runs = (unbroken, killed)
    logs = [run.read_metrics() for run in runs]
    exact = ("step", "lr", "records", "epoch", "valid/count")
    outlines = [[[line.get(key) for key in exact] for line in log] for log in logs]
    bests = [json.loads(run.summary.read_text())["best_step"] for run in runs]
    report: dict[str, Any] = {
        "same_lines": outlines[0] == outlines[1],
        "same_best_step": bests[0] == bests[1],
    }
    for key in ("loss", "valid/loss", "loss_average"):
        values = [[line[key] for line in log if key in line] for log in logs]
        report[f"{key}_error"] = max(abs(a - b) for a, b in zip(*values, strict=True))
    ends = [Checkpoint.open(r.checkpoints / str(saved_steps(r.checkpoints)[-1])) for r in runs]
    for group, slots in ends[0].groups.items():
        report[f"{group}_error"] = max(
            float(
                np.abs(
                    np.subtract(*(e.readers(group)[name](whole(slot.shape)) for e in ends))
                ).max()
            )
            for name, slot in slots.items()
        )
    return report


def failures(report: dict[str, Any]) -> list[str]:
    return [
        key
        for key, value in report.items()
        if value is False or (key.endswith("_error") and not value <= TOLERANCE)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        report = soak(Path(folder), options.kills, options.seed)
    print(json.dumps(report, indent=2))
    if failed := failures(report):
        sys.exit(f"The killed run differs in: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
