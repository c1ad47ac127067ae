"""Which changes a run can resume with, and the refusal of all others."""

import dataclasses
import hashlib
import logging
import shlex

import numpy as np

from jaxrm.checkpoints.checkpoint import Checkpoint, Progress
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
_ORDER_SETTINGS = (
    "data.valid_fraction",
    "data.split_seed",
    "data.share_prefixes",
    "data.max_group",
)
"""Any other `data` setting is judged by the tokens that it gives."""
_DATA = ("data.train", "data.valid")
"""The fingerprints of tokens and labels. Format 4 also has `NAME records`, of what was given."""
_FLAG = "--train.allow_changed_data"

logger = logging.getLogger(__name__)


def fingerprints(job: TrainingJob) -> dict[str, str]:
    """Of what a run reads again at each start, by its setting or its part of the model."""
    return _token_fingerprints(job) | _model_fingerprints(job.model)


def fingerprints_without_data(model: ModelDefinition) -> dict[str, str]:
    """What is saved outside a run. No run's data matches them."""
    return _model_fingerprints(model) | dict.fromkeys((*_DATA, ORIGIN), "")


def _model_fingerprints(model: ModelDefinition) -> dict[str, str]:
    return {"model.name": model.frozen_fingerprint()} | of_files(model)


def first_fingerprints(job: TrainingJob) -> dict[str, str]:
    """What a new run saves."""
    return fingerprints(job) | _record_fingerprints(job) | {ORIGIN: _origin_fingerprint(job)}


