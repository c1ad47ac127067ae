"""Tensors that are stored in FP8 or MXFP4, with scales. They are expanded as they are read."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxrm.errors import UserError
from jaxrm.hf.reading.tensors import Tensor
from jaxrm.parallel.placement import Index

_SCALE_ENDS = ("_scale_inv", "_scale")
"""A weight is multiplied by either, whatever the first one's name suggests."""
_OF_ACTIVATIONS = r"[._](activation|input|k|v|kv)_scale(_ub)?$"
"""Scales with which an engine rounds what it computes. They are no part of any weight."""

_MX_GROUP = 32
"""So many inputs share a scale."""
_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32)
_PAIRS = np.stack([_E2M1[np.arange(256) & 15], _E2M1[np.arange(256) >> 4]], axis=1)
"""The two values in each byte."""


def format_of(settings: Mapping[str, Any]) -> str:
    """`FP8`, `MXFP4` or nothing, by a config's `quantization_config`."""
    method = settings.get("quant_method")
    if method == "mxfp4":
        return "MXFP4"
    if method == "compressed-tensors":
        is_fp8 = settings.get("format") == "float-quantized" and not settings.get(
            "transform_config"
        )
    else:
        is_fp8 = method in ("fp8", "fbgemm_fp8") or settings.get("quant_algo") == "FP8"
    return "FP8" if is_fp8 else ""


def expand(
    tensors: Mapping[str, Tensor], settings: Mapping[str, Any], source: str
) -> dict[str, Tensor]:
    """Put one float32 tensor in the place of each weight and its scales. Nothing is read."""
    result = {n: tensor for n, tensor in tensors.items() if not re.search(_OF_ACTIVATIONS, n)}

    def take_scales(weight: str, names: Sequence[str]) -> Tensor:
        for name in names:
            if name in result:
                return result.pop(name)
        raise UserError(f"{source} lacks the tensor {names[0]}, which holds {weight}'s scales.")

    block = _block_of(settings, source)
    for name, codes in tensors.items():
        if codes.is_float8:
            scales = take_scales(name, [name + end for end in _SCALE_ENDS])
            result[name] = _from_fp8(codes, scales, block, f"{source}: {name}")
        elif name.endswith("_blocks"):
            weight = name.removesuffix("_blocks")
            scales = take_scales(name, [f"{weight}_scales"])
            result[weight] = _from_mxfp4(result.pop(name), scales, f"{source}: {name}")
    return result


def _block_of(settings: Mapping[str, Any], source: str) -> tuple[int, int]:
    """The rows and columns that share a scale, if the config says."""
    try:
        groups = (settings.get("config_groups") or {}).values()
        named = [(group.get("weights") or {}).get("block_structure") for group in groups]
        rows, columns = next(filter(None, [settings.get("weight_block_size"), *named]), (1, 1))
        if min(rows, columns) >= 1:
            return int(rows), int(columns)
    except (AttributeError, TypeError, ValueError):
        pass
    raise UserError(
        f"{source}: in quantization_config, a block's size must be two numbers above 0."
    )


def _factors(scales: np.ndarray) -> np.ndarray:
    """A byte is a power of two."""
    if scales.dtype == np.uint8:
        return np.ldexp(np.float32(1), scales.astype(np.int32) - 127)
    return scales.astype(np.float32)


def _from_fp8(codes: Tensor, scales: Tensor, block: tuple[int, int], what: str) -> Tensor:
    """There is a scale for the whole, for each row or for each block."""
    axes = len(codes.shape)
    grid = (*scales.shape, *[1] * (axes - len(scales.shape)))
    misfit = UserError(f"{what} has the shape {codes.shape}, which scales of {grid} don't tile.")
    if len(grid) != axes or 0 in grid:
        raise misfit
    steps = []
    for size, count, stated in zip(codes.shape, grid, (*[1] * axes, *block)[-axes:], strict=True):
        if math.ceil(size / stated) == count:  # The last block may be cut short.
            steps.append(stated)
        elif size % count == 0:
            steps.append(size // count)
        else:
            raise misfit

    def read(index: Index) -> np.ndarray:
        factors = _factors(scales.whole()).reshape(grid)
        for axis, (part, step) in enumerate(zip(index, steps, strict=True)):
            factors = factors.take(np.arange(part.start, part.stop) // step, axis)
        return codes.read(index) * factors

    return Tensor(codes.shape, read)


def _from_mxfp4(blocks: Tensor, scales: Tensor, what: str) -> Tensor:
    """From (experts, outputs, groups, bytes) to (experts, inputs, outputs)."""
    if len(scales.shape) != 3 or blocks.shape != (*scales.shape, _MX_GROUP // 2):
        raise UserError(
            f"{what} has the shape {blocks.shape}, and its scales {scales.shape}. MXFP4 has "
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
    values = pairs * _factors(scales.read(groups))[..., None, None]
    rows = values.reshape(*values.shape[:2], -1)
    return rows[..., skipped : skipped + inputs.stop - inputs.start].swapaxes(1, 2)
