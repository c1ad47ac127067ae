"""Bradley-Terry: `-log sigmoid(chosen - rejected - margin)`, averaged over a record's pairs."""

import collections
import functools
import itertools
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrm.data.example import Example
from jaxrm.data.prefixes import common_length
from jaxrm.forest.readouts import Readouts, Terms, last_tokens
from jaxrm.models.forward import Result
from jaxrm.objectives.base import Scores, Targets, Values, logistic_loss
from jaxrm.objectives.config import ObjectiveConfig
from jaxrm.objectives.preference import LONG_RANKING, Preference

_TILE = 512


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

    def measured(self, example: Example) -> Readouts:
        if len(example.texts) <= LONG_RANKING or self.config.per_token:
            return self.readouts(example)
        return Readouts(example, last_tokens(example))

    def sums(self, item: Readouts, result: Result) -> tuple[dict[str, float], float]:
        example, count = item.example, len(item.example.texts)
        ranks = np.array([text.rank for text in example.texts])
        order = np.argsort(ranks, kind="stable")
        columns = np.concatenate(result.scores)[order, 0], ranks[order], np.arange(count)
        texts = np.pad(np.stack(columns), [(0, 0), (0, -count % _TILE)], constant_values=-1)
        tiles = np.split(texts.astype(np.float32), texts.shape[1] // _TILE, axis=1)
        totals: dict[str, float] = collections.defaultdict(float)
        for better, worse in itertools.combinations_with_replacement(tiles, 2):
            found = _tile_sums(self.config)(better, worse, example.preference, example.margin)
            for name, rows in found.items():
                totals[name] += float(np.asarray(rows).sum(dtype=np.float64))
        weight = example.weight / (count * (count - 1) / 2)
        return {name: weight * total for name, total in totals.items()}, example.weight

    def term_values(self, scores: Scores, targets: Targets) -> Values:
        first, second = scores[..., 0, 0], scores[..., 1, 0]
        label, margin, decided = jnp.moveaxis(targets, -1, 0)
        loss = logistic_loss(first - second - margin, label, self.config.label_smoothing)
        if self.config.center_rewards:
            loss += self.config.center_rewards * jnp.square(first + second)
        return {"loss": loss} | self.verdicts((first - second) * jnp.sign(label - 0.5), decided)


@functools.cache
def _tile_sums(config: ObjectiveConfig) -> Callable[..., Values]:
    """Over the pairs of two runs of texts, each given as rows of scores, ranks and places."""

    def sums(better: Array, worse: Array, preference: Array, margin: Array) -> Values:
        first, second = jnp.broadcast_arrays(better[:, :, None], worse[:, None, :])
        tied, is_pair = first[1] == second[1], (first[2] >= 0) & (first[2] < second[2])
        both = zip((0.5, 0, 0), (preference, margin, preference != 0.5), strict=True)
        targets = jnp.stack([jnp.where(tied, *choices) for choices in both], axis=-1)
        scores = jnp.stack([first[0], second[0]], axis=-1)[..., None]
        values = BradleyTerry(config).term_values(scores, targets)
        return {name: jnp.where(is_pair, value, 0).sum(1) for name, value in values.items()}

    return jax.jit(sums)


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
