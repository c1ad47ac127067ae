"""The training loop: steps, validation, checkpoints and stopping."""

import contextlib
import logging
import math
import statistics
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax

from jaxrm.checkpoints.checkpoint import Progress
from jaxrm.checkpoints.run_folder import RunFolder
from jaxrm.checkpoints.saver import Saver
from jaxrm.config.run import MEAN
from jaxrm.errors import RunError
from jaxrm.json_files import write_json
from jaxrm.models.forward import Weights
from jaxrm.parallel import hosts
from jaxrm.parallel.signals import StopRequest
from jaxrm.training.cadence import Cadence
from jaxrm.training.job import TrainingJob
from jaxrm.training.loggers import Watcher
from jaxrm.training.meter import Meter, traced
from jaxrm.training.optimizer import learning_rate
from jaxrm.training.step import Prepared
from jaxrm.training.trainer import Trainer

logger = logging.getLogger(__name__)

AVERAGE_DECAY = 0.95


class SharedStatus(NamedTuple):
    """The events that one process may know of, and that all must act on at the same step."""

    signal: int
    save_overdue: int
    save_failed: int


class Loop:
    """Takes a run's steps, and validates, saves and stops between them."""

    def __init__(
        self, job: TrainingJob, folder: RunFolder, trainer: Trainer, progress: Progress
    ) -> None:
        self.job, self.config, self.folder = job, job.config, folder
        self.trainer, self.progress = trainer, progress
        self.watcher: Watcher | None = None
        self.saver = Saver.of(folder, job.config.checkpoint.keep)
        self.meter, self.cadence = Meter(job), Cadence(job)
        self.signal = 0
        """The signal that stopped the run, in whichever process it arrived."""
        self._saved_at = time.monotonic()

    def run(self, stop: StopRequest) -> bool:
        """Train to the end, or until any process is asked to stop. Return whether it ended."""
        steps = range(self.progress.step, self.job.steps)
        with contextlib.ExitStack() as stack:
            for close in (self.saver.close, self.job.stepper.release, self.meter.close):
                stack.callback(close)
            prepared = stack.enter_context(self.job.prefetch(steps))
            self._stop = stop
            self._ask_processes()
            if not (self._hear_processes().signal or self.out_of_patience):
                self.meter.restart_clock()
                for step in stack.enter_context(self._profiled(steps)):
                    self._take_step(step, next(prepared))
                    if self._after_step(step + 1):
                        break
            self.saver.wait()
        if self.out_of_patience:
            logger.info("No new best in %d validations: the run ends.", self.progress.since_best)
        return self.progress.step >= self.job.steps or self.out_of_patience

    @property
    def out_of_patience(self) -> bool:
        return self.progress.since_best >= (self.config.eval.patience or math.inf)

    def _profiled(self, steps: range) -> contextlib.AbstractContextManager[Iterable[int]]:
        if not self.config.train.profile:
            return contextlib.nullcontext(steps)
        tracing = traced(
            steps, self.folder.profile, lambda: jax.block_until_ready(self.trainer.state)
        )
        return contextlib.closing(tracing)

    def _take_step(self, step: int, batch: Prepared) -> None:
        lr = self.learning_rate(step)
        self.meter.submit(step + 1, lr, batch.packing, self.trainer.launch(batch, lr))

    def learning_rate(self, step: int) -> float:
        optim, total = self.config.optim, self.progress.schedule_steps
        warmup = math.ceil(optim.warmup * total if optim.warmup < 1 else optim.warmup)
        return learning_rate(
            optim.schedule, optim.lr, step, warmup=warmup, total=total, cycles=optim.cycles
        )

    def _after_step(self, step: int) -> bool:
        """Do what is due once `step` has been sent to the devices, and return whether to stop."""
        self._record_steps(leaving=1)
        status = self._hear_processes()
        validating = self.cadence.validates(step)
        saving = self.cadence.saves(step) or bool(status.signal or status.save_overdue)
        if validating or saving:
            self._record_steps(leaving=0)
            if validating:
                saving = self._validate() or saving or self.out_of_patience
                self._ask_processes()  # It may have taken long.
                status = self._hear_processes()
            if saving or status.signal:
                self._save()
            self.meter.restart_clock()
        if not status.signal:
            self._ask_processes()
        return bool(status.signal) or self.out_of_patience

    def _ask_processes(self) -> None:
        """Ask for every process's status, which is read once the next step is on its way."""

        def own_status() -> SharedStatus:
            overdue = hosts.is_primary() and self._is_overdue()
            return SharedStatus(self._stop.signal, overdue, self.saver.has_failed())

        self._answers = hosts.poll(own_status)

    def _is_overdue(self) -> bool:
        """Return whether the clock asks for a save that leaves room for the rest of the run."""
        minutes = self.config.checkpoint.every_minutes
        if not minutes or time.monotonic() - self._saved_at < 60 * minutes:
            return False
        if reason := self.cadence.missing_space(self.folder, self.progress.step):
            logger.warning("The checkpoint after %g minutes is skipped. %s", minutes, reason)
            self._saved_at = time.monotonic()
        return not reason

    def _hear_processes(self) -> SharedStatus:
        status = SharedStatus(*self._answers())
        if status.save_failed:
            self.saver.wait()
        self.signal = status.signal
        return status

    def _record_steps(self, leaving: int) -> None:
        progress = self.progress
        for line in self.meter.lines(leaving):
            progress.step = line["step"]
            if math.isfinite(line["loss"]):
                previous = line["loss"] if progress.loss_average is None else progress.loss_average
                progress.loss_average = line["loss"] + AVERAGE_DECAY * (previous - line["loss"])
            line["loss_average"] = progress.loss_average
            line["skipped"] = not math.isfinite(line["grad_norm"])
            self.log(line)
            self._watch_for_divergence(line)

    def _watch_for_divergence(self, line: dict[str, Any]) -> None:
        if not line["skipped"]:
            self.progress.bad_steps = 0
            return
        if line.get("loss_scale", 1) > 1 and math.isfinite(line["loss"]):
            logger.info("Step %d overflowed float16. The loss scale is halved.", line["step"])
            return
        logger.warning("Step %d had a non-finite gradient, and was not applied.", line["step"])
        self.progress.bad_steps += 1
        if self.progress.bad_steps >= self.config.train.max_bad_steps:
            where = "only the backward" if math.isfinite(line["loss"]) else "already the forward"
            raise RunError(
                f"{self.progress.bad_steps} steps in a row, up to step {line['step']}, had a "
                f"non-finite gradient, and none was applied. The loss is {line['loss']:.4g}, so "
                f"{where} pass overflows, in {self.job.dtype.name}. Lower --optim.lr (now "
                f"{self.config.optim.lr:g}), choose a wider --model.dtype, or look for extreme "
                "labels with `jaxrm inspect`. A run with other settings needs another --output."
            )

    def validation(self, weights: Weights) -> tuple[dict[str, float], dict[str, Any]]:
        """Return the metrics that pick the best model, and those of every set for the log."""
        rule = self.config.eval
        results, temperature = {}, None
        # The first set fits a judge's temperature, and the others use it.
        for name, examples in self.job.splits.valid.items():
            results[name] = self.job.evaluate(weights, examples, temperature)
            temperature = results[name].get("temperature")
        line: dict[str, Any] = {}
        for name, metrics in results.items():
            prefix = "valid" if name == "valid" else f"valid/{name}"
            line |= {f"{prefix}/{key}": value for key, value in metrics.items()}
        first = next(iter(results.values()))
        if (metric := rule.best_by.removeprefix(MEAN)) != rule.best_by:
            mean = statistics.fmean(metrics.get(metric, math.nan) for metrics in results.values())
            first = first | {rule.best_by: mean}
        return first, line | {f"valid/{key}": value for key, value in first.items()}

    def _validate(self) -> bool:
        """Validate the model, and return whether it is the best so far."""
        weights, progress, rule = self.trainer.model.weights, self.progress, self.config.eval
        first, line = self.validation(weights)
        self.log({"step": progress.step} | line)
        if self.job.score_spec.is_judge:
            progress.score = (progress.score or {}) | {"temperature": first["temperature"]}
        if (predictions := self.job.predictions(weights)) and hosts.is_primary():
            write_json(self.folder.predictions, predictions)
        improved = rule.improves(first[rule.best_by], progress.best_metrics.get(rule.best_by))
        progress.since_best = 0 if improved else progress.since_best + 1
        if improved:
            progress.best_step, progress.best_metrics = progress.step, first
        return improved

    def _save(self) -> None:
        self.saver.wait()  # Or the host would hold two copies of the state.
        if hosts.is_primary():
            self.folder.sync_metrics()
        self.trainer.start_saving(self.saver, self.progress)
        if self.config.checkpoint.blocking:
            self.saver.wait()
        self._saved_at = time.monotonic()

    def log(self, line: dict[str, Any]) -> None:
        if hosts.is_primary():
            self.folder.log(line)
            if self.watcher:
                self.watcher(line, self.job.steps)
