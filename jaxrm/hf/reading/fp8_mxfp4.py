"""Dequantize FP8 and MXFP4 tensors as they are read."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxrm.errors import UserError
from jaxrm.hf.reading.tensors import Tensor
from jaxrm.json_files import read_json
from jaxrm.parallel.placement import Index

MODELOPT_FILE = "hf_quant_config.json"
"""The file with ModelOpt's settings. Its older versions write them nowhere else."""
_MODELOPT_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")
_SCALE_ENDS = ("_scale_inv", "_scale")
"""The suffixes of a weight's scales. It is multiplied by either, despite the name `_inv`."""
ACTIVATION_SCALES = r"[._](activation|input|k|v|kv)_scale(_ub)?$"
"""A regex for the scales of activations and the KV cache, which are no part of any weight."""

_MX_GROUP = 32
"""The number of inputs that share a scale in MXFP4."""
_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32)
_PAIRS = np.stack([_E2M1[np.arange(256) & 15], _E2M1[np.arange(256) >> 4]], axis=1)
"""The two FP4 values that each byte encodes."""


def modelopt_settings(folder: Path) -> dict[str, Any]:
    """Return the settings in ModelOpt's own file as a `quantization_config`, if it has any."""
    path = folder / MODELOPT_FILE
    content = read_json(path) if path.exists() else {}
    settings = content.get("quantization", content)
    if not isinstance(settings, dict):
        raise UserError(f"{path}: quantization must be an object, not {settings!r}.")
    return settings if settings.get("quant_algo") else {}


def format_of(settings: Mapping[str, Any]) -> str:
    """Return "FP8", "MXFP4" or "" for a config's `quantization_config`."""
    method = settings.get("quant_method")
    if method == "mxfp4":
        return "MXFP4"
    if method == "compressed-tensors":
        is_fp8 = _is_compressed_to_fp8(settings) and not settings.get("transform_config")
    else:
        is_fp8 = method in ("fp8", "mxfp8", "fbgemm_fp8") or _algorithm(settings) in _MODELOPT_FP8
    return "FP8" if is_fp8 else ""


def _algorithm(settings: Mapping[str, Any]) -> str:
    return str(settings.get("quant_algo")).upper()


def _is_compressed_to_fp8(settings: Mapping[str, Any]) -> bool:
    """Return whether a compressed-tensors config is FP8. Two formats may hold integers too."""
    if settings.get("format") not in ("naive-quantized", "mixed-precision"):
        return settings.get("format") in ("float-quantized", "mxfp8-quantized")
    try:
        weights = [group["weights"] for group in settings["config_groups"].values()]
        return {(w["type"], w["num_bits"]) for w in weights if w} == {("float", 8)}
    except (AttributeError, KeyError, TypeError):
        return False


def dequantize(
    tensors: Mapping[str, Tensor], settings: Mapping[str, Any], source: str
) -> dict[str, Tensor]:
    """Replace each quantized weight and its scales by one lazy float32 tensor."""
    result = {n: tensor for n, tensor in tensors.items() if not re.search(ACTIVATION_SCALES, n)}

    def take_scales(weight: str, names: Sequence[str]) -> Tensor:
        for name in names:
            if name in result:
                return result.pop(name)
        raise UserError(f"{source} lacks the tensor {names[0]}, which holds {weight}'s scales.")

    block = block_size(settings, source)
    for name, codes in tensors.items():
        if codes.is_float8:
            scales = take_scales(name, [name + end for end in _SCALE_ENDS])
            result[name] = _from_fp8(codes, scales, block, f"{source}: {name}")
        elif name.endswith("_blocks"):
            weight = name.removesuffix("_blocks")
            scales = take_scales(name, [f"{weight}_scales"])
            result[weight] = _from_mxfp4(result.pop(name), scales, f"{source}: {name}")
    return result


def block_size(settings: Mapping[str, Any], source: str) -> tuple[int, int]:
    """Return the numbers of rows and columns that share an FP8 scale, or (1, 1) if not stated."""
    default = (128, 128) if _algorithm(settings) == "FP8_PB_WO" else (1, 1)
    try:
        groups = (settings.get("config_groups") or {}).values()
        group_sizes = [(group.get("weights") or {}).get("block_structure") for group in groups]
        rows, columns = next(
            filter(None, [settings.get("weight_block_size"), *group_sizes]), default
        )
        if min(rows, columns) >= 1:
            return int(rows), int(columns)
    except (AttributeError, TypeError, ValueError):
        pass
    raise UserError(
        f"{source}: in quantization_config, a block's size must be two numbers above 0."
    )


def _decode_scales(scales: np.ndarray) -> np.ndarray:
    """Return scales as float32. A uint8 scale is an E8M0 exponent."""
    if scales.dtype == np.uint8:
        return np.ldexp(np.float32(1), scales.astype(np.int32) - 127)
    return scales.astype(np.float32)


def _from_fp8(codes: Tensor, scales: Tensor, block: tuple[int, int], label: str) -> Tensor:
    """Return the dequantized tensor. Scales may be per tensor, per row or per block."""
    ndim = len(codes.shape)
    grid = (*scales.shape, *[1] * (ndim - len(scales.shape)))
    if ndim == 2 and grid[1::2] == (1, 1):  # ModelOpt gives blocks (rows, 1, columns, 1).
        grid = grid[::2]
    mismatch = UserError(f"{label} has the shape {codes.shape}, which scales of {grid} don't tile.")
    if len(grid) != ndim or 0 in grid:
        raise mismatch
    steps = []
    block_shape = ((1,) * ndim + block)[-ndim:]  # Leading axes have a scale for each index.
    for size, count, stated in zip(codes.shape, grid, block_shape, strict=True):
        if math.ceil(size / stated) == count:  # The last block may be cut short.
            steps.append(stated)
        elif size % count == 0:
            steps.append(size // count)
        else:
            raise mismatch

    def read(index: Index) -> np.ndarray:
        factors = _decode_scales(scales.whole()).reshape(grid)
        for axis, (part, step) in enumerate(zip(index, steps, strict=True)):
            factors = factors.take(np.arange(part.start, part.stop) // step, axis)
        return codes.read(index) * factors

    return Tensor(codes.shape, read)


def _from_mxfp4(blocks: Tensor, scales: Tensor, label: str) -> Tensor:
    """Dequantize blocks of (experts, outputs, groups, bytes) to (experts, inputs, outputs)."""
    if len(scales.shape) != 3 or blocks.shape != (*scales.shape, _MX_GROUP // 2):
        raise UserError(
            f"{label} has the shape {blocks.shape}, and its scales {scales.shape}. MXFP4 has "
            f"{_MX_GROUP // 2} bytes for each scale."
        )
    experts, outputs, groups = scales.shape
    shape = (experts, groups * _MX_GROUP, outputs)
    return Tensor(shape, functools.partial(_read_mxfp4, blocks, scales))


def _read_mxfp4(blocks: Tensor, scales: Tensor, index: Index) -> np.ndarray:
    experts, inputs, outputs = index
    first, skipped = divmod(inputs.start, _MX_GROUP)
    groups = (experts, outputs, slice(first, math.ceil(inputs.stop / _MX_GROUP)))
    pairs = _PAIRS.take(blocks.read((*groups, slice(0, _MX_GROUP // 2))), axis=0)
    values = pairs * _decode_scales(scales.read(groups))[..., None, None]
    rows = values.reshape(*values.shape[:2], -1)
    return rows[..., skipped : skipped + inputs.stop - inputs.start].swapaxes(1, 2)
