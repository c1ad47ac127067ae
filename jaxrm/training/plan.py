"""What a run would hold on each device, from its config and the model's `config.json` alone."""

import dataclasses
import functools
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
from jaxrm.planning.backends import choose_backends
from jaxrm.planning.memory import USABLE, narrowest_mesh
from jaxrm.planning.sizes import LengthStats
from jaxrm.training import memory
from jaxrm.training.step import Stepper

MOST_DEVICES = 1024


@dataclasses.dataclass(frozen=True)
class Plan:
    """The choices that training would make if every text were as long as the config allows."""

    config: Config
    model: ModelDefinition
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
        mesh.check_cp(model.spec.tp_sizes)
        dtype = hardware.compute_type(config.model.dtype)
        longest = _longest_text(config, model.base)
        example = longest * _texts_in_example(make_objective(config.objective))
        step = example * config.train.batch_size
        stats = LengthStats(longest, example, step, steps=config.train.max_steps or math.inf)
        paths = choose_backends(model, hardware, dtype)
        fit = functools.partial(
            memory.fit_training, model, mesh, hardware, paths, stats=stats, optim=config.optim
        )
        try:
            execution, found = fit(config.train)
        except UserError:
            least = round_up(longest, ROW_MULTIPLE)
            execution, found = fit(dataclasses.replace(config.train, micro_batch_tokens=least))
        return cls(config, model, mesh, hardware, execution, found[0])

    @property
    def footprint(self) -> memory.Footprint:
        return memory.footprint(
            self.model, self.mesh, self.execution, self.shape.tokens, self.config.optim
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
        """cuDNN compiles only beside a device. The portable path can take its rows too."""
        if self.execution.attention != "cudnn":
            return self
        execution = dataclasses.replace(self.execution, attention="portable")
        return dataclasses.replace(self, execution=execution)

    def on(self, mesh: MeshShape) -> "Plan":
        if mesh.tp == self.mesh.tp:  # No other axis changes the model's slots.
            return self._fitted(self.config, self.model, mesh, self.hardware)
        return Plan.make(self.config, mesh, self.hardware, self.model.base)

    def meshes_that_fit(self, devices: int) -> list["Plan"]:
        """Those with the least `tp`, and then the least `fsdp`, first: they communicate least.

        Each has the least `cp` with which any mesh of its `tp`, or of a smaller one, fits.
        """
        tp_sizes, enough_cp = self.model.spec.tp_sizes, devices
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
        """On the first larger power of two at which some mesh fits."""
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
                plan = Plan.make(config, self.mesh, self.hardware, self.model.base)
            except UserError:  # They don't go with this config's other settings.
                continue
            if plan.fits:
                found.append((changes, plan))
        return found

    def lower(self, mesh: Mesh) -> jax.stages.Lowered:
        """The program that adds a micro-batch's gradient. No array is allocated."""
        execution, objective = self.execution, make_objective(self.config.objective)
        if _is_cpu(mesh):
            execution = Execution(execution.dtype, remat=execution.remat)
        forward = ShardedForward(self.model.network, mesh, execution, [self.shape])
        stepper = Stepper(forward, objective, self.config.optim)
        item = objective.readouts(_stand_in(objective, _label_names(self.config, self.model.base)))
        if self.config.model.head_dropout:
            item = dataclasses.replace(item, dropout_seed=(0,))
        if extension := self.model.extension:
            side_input = extension.stand_in(self.config.data.max_document_length)
            item = dataclasses.replace(item, side_input=side_input)
        return stepper.lower(stepper.abstract_batch(forward.pack([item]), 0))

    def corrected(self, reported: int, mesh: Mesh) -> int:
        """The `temporaries` of the step as compiled for `mesh`, on the hardware of the plan."""
        if not _is_cpu(mesh) or self.hardware.platform == "cpu":
            return reported
        scanned = dataclasses.replace(self.execution, unrolled=False)  # As a CPU compiles it.
        lean = dataclasses.replace(self, execution=scanned).footprint.activations
        return max(reported - self._inflation(), 0) + self.footprint.activations - lean

    def _inflation(self) -> int:
        """What the CPU's compiler holds and an accelerator's does not."""
        size, widening = self.execution.dtype.itemsize, 4 - self.execution.dtype.itemsize
        full_remat = dataclasses.replace(self.execution, remat="full")
        lean = dataclasses.replace(self, execution=full_remat)
        # What remat keeps for the backward pass is kept in float32.
        total = (self.footprint.activations - lean.footprint.activations) // size * widening
        for param_spec in self.model.param_specs.values():
            shard = math.prod(param_spec.shard_shape(self.mesh))
            if param_spec.dtype.itemsize == 2:  # A float32 copy of each frozen 16-bit weight.
                total += 4 * shard
            if (
                param_spec.layers
                and WEIGHT_AXES in param_spec.mesh_axes
                and self.mesh.weight_shards > 1
            ):
                one_layer = shard // len(param_spec.layers)
                # A gather that is widened, and a gradient that is summed whole and then cut.
                total += widening * one_layer * self.mesh.weight_shards
                total += 4 * one_layer * (self.mesh.weight_shards - 1) * param_spec.trainable
        return total


def temporaries(program: jax.stages.Compiled) -> int:
    analysis = program.memory_analysis()
    assert analysis is not None
    return analysis.temp_size_in_bytes


def with_room(config: Config, model: ModelDefinition, mesh: Mesh, longest: int) -> Mesh:
    """`training_mesh`, for data whose longest text is known."""
    started = MeshShape.of(mesh)
    shape = training_mesh(config, started, Hardware.of(mesh), longest, model)
    return mesh if shape == started else shape.build(list(mesh.devices.flat))


def training_mesh(
    config: Config,
    started: MeshShape,
    hardware: Hardware,
    longest: int | None = None,
    model: ModelDefinition | None = None,
) -> MeshShape:
    """`started`, unless no mesh was named and the run needs `cp`, or `fsdp` over several hosts.

    By default, the `longest` text is as long as the config allows.
    """
    if config.mesh != AUTO or started.devices == 1:
        return started
    dtype = hardware.compute_type(config.model.dtype)
    model = model or _model(config, ModelFolder(config.model.name), dtype, tp=1)
    remat = "full" if config.train.remat == "auto" else config.train.remat
    leanest = dataclasses.replace(choose_backends(model, hardware, dtype), remat=remat)

    def fits(mesh: MeshShape, tokens: int) -> bool:
        need = memory.footprint(model, mesh, leanest, tokens, config.optim)
        return need.total <= hardware.memory * USABLE

    longest = round_up(longest or _longest_text(config, model.base), ROW_MULTIPLE)
    tokens = config.train.micro_batch_tokens or 0
    return narrowest_mesh(model, started.devices, fits, longest, tokens, started.weight_shards)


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


def _stand_in(objective: Objective, label_names: tuple[str, ...]) -> Example:
    """A record with every sort of label. It gives a batch its fields, and `shape` its size."""
    labels, step = np.ones(len(label_names), np.float32), np.ones(1, np.float32)
    known = labels, labels > 0, np.array([2], np.int32), step, step > 0
    ranks = range(_texts_in_example(objective))
    return Example(tuple(Text(np.array([0, 0, r], np.int32), 1, *known, rank=r) for r in ranks))
