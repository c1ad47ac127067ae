"""A head's first weights: those in a file, or new ones."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jaxrm.data.score_spec import ReadAt, ScoreSpec
from jaxrm.errors import UserError
from jaxrm.hf.links import check_strictly, some
from jaxrm.hf.reading.hub import VALUE_HEAD_FILES
from jaxrm.hf.reading.tensors import Tensor
from jaxrm.models.heads import HeadKind
from jaxrm.parallel.placement import Reader
from jaxrm.parallel.sharding import ParamSpec

VERIFIER_FILE = "verifier.pth"
SIDE_FILES = (*VALUE_HEAD_FILES, VERIFIER_FILE)
"""Files that hold the head of the causal LM or adapter in whose folder they lie."""

_ROWS_AT_ONCE = 4096


@dataclasses.dataclass(frozen=True)
class StoredHead:
    source: str
    names: Mapping[str, str]
    """From our weights to the file's tensors."""
    tensors: Callable[[], Mapping[str, Tensor]]
    """Called late, so that a classifier can be planned for without its weights."""
    labels: tuple[str, ...]
    kind: HeadKind = "hidden"
    per_token: bool = False

    @classmethod
    def among(
        cls,
        tensors: Mapping[str, Tensor],
        names: Mapping[str, str],
        source: str,
        kind: HeadKind = "hidden",
        per_token: bool = False,
    ) -> "StoredHead":
        if missing := [name for name in names.values() if name not in tensors]:
            raise UserError(f"{source} lacks {some(missing)}, of its head.")
        shape = tensors[names["head.kernel"]].shape
        labels = tuple(f"LABEL_{i}" for i in range(shape[0] if len(shape) == 2 else 1))
        return cls(source, names, lambda: tensors, labels, kind, per_token)

    def score_spec(self, outputs: tuple[str, ...]) -> ScoreSpec:
        """All that its shape tells. A token classifier with two outputs rates steps."""
        if self.per_token and len(outputs) == 2:
            return ScoreSpec.of_steps(outputs, tokens_known=False)
        read_at: ReadAt = "tokens" if self.per_token else "end"
        return ScoreSpec(outputs, read_at=read_at, tokens_known=False)

    def readers(self, param_specs: Mapping[str, ParamSpec]) -> dict[str, Reader]:
        found = {
            name: tensor if tensor.shape else Tensor.of(tensor.whole().reshape(1))
            for name, tensor in self.tensors().items()
            if name in self.names.values()
        }
        wanted = {theirs: param_specs[ours].shape for ours, theirs in self.names.items()}
        check_strictly(wanted, found, self.source)
        return {ours: found[theirs].read for ours, theirs in self.names.items()}


def new_head(
    param_specs: Mapping[str, ParamSpec], init: str, seed: int, output_table: Callable[[], Tensor]
) -> dict[str, Reader]:
    shape = param_specs["head.kernel"].shape
    kernels: dict[str, Callable[[], np.ndarray]] = {
        "zero": lambda: np.zeros(shape),
        "normal": lambda: np.random.default_rng(seed).normal(0, 0.02, shape),
        "mean_embedding": lambda: np.broadcast_to(_mean_row(output_table()), shape),
    }
    kernel = functools.cache(kernels[init])
    readers: dict[str, Reader] = {
        "head.kernel": lambda index: kernel()[index],
        "head.bias": np.zeros(shape[0]).__getitem__,
        "head.gain": np.ones(1).__getitem__,
        "head.shift": np.zeros(1).__getitem__,
    }
    return {name: read for name, read in readers.items() if name in param_specs}


def table_rows(table: Tensor, ids: Sequence[int]) -> np.ndarray:
    columns = slice(0, table.shape[1])
    return np.concatenate([table.read((slice(i, i + 1), columns)) for i in ids]).astype(float)


def _mean_row(table: Tensor) -> np.ndarray:
    rows = table.shape[0]
    return weigh_rows(np.full((1, rows), 1 / rows), table)[0]


def weigh_rows(weights: np.ndarray, table: Tensor) -> np.ndarray:
    """`weights @ table` in float64, without holding the table."""
    rows, width = table.shape
    parts = [slice(i, min(i + _ROWS_AT_ONCE, rows)) for i in range(0, rows, _ROWS_AT_ONCE)]
    return np.sum(
        [weights[:, p] @ table.read((p, slice(0, width))).astype(float) for p in parts], 0
    )
