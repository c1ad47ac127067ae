"""Move low-rank terms between our stacked slots and PEFT's one pair of factors a projection."""

import collections
import functools
import zlib
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from jaxrm.errors import UserError
from jaxrm.hf.adapters.peft import Factors, is_named
from jaxrm.hf.links import Link
from jaxrm.hf.reading.tensors import Tensor
from jaxrm.parallel.placement import Index, Reader
from jaxrm.parallel.sharding import ParamSpec

TERMS = ("adapter", "lora")
"""The names of a `Linear`'s low-rank terms: the frozen one, and the one that trains."""


def choose_targets(modules: Sequence[str], targets: Sequence[str]) -> list[str]:
    """Those of a layer's projections that `--model.lora_targets` names."""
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


def new_factors(module: str, shape: tuple[int, ...], rank: int, alpha: float, seed: int) -> Factors:
    """As in PEFT: `a` is uniform within 1 / sqrt(inputs), and `b` is zero."""
    outputs, inputs = shape

    def read_a(index: Index) -> np.ndarray:
        rng = np.random.default_rng([seed, zlib.crc32(module.encode())])
        return rng.uniform(-1, 1, (rank, inputs))[index] / np.sqrt(inputs)

    b = Tensor.of(np.broadcast_to(0.0, (outputs, rank)))
    return Factors(Tensor((rank, inputs), read_a), b, alpha / rank)


def _term_links(
    term: str, links: Mapping[str, Link], param_specs: Mapping[str, ParamSpec]
) -> Iterable[dict[str, Link]]:
    """For each stacked term, the links of `a`, `b` and `scale`, named by their modules.

    The term of a fused tensor has one `a`, and a `b` and a `scale` for each slice.
    """
    terms: dict[tuple[str, ...], dict[str, Link]] = {}
    for name, link in links.items():
        for part in ("a", "b", "scale"):
            if (path := f"{name.removesuffix('.kernel')}.{term}.{part}") in param_specs:
                rows = (link.rows, link.fused_rows) if part == "b" else (None, 0)
                own = Link(param_specs[path], link.modules, rows=rows[0], fused_rows=rows[1])
                terms.setdefault(link.modules, {})[path] = own
    return terms.values()


def term_readers(
    term: str,
    factors: Mapping[str, Factors],
    links: Mapping[str, Link],
    param_specs: Mapping[str, ParamSpec],
) -> dict[str, Reader]:
    readers = {}
    for parts in _term_links(term, links, param_specs):
        for name, link in parts.items():
            shape = link.whole_shape
            read = functools.partial(_read_padded, name.rpartition(".")[2], shape)
            readers[name] = link.reader(
                {m: Tensor(shape, functools.partial(read, factors.get(m))) for m in link.names}
            )
    return readers


def _read_padded(
    part: str, shape: tuple[int, ...], factors: Factors | None, index: Index
) -> np.ndarray:
    padded = np.zeros(shape, np.float32)
    if factors is not None and part == "scale":
        padded[:] = factors.scale
    elif factors is not None:
        found = getattr(factors, part).whole()
        padded[: found.shape[0], : found.shape[1]] = found
    return padded[index]


def joined_factors(
    readers: Mapping[str, Reader], links: Mapping[str, Link], param_specs: Mapping[str, ParamSpec]
) -> dict[str, Factors]:
    """Each projection's terms as one, without the ranks that only pad a stack."""
    joined: dict[str, Factors] = {}
    for parts in (parts for term in TERMS for parts in _term_links(term, links, param_specs)):
        by_part = (link.their_tensors(readers[name]) for name, link in parts.items())
        for layer in zip(*by_part, strict=True):
            module, found = layer[0][0], collections.defaultdict(list)
            for name, (_, array) in zip(parts, layer, strict=True):
                found[name.rpartition(".")[2]].append(array)
            a, b = found["a"][0], functools.reduce(np.add, found["b"])
            used, scale = a.any(1) | b.any(0), float(found["scale"][0][0])
            if not used.any() or not scale:
                continue
            a, b = a[used], b[:, used]
            if other := joined.get(module):
                a = np.concatenate([other.a.whole(), a])
                b = np.concatenate([other.b.whole() * (other.scale / scale), b], axis=1)
            joined[module] = Factors(Tensor.of(a), Tensor.of(b), scale)
    return joined
