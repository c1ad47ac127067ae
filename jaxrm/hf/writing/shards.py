"""Write tensors as safetensors files, holding only one file's worth at a time."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import safetensors.numpy

from jaxrm.json_files import write_json

SHARD_BYTES = 1 << 30


def write_tensors(path: Path, tensors: dict[str, np.ndarray]) -> None:
    try:
        safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:  # Its type for a full disk too.
        raise OSError(str(error)) from None


def write_shards(folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    written: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    total = 0

    def flush() -> None:
        write_tensors(folder / f"{len(written)}.draft", pending)
        written.append(list(pending))
        pending.clear()

    for name, array in tensors:
        if pending and sum(a.nbytes for a in pending.values()) + array.nbytes > SHARD_BYTES:
            flush()
        pending[name] = np.ascontiguousarray(array)
        total += array.nbytes
    flush()

    if len(written) == 1:
        (folder / "0.draft").rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for i, names in enumerate(written):
        file = f"model-{i + 1:05}-of-{len(written):05}.safetensors"
        (folder / f"{i}.draft").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    write_json(folder / "model.safetensors.index.json", index)
