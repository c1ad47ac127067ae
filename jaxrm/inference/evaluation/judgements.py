"""This module turns each labelled pair, text or step into a row of one table."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from jaxrm.data.tokenization.mode import BRANCH_TOKENS_CUT
from jaxrm.inference.evaluation.assessment import Assessment, Scored
from jaxrm.inference.evaluation.questions import Graded
from jaxrm.inference.evaluation.statistics import BINS
from jaxrm.objectives.regression import TOLERANCE

_LISTED = 12
"""The most texts of a ranking whose pairs each get a row."""
_PAIRS_AT_ONCE = 1 << 16


class Judgement(NamedTuple):
    """A judgement is a prediction for one pair, text, step or question, beside the label."""

    example: int
    """The example's index in `Assessment.scored`."""
    weight: float
    hit: float
    """1 if the model is right, 0 if it is wrong and 0.5 for a tie, as in `accuracy`."""
    predicted: float
    """The model's probability. For a pair, it is that of its preferred text being the better."""
    observed: float
    """The label's probability of the same event."""
    longer: int = 0
    """For a pair: 1 if the better text is the longer, and -1 if it is the shorter."""
    pairs: int = 1
    """How many pairs the row stands for. They differ only in `predicted`, within one bin."""
    variance: float = 0.0
    """The variance of those pairs' `predicted`."""


def judge(assessment: Assessment) -> np.recarray:
    """Return a table with a row for each `Judgement`, and its fields as columns."""
    kind = assessment.examples.kind
    rows: list[Judgement] = []
    for index, scored in enumerate(assessment.scored):
        if kind == "labelled":
            rows.append(_label(index, scored, assessment))
        elif kind == "questions":
            graded = (Graded.of(answer, scored.example.weight) for answer in scored.answers)
            rows += (Judgement(index, g.weight, g.hit, g.predicted, g.observed) for g in graded)
        elif kind != "preference":
            rows += _steps(index, scored)
        elif len(scored.scores) > _LISTED:
            rows += _pairs_by_kind(index, scored)
        else:
            rows += _pairs(index, scored)
    return np.array(rows, list(Judgement.__annotations__.items())).view(np.recarray)


def text_lengths(assessment: Assessment) -> np.ndarray:
    """Return the tokens of each text's response, or of each whole run before it was cut."""
    examples = [item.example for item in assessment.scored]
    if assessment.examples.has_runs:
        in_branches = np.array([(e.metadata or {}).get(BRANCH_TOKENS_CUT, 0) for e in examples])
        return np.array([len(e.texts[0].ids) + e.tokens_cut for e in examples]) - in_branches
    return np.array([len(text.ids) - text.response_start for e in examples for text in e.texts])


def _pairs(index: int, scored: Scored) -> Iterator[Judgement]:
    example, texts = scored.example, scored.example.texts
    pairs = list(itertools.combinations(sorted(range(len(texts)), key=lambda t: texts[t].rank), 2))
    for first, second in pairs:
        if texts[first].rank == texts[second].rank or example.preference == 0.5:
            continue
        margin = scored.scores[first] - scored.scores[second]
        label = example.preference
        longer = np.sign(len(texts[first].ids) - len(texts[second].ids)) * np.sign(label - 0.5)
        observed = 0.5 + np.sign(margin) * (label - 0.5)
        hit = _agreement(margin, label)
        weight = example.weight / len(pairs)
        yield Judgement(index, weight, hit, special.expit(abs(margin)), observed, longer)


def _pairs_by_kind(index: int, scored: Scored) -> Iterator[Judgement]:
    """Yield `_pairs` for a long ranking, merged into a row for each verdict, length and bin."""
    example = scored.example
    label = example.preference
    count = len(scored.scores)
    if label == 0.5:
        return
    ranks, lengths = np.array([(text.rank, len(text.ids)) for text in example.texts], np.int32).T
    order = np.argsort(ranks, kind="stable")
    ranks, lengths, scores = ranks[order], lengths[order], scored.scores[order]
    kinds = 3 * 3 * BINS
    rows = max(_PAIRS_AT_ONCE // count, 1)
    moments = np.zeros((3, kinds + 1))
    for start in range(0, count, rows):
        block = slice(start, start + rows), None
        worse = slice(np.searchsorted(ranks, ranks[start], "right"), None)
        margin = scores[block] - scores[worse]
        predicted = 1 / (1 + np.exp(-np.abs(margin)))
        bins = np.ceil(predicted * BINS).astype(np.int8) - 1
        kind = (_side(margin, 0) * 3 + _side(lengths[block], lengths[worse])) * BINS + bins
        places = np.where(ranks[block] < ranks[worse], kind, kinds).ravel().astype(np.intp)
        for total, values in zip(moments, (None, predicted, predicted**2), strict=True):
            total += np.bincount(places, None if values is None else values.ravel(), kinds + 1)
    for place in np.flatnonzero(moments[0, :kinds]).tolist():
        pairs = moments[0, place]
        mean, square = moments[1:, place] / pairs
        sign = place // BINS // 3 - 1
        longer = (place // BINS % 3 - 1) * np.sign(label - 0.5)
        weight = example.weight * pairs / (count * (count - 1) / 2)
        hit = _agreement(sign, label)
        observed = 0.5 + sign * (label - 0.5)
        yield Judgement(index, weight, hit, mean, observed, longer, pairs, square - mean**2)


def _side(a: np.ndarray, b: np.ndarray | int) -> np.ndarray:
    """Return 0 where `a` is smaller than `b`, 1 where they are equal, and 2 where it is larger."""
    return (a > b).view(np.int8) + (a >= b).view(np.int8)


def _label(index: int, scored: Scored, assessment: Assessment) -> Judgement:
    score, label = scored.scores[0], scored.example.texts[0].labels[0]
    predicted = score.clip(0, 1) if assessment.objective.scale == "value" else special.expit(score)
    if assessment.is_graded:
        hit = float(abs(np.float32(predicted) - label) <= TOLERANCE)
    else:
        hit = _agreement(predicted - 0.5, label)
    return Judgement(index, scored.example.weight, hit, predicted, label)


def _steps(index: int, scored: Scored) -> Iterator[Judgement]:
    for text, steps in zip(scored.example.texts, scored.steps, strict=True):
        known = text.step_labels_known
        for predicted, label in zip(steps[known], text.step_labels[known], strict=True):
            hit = _agreement(predicted - 0.5, label)
            yield Judgement(index, scored.example.weight, hit, predicted, label)


def _agreement(margin: float, label: float) -> float:
    """Return 1 if the margin's sign agrees with the label, 0 if not, and 0.5 for a tie."""
    return (1 + np.sign(margin) * np.sign(label - 0.5)) / 2
