"""Quantize kernels to NF4, read bitsandbytes' 4-bit tensors, and dequantize them on the host."""

import functools
import json
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrm.errors import UserError
from jaxrm.hf.reading.tensors import Tensor
from jaxrm.hf.weight_mapping import WeightMapping, describe_tensors
from jaxrm.nn.linear.nf4 import BLOCK, CODE_BOOKS, run_length
from jaxrm.parallel.placement import Index, Reader, whole
from jaxrm.parallel.sharding import ParamSpec

_NF4 = CODE_BOOKS["nf4"]
_BLOCKS_PER_PASS = 2048
"""The number of blocks quantized together. They stay in the CPU cache for all 15 comparisons."""
BAND_ENTRIES = 1 << 21
"""The number of values in a band of rows that is quantized at once, which bounds the memory."""

Parts = tuple[Tensor, Tensor]
"""A 4-bit kernel of (outputs, inputs): its codes, one in each byte, and its absmax scales.

A scale covers `run_length(inputs)` consecutive values of a row.
"""


def quantize(kernel: Tensor) -> Parts:
    """Return lazy NF4 codes and scales, which read only the blocks of `kernel` that they need."""
    outputs, inputs = kernel.shape
    run = run_length(inputs)
    # Blocks run over the flattened kernel, so a read is widened to multiples of these sizes.
    row_step, column_step = (1, BLOCK) if run == BLOCK else (BLOCK // run, inputs)

    def read(step: int, compute: Any, index: Index) -> np.ndarray:
        """Read a block of what `compute` gives, which has one entry for every `step` values."""
        rows = index[0]
        height = max(BAND_ENTRIES // inputs, 1)
        tops = range(rows.start, rows.stop, height)
        bands = ((slice(top, min(top + height, rows.stop)), index[1]) for top in tops)
        return np.concatenate([read_band(step, compute, band) for band in bands])

    def read_band(step: int, compute: Any, index: Index) -> np.ndarray:
        rows = index[0]
        columns = slice(index[1].start * step, index[1].stop * step)
        top = rows.start // row_step * row_step
        left = columns.start // column_step * column_step
        bottom = min(math.ceil(rows.stop / row_step) * row_step, outputs)
        right = math.ceil(columns.stop / column_step) * column_step
        values = kernel.read((slice(top, bottom), slice(left, right))).astype(np.float32).ravel()
        blocks = np.pad(values, (0, -len(values) % BLOCK)).reshape(-1, BLOCK)
        result = compute(blocks).ravel()[: len(values) // step].reshape(bottom - top, -1)
        first, last = (columns.start - left) // step, (columns.stop - left) // step
        return result[rows.start - top : rows.stop - top, first:last]

    def scales(blocks: np.ndarray) -> np.ndarray:
        return np.abs(blocks).max(1).repeat(BLOCK // run)

    return (
        Tensor(kernel.shape, functools.partial(read, 1, _nearest_codes)),
        Tensor((outputs, inputs // run), functools.partial(read, run, scales)),
    )


def _nearest_codes(blocks: np.ndarray) -> np.ndarray:
    """Return the index of the nearest NF4 value for each entry, scaled by its block's absmax."""
    codes = np.zeros(blocks.shape, np.uint8)
    for start in range(0, len(blocks), _BLOCKS_PER_PASS):
        part = slice(start, start + _BLOCKS_PER_PASS)
        scaled = blocks[part] * (1 / np.abs(blocks[part]).max(1, keepdims=True).clip(1e-38))
        for midpoint in (_NF4[:-1] + _NF4[1:]) / 2:
            codes[part] += (scaled > midpoint).view(np.uint8)
    return codes


def dequantize(parts: Parts, quant_type: str) -> Tensor:
    """Return the lazily dequantized kernel. `quant_type` is "nf4" or "fp4"."""
    codes, scales = parts
    run = run_length(codes.shape[1])

    def read(index: Index) -> np.ndarray:
        runs = np.arange(index[1].start, index[1].stop) // run
        factors = scales.read((index[0], slice(int(runs[0]), int(runs[-1]) + 1)))
        return CODE_BOOKS[quant_type][codes.read(index)] * factors[:, runs - runs[0]]

    return Tensor(codes.shape, read, parts)


def kernel_parts(tensor: Tensor, transposed: bool, quant_type: str) -> Parts:
    """Return a kernel's codes and scales: those in its file, or else newly quantized ones.

    bitsandbytes quantizes a `Conv1D` in the orientation of a `Linear`.
    """
    if tensor.parts is not None:
        return tensor.parts
    if quant_type != "nf4":
        raise UserError("The model's config says FP4, but one of its kernels is not quantized.")
    return quantize(tensor.transposed() if transposed else tensor)


def kernel_readers(
    mapping: WeightMapping, parts: Mapping[str, Parts], scales: ParamSpec
) -> tuple[Reader, Reader]:
    """Return readers of the packed codes and the scales of a weight's `FourBitKernel`."""
    unpacked = WeightMapping(mapping.param_spec, mapping.names, rows=mapping.rows)
    read_codes = unpacked.reader({name: parts[name][0] for name in mapping.names})
    axis = mapping.param_spec.axes.index("embed")

    def read_packed(index: Index) -> np.ndarray:
        doubled = slice(2 * index[axis].start, 2 * index[axis].stop)
        codes = read_codes((*index[:axis], doubled, *index[axis + 1 :]))
        high, low = (codes[(slice(None),) * axis + (slice(i, None, 2),)] for i in (0, 1))
        return high << 4 | low

    scales_mapping = WeightMapping(scales, mapping.names, rows=mapping.rows)
    return read_packed, scales_mapping.reader({name: parts[name][1] for name in mapping.names})


def stored_quant_type(settings: Any, source: str) -> str:
    """Return the `bnb_4bit_quant_type` of a `quantization_config`. Refuse any other method."""
    method = settings.get("quant_method") or settings.get("quant_algo") or "bitsandbytes"
    quant_type = settings.get("bnb_4bit_quant_type", "fp4")
    if method != "bitsandbytes" or not settings.get("load_in_4bit") or quant_type not in CODE_BOOKS:
        if method == "bitsandbytes":
            method = "8-bit bitsandbytes" if settings.get("load_in_8bit") else "an unnamed method"
        raise UserError(
            f"{source} is quantized with {method}, in a form that jaxrm can't read. It reads FP8, "
            "MXFP4 and the 4-bit format of bitsandbytes. Or name the original model, with "
            "--model.quantize nf4."
        )
    return quant_type


def dequantize_bitsandbytes(tensors: Mapping[str, Tensor], source: str) -> dict[str, Tensor]:
    """Replace each 4-bit weight and its `quant_state` by a lazy tensor of (outputs, inputs)."""
    result = dict(tensors)
    for name in tensors:
        if match := re.fullmatch(r"(.*)\.quant_state\.bitsandbytes__(nf4|fp4)", name):
            kernel, quant_type = match.groups()
            state = json.loads(result.pop(name).whole().tobytes())
            suffixes = ["", ".absmax", ".quant_map"]
            if "nested_offset" in state:
                suffixes += [".nested_absmax", ".nested_quant_map"]
            if missing := [kernel + suffix for suffix in suffixes if kernel + suffix not in result]:
                raise UserError(f"{source} lacks {describe_tensors(missing)}.")
            if state["blocksize"] % BLOCK:
                raise UserError(
                    f"{source}: {kernel} has blocks of {state['blocksize']}, and jaxrm reads "
                    f"multiples of {BLOCK}."
                )
            group = {suffix: result.pop(kernel + suffix) for suffix in suffixes}
            result[kernel] = dequantize(_bitsandbytes_parts(group, state), quant_type)
    return result


def _bitsandbytes_parts(group: Mapping[str, Tensor], state: Mapping[str, Any]) -> Parts:
    """Return the codes and scales of one weight from its tensors, which are keyed by suffix."""
    outputs, inputs = state["shape"]
    run = run_length(inputs)
    packed = group[""]

    def codes(index: Index) -> np.ndarray:
        # For FSDP, bitsandbytes stores the bytes as if they were of a wider type.
        per_entry = 2 * math.ceil(outputs * inputs / 2) // packed.shape[0]
        first, last = index[0].start * inputs, index[0].stop * inputs
        entries = slice(first // per_entry, -(-last // per_entry))
        data = packed.read((entries, *whole(packed.shape[1:]))).ravel().view(np.uint8)
        flat = np.stack([data >> 4, data & 15], 1).ravel()[first % per_entry :][: last - first]
        return flat.reshape(-1, inputs)[:, index[1]]

    def scales(index: Index) -> np.ndarray:
        absmax = group[".absmax"].whole()
        if "nested_offset" in state:  # Double quantization stores the scales in 8 bits.
            factors = group[".nested_absmax"].whole().repeat(state["nested_blocksize"])
            absmax = group[".nested_quant_map"].whole()[absmax] * factors[: len(absmax)]
            absmax += np.float32(state["nested_offset"])
        rows, runs = np.ogrid[index]
        return absmax[(rows * inputs + runs * run) // state["blocksize"]]

    return Tensor((outputs, inputs), codes), Tensor((outputs, inputs // run), scales)
