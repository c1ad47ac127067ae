"""This module computes a judge's metrics on labelled questions, by type and by question."""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from jaxrm.inference.answers import Answer
from jaxrm.inference.evaluation import statistics
from jaxrm.inference.evaluation.assessment import Scored
from jaxrm.objectives.judge import credits

MOST_LISTED = 100
"""Only so many questions get metrics of their own, since a rubric's criteria rarely repeat."""
_YES_OR_NO = ("noul", "criterion")


class Graded(NamedTuple):
    """This is one answer beside its label."""

    weight: float
    hit: float
    """1 if the likeliest option is the label's, 0 if not, and a share if the label has a tie."""
    top: float
    """The probability of the likeliest option."""
    predicted: float
    """The probability that is checked for calibration: that of yes, or else `top`."""
    observed: float
    """The label's probability of the same option."""
    brier: float
    level: float
    """The expected index of an option."""
    labelled_level: float

    @classmethod
    def of(cls, answer: Answer, weight: float) -> "Graded":
        shares, label = answer.probabilities, np.array(answer.question.targets)
        pick = int(shares.argmax())
        is_binary = answer.question.type in _YES_OR_NO
        checked = 1 if is_binary else pick
        return cls(
            weight,
            hit=credits(label)[pick],
            top=shares[pick],
            predicted=shares[checked],
            observed=label[checked],
            brier=np.square(shares - label).sum() / (2 if is_binary else 1),
            level=answer.mean_level,
            labelled_level=label @ np.arange(len(label)),
        )


def metrics(scored: Sequence[Scored]) -> dict[str, Any]:
    """Return the metrics of all answers together, and under `types` and `questions` of each."""
    by_type: dict[str, list[Graded]] = collections.defaultdict(list)
    by_question: dict[tuple[str, str], list[Graded]] = collections.defaultdict(list)
    for item in scored:
        for answer in item.answers:
            question, graded = answer.question, Graded.of(answer, item.example.weight)
            by_type[question.type].append(graded)
            by_question[question.name, question.type].append(graded)
    listed = sorted(by_question, key=lambda key: -len(by_question[key]))[:MOST_LISTED]
    types_of_name = collections.Counter(name for name, _ in listed)
    questions: dict[str, dict[str, Any]] = {
        name if types_of_name[name] == 1 else f"{name} ({kind})": {"type": kind}
        | _of_group(by_question[name, kind], kind)
        for name, kind in listed
    }
    overall = _of_group([graded for group in by_type.values() for graded in group])
    of_scores = (_of_group(own, kind) for (_, kind), own in by_question.items() if kind == "score")
    spearmans = [own["spearman"] for own in of_scores]
    if defined := [value for value in spearmans if not math.isnan(value)]:
        overall["mean_spearman"] = float(np.mean(defined))
    types = {kind: _of_group(group, kind) for kind, group in by_type.items()}
    return overall | {"types": types, "questions": questions}


def _of_group(group: Sequence[Graded], kind: str = "") -> dict[str, Any]:
    rows = np.array(group, [(name, float) for name in Graded._fields]).view(np.recarray)
    found: dict[str, Any] = {
        "answers": len(rows),
        "accuracy": statistics.mean(rows.hit, rows.weight),
    }
    if kind == "score":
        for name, method in (("spearman", stats.spearmanr), ("pearson", stats.pearsonr)):
            found[name] = statistics.correlation(method, rows.level, rows.labelled_level)
    elif kind in _YES_OR_NO:
        has_side = rows.observed != 0.5
        found["auc"] = statistics.auc(rows.predicted, rows.observed > 0.5, rows.weight * has_side)
    found["brier"] = statistics.mean(rows.brier, rows.weight)
    found["ece"] = statistics.calibration(rows.predicted, rows.observed, rows.weight)["ece"]
    return found | statistics.acceptance(rows.top, rows.hit, rows.weight)
