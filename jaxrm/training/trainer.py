"""A model's weights, its optimizer's state, and a step on a batch.

It knows no data set, no run's settings and no folder. A run is a loop around it, and so is a
user's own program around a `Critic`.
"""

import dataclasses
import logging
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np

from jaxrm.checkpoints.checkpoint import Checkpoint, Progress
from jaxrm.checkpoints.saver import Saver
from jaxrm.config.run import Config
from jaxrm.forest.readouts import Readouts
from jaxrm.hf.definition import ModelDefinition
from jaxrm.models.forward import Result
from jaxrm.parallel import hosts
from jaxrm.parallel.placement import place_all
from jaxrm.parallel.sharding import ParamSpec
from jaxrm.training.optimizer import Arrays
from jaxrm.training.step import Counters, Prepared, Report, State, Stepper

logger = logging.getLogger(__name__)


class Trainer:
    """Every process calls each method, with the same arguments."""

    def __init__(
        self,
        model: ModelDefinition,
        stepper: Stepper,
        seed: int = 0,
        saved: Checkpoint | None = None,
    ) -> None:
        """It starts from the pretrained weights and new ones from `seed`, or goes on from `saved`.

        `stepper` may be exchanged for another of the same model, mesh and optimizer.
        """
        self.model, self.stepper, self.seed = model, stepper, seed
        mesh, dtype = stepper.forward.mesh, stepper.forward.execution.dtype
        if saved:
            weights = saved.place("weights", model.trainable, mesh)
        else:
            weights = self.initial_weights(model.trainable)
        if saved and "optimizer" in saved.groups:
            moments = saved.place("optimizer", stepper.optimizer.param_specs, mesh)
        else:
            moments = stepper.optimizer.init(weights)
        counts = _continued_counts(saved, dtype) if saved else Counters.initial(dtype)
        self.state = State(weights, moments, Counters.placed(counts, mesh))
        self.frozen = self.initial_weights(model.frozen) if model.frozen else {}

    def initial_weights(self, param_specs: dict[str, ParamSpec]) -> Arrays:
        """Some of the model's weights, as they were before training."""
        mesh = self.stepper.forward.mesh
        return hosts.together(
            lambda: place_all(param_specs, self.model.initial_readers(self.seed), mesh)
        )

    @property
    def weights(self) -> Arrays:
        return self.state.weights | self.frozen

    def step(self, batch: Sequence[Readouts] | Prepared, lr: float) -> Report:
        """One update. It returns before the devices have finished.

        The rate is an argument of the compiled update, so no rate compiles anything anew.
        """
        if not isinstance(batch, Prepared):
            batch = self.stepper.prepare(self.stepper.forward.pack(batch))
        self.state, report = self.stepper.step(self.state, self.frozen, batch, lr)
        return report

    def run(self, items: Iterable[Readouts]) -> Iterator[Result]:
        """The present model's results, without gradients."""
        return self.stepper.forward.run(self.weights, items)

    def counted(self, progress: Progress) -> Progress:
        """Return `progress` with the counters that the devices hold."""
        counters = jax.device_get(self.state.counters)._asdict()
        return dataclasses.replace(progress, counters={k: v.item() for k, v in counters.items()})

    def save(self, saver: Saver, config: Config, progress: Progress) -> None:
        """The next step may follow at once. `config` and `progress` are only kept with it."""
        checkpoint = Checkpoint(
            saver.folder / str(progress.step),
            config,
            self.counted(progress),
            {"weights": self.model.trainable, "optimizer": self.stepper.optimizer.param_specs},
            self.model.spec.tp_sizes,
        )
        saver.save(checkpoint, {"weights": self.state.weights, "optimizer": self.state.optimizer})


def _continued_counts(saved: Checkpoint, dtype: np.dtype) -> dict[str, float]:
    """With a warning wherever training won't continue exactly."""
    counts, before = saved.progress.counters, saved.progress.compute_type
    if "optimizer" not in saved.groups:
        logger.warning("%s holds weights only: the optimizer starts anew.", saved.folder)
        counts = Counters.initial(dtype)
    if saved.dtype != "float32":
        logger.warning("%s was rounded to %s.", saved.folder, saved.dtype)
    if before != dtype.name:
        logger.warning(
            "The run was computed in %s, and continues in %s. To keep its type, pass "
            "--model.dtype %s.",
            *(before, dtype.name, before),
        )
        counts = Counters.initial(dtype) | {"updates": counts["updates"]}
    return counts
