"""Match our weights with a family's tensors, in both directions."""

import dataclasses
import functools
import re
import threading
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from jaxrm.errors import UserError
from jaxrm.hf.family import Family
from jaxrm.hf.reading.tensors import Tensor
from jaxrm.models.spec import DecoderSpec
from jaxrm.parallel.placement import Index, Reader, extent, is_read_by_layer, whole
from jaxrm.parallel.sharding import ParamSpec


@dataclasses.dataclass(frozen=True, eq=False)
class Link:
    """One weight of ours, and the tensors of theirs that hold it.

    That is one tensor, one for each layer, or one for each expert of each layer in turn.
    """

    param_spec: ParamSpec
    names: tuple[str, ...]
    transposed: bool = False
    rows: np.ndarray | None = None
    """Where each of our rows stands among theirs, if they are reordered or fused with others."""
    fused_rows: int = 0
    """How many rows their tensor has, if it holds other weights of ours too."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one tensor, in our orientation."""
        return self.param_spec.shape[self.param_spec.stacked :]

    @property
    def whole_shape(self) -> tuple[int, ...]:
        """Of one of their tensors, in our orientation."""
        return (self.fused_rows or self.shape[0], *self.shape[1:])

    @property
    def their_shape(self) -> tuple[int, ...]:
        return self.whole_shape[::-1] if self.transposed else self.whole_shape

    @property
    def modules(self) -> tuple[str, ...]:
        return tuple(name.rpartition(".")[0] for name in self.names)

    def reader(self, tensors: Mapping[str, Tensor]) -> Reader:
        stacked = self.param_spec.stacked
        numbers = np.arange(len(self.names)).reshape(self.param_spec.shape[:stacked])

        def read(index: Index) -> np.ndarray:
            if not stacked:
                return self._read_one(tensors[self.names[0]], index)
            names = [self.names[i] for i in numbers[index[:stacked]].flat]
            blocks = [self._read_one(tensors[name], index[stacked:]) for name in names]
            joined = np.stack(blocks) if len(blocks) > 1 else blocks[0]  # One needs no copy.
            return joined.reshape(*extent(index[:stacked]), *blocks[0].shape)

        return read

    def _read_one(self, tensor: Tensor, index: Index) -> np.ndarray:
        wanted = None
        if self.rows is not None:
            wanted = self.rows[index[0]]
            index = (slice(int(wanted.min()), int(wanted.max()) + 1), *index[1:])
        block = tensor.read(index[::-1]).T if self.transposed else tensor.read(index)
        return block if wanted is None else block[wanted - wanted.min()]

    def tensors(self, read: Reader) -> Iterator[Tensor]:
        """Yield their tensor for each name. In a fused one, the other weights' rows are zero.

        A block of a checkpoint may cost as much as its layer. So a layer, or all of a small stack,
        is read whole when it is first needed, and is kept for as long as one of its tensors is.
        """
        parts = [whole(self.param_spec.shape)]
        if is_read_by_layer(self.param_spec):
            parts = [(slice(i, i + 1), *parts[0][1:]) for i in range(self.param_spec.shape[0])]
        for part in parts:
            load = _once(functools.partial(read, part))
            for place in np.ndindex(extent(part[: self.param_spec.stacked])):
                tensor = Tensor(self.whole_shape, functools.partial(self._their_block, load, place))
                yield tensor.transposed() if self.transposed else tensor

    def _their_block(
        self, load: Callable[[], np.ndarray], place: tuple[int, ...], index: Index
    ) -> np.ndarray:
        ours = load()[place]
        if self.rows is None:
            return ours[index]
        block = np.zeros(extent(index), ours.dtype)
        inside = (index[0].start <= self.rows) & (self.rows < index[0].stop)
        block[self.rows[inside] - index[0].start] = ours[(inside, *index[1:])]
        return block

    def their_tensors(self, read: Reader) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the name and the values of each of their tensors."""
        return zip(self.names, map(Tensor.whole, self.tensors(read)), strict=True)


def _once(load: Callable[[], np.ndarray]) -> Callable[[], np.ndarray]:
    """Return a function that calls `load` once, also if several threads call it together."""
    lock, cached = threading.Lock(), functools.cache(load)

    def loaded() -> np.ndarray:
        with lock:
            return cached()

    return loaded


def link_decoder(
    family: Family, spec: DecoderSpec, param_specs: Mapping[str, ParamSpec]
) -> dict[str, Link]:
    return {name: _link(family, spec, name, param_specs) for name in param_specs}


def _link(
    family: Family, spec: DecoderSpec, name: str, param_specs: Mapping[str, ParamSpec]
) -> Link:
    param_spec, (_, first, *inside) = param_specs[name], name.split(".")
    suffix = "bias" if name.endswith(".bias") else "weight"
    if first == "unembed":
        return Link(param_spec, (f"{family.lm_head}.weight",))
    if param_spec.layers is None:
        module = ".".join([first, *inside])
        theirs = family.modules.get(module) or family.modules[module.rpartition(".")[0]]
        return Link(param_spec, (f"{family.root}.{theirs}.{suffix}",))
    module = ".".join(part for part in inside if not part.isdecimal())
    if module in family.layer_modules:
        suffix = ""
    else:
        module = module.rpartition(".")[0]
    theirs = family.layer_modules[module]
    names = tuple(f"{family.stack}.{i}.{theirs}.{suffix}".rstrip(".") for i in param_spec.layers)
    if "experts" in param_spec.axes:
        names = tuple(n.replace("*", str(i)) for n in names for i in range(param_spec.shape[1]))
    link = Link(param_spec, names, family.conv1d and inside[-1] == "kernel")
    slices = [name.replace(module, ours) for ours in family.slices_of(theirs)]
    sizes = {
        part: param_specs[part].shape[param_spec.stacked] for part in slices if part in param_specs
    }
    fused_rows = sum(sizes.values()) if len(sizes) > 1 else 0
    if module in family.rows:
        rows = family.rows[module](spec.layers[param_spec.layers[0]])
    elif fused_rows:
        rows = np.arange(sizes[name]) + sum(sizes.get(p, 0) for p in slices[: slices.index(name)])
    else:
        return link
    return dataclasses.replace(link, rows=rows, fused_rows=fused_rows)


def check_strictly(
    wanted: Mapping[str, tuple[int, ...]],
    tensors: Mapping[str, Tensor],
    source: str,
    ignored: str = "^",
) -> None:
    """Every tensor is there in the right shape, and is used or its name ends in `ignored`."""
    if missing := [name for name in wanted if name not in tensors]:
        raise UserError(f"{source} lacks {some(missing)}.")
    unknown = [n for n in tensors if n not in wanted and not re.search(f"({ignored})$", n)]
    if unknown:
        raise UserError(f"{source} holds {some(unknown)}, which its config has no place for.")
    for name, shape in wanted.items():
        if tensors[name].shape != shape:
            raise UserError(
                f"{source}: {name} has the shape {tensors[name].shape}, not {shape} as its "
                "config says."
            )


def some(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"the tensor{'s' if len(names) > 1 else ''} {', '.join(names[:3])}{more}"
