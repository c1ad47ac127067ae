"""A whole run: set up, train, test the best model, export it."""

import contextlib
import logging
import re
from collections.abc import Iterator
from typing import Any

import jax

from jaxrm import user_code
from jaxrm.checkpoints.checkpoint import Checkpoint, saved_steps
from jaxrm.checkpoints.opening import find_checkpoint, load_trained
from jaxrm.checkpoints.retention import clear_leftovers
from jaxrm.checkpoints.run_folder import RunFolder, claimed
from jaxrm.config.run import Config
from jaxrm.data.tokenization.template import today
from jaxrm.errors import RunError, UserError
from jaxrm.hf.fingerprints import check_adapter_base
from jaxrm.hf.writing.export import export
from jaxrm.json_files import DamagedFile, finite_or_null, write_versioned
from jaxrm.objectives.evaluation import compile_metrics
from jaxrm.parallel import hosts, launchers, runtime
from jaxrm.parallel.compiling import BackgroundCompiler
from jaxrm.parallel.sharding import MeshShape
from jaxrm.parallel.signals import StopRequest, refuse_after_sigterm, stop_requests
from jaxrm.planning.training import MEMORY_ADVICE
from jaxrm.storage.paths import locate
from jaxrm.training import changes, loggers
from jaxrm.training.cadence import Cadence
from jaxrm.training.job import TrainingJob
from jaxrm.training.loop import Loop
from jaxrm.training.programs import lowered_programs
from jaxrm.training.reference import fill_reference
from jaxrm.training.resume import load_trainer

logger = logging.getLogger(__name__)


def train(config: Config, watcher: loggers.Watcher | None = None) -> dict[str, Any]:
    """Run `config`, or resume it if `config.output` holds its checkpoints.

    Args:
        config: The run's settings, as from `jaxrm.load_config`.
        watcher: A function that is called with each line of metrics, and with the run's length in
            steps. Without one, a notebook shows a progress bar.

    Returns:
        What `summary.json` holds. If SIGTERM or Ctrl-C stopped the run early, `finished` is False,
        and nothing has been tested or exported. SIGTERM asks the whole process to end, so after it
        any further run raises `RunError`.
    """
    loggers.check(config.log)
    locate(config.output)
    with runtime.taking_most_memory():
        runtime.emulate(config.cpu_devices)
        launchers.join(config.hosts, emulated=config.cpu_devices is not None)
        mesh = runtime.start(config.mesh, config.cpu_devices)
    if not hosts.is_primary():
        logging.getLogger("jaxrm").setLevel(logging.ERROR)
    hosts.together(refuse_after_sigterm)
    hosts.on_primary(lambda: RunFolder(config.output).refuse_foreign())
    day, is_new = "", False
    if jax.process_count() > 1:  # Only process 0 may look at a folder that is not made yet.
        day = hosts.primary_says(today)
        is_new = not hosts.primary_says(lambda: "saved" if _saved_steps(config) else "")
    job = hosts.primary_first(lambda: TrainingJob(config, mesh, day=day, is_new=is_new))
    _check_agreement(job)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_explaining_faults(job))
        folder = stack.enter_context(claimed(config.output))
        with stop_requests() as stop:
            compiler = stack.enter_context(contextlib.closing(BackgroundCompiler()))
            loop = _start(job, folder, compiler, stop)
            resumed_from = loop.progress.step
            watcher = watcher or stack.enter_context(loggers.notebook_bar(resumed_from, job.steps))
            watching = loggers.watching(job.config, folder.local, resumed_from, watcher)
            loop.watcher = hosts.on_primary(lambda: stack.enter_context(watching))
            finished = loop.run(stop)
        summary = {
            "finished": finished,
            "signal": loop.signal or None,
            "step": loop.progress.step,
            "out_of_patience": loop.out_of_patience,
            "resumed_from": resumed_from or None,
            "mesh": str(MeshShape.of(job.mesh)),
            "skipped_steps": _skipped_steps(folder),
            "best_step": loop.progress.best_step,
        } | {f"valid/{key}": value for key, value in loop.progress.best_metrics.items()}
        if not loop.progress.step:
            logger.warning("Stopped before the first step, with nothing to save.")
            return summary
        if finished:
            with _explaining_damage():
                summary |= _finish(loop)
        else:
            logger.warning(
                "Stopped and saved at step %d. The same command resumes.", summary["step"]
            )
        summary = finite_or_null(summary)
        hosts.on_primary(folder.sync_metrics)
        hosts.on_primary(lambda: write_versioned(folder.summary, summary))
    return summary


