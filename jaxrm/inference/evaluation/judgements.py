"""Whatever the data judges (a pair, a label or a step) as one row of one table."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from jaxrm.data.example import Text
from jaxrm.inference.engine import VALUE_OBJECTIVES
from jaxrm.inference.evaluation.assessment import Assessment, Scored
from jaxrm.objectives.regression import TOLERANCE


class Judgement(NamedTuple):
    example: int
    """Its place in `Assessment.scored`."""
    weight: float
    hit: float
    """1 if the model is right, 0 if it is wrong and half for a draw, as in `accuracy`."""
    predicted: float
    """The model's probability. For a pair: that the text which it prefers is the better one."""
    observed: float
    """What the data says of the same event."""
    longer: int = 0
    """For a pair: 1 if the better text is the longer, and -1 if it is the shorter."""


def judge(assessment: Assessment) -> np.recarray:
    """A row for each `Judgement`, with its fields as columns."""
    kind, rows = assessment.examples.kind, list[Judgement]()
    for index, scored in enumerate(assessment.scored):
        if kind == "labelled":
            rows.append(_label(index, scored, assessment.objective))
        else:
            rows += (_pairs if kind == "preference" else _steps)(index, scored)
    return np.array(rows, list(Judgement.__annotations__.items())).view(np.recarray)


def response_length(text: Text) -> int:
    return len(text.ids) - text.response_start


def _pairs(index: int, scored: Scored) -> Iterator[Judgement]:
    example, texts = scored.example, scored.example.texts
    pairs = list(itertools.combinations(sorted(range(len(texts)), key=lambda t: texts[t].rank), 2))
    for first, second in pairs:
        if texts[first].rank == texts[second].rank or example.preference == 0.5:
            continue
        lead, label = scored.scores[first] - scored.scores[second], example.preference
        longer = np.sign(len(texts[first].ids) - len(texts[second].ids)) * np.sign(label - 0.5)
        observed = 0.5 + np.sign(lead) * (label - 0.5)
        hit, weight = _agreement(lead, label), example.weight / len(pairs)
        yield Judgement(index, weight, hit, special.expit(abs(lead)), observed, longer)


def _label(index: int, scored: Scored, objective: str) -> Judgement:
    score, label = scored.scores[0], scored.example.texts[0].labels[0]
    predicted = score.clip(0, 1) if objective in VALUE_OBJECTIVES else special.expit(score)
    if objective == "regression":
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


def _agreement(lead: float, label: float) -> float:
    return (1 + np.sign(lead) * np.sign(label - 0.5)) / 2
