"""Fill sharded arrays from files, with each process reading only the slices that it holds."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import Mesh

from jaxrm.parallel import hosts
from jaxrm.parallel.sharding import MeshShape, ParamSpec
from jaxrm.parallel.threads import run_ahead

Index = tuple[slice, ...]
"""One slice for each axis, each with a start and a stop."""

Reader = Callable[[Index], np.ndarray]
"""A function that gives any block of one array: a pretrained, saved or newly drawn weight.

Several threads may call it at once.
"""

STAGING_BYTES = 32 << 20
"""A stack of layers larger than this passes through the host a layer at a time."""
READ_AHEAD = 32
"""At most this many times `STAGING_BYTES` are read ahead. A larger piece is read on its own."""
READ_THREADS = min(os.cpu_count() or 1, 8)


def whole(shape: tuple[int, ...]) -> Index:
    """Return the index that covers an array of this shape."""
    return tuple(slice(0, size) for size in shape)


def extent(index: Index) -> tuple[int, ...]:
    """Return the shape of the block at `index`."""
    return tuple(part.stop - part.start for part in index)


def clip(index: Index, shape: tuple[int, ...]) -> Index:
    """Return the part of a shard's index that lies inside the unpadded array."""
    return tuple(slice(*part.indices(size)[:2]) for part, size in zip(index, shape, strict=True))


def row_major(array: jax.Array) -> jax.Array:
    """Inside a program, keep the compiler from holding `array` transposed."""
    return with_layout_constraint(array, Layout(tuple(range(array.ndim))))


def is_read_by_layer(param_spec: ParamSpec) -> bool:
    return param_spec.layers is not None and param_spec.nbytes > STAGING_BYTES


def abstract_all(
    param_specs: Mapping[str, ParamSpec], mesh: Mesh
) -> dict[str, jax.ShapeDtypeStruct]:
    """Return the shapes, types and shardings of the arrays that `place_all` would give."""
    return {name: param_spec.abstract(mesh) for name, param_spec in param_specs.items()}


class Conversion(NamedTuple):
    """This says how the devices make some weights from the one that is read for the first."""

    read_as: np.dtype
    names: tuple[str, ...]
    convert: Callable[[jax.Array], Sequence[jax.Array]]
    """A function of the array, or of some of its layers, with a result for each name."""


def place_all(
    param_specs: Mapping[str, ParamSpec],
    readers: Mapping[str, Reader],
    mesh: Mesh,
    conversions: Iterable[Conversion] = (),
) -> dict[str, jax.Array]:
    """Read each weight into its shards on this process's devices.

    Threads read pieces and copy them to the devices. Only the calling thread runs programs, in an
    order that is the same in every process.
    """
    converted = {one.names[0]: one for one in conversions}
    made = {name for one in converted.values() for name in one.names}
    read = {name: spec for name, spec in param_specs.items() if name not in made} | {
        name: dataclasses.replace(param_specs[name], dtype=one.read_as)
        for name, one in converted.items()
    }
    stacks = {name: spec for name, spec in read.items() if is_read_by_layer(spec)}
    pieces = [
        _Piece(name, None, spec, readers[name]) for name, spec in read.items() if name not in stacks
    ]
    for name, spec in stacks.items():
        pieces += (_Piece(name, layer, spec, readers[name]) for layer in range(spec.shape[0]))
    arrays: dict[str, jax.Array] = {}
    with contextlib.closing(_read_ahead(pieces, mesh)) as placed:
        for source, layer, *_ in pieces:
            # A conversion may need all processes, so each must hear of a failed read before it.
            array = hosts.together(placed.__next__) if converted else next(placed)
            results = {source: array}
            if one := converted.get(source):
                like = tuple(param_specs[name].abstract(mesh) for name in one.names)
                results = dict(zip(one.names, _converter(one.convert, like)(array), strict=True))
            for name, result in results.items():
                if layer is not None:
                    # Stacks are allocated late, so a CPU reuses the memory that staged the tables.
                    if name not in arrays:
                        late = {n: spec for n, spec in param_specs.items() if n not in arrays}
                        arrays |= zeros(abstract_all(late, mesh))
                    result = _set_layer(arrays[name], result, layer)
                # Without the wait, pieces could pile up on the devices.
                arrays[name] = result.block_until_ready()
    return {name: arrays[name] for name in param_specs}


