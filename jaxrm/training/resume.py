"""The state that a run starts from: its latest sound checkpoint, or the pretrained model."""

import dataclasses
import logging

import jax
import numpy as np
from etils import epath
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxrm.checkpoints import bucket_saver
from jaxrm.checkpoints.checkpoint import Checkpoint, Progress, saved_steps
from jaxrm.checkpoints.run_folder import RunFolder
from jaxrm.errors import UserError
from jaxrm.json_files import DamagedFile
from jaxrm.parallel import hosts
from jaxrm.parallel.placement import place_all
from jaxrm.storage import files
from jaxrm.storage.paths import has_scheme
from jaxrm.training import changes
from jaxrm.training.job import TrainingJob
from jaxrm.training.state import Counters, State

logger = logging.getLogger(__name__)


def load_state(job: TrainingJob, folder: RunFolder) -> tuple[State, Progress]:
    steps = saved_steps(folder.checkpoints)
    hosts.require_same(
        {"what they find in --output": (folder.in_bucket or folder.checkpoints.is_dir(), steps)},
        "Every host must see the same folder, on a shared file system.",
    )
    damaged: list[epath.Path] = []
    for step in reversed(steps):
        path = epath.Path(folder.checkpoints) / str(step)
        try:
            restored = _restore(job, path)
        except DamagedFile as error:
            logger.warning("The checkpoint of step %d can't be used. %s", step, error)
            damaged.append(path)
            continue
        hosts.on_primary(lambda: _set_aside(damaged))
        logger.log(logging.WARNING if damaged else logging.INFO, "Resuming from step %d.", step)
        return restored
    if steps or files.exists(folder.summary):
        raise UserError(
            f"{folder.path} holds a run, but no sound checkpoint to resume it from. To start "
            "again, remove the folder or choose another --output."
        )
    if folder.read_metrics():
        logger.warning("The earlier run in %s saved no checkpoint. Starting again.", folder.path)
    weights, progress = hosts.together(lambda: _initial(job))
    return State(weights, job.stepper.optimizer.init(weights), _counters(job, progress)), progress


def _initial(job: TrainingJob) -> tuple[dict[str, jax.Array], Progress]:
    progress = Progress(
        step=0,
        schedule_steps=job.config.optim.schedule_steps or job.steps,
        fingerprints=changes.fingerprints(job)
        | changes.READING
        | {changes.ORIGIN: changes.origin_fingerprint(job)},
        output_names=list(job.output_names),
        score=job.account.to_json(),
        compute_type=job.dtype.name,
        counters=Counters.initial(job.dtype),
    )
    readers = job.model.initial_readers(job.config.train.seed)
    return place_all(job.model.trainable, readers, job.mesh), progress


def _restore(job: TrainingJob, path: epath.Path) -> tuple[State, Progress]:
    def opened() -> Checkpoint:
        checkpoint = Checkpoint.open(path)
        if str(checkpoint.progress.step) != path.name:
            raise DamagedFile(f"{path} holds step {checkpoint.progress.step!r}.")
        changes.refuse_changes(job, checkpoint)
        return checkpoint

    checkpoint, optimizer = hosts.together(opened), job.stepper.optimizer
    weights = checkpoint.place("weights", job.model.trainable, job.mesh)
    if "optimizer" in checkpoint.groups:
        state = checkpoint.place("optimizer", optimizer.slots, job.mesh)
    else:
        state = optimizer.init(weights)
    progress = _continued(job, checkpoint)
    return State(weights, state, _counters(job, progress)), progress


def _continued(job: TrainingJob, checkpoint: Checkpoint) -> Progress:
    """The saved progress for this job, with a warning wherever the run won't continue exactly."""
    saved, fresh = checkpoint.progress, Counters.initial(job.dtype)
    counters = saved.counters
    if "optimizer" not in checkpoint.groups:
        logger.warning("%s holds weights only: the optimizer starts anew.", checkpoint.folder)
        counters = fresh
    if checkpoint.dtype != "float32":
        logger.warning("%s was rounded to %s.", checkpoint.folder, checkpoint.dtype)
    if saved.compute_type != job.dtype.name:
        logger.warning(
            "The run was computed in %s, and continues in %s. To keep its type, pass "
            "--model.dtype %s.",
            *(saved.compute_type, job.dtype.name, saved.compute_type),
        )
        counters = fresh | {"updates": counters["updates"]}
    return dataclasses.replace(
        saved,
        fingerprints=changes.carried_over(job, checkpoint),
        schedule_steps=job.config.optim.schedule_steps or saved.schedule_steps,
        compute_type=job.dtype.name,
        counters=counters,
        score=job.account.to_json(),
    )


def _counters(job: TrainingJob, progress: Progress) -> Counters:
    def replicate(name: str) -> jax.Array:
        value = np.array(progress.counters[name], "float32" if name == "loss_scale" else "int32")
        return jax.make_array_from_callback((), NamedSharding(job.mesh, P()), lambda _: value)

    return Counters(*map(replicate, Counters._fields))


def _set_aside(paths: list[epath.Path]) -> None:
    for path in paths:
        aside = path.with_suffix(".damaged")
        if has_scheme(path):
            bucket_saver.set_aside(path, aside)
        else:
            aside.rmtree(missing_ok=True)
            path.rename(aside)
