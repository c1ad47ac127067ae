"""Two models on the same records: by how much one is the more accurate, and where they differ."""

import collections
from typing import Any, NamedTuple

import numpy as np

from jaxrm.errors import UserError
from jaxrm.inference.evaluation import statistics
from jaxrm.inference.evaluation.assessment import Assessment, Scored
from jaxrm.inference.evaluation.judgements import judge


class Comparison(NamedTuple):
    metrics: dict[str, Any]
    disputed: list[tuple[Scored, Scored]]
    """The examples on which the two disagree, with those that they see most differently first."""


def compare(a: Assessment, b: Assessment) -> Comparison:
    """Over the examples that both have. Each model may have dropped others."""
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
    of_a, of_b = _identities(a), _identities(b)
    if not (shared := [(index, of_b[key]) for key, index in of_a.items() if key in of_b]):
        raise UserError("There is no record on which both models have an accuracy.")
    in_a, in_b = np.array(shared).T
    pairs = [(a.scored[i], b.scored[j]) for i, j in shared]
    (weights, hits_a, errors_a), (_, hits_b, errors_b) = (
        _verdicts(a)[:, in_a],
        _verdicts(b)[:, in_b],
    )
    disagreements = (hits_a != hits_b).astype(float)
    if a.examples.kind != "labelled":  # One example has many verdicts, whose changes can cancel.
        disagreements = np.array([_share_disputed(*pair) for pair in pairs])
    prompts = np.array([item.example.prompt_key for item, _ in pairs])
    subsets = np.array([item.subset for item, _ in pairs])

    def metrics_of(inside: np.ndarray) -> dict[str, Any]:
        own, leads = weights * inside, hits_a - hits_b
        return {
            "count": int(inside.sum()),
            "accuracy_a": statistics.mean(hits_a, own),
            "accuracy_b": statistics.mean(hits_b, own),
            "difference": statistics.mean(leads, own),
            "difference_interval": statistics.interval(leads, own, prompts, (-1, 1)),
            "disagreement": statistics.mean(disagreements, own),
        }

    metrics = metrics_of(np.ones(len(pairs), bool)) | {"unpaired": len(of_a.keys() ^ of_b.keys())}
    if any(names := np.unique(subsets).tolist()):
        metrics["subsets"] = {name: metrics_of(subsets == name) for name in names}
    order = np.argsort(-np.abs(errors_a - errors_b), kind="stable")
    return Comparison(metrics, [pairs[i] for i in order if disagreements[i] and weights[i]])


def _identities(assessment: Assessment) -> dict[tuple[Any, ...], int]:
    """Each example's index, under a key that no tokenizer changes: its place and its labels.

    Examples read as training data don't know which of their record's they are, so they match only
    if the record kept as many. A solution that lost steps to one model has other labels.
    """
    records = assessment.examples.places() if assessment.scored else []
    siblings, seen = collections.Counter(records), collections.Counter[Any]()
    found: dict[tuple[Any, ...], int] = {}
    for index, (record, (example, *_)) in enumerate(zip(records, assessment.scored, strict=True)):
        place = record, example.metadata["place"][1] if example.metadata else siblings[record]
        labels = [(t.rank, t.labels.tobytes(), t.step_labels.tobytes()) for t in example.texts]
        seen[place] += 1
        found[place, seen[place], example.weight, example.preference, *labels] = index
    return found


def _verdicts(assessment: Assessment) -> np.ndarray:
    """Three rows: each example's weight, its accuracy, and how far it is from its labels."""
    rows, count = judge(assessment), len(assessment.scored)
    values = (1, rows.hit, np.abs(rows.predicted - rows.observed))
    weights, *sums = (np.bincount(rows.example, rows.weight * v, count) for v in values)
    return np.array([weights, *(total / np.where(weights, weights, 1) for total in sums)])


def _share_disputed(a: Scored, b: Scored) -> float:
    """Of an example's labelled steps, or of its pairs that have a winner."""
    texts = a.example.texts
    if a.steps:
        known = np.concatenate([text.step_labels_known for text in texts])
        sides = [np.sign(np.concatenate(item.steps)[known] - 0.5) for item in (a, b)]
        return float(np.mean(sides[0] != sides[1]))
    ranks, disputed, pairs = np.array([text.rank for text in texts]), 0, 0
    for text, rank in enumerate(ranks):
        sides = [np.sign(item.scores[text] - item.scores[ranks > rank]) for item in (a, b)]
        disputed, pairs = disputed + int((sides[0] != sides[1]).sum()), pairs + len(sides[0])
    return disputed / (pairs or 1)
