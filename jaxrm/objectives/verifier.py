"""The outcome verifier (OVM): each token of a solution predicts whether it ends up right."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrm.data.example import Branch, Example
from jaxrm.data.example_set import ExampleSet
from jaxrm.data.tokenization.mode import TokenizationMode
from jaxrm.errors import UserError
from jaxrm.forest.readouts import Readouts, Terms
from jaxrm.models.forward import Result
from jaxrm.objectives.base import Objective, Scores, Targets, Values, agreement, discounted
from jaxrm.objectives.config import ObjectiveConfig
from jaxrm.objectives.selection import Candidate, selection_metrics


@dataclasses.dataclass
class OutcomeValue(Objective):
    """The loss of an outcome verifier, with a term for each token that the model wrote.

    `v_loss` is the squared error summed over a solution, and `llm_loss` is a mean over tokens. A
    term's targets are its label, and whether it is the last.
    """

    lm_weight: float = ObjectiveConfig.lm_weight
    step_labels: bool = ObjectiveConfig.step_labels
    discount: float = ObjectiveConfig.discount

    name = "verifier"
    kinds = ("labelled",)
    scale = "value"
    per_token = True
    mode = TokenizationMode(ending="last_turn", turns="own")

    def __post_init__(self) -> None:
        self.uses_logits = self.lm_weight > 0

    def for_data(self, examples: ExampleSet) -> Self:
        if len(examples.label_names) > 1:
            raise UserError(
                f"A verifier learns one outcome, but the data has {len(examples.label_names)} "
                "labels. Choose --objective.name regression or binary."
            )
        return super().for_data(examples)

    def readouts(self, example: Example) -> Readouts:
        (text,) = example.texts
        branches, values = text.branches(), discounted(text, self.discount)
        reads, labels = map(list, zip(*(self._targets(b, values) for b in branches), strict=True))
        # The text's score is read at its last token, even if truncation has taken that turn.
        before = reads[0] < len(text.ids) - 1
        reads[0] = np.append(reads[0][before], np.int32(len(text.ids) - 1))
        labels[0] = np.append(labels[0][before], text.labels[0])
        count = sum(map(len, reads))
        is_last = np.arange(count) == len(reads[0]) - 1
        terms = Terms(
            reads=np.arange(count, dtype=np.int32)[:, None],
            targets=np.stack([np.concatenate(labels), is_last], axis=1, dtype=np.float32),
            weights=np.full(count, example.weight, np.float32),
            mass=example.weight,
        )
        predict = tuple(branch.written(1) for branch in branches) if self.uses_logits else None
        others = tuple(branch.text for branch in branches[1:])
        return Readouts(example, tuple(reads), terms, predict, branches=others)

    def _targets(self, branch: Branch, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens to read, and the label of each. `values` has one for each turn."""
        text, positions = branch.text, branch.written()
        by_turn = []
        for number, turn in branch.turns.items():
            has_label = self.step_labels and not np.isnan(turn.label)
            by_turn.append(turn.label if has_label else values[number])
        lengths = [turn.stop - turn.start for turn in branch.turns.values()]
        labels = np.repeat(np.array(by_turn, np.float32), np.array(lengths, int))
        if self.step_labels:
            lines = np.searchsorted(text.step_ends, positions)
            known = np.append(text.step_labels_known, False)[lines]
            labels[known] = text.step_labels[lines[known]]
        return positions, labels

    def term_values(self, scores: Scores, targets: Targets) -> Values:
        score, label, is_last = scores[..., 0, 0], targets[..., 0], targets[..., 1]
        right = agreement(score - 0.5, label)
        return {"v_loss": jnp.square(score - label), "accuracy": is_last * right}

    def combine(self, means: dict[str, Array], token_loss: Array | None) -> dict[str, Array]:
        if token_loss is None:
            return {"loss": means["v_loss"], **means}
        loss = means["v_loss"] + self.lm_weight * token_loss
        return {"loss": loss, "llm_loss": token_loss, **means}

    def observe(self, item: Readouts, result: Result) -> Candidate:
        return Candidate.of(item, result)

    def dataset_metrics(self, observations: Sequence[Candidate]) -> dict[str, float]:
        return selection_metrics(observations)
