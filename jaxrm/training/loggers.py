"""Copy each line of `metrics.jsonl` to TensorBoard, to Weights & Biases and to a notebook."""

import contextlib
import importlib.util
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rich.console import Console

from jaxrm.config.run import Config, LogConfig
from jaxrm.errors import UserError

Watcher = Callable[[dict[str, Any], int], None]
"""A function that process 0 calls with each line of metrics, and the run's length in steps."""
Sink = Callable[[int, dict[str, float]], None]
"""A function that takes a step and its metrics."""

_PACKAGES = {"tensorboard": "tensorboardX", "wandb": "wandb"}
_IN_BAR = ("loss", "valid/loss", "valid/accuracy")


def check(config: LogConfig) -> None:
    """Refuse a logger whose package is not installed."""
    for extra, package in _PACKAGES.items():
        if getattr(config, extra) and importlib.util.find_spec(package) is None:
            raise UserError(f"--log.{extra} needs {package}: pip install 'jaxrm[{extra}]'.")


@contextlib.contextmanager
def watching(config: Config, folder: Path, step: int, watcher: Watcher | None) -> Iterator[Watcher]:
    """Join `watcher` and the loggers into one, for a run that has taken `step` steps already."""
    with contextlib.ExitStack() as stack:
        sinks = []
        if config.log.tensorboard:
            sinks.append(stack.enter_context(_tensorboard(folder, step)))
        if config.log.wandb:
            sinks.append(stack.enter_context(_wandb(config, folder, step)))

        def watch(line: dict[str, Any], steps: int) -> None:
            if watcher:
                watcher(line, steps)
            numbers = ((k, v) for k, v in line.items() if isinstance(v, int | float))
            metrics = {k: float(v) for k, v in numbers if k != "step" and math.isfinite(v)}
            for sink in sinks:
                sink(line["step"], metrics)

        yield watch


@contextlib.contextmanager
def notebook_bar(first_step: int, steps: int) -> Iterator[Watcher | None]:
    """Give a watcher that shows a progress bar in a notebook, and None anywhere else."""
    if not Console().is_jupyter:
        yield None
        return
    from tqdm.auto import tqdm  # It warns, when it is imported, if a notebook has no widgets.

    shown: dict[str, float] = {}

    def watch(line: dict[str, Any], steps: int) -> None:
        shown.update({key: line[key] for key in _IN_BAR if line.get(key) is not None})
        bar.set_postfix(shown, refresh=False)
        bar.update(max(line["step"] - bar.n, 0))

    with tqdm(initial=first_step, total=steps, unit="step") as bar:
        yield watch


@contextlib.contextmanager
def _tensorboard(folder: Path, step: int) -> Iterator[Sink]:
    import tensorboardX

    def write(step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name if "/" in name else f"train/{name}", value, step)

    # Steps after the checkpoint will be taken again, so TensorBoard is told to hide the old ones.
    path = str(folder / "tensorboard")
    with tensorboardX.SummaryWriter(path, purge_step=step + 1, flush_secs=10) as writer:
        yield write


@contextlib.contextmanager
def _wandb(config: Config, folder: Path, step: int) -> Iterator[Sink]:
    import wandb

    entity, _, project = config.log.wandb.rpartition("/")
    saved_id = folder / "wandb_id.txt"
    try:
        run = wandb.init(
            entity=entity or None,
            project=project,
            name=folder.name,
            dir=str(folder),
            id=saved_id.read_text() if step and saved_id.exists() else None,
            resume="allow",
            config=config.to_json(),
        )
    except wandb.Error as error:
        raise UserError(f"Weights & Biases did not start: {error}") from None
    with run:
        saved_id.write_text(run.id)
        # W&B's own step never goes back. Ours does, after a resume and for the test set.
        run.define_metric("*", step_metric="step")
        yield lambda step, metrics: run.log({"step": step} | metrics)
