"""Memory to train on one long ranking, and time to evaluate one, with a tiny Llama. Linux only.

python benchmarks/rankings.py train [--responses 1000] [--rankings 1]
python benchmarks/rankings.py eval
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from local_runs.inputs import WORDS, save_model

OBJECTIVES = ("bradley_terry", "plackett_luce")


def ranking(count: int, seed: int = 0) -> dict[str, Any]:
    rng = random.Random(seed)
    responses = [" " + " ".join(rng.choices(WORDS, k=rng.randint(3, 8))) for _ in range(count)]
    return {"prompt": "a b c d", "responses": responses, "ranks": rng.sample(range(count), count)}


def command(*argv: object) -> tuple[str, float, float]:
    """Its output, its peak GiB and its processor seconds."""
    line = [sys.executable, "-m", "jaxrm", *map(str, argv)]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout
        output, (_, status, usage) = child.stdout.read(), os.wait4(child.pid, 0)
    if status:
        sys.exit(f"jaxrm {argv[0]} failed.")
    return output, usage.ru_maxrss / 2**20, usage.ru_utime + usage.ru_stime


def flags(folder: Path, objective: str, records: list[dict[str, Any]]) -> list[object]:
    (data := folder / "train.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    return [
        *("--model.name", folder / "model", "--model.head_init", "normal"),
        *("--data.train", data, "--data.valid", data, "--data.max_length", 64),
        *("--objective.name", objective, "--train.batch_size", len(records)),
        *("--train.max_steps", 2, "--cpu_devices", 1, "--output", folder / objective),
    ]


def train(folder: Path, responses: int, rankings: int) -> None:
    print("objective | peak GiB with pairs | with rankings")
    for objective in OBJECTIVES:
        peaks = []
        for count in (2, responses):
            records = [ranking(count, seed) for seed in range(rankings)]
            output = ("--output", folder / f"{objective}-{count}")
            peaks.append(command("train", *flags(folder, objective, records), *output)[1])
        print(f"{objective} | {peaks[0]:.2f} | {peaks[1]:.2f}", flush=True)


def evaluate(folder: Path) -> None:
    """Processor seconds: the least of three calls, so without start-up and compiling."""
    import jaxrm

    print("objective | record | seconds for 640 | for 6,400 | ratio")
    for objective in OBJECTIVES:
        command("train", *flags(folder, objective, [ranking(2)]))
        scorer = jaxrm.Scorer(folder / objective, cpu_devices=1)
        for form in ("ranks", "labels"):
            least = []
            for count in (640, 6400):
                record, seconds = ranking(count), []
                ranks = record.pop("ranks")
                record[form] = ranks if form == "ranks" else [rank % 2 for rank in ranks]
                for _ in range(3):
                    start = time.process_time()
                    scorer.evaluate([record])
                    seconds.append(time.process_time() - start)
                least.append(min(seconds))
            few, many = least
            print(f"{objective} | {form} | {few:.2f} | {many:.2f} | {many / few:.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("train", "eval"))
    parser.add_argument("--responses", type=int, default=1000)
    parser.add_argument("--rankings", type=int, default=1, help="in a step")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        save_model(Path(name, "model"))
        if options.what == "train":
            train(Path(name), options.responses, options.rankings)
        else:
            evaluate(Path(name))


if __name__ == "__main__":
    main()
