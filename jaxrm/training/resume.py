"""Make a run's trainer, from its latest sound checkpoint or the pretrained model."""

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path

from jaxrm.checkpoints import retention
from jaxrm.checkpoints.checkpoint import Checkpoint, Progress, saved_steps
from jaxrm.checkpoints.run_folder import RunFolder
from jaxrm.errors import UserError
from jaxrm.json_files import DamagedFile
from jaxrm.objectives.stored import describe
from jaxrm.parallel import hosts
from jaxrm.storage import files
from jaxrm.training import changes
from jaxrm.training.job import TrainingJob
from jaxrm.training.trainer import Trainer

logger = logging.getLogger(__name__)


def load_trainer(
    job: TrainingJob, folder: RunFolder, before_loading: Callable[[int], object] = lambda step: None
) -> tuple[Trainer, Progress]:
    """Return the run's trainer, and where the run stands.

    `before_loading` is told the step that the run goes on from, just before any weights are read.
    If that step's checkpoint turns out to be damaged, it is told an earlier one.
    """
    steps = saved_steps(folder.checkpoints)
    hosts.require_same(
        {"what they find in --output": (folder.in_bucket or folder.checkpoints.is_dir(), steps)},
        "Every host must see the same folder, on a shared file system.",
    )
    damaged: list[Path] = []
    for step in reversed(steps):
        path = folder.checkpoints / str(step)
        try:
            restored = _restore(job, path, before_loading)
        except DamagedFile as error:
            logger.warning("The checkpoint of step %d can't be used. %s", step, error)
            damaged.append(path)
            continue
        hosts.on_primary(lambda: list(map(retention.set_aside, damaged)))
        logger.log(logging.WARNING if damaged else logging.INFO, "Resuming from step %d.", step)
        return restored
    if steps or files.exists(folder.summary):
        raise UserError(
            f"{folder.path} holds a run, but no sound checkpoint to resume it from. To start "
            "again, remove the folder or choose another --output."
        )
    job.refuse_cut_duplicates()
    if folder.read_metrics():
        logger.warning("The earlier run in %s saved no checkpoint. Starting again.", folder.path)
    before_loading(0)
    fingerprints = hosts.together(lambda: changes.first_fingerprints(job))
    progress = Progress(0, job.steps, fingerprints, list(job.output_names), job.dtype.name)
    return _trainer(job), _for_job(progress, job)


def _trainer(job: TrainingJob, saved: Checkpoint | None = None) -> Trainer:
    return Trainer.from_config(job.load_model(saved), job.config, saved, job.stepper)


def _restore(
    job: TrainingJob, path: Path, before_loading: Callable[[int], object]
) -> tuple[Trainer, Progress]:
    def opened() -> Checkpoint:
        checkpoint = Checkpoint.open(path)
        if str(checkpoint.progress.step) != path.name:
            raise DamagedFile(f"{path} holds step {checkpoint.progress.step!r}.")
        changes.refuse_changes(job, checkpoint)
        return checkpoint

    checkpoint = hosts.together(opened)
    before_loading(checkpoint.progress.step)
    trainer = _trainer(job, checkpoint)
    return trainer, _for_job(changes.carried_over(job, checkpoint), job)


def _for_job(progress: Progress, job: TrainingJob) -> Progress:
    optim, length = job.config.optim, progress.schedule_steps
    if not optim.schedule_steps and optim.decays and job.steps > length:
        logger.info(
            "The rate's schedule grows with the run, from %d steps to %d.", length, job.steps
        )
        length = job.steps
    return dataclasses.replace(
        progress,
        schedule_steps=optim.schedule_steps or length,
        compute_type=job.dtype.name,
        score=job.score_spec.to_json() | {"temperature": progress.temperature},
        tokenization=dataclasses.asdict(job.tokenization.settings),
        objective=describe(job.config.objective, job.objective),
        held_out=dict(job.splits.held),
    )
