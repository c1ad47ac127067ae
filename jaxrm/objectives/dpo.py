"""DPO: Bradley-Terry on `beta * (log p(response) - log reference(response))`."""

import dataclasses

import numpy as np

from jaxrm.data.account import ScoreAccount
from jaxrm.data.example import Example
from jaxrm.data.prefixes import common_length
from jaxrm.forest.readouts import Readouts
from jaxrm.objectives.base import Scores, Targets, Values
from jaxrm.objectives.bradley_terry import BradleyTerry
from jaxrm.objectives.config import ObjectiveConfig
from jaxrm.objectives.reference import ReferenceValues


class Dpo(BradleyTerry):
    """A term's targets are Bradley-Terry's, and then the reference's values for its two texts."""

    options = ("beta", "label_smoothing")
    uses_head = False
    uses_logits = True
    reference: ReferenceValues

    def __init__(self, config: ObjectiveConfig) -> None:
        super().__init__(config)
        self.reference = ReferenceValues()

    def account(self, outputs: tuple[str, ...]) -> ScoreAccount:
        return ScoreAccount(scale="log_ratio", read_at="response", beta=self.config.beta)

    def readouts(self, example: Example) -> Readouts:
        item = super().readouts(example)
        assert item.terms is not None
        item.predict_from = response_starts(example)
        targets = np.hstack([item.terms.targets, self.reference.of(item)[item.terms.reads]])
        item.terms = dataclasses.replace(item.terms, targets=targets)
        return item

    def measured(self, example: Example) -> Readouts:
        """A long ranking too: its terms hold the reference's values."""
        return self.readouts(example)

    def term_values(self, scores: Scores, targets: Targets) -> Values:
        rewards = self.config.beta * (scores - targets[..., 3:, None])
        values = super().term_values(rewards, targets[..., :3])
        return values | {"chosen_reward": rewards[..., 0, 0], "rejected_reward": rewards[..., 1, 0]}


def response_starts(example: Example) -> tuple[int, ...]:
    """Texts with one prompt count from the same token, though one may merge with the prompt's end.

    With no prompt marked, it is whatever they all start with.
    """
    texts = example.texts
    starts = [text.response_start for text in texts]
    common = min(common_length(texts[0].ids, text.ids) for text in texts)
    if len(texts) > 1 and min(starts) <= common:
        starts = [min(starts) or common] * len(texts)
    return tuple(max(start, 1) for start in starts)


OBJECTIVE = Dpo
