"""Bradley-Terry: `-log sigmoid(chosen - rejected - margin)`, averaged over a record's pairs."""

import functools
from typing import ClassVar

import jax.numpy as jnp
import numpy as np

from jaxrm.data.example import Example
from jaxrm.data.prefixes import common_length
from jaxrm.forest.readouts import Readouts, Terms, last_tokens
from jaxrm.objectives.base import Scores, Targets, Values, logistic_loss
from jaxrm.objectives.preference import Preference


class BradleyTerry(Preference):
    """A term compares two texts at one position. Its targets are the probability that the first
    is better, the margin, and how much the term counts in the accuracy.
    """

    options: ClassVar[tuple[str, ...]] = ("label_smoothing", "center_rewards", "per_token")

    def readouts(self, example: Example) -> Readouts:
        ranks = tuple([text.rank for text in example.texts])
        terms = _comparisons(ranks, example.preference, example.margin, example.weight)
        if self.config.per_token:
            return _at_each_token(example, terms)
        return Readouts(example, last_tokens(example), terms)

    def term_values(self, scores: Scores, targets: Targets) -> Values:
        first, second = scores[..., 0, 0], scores[..., 1, 0]
        label, margin, decided = jnp.moveaxis(targets, -1, 0)
        loss = logistic_loss(first - second - margin, label, self.config.label_smoothing)
        if self.config.center_rewards:
            loss += self.config.center_rewards * jnp.square(first + second)
        return {"loss": loss} | self.verdicts((first - second) * jnp.sign(label - 0.5), decided)


@functools.lru_cache(16)
def _comparisons(ranks: tuple[int, ...], preference: float, margin: float, weight: float) -> Terms:
    """Each pair of texts, with the better one first. Most examples have the same terms."""
    order = np.argsort(ranks, kind="stable").astype(np.int32)
    pairs = order[np.transpose(np.triu_indices(len(ranks), 1))]
    tied = np.equal(*np.take(ranks, pairs.T))[:, None]
    targets = np.where(tied, (0.5, 0, 0), (preference, margin, preference != 0.5))
    weights = np.full(len(pairs), weight / len(pairs), np.float32)
    return Terms(pairs, targets.astype(np.float32), weights, weight)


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


OBJECTIVE = BradleyTerry
