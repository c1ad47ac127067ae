"""Orbax's arrays, a block at a time through TensorStore, and the checksum that guards each."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorstore as ts
from etils import epath

from jaxrm.json_files import DamagedFile
from jaxrm.parallel.placement import Index, Reader, clip
from jaxrm.parallel.sharding import Slot

STATE_FILE = "state.json"
CHUNK_BYTES = 16 << 20
BLOCK_BYTES = 32 << 20


def open_array(path: epath.Path, spec: Any = (), **options: Any) -> ts.TensorStore:
    usual = {
        "driver": "zarr",
        "kvstore": {"driver": "file", "path": str(path)},
        # Zeros are stored too, so that a missing chunk is an error rather than zeros.
        "store_data_equal_to_fill_value": True,
        "fill_missing_data_reads": False,
    }
    return ts.open(usual | dict(spec), **options).result()


def array_reader(
    path: epath.Path, slot: Slot, expected: int | None = None, driver: str = "zarr"
) -> Reader:
    """With an `expected` checksum, the first read passes over the whole array to compare it."""

    @functools.cache
    def opened() -> ts.TensorStore:
        store = open_array(path, {"driver": driver}, shape=slot.shape, read=True)
        if expected is not None:
            cover = blocks(slot.shape, store.chunk_layout.read_chunk.shape or ())
            require_sum(path, sum(int(checksum(store[i].read().result())) for i in cover), expected)
        return store

    def read(index: Index) -> np.ndarray:
        try:
            return opened()[index].read().result().astype(slot.dtype, copy=False)
        except ValueError as error:
            raise DamagedFile(f"{path} is damaged: {brief(error)}.") from None

    return read


def checksum(array: Any) -> Any:
    """The wrapping sum of its bits as float32, which is the same however the array is split."""
    return array.astype("float32").view("uint32").sum(dtype="uint32")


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


def brief(error: BaseException) -> str:
    """An error's message without the source locations and specs that TensorStore appends."""
    return str(error).split(" [source locations")[0].split(" [tensorstore_spec")[0].rstrip(". ")
