"""The base of the losses that compare two texts at a time."""

import collections
import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrm.data.example import Example
from jaxrm.forest.readouts import Readouts, Terms, last_tokens
from jaxrm.models.forward import Result
from jaxrm.objectives.base import Scores, Targets, Values
from jaxrm.objectives.preference import LONG_RANKING, Preference

_TILE = 512
"""A long ranking is evaluated in square tiles of pairs, with this many texts on a side."""


class Pairwise(Preference):
    """A loss with a term for each pair of an example's texts.

    A term's targets are the probability that the first text is the better, the margin, and how
    much the term counts in the accuracy.
    """

    def pair_values(self, first: Array, second: Array, label: Array, margin: Array) -> Values:
        """Return each pair's `loss`. `label` is the probability that `first` is the better."""
        raise NotImplementedError

    def readouts(self, example: Example) -> Readouts:
        ranks = tuple([text.rank for text in example.texts])
        terms = _comparisons(ranks, example.preference, example.margin, example.weight)
        return Readouts(example, last_tokens(example), terms)

    def evaluation_readouts(self, example: Example) -> Readouts:
        if len(example.texts) <= LONG_RANKING or not self.reads_one_place:
            return self.checked_readouts(example)
        return Readouts(example, last_tokens(example))

    def term_values(self, scores: Scores, targets: Targets) -> Values:
        first, second = scores[..., 0, 0], scores[..., 1, 0]
        label, margin, decided = jnp.moveaxis(targets, -1, 0)
        verdicts = self.verdicts((first - second) * jnp.sign(label - 0.5), decided)
        return self.pair_values(first, second, label, margin) | verdicts

    def term_sums(self, item: Readouts, result: Result) -> tuple[dict[str, float], float]:
        example, count = item.example, len(item.example.texts)
        ranks = np.array([text.rank for text in example.texts])
        order = np.argsort(ranks, kind="stable")
        columns = np.concatenate(result.scores)[order, 0], ranks[order], np.arange(count)
        texts = np.pad(np.stack(columns), [(0, 0), (0, -count % _TILE)], constant_values=-1)
        tiles = np.split(texts.astype(np.float32), texts.shape[1] // _TILE, axis=1)
        totals: dict[str, float] = collections.defaultdict(float)
        for better, worse in itertools.combinations_with_replacement(tiles, 2):
            row_sums = self._tile_sums(better, worse, example.preference, example.margin)
            for name, rows in row_sums.items():
                totals[name] += float(np.asarray(rows).sum(dtype=np.float64))
        weight = example.weight / (count * (count - 1) / 2)
        return {name: weight * total for name, total in totals.items()}, example.weight

    @functools.cached_property
    def _tile_sums(self) -> Callable[..., Values]:
        """The program that sums a tile. It takes each side as rows of scores, ranks and places."""

        def sums(better: Array, worse: Array, preference: Array, margin: Array) -> Values:
            first, second = jnp.broadcast_arrays(better[:, :, None], worse[:, None, :])
            tied = first[1] == second[1]
            is_pair = (first[2] >= 0) & (first[2] < second[2])
            choices = zip(_TIE, (preference, margin, preference != 0.5), strict=True)
            targets = jnp.stack([jnp.where(tied, *choice) for choice in choices], axis=-1)
            scores = jnp.stack([first[0], second[0]], axis=-1)[..., None]
            values = self.term_values(scores, targets)
            return {name: jnp.where(is_pair, value, 0).sum(1) for name, value in values.items()}

        return jax.jit(sums)


_TIE = (0.5, 0, 0)
"""The targets of two texts that have the same rank."""


@functools.lru_cache(16)
def _comparisons(ranks: tuple[int, ...], preference: float, margin: float, weight: float) -> Terms:
    """Return a term for each pair of texts, with the better one first. Most examples share them."""
    order = np.argsort(ranks, kind="stable").astype(np.int32)
    pairs = order[np.transpose(np.triu_indices(len(ranks), 1))]
    tied = np.equal(*np.take(ranks, pairs.T))[:, None]
    targets = np.where(tied, _TIE, (preference, margin, preference != 0.5))
    weights = np.full(len(pairs), weight / len(pairs), np.float32)
    return Terms(pairs, targets.astype(np.float32), weights, weight)
