"""Decide at which steps a run validates and saves, and whether its disk has room for that."""

from jaxrm.checkpoints.checkpoint import saved_steps
from jaxrm.checkpoints.retention import missing_space
from jaxrm.checkpoints.run_folder import RunFolder
from jaxrm.hf.writing.export import export_bytes
from jaxrm.planning.training import checkpoint_bytes
from jaxrm.training.job import TrainingJob


class Cadence:
    """The steps, counted from 1, at which a run validates and saves.

    A save on the clock or on a signal can fall on any other step too.
    """

    def __init__(self, job: TrainingJob) -> None:
        self._job = job
        config, per_epoch = job.config, job.order.steps_per_epoch
        between_validations = config.eval.every or per_epoch
        self._validations = self._every(between_validations if job.splits.valid else None)
        intervals = config.checkpoint.every, (config.checkpoint.every_epochs or 0) * per_epoch
        self._saves = [self._every(interval) for interval in intervals]

    def _every(self, interval: int | None) -> range:
        """Return the steps before the last that fall on `interval`."""
        return range(interval, self._job.steps, interval) if interval else range(0)

    def validates(self, step: int) -> bool:
        return bool(self._job.splits.valid) and (
            step == self._job.steps or step in self._validations
        )

    def saves(self, step: int) -> bool:
        """Return whether `step` is saved even if it is not the best."""
        return step == self._job.steps or any(step in steps for steps in self._saves)

    def missing_space(self, folder: RunFolder, step: int | None = None) -> str:
        """Say why the disk can't hold the rest of the run, or nothing if it can.

        The run goes on from its latest checkpoint, or else from a further save at `step`. Any
        validation may find a new best, and so counts as a save.
        """
        if folder.in_bucket:
            return ""
        job, saved = self._job, saved_steps(folder.checkpoints)
        start = max(saved, default=0) if step is None else step
        # An earlier step can be the best only if one is validated.
        kept = job.config.checkpoint.keep + bool(self._validations)
        writes = {job.steps} if start < job.steps else set()
        writes |= set() if step is None else {step}
        for steps in (self._validations, *self._saves):
            writes.update(steps[start // steps.step :][: kept + 1])
        size, export = (
            checkpoint_bytes(job.definition, job.optimizer_state),
            export_bytes(job.definition),
        )
        return missing_space(folder.checkpoints, size, len(writes), kept, export)
