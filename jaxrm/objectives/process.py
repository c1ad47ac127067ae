"""The process reward model: binary cross-entropy at the end of each labelled step."""

import dataclasses

import numpy as np

from jaxrm.data.account import ScoreAccount
from jaxrm.data.example import Example, Text
from jaxrm.forest.readouts import Readouts, Terms
from jaxrm.objectives.base import Objective, Scores, Targets, Values, agreement, logistic_loss


class Process(Objective):
    """A new head gives one logit. An imported one may give two: (wrong, right)."""

    kinds = ("steps",)
    options = ("label_smoothing",)
    scale = "log_odds"

    def output_names(
        self, label_names: tuple[str, ...], existing: tuple[str, ...] = ()
    ) -> tuple[str, ...]:
        return existing if len(existing) == 2 else ("score",)

    def account(self, outputs: tuple[str, ...]) -> ScoreAccount:
        return ScoreAccount.of_steps(outputs)

    def readouts(self, example: Example) -> Readouts:
        texts = tuple(_labelled_part(t) for t in example.texts if t.step_labels_known.any())
        labels = np.concatenate([text.step_labels for text in texts])
        terms = Terms(
            reads=np.arange(len(labels), dtype=np.int32)[:, None],
            targets=labels[:, None],
            weights=np.full(len(labels), example.weight, np.float32),
            mass=example.weight * len(labels),
        )
        reads = tuple(text.step_ends for text in texts)
        return Readouts(dataclasses.replace(example, texts=texts), reads, terms)

    def term_values(self, scores: Scores, targets: Targets) -> Values:
        logits, label = scores[..., 0, :], targets[..., 0]
        lead = logits[..., 0] if logits.shape[-1] == 1 else logits[..., 1] - logits[..., 0]
        return {
            "loss": logistic_loss(lead, label, self.config.label_smoothing),
            "accuracy": agreement(lead, label),
            # Most steps are right, so a high accuracy means little without these two.
            "labelled_right": label,
            "predicted_right": lead > 0,
        }


def _labelled_part(text: Text) -> Text:
    """Nothing after the last labelled step can change the loss, so it is not computed."""
    known = text.step_labels_known
    return dataclasses.replace(
        text,
        ids=text.ids[: text.step_ends[known][-1] + 1],
        step_ends=text.step_ends[known],
        step_labels=text.step_labels[known],
        step_labels_known=known[known],
    )


OBJECTIVE = Process
