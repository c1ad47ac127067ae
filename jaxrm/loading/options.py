"""These options say how a model is loaded. Each is a command's flag, and a keyword in Python."""

import dataclasses
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from jaxrm.data.config import SpecialTokens
from jaxrm.errors import UserError
from jaxrm.models.config import Matmul
from jaxrm.nn.attention import AttentionChoice
from jaxrm.sections import TextOrObject, checked_argument

if TYPE_CHECKING:
    Name = str | Path
    OutputWeights = str | Mapping[str, float]
    AnyRecords = Name | Iterable[Mapping[str, Any]]
else:
    Name = OutputWeights = AnyRecords = TextOrObject  # The command line gives only texts.

ComputeType = Literal["auto", "float32", "bfloat16", "float16"]
Quantize = Literal["none", "nf4"]
Side = Literal["left", "right", "middle"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    """The devices on which a model runs."""

    mesh: str = "auto"
    """Sizes of dp, fsdp, cp and tp. One may be -1. `auto` replicates a model that fits."""
    cpu_devices: int | None = None
    """Emulate this many devices on the CPU."""
    dtype: ComputeType = "auto"
    """The compute type."""
    matmul: Matmul = "default"
    """With fp8, the layers' weights are held and multiplied in FP8, which changes scores by more
    than rounding. It is off by default, also for a model that trained with it."""

    @classmethod
    def among(cls, options: Any) -> dict[str, Any]:
        """Return the values of this class's own fields, from options that may have more."""
        return {field.name: getattr(options, field.name) for field in dataclasses.fields(cls)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadOptions(DeviceOptions):
    """The options that load any model, and that tokenize its texts."""

    max_length: Annotated[int, Field(ge=2)] | None = None
    """The most tokens in a text. By default, what the model trained with."""
    base: Name | None = None
    """The model that a state dict belongs to, or where an adapter's base is now."""
    quantize: Quantize | None = None
    """How the base was held when an adapter from elsewhere was trained."""
    attention: AttentionChoice | None = None
    """As in training. By default `auto`, or for a checkpoint what its run used."""
    as_chat: bool | None = None
    """Render a plain prompt, and its response, as turns of a chat. By default as in training."""
    allow_omissions: bool | None = None
    """Go on without a part of a record that can't reach the model, instead of refusing it. By
    default as in training."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoreOptions(LoadOptions):
    """The options that load a model to score with, and that define its score."""

    truncate: Side | None = None
    """Whether a longer text loses its start, its end or its middle. By default as in training."""
    special_tokens: SpecialTokens | None = None
    """Whether a control token that a message or a response spells is that token (parse), stays
    text, or stays text where it could forge a chat's turn (auto). By default as in training."""
    reference: Name | None = None
    """Score with a causal LM, by its log-probability ratio to this model. For DPO, its base."""
    weights: OutputWeights | None = None
    """Join the model's outputs into one score, as in helpfulness=1,verbosity=-0.2."""
    step_separator: str | None = None
    r"""What follows each step, as in '\n\n'. By default as in training, or for a process model
    from elsewhere a line break."""
    verdict_tokens: tuple[str, str] | None = None
    """A judge's words for no and yes, by default No Yes. A verdict is the logit of the second less
    that of the first."""
    verdict_prompt: str | None = None
    """The question that a verdict answers, after the record. It may name columns, as {reference}.
    With {criterion}, it is asked for each criterion of a rubric."""
    pairwise: bool = False
    """Show a judge both responses of a pair, in both orders, and average its preferences."""
    temperature: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """What a judge's logits are divided by. By default the one that its run fitted, or else 1."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(ScoreOptions):  # A command's subclass has more.
            annotation = _ANNOTATIONS[field.name]
            value = checked_argument(field.name, getattr(self, field.name), annotation)
            object.__setattr__(self, field.name, value)
        if self.step_separator == "":
            raise UserError("--step-separator can't be empty.")


_ANNOTATIONS = typing.get_type_hints(ScoreOptions, include_extras=True)
