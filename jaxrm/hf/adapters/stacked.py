"""Convert LoRA on MoE experts between PEFT's stacked layout and one pair for each projection.

With `transformers` 5, PEFT has one A and one B for each stacked tensor. The rows of A are
expert-major, and the columns of B are rank-major. jaxrm has an A and a B for each projection of
each expert, as PEFT has with `transformers` 4.
"""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from jaxrm.hf.family import Family
from jaxrm.hf.reading.moe_tensors import StackedTensor, routers, stacks
from jaxrm.hf.reading.tensors import Tensor
from jaxrm.models.spec import DecoderSpec
from jaxrm.parallel.placement import Index

LoraTuple = tuple[Tensor, Tensor, float]
"""The matrices A and B, and the scale."""


def parameters(family: Family, spec: DecoderSpec) -> list[StackedTensor]:
    """Return the tensors that PEFT can adapt through its `target_parameters`."""
    return [*stacks(family, spec), *routers(family, spec)]


def routed_modules(family: Family, spec: DecoderSpec) -> set[str]:
    """Return the HF names of the projections of all routed experts, and of the routers."""
    return {
        module
        for parameter in parameters(family, spec)
        for expert in parameter.modules
        for module in expert
    }


def holders(names: Sequence[str]) -> list[str]:
    """Return the module under which PEFT saves each parameter's LoRA weights.

    If a module has several adapted parameters, each wrapper is the `base_layer` of the next.
    """
    owners = [name.rpartition(".")[0] for name in names]
    return [owner + ".base_layer" * owners[i + 1 :].count(owner) for i, owner in enumerate(owners)]


def split(parameter: StackedTensor, a: Tensor, b: Tensor, scale: float) -> dict[str, LoraTuple]:
    """Split a stacked tensor's LoRA weights by expert and projection.

    A projection of a fused tensor gets every rank except those that only the other projection uses.
    """
    experts, parts = len(parameter.modules), len(parameter.modules[0])
    rank, outputs = a.shape[0] // experts, b.shape[0] // parts
    used = np.asarray(b.whole().reshape(parts, outputs, rank, experts).any((1, 3)))

    def read_a(expert: int, ranks: np.ndarray, index: Index) -> np.ndarray:
        return _whole(a)[expert * rank + ranks][index]

    def read_b(expert: int, ranks: np.ndarray, part: int, index: Index) -> np.ndarray:
        return _whole(b)[part * outputs : (part + 1) * outputs, ranks * experts + expert][index]

    loras = {}
    for expert, part in np.ndindex(experts, parts):
        ranks = np.flatnonzero(used[part] | ~used.any(0))
        if len(ranks):
            loras[parameter.modules[expert][part]] = (
                Tensor((len(ranks), a.shape[1]), functools.partial(read_a, expert, ranks)),
                Tensor((outputs, len(ranks)), functools.partial(read_b, expert, ranks, part)),
                scale,
            )
    return loras


_whole = functools.lru_cache(2)(Tensor.whole)
"""A cached `Tensor.whole`. Experts are read in turn, and each has columns all over `b`."""


def join(parameter: StackedTensor, loras: Mapping[str, LoraTuple]) -> tuple[LoraTuple, int] | None:
    """Undo `split`. Return the LoRA weights and one expert's rank, or None if there are none."""
    grid = np.array(parameter.modules)
    by_position = {
        position: loras[module] for position, module in np.ndenumerate(grid) if module in loras
    }
    if not by_position:
        return None
    experts, parts = grid.shape
    first_a, first_b, scale = next(iter(by_position.values()))
    ranks = np.zeros(grid.shape, int)
    for position, (part_a, _, _) in by_position.items():
        ranks[position] = part_a.shape[0]
    starts = np.cumsum([0, *ranks.max(0)]).tolist()
    a = np.zeros((experts, starts[-1], first_a.shape[1]), np.float32)
    b = np.zeros((parts, first_b.shape[0], starts[-1], experts), np.float32)
    for (expert, part), (part_a, part_b, part_scale) in by_position.items():
        rank_slice = slice(starts[part], starts[part] + part_a.shape[0])
        a[expert, rank_slice] = part_a.whole()
        b[part, :, rank_slice, expert] = part_b.whole() * (part_scale / scale)
    a, b = a.reshape(-1, a.shape[-1]), b.reshape(-1, starts[-1] * experts)
    return (Tensor.of(a), Tensor.of(b), scale), starts[-1]
