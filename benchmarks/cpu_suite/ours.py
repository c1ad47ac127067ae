"""jaxrm's side. It trains and scores through the public interface."""

import dataclasses
import time
from typing import Any

import jaxrm
from cpu_suite.task import BATCH_SIZES, LEARNING_RATE, RECIPES, Answer, Task, serve, time_passes
from jaxrm.parallel import runtime
from jaxrm.parallel.placement import place_all
from jaxrm.training.job import TrainingJob


def settings(task: Task) -> dict[str, Any]:
    """Changes to the recipe. Everything that decides speed keeps its default."""
    return {
        "model.name": task.model,
        "model.dtype": task.dtype,
        "model.head": "hidden",
        "data.train": task.records,
        "data.valid": "",
        "data.test": "",
        "data.max_length": task.max_length,
        "data.cache_dir": f"{task.folder}/tokens",
        "train.batch_size": BATCH_SIZES[task.data],
        "train.epochs": 1,
        "optim.lr": LEARNING_RATE,
        "optim.schedule": "constant",
        "output": f"{task.folder}/run",
    }


def configure(task: Task) -> "jaxrm.Config":
    steps = task.repeats + 1 if task.repeats else None  # The first step compiles.
    changes = {"data.share_prefixes": task.share, "train.max_steps": steps}
    return jaxrm.load_config("dpo_llama" if task.dpo else RECIPES[task.data]).override(
        settings(task) | changes
    )


def train(task: Task) -> Answer:
    lines: list[dict[str, Any]] = []
    jaxrm.train(configure(task), lambda line, _: lines.append(line | {"at": time.time()}))
    seconds, losses = ([line[key] for line in lines] for key in ("seconds", "loss"))
    if task.dpo:  # Each timed step is charged one pass of the reference, as in a single epoch.
        reference = _reference_seconds(task)
        seconds = [step + reference for step in seconds]
    return Answer(seconds[1:], losses, len(lines), lines[-1]["at"])


def _reference_seconds(task: Task) -> float:
    """The run's own forward pass over the records, once it is compiled."""
    job = TrainingJob(configure(task), runtime.start("auto", None))
    weights = place_all(job.model.param_specs, job.model.initial_readers(), job.mesh)

    def one_pass() -> list[float]:
        return [result.scores[0].item() for result in job.forward.run(weights, job.items(0))]

    return time_passes(one_pass, dataclasses.replace(task, repeats=1), warm_up=True).seconds[0]


def score(task: Task) -> Answer:
    scorer = jaxrm.Scorer(task.model, dtype=task.dtype, max_length=task.max_length)
    records = task.read()
    if task.data == "value":
        records = [{"text": record["prompt_answer"]} for record in records]
    return time_passes(
        lambda: [value for line in scorer.score(records) for value in line.values()],
        task,
        warm_up=True,
    )


if __name__ == "__main__":
    serve(train, score)
