"""A checkpoint's arrays on disk: one Zarr 3 array each, unpadded, with a checksum on each chunk."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tensorstore as ts

from jaxrm.json_files import DamagedFile
from jaxrm.parallel.placement import STAGING_BYTES, Index, Reader, clip, extent, whole

STATE_FILE = "state.json"
CHUNK_BYTES = 16 << 20

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Outgoing:
    """The pieces of one array that this process writes. Each is a whole number of chunks."""

    shape: Shape
    dtype: np.dtype
    chunk: Shape
    pieces: Iterable[tuple[Index, np.ndarray]]


def snapshot(arrays: Mapping[str, tuple[jax.Array, Shape]]) -> dict[str, Outgoing]:
    """Copies on the host of each shard's first replica, so the arrays can be donated at once."""
    firsts = {
        name: [shard for shard in array.addressable_shards if shard.replica_id == 0]
        for name, (array, _) in arrays.items()
    }
    for shard in (shard for shards in firsts.values() for shard in shards):
        shard.data.copy_to_host_async()

    def outgoing(array: jax.Array, shape: Shape, shards: list[jax.Shard]) -> Outgoing:
        pieces = []
        for shard in shards:
            if all(extent(index := clip(shard.index, shape))):
                block = np.asarray(shard.data)[whole(extent(index))]
                pieces.append((index, block.copy() if shard.device.platform == "cpu" else block))
        chunk = chunk_shape(shape, array.sharding.shard_shape(array.shape), array.dtype)
        return Outgoing(shape, array.dtype, chunk, pieces)

    return {name: outgoing(*arrays[name], shards) for name, shards in firsts.items()}


def chunk_shape(shape: Shape, shard: Shape, dtype: np.dtype) -> Shape:
    """Chunks that lie within shards, so that no two processes write to the same file."""
    chunk = list(shard)
    if len(shape) > 2 and math.prod(shape) * dtype.itemsize > STAGING_BYTES:
        chunk[0] = 1  # A large stack is read a layer at a time, and a chunk can't be read in part.
    for axis, size in enumerate(chunk):
        parts = math.ceil(math.prod(chunk) * dtype.itemsize / CHUNK_BYTES)
        if shard[axis] < shape[axis]:
            # Only a divisor will do. Where none is near, the next axis takes the rest of the cut.
            near = (*range(parts, 4 * parts), *range(parts, 0, -1))
            parts = next(n for n in near if size % n == 0)
        chunk[axis] = math.ceil(size / parts)
    return tuple(chunk)


def write_array(path: Path, array: Outgoing, describe: bool = True) -> None:
    """Of the processes that write one array, one is to `describe` it in `zarr.json`."""
    metadata = {
        "shape": array.shape,
        "data_type": array.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": array.chunk}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
    }
    spec = _spec(path) | {"metadata": metadata}
    store = ts.open(spec, open=True, create=describe, assume_metadata=not describe).result()
    for index, block in array.pieces:
        store[index].write(block, can_reference_source_data_indefinitely=True).result()


def array_reader(path: Path, shape: Shape) -> Reader:
    def read(index: Index) -> np.ndarray:
        try:
            store = ts.open(_spec(path), shape=shape, read=True).result()
            return store[index].read().result()
        except ValueError as error:
            raise DamagedFile(f"{path} is damaged: {brief(error)}.") from None

    return read


def brief(error: BaseException) -> str:
    """An error's message without the source locations and specs that TensorStore appends."""
    return str(error).split(" [source locations")[0].split(" [tensorstore_spec")[0].rstrip(". ")


def _spec(path: Path) -> dict[str, Any]:
    return {
        "driver": "zarr3",
        "kvstore": {"driver": "file", "path": str(path)},
        # Zeros are stored too, so that a missing chunk is an error rather than zeros.
        "store_data_equal_to_fill_value": True,
        "fill_missing_data_reads": False,
    }
