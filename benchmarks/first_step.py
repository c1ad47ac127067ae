"""Time jaxrm and TRL on the CPU, from the start of the command to the end of its first step.

python benchmarks/first_step.py [--model NAME] [--max-length 128]

Each side runs twice with the same caches, the second time at another learning rate. Both train on
the same eight pairs. TRL takes them one at a time, which is its fastest setting here.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cpu_suite import ours
from cpu_suite.task import BATCH_SIZES, RECIPES, Task
from cpu_suite.workloads import FILES, SMOLLM, save_classifier

RATES = (1e-6, 3e-6)
PEER = """
import json, pathlib, sys
import datasets, transformers, trl

model, records, output, max_length, batch_size, lr = json.loads(sys.argv[1])

class Note(transformers.TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        pathlib.Path(output, "metrics.jsonl").write_text("step 1")

config = trl.RewardConfig(
    output, learning_rate=lr, max_steps=1, max_length=max_length, pad_to_multiple_of=None,
    per_device_train_batch_size=1, gradient_accumulation_steps=batch_size,
    gradient_checkpointing=False, optim="adamw_torch_fused", use_cpu=True, bf16=False,
    report_to="none", model_init_kwargs={"dtype": "float32"},
)
pairs = datasets.Dataset.from_json(records)
trl.RewardTrainer(model, config, train_dataset=pairs, callbacks=[Note()]).train()
"""


def command(side: str, task: Task, lr: float, output: Path) -> list[str]:
    if side == "TRL":
        values = [task.model, task.records, str(output), task.max_length, BATCH_SIZES["hh"], lr]
        return [sys.executable, "-c", PEER, json.dumps(values)]
    settings = ours.settings(task) | {"optim.lr": lr, "output": output}
    flags = [f"--{name}={value}" for name, value in settings.items()]
    return [sys.executable, "-m", "jaxrm", "train", "--config", RECIPES["hh"], *flags]


def seconds_to_first_step(argv: list[str], output: Path, caches: Path) -> float:
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1"}
    environment |= {"XDG_CACHE_HOME": str(caches), "HF_DATASETS_CACHE": str(caches / "datasets")}
    environment.pop("OMP_NUM_THREADS", None)
    metrics, log, began = output / "metrics.jsonl", caches / "log", time.perf_counter()
    with (
        log.open("w") as file,
        subprocess.Popen(argv, env=environment, stdout=file, stderr=file) as process,
    ):
        while process.poll() is None and not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.02)
        seconds = time.perf_counter() - began
        process.kill()
    if not (metrics.exists() and metrics.stat().st_size):
        sys.exit(f"{log.read_text()[-4000:]}\nThe command ended before its first step.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--max-length", type=int, default=2048)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, FILES["hh"].open() as pairs:
        folder = Path(name)
        records = folder / "pairs.jsonl"
        records.write_text("".join(itertools.islice(pairs, BATCH_SIZES["hh"])))
        model = save_classifier(arguments.model, folder / "model")
        task = Task("train", "hh", model, str(records), None, name, max_length=arguments.max_length)
        second = {}
        for side, (number, lr) in itertools.product(("jaxrm", "TRL"), enumerate(RATES, 1)):
            output = folder / f"{side}-{number}"
            second[side] = seconds_to_first_step(command(side, task, lr, output), output, folder)
            print(f"{side}, time {number}: {second[side]:.1f} s", flush=True)
    print(f"The second time, jaxrm takes {second['jaxrm'] / second['TRL']:.2f} of TRL's time.")


if __name__ == "__main__":
    main()
