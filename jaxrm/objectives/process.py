"""The process reward model: binary cross-entropy at the end of each labelled step or turn."""

import dataclasses
from typing import Self

import numpy as np

from jaxrm.data.example import Example, Text
from jaxrm.data.example_set import ExampleSet
from jaxrm.data.score_spec import Ending, ScoreSpec
from jaxrm.data.tokenization.mode import TokenizationMode
from jaxrm.errors import UserError
from jaxrm.forest.readouts import Readouts, Terms
from jaxrm.objectives.base import (
    Objective,
    Scores,
    Targets,
    Values,
    agreement,
    discounted,
    logistic_loss,
)
from jaxrm.objectives.config import ObjectiveConfig


@dataclasses.dataclass
class Process(Objective):
    """The loss of a process reward model.

    A new head gives one logit. An imported one may give two, for wrong and right.
    """

    label_smoothing: float = ObjectiveConfig.label_smoothing
    discount: float = ObjectiveConfig.discount

    name = "process"
    kinds = ("steps", "labelled")
    scale = "log_odds"
    mode = TokenizationMode(ending="last_turn", turns="own")
    _rates_turns = False

    def for_data(self, examples: ExampleSet) -> Self:
        fitted = super().for_data(examples)
        fitted._rates_turns = examples.has_turns
        if examples.kind == "steps":
            if self.discount < 1 and not examples.has_turns:
                raise UserError("--objective.discount is for chats with an outcome, not for steps.")
            return fitted
        if not examples.has_turns or len(examples.label_names) > 1:
            raise UserError(
                f"{examples.summaries[0].source} holds labelled texts. This needs solutions with "
                "steps (such as prompt, completions and labels), or chats of several turns with "
                "an outcome."
            )
        labels = examples.labels()[:, 0]
        outside = np.flatnonzero((labels < 0) | (labels > 1))
        if len(outside):
            index = outside[0]
            raise UserError(
                f"{examples.place(index)}: the outcome is {labels[index]:g}, but the objective "
                "process needs 0 to 1. For other outcomes, choose verifier."
            )
        return fitted

    @property
    def reads_one_place(self) -> bool:
        return False

    def output_names(
        self, label_names: tuple[str, ...], existing: tuple[str, ...] = ()
    ) -> tuple[str, ...]:
        return existing if len(existing) == 2 else ("score",)

    def score_spec(self, outputs: tuple[str, ...]) -> ScoreSpec:
        ending: Ending = "last_turn" if self._rates_turns else "whole"
        return dataclasses.replace(ScoreSpec.of_steps(outputs), ending=ending)

    def readouts(self, example: Example) -> Readouts:
        stepped = (part for text in example.texts for part in self._in_steps(text))
        texts = tuple(_labelled_part(text) for text in stepped if text.step_labels_known.any())
        labels = np.concatenate([text.step_labels for text in texts])
        terms = Terms(
            reads=np.arange(len(labels), dtype=np.int32)[:, None],
            targets=labels[:, None],
            weights=np.full(len(labels), example.weight, np.float32),
            mass=example.weight * len(labels),
        )
        reads = tuple(text.step_ends for text in texts)
        return Readouts(dataclasses.replace(example, texts=texts), reads, terms)

    def _in_steps(self, text: Text) -> list[Text]:
        """Return a chat's branches, with a step for each turn. Turn labels overrule the outcome."""
        if len(text.step_labels):
            return [text]
        labels = np.array([turn.label for turn in text.written()])
        if np.isnan(labels).all() and text.labels_known.any():
            labels = discounted(text, self.discount)
        branches = text.branches()
        return [with_steps(b.text, b.turn_ends(), labels[list(b.turns)]) for b in branches]

    def term_values(self, scores: Scores, targets: Targets) -> Values:
        logits, label = scores[..., 0, :], targets[..., 0]
        lead = logits[..., 0] if logits.shape[-1] == 1 else logits[..., 1] - logits[..., 0]
        return {
            "loss": logistic_loss(lead, label, self.label_smoothing),
            "accuracy": agreement(lead, label),
            # Most steps are right, so a high accuracy means little without these two.
            "labelled_right": label,
            "predicted_right": lead > 0,
        }


def with_steps(text: Text, ends: np.ndarray, labels: np.ndarray) -> Text:
    """Return `text` with steps that end at `ends`. A label of NaN marks a step without one."""
    return dataclasses.replace(
        text,
        step_ends=ends.astype(np.int32),
        step_labels=np.nan_to_num(labels).astype(np.float32),
        step_labels_known=~np.isnan(labels),
    )


def _labelled_part(text: Text) -> Text:
    """Return `text` up to its last labelled step, as nothing after that can change the loss."""
    known = text.step_labels_known
    length = text.step_ends[known][-1] + 1
    return dataclasses.replace(
        text,
        ids=text.ids[:length] if length < len(text.ids) else text.ids,  # A branch's are not copied.
        step_ends=text.step_ends[known],
        step_labels=text.step_labels[known],
        step_labels_known=known[known],
    )
