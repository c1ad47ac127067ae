"""This module compares two models' accuracy on the same records, and finds where they differ."""

import collections
from typing import Any, NamedTuple

import numpy as np

from jaxrm.errors import UserError
from jaxrm.inference.evaluation import statistics
from jaxrm.inference.evaluation.assessment import Assessment, Scored
from jaxrm.inference.evaluation.judgements import judge


class Comparison(NamedTuple):
    """This is the result of comparing two models."""

    metrics: dict[str, Any]
    disputed: list[tuple[Scored, Scored]]
    """The examples on which the two disagree, with the largest disagreements first."""


def compare(a: Assessment, b: Assessment) -> Comparison:
    """Compare two models on the examples that both have. Each may have dropped others."""
    if not (a.has_threshold and b.has_threshold):
        raise UserError(
            "A model that trained on pairs has no accuracy on labelled texts or steps. Evaluate "
            "each model alone, and compare `auc`."
        )
    if a.is_graded != b.is_graded:
        raise UserError(
            f"One model is judged as {a.objective.title} and the other as "
            f"{b.objective.title}, whose accuracies mean different things. Evaluate each "
            "alone, and compare `auc`."
        )
    indices_a, indices_b = _identities(a), _identities(b)
    shared = [(index, indices_b[key]) for key, index in indices_a.items() if key in indices_b]
    if not shared:
        raise UserError("There is no record on which both models have an accuracy.")
    in_a, in_b = np.array(shared).T
    pairs = [(a.scored[i], b.scored[j]) for i, j in shared]
    weights, hits_a, errors_a = _verdicts(a)[:, in_a]
    _, hits_b, errors_b = _verdicts(b)[:, in_b]
    disagreements = (hits_a != hits_b).astype(float)
    if a.examples.kind != "labelled":  # One example has many verdicts, whose changes can cancel.
        disagreements = np.array([_fraction_disputed(*pair) for pair in pairs])
    prompts = np.array([item.example.prompt_key for item, _ in pairs])
    subsets = np.array([item.subset for item, _ in pairs])

    def metrics_of(inside: np.ndarray) -> dict[str, Any]:
        subset_weights = weights * inside
        differences = hits_a - hits_b
        return {
            "count": int(inside.sum()),
            "accuracy_a": statistics.mean(hits_a, subset_weights),
            "accuracy_b": statistics.mean(hits_b, subset_weights),
            "difference": statistics.mean(differences, subset_weights),
            "difference_interval": statistics.interval(
                differences, subset_weights, prompts, (-1, 1)
            ),
            "disagreement": statistics.mean(disagreements, subset_weights),
        }

    metrics = metrics_of(np.ones(len(pairs), bool)) | {
        "unpaired": len(indices_a.keys() ^ indices_b.keys())
    }
    names = np.unique(subsets).tolist()
    if any(names):
        metrics["subsets"] = {name: metrics_of(subsets == name) for name in names}
    order = np.argsort(-np.abs(errors_a - errors_b), kind="stable")
    return Comparison(metrics, [pairs[i] for i in order if disagreements[i] and weights[i]])


def _identities(assessment: Assessment) -> dict[tuple[Any, ...], int]:
    """Return each example's index, under a key that no tokenizer changes: its place and labels.

    Examples that were read as training data don't know their number within their record, so they
    match only if the record kept as many. A solution that lost steps under one model has other
    labels, and does not match.
    """
    records = assessment.examples.places() if assessment.scored else []
    siblings = collections.Counter(records)
    seen = collections.Counter[Any]()
    indices: dict[tuple[Any, ...], int] = {}
    for index, (record, (example, *_)) in enumerate(zip(records, assessment.scored, strict=True)):
        place = record, example.metadata["place"][1] if example.metadata else siblings[record]
        labels: list[Any] = [
            (t.rank, t.labels.tobytes(), t.step_labels.tobytes()) for t in example.texts
        ]
        if assessment.examples.kind == "questions":
            labels = [(q.question.name, *q.question.targets) for q in example.questions]
        seen[place] += 1
        indices[place, seen[place], example.weight, example.preference, *labels] = index
    return indices


def _verdicts(assessment: Assessment) -> np.ndarray:
    """Return three rows: each example's weight, its accuracy, and its distance from its labels."""
    rows = judge(assessment)
    count = len(assessment.scored)
    values = (1, rows.hit, np.abs(rows.predicted - rows.observed))
    weights, *sums = (np.bincount(rows.example, rows.weight * v, count) for v in values)
    return np.array([weights, *(total / np.where(weights, weights, 1) for total in sums)])


def _fraction_disputed(a: Scored, b: Scored) -> float:
    """Return the fraction of labelled questions, steps or untied pairs on which two disagree."""
    texts = a.example.texts
    if a.answers and a.answers[0].question.targets:
        picks = [[answer.probabilities.argmax() for answer in item.answers] for item in (a, b)]
        return float(np.not_equal(picks[0], picks[1]).mean())
    if a.steps:
        known = np.concatenate([text.step_labels_known for text in texts])
        sides = [np.sign(np.concatenate(item.steps)[known] - 0.5) for item in (a, b)]
        return float(np.mean(sides[0] != sides[1]))
    ranks = np.array([text.rank for text in texts])
    disputed = pairs = 0
    for text, rank in enumerate(ranks):
        sides = [np.sign(item.scores[text] - item.scores[ranks > rank]) for item in (a, b)]
        disputed += int((sides[0] != sides[1]).sum())
        pairs += len(sides[0])
    return disputed / (pairs or 1)
