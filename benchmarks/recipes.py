"""Run a recipe on public data, and print one JSON line that compares it with a baseline.

python benchmarks/recipes.py clm|process --data FOLDER [--model NAME] [any flag of jaxrm train]

FOLDER holds shakespeare/ and processbench/, as docs/performance.md describes them. `clm` trains
distilgpt2 for 12 steps and needs the `test` extra. `process` trains pythia-14m.
"""

import argparse
import json
import math
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.stats

import jaxrm
from jaxrm.checkpoints.run_folder import RunFolder
from jaxrm.cli.arguments import parse_config
from jaxrm.data.example import Text
from jaxrm.parallel import runtime
from jaxrm.training.job import TrainingJob

Figures = dict[str, Any]
Configure = Callable[[str, Figures], jaxrm.Config]
"""A function from a recipe's name and settings to a config, with the user's flags on top."""

ONLY_AT_THE_END = 10**9


def logged(config: jaxrm.Config, key: str) -> list[float]:
    return [line[key] for line in RunFolder(config.output).read_metrics() if key in line]


def job_of(config: jaxrm.Config) -> TrainingJob:
    return TrainingJob(config, runtime.start(config.mesh, config.cpu_devices))


def texts_of(examples: Iterable[Any]) -> list[Text]:
    return [text for example in examples for text in example.texts]


def clm(data: Path, configure: Configure) -> Figures:
    """Compare the losses at tp=2 with those of a `transformers` loop on the same batches."""
    import datasets
    import torch
    import transformers

    speeches = datasets.Dataset.from_csv(str(data / "shakespeare/validation.csv"))
    config = configure(
        "clm_gpt_neo",
        {
            "data.train": str(data / "shakespeare/train.csv"),
            "data.valid": speeches.take(80),
            "data.max_length": 128,
            "train.batch_size": 4,
            "train.max_steps": 12,
            "mesh": "tp=2",
            "cpu_devices": 2,
        },
    )
    summary, job = jaxrm.train(config), job_of(config)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        config.model.name, dtype=torch.float32
    ).eval()  # Without the dropout that GPT-2's config asks for.

    def loss_of(texts: list[Text]) -> Any:
        blocks = [torch.tensor([text.ids.tolist()]) for text in texts]
        total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in blocks)
        return total / sum(ids.numel() - 1 for ids in blocks)

    @torch.no_grad()
    def perplexity() -> float:
        return math.exp(loss_of(texts_of(job.splits.valid["valid"])))

    optimizer = torch.optim.AdamW(model.parameters(), config.optim.lr, weight_decay=0, fused=True)
    schedule = transformers.get_scheduler(config.optim.schedule, optimizer, 0, job.steps)
    before, losses = perplexity(), []
    for step in range(job.steps):
        loss = loss_of(texts_of(item.example for item in job.items(step)))
        loss.backward()
        losses.append(loss.item())
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.optim.clip)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    ours = logged(config, "loss")
    return {
        "first_and_last_loss": [ours[0], ours[-1]],
        "largest_difference": float(np.abs(np.subtract(ours, losses)).max()),
        "perplexity_before": before,
        "perplexity_after": summary["valid/perplexity"],
        "perplexity_after_in_transformers": perplexity(),
    }


def process(data: Path, configure: Configure) -> Figures:
    """Train on three quarters of the problems, and compare the rest's loss with the base rate's."""
    config = configure(
        "prm_qwen",
        {
            "data.train": str(data / "processbench/gsm8k.json"),
            "data.valid_fraction": 0.25,
            "train.batch_size": 8,
            "eval.every": ONLY_AT_THE_END,  # So that the held-out part picks no checkpoint.
        },
    )
    summary = jaxrm.train(config)
    rate = summary["valid/labelled_right"]
    return {key: value for key, value in summary.items() if key.startswith("valid/")} | {
        "loss_of_the_base_rate": float(scipy.stats.entropy([rate, 1 - rate]))
    }


RUNS = {
    "clm": (clm, "distilbert/distilgpt2"),
    "process": (process, "EleutherAI/pythia-14m"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("run", choices=RUNS)
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--model", help="a hub id or a folder; by default a small model")
    arguments, flags = parser.parse_known_args()
    run, model = RUNS[arguments.run]
    model = arguments.model or model
    with tempfile.TemporaryDirectory() as folder:

        def configure(recipe: str, settings: Figures) -> jaxrm.Config:
            given = parse_config(["--config", recipe, *flags], parser.prog).flatten()
            named = {flag[2:].partition("=")[0].replace("-", "_") for flag in flags}
            settings = settings | {"model.name": model, "output": f"{folder}/run"}
            settings |= {name: given[name] for name in named & given.keys()}
            return jaxrm.load_config(recipe).override(settings)

        began = time.perf_counter()
        figures = run(arguments.data, configure)
    about = {"run": arguments.run, "model": model, "flags": " ".join(flags)}
    print(json.dumps(about | figures | {"seconds": round(time.perf_counter() - began)}))


if __name__ == "__main__":
    main()
