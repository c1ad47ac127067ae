"""Fill sharded arrays from files, with each process reading only the slices that it holds."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import Mesh

from jaxrm.parallel.sharding import Slot

Index = tuple[slice, ...]
"""One slice for each axis, each with a start and a stop."""

Reader = Callable[[Index], np.ndarray]
"""Gives any block of one array: a pretrained tensor, a checkpoint's, or a new weight's."""

STAGING_BYTES = 32 << 20
"""A stack of layers larger than this passes through the host a layer at a time."""


def whole(shape: tuple[int, ...]) -> Index:
    return tuple(slice(0, size) for size in shape)


def extent(index: Index) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in index)


def clip(index: Index, shape: tuple[int, ...]) -> Index:
    """The part of a shard's index that lies inside the unpadded array."""
    return tuple(slice(*part.indices(size)[:2]) for part, size in zip(index, shape, strict=True))


def row_major(array: jax.Array) -> jax.Array:
    """Inside a program, keeps the compiler from holding `array` transposed."""
    return with_layout_constraint(array, Layout(tuple(range(array.ndim))))


def abstract_all(slots: Mapping[str, Slot], mesh: Mesh) -> dict[str, jax.ShapeDtypeStruct]:
    """Return the shapes, types and shardings of the arrays that `place_all` would give."""
    return {name: slot.abstract(mesh) for name, slot in slots.items()}


def place_all(
    slots: Mapping[str, Slot], readers: Mapping[str, Reader], mesh: Mesh
) -> dict[str, jax.Array]:
    return {name: place(slot, readers[name], mesh) for name, slot in slots.items()}


def place(slot: Slot, read: Reader, mesh: Mesh) -> jax.Array:
    if slot.layers is None or slot.nbytes <= STAGING_BYTES:
        return _place_at_once(slot, read, mesh)
    stack = zeros(slot.abstract(mesh))
    one_layer = dataclasses.replace(slot, shape=(1, *slot.shape[1:]))
    for i in range(slot.shape[0]):
        layer = _place_at_once(one_layer, functools.partial(_read_layer, read, i), mesh)
        stack = _set_layer(stack, layer, i).block_until_ready()
    return stack


def zeros(like: Any) -> Any:
    """Arrays for a tree of `ShapeDtypeStruct`s, made on their devices."""
    leaves, structure = jax.tree.flatten(like)
    return jax.tree.unflatten(structure, _zeros_maker(tuple(leaves))())


@functools.lru_cache(16)
def _zeros_maker(like: tuple[jax.ShapeDtypeStruct, ...]) -> Callable[[], list[jax.Array]]:
    shardings = [a.sharding for a in like]
    return jax.jit(lambda: [jnp.zeros(a.shape, a.dtype) for a in like], out_shardings=shardings)


def _read_layer(read: Reader, layer: int, index: Index) -> np.ndarray:
    return read((slice(layer, layer + 1), *index[1:]))


@functools.partial(jax.jit, donate_argnums=0)
def _set_layer(stack: jax.Array, layer: jax.Array, i: int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(stack, layer, i, axis=0)


def _place_at_once(slot: Slot, read: Reader, mesh: Mesh) -> jax.Array:
    target = slot.abstract(mesh)
    sharding = target.sharding
    replicas: dict[tuple[range, ...], list[jax.Device]] = {}
    for device, index in sharding.addressable_devices_indices_map(target.shape).items():
        inside = tuple(range(part.start, part.stop) for part in clip(index, slot.shape))
        replicas.setdefault(inside, []).append(device)

    shards = []
    for inside, devices in replicas.items():
        index = tuple(slice(part.start, part.stop) for part in inside)
        block = _padded(read, index, sharding.shard_shape(target.shape), slot.dtype)
        # A copy for each device: on a CPU, replicas would otherwise share one buffer.
        shards += [jax.device_put(block, d, may_alias=False).block_until_ready() for d in devices]
        del block  # Before the next is read.
    return jax.make_array_from_single_device_arrays(target.shape, sharding, shards)


def _padded(read: Reader, index: Index, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if extent(index) == shape:
        return np.asarray(read(index), dtype).reshape(shape)
    block = np.zeros(shape, dtype)
    if all(extent(index)):
        block[whole(extent(index))] = read(index)
    return block
