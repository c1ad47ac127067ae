"""Decide how a model runs: its backends, its remat policy and its batch shapes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from jax.sharding import Mesh

from jaxrm.config.run import TrainConfig
from jaxrm.forest.rows import BatchShape
from jaxrm.forest.shapes import fitted_shapes
from jaxrm.hf.definition import ModelDefinition
from jaxrm.models.forward import ShardedForward
from jaxrm.nn.stack import Execution
from jaxrm.parallel.runtime import Hardware
from jaxrm.parallel.sharding import MeshShape
from jaxrm.planning import memory, sizes, training
from jaxrm.planning.backends import agreed_backends, checked_backends, choose_backends
from jaxrm.planning.sizes import LengthStats
from jaxrm.planning.training import ParamSpecs

TreeSizes = Callable[[Sequence[BatchShape]], list[list[int]]]
"""Gives the sizes of the trees of some steps, if they are packed in these shapes."""


@dataclasses.dataclass(eq=False)
class Planner:
    """Plans the passes of one model on one mesh. It holds no weights.

    Without `devices` it plans for hardware that is not here, and so checks no kernel.
    """

    definition: ModelDefinition
    shape: MeshShape
    hardware: Hardware
    dtype: np.dtype
    devices: Mesh | None = None

    def __post_init__(self) -> None:
        self.shape.check_cp(self.definition.spec.tp_sizes)
        self._has_agreed = False
        self._scoring_passes: dict[tuple[BatchShape, ...], ShardedForward] = {}

    @classmethod
    def on(cls, mesh: Mesh, definition: ModelDefinition, dtype: np.dtype) -> Self:
        """Return the planner for devices that are here."""
        return cls(definition, MeshShape.of(mesh), Hardware.of(mesh), dtype, mesh)

    @property
    def mesh(self) -> Mesh:
        assert self.devices is not None
        return self.devices

    def rearranged(self, shape: MeshShape) -> Self:
        """Return the planner for the same devices in another shape, or itself for its own."""
        if shape == self.shape:
            return self
        devices = self.devices and shape.build(list(self.devices.devices.flat))
        return dataclasses.replace(self, shape=shape, devices=devices)

    @functools.cached_property
    def backends(self) -> Execution:
        """The fastest backends that pass their checks in this process."""
        if self.devices is None:
            return choose_backends(self.definition, self.hardware, self.dtype)
        return checked_backends(self.definition, self.devices, self.hardware, self.dtype)

    def agree_on_backends(self) -> None:
        """Give up the backends that another process can't use. Every process calls this."""
        if not self._has_agreed:
            self.backends, self._has_agreed = agreed_backends(self.backends), True

    def scoring_mesh(self, longest: int, models: int = 1) -> MeshShape:
        """Return the mesh that moves the fewest weights, with room for so many `models`."""
        share = dataclasses.replace(self.hardware, memory=self.hardware.memory // models)
        return memory.scoring_mesh(self.definition, self.shape.devices, share, self.dtype, longest)

    def generating_mesh(self) -> MeshShape:
        devices = self.shape.devices
        return memory.generating_mesh(self.definition, devices, self.hardware, self.dtype)

    def training_mesh(self, config: TrainConfig, longest: int, state: ParamSpecs) -> MeshShape:
        """Return the mesh for a run that names none. `state` is that of its optimizer."""
        if self.shape.devices == 1:
            return self.shape
        unchecked = choose_backends(self.definition, self.hardware, self.dtype)
        return training.training_mesh(
            self.definition, self.shape, self.hardware, unchecked, config, longest, state
        )

    def scoring_pass(
        self, longest: int, ladder: sizes.Ladder = sizes.SCORING, usual: int = 0
    ) -> ShardedForward:
        """Return the forward pass for texts of up to `longest` tokens.

        Lengths come in a few classes, each of which compiles once. `usual` is the data's
        `sizes.short_example`, if that is known. Every process calls this.
        """
        self.agree_on_backends()
        on_cpu = self.hardware.platform == "cpu"
        most = sizes.most_tokens(self.definition, self.hardware)
        row = sizes.row_class(max(longest, most if on_cpu else sizes.SHORTEST_FUSED_ROW))
        if on_cpu and ladder.fits_rows and longest > most:
            row = sizes.fitted_row(longest)
        stats = LengthStats(row, row, most, usual and min(sizes.row_class(usual), row))
        shapes = sizes.shapes_for(self.backends, max(most, row), stats, ladder.fractions, most)
        key = tuple(shapes if on_cpu else sizes.with_short_rows(shapes, ladder))
        if key not in self._scoring_passes:
            network = self.definition.network
            self._scoring_passes[key] = ShardedForward(network, self.mesh, self.backends, key)
        return self._scoring_passes[key]

    def fit_training(
        self, stats: LengthStats, config: TrainConfig, state: ParamSpecs
    ) -> tuple[Execution, list[BatchShape]]:
        """Return the fastest execution that fits in memory, and the micro-batches' shapes."""
        return training.fit_training(
            self.definition, self.shape, self.hardware, self.backends, config, stats, state
        )

    def training_pass(
        self,
        stats: LengthStats,
        config: TrainConfig,
        state: ParamSpecs,
        share_prefixes: bool = True,
        tree_sizes: TreeSizes | None = None,
    ) -> ShardedForward:
        """Return the pass of `fit_training`. On an accelerator, `tree_sizes` refines its shapes."""
        execution, shapes = self.fit_training(stats, config, state)
        if tree_sizes and self.hardware.platform != "cpu":
            least = max(stats.longest_text, config.micro_batch_tokens or 0)
            shapes = fitted_shapes(tree_sizes(shapes), shapes, self.shape.data_shards, least)
        return ShardedForward(self.definition.network, self.mesh, execution, shapes, share_prefixes)

    def padded_execution(self, tokens: int) -> Execution:
        """Return the execution for a user's own loop, with so many tokens on each data shard.

        The loop's optimizer is unknown, so room is left for AdamW's two moments.
        """
        trainable = self.definition.trainable.items()
        state = {f"{name}.{moment}": spec for name, spec in trainable for moment in ("mu", "nu")}
        config = TrainConfig(micro_batch_tokens=tokens, unroll="never")
        return self.fit_training(LengthStats(tokens, tokens, tokens), config, state)[0]
