"""The trainer: a model, an objective and an optimizer's state, and a step on a batch."""

import contextlib
import dataclasses
import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import jax
import optax

from jaxrm.checkpoints.checkpoint import Checkpoint, Progress
from jaxrm.checkpoints.opening import find_checkpoint
from jaxrm.checkpoints.saver import Saver
from jaxrm.config.run import Config, OptimConfig, TrainConfig
from jaxrm.errors import RunError, UserError
from jaxrm.forest.readouts import Readouts
from jaxrm.loading.model import Model
from jaxrm.models.forward import Result, ShardedForward
from jaxrm.nn.weight import weights_of
from jaxrm.objectives import evaluation
from jaxrm.objectives.base import Objective
from jaxrm.objectives.config import ObjectiveConfig
from jaxrm.parallel.compiling import BackgroundCompiler
from jaxrm.planning import lengths
from jaxrm.planning.sizes import LengthStats
from jaxrm.storage.paths import locate
from jaxrm.training import compatibility, saving
from jaxrm.training.batches import BatchReader
from jaxrm.training.lowering import lower_each, with_gradients, without_gradients
from jaxrm.training.optimizer import Arrays, state_specs
from jaxrm.training.step import Counters, Prepared, Report, State, Stepper

logger = logging.getLogger(__name__)

Records = Iterable[Mapping[str, Any]]