def _origin_fingerprint(job: TrainingJob) -> str:
    """Of the model's config, and one row of each weight that trains, as it was before training."""
    digest = hashlib.sha256((job.model.base.folder / "config.json").read_bytes())
    readers = job.model.initial_readers(job.config.train.seed)
    for name, param_spec in sorted(job.model.trainable.items()):
        row = (
            *(slice(n // 2, n // 2 + 1) for n in param_spec.shape[:-1]),
            slice(0, param_spec.shape[-1]),
        )
        digest.update(np.asarray(readers[name](row), np.float32).tobytes())
    return digest.hexdigest()


def refuse_changes(job: TrainingJob, checkpoint: Checkpoint) -> None:
    run, step = checkpoint.folder.parents[1], checkpoint.progress.step
    anew = (
        f"start anew from its weights: `jaxrm export {shlex.quote(str(run))} --step {step} "
        "--output WEIGHTS`, then train with --model.name WEIGHTS and another --output."
    )
    if changes := _changed_settings(job, checkpoint) or _changed_model(job, checkpoint):
        raise UserError(
            f"{run} can't resume with other settings: {'; '.join(changes)}. Change them back, or "
            + anew
        )
    if not job.allows_changed_data and (changes := _changed_data(job, checkpoint)):
        raise UserError(
            f"{run} can't resume on other data: {'; '.join(changes)}. To go on with the data as it "
            f"is read now, pass {_FLAG}. Or {anew}"
        )
    optim, configs = job.config.optim, (checkpoint.config, job.config)
    has_new_length = len({c.train.max_steps or (c.train.epochs,) for c in configs}) > 1
    if has_new_length and job.steps < step:  # With fewer examples, the run has simply ended.
        raise UserError(
            f"{run} has taken {step} steps, and this command ends at step {job.steps}. Raise "
            "--train.max_steps or --train.epochs, or choose another --output."
        )
    has_new_length |= _has_new_epochs(job, checkpoint)
    if has_new_length and optim.decays and job.steps > max(optim.schedule_steps or job.steps, step):
        raise UserError(
            f"{run} would go on to step {job.steps}, but its learning rate runs out at step "
            f"{optim.schedule_steps}. Pass --optim.schedule_steps {job.steps}."
        )


def carried_over(job: TrainingJob, checkpoint: Checkpoint) -> Progress:
    """Return the progress to go on with, and say so if the tokens have changed.

    The best model loses its metrics if they are those of other validation data.
    """
    progress, changed = checkpoint.progress, _changed_tokens(job, checkpoint)
    if changed:
        cause = (
            f"as {_FLAG} asks"
            if _changed_data(job, checkpoint)
            else "as the records and settings are the same, and only their reading was corrected"
        )
        is_redrawn = job.splits.held and job.splits.held.keys() != progress.held_out.keys()
        logger.warning(
            "The tokens of --%s differ from those that the run has had. It goes on with the new "
            "ones, %s.%s",
            *(" and --".join(changed), cause),
            " The validation split is drawn again, so it may hold prompts that have trained."
            if is_redrawn
            else "",
        )
    return dataclasses.replace(
        progress,
        fingerprints=progress.fingerprints | _token_fingerprints(job) | _record_fingerprints(job),
        best_metrics={} if "data.valid" in changed else progress.best_metrics,
        best_step=progress.best_step if job.splits.valid else None,
        schedule_steps=job.steps if _has_new_epochs(job, checkpoint) else progress.schedule_steps,
    )


def _judging_sets(job: TrainingJob) -> list[str]:
    """Return the names of the validation sets that pick the best model. No other is compared."""
    names = list(job.splits.valid)
    return names if job.config.eval.best_by.startswith(MEAN) else names[:1]


def _token_fingerprints(job: TrainingJob) -> dict[str, str]:
    valid = "".join(job.splits.valid[name].fingerprint for name in _judging_sets(job))
    return {"data.train": job.splits.train.fingerprint, "data.valid": valid}


def _record_fingerprints(job: TrainingJob) -> dict[str, str]:
    checksums = job.splits.checksums
    valid = "".join(checksums[name] for name in _judging_sets(job))
    return {"data.train records": checksums[""], "data.valid records": valid}


def _changed_tokens(job: TrainingJob, checkpoint: Checkpoint) -> list[str]:
    before = checkpoint.progress.fingerprints
    return [name for name, now in _token_fingerprints(job).items() if now != before[name]]


def _has_new_epochs(job: TrainingJob, checkpoint: Checkpoint) -> bool:
    """Return whether the run's length follows from training examples that have changed."""
    return not job.config.train.max_steps and "data.train" in _changed_tokens(job, checkpoint)


def _differing(job: TrainingJob, checkpoint: Checkpoint) -> dict[str, str]:
    """Return each setting that has changed and is not free to, with its two values in words."""
    saved, asked = checkpoint.config.flatten(), job.config.flatten()
    fixed = [name for name in asked if not {name, name.split(".")[0]} & set(MAY_CHANGE)]
    if bool(asked["optim.transformation"]) != bool(saved["optim.transformation"]):
        fixed.append("optim.transformation")
    return {
        name: f"--{name} was {saved[name]!r} and is now {asked[name]!r}"
        for name in sorted(fixed)
        if asked[name] != saved[name]
    }


def _reads_data(name: str) -> bool:
    return name.startswith("data.") and name not in _ORDER_SETTINGS


def _changed_settings(job: TrainingJob, checkpoint: Checkpoint) -> list[str]:
    differing, progress = _differing(job, checkpoint), checkpoint.progress
    changed = {name for name in differing if not _reads_data(name)}
    if job.dtype.name == progress.compute_type:
        changed.discard("model.dtype")
    if progress.best_step is None:
        changed -= {"eval.best_by", "eval.best_is"}
    saved, asked = checkpoint.config.flatten(), job.config.flatten()
    moved = {name for name in changed.intersection(MODEL_PATHS) if asked[name] and saved[name]}
    if moved and moved == changed and _origin_fingerprint(job) == progress.fingerprints[ORIGIN]:
        return []
    return [differing[name] for name in sorted(changed)]


def _changed_data(job: TrainingJob, checkpoint: Checkpoint) -> list[str]:
    """Return what the user may have done to give the run other tokens.

    Equal tokens are the same data, whatever their file or settings. So are equal records under
    equal settings, whatever tokens this version makes of them.
    """
    if not (changed := _changed_tokens(job, checkpoint)):
        return []
    saved, asked = checkpoint.config.flatten(), job.config.from_json(job.config.to_json()).flatten()
    before, now = checkpoint.progress.fingerprints, _record_fingerprints(job)
    found = [words for name, words in _differing(job, checkpoint).items() if _reads_data(name)]
    for name in changed:
        verb = "is still" if saved[name] == asked[name] else f"was {saved[name]!r} and is now"
        source = f"--{name} {verb} {asked[name]!r}"
        if (records := f"{name} records") not in before:
            found.append(
                f"{source}, with other tokens. This checkpoint is too old to tell whether the "
                "records have changed or jaxrm now reads them more correctly"
            )
        elif before[records] != now[records]:
            found.append(f"{source}, with other contents")
    return found


def _changed_model(job: TrainingJob, checkpoint: Checkpoint) -> list[str]:
    name, before = job.config.model.name, checkpoint.progress.fingerprints
    current = _model_fingerprints(job.model)
    weights = current.pop("model.name")
    if parts := changed_parts(before, current):
        return [f"--model.name {name!r} has changed in its {parts}"]
    if weights != before["model.name"]:
        was = checkpoint.config.model.name
        return [
            f"--model.name was {was!r} (fingerprint {before['model.name'][:8] or 'none'}) and is "
            f"now {name!r}, with other contents ({weights[:8] or 'none'})"
        ]
    if (outputs := checkpoint.progress.output_names) != list(job.output_names):
        return [f"the model's outputs were {outputs} and are now {list(job.output_names)}"]
    shapes = [
        {n: s.shape for n, s in d.items()} for d in (checkpoint.param_specs, job.model.trainable)
    ]
    if shapes[0] != shapes[1]:
        return [f"--model.name {name!r} now holds a model of another shape"]
    now = job.stepper.optimizer.param_specs
    states = [checkpoint.groups.get("optimizer", now), now]
    old, new = ({f"{n} {s.dtype}{list(s.shape)}" for n, s in d.items()} for d in states)
    if old != new:
        had, has = (min(only, default="nothing") for only in (old - new, new - old))
        return [f"the optimizer's state has another structure, with {has} in the place of {had}"]
    return []
