"""Save a trainer from a user's own loop, in a folder that then holds just that checkpoint."""

import contextlib
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from jaxrm.checkpoints.checkpoint import Checkpoint, Progress, device_checksums, saved_steps
from jaxrm.checkpoints.retention import clear_leftovers
from jaxrm.checkpoints.run_folder import RunFolder, claimed
from jaxrm.checkpoints.saver import Saver
from jaxrm.config.run import Config
from jaxrm.errors import UserError
from jaxrm.json_files import write_versioned
from jaxrm.parallel import hosts
from jaxrm.storage import files

if TYPE_CHECKING:
    from jaxrm.training.trainer import Trainer

LINEAGE = "critic"
"""The stored key of the fingerprint that a trainer gets when it is made, and keeps through every
load. Critics were the first to have one."""


def lineage_of(saved: Checkpoint) -> str:
    """Return which trainer a checkpoint is of. One without a mark is known by how it started."""
    config = saved.config
    return saved.progress.fingerprints.get(LINEAGE, f"{config.model.name} {config.output}")


def save_in_folder(trainer: "Trainer", folder: str | Path, noun: str) -> None:
    """Save over the trainer's earlier checkpoint, and nothing else. Messages call it `noun`."""
    hosts.on_primary(lambda: RunFolder(folder).refuse_foreign())
    with claimed(folder) as run:
        progress = trainer.counted(trainer.progress)
        target = run.checkpoints / str(progress.step)
        checksums = None
        if hosts.primary_says(lambda: "saved" if files.exists(target) else ""):
            weights, param_specs = trainer.state.weights, trainer.model.definition.trainable
            checksums = jax.tree.map(int, jax.device_get(device_checksums(weights, param_specs)))
        hosts.on_primary(lambda: _prepare(run, trainer.config, progress, checksums, noun))
        if checksums is None:
            with contextlib.closing(Saver.of(run, keep=1)) as saver:
                trainer.start_saving(saver, progress)
                saver.wait()


def _prepare(run: RunFolder, config: Config, progress: Progress, checksums: Any, noun: str) -> None:
    """Refuse a folder that would lose a model. If it has these weights already, renew the rest."""
    if files.exists(run.metrics) or files.exists(run.summary):
        raise UserError(f"{run.path} holds a run of `train`. Save the {noun} elsewhere.")
    earlier = [Checkpoint.open(run.checkpoints / str(n)) for n in saved_steps(run.checkpoints)]
    load = f"`{noun.capitalize()}.load`"
    for saved in earlier:
        step = saved.progress.step
        has_these_weights = step == progress.step and saved.checksums.get("weights") == checksums
        if step >= progress.step and not has_these_weights:
            raise UserError(
                f"{run.path} holds a {noun} after {step} updates, and this one has had "
                f"{progress.step}. Use {load} to go on, or choose another folder."
            )
        if lineage_of(saved) != progress.fingerprints[LINEAGE]:
            raise UserError(
                f"{run.path} holds another {noun}, which a save would delete. Use {load} to go on "
                "with that one, or choose another folder."
            )
    clear_leftovers(run.checkpoints)
    write_versioned(run.config, config.to_json())
    if checksums is not None:
        renewed = dataclasses.replace(earlier[-1], config=config, progress=progress)
        renewed.write_state(renewed.folder, renewed.checksums)
