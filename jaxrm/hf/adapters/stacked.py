"""LoRA on experts as PEFT holds it with `transformers` 5: one term for each stacked tensor.

Its `a` has the rows of each expert in turn, and its `b` has each rank's columns for all experts.
Here, each projection of each expert has a term of its own, as with `transformers` 4.
"""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from jaxrm.hf.family import Family
from jaxrm.hf.reading.experts import Stack, routers, stacks
from jaxrm.hf.reading.tensors import Tensor
from jaxrm.models.spec import DecoderSpec
from jaxrm.parallel.placement import Index

Term = tuple[Tensor, Tensor, float]
"""`a`, `b` and the scale."""


def parameters(family: Family, spec: DecoderSpec) -> list[Stack]:
    """The tensors that PEFT adapts by its `target_parameters`."""
    return [*stacks(family, spec), *routers(family, spec)]


def routed_modules(family: Family, spec: DecoderSpec) -> set[str]:
    return {m for parameter in parameters(family, spec) for own in parameter.modules for m in own}


def holders(names: Sequence[str]) -> list[str]:
    """The module under which each parameter's factors are saved. PEFT wraps one in the next."""
    owners = [name.rpartition(".")[0] for name in names]
    return [owner + ".base_layer" * owners[i + 1 :].count(owner) for i, owner in enumerate(owners)]


def split(parameter: Stack, a: Tensor, b: Tensor, scale: float) -> dict[str, Term]:
    """A projection gets every rank but those that only its neighbour uses."""
    experts, parts = len(parameter.modules), len(parameter.modules[0])
    rank, outputs = a.shape[0] // experts, b.shape[0] // parts
    used = np.asarray(b.whole().reshape(parts, outputs, rank, experts).any((1, 3)))

    def read_a(expert: int, ranks: np.ndarray, index: Index) -> np.ndarray:
        return _whole(a)[expert * rank + ranks][index]

    def read_b(expert: int, ranks: np.ndarray, part: int, index: Index) -> np.ndarray:
        return _whole(b)[part * outputs : (part + 1) * outputs, ranks * experts + expert][index]

    terms = {}
    for expert, part in np.ndindex(experts, parts):
        if len(ranks := np.flatnonzero(used[part] | ~used.any(0))):
            terms[parameter.modules[expert][part]] = (
                Tensor((len(ranks), a.shape[1]), functools.partial(read_a, expert, ranks)),
                Tensor((outputs, len(ranks)), functools.partial(read_b, expert, ranks, part)),
                scale,
            )
    return terms


_whole = functools.lru_cache(2)(Tensor.whole)
"""Experts are read one after the other, and each has columns all over `b`."""


def join(parameter: Stack, terms: Mapping[str, Term]) -> tuple[Term, int] | None:
    """The inverse of `split`, with the rank for one expert. None if no projection has a term."""
    grid = np.array(parameter.modules)
    found = {place: terms[module] for place, module in np.ndenumerate(grid) if module in terms}
    if not found:
        return None
    (experts, parts), (first_a, first_b, scale) = grid.shape, next(iter(found.values()))
    ranks = np.zeros(grid.shape, int)
    for place, (own_a, _, _) in found.items():
        ranks[place] = own_a.shape[0]
    starts = np.cumsum([0, *ranks.max(0)]).tolist()
    a = np.zeros((experts, starts[-1], first_a.shape[1]), np.float32)
    b = np.zeros((parts, first_b.shape[0], starts[-1], experts), np.float32)
    for (expert, part), (own_a, own_b, own_scale) in found.items():
        own = slice(starts[part], starts[part] + own_a.shape[0])
        a[expert, own] = own_a.whole()
        b[part, :, own, expert] = own_b.whole() * (own_scale / scale)
    a, b = a.reshape(-1, a.shape[-1]), b.reshape(-1, starts[-1] * experts)
    return (Tensor.of(a), Tensor.of(b), scale), starts[-1]