def _saved_steps(config: Config) -> list[int]:
    return saved_steps(RunFolder(config.output).checkpoints)


def _skipped_steps(folder: RunFolder) -> int:
    lines = hosts.on_primary(folder.read_metrics) or []
    return hosts.poll(lambda: [sum(bool(line.get("skipped")) for line in lines)])()[0]


def _check_agreement(job: TrainingJob) -> None:
    if jax.process_count() == 1:
        return
    job.agree_on_backends()
    own = ("hosts.", "output", "data.train", "data.valid", "data.test", "data.cache_dir")
    settings = {f"--{k}": v for k, v in job.config.flatten().items() if not k.startswith(own)}
    for name in ("--objective.name", "--data.layout"):
        settings[name] = user_code.stored_name(settings[name])
    settings["--optim.transformation"] = job.stepper.optimizer.param_specs
    named = {name: f"--{name}" for name in job.config.flatten()}
    contents: dict[str, Any] = {
        f"the contents of {named.get(k, k)}": v for k, v in changes.fingerprints(job).items()
    }
    contents["the records of each set"] = [examples.fingerprint for examples in job.sets.values()]
    devices = {"their devices": (MeshShape.of(job.mesh), job.forward.shapes, job.forward.execution)}
    hosts.require_same(
        settings | contents | devices, "Every host needs the same command, data and devices."
    )


def _start(
    job: TrainingJob, folder: RunFolder, compiler: BackgroundCompiler, stop: StopRequest
) -> Loop:
    """Load the weights while the programs compile, so that no compile stalls the loop."""
    config = job.config
    hosts.on_primary(lambda: _check_folder(job, folder))
    hosts.together(
        lambda: check_adapter_base(job.definition, named=not job.definition.base.is_adapter)
    )
    _describe(job)
    trainer, progress = load_trainer(
        job, folder, lambda step: compiler.start(lowered_programs(job, step))
    )
    skipped = list(dict.fromkeys(m for examples in job.sets.values() for m in examples.skipped))
    hosts.on_primary(lambda: folder.begin(config, progress.step, skipped))
    for examples in job.splits.valid.values():
        compile_metrics(job.objective, examples, job.stepper.outputs)
    compiler.wait(give_up=lambda: stop.signal)
    fill_reference(job, folder, trainer.model, progress.step)
    loop = Loop(job, folder, trainer, progress)
    if progress.best_step and not progress.best_metrics:
        _validate_best_again(loop)
    if job.steps < progress.schedule_steps and not config.optim.schedule_steps:
        logger.warning(
            "The run now ends at step %d, and continues on its saved schedule of %d steps, whose "
            "rate at the end is %g. For a new schedule, pass --optim.schedule_steps %d.",
            job.steps,
            progress.schedule_steps,
            loop.learning_rate(job.steps - 1),
            job.steps,
        )
    return loop


def _validate_best_again(loop: Loop) -> None:
    """Measure the best model on changed validation data, so that later models compare with it."""
    job, step, weights = loop.job, loop.progress.best_step, loop.trainer.model.weights
    try:
        if step != loop.progress.step:  # Its weights take the room of the gradient.
            best = hosts.together(lambda: Checkpoint.open(loop.folder.checkpoints / str(step)))
            weights |= best.place("weights", job.definition.trainable, job.mesh)
    except DamagedFile as error:
        logger.warning("The best model, of step %d, is forgotten. %s", step, error)
        loop.progress.best_step, loop.progress.since_best = None, 0
    else:
        loop.progress.best_metrics = loop.validation(weights)[0]


