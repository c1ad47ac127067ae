"""Stream tensors into safetensors files block by block, while threads prepare the next blocks.

The `safetensors` library needs all of a file's tensors in memory before it writes the first.
"""

import contextlib
import functools
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from jaxrm.hf.reading.tensors import Tensor
from jaxrm.json_files import write_json
from jaxrm.parallel.blocks import tiles
from jaxrm.parallel.placement import Index, extent
from jaxrm.parallel.threads import run_ahead
from jaxrm.storage import files

SHARD_BYTES = 1 << 30
BLOCK_VALUES = 2 << 20
THREADS = min(2 * (os.cpu_count() or 1), 16)
"""The number of threads that read, merge and convert blocks while the calling thread writes."""
_TYPE_NAMES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16"}

Job = tuple[Callable[[], np.ndarray], int]


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]], dtype: np.dtype) -> None:
    """Write a model's weights as `transformers` names them, with an index if there are shards."""
    shards: list[dict[str, Tensor]] = [{}]
    shard_bytes = total_bytes = 0
    for name, tensor in tensors:
        size = math.prod(tensor.shape) * dtype.itemsize
        if shards[-1] and shard_bytes + size > SHARD_BYTES:
            shards.append({})
            shard_bytes = 0
        shards[-1][name] = tensor
        shard_bytes += size
        total_bytes += size
    if len(shards) == 1:
        return write_tensors(folder / "model.safetensors", shards[0], dtype)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        weight_map |= dict.fromkeys(shard, file)
        write_tensors(folder / file, shard, dtype)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    write_json(folder / "model.safetensors.index.json", index)


def write_tensors(path: Path, tensors: dict[str, Tensor], dtype: np.dtype) -> None:
    """Write one safetensors file. This empties `tensors` as it goes, to free what they cache."""
    header = _header(tensors, dtype)
    blocks = run_ahead(_jobs(tensors, dtype), THREADS, SHARD_BYTES)
    with path.open("wb") as file, contextlib.closing(blocks):
        file.write(header)
        for block in blocks:
            files.write_and_start_flush(file, block.data)


def _header(tensors: dict[str, Tensor], dtype: np.dtype) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    type_name = _TYPE_NAMES[dtype.name]
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + math.prod(tensor.shape) * dtype.itemsize
        entries[name] = {"dtype": type_name, "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # Readers map the values, which must be aligned.
    return len(text).to_bytes(8, "little") + text


def _jobs(tensors: dict[str, Tensor], dtype: np.dtype) -> Iterator[Job]:
    """Yield, for each block of the file, a function that returns its bytes, and their number."""

    def read(tensor: Tensor, index: Index) -> np.ndarray:
        return np.ascontiguousarray(tensor.read(index), dtype).reshape(-1).view(np.uint8)

    for name in list(tensors):
        tensor = tensors.pop(name)
        for index in tiles(tensor.shape, BLOCK_VALUES):
            yield functools.partial(read, tensor, index), math.prod(extent(index)) * dtype.itemsize
