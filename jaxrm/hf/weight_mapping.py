"""Map jaxrm's weights to the tensors of a Hugging Face (HF) model, for import and export."""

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
class WeightMapping:
    """This maps one jaxrm weight to the HF tensors that hold its values.

    jaxrm stacks a weight over layers and MoE experts. So `names` has one tensor, one for each
    layer, or one for each expert of each layer, in layer-major order.
    """

    param_spec: ParamSpec
    names: tuple[str, ...]
    transposed: bool = False
    """Whether the HF tensor is (inputs, outputs). jaxrm's kernels are (outputs, inputs)."""
    rows: np.ndarray | None = None
    """The index in the HF tensor of each of the weight's rows, if they are reordered or fused."""
    fused_rows: int = 0
    """The number of rows in the HF tensor if it fuses several weights, or else 0."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the shape of the weight for one layer or one expert."""
        return self.param_spec.shape[self.param_spec.stacked :]

    @property
    def fused_shape(self) -> tuple[int, ...]:
        """Return `shape` with all the rows of the HF tensor, before any transposition."""
        return (self.fused_rows or self.shape[0], *self.shape[1:])

    @property
    def hf_shape(self) -> tuple[int, ...]:
        """Return the shape of one HF tensor as it is stored."""
        return self.fused_shape[::-1] if self.transposed else self.fused_shape

    @property
    def modules(self) -> tuple[str, ...]:
        """Return the HF module of each tensor."""
        return tuple(name.rpartition(".")[0] for name in self.names)

    def reader(self, tensors: Mapping[str, Tensor]) -> Reader:
        """Return a reader of the jaxrm weight that takes its values from the HF `tensors`."""
        stacked = self.param_spec.stacked
        name_indices = np.arange(len(self.names)).reshape(self.param_spec.shape[:stacked])

        def read(index: Index) -> np.ndarray:
            if not stacked:
                return self._read_one(tensors[self.names[0]], index)
            names = [self.names[i] for i in name_indices[index[:stacked]].flat]
            blocks = [self._read_one(tensors[name], index[stacked:]) for name in names]
            joined = np.stack(blocks) if len(blocks) > 1 else blocks[0]  # One needs no copy.
            return joined.reshape(*extent(index[:stacked]), *blocks[0].shape)

        return read

    def _read_one(self, tensor: Tensor, index: Index) -> np.ndarray:
        """Read the block `index` of one layer's or expert's weight from its HF tensor."""
        hf_rows = None
        if self.rows is not None:
            hf_rows = self.rows[index[0]]
            index = (slice(int(hf_rows.min()), int(hf_rows.max()) + 1), *index[1:])
        block = tensor.read(index[::-1]).T if self.transposed else tensor.read(index)
        return block if hf_rows is None else block[hf_rows - hf_rows.min()]

    def tensors(self, read: Reader) -> Iterator[Tensor]:
        """Yield a lazy HF tensor for each name. In a fused one, other weights' rows are zero.

        Reading a block from a checkpoint may cost as much as reading its layer. So a layer, or all
        of a small stack, is read whole when first needed, and is kept while any of its tensors is
        alive.
        """
        parts = [whole(self.param_spec.shape)]
        if is_read_by_layer(self.param_spec):
            parts = [(slice(i, i + 1), *parts[0][1:]) for i in range(self.param_spec.shape[0])]
        for part in parts:
            load = _once(functools.partial(read, part))
            for position in np.ndindex(extent(part[: self.param_spec.stacked])):
                tensor = Tensor(self.fused_shape, functools.partial(self._hf_block, load, position))
                yield tensor.transposed() if self.transposed else tensor

    def _hf_block(
        self, load: Callable[[], np.ndarray], position: tuple[int, ...], index: Index
    ) -> np.ndarray:
        """Return a block of the HF tensor at `position` in the stack that `load` gives."""
        weight = load()[position]
        if self.rows is None:
            return weight[index]
        block = np.zeros(extent(index), weight.dtype)
        inside = (index[0].start <= self.rows) & (self.rows < index[0].stop)
        block[self.rows[inside] - index[0].start] = weight[(inside, *index[1:])]
        return block

    def hf_tensors(self, read: Reader) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the name and the values of each HF tensor, given a reader of the jaxrm weight."""
        return zip(self.names, map(Tensor.whole, self.tensors(read)), strict=True)


def _once(load: Callable[[], np.ndarray]) -> Callable[[], np.ndarray]:
    """Return a function that calls `load` once, also if several threads call it together."""
    lock = threading.Lock()
    cached = functools.cache(load)

    def loaded() -> np.ndarray:
        with lock:
            return cached()

    return loaded


def map_decoder_weights(
    family: Family, spec: DecoderSpec, param_specs: Mapping[str, ParamSpec]
) -> dict[str, WeightMapping]:
    """Return the mapping to HF tensors of each of a decoder's weights."""
    return {name: _map_weight(family, spec, name, param_specs) for name in param_specs}


