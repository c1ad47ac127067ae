"""Bradley-Terry: `-log sigmoid(chosen - rejected - margin)`, averaged over a record's pairs."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrm.data.example import Example
from jaxrm.data.prefixes import common_length
from jaxrm.data.score_spec import ScoreSpec
from jaxrm.forest.readouts import Readouts, Terms
from jaxrm.objectives.base import Values, logistic_loss
from jaxrm.objectives.config import ObjectiveConfig
from jaxrm.objectives.pairwise import Pairwise


@dataclasses.dataclass
class BradleyTerry(Pairwise):
    """The logistic loss on the difference of two rewards."""

    label_smoothing: float = ObjectiveConfig.label_smoothing
    center_rewards: float = ObjectiveConfig.center_rewards
    per_token: bool = ObjectiveConfig.per_token

    name = "bradley_terry"

    def score_spec(self, outputs: tuple[str, ...]) -> ScoreSpec:
        # Even if it is trained at each token, a reward belongs to a whole text.
        return dataclasses.replace(super().score_spec(outputs), read_at="end")

    def readouts(self, example: Example) -> Readouts:
        item = super().readouts(example)
        assert item.terms is not None
        return _at_each_token(example, item.terms) if self.per_token else item

    def pair_values(self, first: Array, second: Array, label: Array, margin: Array) -> Values:
        loss = logistic_loss(first - second - margin, label, self.label_smoothing)
        if self.center_rewards:
            loss += self.center_rewards * jnp.square(first + second)
        return {"loss": loss}


def _at_each_token(example: Example, at_last: Terms) -> Readouts:
    """Compare two texts from where they part. Past its end, the shorter holds its last score."""
    texts, pairs = [text.ids for text in example.texts], at_last.reads
    lasts = np.array([len(ids) - 1 for ids in texts])
    stops = lasts[pairs].max(1)
    starts = np.minimum([common_length(texts[a], texts[b]) for a, b in pairs], stops)
    firsts = lasts.copy()
    np.minimum.at(firsts, pairs, starts[:, None])
    reads = tuple(np.arange(a, b + 1, dtype=np.int32) for a, b in zip(firsts, lasts, strict=True))
    read_of_position = np.cumsum(lasts + 1 - firsts) - 1 - lasts

    counts = stops + 1 - starts
    pair = np.repeat(np.arange(len(pairs)), counts)
    to_end = np.cumsum(counts)[pair] - 1 - np.arange(len(pair))
    positions = np.minimum((stops[pair] - to_end)[:, None], lasts[pairs[pair]])
    targets = at_last.targets[pair]
    targets[:, 2] *= counts[pair] * (to_end == 0)  # A pair is judged at its last tokens.
    weights = (at_last.weights / counts).astype(np.float32)[pair]
    members = (positions + read_of_position[pairs[pair]]).astype(np.int32)
    return Readouts(example, reads, Terms(members, targets, weights, at_last.mass))
