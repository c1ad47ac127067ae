"""The base class of every loss, and the logistic loss that several of them share."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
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
from jaxrm.objectives.checks import ReadoutChecker
from jaxrm.objectives.reference import ReferenceValues

Scores = Float[Array, "... members outputs"]
Targets = Float[Array, "... values"]
Values = dict[str, Float[Array, "..."]]


class Objective:
    """A loss on the scores that a model gives at chosen tokens of an example's texts.

    A subclass sets `kinds` and defines two methods. `readouts` runs on the host, and lists the
    tokens at which an example is scored and the terms of its loss. `loss` is traced by JAX, and
    computes one term. A step's loss is the weighted mean of its terms. An objective never sees
    rows, padding, devices or micro-batches.

    The parameters of a subclass's constructor are its options, which `--objective.options` sets.

    Attributes:
        kinds: The kinds of example that it learns from, in order of preference: "preference"
            (ranked texts), "labelled" (one text with labels), "steps", "rollouts" or "text".
        outputs: A name for each output of the head.
        scale: What a score means. Only the differences of "reward" scores matter, "log_odds" are
            those of a right answer, and a "value" is on the labels' own scale.
        per_token: Whether the trained head may also be read before a text's last token.
    """

    kinds: ClassVar[tuple[Kind, ...]]
    outputs: tuple[str, ...] = ("score",)
    scale: Scale = "reward"
    per_token: bool = False

    name: ClassVar[str] = ""
    """The `--objective.name` of a built-in objective."""
    uses_head: bool = True
    uses_logits: bool = False
    """Whether it has a loss on tokens. One with a head must also work with this turned off."""
    uses_divergence: bool = False
    """Whether `combine` needs `means["kl"]`: the divergence from the LM without its extension."""
    reference: ReferenceValues | None = None
    """The scores of the model before training, if the loss needs them. The trainer fills it."""
    mode: TokenizationMode = TokenizationMode()
    """The spans that it needs in a chat, and where a chat ends."""
    label_names: tuple[str, ...] = ()
    """The names of the data's labels, once `for_data` has seen the data."""
    _checker: ReadoutChecker | None = None

    def readouts(self, example: Example) -> Readouts:
        """Return the tokens at which `example` is scored, and the terms of its loss."""
        raise NotImplementedError

    def loss(self, scores: Array, targets: Array) -> Array | Mapping[str, Array]:
        """Return one term's loss, or a dict with its "loss" and any metrics to average.

        Args:
            scores: The scores of the term's members, with the shape (members, outputs).
            targets: The term's row of `Terms.targets`.
        """
        raise NotImplementedError

    @property
    def is_built_in(self) -> bool:
        return bool(self.name) and type(self).__module__.startswith("jaxrm.")

    @property
    def has_users_readouts(self) -> bool:
        """Whether a user wrote its `readouts`, which are then checked."""
        return not self.is_built_in

    @property
    def title(self) -> str:
        """The name that messages and metrics give it."""
        return self.name if self.is_built_in else type(self).__name__

    @property
    def reads_one_place(self) -> bool:
        """Whether a head is read only at each text's last token, as a verdict is."""
        return self.uses_head and not self.per_token

    def for_data(self, examples: ExampleSet) -> Self:
        """Return a copy that is fitted to `examples`, or raise `UserError` if they don't suit."""
        fitted = copy.copy(self)
        fitted.label_names = examples.label_names
        if self.has_users_readouts:
            fitted._checker = ReadoutChecker(self.title)
            fitted._checker.refuse_ignored_columns(fitted.readouts, examples)
        return fitted

    def output_names(
        self, label_names: tuple[str, ...], existing: tuple[str, ...] = ()
    ) -> tuple[str, ...]:
        """Return the head's outputs, for these labels and a model with `existing` outputs."""
        return tuple(self.outputs)

    def score_spec(self, outputs: tuple[str, ...]) -> ScoreSpec:
        """Return what the scores of the trained model mean, if its head has these outputs."""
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

    def training_readouts(self, example: Example, seed: int, epoch: int, index: int) -> Readouts:
        """Return the read-outs to train on. They may depend on these numbers, and on no others."""
        return self.checked_readouts(example)

    def evaluation_readouts(self, example: Example) -> Readouts:
        """Return the read-outs to evaluate. If they have no terms, `term_sums` is used."""
        return self.checked_readouts(example)

    def checked_readouts(self, example: Example) -> Readouts:
        """Return `readouts`, which are validated and converted to arrays if a user wrote them."""
        item = self.readouts(example)
        if not self.has_users_readouts:
            return item
        return (self._checker or ReadoutChecker(self.title)).check(item)

    def term_sums(self, item: Readouts, result: Result) -> tuple[dict[str, float], float]:
        """Return the weighted sums of `term_values` and their mass, for too many terms to list."""
        return {}, 0.0

    def term_values(self, scores: Scores, targets: Targets) -> Values:
        """Return the `loss` and the metrics of many terms at once."""
        return map_over_terms(self.loss, self.title, targets.ndim - 1)(scores, targets)

    def combine(self, means: dict[str, Array], token_loss: Array | None) -> dict[str, Array]:
        """Return the whole `loss` and the metrics. This must be linear in both arguments."""
        return means

    def derive(self, metrics: dict[str, float]) -> dict[str, float]:
        """Return the metrics to report, from the sums over a step or a set. It may be nonlinear."""
        return metrics

    def observe(self, item: Readouts, result: Result) -> Any:
        """Return what `dataset_metrics` needs of one example, so that its result can be freed."""
        return None

    def dataset_metrics(self, observations: Sequence[Any]) -> dict[str, float]:
        """Return the metrics that are no mean over terms. Observations are in the data's order."""
        return {}


