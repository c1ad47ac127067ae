"""Which changes a run can resume with, and the refusal of all others."""

import hashlib
import logging
import shlex

import numpy as np

from jaxrm.checkpoints.checkpoint import Checkpoint
from jaxrm.config.run import MEAN
from jaxrm.data.config import HARMLESS_FIELDS
from jaxrm.errors import UserError
from jaxrm.hf.definition import ModelDefinition
from jaxrm.hf.fingerprints import changed as changed_parts
from jaxrm.hf.fingerprints import of_files
from jaxrm.training.job import TrainingJob

MAY_CHANGE = (
    *("output", "mesh", "cpu_devices", "hosts", "checkpoint", "log", "model.attention"),
    *("train.epochs", "train.max_steps", "optim.schedule_steps", "train.max_bad_steps"),
    *("train.micro_batch_tokens", "train.remat", "train.profile", "eval.every", "eval.patience"),
    *("train.unroll", "optim.reduce_dtype"),
    "optim.transformation",  # The structure of its state is compared instead.
    *("data.train", "data.valid", "data.test"),  # Their contents are compared instead.
    *(f"data.{name}" for name in HARMLESS_FIELDS),
)
"""The settings and sections that leave the steps already taken as they were."""
MODEL_PATHS = ("model.name", "model.adapter", "model.warm_start", "model.encoder")
ORIGIN = "origin"
READING = {"reading": "3"}
"""Saved among the fingerprints. Raise it when a correction gives some records other tokens."""
_READING_SETTINGS = {
    f"data.{name}" for name in ("date", "layout", "columns", "skip_bad_records", "replies")
}
_MARKS = ("data.prefix", "data.terminator")

logger = logging.getLogger(__name__)


def fingerprints(job: TrainingJob) -> dict[str, str]:
    """Of what a run reads again at each start, by its setting or its part of the model."""
    return _data_fingerprints(job) | _model_fingerprints(job.model)


def fingerprints_without_data(model: ModelDefinition) -> dict[str, str]:
    """What is saved outside a run. No run's data matches them."""
    return _model_fingerprints(model) | READING | {"data.train": "", "data.valid": "", ORIGIN: ""}


def _model_fingerprints(model: ModelDefinition) -> dict[str, str]:
    return {"model.name": model.frozen_fingerprint()} | of_files(model)


def first_fingerprints(job: TrainingJob) -> dict[str, str]:
    """What a new run saves."""
    return fingerprints(job) | READING | {ORIGIN: _origin_fingerprint(job)}


