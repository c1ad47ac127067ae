"""This objective trains a document encoder by the frozen LM's cross-entropy on an answer."""

import dataclasses
from typing import Self

import numpy as np
from jaxtyping import Array

from jaxrm.data.example import Example, Ints
from jaxrm.data.example_set import ExampleSet
from jaxrm.forest.readouts import Readouts, SideInput, tokens_from
from jaxrm.forest.rows import round_up
from jaxrm.objectives.causal_lm import NextToken
from jaxrm.objectives.config import ObjectiveConfig

TEMPERATURE = 2
"""A passage is drawn with the probability `softmax(score / TEMPERATURE)`."""


@dataclasses.dataclass
class Answer(NextToken):
    """The loss is the cross-entropy of an answer, for an LM that sees the passage as vectors."""

    kl_weight: float = ObjectiveConfig.kl_weight
    plain_epochs: int = ObjectiveConfig.plain_epochs

    name = "answer"
    kinds = ("document",)

    def __post_init__(self) -> None:
        self.uses_divergence = self.kl_weight > 0
        self._width = self._room = 0

    def for_data(self, examples: ExampleSet) -> Self:
        fitted = super().for_data(examples)
        fitted._width = round_up(max(examples.most("document_ids"), 1), 8)
        fitted._room = int(np.median(examples.tree_sizes))
        return fitted

    def readouts(self, example: Example) -> Readouts:
        return self.given(example, best_passage(example) if example.documents else None)

    def training_readouts(self, example: Example, seed: int, epoch: int, index: int) -> Readouts:
        """Sample a passage for this epoch, or use none during the first `plain_epochs`."""
        if epoch < self.plain_epochs:
            return self.given(example, None)
        noise = np.random.default_rng([seed, epoch, index]).gumbel(size=len(example.documents))
        return self.given(example, best_passage(example, TEMPERATURE * noise))

    def given(self, example: Example, passage: Ints | None) -> Readouts:
        """Return the read-outs that predict the answer with this passage, or with none."""
        answer = (tokens_from(example.texts[0].response_start, example.texts[0]),)
        if passage is None:
            return Readouts(example, predict=answer)
        ids = np.pad(passage, (0, self._width - len(passage)), constant_values=-1)
        return Readouts(example, predict=answer, side_input=SideInput(ids, self._room))

    def combine(self, means: dict[str, Array], token_loss: Array | None) -> dict[str, Array]:
        """Add the KL term to the answer's loss. Validation has no KL term."""
        assert token_loss is not None
        if "kl" not in means:
            return {"loss": token_loss}
        loss = token_loss + self.kl_weight * means["kl"]
        return {"loss": loss, "answer_loss": token_loss, "kl": means["kl"]}

    def derive(self, metrics: dict[str, float]) -> dict[str, float]:
        return metrics


def best_passage(example: Example, noise: np.ndarray | float = 0.0) -> Ints:
    """Return the token ids of the passage whose retrieval score plus `noise` is highest."""
    return example.documents[int(np.argmax(example.document_scores + noise))]
