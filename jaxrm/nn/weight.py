"""A weight that knows its `ParamSpec`. Models are built empty, and bound to arrays by name."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from jaxrm.parallel.placement import row_major
from jaxrm.parallel.sharding import WEIGHT_AXES, ParamSpec

FLOAT32 = np.dtype("float32")
Module = TypeVar("Module", bound=nnx.Module)


class Weight(nnx.Variable):
    """One array of a model. Only those that train are also an `nnx.Param`."""

    param_spec: ParamSpec
    sums_in_float32: bool
    """Whether the devices that share it add their gradients up in float32, not the compute type."""

    @staticmethod
    def empty(param_spec: ParamSpec) -> "Weight":
        """Return a weight that has a shape and a type, but no array yet."""
        kind = TrainableWeight if param_spec.trainable else Weight
        abstract = jax.ShapeDtypeStruct(param_spec.shape, param_spec.dtype)
        return kind(abstract, param_spec=param_spec, sums_in_float32=False)

    @property
    def is_split(self) -> bool:
        """Whether `WEIGHT_AXES` split it, on the mesh of the program that is being traced."""
        return WEIGHT_AXES in self.param_spec.mesh_axes and lax.axis_size(WEIGHT_AXES) > 1

    def local(self, dtype: DTypeLike) -> jax.Array:
        """Return this device's shard."""
        return self.get_value().astype(dtype)

    def gathered(self, dtype: DTypeLike) -> jax.Array:
        """Return the shard, cast to `dtype` and then all-gathered along `WEIGHT_AXES`."""
        if not self.is_split:
            return self.local(dtype)
        # Counted from the end, because a scan takes the leading axis of layers away.
        axis = self.param_spec.mesh_axes.index(WEIGHT_AXES) - len(self.param_spec.shape)
        # A GPU's collectives want `axis` outermost. Left free, its compiler gets there by keeping
        # a transposed copy of all the layers' gradient accumulator.
        shard = row_major(self.get_value())
        if self.sums_in_float32 and self.param_spec.trainable:
            return _gather_narrow(shard, dtype, axis, self.param_spec.shape[axis])
        return gather_shards(shard.astype(dtype), axis, self.param_spec.shape[axis])


class TrainableWeight(Weight, nnx.Param):
    """A weight that trains, and is held in float32."""


def gather_shards(value: jax.Array, axis: int, size: int) -> jax.Array:
    """Join the shards along `axis`, and cut their padding off."""
    if lax.axis_size(WEIGHT_AXES) == 1:  # A CPU would copy it, and its gradient too.
        return value
    axis %= value.ndim
    value = lax.all_gather(value, WEIGHT_AXES, axis=axis, tiled=True)
    return lax.slice_in_dim(value, 0, size, axis=axis)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _gather_narrow(shard: jax.Array, dtype: DTypeLike, axis: int, size: int) -> jax.Array:
    """Gather a float32 shard as `dtype`, and reduce-scatter its gradient as float32."""
    return gather_shards(shard.astype(dtype), axis, size)


def _scatter_wide(
    dtype: DTypeLike, axis: int, size: int, _: None, gradient: jax.Array
) -> tuple[jax.Array]:
    axis %= gradient.ndim
    padding = [(0, -size % lax.axis_size(WEIGHT_AXES) * (i == axis)) for i in range(gradient.ndim)]
    padded = jnp.pad(gradient.astype(FLOAT32), padding)
    return (lax.psum_scatter(padded, WEIGHT_AXES, scatter_dimension=axis, tiled=True),)


_gather_narrow.defvjp(lambda *arguments: (_gather_narrow(*arguments), None), _scatter_wide)


@dataclasses.dataclass(frozen=True)
class WeightFactory:
    """Makes the weights of one part of a model: float32 if they train, else `frozen_type`."""

    trainable: bool
    frozen_type: np.dtype = FLOAT32
    layers: range | None = None
    quant_type: str = ""
    """If set, projections hold their kernels in four bits."""
    fp8: bool = False
    """Whether projections multiply in FP8, and hold their frozen kernels in it."""
    adapter_ranks: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """The ranks of the frozen adapters, by the projection's path in a layer."""
    lora_ranks: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """The ranks of the LoRA weights that a run trains."""
    lora_trains: bool = False
    first_slices: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The path of the first projection that a file fuses each projection with."""
    group: str = ""
    experts: int = 0
    """If above 0, weights are stacked for so many experts, along the axis after the layers'."""

    def matrix(self, shape: tuple[int, ...], axes: tuple[str | None, ...]) -> Weight:
        return self._make(shape, axes, decays=True)

    def vector(self, size: int, axis: str | None = None) -> Weight:
        """Return a bias or a norm's scale, which neither decays nor is split for storage."""
        return self._make((size,), (None if axis == "embed" else axis,), decays=False)

    def _make(self, shape: tuple[int, ...], axes: tuple[str | None, ...], decays: bool) -> Weight:
        if self.experts:
            shape, axes = (self.experts, *shape), ("experts", *axes)
        if self.layers is not None:
            shape, axes = (len(self.layers), *shape), ("layers", *axes)
        dtype = FLOAT32 if self.trainable else self.frozen_type
        return Weight.empty(
            ParamSpec(shape, axes, dtype, self.trainable, decays, self.layers, self.group)
        )


def weights_of(module: nnx.Module) -> dict[str, Weight]:
    """Return a module's weights by their dotted paths, which are their names in checkpoints."""
    leaves = jax.tree.leaves_with_path(module, is_leaf=_is_weight)
    return {_name(path): weight for path, weight in leaves}


def param_specs_of(module: nnx.Module) -> dict[str, ParamSpec]:
    return {name: weight.param_spec for name, weight in weights_of(module).items()}


def bind(module: Module, arrays: Mapping[str, jax.Array], sums_in_float32: bool = False) -> Module:
    """Return a copy of `module` that holds `arrays`."""
    return jax.tree.map_with_path(
        lambda path, weight: type(weight)(
            arrays[_name(path)], param_spec=weight.param_spec, sums_in_float32=sums_in_float32
        ),
        module,
        is_leaf=_is_weight,
    )


def _is_weight(node: Any) -> bool:
    return isinstance(node, Weight)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
