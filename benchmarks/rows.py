"""Measure the packing of real batches: its padding, its balance over devices, and its speed.

python benchmarks/rows.py [--shapes]

`--shapes` measures only the padding in the batch shapes that a run on GPUs would choose.
"""

import argparse
import itertools
import json
import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
from cpu_suite.workloads import FILES, SMOLLM, plan

from jaxrm.forest.packing import Packing
from jaxrm.forest.rows import BatchShape
from jaxrm.parallel import runtime
from jaxrm.planning import sizes
from jaxrm.training.job import TrainingJob

REPEATS = 5
SHAPES = {
    "one long row (the kernel)": [BatchShape(1, length) for length in (5568, 4224, 3520, 2112)],
    "short rows (cuDNN)": [BatchShape(rows, 1152) for rows in (5, 4, 3, 2)],
    "rows of 1,536 (a CPU)": [BatchShape(1, length) for length in (1536, 1152, 960, 576)],
}
BATCH_SIZES = (16, 32, 64, 128, 256, 512)
ACCELERATOR = runtime.Hardware("tpu", 80 * 10**9)
"""A stand-in for an H100. It also gets one row for each device, but has no kernel to check."""
KEYS_PER_TOKEN = 3000
"""Attending to this many keys costs SmolLM2-135M as many FLOPs as one token's matmuls."""


def one_device() -> None:
    print("data | shapes | row fill | text tokens / computed | computed tokens/s on one core")
    print("--- | --- | --- | --- | ---")
    for data in FILES:
        with tempfile.TemporaryDirectory() as folder:
            job = plan(data, SMOLLM, Path(folder))
            seconds = []
            for _ in range(REPEATS):
                start = time.process_time()
                with job.prefetch(range(job.order.steps_per_epoch)) as steps:
                    packings = [step.packing for step in steps]
                seconds.append(time.process_time() - start)
        tokens = sum(packing.tokens for packing in packings)
        lengths = sorted({batch.shape.length for packing in packings for batch in packing.batches})
        cells = (
            data,
            ", ".join(map(str, lengths)),
            f"{tokens / sum(p.slots for p in packings):.1%}",
            f"{sum(p.text_tokens for p in packings) / tokens:.2f}",
            f"{tokens / statistics.median(seconds):,.0f}",
        )
        print(" | ".join(cells))


def balance(job: TrainingJob) -> None:
    print("\n128 pairs on 8 shards: busiest device / mean | cost (worst step) | tokens | attention")
    print("--- | --- | --- | ---")
    examples, rng = job.splits.train, np.random.default_rng(0)
    steps = [rng.permutation(len(examples))[:128] for _ in range(20)]
    for name, shapes in SHAPES.items():
        ratios = []
        for step in steps:
            packing = Packing([job.objective.readouts(examples[i]) for i in step], shapes, 8)
            rows = [packing.fill(b, range(8)) for b in range(len(packing.batches))]
            real = [
                (row.subtree_end - np.arange(row.ids.shape[1]) > 1) | (row.positions > 0)
                for row in rows
            ]
            tokens = np.array([used.reshape(8, -1).sum(1) for used in real])
            seen = ((row.positions + 1) * used for row, used in zip(rows, real, strict=True))
            keys = np.array([part.reshape(8, -1).sum(1) for part in seen])
            # Devices wait for each other in every micro-batch.
            work = tokens + keys / KEYS_PER_TOKEN, tokens, keys
            ratios.append([part.max(1).sum() / part.mean(1).sum() for part in work])
        (cost, tokens, keys), worst = np.mean(ratios, 0), np.max(ratios, 0)[0]
        print(f"{name} | {cost:.2f} ({worst:.2f}) | {tokens:.2f} | {keys:.2f}")


def many_shards(job: TrainingJob) -> None:
    print("\n1,300 pairs on 64 shards | reading, ms | packing, ms | filling 8 shards, ms")
    print("--- | --- | --- | ---")
    examples = job.splits.train
    for name, shapes in list(SHAPES.items())[:2]:
        times = []
        for _ in range(3 * REPEATS):
            marks = [time.process_time()]
            items = [job.objective.readouts(examples[i]) for i in range(1300)]
            marks.append(time.process_time())
            packing = Packing(items, shapes, 64)
            packing.needing_scores()
            marks.append(time.process_time())
            for b in range(len(packing.batches)):
                packing.fill(b, range(8)), packing.fill_terms(b, range(8), 1, {})
            times.append(np.diff([*marks, time.process_time()]))
        print(" | ".join([name, *(f"{1000 * part:.0f}" for part in np.median(times, 0))]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", action="store_true")
    if parser.parse_args().shapes:
        runtime.start("fsdp=8", 8)  # The first call fixes the number of devices.
        with tempfile.TemporaryDirectory() as folder:
            return accelerator_shapes(Path(folder))
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    one_device()
    with tempfile.TemporaryDirectory() as folder:
        balance(plan("hh", SMOLLM, Path(folder)))
        many_shards(plan("hh", SMOLLM, Path(folder), _distinct_pairs(1300)))


def accelerator_shapes(folder: Path) -> None:
    """Print the padding of 100 steps that the shapes were not fitted to."""
    print(
        "\ndata | devices | batch | fitted rows | padding | with four fixed sizes | micro-batches"
    )
    print("--- | --- | --- | --- | --- | --- | ---")
    for data, records in (("hh", _distinct_pairs(10_240)), ("value", None)):
        config = plan(data, SMOLLM, folder).config
        config = config.override({"data.train": _saved(records, folder) or config.data.train})
        for devices, batch_size in itertools.product((1, 8), BATCH_SIZES):
            mesh = runtime.start(f"fsdp={devices}", devices)
            with mock.patch.object(runtime.Hardware, "of", return_value=ACCELERATOR):
                job = TrainingJob(config.override({"train.batch_size": batch_size}), mesh)
                with (
                    mock.patch.object(sizes, "ACCELERATOR_FRACTIONS", sizes.STEP_FRACTIONS),
                    mock.patch(
                        "jaxrm.planning.planner.fitted_shapes", lambda _, shapes, *rest: shapes
                    ),
                ):
                    fixed = TrainingJob(job.config, mesh)
            steps = [job.items(step) for step in range(100, 200)]
            packed = [[*map(one.forward.pack, steps)] for one in (job, fixed)]
            cells = (
                *(data, devices, batch_size),
                ", ".join(str(shape.length) for shape in job.forward.shapes),
                *(
                    f"{1 - sum(p.tokens for p in own) / sum(p.slots for p in own):.1%}"
                    for own in packed
                ),
                " against ".join(f"{np.mean([len(p.batches) for p in own]):.1f}" for own in packed),
            )
            print(*cells, sep=" | ", flush=True)


def _saved(records: list[dict[str, str]] | None, folder: Path) -> str:
    """Write `records` to a file, whose tokens are cached, and return its name."""
    if not records:
        return ""
    (path := folder / "pairs.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    return str(path)


def _distinct_pairs(count: int) -> list[dict[str, str]]:
    """Number the copies of the data's 500 pairs, so that they do not share a token tree."""
    records = [json.loads(line) for line in FILES["hh"].read_text().splitlines()]
    numbered = zip(range(count), itertools.cycle(records))
    return [record | {"prompt": f"{i}{record['prompt']}"} for i, record in numbered]


if __name__ == "__main__":
    main()
