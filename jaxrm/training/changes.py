"""Decide which changes a run can resume with, and refuse all others."""

import dataclasses
import hashlib
import logging
import shlex

import numpy as np

from jaxrm import user_code
from jaxrm.checkpoints.checkpoint import Checkpoint, Progress
from jaxrm.config.run import MEAN
from jaxrm.data.config import HARMLESS_FIELDS
from jaxrm.errors import UserError
from jaxrm.objectives.evaluation import measure, random_results
from jaxrm.training.compatibility import ORIGIN, changed_model, model_fingerprints
from jaxrm.training.job import TrainingJob

MAY_CHANGE = (
    *("output", "mesh", "cpu_devices", "hosts", "checkpoint", "log", "model.attention"),
    *("train.epochs", "train.max_steps", "optim.schedule_steps", "train.max_bad_steps"),
    *("train.micro_batch_tokens", "train.remat", "train.profile", "eval.every", "eval.patience"),
    *("train.unroll", "optim.reduce_dtype", "model.matmul"),
    "optim.transformation",  # The structure of its state is compared instead.
    *("data.train", "data.valid", "data.test"),  # Their contents are compared instead.
    *(f"data.{name}" for name in HARMLESS_FIELDS),
)
"""The settings and sections that leave the steps already taken as they were."""
MODEL_PATHS = ("model.name", "model.adapter", "model.warm_start", "model.encoder")
_ORDER_SETTINGS = (
    "data.valid_fraction",
    "data.split_seed",
    "data.share_prefixes",
    "data.max_group",
)
"""Any other `data` setting is judged by the tokens that it gives."""
_LOSS = "objective"
_PROBED = 64
"""The number of examples on which a user's loss is tried."""
_FLAG = "--train.allow_changed_data"

logger = logging.getLogger(__name__)


def fingerprints(job: TrainingJob) -> dict[str, str]:
    """Return the fingerprints of the data and the model, which a run reads again at each start."""
    return _token_fingerprints(job) | model_fingerprints(job.definition)


def first_fingerprints(job: TrainingJob) -> dict[str, str]:
    """Return the fingerprints that a new run saves."""
    of_start = {ORIGIN: _origin_fingerprint(job)} | _loss_fingerprint(job)
    return fingerprints(job) | _record_fingerprints(job) | of_start


def _origin_fingerprint(job: TrainingJob) -> str:
    """Return a hash of the model's config, and of one row of each weight before it trained."""
    digest = hashlib.sha256((job.definition.base.folder / "config.json").read_bytes())
    readers = job.definition.initial_readers(job.config.train.seed)
    for name, spec in sorted(job.definition.trainable.items()):
        row = (
            *(slice(n // 2, n // 2 + 1) for n in spec.shape[:-1]),
            slice(0, spec.shape[-1]),
        )
        digest.update(np.asarray(readers[name](row), np.float32).tobytes())
    return digest.hexdigest()


def refuse_changes(job: TrainingJob, checkpoint: Checkpoint) -> None:
    """Raise `UserError` if resuming from `checkpoint` would not continue the same run."""
    run, step = checkpoint.folder.parents[1], checkpoint.progress.step
    anew = (
        f"start anew from its weights: `jaxrm export {shlex.quote(str(run))} --step {step} "
        "--output WEIGHTS`, then train with --model.name WEIGHTS and another --output."
    )
    changes = _changed_settings(job, checkpoint) or _changed_model(job, checkpoint)
    if changes := changes or _changed_loss(job, checkpoint):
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
        message = (
            f"The tokens of --{' and --'.join(changed)} differ from those that the run has had. "
            f"It goes on with the new ones, {cause}."
        )
        if is_redrawn:
            message += (
                " The validation split is drawn again, so it may hold prompts that have trained."
            )
        logger.warning("%s", message)
    renewed = _token_fingerprints(job) | _record_fingerprints(job)
    if changed:
        renewed |= _loss_fingerprint(job)
    return dataclasses.replace(
        progress,
        fingerprints=progress.fingerprints | renewed,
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
    for name in ("objective.name", "data.layout"):
        # A user's code is compared by what it does, so its file may move.
        saved[name] = user_code.without_file(saved[name])
        asked[name] = user_code.without_file(asked[name])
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
    if (outputs := checkpoint.progress.output_names) != list(job.output_names):
        return [f"the model's outputs were {outputs} and are now {list(job.output_names)}"]
    return changed_model(job.definition, job.stepper.optimizer.param_specs, checkpoint)


def _loss_fingerprint(job: TrainingJob) -> dict[str, str]:
    """Return the value of a user's loss on the first examples, with random scores.

    Unlike a hash of its file, this follows imported code, and ignores edits that change no value.
    """
    if job.objective.is_built_in:
        return {}
    train = job.splits.train
    items = [job.objective.checked_readouts(train[i]) for i in range(min(len(train), _PROBED))]
    results = list(random_results(items, len(job.output_names)))
    for item, result in zip(items, results, strict=True):
        for scores, positions in zip(result.scores, item.reads or (), strict=False):
            scores[:] = 8 * scores - 4 + np.sin(positions)[:, None]  # Where it reads counts too.
    return {_LOSS: repr(measure(job.objective, range(len(items)), items, results)["loss"])}


def _changed_loss(job: TrainingJob, checkpoint: Checkpoint) -> list[str]:
    before = checkpoint.progress.fingerprints.get(_LOSS)
    if (
        before is None
        or job.objective.is_built_in
        or "data.train" in _changed_tokens(job, checkpoint)
    ):
        return []
    now = _loss_fingerprint(job)[_LOSS]
    if np.isclose(float(before), float(now), rtol=1e-4, atol=0, equal_nan=True):
        return []
    return [f"the loss {job.objective.title} now gives other values for the same scores"]
