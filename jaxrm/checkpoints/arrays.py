"""Orbax's arrays, a block at a time through TensorStore, and the checksum that guards each."""

import contextlib
import functools
import math
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, cast

import numpy as np
import tensorstore as ts
from etils import epath

from jaxrm.json_files import LATER_VERSIONS, DamagedFile, write_json
from jaxrm.parallel.blocks import cells, copy_overlap, tiles
from jaxrm.parallel.placement import STAGING_BYTES, Index, Reader, clip, extent, whole
from jaxrm.parallel.sharding import MeshShape, ParamSpec
from jaxrm.storage import buckets, files
from jaxrm.storage.paths import has_scheme

STATE_FILE = "state.json"
CHUNK_BYTES = 16 << 20
BLOCK_BYTES = 32 << 20
VERSION = LATER_VERSIONS[STATE_FILE]
_TILE_VALUES = 1 << 18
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
    path: epath.Path, param_spec: ParamSpec, chunk: Sequence[int], index: Index, values: np.ndarray
) -> None:
    """Whole chunks of an array, as Orbax would write them, on a disk or in a bucket.

    TensorStore encodes a block at a time into memory, from where they are sent.
    """
    if not has_scheme(path):
        path.mkdir(parents=True, exist_ok=True)
    spec = {"metadata": {"shape": param_spec.shape, "chunks": chunk, "compressor": None}}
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
    def __init__(self, place: epath.Path | ts.KvStore, param_spec: ParamSpec, driver: str) -> None:
        self._store = open_array(place, {"driver": driver}, shape=param_spec.shape, read=True)
        self.chunk = cast(tuple[int, ...], self._store.chunk_layout.read_chunk.shape or ())

    def read_chunk(self, index: Index) -> np.ndarray:
        return self._store[index].read().result()