def _origin_fingerprint(job: TrainingJob) -> str:
    """Of the model's config, and one row of each weight that trains, as it was before training."""
    digest = hashlib.sha256((job.model.base.folder / "config.json").read_bytes())
    readers = job.model.initial_readers(job.config.train.seed)
    for name, slot in sorted(job.model.trainable.items()):
        row = (*(slice(n // 2, n // 2 + 1) for n in slot.shape[:-1]), slice(0, slot.shape[-1]))
        digest.update(np.asarray(readers[name](row), np.float32).tobytes())
    return digest.hexdigest()


def refuse_changes(job: TrainingJob, checkpoint: Checkpoint) -> None:
    run, step = checkpoint.folder.parents[1], checkpoint.progress.step
    if changes := _changed_settings(job, checkpoint) or _changed_contents(job, checkpoint):
        raise UserError(
            f"{run} can't resume with other settings: {'; '.join(changes)}. Change them back, or "
            f"start anew from its weights: `jaxrm export {shlex.quote(str(run))} --step {step} "
            "--output WEIGHTS`, then train with --model.name WEIGHTS and another --output."
        )
    if job.steps < step:
        raise UserError(
            f"{run} has taken {step} steps, and this command ends at step {job.steps}. Raise "
            "--train.max_steps or --train.epochs, or choose another --output."
        )
    optim, configs = job.config.optim, (checkpoint.config, job.config)
    has_new_length = len({c.train.max_steps or (c.train.epochs,) for c in configs}) > 1
    if has_new_length and optim.decays and job.steps > max(optim.schedule_steps or job.steps, step):
        raise UserError(
            f"{run} would go on to step {job.steps}, but its learning rate runs out at step "
            f"{optim.schedule_steps}. Pass --optim.schedule_steps {job.steps}."
        )


def carried_over(job: TrainingJob, checkpoint: Checkpoint) -> dict[str, str]:
    """The fingerprints to go on with. Those of data that was read by older rules are renewed."""
    before = checkpoint.progress.fingerprints
    if _is_read_alike(checkpoint):
        return before
    now = {name: value for name, value in _data_fingerprints(job).items() if value != before[name]}
    if now:
        logger.warning(
            "The tokens of --%s differ from those that the run began with. Either the data has "
            "changed, or this jaxrm reads it more correctly than the one that began the run, which "
            "left no way to tell. The run goes on with the new tokens.",
            " and --".join(now),
        )
    return before | now | READING


def _is_read_alike(checkpoint: Checkpoint) -> bool:
    return READING.items() <= checkpoint.progress.fingerprints.items()


def _data_fingerprints(job: TrainingJob) -> dict[str, str]:
    """Of the validation sets, only those that pick the best model count."""
    valid = [examples.fingerprint for examples in job.splits.valid.values()]
    judging = valid if job.config.eval.best_by.startswith(MEAN) else valid[:1]
    return {"data.train": job.splits.train.fingerprint, "data.valid": "".join(judging)}


def _changed_settings(job: TrainingJob, checkpoint: Checkpoint) -> list[str]:
    saved, asked, progress = checkpoint.config.flatten(), job.config.flatten(), checkpoint.progress
    fixed = (name for name in asked if not {name, name.split(".")[0]} & set(MAY_CHANGE))
    changed = {name for name in fixed if asked[name] != saved[name]}
    if bool(asked["optim.transformation"]) != bool(saved["optim.transformation"]):
        changed.add("optim.transformation")
    if job.dtype.name == progress.compute_type:
        changed.discard("model.dtype")
    if not _is_read_alike(checkpoint):  # The corrections may call for these.
        changed -= _READING_SETTINGS
        changed -= {name for name in _MARKS if _was_misread(saved[name], asked[name])}
    if progress.best_step is None:
        changed -= {"eval.best_by", "eval.best_is"}
    moved = {name for name in changed.intersection(MODEL_PATHS) if asked[name] and saved[name]}
    if moved and moved == changed and _origin_fingerprint(job) == progress.fingerprints[ORIGIN]:
        return []
    return [f"--{name} was {saved[name]!r} and is now {asked[name]!r}" for name in sorted(changed)]


def _was_misread(saved: str, asked: str) -> bool:
    """YAML's `terminator: None` used to append that word, and so did `false` and `EOS`."""
    if saved.lower() in ("none", "false"):
        return saved != "none" and asked in ("", "none")
    return saved.lower() == asked == "eos"


def _changed_contents(job: TrainingJob, checkpoint: Checkpoint) -> list[str]:
    saved, asked = checkpoint.config.flatten(), job.config.from_json(job.config.to_json()).flatten()
    before = checkpoint.progress.fingerprints
    if not _is_read_alike(checkpoint):
        before = before | _data_fingerprints(job)
    current = fingerprints(job)
    if parts := changed_parts(before, {k: v for k, v in current.items() if k not in asked}):
        return [f"--model.name {asked['model.name']!r} has changed in its {parts}"]
    changes = [
        f"--{name} was {saved[name]!r} (fingerprint {before[name][:8] or 'none'}) and is now "
        f"{asked[name]!r}, with other contents ({now[:8] or 'none'})"
        for name, now in current.items()
        if name in asked and before[name] != now
    ]
    shapes = [{n: s.shape for n, s in d.items()} for d in (checkpoint.slots, job.model.trainable)]
    if not changes and shapes[0] != shapes[1]:
        return [f"--model.name {asked['model.name']!r} now holds a model of another shape"]
    now = job.stepper.optimizer.slots
    states = [checkpoint.groups.get("optimizer", now), now]
    old, new = ({f"{n} {s.dtype}{list(s.shape)}" for n, s in d.items()} for d in states)
    if not changes and old != new:
        had, has = (min(only, default="nothing") for only in (old - new, new - old))
        return [f"the optimizer's state has another structure, with {has} in the place of {had}"]
    return changes
