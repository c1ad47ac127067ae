"""Read and write Orbax's Zarr arrays block by block through TensorStore, and checksum them."""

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
_POSITION_FACTOR = 0x9E3779B1
_MIX_FACTOR = 0x85EBCA6B


def open_array(path: epath.Path | ts.KvStore, spec: Any = (), **options: Any) -> ts.TensorStore:
    """Open a Zarr array on a disk or in a key-value store. `spec` extends TensorStore's spec."""
    defaults = {
        "driver": "zarr",
        # Zeros are stored too, so that a missing chunk is an error rather than zeros.
        "store_data_equal_to_fill_value": True,
        "fill_missing_data_reads": False,
    }
    if isinstance(path, ts.KvStore):
        return ts.open(defaults | dict(spec), kvstore=path, **options).result()
    on_disk = {"kvstore": {"driver": "file", "path": str(path)}}
    return ts.open(defaults | on_disk | dict(spec), **options).result()


def write_chunks(
    path: epath.Path, param_spec: ParamSpec, chunk: Sequence[int], index: Index, values: np.ndarray
) -> None:
    """Write `values` at `index` of an array, in Orbax's format, on a disk or in a bucket.

    `index` must cover whole chunks. TensorStore encodes one block at a time into memory, and the
    resulting files are then written out.
    """
    if not has_scheme(path):
        path.mkdir(parents=True, exist_ok=True)
    spec = {"metadata": {"shape": param_spec.shape, "chunks": chunk, "compressor": None}}
    for block in blocks(values.shape, chunk):
        memory = _in_memory({})
        store = open_array(memory, spec, dtype=values.dtype, create=True)
        target: Any = tuple(
            slice(part.start + offset.start, part.start + offset.stop)
            for part, offset in zip(index, block, strict=True)
        )
        store[target].write(values[block]).result()
        is_first = not any(part.start for part in target)
        for key in memory.list().result():
            if key != b".zarray" or is_first:
                files.replace(path / key.decode(), memory[key])


def write_tree_metadata(checkpoint: epath.Path, groups: Mapping[str, Collection[str]]) -> None:
    """Write each group's `_METADATA`, an undocumented file by which Orbax finds its arrays."""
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
    """This reads the chunks of a Zarr array that TensorStore can open directly."""

    def __init__(
        self, location: epath.Path | ts.KvStore, param_spec: ParamSpec, driver: str
    ) -> None:
        self._store = open_array(location, {"driver": driver}, shape=param_spec.shape, read=True)
        self.chunk = cast(tuple[int, ...], self._store.chunk_layout.read_chunk.shape or ())

    def read_chunk(self, index: Index) -> np.ndarray:
        return self._store[index].read().result()