class _BucketArray(_DiskArray):
    """Fetches a chunk into memory, so that TensorStore needs no credentials."""

    def __init__(self, path: epath.Path, param_spec: ParamSpec, driver: str) -> None:
        self._path, self._slot, self._driver = path, param_spec, driver
        key = "zarr.json" if driver == "zarr3" else ".zarray"
        self._metadata = {key: buckets.read(path / key)}
        super().__init__(_in_memory(self._metadata), param_spec, driver)

    def read_chunk(self, index: Index) -> np.ndarray:
        place = (str(part.start // n) for part, n in zip(index, self.chunk, strict=True))
        key = ".".join([*["c"] * (self._driver == "zarr3"), *place]) or "0"
        memory = _in_memory(self._metadata | {key: buckets.read(self._path / key)})
        return _DiskArray(memory, self._slot, self._driver).read_chunk(index)


def _in_memory(objects: dict[str, bytes | None]) -> ts.KvStore:
    memory = ts.KvStore.open("memory://").result()
    for key, content in objects.items():
        memory.write(key, content).result()
    return memory


class _StoredArray:
    """A `CheckedReader` of one array. It sums each chunk when it first reads it.

    Several threads may call it at once.
    """

    def __init__(
        self, path: epath.Path, param_spec: ParamSpec, version: int, expected: int | None
    ) -> None:
        self._path, self._slot, self._version, self._expected = path, param_spec, version, expected
        stored = _BucketArray if has_scheme(path) else _DiskArray
        driver = "zarr3" if version == 1 else "zarr"
        self._opened = functools.cache(functools.partial(stored, path, param_spec, driver))
        self._shares: dict[tuple[int, ...], int] = {}
        self._checking, self._is_checked = threading.Lock(), expected is None

    def __call__(self, index: Index) -> np.ndarray:
        block = self.read_unchecked(index)
        self.check()
        return block

    def read_unchecked(self, index: Index) -> np.ndarray:
        index = clip(index, self._slot.shape)
        with self._explaining():
            if (chunks := self._chunks(index)) == [index]:
                return self._read_chunk(index).astype(self._slot.dtype, copy=False)
            block = np.empty(extent(index), self._slot.dtype)
            buckets.each(lambda c: copy_overlap(self._read_chunk(c), c, block, index), chunks)
        return block

    def check(self) -> None:
        with self._checking, self._explaining():
            if self._is_checked:
                return
            unread = [c for c in self._chunks(whole(self._slot.shape)) if self._lacks_share(c)]
            buckets.each(lambda chunk: self._read_chunk(chunk).size, unread)
            require_sum(self._path, sum(self._shares.values()), cast(int, self._expected))
            self._is_checked = True

    def _chunks(self, index: Index) -> list[Index]:
        return list(cells(index, self._opened().chunk, self._slot.shape))

    def _lacks_share(self, chunk: Index) -> bool:
        return self._expected is not None and _corner(chunk) not in self._shares

    def _read_chunk(self, chunk: Index) -> np.ndarray:
        values = self._opened().read_chunk(chunk)
        if self._lacks_share(chunk):
            corner = _corner(chunk)
            self._shares[corner] = checksum(values, corner, self._slot.shape, self._version)
        return values

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise DamagedFile(f"{self._path} is damaged: {brief(error)}.") from None


def array_reader(
    path: epath.Path, param_spec: ParamSpec, version: int, expected: int | None = None
) -> Reader:
    """With an `expected` checksum, the first read passes over the whole array to compare it."""
    return _StoredArray(path, param_spec, version, expected)


def _corner(index: Index) -> tuple[int, ...]:
    return tuple(part.start for part in index)


def checksum(
    block: np.ndarray, corner: Sequence[int], shape: Sequence[int], version: int = VERSION
) -> int:
    """Return the share of a block at `corner`. An array's checksum is the shares' wrapping sum.

    So it is the same however the array is split. It is taken in tiles that fit a core's cache.
    """
    total = 0
    for tile in tiles(block.shape, _TILE_VALUES):
        start = [outer + inner for outer, inner in zip(corner, _corner(tile), strict=True)]
        total += int(mixed_bits(np, block[tile], start, shape, version).sum(dtype="uint32"))
    return total % 2**32


def mixed_bits(
    xp: ModuleType, block: Any, corner: Sequence[int], shape: Sequence[int], version: int
) -> Any:
    """Return the terms of a block's checksum, computed with `numpy` or `jax.numpy` as `xp`.

    In format 2 they are the values' bits as float32. Since then, those are mixed with their
    places, so that values that have moved show too.
    """
    bits = block.astype("float32").reshape(block.shape or (1,)).view("uint32")
    if version > 2:
        places: Any = 0
        for axis, size in enumerate(block.shape):
            along = xp.arange(size, dtype="uint32").reshape(-1, *[1] * (block.ndim - axis - 1))
            stride = np.uint32(math.prod(shape[axis + 1 :]) * _PLACE_FACTOR % 2**32)
            places = places + (along + corner[axis]) * stride
        # Each of these steps can be undone, so one changed value always changes the sum.
        bits += places
        bits ^= bits >> 16
        bits *= np.uint32(_MIX_FACTOR)
        bits ^= bits >> 15
    return bits


def require_sum(path: epath.Path, found: int, expected: int) -> None:
    if found % 2**32 != expected:
        raise DamagedFile(f"{path} is damaged: its checksum has changed.")


def blocks(shape: Sequence[int], chunk: Sequence[int]) -> Iterator[Index]:
    """Cover an array with groups of its chunks."""
    return tiles(shape, BLOCK_BYTES // 4, chunk)


def chunk_shape(param_spec: ParamSpec, mesh: MeshShape) -> list[int]:
    """Chunks that lie within shards, so that no process reads another's bytes."""
    chunk = list(param_spec.shard_shape(mesh))
    if len(chunk) > 2 and param_spec.nbytes > STAGING_BYTES:
        chunk[0] = 1
    for axis, size in enumerate(chunk):
        parts = math.ceil(4 * math.prod(chunk) / CHUNK_BYTES)
        if size < param_spec.shape[axis]:
            # Only a divisor will do. Where none is near, the next axis takes the rest of the cut.
            near = (*range(parts, 4 * parts), *range(parts, 0, -1))
            parts = next(n for n in near if size % n == 0)
        chunk[axis] = math.ceil(size / parts)
    return chunk


def brief(error: BaseException) -> str:
    """An error's message without the source locations and specs that TensorStore appends."""
    return str(error).split(" [source locations")[0].split(" [tensorstore_spec")[0].rstrip(". ")
