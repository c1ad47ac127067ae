"""Binary cross-entropy between the last token's logits and the text's labels."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np
from jaxtyping import Array

from jaxrm.data.example_set import ExampleSet
from jaxrm.errors import UserError
from jaxrm.forest.readouts import Readouts
from jaxrm.models.forward import Result
from jaxrm.objectives.base import Values, agreement, logistic_loss
from jaxrm.objectives.config import ObjectiveConfig
from jaxrm.objectives.labelled import Labelled
from jaxrm.objectives.selection import Candidate, selection_metrics


@dataclasses.dataclass
class Binary(Labelled):
    """The binary cross-entropy of each label, which may be soft."""

    label_smoothing: float = ObjectiveConfig.label_smoothing

    name = "binary"
    scale = "log_odds"

    def for_data(self, examples: ExampleSet) -> Self:
        require_probabilities(examples, self.name)
        return super().for_data(examples)

    def label_values(self, score: Array, label: Array, outputs: int) -> Values:
        loss = logistic_loss(score, label, self.label_smoothing)
        return {"loss": loss, "accuracy": agreement(score, label)}

    def observe(self, item: Readouts, result: Result) -> Candidate:
        return Candidate.of(item, result)

    def dataset_metrics(self, observations: Sequence[Candidate]) -> dict[str, float]:
        return {} if len(self.label_names) > 1 else selection_metrics(observations)


def require_probabilities(examples: ExampleSet, objective: str) -> None:
    """Refuse labelled texts if a label lies outside the range from 0 to 1."""
    labels = examples.labels()
    outside = np.argwhere((labels < 0) | (labels > 1))
    if len(outside):
        index, output = outside[0]
        raise UserError(
            f"{examples.place(index)}: {examples.label_names[output]} is "
            f"{labels[index, output]:g}, but the objective {objective} needs 0 to 1. For other "
            "labels, choose regression."
        )