class _BucketArray(_DiskArray):
    """This downloads each chunk before decoding it, so that TensorStore needs no credentials."""

    def __init__(self, path: epath.Path, param_spec: ParamSpec, driver: str) -> None:
        self._path = path
        self._spec = param_spec
        self._driver = driver
        key = "zarr.json" if driver == "zarr3" else ".zarray"
        self._metadata = {key: buckets.read(path / key)}
        super().__init__(_in_memory(self._metadata), param_spec, driver)

    def read_chunk(self, index: Index) -> np.ndarray:
        key_parts = [str(part.start // size) for part, size in zip(index, self.chunk, strict=True)]
        if self._driver == "zarr3":
            key_parts.insert(0, "c")
        key = ".".join(key_parts) or "0"  # A scalar has one chunk.
        memory = _in_memory(self._metadata | {key: buckets.read(self._path / key)})
        return _DiskArray(memory, self._spec, self._driver).read_chunk(index)


def _in_memory(objects: dict[str, bytes | None]) -> ts.KvStore:
    memory = ts.KvStore.open("memory://").result()
    for key, content in objects.items():
        memory.write(key, content).result()
    return memory


class _StoredArray:
    """This `CheckedReader` of one array checksums each chunk when it first reads it.

    Several threads may call it at once.
    """

    def __init__(
        self, path: epath.Path, param_spec: ParamSpec, version: int, expected: int | None
    ) -> None:
        self._path = path
        self._spec = param_spec
        self._version = version
        self._expected = expected
        array_class = _BucketArray if has_scheme(path) else _DiskArray
        driver = "zarr3" if version == 1 else "zarr"
        self._opened = functools.cache(functools.partial(array_class, path, param_spec, driver))
        self._chunk_sums: dict[tuple[int, ...], int] = {}
        self._checking = threading.Lock()
        self._is_checked = expected is None

    def __call__(self, index: Index) -> np.ndarray:
        block = self.read_unchecked(index)
        self.check()
        return block

    def read_unchecked(self, index: Index) -> np.ndarray:
        index = clip(index, self._spec.shape)
        with self._explain_errors():
            chunks = self._chunks(index)
            if chunks == [index]:
                return self._read_chunk(index).astype(self._spec.dtype, copy=False)
            block = np.empty(extent(index), self._spec.dtype)
            buckets.each(
                lambda chunk: copy_overlap(self._read_chunk(chunk), chunk, block, index), chunks
            )
        return block

    def check(self) -> None:
        with self._checking, self._explain_errors():
            if self._is_checked:
                return
            unread = [
                index
                for index in self._chunks(whole(self._spec.shape))
                if self._needs_checksum(index)
            ]
            buckets.each(lambda chunk: self._read_chunk(chunk).size, unread)
            verify_checksum(self._path, sum(self._chunk_sums.values()), cast(int, self._expected))
            self._is_checked = True

    def _chunks(self, index: Index) -> list[Index]:
        return list(cells(index, self._opened().chunk, self._spec.shape))

    def _needs_checksum(self, chunk: Index) -> bool:
        return self._expected is not None and _corner(chunk) not in self._chunk_sums

    def _read_chunk(self, chunk: Index) -> np.ndarray:
        values = self._opened().read_chunk(chunk)
        if self._needs_checksum(chunk):
            corner = _corner(chunk)
            self._chunk_sums[corner] = checksum(values, corner, self._spec.shape, self._version)
        return values

    @contextlib.contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise DamagedFile(f"{self._path} is damaged: {short_message(error)}.") from None


def array_reader(
    path: epath.Path, param_spec: ParamSpec, version: int, expected: int | None = None
) -> Reader:
    """Return a reader of a stored array. With `expected`, its first read verifies the checksum."""
    return _StoredArray(path, param_spec, version, expected)


def _corner(index: Index) -> tuple[int, ...]:
    return tuple(part.start for part in index)


def checksum(
    block: np.ndarray, corner: Sequence[int], shape: Sequence[int], version: int = VERSION
) -> int:
    """Return the checksum of the block that starts at `corner` in an array of `shape`.

    An array's checksum is the sum of its blocks' modulo 2**32, so it does not depend on how the
    array is split. It is computed in tiles that fit a core's cache.
    """
    total = 0
    for tile in tiles(block.shape, _TILE_VALUES):
        start = [outer + inner for outer, inner in zip(corner, _corner(tile), strict=True)]
        total += int(checksum_terms(np, block[tile], start, shape, version).sum(dtype="uint32"))
    return total % 2**32


def checksum_terms(
    xp: ModuleType, block: Any, corner: Sequence[int], shape: Sequence[int], version: int
) -> Any:
    """Return the terms of a block's checksum, computed with `numpy` or `jax.numpy` as `xp`.

    In format 2 they are the bits of the values as float32. Later formats hash those bits with their
    positions, so that a value that has moved is detected too.
    """
    bits = block.astype("float32").reshape(block.shape or (1,)).view("uint32")
    if version > 2:
        positions: Any = 0
        for axis, size in enumerate(block.shape):
            coordinates = xp.arange(size, dtype="uint32").reshape(
                -1, *[1] * (block.ndim - axis - 1)
            )
            stride = np.uint32(math.prod(shape[axis + 1 :]) * _POSITION_FACTOR % 2**32)
            positions = positions + (coordinates + corner[axis]) * stride
        # Each of these steps can be undone, so one changed value always changes the sum.
        bits += positions
        bits ^= bits >> 16
        bits *= np.uint32(_MIX_FACTOR)
        bits ^= bits >> 15
    return bits


def verify_checksum(path: epath.Path, actual: int, expected: int) -> None:
    if actual % 2**32 != expected:
        raise DamagedFile(f"{path} is damaged: its checksum has changed.")


def blocks(shape: Sequence[int], chunk: Sequence[int]) -> Iterator[Index]:
    """Yield blocks of whole chunks, of about `BLOCK_BYTES` each, that cover an array."""
    return tiles(shape, BLOCK_BYTES // 4, chunk)


def chunk_shape(param_spec: ParamSpec, mesh: MeshShape) -> list[int]:
    """Return a chunk shape that divides the shards, so that no process reads another's bytes."""
    chunk = list(param_spec.shard_shape(mesh))
    if len(chunk) > 2 and param_spec.nbytes > STAGING_BYTES:
        chunk[0] = 1
    for axis, size in enumerate(chunk):
        parts = math.ceil(4 * math.prod(chunk) / CHUNK_BYTES)
        if size < param_spec.shape[axis]:
            # A sharded axis needs a divisor. If none is near, the next axis is split further.
            candidates = (*range(parts, 4 * parts), *range(parts, 0, -1))
            parts = next(n for n in candidates if size % n == 0)
        chunk[axis] = math.ceil(size / parts)
    return chunk


def short_message(error: BaseException) -> str:
    """Return an error's message without the source locations and specs that TensorStore adds."""
    return str(error).split(" [source locations")[0].split(" [tensorstore_spec")[0].rstrip(". ")
