"""Plan what a run would hold on each device, from its config and the model's `config.json`."""

import dataclasses
import math
import typing
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrm.config.inputs import make_model, name_outputs
from jaxrm.config.run import Config
from jaxrm.data.example import Example, Text
from jaxrm.errors import UserError
from jaxrm.forest.rows import ROW_MULTIPLE, BatchShape, round_up
from jaxrm.hf.definition import ModelDefinition
from jaxrm.hf.reading.folder import ModelFolder
from jaxrm.models.forward import ShardedForward
from jaxrm.nn.attention import BackendName
from jaxrm.nn.stack import Execution
from jaxrm.objectives.base import Objective
from jaxrm.objectives.registry import make_objective
from jaxrm.parallel.runtime import Hardware
from jaxrm.parallel.sharding import AUTO, WEIGHT_AXES, MeshShape, cp_sizes
from jaxrm.planning.memory import USABLE
from jaxrm.planning.planner import Planner
from jaxrm.planning.sizes import LengthStats
from jaxrm.planning.training import Footprint, ParamSpecs, footprint
from jaxrm.training.optimizer import state_specs
from jaxrm.training.step import Stepper

MOST_DEVICES = 1024


@dataclasses.dataclass(frozen=True)
class Plan:
    """The choices that training would make if every text were as long as the config allows."""

    config: Config
    definition: ModelDefinition
    mesh: MeshShape
    hardware: Hardware
    execution: Execution
    shape: BatchShape
    """The largest micro-batch of a data shard; if none fits, the smallest that the texts allow."""

    @classmethod
    def make(
        cls, config: Config, mesh: MeshShape, hardware: Hardware, base: ModelFolder | None = None
    ) -> "Plan":
        base = base or ModelFolder(config.model.name)
        model = _model(config, base, hardware.compute_type(config.model.dtype), mesh.tp)
        return cls._fitted(config, model, mesh, hardware)

    @classmethod
    def _fitted(
        cls, config: Config, model: ModelDefinition, mesh: MeshShape, hardware: Hardware
    ) -> "Plan":
        planner = Planner(model, mesh, hardware, hardware.compute_type(config.model.dtype))
        longest = _longest_text(config, model.base)
        example = longest * _texts_in_example(make_objective(config.objective))
        step = example * config.train.batch_size
        stats = LengthStats(longest, example, step, steps=config.train.max_steps or math.inf)
        state = state_specs(config.optim, model.trainable)
        try:
            execution, shapes = planner.fit_training(stats, config.train, state)
        except UserError:
            least = round_up(longest, ROW_MULTIPLE)
            anyway = dataclasses.replace(config.train, micro_batch_tokens=least)
            execution, shapes = planner.fit_training(stats, anyway, state)
        return cls(config, model, mesh, hardware, execution, shapes[0])

    @property
    def optimizer_state(self) -> ParamSpecs:
        return state_specs(self.config.optim, self.definition.trainable)

    @property
    def footprint(self) -> Footprint:
        return footprint(
            self.definition, self.mesh, self.execution, self.shape.tokens, self.optimizer_state
        )

    @property
    def usable(self) -> int:
        return int(self.hardware.memory * USABLE)

    @property
    def fits(self) -> bool:
        return self.footprint.total <= self.usable

    @property
    def attention(self) -> BackendName:
        return self.execution.attention_backend(self.shape.length)

    def without_cudnn(self) -> "Plan":
        """Return the plan with portable attention for cuDNN, which needs a device to compile."""
        if self.execution.attention != "cudnn":
            return self
        execution = dataclasses.replace(self.execution, attention="portable")
        return dataclasses.replace(self, execution=execution)

    def on(self, mesh: MeshShape) -> "Plan":
        if mesh.tp == self.mesh.tp:  # No other axis changes the model's specs.
            return self._fitted(self.config, self.definition, mesh, self.hardware)
        return Plan.make(self.config, mesh, self.hardware, self.definition.base)

    def meshes_that_fit(self, devices: int) -> list["Plan"]:
        """Return a plan for each mesh that fits, in the order of `tp` and then of `fsdp`.

        The first communicate least. Each has the least `cp` with which any mesh of its `tp`, or of
        a smaller one, fits.
        """
        tp_sizes, enough_cp = self.definition.spec.tp_sizes, devices
        plans = []
        for tp in (tp for tp in tp_sizes if devices % tp == 0):
            alike = self.on(MeshShape(tp=tp))
            for cp in cp_sizes(tp_sizes, tp):
                if cp > enough_cp or devices % (tp * cp):
                    continue
                meshes = MeshShape.spreading(devices // tp, cp=cp)
                tried = (alike.on(dataclasses.replace(mesh, tp=tp)) for mesh in meshes)
                if fitting := [plan for plan in tried if plan.fits]:
                    plans += fitting
                    enough_cp = cp
        return plans

    def with_more_devices(self) -> "Plan | None":
        """Return a plan for the first larger power of two of devices on which some mesh fits."""
        for power in range(self.mesh.devices.bit_length(), MOST_DEVICES.bit_length()):
            if found := self.meshes_that_fit(2**power):
                return found[0]
        return None

    def with_fewer_weights(self) -> list[tuple[dict[str, Any], "Plan"]]:
        """Return the changes, mostly to what trains, with which this mesh fits."""
        tunes = typing.get_args(typing.get_type_hints(type(self.config.model))["tune"])
        choices: list[dict[str, Any]] = [{"train.unroll": "never"}, {"model.freeze_layers": 0.5}]
        choices += [{"model.tune": tune} for tune in tunes]
        choices.append({"model.tune": "lora", "model.quantize": "nf4"})
        found = []
        for changes in choices:
            try:
                config = self.config.override(changes)
                plan = Plan.make(config, self.mesh, self.hardware, self.definition.base)
            except UserError:  # They don't go with this config's other settings.
                continue
            if plan.fits:
                found.append((changes, plan))
        return found

    def lower(self, mesh: Mesh) -> jax.stages.Lowered:
        """Lower the program that adds a micro-batch's gradient. No array is allocated."""
        execution, objective = self.execution, make_objective(self.config.objective)
        if _is_cpu(mesh):
            execution = Execution(execution.dtype, remat=execution.remat)
        forward = ShardedForward(self.definition.network, mesh, execution, [self.shape])
        stepper = Stepper(forward, objective, self.config.optim)
        # A user's read-outs may count back from a text's end.
        length = min(self.shape.length // 2, 512) if objective.has_users_readouts else 3
        example = _stand_in(objective, _label_names(self.config, self.definition.base), length)
        item = objective.checked_readouts(example)
        if self.config.model.head_dropout:
            item = dataclasses.replace(item, dropout_seed=(0,))
        if extension := self.definition.extension:
            side_input = extension.stand_in(self.config.data.max_document_length)
            item = dataclasses.replace(item, side_input=side_input)
        return stepper.lower(stepper.abstract_batch(forward.pack([item]), 0))

    def corrected(self, reported: int, mesh: Mesh) -> int:
        """Return the `temporaries` on the plan's hardware, from those `reported` for `mesh`."""
        if not _is_cpu(mesh) or self.hardware.platform == "cpu":
            return reported
        scanned = dataclasses.replace(self.execution, unrolled=False)  # As a CPU compiles it.
        lean = dataclasses.replace(self, execution=scanned).footprint.activations
        return max(reported - self._inflation(), 0) + self.footprint.activations - lean

    def _inflation(self) -> int:
        """Return the bytes that the CPU's compiler holds and an accelerator's does not."""
        size, widening = self.execution.dtype.itemsize, 4 - self.execution.dtype.itemsize
        full_remat = dataclasses.replace(self.execution, remat="full")
        lean = dataclasses.replace(self, execution=full_remat)
        # What remat keeps for the backward pass is kept in float32.
        total = (self.footprint.activations - lean.footprint.activations) // size * widening
        for spec in self.definition.param_specs.values():
            shard = math.prod(spec.shard_shape(self.mesh))
            if spec.dtype.itemsize == 2:  # A float32 copy of each frozen 16-bit weight.
                total += 4 * shard
            if spec.layers and WEIGHT_AXES in spec.mesh_axes and self.mesh.weight_shards > 1:
                one_layer = shard // len(spec.layers)
                # A gather that is widened, and a gradient that is summed whole and then cut.
                total += widening * one_layer * self.mesh.weight_shards
                total += 4 * one_layer * (self.mesh.weight_shards - 1) * spec.trainable
        return total


def temporaries(program: jax.stages.Compiled) -> int:
    analysis = program.memory_analysis()
    assert analysis is not None
    return analysis.temp_size_in_bytes


def training_mesh(config: Config, started: MeshShape, hardware: Hardware) -> MeshShape:
    """Return the mesh that a run would take if its longest text were as long as `config` allows."""
    if config.mesh != AUTO or started.devices == 1:
        return started
    dtype = hardware.compute_type(config.model.dtype)
    model = _model(config, ModelFolder(config.model.name), dtype, tp=1)
    state, longest = state_specs(config.optim, model.trainable), _longest_text(config, model.base)
    return Planner(model, started, hardware, dtype).training_mesh(config.train, longest, state)


def _model(config: Config, base: ModelFolder, dtype: np.dtype, tp: int) -> ModelDefinition:
    objective = make_objective(config.objective)
    names = name_outputs(objective, _label_names(config, base), base)
    return make_model(config, base, objective, names, dtype, tp)


def _longest_text(config: Config, base: ModelFolder) -> int:
    longest = config.data.max_length
    return min(longest, base.spec.context) if base.spec.context_is_hard else longest


def _is_cpu(mesh: Mesh) -> bool:
    return mesh.devices.flat[0].platform == "cpu"


def _label_names(config: Config, base: ModelFolder) -> tuple[str, ...]:
    count = 1 if base.task == "causal" else base.config.num_labels
    return config.data.attributes or tuple(f"label {i}" for i in range(count))


def _texts_in_example(objective: Objective) -> int:
    return 2 if objective.kinds[0] == "preference" else 1


def _stand_in(objective: Objective, label_names: tuple[str, ...], length: int) -> Example:
    """Return an example with every sort of label, which gives a batch its fields."""
    labels, step = np.ones(len(label_names), np.float32), np.ones(1, np.float32)
    known = labels, labels > 0, np.array([length - 1], np.int32), step, step > 0
    texts = []
    for rank in range(_texts_in_example(objective)):
        ids = np.zeros(length, np.int32)
        ids[-1] = rank
        texts.append(Text(ids, 1, *known, rank=rank))
    return Example(tuple(texts))