def _check_folder(job: TrainingJob, folder: RunFolder) -> None:
    clear_leftovers(folder.checkpoints)
    if reason := Cadence(job).missing_space(folder):
        raise UserError(reason)


def _describe(job: TrainingJob) -> None:
    forward, model = job.forward, job.definition
    trained = sum(spec.nbytes // 4 for spec in model.trainable.values())
    logger.info(
        "Training %.1fM weights of %s in %s on the mesh %s: %d examples, %d steps.",
        trained / 1e6,
        model.base.name,
        job.dtype.name,
        MeshShape.of(job.mesh),
        len(job.splits.train),
        job.steps,
    )
    shapes = ", ".join(f"{rows}x{length}" for rows, length in forward.shapes)
    cp = MeshShape.of(job.mesh).cp
    holder = f"over {cp} devices" if cp > 1 else "a device"
    remat = forward.execution.remat + ("; layers unrolled" if forward.execution.unrolled else "")
    logger.info("Micro-batches of %s tokens %s; remat: %s.", shapes, holder, remat)
    job.log_warnings()


def _finish(loop: Loop) -> dict[str, Any]:
    """Test and export the best model, or the last if nothing was validated."""
    job, folder = loop.job, loop.folder
    checkpoint = hosts.together(lambda: _best_or_latest(loop))
    weights, frozen = loop.trainer.state.weights, loop.trainer.frozen
    del loop.trainer
    if checkpoint.progress.step != loop.progress.step:
        weights = {}
    tested: dict[str, Any] = {}
    if job.splits.test:
        weights = weights or checkpoint.place("weights", job.definition.trainable, job.mesh)
        metrics = job.evaluate(weights | frozen, job.splits.test, checkpoint.progress.temperature)
        tested = {f"test/{key}": value for key, value in metrics.items()}
        loop.log({"step": checkpoint.progress.step} | tested)
    hosts.on_primary(
        lambda: export(load_trained(checkpoint, job.definition.base, weights), folder.export)
    )
    logger.info("The model of step %d is in %s.", checkpoint.progress.step, folder.export)
    step = checkpoint.progress.step
    exported = {"export": str(folder.export), "exported_step": step}
    if loop.progress.best_step not in (None, step):  # The best's metrics are not this model's.
        lines = [line for line in folder.read_metrics() if line["step"] == step]
        found = {key: value for line in lines for key, value in line.items()}
        tested |= {f"valid/{k}": found.get(f"valid/{k}") for k in loop.progress.best_metrics}
    return tested | exported


def _best_or_latest(loop: Loop) -> Checkpoint:
    steps, best = _saved_steps(loop.config), loop.progress.best_step
    if best and best not in steps:
        logger.warning("The best checkpoint, of step %d, is gone. Using the latest.", best)
    return find_checkpoint(loop.folder.path, best if best in steps else loop.progress.step)


@contextlib.contextmanager
def _explaining_damage() -> Iterator[None]:
    try:
        yield
    except DamagedFile as error:
        raise RunError(
            f"The model can't be exported. {error} If that is the best checkpoint, remove it: the "
            "same command then exports the latest."
        ) from None


@contextlib.contextmanager
def _explaining_faults(job: TrainingJob) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RunError(f"{error}. The same command resumes once the cause is mended.") from None
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0][:300]
        if "RESOURCE_EXHAUSTED" in cause or "Out of memory" in cause:
            raise RunError(
                f"A device ran out of memory ({cause}). Lower --train.micro_batch_tokens (now "
                f"{job.forward.shapes[0].tokens}) or set --train.remat full: neither changes the "
                f"result, and the run resumes. {MEMORY_ADVICE}"
            ) from None
        if re.search("gloo|nccl|coordination", str(error), re.IGNORECASE):
            raise RunError(
                f"Contact with another process was lost ({cause}). Its log may say why. The same "
                "command resumes."
            ) from None
        raise