class Trainer:
    """Trains a `Model` in place, one batch of records at a time.

    A batch is packed into trees, so that each shared prefix is computed once, and is split into as
    many micro-batches as memory needs. On several hosts, every process makes the same calls with
    the same records.

    Args:
        model: What `jaxrm.load_model` returns. A step frees the model's earlier arrays, so copy
            any that you keep, as with `jax.tree.map(jnp.copy, model)`.
        objective: The loss: one made by `pair_loss` or `label_loss`, an `Objective`, the name of a
            built-in one such as "bradley_terry", or an `ObjectiveConfig`.
        optimizer: An Optax transformation, which may have a schedule. It is given one layer's
            matrix at a time, so use `clip` and not `optax.clip_by_global_norm`.
        clip: The largest global norm of a step's gradient. By default there is no limit.
        data: The `--data.*` settings by which records are read and tokenized, as in
            `{"max_length": 2048, "layout": MyLayout}`. By default the model keeps the input format
            that it has trained with.
        micro_batch_tokens: The tokens that a device computes at once. By default, as many as fit.
        remat: What a layer keeps for the backward pass. By default, the fastest choice that fits.
        unroll: Whether each layer is compiled by itself, which takes longer and gives faster steps.
    """

    def __init__(
        self,
        model: Model,
        objective: Objective | ObjectiveConfig | str,
        optimizer: optax.GradientTransformation,
        *,
        clip: float | None = None,
        data: Mapping[str, Any] | None = None,
        micro_batch_tokens: int | None = None,
        remat: Literal["auto", "projections", "attention", "full"] = "auto",
        unroll: bool = False,
    ) -> None:
        if not isinstance(model, Model):
            raise UserError(f"model should come from jaxrm.load_model, but is {model!r:.60}.")
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise UserError("optimizer should be an Optax transformation, as optax.adamw(1e-5) is.")
        if not isinstance(data, Mapping | None):
            raise UserError('data should be a dict of settings, as in {"max_length": 2048}.')
        if not isinstance(objective, ObjectiveConfig):
            objective = ObjectiveConfig(objective)
        loaded_with = model.setup.config
        config = Config(
            model=loaded_with.model,
            mesh=loaded_with.mesh,
            cpu_devices=loaded_with.cpu_devices,
            objective=objective,
            train=TrainConfig(
                seed=loaded_with.train.seed,
                micro_batch_tokens=micro_batch_tokens,
                remat=remat,
                unroll="always" if unroll else "never",
            ),
            optim=OptimConfig(transformation=lambda lr: optimizer, clip=clip or 0),
        )
        self._start(model, config.override({f"data.{k}": v for k, v in (data or {}).items()}))

    @classmethod
    def from_config(
        cls,
        model: Model,
        config: Config,
        saved: Checkpoint | None = None,
        stepper: Stepper | None = None,
    ) -> Self:
        """Return the trainer that `config` describes. This is internal.

        If it goes on from `saved`, `model` has those weights already. A run plans for all its data,
        and passes its `stepper`. Without one, rows grow as batches need.
        """
        trainer = cls.__new__(cls)
        trainer._start(model, config, saved, stepper)
        trainer.start_optimizer(saved)
        return trainer

    def _start(
        self,
        model: Model,
        config: Config,
        saved: Checkpoint | None = None,
        stepper: Stepper | None = None,
    ) -> None:
        self.model, self.config = model, config
        self._planner = model.setup.planner
        self._variables = weights_of(model.network)
        self._optimizer_state: tuple[Arrays, Counters] | None = None
        self._lengths = lengths.SMALLEST
        self._compiled: set[tuple[object, ...]] = set()
        if stepper is None:
            self._batches = BatchReader(model, config, saved)
            self.config, self.progress = self._batches.config, self._batches.first_progress()
            objective = self._batches.objective
            stepper = Stepper(self._plan(self._lengths), objective, self.config.optim)
        self.stepper = stepper

    def step(self, records: Records) -> dict[str, float]:
        """Take one step of the optimizer on all of `records`.

        Args:
            records: A list of dicts in any layout that the objective takes, or a slice of a
                `datasets.Dataset` or of a DataFrame.

        Returns:
            The `loss` and the objective's metrics from before the update, with `grad_norm`, the
            number of the `step`, the `tokens` that were computed, and the numbers of examples that
            were `truncated` or `dropped`.

        Raises:
            UserError: If a record is bad. The model is left as it was.
            RunError: If the gradient is not finite. The model is left as it was.
        """
        batch = self._batches.read(records)
        if not self._batches.is_settled:
            self.stepper.objective = batch.objective
        metrics = self.update(batch.items(self.config.train.seed, self.progress.step))
        self._batches.settle(batch)
        self.record_format()
        return metrics | batch.counts()

    def evaluate(self, records: Records | str) -> dict[str, float]:
        """Return the objective's loss and metrics on `records`, which may also name a file."""
        examples = self._batches.read(records).examples
        forward = self._planner.scoring_pass(examples.longest_text)
        return evaluation.evaluate(
            self._batches.objective, examples, lambda items: forward.run(self.model.weights, items)
        )

    def save(self, folder: str | Path) -> None:
        """Save the weights and the optimizer's state to `folder`, over this trainer's earlier save.

        `load` goes on from there, on any mesh. `load_model`, `Scorer` and the commands take the
        folder as a model. It needs the files of the model that training started from.
        """
        saving.save_in_folder(self, folder, "trainer")

    def load(self, folder: str | Path) -> None:
        """Go on from the weights, the optimizer's state and the step that `folder` holds.

        The model and the optimizer must be of the kind that was saved. The mesh may be any.
        """
        saved = find_checkpoint(locate(folder))
        definition = self.model.definition
        optimizer = self.stepper.optimizer.param_specs
        changes = compatibility.changed_settings(self.config.model, saved)
        if changes := changes or compatibility.changed_model(definition, optimizer, saved):
            raise UserError(f"{folder} holds another model or optimizer: {'; '.join(changes)}.")
        batches = self._batches.after(saved)
        weights = saved.place("weights", definition.trainable, self.model.mesh)
        self.start_optimizer(saved)
        self._store(weights)
        self._batches, self.config = batches, batches.config
        self.progress = batches.first_progress()
        self.stepper.objective = batches.objective
        self.record_format()

    @property
    def steps(self) -> int:
        """The number of steps that have been taken, with those before a `load`."""
        return self.progress.step

    # The rest is internal. `train` and `Critic` make their own batches, and call these.

    def start_optimizer(self, saved: Checkpoint | None = None) -> None:
        """Make the optimizer's state anew, or read that of `saved`."""
        optimizer, mesh, dtype = self.stepper.optimizer, self.model.mesh, self._planner.dtype
        if saved and "optimizer" in saved.groups:
            moments = saved.place("optimizer", optimizer.param_specs, mesh)
        else:
            moments = optimizer.init(self._arrays(self.model.definition.trainable))
        counts = _continued_counts(saved, self.model) if saved else Counters.initial(dtype)
        self._optimizer_state = moments, Counters.placed(counts, mesh)

    @property
    def state(self) -> State:
        """The arrays that a step changes. The optimizer's are made when they are first needed."""
        if self._optimizer_state is None:
            self.start_optimizer()
        assert self._optimizer_state is not None
        return State(self._arrays(self.model.definition.trainable), *self._optimizer_state)

    @property
    def frozen(self) -> Arrays:
        return self._arrays(self.model.definition.frozen)

    def launch(self, batch: Prepared, lr: float) -> Report:
        """Start one update, and return before the devices have finished it.

        The rate is an argument of the compiled update, so a new rate compiles nothing.
        """
        state, report = self.stepper.step(self.state, self.frozen, batch, lr)
        self._store(state.weights)
        self._optimizer_state = state.optimizer, state.counters
        return report

    def update(self, items: Sequence[Readouts]) -> dict[str, float]:
        """Take one step on `items`, and return its metrics."""
        self._make_room(items, with_gradient=True)
        batch = self.stepper.prepare(self.stepper.forward.pack(items))
        metrics = self.stepper.metrics(self.launch(batch, self.config.optim.lr))
        is_scaled_down = metrics.get("loss_scale", 1) > 1 and math.isfinite(metrics["loss"])
        if math.isfinite(metrics["grad_norm"]):
            self.progress.step += 1
        elif not is_scaled_down:
            raise RunError(
                f"The gradient is not finite, with a loss of {metrics['loss']:.4g}, so the model "
                "is left as it was. Look for extreme labels or returns, and for a point at which "
                "the loss has no gradient, or choose a wider dtype."
            )
        return metrics | {"step": self.progress.step, "tokens": batch.packing.tokens}

    def results(self, items: Sequence[Readouts]) -> Iterator[Result]:
        """Return the present model's results for `items`, without gradients."""
        self._make_room(items, with_gradient=False)
        return self.stepper.forward.run(self.model.weights, items)

    def counted(self, progress: Progress) -> Progress:
        """Return `progress` with the counters that the devices hold."""
        counters = jax.device_get(self.state.counters)._asdict()
        return dataclasses.replace(progress, counters={k: v.item() for k, v in counters.items()})

    def start_saving(self, saver: Saver, progress: Progress) -> None:
        """Copy the state to the host for `saver` to write. The next step may follow at once."""
        definition, state = self.model.definition, self.state
        checkpoint = Checkpoint(
            saver.folder / str(progress.step),
            self.config,
            self.counted(progress),
            {"weights": definition.trainable, "optimizer": self.stepper.optimizer.param_specs},
            definition.spec.tp_sizes,
        )
        saver.save(checkpoint, {"weights": state.weights, "optimizer": state.optimizer})

    def record_format(self) -> None:
        """Tell the checkpoints and the model how texts are now read, and what a score means."""
        batches, setup = self._batches, self.model.setup
        if setup.progress is not self.progress or setup.tokenization is not batches.tokenization:
            vars(self.progress).update(batches.format())
            self.model.setup = batches.setup_of(self.progress)

    def _arrays(self, names: Iterable[str]) -> Arrays:
        return {name: self._variables[name].get_value() for name in names}

    def _store(self, weights: Arrays) -> None:
        for name, array in weights.items():
            self._variables[name].set_value(array)

    def _plan(self, stats: LengthStats) -> ShardedForward:
        config = self.config
        state = state_specs(config.optim, self.model.definition.trainable)
        return self._planner.training_pass(stats, config.train, state, config.data.share_prefixes)

    def _make_room(self, items: Sequence[Readouts], with_gradient: bool) -> None:
        """Lengthen the rows if `items` need that, and compile any new shapes."""
        share_prefixes = self.config.data.share_prefixes
        stats = lengths.grown(self._lengths, items, self._planner, share_prefixes)
        if stats != self._lengths:
            forward, stepper = self._plan(stats), self.stepper
            if forward.execution == stepper.forward.execution:
                stepper.forward.shapes = forward.shapes
            else:
                self.stepper = Stepper(forward, stepper.objective, self.config.optim)
            self._lengths = stats
        if self._planner.hardware.platform != "cpu":
            self._compile_shapes(items, with_gradient)

    def _compile_shapes(self, items: Sequence[Readouts], with_gradient: bool) -> None:
        """Compile all the present shapes side by side, so that no later batch stalls."""
        stepper, forward = self.stepper, self.stepper.forward
        key = (with_gradient, forward.execution, *forward.shapes)
        if key in self._compiled:
            return
        packing = forward.pack(items).with_empty(forward.shapes)
        lowered: Iterable[jax.stages.Lowered]
        if with_gradient:
            updates = (lower() for lower in stepper.update_lowerings())
            lowered = itertools.chain(lower_each(with_gradients(stepper, packing)), updates)
        else:
            lowered = lower_each(without_gradients(forward, packing))
        with contextlib.closing(BackgroundCompiler()) as compiler:
            compiler.start(lowered)
            compiler.wait()
        self._compiled.add(key)


def _continued_counts(saved: Checkpoint, model: Model) -> dict[str, Any]:
    """Return the counters to go on with, and warn wherever training won't continue exactly."""
    counts, before = saved.progress.counters, saved.progress.compute_type
    dtype, matmul = model.setup.planner.dtype, model.definition.config.matmul
    if (saved_matmul := saved.config.model.matmul) != matmul:
        logger.warning(
            "--model.matmul was %s, and the run continues with %s.", saved_matmul, matmul
        )
    if "optimizer" not in saved.groups:
        logger.warning("%s holds weights only: the optimizer starts anew.", saved.folder)
        counts = Counters.initial(dtype)
    if saved.dtype != "float32":
        logger.warning("%s was rounded to %s.", saved.folder, saved.dtype)
    if before != dtype.name:
        logger.warning(
            f"The run was computed in {before}, and continues in {dtype.name}. To keep its type, "
            f"pass --model.dtype {before}."
        )
        counts = Counters.initial(dtype) | {"updates": counts["updates"]}
    return counts
