"""The outcome verifier (OVM): each token of a solution predicts whether it ends up right."""

from collections.abc import Sequence
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrm.data.example import Example
from jaxrm.data.example_set import ExampleSet
from jaxrm.errors import UserError
from jaxrm.forest.readouts import Readouts, Terms
from jaxrm.models.forward import Result
from jaxrm.objectives.base import Objective, Scores, Targets, Values, agreement
from jaxrm.objectives.config import ObjectiveConfig
from jaxrm.objectives.selection import Candidate, selection_metrics


class OutcomeValue(Objective):
    """`v_loss` is the squared error summed over a solution, and `llm_loss` a mean over tokens.

    A term is one token. Its targets are its label, and whether it is the last.
    """

    kinds = ("labelled",)
    options = ("lm_weight", "step_labels")
    scale = "value"
    per_token = True

    def __init__(self, config: ObjectiveConfig) -> None:
        super().__init__(config)
        self.uses_logits = config.lm_weight > 0

    def for_data(self, examples: ExampleSet) -> Self:
        if len(examples.label_names) > 1:
            raise UserError(
                f"A verifier learns one outcome, but the data has {len(examples.label_names)} "
                "labels. Choose --objective.name regression or binary."
            )
        return super().for_data(examples)

    def readouts(self, example: Example) -> Readouts:
        (text,) = example.texts
        positions = np.arange(text.response_start, len(text.ids), dtype=np.int32)
        targets = np.tile(np.array([text.labels[0], 0], np.float32), (len(positions), 1))
        if self.config.step_labels:
            lines = np.searchsorted(text.step_ends, positions)
            known = np.append(text.step_labels_known, False)[lines]
            targets[known, 0] = text.step_labels[lines[known]]
        targets[-1] = text.labels[0], 1
        terms = Terms(
            reads=np.arange(len(positions), dtype=np.int32)[:, None],
            targets=targets,
            weights=np.full(len(positions), example.weight, np.float32),
            mass=example.weight,
        )
        predict_from = (max(text.response_start, 1),) if self.uses_logits else None
        return Readouts(example, (positions,), terms, predict_from)

    def term_values(self, scores: Scores, targets: Targets) -> Values:
        score, label, is_last = scores[..., 0, 0], targets[..., 0], targets[..., 1]
        right = agreement(score - 0.5, label)
        return {"v_loss": jnp.square(score - label), "accuracy": is_last * right}

    def combine(self, means: dict[str, Array], token_loss: Array | None) -> dict[str, Array]:
        if token_loss is None:
            return {"loss": means["v_loss"], **means}
        loss = means["v_loss"] + self.config.lm_weight * token_loss
        return {"loss": loss, "llm_loss": token_loss, **means}

    def observe(self, item: Readouts, result: Result) -> Candidate:
        return Candidate.of(item, result)

    def set_metrics(self, observations: Sequence[Candidate]) -> dict[str, float]:
        return selection_metrics(observations)


OBJECTIVE = OutcomeValue