@functools.lru_cache(64)
def _converter(
    convert: Callable[[jax.Array], Sequence[jax.Array]], like: tuple[jax.ShapeDtypeStruct, ...]
) -> Callable[[jax.Array], list[jax.Array]]:
    """Compile a conversion. A result that is less split than its source loses some padding."""

    def run(array: jax.Array) -> list[jax.Array]:
        return [result[whole(a.shape)] for result, a in zip(convert(array), like, strict=True)]

    return jax.jit(run, out_shardings=[a.sharding for a in like])


def zeros(like: Any) -> Any:
    """Return zeros for a tree of `ShapeDtypeStruct`s, made directly on their devices."""
    leaves, structure = jax.tree.flatten(like)
    return jax.tree.unflatten(structure, _zeros_maker(tuple(leaves))())


@functools.lru_cache(16)
def _zeros_maker(like: tuple[jax.ShapeDtypeStruct, ...]) -> Callable[[], list[jax.Array]]:
    shardings = [a.sharding for a in like]
    return jax.jit(lambda: [jnp.zeros(a.shape, a.dtype) for a in like], out_shardings=shardings)


class _Piece(NamedTuple):
    """A piece is read at once: it is a whole array, or one layer of a stack."""

    name: str
    layer: int | None
    whole_spec: ParamSpec
    read_whole: Reader

    @property
    def param_spec(self) -> ParamSpec:
        if self.layer is None:
            return self.whole_spec
        return dataclasses.replace(self.whole_spec, shape=(1, *self.whole_spec.shape[1:]))

    def read(self, index: Index) -> np.ndarray:
        if self.layer is not None:
            index = (slice(self.layer, self.layer + 1), *index[1:])
        return self.read_whole(index)


def _read_ahead(pieces: Iterable[_Piece], mesh: Mesh) -> Generator[jax.Array, None, None]:
    """Yield each piece's array in turn, while threads place the next ones."""

    def size(param_spec: ParamSpec) -> int:
        return math.prod(param_spec.shard_shape(MeshShape.of(mesh))) * param_spec.dtype.itemsize

    jobs = ((functools.partial(_place, piece, mesh), size(piece.param_spec)) for piece in pieces)
    return run_ahead(jobs, READ_THREADS, READ_AHEAD * STAGING_BYTES)


@functools.partial(jax.jit, donate_argnums=0)
def _set_layer(stack: jax.Array, layer: jax.Array, i: int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(stack, layer.astype(stack.dtype), i, axis=0)


def _place(piece: _Piece, mesh: Mesh) -> jax.Array:
    """Copy a piece to the devices. The host holds one of its shards at a time."""
    spec = piece.param_spec
    target = spec.abstract(mesh)
    sharding = target.sharding
    replicas: dict[tuple[range, ...], list[jax.Device]] = {}
    for device, index in sharding.addressable_devices_indices_map(target.shape).items():
        inside = tuple(range(part.start, part.stop) for part in clip(index, spec.shape))
        replicas.setdefault(inside, []).append(device)

    shards = []
    for inside, devices in replicas.items():
        index = tuple(slice(part.start, part.stop) for part in inside)
        if target.shape == spec.shape:
            block = np.asarray(piece.read(index)).reshape(extent(index))
            # A layer is widened by `_set_layer`, which halves what the host writes and sends.
            if piece.layer is None or block.itemsize >= spec.dtype.itemsize:
                block = block.astype(spec.dtype, copy=False)
        else:
            block = _padded(piece.read, index, sharding.shard_shape(target.shape), spec.dtype)
        # A copy for each device: on a CPU, replicas would otherwise share one buffer.
        shards += [jax.device_put(block, device, may_alias=False) for device in devices]
        jax.block_until_ready(shards)
        del block  # Before the next is read.
    return jax.make_array_from_single_device_arrays(target.shape, sharding, shards)


def _padded(read: Reader, index: Index, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Read the block at `index`, and pad it with zeros to `shape`."""
    if extent(index) == shape:
        return np.asarray(read(index), dtype).reshape(shape)
    block = np.zeros(shape, dtype)
    if all(extent(index)):
        block[whole(extent(index))] = read(index)
    return block
