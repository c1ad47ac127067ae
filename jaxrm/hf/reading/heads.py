"""Give a head its initial weights, from a file or newly initialized."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jaxrm.data.score_spec import ReadAt, ScoreSpec
from jaxrm.errors import UserError
from jaxrm.hf.reading.hub import VALUE_HEAD_FILES
from jaxrm.hf.reading.tensors import Tensor
from jaxrm.hf.weight_mapping import check_tensors, describe_tensors
from jaxrm.models.heads import HeadKind
from jaxrm.parallel.placement import Reader
from jaxrm.parallel.sharding import ParamSpec

VERIFIER_FILE = "verifier.pth"
SIDE_FILES = (*VALUE_HEAD_FILES, VERIFIER_FILE)
"""The files that can hold a head beside a causal LM or an adapter."""

_ROWS_AT_ONCE = 4096


@dataclasses.dataclass(frozen=True)
class StoredHead:
    """This describes a head in a model's files, whose tensors are read on demand."""

    source: str
    names: Mapping[str, str]
    """A map from the weights of jaxrm's head to the file's tensors."""
    tensors: Callable[[], Mapping[str, Tensor]]
    """A function that opens the file. It is called late, so that planning needs no weights."""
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
        """Return the head made of the tensors `names`. Raise a `UserError` if one is missing."""
        if missing := [name for name in names.values() if name not in tensors]:
            raise UserError(f"{source} lacks {describe_tensors(missing)}, of its head.")
        shape = tensors[names["head.kernel"]].shape
        labels = tuple(f"LABEL_{i}" for i in range(shape[0] if len(shape) == 2 else 1))
        return cls(source, names, lambda: tensors, labels, kind, per_token)

    def score_spec(self, outputs: tuple[str, ...]) -> ScoreSpec:
        """Infer a `ScoreSpec` from the head's shape. A two-label token classifier is a PRM."""
        if self.per_token and len(outputs) == 2:
            return ScoreSpec.of_steps(outputs, tokens_known=False)
        read_at: ReadAt = "tokens" if self.per_token else "end"
        return ScoreSpec(outputs, read_at=read_at, tokens_known=False)

    def readers(self, param_specs: Mapping[str, ParamSpec]) -> dict[str, Reader]:
        tensors = {
            name: tensor if tensor.shape else Tensor.of(tensor.whole().reshape(1))
            for name, tensor in self.tensors().items()
            if name in self.names.values()
        }
        shapes = {hf_name: param_specs[weight].shape for weight, hf_name in self.names.items()}
        check_tensors(shapes, tensors, self.source)
        return {weight: tensors[hf_name].read for weight, hf_name in self.names.items()}


def new_head(
    param_specs: Mapping[str, ParamSpec], init: str, seed: int, output_table: Callable[[], Tensor]
) -> dict[str, Reader]:
    """Return readers of a new head's weights. `init` is the value of `--model.head_init`."""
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
    """Return the rows `ids` of an embedding matrix, in float64."""
    columns = slice(0, table.shape[1])
    return np.concatenate([table.read((slice(i, i + 1), columns)) for i in ids]).astype(float)


def _mean_row(table: Tensor) -> np.ndarray:
    rows = table.shape[0]
    return weigh_rows(np.full((1, rows), 1 / rows), table)[0]


def weigh_rows(weights: np.ndarray, table: Tensor) -> np.ndarray:
    """Return `weights @ table` in float64, without loading the whole table."""
    rows, width = table.shape
    parts = [slice(i, min(i + _ROWS_AT_ONCE, rows)) for i in range(0, rows, _ROWS_AT_ONCE)]
    return np.sum(
        [weights[:, part] @ table.read((part, slice(0, width))).astype(float) for part in parts], 0
    )