def _map_weight(
    family: Family, spec: DecoderSpec, name: str, param_specs: Mapping[str, ParamSpec]
) -> WeightMapping:
    """Return the mapping to HF tensors of the decoder's weight `name`."""
    param_spec = param_specs[name]
    _, top_module, *path = name.split(".")
    suffix = "bias" if name.endswith(".bias") else "weight"
    if top_module == "unembed":
        return WeightMapping(param_spec, (f"{family.lm_head}.weight",))
    if param_spec.layers is None:
        module = ".".join([top_module, *path])
        hf_module = family.modules.get(module) or family.modules[module.rpartition(".")[0]]
        return WeightMapping(param_spec, (f"{family.root}.{hf_module}.{suffix}",))

    module = ".".join(part for part in path if not part.isdecimal())
    if module in family.layer_modules:  # The family gives this weight's full HF name.
        hf_module = hf_name = family.layer_modules[module]
    else:
        module = module.rpartition(".")[0]
        hf_module = family.layer_modules[module]
        hf_name = f"{hf_module}.{suffix}"
    hf_names = tuple(f"{family.layers_path}.{i}.{hf_name}" for i in param_spec.layers)
    if "experts" in param_spec.axes:
        experts = range(param_spec.shape[1])
        hf_names = tuple(pattern.replace("*", str(i)) for pattern in hf_names for i in experts)
    mapping = WeightMapping(param_spec, hf_names, transposed=family.conv1d and path[-1] == "kernel")

    # These weights, this one among them, share the HF tensor.
    fused = [name.replace(module, other) for other in family.slices_of(hf_module)]
    row_counts = {
        part: param_specs[part].shape[param_spec.stacked] for part in fused if part in param_specs
    }
    fused_rows = sum(row_counts.values()) if len(row_counts) > 1 else 0
    if module in family.rows:
        rows = family.rows[module](spec.layers[param_spec.layers[0]])
    elif fused_rows:
        offset = sum(row_counts.get(part, 0) for part in fused[: fused.index(name)])
        rows = offset + np.arange(row_counts[name])
    else:
        return mapping
    return dataclasses.replace(mapping, rows=rows, fused_rows=fused_rows)


def check_tensors(
    shapes: Mapping[str, tuple[int, ...]],
    tensors: Mapping[str, Tensor],
    source: str,
    ignored: str = "^",
) -> None:
    """Raise a `UserError` for a missing, unexpected or misshapen tensor, as a strict load does.

    `shapes` has the expected tensors. Others are allowed if their names end in the regex `ignored`.
    """
    if missing := [name for name in shapes if name not in tensors]:
        raise UserError(f"{source} lacks {describe_tensors(missing)}.")
    unexpected = [n for n in tensors if n not in shapes and not re.search(f"({ignored})$", n)]
    if unexpected:
        raise UserError(
            f"{source} holds {describe_tensors(unexpected)}, which its config has no place for."
        )
    for name, shape in shapes.items():
        if tensors[name].shape != shape:
            raise UserError(
                f"{source}: {name} has the shape {tensors[name].shape}, not {shape} as its "
                "config says."
            )


def describe_tensors(names: list[str]) -> str:
    """Return a phrase for a message that names up to three tensors."""
    noun = "tensors" if len(names) > 1 else "tensor"
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"the {noun} {', '.join(names[:3])}{more}"
