"""A model with its weights, as a stock class would hold them."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from jaxrm.data.score_spec import ScoreSpec
from jaxrm.data.tokenization.texts import Tokenization
from jaxrm.hf.adapters import lora
from jaxrm.hf.adapters.peft import LoraWeights
from jaxrm.hf.definition import ModelDefinition
from jaxrm.hf.reading import four_bit
from jaxrm.hf.reading.folder import Task
from jaxrm.hf.reading.heads import weigh_rows
from jaxrm.hf.reading.remote_code import TWO_LAYERS
from jaxrm.hf.reading.tensors import Tensor
from jaxrm.models.heads import HeadSpec
from jaxrm.nn.weight import FLOAT32
from jaxrm.parallel.placement import Index, Reader, whole

Named = Iterator[tuple[str, Tensor]]


@runtime_checkable
class CheckedReader(Protocol):
    """A `Reader` that checks its whole array before it returns any block."""

    def __call__(self, index: Index, /) -> np.ndarray:
        """Return a block of an array that has passed `check`."""

    def read_unchecked(self, index: Index) -> np.ndarray:
        """Return a block that only a later `check` vouches for."""

    def check(self) -> None:
        """Raise `DamagedFile` if the array has changed. Only what was not yet read is read."""


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    """A model with its weights, and all that is needed to use it as it was trained."""

    definition: ModelDefinition
    readers: Mapping[str, Reader]
    tokenization: Tokenization
    score_spec: ScoreSpec
    objective: dict[str, Any]
    """The settings of the loss that trained it. Empty for a model from elsewhere."""
    step: int | None = None
    """The step of the run that trained it, if that is known."""
    checkpoint: str | None = None
    """A fingerprint of the checkpoint that it is read from."""

    @property
    def task(self) -> Task:
        return self.definition.task(self.score_spec.per_token)

    @property
    def two_layers(self) -> bool:
        """Whether its head has two layers. No stock class does, so it keeps the one it came in."""
        return self.definition.head is not None and self.definition.head.two_layers

    @property
    def has_bias(self) -> bool:
        """Whether its head has one, once that is written as a head on the hidden state."""
        head = self.definition.head
        return head is not None and (head.bias or head.kind == "verifier")

    def metadata(self, exact: bool) -> dict[str, Any]:
        """Return an export's `jaxrm.json`. Only an `exact` one may stand in for its checkpoint."""
        return {
            "encoder": dataclasses.asdict(self.tokenization.settings),
            "score": self.score_spec.to_json(),
            "objective": self.objective,
            "step": self.step,
            "checkpoint": self.checkpoint if exact else None,
        }

    def with_head(
        self, kernel: np.ndarray, bias: np.ndarray | None, score_spec: ScoreSpec
    ) -> "TrainedModel":
        """Return the model with this head on the hidden state."""
        model = self.definition
        head = HeadSpec("hidden", len(kernel), bias is not None, two_layers=self.two_layers)
        model = ModelDefinition(
            model.base,
            model.config,
            outputs=head,
            logits=False,
            dtype=FLOAT32,
            training=False,
            initial=model.initial,
        )
        readers = {**self.readers, "head.kernel": kernel.__getitem__}
        if bias is not None:
            readers["head.bias"] = bias.__getitem__
        return dataclasses.replace(
            self, definition=model, readers=readers, score_spec=score_spec, checkpoint=None
        )

    @contextlib.contextmanager
    def checked_afterwards(self) -> Iterator["TrainedModel"]:
        """Give the same model, whose stored weights are read once, and checked on leaving."""
        stored = {n: read for n, read in self.readers.items() if isinstance(read, CheckedReader)}
        unchecked = {name: read.read_unchecked for name, read in stored.items()}
        yield dataclasses.replace(self, readers={**self.readers, **unchecked})
        for read in stored.values():
            read.check()

    def read(self, name: str) -> np.ndarray:
        return self.readers[name](whole(self.definition.param_specs[name].shape))

    def factors(self) -> dict[str, LoraWeights]:
        return lora.joined_weights(
            self.readers, self.definition.weight_mappings, self.definition.param_specs
        )

    def backbone_tensors(self, *, lm_head: bool, unquantized: bool = False) -> Named:
        """Yield the backbone's tensors, unread, with the low-rank terms merged in.

        A four-bit kernel has the values that the model computes with, unless `unquantized` asks
        for those that it was quantized from.
        """
        model = self.definition
        factors = {f"{module}.weight": terms for module, terms in self.factors().items()}
        holding: dict[tuple[str, ...], list[str]] = {}  # Several names where a tensor is fused.
        for name, link in (links := model.weight_mappings).items():
            if lm_head or name != "decoder.unembed":
                holding.setdefault(link.names, []).append(name)
        for names, (name, *others) in holding.items():
            if name in model.param_specs:
                parts = [links[n].tensors(self.readers[n]) for n in (name, *others)]
                tensors: Iterator[Tensor] = map(_fused, zip(*parts, strict=True))
            else:
                kernels = model.original_tensors if unquantized else self._expanded(name)
                tensors = (kernels[n] for n in names)
            for theirs, tensor in zip(names, tensors, strict=True):
                if theirs in factors:
                    tensor = factors[theirs].added_to(tensor, links[name].transposed)
                yield theirs, tensor

    def _expanded(self, name: str) -> dict[str, Tensor]:
        link = self.definition.weight_mappings[name]
        parts = self.definition.four_bit_parts(link)
        kernels = {n: four_bit.dequantize(p, self.definition.quant_type) for n, p in parts.items()}
        return {n: k.transposed() if link.transposed else k for n, k in kernels.items()}

    def quantization_error(self) -> float:
        """Return the norm of what quantization changed in the kernels, as a share of their norm."""
        changed = total = 0.0
        links = self.definition.weight_mappings
        for name in {
            links[n].names: n for n in links.keys() - self.definition.param_specs.keys()
        }.values():
            for theirs, kernel in self._expanded(name).items():
                original = self.definition.original_tensors[theirs].whole().astype(np.float32)
                changed += float(np.square(kernel.whole() - original).sum())
                total += float(np.square(original).sum())
        return (changed / total) ** 0.5 if total else 0.0

    def head_tensors(self) -> Named:
        return ((name, Tensor.of(array)) for name, array in self._head_arrays())

    def _head_arrays(self) -> Iterator[tuple[str, np.ndarray]]:
        if self.two_layers:
            yield from ((theirs, self.read(ours)) for ours, theirs in TWO_LAYERS.items())
        elif self.task == "sequence":
            yield "score.weight", self.folded_head()[0]
        elif self.task == "token":
            module = self.definition.base.family.token_head
            yield from zip((f"{module}.weight", f"{module}.bias"), self.folded_head(), strict=True)

    def folded_head(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the kernel and bias of the same head, written as one on the hidden state."""
        head, spec = self.definition.head, self.definition.spec
        assert head is not None
        kernel = self.read("head.kernel").astype(np.float64)
        bias = self.read("head.bias").astype(np.float64) if head.bias else np.zeros(head.outputs)
        if head.kind == "verifier":
            bias = bias + self.read("head.shift").astype(np.float64) * kernel.sum(1)
            kernel = kernel * self.read("head.gain").astype(np.float64)
        if head.kind == "vocabulary":
            kernel = weigh_rows(kernel * spec.logit_scale, self.output_table())
        return kernel, bias

    def output_table(self) -> Tensor:
        spec = self.definition.spec
        table = self.readers["decoder.embed" if spec.tied else "decoder.unembed"]
        return Tensor((spec.vocab, spec.hidden), table)


def _fused(parts: Sequence[Tensor]) -> Tensor:
    """Return the sum of `parts`, each of which is zero in the others' rows."""

    def read(index: Index) -> np.ndarray:
        return functools.reduce(np.add, (part.read(index) for part in parts))

    return Tensor(parts[0].shape, read)
