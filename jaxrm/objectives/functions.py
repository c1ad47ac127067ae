"""Turn a plain function of scores into an objective: `pair_loss` and `label_loss`."""

import copy
import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any, Self, overload

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrm.data.score_spec import Scale
from jaxrm.errors import UserError
from jaxrm.objectives.base import Objective, Values, agreement, map_over_terms
from jaxrm.objectives.labelled import Labelled
from jaxrm.objectives.pairwise import Pairwise
from jaxrm.objectives.regression import is_near

LossFunction = Callable[..., Any]
LabelScale = typing.Literal["value", "log_odds", "reward"]


class FunctionLoss(Objective):
    """An objective whose terms are computed by a function of two numbers."""

    has_users_readouts = False

    def __init__(self, function: LossFunction) -> None:
        self.function, self.options = function, dict[str, Any]()

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Call the function itself, as in a test or in a training loop of your own."""
        return self.function(*arguments, **self.options | options)

    def with_options(self, **options: Any) -> Self:
        """Return the same loss, with these values for the function's further parameters."""
        try:
            inspect.signature(self.function).bind_partial(0, 0, **options)
        except TypeError as error:
            raise UserError(f"The loss {self.title} {error}.") from None
        changed = copy.copy(self)
        changed.options = self.options | options
        vars(changed).pop("scale", None)  # It may have been inferred with other options.
        return changed

    @property
    def title(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def _each(self, first: Array, second: Array) -> Values:
        return map_over_terms(self, self.title, first.ndim)(first, second)


class PairLoss(FunctionLoss, Pairwise):
    """A loss on the scores of a chosen and a rejected text."""

    def pair_values(self, first: Array, second: Array, label: Array, margin: Array) -> Values:
        def in_order(first_wins: Array) -> Values:
            chosen = jnp.where(first_wins, first - margin, second)
            return self._each(chosen, jnp.where(first_wins, second, first - margin))

        # An order without weight is not computed, since its loss might be infinite.
        as_given, reverse = in_order(label > 0), in_order(label >= 1)
        return {name: label * as_given[name] + (1 - label) * reverse[name] for name in as_given}


class LabelLoss(FunctionLoss, Labelled):
    """A loss on a text's score and its label."""

    def __init__(self, function: LossFunction, scale: LabelScale | None = None) -> None:
        super().__init__(function)
        if scale not in (None, *typing.get_args(LabelScale)):
            raise UserError(f"scale should be 'value', 'log_odds' or 'reward', not {scale!r}.")
        self._given_scale = scale

    @functools.cached_property
    def scale(self) -> Scale:  # type: ignore[override]
        """What a score means: as the user has said, or as the loss's minima show."""
        return self._given_scale or self._inferred_scale()

    def _inferred_scale(self) -> LabelScale:
        labels, scores = np.mgrid[0:2, -8:8.25:0.25].astype(np.float32)
        with jax.ensure_compile_time_eval():  # A step may be being traced.
            losses = np.asarray(self._each(jnp.asarray(scores), jnp.asarray(labels))["loss"])
        losses = np.nan_to_num(losses, nan=np.inf)
        is_least = losses <= losses.min(1, keepdims=True) + 1e-7
        if is_least[scores == labels].all():
            return "value"
        wrong_is_negative, right_is_positive = scores[0, is_least[0]], scores[1, is_least[1]]
        return "log_odds" if wrong_is_negative.max() < 0 < right_is_positive.min() else "reward"

    def label_values(self, score: Array, label: Array, outputs: int) -> Values:
        accuracy: Values = {}
        if self.scale == "log_odds":
            accuracy = {"accuracy": agreement(score, label)}
        elif self.scale == "value" and outputs == 1:
            accuracy = {"accuracy": is_near(score, label)}
        return accuracy | self._each(score, label)


def pair_loss(function: LossFunction) -> PairLoss:
    """Make an objective of a function `(chosen, rejected) -> loss`. Use it as a decorator.

    A ranking gives all its pairs, which share the record's weight. A record's margin is subtracted
    from `chosen`. With a soft label or a tie, the loss is the expectation over both orders.

    Args:
        function: Takes the two scores of one pair as JAX scalars, and returns their loss, or a dict
            with the "loss" and any metrics to average. Its further parameters are its options.
    """
    return PairLoss(function)


@overload
def label_loss(function: LossFunction, *, scale: LabelScale | None = None) -> LabelLoss: ...
@overload
def label_loss(*, scale: LabelScale | None = None) -> Callable[[LossFunction], LabelLoss]: ...
def label_loss(function: LossFunction | None = None, *, scale: LabelScale | None = None) -> Any:
    """Make an objective of a function `(score, label) -> loss`. Use it as a decorator.

    Args:
        function: Takes a text's score and its label as JAX scalars, and returns their loss, or a
            dict with the "loss" and any metrics to average. With several attributes, it is called
            for each label that a record has. Its further parameters are its options.
        scale: What a score means to `eval` and `search`. By default it is "value" if the loss is
            least where the score equals the label, "log_odds" if it is least below zero for the
            label 0 and above zero for the label 1, and otherwise "reward".
    """
    if function is None:
        return functools.partial(label_loss, scale=scale)
    return LabelLoss(function, scale)
