"""Convert between the two layouts of an MoE layer's tensors.

A family's `layer_modules` name a tensor for each projection of each expert, as `transformers` 4
does. Version 5 stacks a layer's experts into two tensors, and so do some files.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxrm.errors import UserError
from jaxrm.hf.family import Family
from jaxrm.hf.reading.tensors import Tensor
from jaxrm.models.spec import DecoderSpec, MoESpec
from jaxrm.parallel.placement import Index

_ENDS = {".weight": "", ".bias": "_bias"}
"""A map from the suffix of a per-expert tensor's name to that of the stacked tensor's."""


class StackedTensor(NamedTuple):
    """This describes a tensor of `transformers` 5 that holds a projection of all experts."""

    name: str
    modules: list[list[str]]
    """For each expert, the projections whose rows it holds. A router counts as one expert."""
    shape: tuple[int, int, int]
    """The numbers of experts, outputs and inputs."""


def stacks(family: Family, spec: DecoderSpec) -> Iterator[StackedTensor]:
    """Yield the stacked expert tensors, in the order of the HF model's parameters."""
    for prefix, moe in _moe_layers(family, spec):
        count, width = moe.count, moe.each.width
        for name, parts, shape in (
            ("gate_up_proj", ("gate", "up"), (count, 2 * width, spec.hidden)),
            ("down_proj", ("down",), (count, spec.hidden, width)),
        ):
            paths = dict.fromkeys(family.layer_modules[f"mlp.experts.{part}"] for part in parts)
            modules = [[prefix + path.replace("*", str(i)) for path in paths] for i in range(count)]
            yield StackedTensor(f"{prefix}{family.moe_layout.experts}.{name}", modules, shape)


def routers(family: Family, spec: DecoderSpec) -> Iterator[StackedTensor]:
    """Yield the MoE routers that `transformers` 5 holds as bare parameters."""
    if family.moe_layout.router:
        for prefix, moe in _moe_layers(family, spec):
            name, module = family.moe_layout.router, family.layer_modules["mlp.router"]
            yield StackedTensor(
                f"{prefix}{name}.weight", [[prefix + module]], (1, moe.count, spec.hidden)
            )


def _moe_layers(family: Family, spec: DecoderSpec) -> Iterator[tuple[str, MoESpec]]:
    """Yield the prefix of each MoE layer's tensor names, and the layer's spec."""
    for i, layer in enumerate(spec.layers):
        if isinstance(layer.mlp, MoESpec):
            yield f"{family.layers_path}.{i}.", layer.mlp


def split(
    tensors: Mapping[str, Tensor], family: Family, spec: DecoderSpec, source: str
) -> dict[str, Tensor]:
    """Return `tensors` with the stacked experts split into per-expert tensors. Nothing is read."""
    result = dict(tensors)

    def add(name: str, tensor: Tensor, origin: str) -> None:
        if result.setdefault(name, tensor) is not tensor:
            raise UserError(f"{source} holds both {origin} and {name}. Remove one.")

    for router in routers(family, spec):
        if router.name in result:
            add(f"{router.modules[0][0]}.weight", result.pop(router.name), router.name)
    for stack, suffix in itertools.product(stacks(family, spec), _ENDS):
        name = stack.name + _ENDS[suffix]
        if name not in result:
            continue
        shape = stack.shape if suffix == ".weight" else stack.shape[:2]
        transposed = family.moe_layout.transposed
        stored = (shape[0], *reversed(shape[1:])) if transposed else shape
        stacked = result.pop(name)
        if stacked.shape != stored:
            raise UserError(
                f"{source}: {name} has the shape {stacked.shape}, not {stored} as its config says."
            )
        for expert, modules in enumerate(stack.modules):
            rows = shape[1] // len(modules)
            for i, module in enumerate(modules):
                read = functools.partial(_read, stacked, transposed, expert, i * rows)
                add(module + suffix, Tensor((rows, *shape[2:]), read), name)
    return result


def _read(stack: Tensor, transposed: bool, expert: int, first_row: int, index: Index) -> np.ndarray:
    """Read a block of one expert's projection, which starts at `first_row` of the stack."""
    index = (slice(first_row + index[0].start, first_row + index[0].stop), *index[1:])
    experts = slice(expert, expert + 1)
    return (
        stack.read((experts, *index[::-1]))[0].T if transposed else stack.read((experts, *index))[0]
    )


def join(
    tensors: Iterable[tuple[str, Tensor]], family: Family, spec: DecoderSpec
) -> Iterator[tuple[str, Tensor]]:
    """Yield `tensors`, with the experts stacked if `transformers` needs that.

    The experts of one stacked tensor must be adjacent in `tensors`.
    """
    stack_of = {
        module + suffix: stack.name + stack_suffix
        for stack in (stacks(family, spec) if family.moe_layout.always_stacked else ())
        for (module,) in stack.modules
        for suffix, stack_suffix in _ENDS.items()
    }
    for stack_name, group in itertools.groupby(tensors, lambda named: stack_of.get(named[0])):
        if stack_name is None:
            yield from group
        else:
            experts = [
                tensor.transposed() if family.moe_layout.transposed else tensor
                for _, tensor in group
            ]
            read = functools.partial(_read_stacked, experts)
            yield stack_name, Tensor((len(experts), *experts[0].shape), read)


def _read_stacked(experts: list[Tensor], index: Index) -> np.ndarray:
    return np.stack([expert.read(index[1:]) for expert in experts[index[0]]])
