"""Four-bit kernels on the host: quantize a tensor, read what bitsandbytes saved, and expand."""

import functools
import json
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrm.errors import UserError
from jaxrm.hf.links import Link, some
from jaxrm.hf.reading.tensors import Tensor
from jaxrm.nn.linear.nf4 import BLOCK, CODE_BOOKS, run_length
from jaxrm.parallel.placement import Index, Reader, whole
from jaxrm.parallel.sharding import ParamSpec

_NF4 = CODE_BOOKS["nf4"]
_BLOCKS_AT_ONCE = 2048
"""So few that all fifteen comparisons find them in the cache."""
BAND_ENTRIES = 1 << 21
"""A kernel is quantized in bands of this size, so that each thread holds few float32 values."""

Parts = tuple[Tensor, Tensor]
"""A kernel of (outputs, inputs) as its codes, one a byte, and the scale of each run of a row."""


def quantize(kernel: Tensor) -> Parts:
    """NF4 parts that read only the blocks of `kernel` that they are asked about."""
    (outputs, inputs), run = kernel.shape, run_length(kernel.shape[1])
    grain = (1, BLOCK) if run == BLOCK else (BLOCK // run, inputs)

    def read(step: int, compute: Any, index: Index) -> np.ndarray:
        rows, height = index[0], max(BAND_ENTRIES // inputs, 1)
        tops = range(rows.start, rows.stop, height)
        bands = ((slice(top, min(top + height, rows.stop)), index[1]) for top in tops)
        return np.concatenate([read_band(step, compute, band) for band in bands])

    def read_band(step: int, compute: Any, index: Index) -> np.ndarray:
        rows, columns = index[0], slice(index[1].start * step, index[1].stop * step)
        top, left = rows.start // grain[0] * grain[0], columns.start // grain[1] * grain[1]
        bottom = min(-(-rows.stop // grain[0]) * grain[0], outputs)
        right = -(-columns.stop // grain[1]) * grain[1]
        values = kernel.read((slice(top, bottom), slice(left, right))).astype(np.float32).ravel()
        blocks = np.pad(values, (0, -len(values) % BLOCK)).reshape(-1, BLOCK)
        found = compute(blocks).ravel()[: len(values) // step].reshape(bottom - top, -1)
        first, last = (columns.start - left) // step, (columns.stop - left) // step
        return found[rows.start - top : rows.stop - top, first:last]

    def scales(blocks: np.ndarray) -> np.ndarray:
        return np.abs(blocks).max(1).repeat(BLOCK // run)

    return (
        Tensor(kernel.shape, functools.partial(read, 1, _nearest_codes)),
        Tensor((outputs, inputs // run), functools.partial(read, run, scales)),
    )


def _nearest_codes(blocks: np.ndarray) -> np.ndarray:
    codes = np.zeros(blocks.shape, np.uint8)
    for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
        part = slice(start, start + _BLOCKS_AT_ONCE)
        scaled = blocks[part] * (1 / np.abs(blocks[part]).max(1, keepdims=True).clip(1e-38))
        for midpoint in (_NF4[:-1] + _NF4[1:]) / 2:
            codes[part] += (scaled > midpoint).view(np.uint8)
    return codes


def expand(parts: Parts, code_book: str) -> Tensor:
    codes, scales = parts
    run = run_length(codes.shape[1])

    def read(index: Index) -> np.ndarray:
        runs = np.arange(index[1].start, index[1].stop) // run
        factors = scales.read((index[0], slice(int(runs[0]), int(runs[-1]) + 1)))
        return CODE_BOOKS[code_book][codes.read(index)] * factors[:, runs - runs[0]]

    return Tensor(codes.shape, read, parts)


def kernel_parts(tensor: Tensor, transposed: bool, code_book: str) -> Parts:
    """As the file holds them, if it does. bitsandbytes quantizes a `Conv1D` as a `Linear`."""
    if tensor.parts is not None:
        return tensor.parts
    if code_book != "nf4":
        raise UserError("The model's config says FP4, but one of its kernels is not quantized.")
    return quantize(tensor.transposed() if transposed else tensor)


def kernel_readers(
    link: Link, parts: Mapping[str, Parts], scales: ParamSpec
) -> tuple[Reader, Reader]:
    """Readers for the codes and the scales of the `FourBitKernel` that stands for `link`."""
    unpacked = Link(link.param_spec, link.names, rows=link.rows)
    read_codes = unpacked.reader({name: parts[name][0] for name in link.names})
    axis = link.param_spec.axes.index("embed")

    def read_packed(index: Index) -> np.ndarray:
        doubled = slice(2 * index[axis].start, 2 * index[axis].stop)
        codes = read_codes((*index[:axis], doubled, *index[axis + 1 :]))
        high, low = (codes[(slice(None),) * axis + (slice(i, None, 2),)] for i in (0, 1))
        return high << 4 | low

    scales_link = Link(scales, link.names, rows=link.rows)
    return read_packed, scales_link.reader({name: parts[name][1] for name in link.names})


def stored_code_book(settings: Any, source: str) -> str:
    """From a config's `quantization_config`."""
    method = settings.get("quant_method") or settings.get("quant_algo") or "bitsandbytes"
    code_book = settings.get("bnb_4bit_quant_type", "fp4")
    if method != "bitsandbytes" or not settings.get("load_in_4bit") or code_book not in CODE_BOOKS:
        if method == "bitsandbytes":
            method = "8-bit bitsandbytes" if settings.get("load_in_8bit") else "an unnamed method"
        raise UserError(
            f"{source} is quantized with {method}, in a form that jaxrm can't read. It reads FP8, "
            "MXFP4 and the 4-bit format of bitsandbytes. Or name the original model, with "
            "--model.quantize nf4."
        )
    return code_book


def expand_saved(tensors: Mapping[str, Tensor], source: str) -> dict[str, Tensor]:
    """Put one tensor of (outputs, inputs) in the place of each group that bitsandbytes saved."""
    result = dict(tensors)
    for name in tensors:
        if match := re.fullmatch(r"(.*)\.quant_state\.bitsandbytes__(nf4|fp4)", name):
            kernel, code_book = match.groups()
            state = json.loads(result.pop(name).whole().tobytes())
            ends = ["", ".absmax", ".quant_map"]
            if "nested_offset" in state:
                ends += [".nested_absmax", ".nested_quant_map"]
            if missing := [kernel + end for end in ends if kernel + end not in result]:
                raise UserError(f"{source} lacks {some(missing)}.")
            if state["blocksize"] % BLOCK:
                raise UserError(
                    f"{source}: {kernel} has blocks of {state['blocksize']}, and jaxrm reads "
                    f"multiples of {BLOCK}."
                )
            group = {end: result.pop(kernel + end) for end in ends}
            result[kernel] = expand(_saved_parts(group, state), code_book)
    return result


def _saved_parts(group: Mapping[str, Tensor], state: Mapping[str, Any]) -> Parts:
    outputs, inputs = state["shape"]
    run, packed = run_length(inputs), group[""]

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
        if "nested_offset" in state:  # The scales are quantized too, to eight bits.
            factors = group[".nested_absmax"].whole().repeat(state["nested_blocksize"])
            absmax = group[".nested_quant_map"].whole()[absmax] * factors[: len(absmax)]
            absmax += np.float32(state["nested_offset"])
        rows, runs = np.ogrid[index]
        return absmax[(rows * inputs + runs * run) // state["blocksize"]]

    return Tensor((outputs, inputs), codes), Tensor((outputs, inputs // run), scales)
