"""The two spellings of experts' tensors.

A family's table has a tensor for each projection of each expert, as `transformers` 4 has. Version 5
holds a layer's experts in two stacked tensors, and some files do too.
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
"""From how the name of one expert's tensor ends to how that of the stack does."""


class Stack(NamedTuple):
    name: str
    modules: list[list[str]]
    """For each expert, the projections whose rows it holds. A router is a stack of one."""
    shape: tuple[int, int, int]
    """Experts, outputs and inputs."""


def stacks(family: Family, spec: DecoderSpec) -> Iterator[Stack]:
    """Of the experts, in the order of the model's own parameters."""
    for layer, experts in _routed_layers(family, spec):
        count, width = experts.count, experts.each.width
        for name, parts, shape in (
            ("gate_up_proj", ("gate", "up"), (count, 2 * width, spec.hidden)),
            ("down_proj", ("down",), (count, spec.hidden, width)),
        ):
            paths = dict.fromkeys(family.layer_modules[f"mlp.experts.{part}"] for part in parts)
            modules = [[layer + p.replace("*", str(i)) for p in paths] for i in range(count)]
            yield Stack(f"{layer}{family.stacking.experts}.{name}", modules, shape)


def routers(family: Family, spec: DecoderSpec) -> Iterator[Stack]:
    """Those that version 5 holds as bare parameters."""
    if family.stacking.router:
        for layer, experts in _routed_layers(family, spec):
            name, module = family.stacking.router, family.layer_modules["mlp.router"]
            yield Stack(
                f"{layer}{name}.weight", [[layer + module]], (1, experts.count, spec.hidden)
            )


def _routed_layers(family: Family, spec: DecoderSpec) -> Iterator[tuple[str, MoESpec]]:
    """With how their tensors' names start."""
    for i, layer in enumerate(spec.layers):
        if isinstance(layer.mlp, MoESpec):
            yield f"{family.stack}.{i}.", layer.mlp


def split(
    tensors: Mapping[str, Tensor], family: Family, spec: DecoderSpec, source: str
) -> dict[str, Tensor]:
    """`tensors` in the spelling of the family's table. Nothing is read."""
    result = dict(tensors)

    def add(name: str, tensor: Tensor, origin: str) -> None:
        if result.setdefault(name, tensor) is not tensor:
            raise UserError(f"{source} holds both {origin} and {name}. Remove one.")

    for router in routers(family, spec):
        if router.name in result:
            add(f"{router.modules[0][0]}.weight", result.pop(router.name), router.name)
    for stack, end in itertools.product(stacks(family, spec), _ENDS):
        name = stack.name + _ENDS[end]
        if name not in result:
            continue
        shape = stack.shape if end == ".weight" else stack.shape[:2]
        flipped = family.stacking.transposed
        stored = (shape[0], *reversed(shape[1:])) if flipped else shape
        found = result.pop(name)
        if found.shape != stored:
            raise UserError(
                f"{source}: {name} has the shape {found.shape}, not {stored} as its config says."
            )
        for expert, modules in enumerate(stack.modules):
            rows = shape[1] // len(modules)
            for i, module in enumerate(modules):
                read = functools.partial(_read, found, flipped, expert, i * rows)
                add(module + end, Tensor((rows, *shape[2:]), read), name)
    return result


def _read(stack: Tensor, flipped: bool, expert: int, top: int, index: Index) -> np.ndarray:
    index = (slice(top + index[0].start, top + index[0].stop), *index[1:])
    one = slice(expert, expert + 1)
    return stack.read((one, *index[::-1]))[0].T if flipped else stack.read((one, *index))[0]


def join(
    tensors: Iterable[tuple[str, Tensor]], family: Family, spec: DecoderSpec
) -> Iterator[tuple[str, Tensor]]:
    """`tensors` in a spelling that `transformers` reads. A stack's experts must come in a row."""
    stack_of = {
        module + end: stack.name + stack_end
        for stack in (stacks(family, spec) if family.stacking.always else ())
        for (module,) in stack.modules
        for end, stack_end in _ENDS.items()
    }
    for stack_name, group in itertools.groupby(tensors, lambda named: stack_of.get(named[0])):
        if stack_name is None:
            yield from group
        else:
            each = [t.transposed() if family.stacking.transposed else t for _, t in group]
            read = functools.partial(_read_stacked, each)
            yield stack_name, Tensor((len(each), *each[0].shape), read)


def _read_stacked(experts: list[Tensor], index: Index) -> np.ndarray:
    return np.stack([expert.read(index[1:]) for expert in experts[index[0]]])
