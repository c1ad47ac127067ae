"""Find a run's checkpoint, and open the model that it holds on the host."""

import contextlib
import dataclasses
import hashlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from jaxrm import migrations
from jaxrm.checkpoints.arrays import STATE_FILE
from jaxrm.checkpoints.checkpoint import Checkpoint, Progress, saved_steps
from jaxrm.checkpoints.run_folder import RunFolder
from jaxrm.config.inputs import Inherited, at_models_ending, make_model, make_tokenization
from jaxrm.config.run import Config
from jaxrm.data.score_spec import ScoreSpec
from jaxrm.data.tokenization.settings import TYPED_TEXTS
from jaxrm.data.tokenization.texts import TokenizationSettings
from jaxrm.errors import UserError
from jaxrm.hf import fingerprints
from jaxrm.hf.reading.folder import METADATA_FILE, ModelFolder
from jaxrm.hf.trained import TrainedModel
from jaxrm.json_files import DamagedFile, read_versioned
from jaxrm.nn.weight import FLOAT32
from jaxrm.objectives.stored import score_spec_of_old_file, stored_objective
from jaxrm.parallel.blocks import shard_reader
from jaxrm.parallel.placement import Reader
from jaxrm.sections import from_json
from jaxrm.storage import files
from jaxrm.storage.paths import absolute

logger = logging.getLogger(__name__)


def is_run_or_checkpoint(path: Path) -> bool:
    return files.exists(path / STATE_FILE) or RunFolder(path).exists()


def find_checkpoint(path: Path, step: int | None = None) -> Checkpoint:
    """Open `path` if it is a checkpoint. Of a run, open that of `step`, its best or its latest."""
    if files.exists(path / STATE_FILE):
        return Checkpoint.open(absolute(path))
    folder = RunFolder(path).checkpoints
    steps = saved_steps(folder)
    if not steps:
        raise UserError(f"{path} is neither a checkpoint nor a run that has one.")
    if step is not None and step not in steps:
        raise UserError(f"{path} has no checkpoint of step {step}. It has: {steps}.")
    if step is None:
        step = Checkpoint.open(folder / str(steps[-1])).progress.best_step or steps[-1]
    if step not in steps and (step := RunFolder(path).exported_step()) not in steps:
        raise UserError(
            f"The best checkpoint of {path} is gone. To use the latest in its place, name that: "
            f"{folder / str(steps[-1])}"
        )
    return Checkpoint.open(folder / str(step))


def latest_checkpoint(run: str) -> Checkpoint | None:
    """Return the last of a run's checkpoints whose `state.json` is sound, if it has one."""
    folder = RunFolder(run).checkpoints
    for step in reversed(saved_steps(folder)):
        with contextlib.suppress(DamagedFile):
            return Checkpoint.open(folder / str(step))
    return None


def model_source(path: Path) -> Path | Checkpoint:
    """Return the model that `path` stands for. A run stands for its best, whatever was exported."""
    run = RunFolder(path)
    if not is_run_or_checkpoint(path):
        parent = RunFolder(run.path.parent)
        if run.path == parent.export and parent.exists() and not files.exists(path / METADATA_FILE):
            raise UserError(
                f"{path} has lost its {METADATA_FILE}, which says how the model reads a text. Move "
                f"the folder away, and run `jaxrm export` on {parent.path}."
            )
        return path
    step = run.exported_step()
    if step is None or not files.exists(run.export):
        return find_checkpoint(path)
    if _export_holds(run, step):
        return run.export
    if step not in saved_steps(run.checkpoints):
        raise UserError(
            f"The model of {path} is that of step {step}, whose checkpoint is gone, and "
            f"{run.export} holds another or has lost its {METADATA_FILE}. Name a checkpoint."
        )
    logger.warning(
        "%s holds another model than the run's, or has lost its %s. Using the checkpoint of "
        "step %d.",
        *(run.export, METADATA_FILE, step),
    )
    return find_checkpoint(path, step)


def _export_holds(run: RunFolder, step: int) -> bool:
    try:
        notes = read_versioned(run.export / METADATA_FILE)
    except DamagedFile:
        return False
    if notes.get("incomplete"):
        return False
    if "step" not in notes:  # Format 1 did not record it.
        return True
    if files.exists(folder := run.checkpoints / str(step)):
        with contextlib.suppress(OSError):
            return notes["checkpoint"] == _fingerprint(folder)
    return notes["step"] == step and notes["checkpoint"] is not None


def _fingerprint(checkpoint: Path) -> str:
    return hashlib.sha256(files.read(checkpoint / STATE_FILE)).hexdigest()[:16]


def load_trained(
    checkpoint: Checkpoint,
    base: ModelFolder | None = None,
    held: Mapping[str, jax.Array] | None = None,
) -> TrainedModel:
    """Return a checkpoint's model, whose readers have read nothing yet.

    `held` has the checkpoint's weights, if the devices still do. No file is then read for those
    whose shards are all in this process.
    """
    base, readers = base or ModelFolder(checkpoint.config.model.name), checkpoint.readers()
    readers |= {n: shard_reader(a) for n, a in (held or {}).items() if a.is_fully_addressable}
    trained = _trained_model(checkpoint.config, checkpoint.progress, readers, base)
    return dataclasses.replace(trained, checkpoint=_fingerprint(checkpoint.folder))


def saved_settings(config: Config, progress: Progress) -> dict[str, Any]:
    """Return the tokenization's settings that a checkpoint trained with, beyond its config's."""
    if progress.tokenization:
        return vars(from_json(TokenizationSettings, migrations.tokenization(progress.tokenization)))
    # Releases that saved none took these texts' backslashes as they stood.
    return migrations.tokenization({name: getattr(config.data, name) for name in TYPED_TEXTS})


def saved_objective(config: Config, progress: Progress | None) -> dict[str, Any]:
    """Return what a checkpoint says of its loss. For a built-in one, that is only its config."""
    return (progress and progress.objective) or dataclasses.asdict(config.objective)


def _trained_model(
    config: Config, progress: Progress, readers: Mapping[str, Reader], base: ModelFolder
) -> TrainedModel:
    """Return the model whose trained weights `readers` give. `base` gives the others."""
    names, described = tuple(progress.output_names), saved_objective(config, progress)
    objective = at_models_ending(stored_objective(described), config.model, Inherited())
    model = make_model(config, base, objective, names, FLOAT32)
    parts = fingerprints.changed(progress.fingerprints, fingerprints.of_files(model))
    if parts or model.frozen_fingerprint() != progress.fingerprints["model.name"]:
        raise UserError(
            f"{base.name} has changed since this model was trained on it, in its "
            f"{parts or 'weights'}."
        )
    if model.frozen:
        readers = {**model.initial_readers(config.train.seed), **readers}
    tokenization = make_tokenization(config, base, objective=objective)
    tokenization = tokenization.but(**saved_settings(config, progress))
    if progress.score:
        score_spec = ScoreSpec.from_json(progress.score)
    else:
        score_spec = score_spec_of_old_file(described, names)
    return TrainedModel(model, readers, tokenization, score_spec, described, progress.step)
