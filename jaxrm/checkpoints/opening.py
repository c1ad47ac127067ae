"""The model that a run has trained, read from a checkpoint on the host."""

import dataclasses
import logging
from pathlib import Path

from jaxrm.checkpoints.arrays import STATE_FILE
from jaxrm.checkpoints.checkpoint import Checkpoint, saved_steps
from jaxrm.checkpoints.run_folder import RunFolder
from jaxrm.config.inputs import make_model, make_tokenization
from jaxrm.errors import UserError
from jaxrm.hf.reading.folder import ModelFolder
from jaxrm.hf.trained import TrainedModel
from jaxrm.nn.weight import FLOAT32
from jaxrm.objectives.registry import make_objective

logger = logging.getLogger(__name__)


def is_run_or_checkpoint(path: Path) -> bool:
    return (path / STATE_FILE).exists() or RunFolder(path).exists()


def find_checkpoint(path: Path, step: int | None = None) -> Checkpoint:
    """`path` if it is a checkpoint; else the run's at `step`, or its best, or else its latest."""
    if (path / STATE_FILE).exists():
        return Checkpoint.open(path.resolve())
    folder = RunFolder(path).checkpoints
    steps = saved_steps(folder)
    if not steps:
        raise UserError(f"{path} is neither a checkpoint nor a run that has one.")
    if step is not None and step not in steps:
        raise UserError(f"{path} has no checkpoint of step {step}. It has: {steps}.")
    if step is None:
        step = Checkpoint.open(folder / str(steps[-1])).progress.best_step or steps[-1]
    if step not in steps:
        logger.warning("The best checkpoint, of step %d, is gone. Using the latest.", step)
        step = steps[-1]
    return Checkpoint.open(folder / str(step))


def load_trained(checkpoint: Checkpoint, base: ModelFolder | None = None) -> TrainedModel:
    config, names = checkpoint.config, tuple(checkpoint.progress.output_names)
    base = base or ModelFolder(config.model.name)
    objective = make_objective(config.objective)
    model = make_model(config, base, objective, names, FLOAT32)
    if model.frozen_fingerprint() != checkpoint.progress.fingerprints["model.name"]:
        raise UserError(f"{base.name} has changed since {checkpoint.folder} was trained on it.")
    readers = (
        model.initial_readers(config.train.seed) if model.frozen else {}
    ) | checkpoint.readers()
    tokenization = make_tokenization(config, base)
    settings = dataclasses.asdict(config.objective)
    return TrainedModel(model, readers, tokenization, settings, names, objective.per_token)