def map_over_terms(function: Any, title: str, axes: int) -> Any:
    """Map a user's function of one term over `axes` leading axes, and name its results.

    The function sees one term at a time, so it can't mix terms, and its result can't depend on how
    a step is split into micro-batches.
    """

    def one_term(*arguments: Array) -> Values:
        result = function(*arguments)
        values = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if isinstance(values.get("loss"), tuple | list | None):
            raise UserError(f"The loss {title} must return a number, or a dict with a 'loss'.")
        for name, value in values.items():
            if jnp.size(value) != 1:
                raise UserError(
                    f"The loss {title} must return one number as its {name}, but returns an array "
                    f"of the shape {jnp.shape(value)}. jaxrm takes the mean over the terms."
                )
        return {name: jnp.asarray(value, jnp.float32).reshape(()) for name, value in values.items()}

    mapped = one_term
    for _ in range(axes):
        mapped = jax.vmap(mapped)
    return mapped


def options_of(objective: Objective) -> dict[str, Any]:
    """Return the options of a built-in objective, which are the fields of its dataclass."""
    return dataclasses.asdict(objective) if dataclasses.is_dataclass(objective) else {}


def discounted(text: Text, discount: float) -> np.ndarray:
    """Return the text's outcome for each turn, discounted once for each turn that follows."""
    turns_left = np.arange(len(text.written()))[::-1]
    return text.labels[0] * discount**turns_left


def logistic_loss(logit: Array, label: Array, smoothing: float) -> Array:
    """Return the binary cross-entropy. `smoothing` is the probability that the label is flipped."""
    label = label + smoothing * (1 - 2 * label)
    return -label * jax.nn.log_sigmoid(logit) - (1 - label) * jax.nn.log_sigmoid(-logit)


def agreement(lead: Array, label: Array) -> Array:
    """Return 1 if `lead` is on the label's side of zero, 0 if on the other, and half for a draw."""
    return (1 + jnp.sign(lead) * jnp.sign(label - 0.5)) / 2
