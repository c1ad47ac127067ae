"""Orbax's arrays, a block at a time through TensorStore, and the checksum that guards each."""

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
import tensorstore as ts
from etils import epath

from jaxrm.json_files import LATER_VERSIONS, DamagedFile, write_json
from jaxrm.parallel.placement import STAGING_BYTES, Index, Reader, clip
from jaxrm.parallel.sharding import MeshShape, Slot
from jaxrm.storage import buckets, files
from jaxrm.storage.paths import has_scheme

STATE_FILE = "state.json"
CHUNK_BYTES = 16 << 20
BLOCK_BYTES = 32 << 20
VERSION = LATER_VERSIONS[STATE_FILE]
_PLACE_FACTOR, _MIX_FACTOR = 0x9E3779B1, 0x85EBCA6B


def open_array(path: epath.Path | ts.KvStore, spec: Any = (), **options: Any) -> ts.TensorStore:
    usual = {
        "driver": "zarr",
        # Zeros are stored too, so that a missing chunk is an error rather than zeros.
        "store_data_equal_to_fill_value": True,
        "fill_missing_data_reads": False,
    }
    if isinstance(path, ts.KvStore):
        return ts.open(usual | dict(spec), kvstore=path, **options).result()
    on_disk = {"kvstore": {"driver": "file", "path": str(path)}}
    return ts.open(usual | on_disk | dict(spec), **options).result()


def write_part(
    path: epath.Path, slot: Slot, chunk: Sequence[int], index: Index, values: np.ndarray
) -> None:
    """Whole chunks of an array, as Orbax would write them, on a disk or in a bucket.

    TensorStore encodes a block at a time into memory, from where they are sent.
    """
    if not has_scheme(path):
        path.mkdir(parents=True, exist_ok=True)
    spec = {"metadata": {"shape": slot.shape, "chunks": chunk, "compressor": None}}
    for block in blocks(values.shape, chunk):
        memory = _in_memory({})
        store = open_array(memory, spec, dtype=values.dtype, create=True)
        place: Any = tuple(
            slice(part.start + inside.start, part.start + inside.stop)
            for part, inside in zip(index, block, strict=True)
        )
        store[place].write(values[block]).result()
        is_first = not any(part.start for part in place)
        for key in memory.list().result():
            if key != b".zarray" or is_first:
                files.replace(path / key.decode(), memory[key])


def write_names(checkpoint: epath.Path, groups: Mapping[str, Collection[str]]) -> None:
    """The list of each group's arrays, by which Orbax finds them. Orbax does not document it."""
    value = {"value_type": "np.ndarray", "skip_deserialize": False}
    for group, names in groups.items():
        tree = {
            str((name,)): {"key_metadata": [{"key": name, "key_type": 2}], "value_metadata": value}
            for name in names
        }
        if tree:
            content = {"tree_metadata": tree, "use_ocdbt": False, "use_zarr3": False}
            write_json(checkpoint / group / "_METADATA", content)


class _DiskArray:
    def __init__(self, place: epath.Path | ts.KvStore, slot: Slot, driver: str) -> None:
        self._store = open_array(place, {"driver": driver}, shape=slot.shape, read=True)
        self.chunk = cast(tuple[int, ...], self._store.chunk_layout.read_chunk.shape or ())

    def read(self, index: Index) -> np.ndarray:
        return self._store[index].read().result()


