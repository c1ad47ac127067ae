"""Open safetensors files and PyTorch pickles as lazy tensors, which are read block by block."""

import dataclasses
import functools
import importlib.util
import json
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors

from jaxrm.errors import UserError
from jaxrm.hf.reading.hub import fetch
from jaxrm.json_files import DamagedFile, read_json
from jaxrm.parallel.placement import Index, Reader, clip, extent, whole

_TYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    **{f"{kind}{bits}": f"{kind.lower()}{bits // 8}" for kind in "UI" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"f{bits // 8}" for bits in (16, 32, 64)},
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
"""The NumPy dtype for each name in a safetensors header. `F8_E8M0` is used only for scales."""


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A lazy tensor is a shape, and a function that reads any block as a NumPy array."""

    shape: tuple[int, ...]
    read: Reader
    parts: "tuple[Tensor, Tensor] | None" = None
    """The 4-bit codes and the scales from which it is dequantized, if it is stored so."""
    is_float8: bool = False
    """Whether its file stores it in FP8. It is read as float32."""

    @classmethod
    def of(cls, array: np.ndarray) -> "Tensor":
        return cls(array.shape, array.__getitem__)

    @classmethod
    def joined(cls, parts: Sequence["Tensor"]) -> "Tensor":
        """Concatenate tensors along axis 0. They must be small, as every read loads them all."""
        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        return cls(shape, lambda index: np.concatenate([part.whole() for part in parts])[index])

    def whole(self) -> np.ndarray:
        return self.read(whole(self.shape))

    def sample(self) -> np.ndarray:
        """Return all of a vector, or two middle rows of a matrix, for a hash or a comparison."""
        if len(self.shape) == 1:
            return self.whole().astype(np.float32)
        rows = slice(self.shape[0] // 2, min(self.shape[0] // 2 + 2, self.shape[0]))
        return self.read((rows, *whole(self.shape[1:]))).astype(np.float32)

    def transposed(self) -> "Tensor":
        return Tensor(self.shape[::-1], lambda index: self.read(index[::-1]).T, self.parts)


def open_model_tensors(
    name: str, stems: tuple[str, str] = ("model", "pytorch_model")
) -> dict[str, Tensor]:
    """Open a model's weights, sharded or not. Safetensors files are preferred to pickles."""
    formats: list[tuple[str, str, Callable[[Path], dict[str, Tensor]]]] = [
        (stems[0], "safetensors", open_safetensors),
        (stems[1], "bin", open_pickle),
    ]
    for stem, suffix, open_file in formats:
        single, index = f"{stem}.{suffix}", f"{stem}.{suffix}.index.json"
        folder = fetch(name, [single, index])
        if (folder / single).exists():
            return open_file(folder / single)
        if (folder / index).exists():
            shards = sorted(set(read_json(folder / index).get("weight_map", {}).values()))
            folder = fetch(name, shards)
            if missing := [shard for shard in shards if not (folder / shard).exists()]:
                raise DamagedFile(f"{name} lacks {missing[0]}, which {index} lists.")
            return {k: v for shard in shards for k, v in open_file(folder / shard).items()}
    raise UserError(f"{name} has no weights: no {stems[0]}.safetensors and no {stems[1]}.bin.")


def open_safetensors(path: Path) -> dict[str, Tensor]:
    """Validate a safetensors file, and return its tensors without reading their values."""
    try:
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:  # safe_open validates.
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data_start = file.tell()
    except (OSError, safetensors.SafetensorError) as error:
        raise DamagedFile(f"Can't read {path}: {error}. Was it downloaded whole?") from None
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in sorted(header.items()):
        shape, dtype = tuple(entry["shape"]), entry["dtype"]
        start = data_start + entry["data_offsets"][0]
        read = functools.partial(_read_safetensor, path, name, _Stored(start, shape, dtype))
        tensors[name] = Tensor(shape, read, is_float8=dtype in ("F8_E4M3", "F8_E5M2"))
    return tensors


class _Stored(NamedTuple):
    """This says where a safetensors file holds a tensor, in row-major order."""

    start: int
    shape: tuple[int, ...]
    kind: str


def _read_safetensor(path: Path, name: str, stored: _Stored, index: Index) -> np.ndarray:
    """Read a block with one copy, during which other threads can run."""
    if stored.kind not in _TYPES:
        raise UserError(f"{path} holds {name} as {stored.kind}, which jaxrm can't read.")
    shape = stored.shape
    dtype = np.dtype(_TYPES[stored.kind])
    index = clip(index, shape)
    bits = np.empty(extent(index), f"u{dtype.itemsize}")
    partial_axes = [axis for axis, size in enumerate(shape) if bits.shape[axis] < size]
    if (
        math.prod(bits.shape[: max(partial_axes, default=0)]) == 1
    ):  # The block is contiguous in the file.
        offset = sum(part.start * math.prod(shape[i + 1 :]) for i, part in enumerate(index))
        with path.open("rb") as file:
            file.seek(stored.start + offset * dtype.itemsize)
            if file.readinto(bits.reshape(-1).data) < bits.nbytes:
                raise DamagedFile(f"{path} ends within {name}. Has it been changed?")
    elif bits.size:
        # Mapped for each block: the pages of a mapping that stayed open would stay resident.
        bits[...] = np.memmap(path, bits.dtype, "r", stored.start, shape)[index]
    if stored.kind.startswith("F8_"):
        return np.asarray(np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)[bits])
    return bits.view(dtype)


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def require_torch(action: str) -> None:
    if not has_torch():
        raise UserError(
            f"{action} needs PyTorch. Install jaxrm's `torch` extra: pip install '.[torch]'"
        )


def open_pickle(path: Path) -> dict[str, Tensor]:
    """Open a PyTorch state dict, memory-mapped. Nothing but tensors is unpickled."""
    require_torch(f"Reading the pickle {path}")
    import torch

    try:
        # Files from before PyTorch 1.6 are not zip archives, and can't be mapped.
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # Unpickling can raise anything.
        raise DamagedFile(
            f"Can't read {path} ({type(error).__name__}). It is damaged, or it holds Python "
            "objects besides tensors, which jaxrm never unpickles. Save model.state_dict()."
        ) from None
    tensors = {}
    for name, value in _flattened("", state):
        if not isinstance(value, torch.Tensor):
            raise UserError(f"{path} is not a state dict: {name or 'its content'} is no tensor.")
        read = functools.partial(_read_torch, value)
        is_float8 = value.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
        tensors[name] = Tensor(tuple(value.shape), read, is_float8=is_float8)
    return tensors


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested dicts with their dotted names."""
    if not isinstance(value, Mapping):
        yield name, value
        return
    for key, inner in value.items():
        yield from _flattened(f"{name}.{key}" if name else str(key), inner)


def _read_torch(tensor: Any, index: Index) -> np.ndarray:
    import torch

    block = tensor.detach()[index]
    if block.dtype == torch.bfloat16:
        return block.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    is_float8 = block.is_floating_point() and block.itemsize == 1
    return (block.float() if is_float8 else block).numpy()
