"""Turn a judge's logits into answers, a rubric's score, and the preference within a pair."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from jaxrm.data.example import Example
from jaxrm.data.question import NAMED_TYPES, Question
from jaxrm.models.forward import Result


class Answer(NamedTuple):
    """This is a question with the judge's probability for each of its options."""

    question: Question
    probabilities: np.ndarray

    @property
    def mean_level(self) -> float:
        """The expected index of an option. For yes or no, that is the probability of yes."""
        return float(self.probabilities @ np.arange(len(self.probabilities)))

    def to_json(self) -> dict[str, Any]:
        """Return the answer in the form of the System One API."""
        question, shares = self.question, self.probabilities.tolist()
        if question.type == "noul":
            return {"type": "noul", "noul": shares[1]}
        if question.type == "choice":
            names = list(question.criteria)
            return {
                "type": "choice",
                "choice": None if math.isnan(shares[0]) else names[self.probabilities.argmax()],
                "confidence": self._confidence(),
                "probabilities": dict(zip(names, shares, strict=True)),
            }
        levels = [str(level) for level in range(len(shares))]
        return {
            "type": "score",
            "score": self.mean_level,
            "confidence": self._confidence(),
            "legend": dict(zip(levels, question.criteria, strict=True)),
            "probabilities": dict(zip(levels, shares, strict=True)),
        }

    def _confidence(self) -> float:
        """Return 1 less the spread around the likeliest option, as a share of an even guess's."""
        shares, count = self.probabilities, len(self.probabilities)
        if count == 1:
            return float(shares[0])
        if self.question.type == "choice":
            spread, even = 1 - shares.max(), 1 - 1 / count
        else:
            levels = np.arange(count)
            spread = shares @ np.abs(levels - shares.argmax())
            even = np.abs(levels - levels.mean()).mean()
        return float(np.clip(1 - spread / even, 0, 1))


def answers_of(example: Example, result: Result, temperature: float) -> list[list[Answer]]:
    """Return each text's answers. Those whose logits are not finite have NaN for probabilities."""

    def probabilities(logits: np.ndarray) -> np.ndarray:
        if not np.isfinite(logits).all():
            return np.full(len(logits), math.nan)
        odds = np.exp((logits.astype(float) - logits.max()) / temperature)
        return odds / odds.sum()

    questions = (branch.question for branch in example.questions)
    answers = (
        Answer(q, probabilities(s[-1])) for q, s in zip(questions, result.scores, strict=True)
    )
    return [list(itertools.islice(answers, len(text.questions))) for text in example.texts]


def is_pair(example: Example) -> bool:
    return any(branch.question.type == "pair" for branch in example.texts[0].questions[:1])


def lines_of(answers: Sequence[Sequence[Answer]]) -> list[dict[str, Any]]:
    """Return what `score` prints for each text of an example."""
    if answers[0][0].question.type == "pair":
        return [{"score": share} for share in preferences(answers)]
    lines = []
    for own in answers:
        line: dict[str, Any] = {}
        if criteria := [answer for answer in own if answer.question.type == "criterion"]:
            line = {"score": rubric_score(criteria), "criteria": [a.mean_level for a in criteria]}
        named = {a.question.name: a.to_json() for a in own if a.question.type in NAMED_TYPES}
        lines.append(line | {"answers": named} if named else line)
    return lines


def rubric_score(criteria: Sequence[Answer]) -> float:
    """Return the points earned in expectation, over the sum of the positive points."""
    points = np.array([answer.question.points for answer in criteria])
    return float(points @ [answer.mean_level for answer in criteria] / points.clip(0).sum())


def first_is_better(answers: Sequence[Sequence[Answer]]) -> tuple[float, float]:
    """Return the probability that a pair's first text is better, when shown first and second."""
    (as_first,), (as_second,) = answers
    return float(as_first.probabilities[0]), float(as_second.probabilities[1])


def preferences(answers: Sequence[Sequence[Answer]]) -> tuple[float, float]:
    """Return the probability that each text of a pair is the better, as a mean of both orders."""
    return sum(first_is_better(answers)) / 2, sum(first_is_better(answers[::-1])) / 2


def order_changed_pick(answers: Sequence[Sequence[Answer]]) -> bool:
    as_first, as_second = first_is_better(answers)
    return bool(np.sign(as_first - 0.5) != np.sign(as_second - 0.5))


def comparable_scores(answers: Sequence[Sequence[Answer]], are_ranked: bool) -> np.ndarray:
    """Return a score for each text of an example, on the scale of a verdict's or of a reward.

    Texts keep their order even where negative points take a score below 0. For those that
    `are_ranked`, only the difference counts, so the lowest possible score stands for 0.
    """
    if answers[0][0].question.type == "pair":
        return np.log(np.maximum(preferences(answers), np.finfo(float).tiny))
    scores = np.array(list(map(rubric_score, answers)))
    if are_ranked:
        points = np.array([answer.question.points for answer in answers[0]])
        lowest = points.clip(max=0).sum() / points.clip(0).sum()
        scores = (scores - lowest) / (1 - lowest)
    return special.logit(scores.clip(1e-12, 1 - 1e-12)) + scores.clip(max=0)