class _BucketArray(_DiskArray):
    """Fetches the chunks of each block into memory, so that TensorStore needs no credentials."""

    def __init__(self, path: epath.Path, slot: Slot, driver: str) -> None:
        self._path, self._slot, self._driver = path, slot, driver
        key = "zarr.json" if driver == "zarr3" else ".zarray"
        self._metadata = {key: buckets.read(path / key)}
        super().__init__(_in_memory(self._metadata), slot, driver)

    def read(self, index: Index) -> np.ndarray:
        parts = zip(clip(index, self._slot.shape), self.chunk, strict=True)
        grid = itertools.product(*(range(s.start // n, -(-s.stop // n)) for s, n in parts))
        prefix = ["c"] * (self._driver == "zarr3")
        keys = [".".join([*prefix, *map(str, place)]) or "0" for place in grid]
        chunks = buckets.each(lambda key: buckets.read(self._path / key), keys)
        memory = _in_memory(self._metadata | dict(zip(keys, chunks, strict=True)))
        return _DiskArray(memory, self._slot, self._driver).read(index)


def _in_memory(objects: dict[str, bytes | None]) -> ts.KvStore:
    memory = ts.KvStore.open("memory://").result()
    for key, content in objects.items():
        memory.write(key, content).result()
    return memory


def array_reader(path: epath.Path, slot: Slot, version: int, expected: int | None = None) -> Reader:
    """With an `expected` checksum, the first read passes over the whole array to compare it."""

    stored = _BucketArray if has_scheme(path) else _DiskArray

    @functools.cache
    def opened() -> _DiskArray:
        array = stored(path, slot, "zarr3" if version == 1 else "zarr")
        if expected is not None:
            found = 0
            for index in blocks(slot.shape, array.chunk):
                corner = [part.start for part in index]
                found += int(checksum(array.read(index), corner, slot.shape, version))
            require_sum(path, found, expected)
        return array

    def read(index: Index) -> np.ndarray:
        try:
            return opened().read(index).astype(slot.dtype, copy=False)
        except ValueError as error:
            raise DamagedFile(f"{path} is damaged: {brief(error)}.") from None

    return read


def checksum(
    block: Any, corner: Sequence[Any], shape: Sequence[int], version: int = VERSION
) -> Any:
    """The share of a block at `corner`, in NumPy or JAX. An array's is the shares' wrapping sum.

    So it is the same however the array is split. Format 2 adds up the values' bits as float32.
    Since then, they are first mixed with their places, so that values that have moved show too.
    """
    bits = block.astype("float32").reshape(block.shape or (1,)).view("uint32")
    if version > 2:
        places: Any = 0
        for axis, size in enumerate(block.shape):
            along = np.arange(size, dtype="uint32").reshape(-1, *[1] * (block.ndim - axis - 1))
            stride = np.uint32(math.prod(shape[axis + 1 :]) * _PLACE_FACTOR % 2**32)
            places = places + (along + corner[axis]) * stride
        # Each of these steps can be undone, so one changed value always changes the sum.
        bits += places
        bits ^= bits >> 16
        bits *= np.uint32(_MIX_FACTOR)
        bits ^= bits >> 15
    return bits.sum(dtype="uint32")


def require_sum(path: epath.Path, found: int, expected: int) -> None:
    if found % 2**32 != expected:
        raise DamagedFile(f"{path} is damaged: its checksum has changed.")


def blocks(shape: Sequence[int], chunk: Sequence[int]) -> Iterator[Index]:
    """Cover an array with groups of its chunks."""
    block = list(chunk)
    for axis in reversed(range(len(shape))):
        room = max(BLOCK_BYTES // (4 * math.prod(block)), 1)
        block[axis] *= min(room, math.ceil(shape[axis] / chunk[axis]))
    for corner in itertools.product(*map(range, itertools.repeat(0), shape, block)):
        yield clip(tuple(slice(a, a + n) for a, n in zip(corner, block, strict=True)), tuple(shape))


def chunk_shape(slot: Slot, mesh: MeshShape) -> list[int]:
    """Chunks that lie within shards, so that no process reads another's bytes."""
    chunk = list(slot.shard_shape(mesh))
    if len(chunk) > 2 and slot.nbytes > STAGING_BYTES:
        chunk[0] = 1
    for axis, size in enumerate(chunk):
        parts = math.ceil(4 * math.prod(chunk) / CHUNK_BYTES)
        if size < slot.shape[axis]:
            # Only a divisor will do. Where none is near, the next axis takes the rest of the cut.
            near = (*range(parts, 4 * parts), *range(parts, 0, -1))
            parts = next(n for n in near if size % n == 0)
        chunk[axis] = math.ceil(size / parts)
    return chunk


def brief(error: BaseException) -> str:
    """An error's message without the source locations and specs that TensorStore appends."""
    return str(error).split(" [source locations")[0].split(" [tensorstore_spec")[0].rstrip(". ")
