"""Recognise reward models that need `trust_remote_code`, and read them without running it."""

import dataclasses
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from jaxrm.data.score_spec import Ending, ScoreSpec
from jaxrm.errors import UserError
from jaxrm.hf.reading.heads import StoredHead
from jaxrm.hf.reading.state_dicts import VALUE_HEAD
from jaxrm.hf.reading.tensors import Tensor

TWO_LAYERS = {
    "head.inner_kernel": "score.0.weight",
    "head.inner_bias": "score.0.bias",
    "head.kernel": "score.2.weight",
    "head.bias": "score.2.bias",
}
"""A map from jaxrm's weights to the tensors of Qwen's two-layer head."""
QWEN_CLASSES = {1: "Qwen2ForRewardModel", 2: "Qwen2ForProcessRewardModel"}
"""The classes that have Qwen's two-layer head, by their number of outputs."""
OPENRLHF_KEYS = ("value_head_prefix", "normalize_reward", "mean", "std")
_OPENRLHF_CLASSES = ("RewardModel", "CriticModel", "LLMForSequenceRegression")
_HAS_HEAD = r"Reward|Critic|Regression|[a-z\d]For(?!CausalLM|ConditionalGeneration)[A-Z]"


@dataclasses.dataclass(frozen=True)
class RemoteCodeModel:
    """This describes the head and the input format of a model that has a custom class."""

    names: Mapping[str, str]
    """A map from the weights of jaxrm's head to the model's tensors."""
    labels: tuple[str, ...] = ("score",)
    rates_steps: bool = False
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The `--data` settings that tokenize a text as the model's card does."""
    starts_with_bos: bool = False
    mean: float = 0.0
    deviation: float = 1.0
    ending: Ending = "whole"

    def score_spec(self, outputs: tuple[str, ...]) -> ScoreSpec:
        if self.rates_steps:
            return ScoreSpec.of_steps(outputs)
        return ScoreSpec(outputs, ending=self.ending, tokens_known=False)

    @property
    def has_bias(self) -> bool:
        return "head.bias" in self.names or self.mean != 0

    def tokenization(self, tokenizer: Any) -> dict[str, Any]:
        bos = {"prefix": tokenizer.bos_token or ""} if self.starts_with_bos else {}
        return {**self.settings, **bos}

    def head(self, source: str, tensors: Callable[[], Mapping[str, Tensor]]) -> StoredHead:
        """Return the head with the reward's mean and deviation folded in, so exports keep them."""
        if (self.mean, self.deviation) == (0, 1):
            return StoredHead(source, self.names, tensors, self.labels, per_token=self.rates_steps)
        kernel = self.names["head.kernel"]

        def normalized() -> dict[str, Tensor]:
            stored = tensors()
            if kernel not in stored:
                raise UserError(f"{source} lacks the tensor {kernel}, of its head.")
            return {
                kernel: Tensor.of(stored[kernel].whole().astype(float) / self.deviation),
                "mean": Tensor.of(np.array([-self.mean / self.deviation])),
            }

        names = {**self.names, **({"head.bias": "mean"} if self.has_bias else {})}
        return StoredHead(source, names, normalized, self.labels)


_QWEN_RM = RemoteCodeModel(TWO_LAYERS, settings={"as_chat": True})
_QWEN_PRM = RemoteCodeModel(
    TWO_LAYERS,
    labels=("wrong", "right"),
    rates_steps=True,
    settings={"as_chat": True, "step_separator": "<extra_0>", "step_break": "\n\n"},
)
_SKYWORK_PRM = RemoteCodeModel(
    VALUE_HEAD.head,
    rates_steps=True,
    settings={"as_chat": False, "step_separator": "\n", "steps_apart": True, "blank_steps": True},
    starts_with_bos=True,
)


def recognize(
    config: Mapping[str, Any], source: str, tensor_names: Callable[[], Collection[str]]
) -> RemoteCodeModel | None:
    """Return the description of a known custom class, or None.

    `tensor_names` is called only if the class name alone does not identify the head.
    """
    name = class_name(config)
    if name == QWEN_CLASSES[2]:
        return _QWEN_PRM
    if name == "Qwen2ForPrmModel":
        return _SKYWORK_PRM
    if name == QWEN_CLASSES[1]:
        return _SKYWORK_PRM if VALUE_HEAD.head["head.kernel"] in tensor_names() else _QWEN_RM
    if name not in _OPENRLHF_CLASSES:
        return None
    prefix = config.get("value_head_prefix") or (
        "value_head" if "value_head.weight" in tensor_names() else "score"
    )
    mean, deviation = config.get("mean", 0), config.get("std", 1)
    are_numbers = all(type(n) in (int, float) and math.isfinite(n) for n in (mean, deviation))
    if not (are_numbers and deviation > 0):
        raise UserError(
            f"The config.json of {source} has mean {mean!r} and std {deviation!r}. Both must be "
            "numbers, and std above 0. For raw scores, remove the two."
        )
    ending: Ending = "whole" if name == "CriticModel" else "eos"  # A critic got no added EOS.
    names = {"head.kernel": f"{prefix}.weight"}
    return RemoteCodeModel(names, mean=mean, deviation=deviation, ending=ending)


def trl_step_settings(tokenizer: Any) -> dict[str, Any]:
    """Return the tokenization settings that match TRL's `PRMTrainer`.

    It tokenizes the prompt, each step and each separator separately, and joins their ids after BOS.
    """
    adds_bos = tokenizer.bos_token_id in tokenizer.encode("")
    bos = "" if adds_bos else tokenizer.bos_token or ""
    return {"prefix": bos, "steps_apart": True, "prompt_ends_line": False}


def refuse_unknown_head(config: Mapping[str, Any], source: str) -> None:
    """Raise a `UserError` if the class name suggests a head, though none was found.

    The model would otherwise be loaded as a language model.
    """
    name = class_name(config)
    if re.search(_HAS_HEAD, name):
        raise UserError(
            f"{source} is a {name}, whose head jaxrm doesn't know, and it runs no code from a "
            "model's files. It reads transformers' sequence and token classifiers, TRL's value "
            "head, Qwen2.5-Math's RM and PRM, Skywork's PRM and OpenRLHF's reward models."
        )


def class_name(config: Mapping[str, Any]) -> str:
    return str((config.get("architectures") or [""])[0])
