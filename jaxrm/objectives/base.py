"""What an objective is, and the logistic loss that pairs, outcomes and steps have in common."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrm.data.example import Example, Kind, Text
from jaxrm.data.example_set import ExampleSet
from jaxrm.data.score_spec import Scale, ScoreSpec
from jaxrm.data.tokenization.mode import TokenizationMode
from jaxrm.errors import UserError
from jaxrm.forest.readouts import Readouts
from jaxrm.models.forward import Result
from jaxrm.objectives.config import ObjectiveConfig
from jaxrm.objectives.reference import ReferenceValues

Scores = Float[Array, "... members outputs"]
Targets = Float[Array, "... values"]
Values = dict[str, Float[Array, "..."]]


class Objective:
    """The loss is a weighted sum of terms on scores, plus a weighted sum of token losses.

    An objective never sees rows, padding, devices or micro-batches.
    """

    kinds: ClassVar[tuple[Kind, ...]]
    """The records that it learns from, in order of preference."""
    options: ClassVar[tuple[str, ...]] = ()
    """The fields of `ObjectiveConfig` that it obeys. Any other must be left at its default."""
    uses_head: ClassVar[bool] = True
    uses_logits: bool = False
    """Whether it has a loss on tokens. One with a head must also work with this turned off."""
    uses_divergence: bool = False
    """Whether `combine` needs `means["kl"]`: the divergence from the LM without its extension."""
    reference: ReferenceValues | None = None
    """If it has these, the trainer fills them with its reads of the model before training."""
    scale: ClassVar[Scale] = "reward"
    per_token: ClassVar[bool] = False
    """Whether the trained head is meant to be read before a text's last token too."""
    mode: TokenizationMode = TokenizationMode()
    """Which spans it needs, and where its chats end."""
    label_names: tuple[str, ...] = ()
    """Of the data, once `for_data` has seen it."""

    def __init__(self, config: ObjectiveConfig) -> None:
        self.config = config
        for field in dataclasses.fields(config):
            obeyed = field.name in ("name", *self.options)
            if not obeyed and getattr(config, field.name) != field.default:
                raise UserError(
                    f"--objective.{field.name} does not apply to the objective {config.name}. "
                    f"Leave it at {field.default}."
                )

    def for_data(self, examples: ExampleSet) -> Self:
        """A copy that is fitted to these examples. Raises `UserError` if they don't suit it."""
        fitted = copy.copy(self)
        fitted.label_names = examples.label_names
        return fitted

    def output_names(
        self, label_names: tuple[str, ...], existing: tuple[str, ...] = ()
    ) -> tuple[str, ...]:
        """The head's outputs, for data with these labels and a model with `existing` outputs."""
        return ("score",)

    def score_spec(self, outputs: tuple[str, ...]) -> ScoreSpec:
        """Of the model that it trains, whose head has these outputs."""
        if not self.uses_head:
            return ScoreSpec(scale="log_probability", read_at="response")
        return ScoreSpec(
            outputs,
            self.scale,
            read_at="tokens" if self.per_token else "end",
            ending=self.mode.ending,
            pad_id=self.mode.pad_id,
            question=self.mode.question,
            rates_unfinished="labelled" in self.kinds and self.mode.ending != "reply_start",
        )

    def readouts(self, example: Example) -> Readouts:
        raise NotImplementedError

    def visit(self, example: Example, seed: int, epoch: int, index: int) -> Readouts:
        """The read-outs for training, which may depend on these three numbers and on no others."""
        return self.readouts(example)

    def measured(self, example: Example) -> Readouts:
        """The read-outs for evaluation. If they leave out the terms, `sums` stands in for those."""
        return self.readouts(example)

    def sums(self, item: Readouts, result: Result) -> tuple[dict[str, float], float]:
        """The weighted sums of `term_values` over terms too many to list, and their mass."""
        return {}, 0.0

    def term_values(self, scores: Scores, targets: Targets) -> Values:
        """Each term's `loss`, and metrics that are averaged like it. Finite for all zeros."""
        raise NotImplementedError

    def combine(self, means: dict[str, Array], token_loss: Array | None) -> dict[str, Array]:
        """The figures of a step or a set, with the whole `loss`. Linear in both arguments."""
        return means

    def derive(self, metrics: dict[str, float]) -> dict[str, float]:
        """What is reported, from the summed figures of a step or a set. It need not be linear."""
        return metrics

    def observe(self, item: Readouts, result: Result) -> Any:
        """The little that `set_metrics` needs of one example. The result itself is let go."""
        return None

    def set_metrics(self, observations: Sequence[Any]) -> dict[str, float]:
        """Metrics that are no mean over terms, from the observations in the data's own order."""
        return {}


def discounted(text: Text, discount: float) -> np.ndarray:
    """For each turn, the text's outcome, discounted by the turns that follow."""
    return text.labels[0] * discount ** np.arange(len(text.written()))[::-1]


def logistic_loss(logit: Array, label: Array, smoothing: float) -> Array:
    """`smoothing` is the probability that the label is flipped."""
    label = label + smoothing * (1 - 2 * label)
    return -label * jax.nn.log_sigmoid(logit) - (1 - label) * jax.nn.log_sigmoid(-logit)


def agreement(lead: Array, label: Array) -> Array:
    """1 if `lead` is on the label's side of zero, 0 if on the other, and half for a draw."""
    return (1 + jnp.sign(lead) * jnp.sign(label - 0.5)) / 2
