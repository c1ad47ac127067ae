"""Run jaxrm's side, which trains and scores through the public interface."""

import time
from typing import Any

import jaxrm
from cpu_suite.task import BATCH_SIZES, LEARNING_RATE, RECIPES, Answer, Task, serve, time_passes


def settings(task: Task) -> dict[str, Any]:
    """Return the changes to the recipe. Everything that decides speed keeps its default."""
    return {
        "model.name": task.model,
        "model.dtype": "float32",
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
    return jaxrm.load_config(RECIPES[task.data]).override(settings(task) | changes)


def train(task: Task) -> Answer:
    lines: list[dict[str, Any]] = []
    jaxrm.train(configure(task), lambda line, _: lines.append(line | {"at": time.time()}))
    seconds, losses = ([line[key] for line in lines] for key in ("seconds", "loss"))
    return Answer(seconds[1:], losses, len(lines), lines[-1]["at"])


def score(task: Task) -> Answer:
    scorer = jaxrm.Scorer(task.model, dtype="float32", max_length=task.max_length)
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
