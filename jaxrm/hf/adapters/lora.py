"""Convert LoRA weights between PEFT's A and B for each projection and jaxrm's stacked layers."""

import collections
import functools
import itertools
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from jaxrm.errors import UserError
from jaxrm.hf.adapters.peft import LoraWeights, is_named
from jaxrm.hf.reading.tensors import Tensor
from jaxrm.hf.weight_mapping import WeightMapping
from jaxrm.parallel.placement import Index, Reader
from jaxrm.parallel.sharding import ParamSpec

ADAPTER_NAMES = ("adapter", "lora")
"""The attributes for a `Linear`'s two LoRA adapters: the frozen one, and the one that trains."""


def choose_targets(modules: Sequence[str], targets: Sequence[str]) -> list[str]:
    """Return those of a layer's projections that `--model.lora_targets` names."""
    names = [name.strip() for target in targets for name in target.split(",")]
    if not names or "all-linear" in names:
        return list(modules)
    for name in names:
        if not any(is_named(module, [name]) for module in modules):
            raise UserError(
                f"--model.lora_targets: this model's layers have no projection {name!r}. They "
                f"have: {', '.join(modules)}. The part after the last dot is enough."
            )
    return [module for module in modules if is_named(module, names)]


def new_weights(
    module: str, shape: tuple[int, ...], rank: int, alpha: float, seed: int
) -> LoraWeights:
    """Initialize LoRA weights as PEFT does: `a` uniform within 1 / sqrt(inputs), and `b` zero."""
    outputs, inputs = shape

    def read_a(index: Index) -> np.ndarray:
        rng = np.random.default_rng([seed, zlib.crc32(module.encode())])
        return rng.uniform(-1, 1, (rank, inputs))[index] / np.sqrt(inputs)

    b = Tensor.of(np.broadcast_to(0.0, (outputs, rank)))
    return LoraWeights(Tensor((rank, inputs), read_a), b, alpha / rank)


def _lora_mappings(
    adapter: str, mappings: Mapping[str, WeightMapping], param_specs: Mapping[str, ParamSpec]
) -> Iterable[dict[str, WeightMapping]]:
    """For each stacked projection, map an adapter's `a`, `b` and `scale` to their HF modules.

    A fused HF tensor has one `a`, and a `b` and a `scale` for each of its slices.
    """
    by_modules: dict[tuple[str, ...], dict[str, WeightMapping]] = {}
    for name, kernel in mappings.items():
        for part in ("a", "b", "scale"):
            path = f"{name.removesuffix('.kernel')}.{adapter}.{part}"
            if path not in param_specs:
                continue
            mapping = WeightMapping(param_specs[path], kernel.modules)
            if part == "b":  # It has the kernel's rows.
                mapping = replace(mapping, rows=kernel.rows, fused_rows=kernel.fused_rows)
            by_modules.setdefault(kernel.modules, {})[path] = mapping
    return by_modules.values()


def adapter_readers(
    adapter: str,
    factors: Mapping[str, LoraWeights],
    mappings: Mapping[str, WeightMapping],
    param_specs: Mapping[str, ParamSpec],
) -> dict[str, Reader]:
    """Return readers of the stacked weights of `adapter`, from each HF module's `factors`."""
    readers = {}
    for parts in _lora_mappings(adapter, mappings, param_specs):
        for name, mapping in parts.items():
            shape = mapping.fused_shape
            read = functools.partial(_read_padded, name.rpartition(".")[2], shape)
            readers[name] = mapping.reader(
                {
                    module: Tensor(shape, functools.partial(read, factors.get(module)))
                    for module in mapping.names
                }
            )
    return readers


def _read_padded(
    part: str, shape: tuple[int, ...], factors: LoraWeights | None, index: Index
) -> np.ndarray:
    """Read a block of `a`, `b` or `scale`, padded with zeros to the stack's largest rank."""
    padded = np.zeros(shape, np.float32)
    if factors is not None and part == "scale":
        padded[:] = factors.scale
    elif factors is not None:
        values = getattr(factors, part).whole()
        padded[: values.shape[0], : values.shape[1]] = values
    return padded[index]


def joined_weights(
    readers: Mapping[str, Reader],
    mappings: Mapping[str, WeightMapping],
    param_specs: Mapping[str, ParamSpec],
) -> dict[str, LoraWeights]:
    """Return each HF module's LoRA weights, with the frozen and the trained adapter joined.

    Ranks that only pad a stack are dropped.
    """
    joined: dict[str, LoraWeights] = {}
    projections = (_lora_mappings(adapter, mappings, param_specs) for adapter in ADAPTER_NAMES)
    for parts in itertools.chain.from_iterable(projections):
        by_part = (mapping.hf_tensors(readers[name]) for name, mapping in parts.items())
        for layer in zip(*by_part, strict=True):
            module = layer[0][0]
            arrays = collections.defaultdict(list)
            for name, (_, array) in zip(parts, layer, strict=True):
                arrays[name.rpartition(".")[2]].append(array)
            a = arrays["a"][0]
            b = functools.reduce(np.add, arrays["b"])  # Each slice is zero in the others' rows.
            scale = float(arrays["scale"][0][0])
            used = a.any(1) | b.any(0)
            if not used.any() or not scale:
                continue
            a, b = a[used], b[:, used]
            if frozen := joined.get(module):
                a = np.concatenate([frozen.a.whole(), a])
                b = np.concatenate([frozen.b.whole() * (frozen.scale / scale), b], axis=1)
            joined[module] = LoraWeights(Tensor.of(a), Tensor.of(b), scale)
    return joined
