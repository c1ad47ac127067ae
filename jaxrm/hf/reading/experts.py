"""The two spellings of experts' tensors.

A family's table has a tensor for each projection of each expert, which `transformers` 4 and 5 both
load. Version 5 holds a layer's experts in two stacked tensors, and some files do too.
"""

import functools
from collections.abc import Iterator, Mapping

import numpy as np

from jaxrm.errors import UserError
from jaxrm.hf.family import Family
from jaxrm.hf.reading.tensors import Tensor
from jaxrm.models.spec import DecoderSpec, ExpertsSpec
from jaxrm.parallel.placement import Index

STACKED = {
    "mlp.experts.gate_up_proj": ("mlp.experts.gate", "mlp.experts.up"),
    "mlp.experts.down_proj": ("mlp.experts.down",),
}
"""From a stacked tensor to those of our modules whose rows it holds, one after the other."""
ROUTER = "mlp.gate.weight"
"""Its name beside stacked tensors, in every family."""


def routed_layers(family: Family, spec: DecoderSpec) -> Iterator[tuple[str, ExpertsSpec]]:
    """With how their tensors' names start."""
    for i, layer in enumerate(spec.layers):
        if isinstance(layer.mlp, ExpertsSpec):
            yield f"{family.root}.{family.modules['layers']}.{i}.", layer.mlp


def module_of(family: Family, layer: str, ours: str, expert: int = 0) -> str:
    return layer + family.layer_modules[ours].replace("*", str(expert))


def split(
    tensors: Mapping[str, Tensor], family: Family, spec: DecoderSpec, source: str
) -> dict[str, Tensor]:
    """`tensors` in the spelling of the family's table. Nothing is read."""
    result = dict(tensors)

    def add(module: str, tensor: Tensor, origin: str) -> None:
        if result.setdefault(f"{module}.weight", tensor) is not tensor:
            raise UserError(f"{source} holds both {origin} and {module}.weight. Remove one.")

    for layer, experts in routed_layers(family, spec):
        if router := result.pop(layer + ROUTER, None):
            add(module_of(family, layer, "mlp.router"), router, layer + ROUTER)
        wide = (experts.each.width, spec.hidden)
        for (name, parts), (rows, columns) in zip(STACKED.items(), (wide, wide[::-1]), strict=True):
            if (stack := result.pop(layer + name, None)) is None:
                continue
            if stack.shape != (shape := (experts.count, len(parts) * rows, columns)):
                raise UserError(
                    f"{source}: {layer}{name} has the shape {stack.shape}, not {shape} as its "
                    "config says."
                )
            for expert, i in np.ndindex(experts.count, len(parts)):
                part = Tensor((rows, columns), functools.partial(_read, stack, expert, i * rows))
                add(module_of(family, layer, parts[i], expert), part, layer + name)
    return result


def _read(stack: Tensor, expert: int, top: int, index: Index) -> np.ndarray:
    rows = slice(top + index[0].start, top + index[0].stop)
    return stack.read((slice(expert, expert + 1), rows, index[1]))[0]
