"""This module computes the metrics that `jaxrm eval` adds to the objective's own."""

import math
from typing import Any

import numpy as np
from scipy import stats

from jaxrm.inference import answers
from jaxrm.inference.evaluation import questions, statistics
from jaxrm.inference.evaluation.assessment import Assessment, Scored
from jaxrm.inference.evaluation.judgements import judge, text_lengths
from jaxrm.objectives.selection import Candidate, best_of, by_prompt, draws


def summarize(assessment: Assessment) -> dict[str, Any]:
    """Return the objective's metrics with intervals, calibration, length bias and best of n."""
    examples, scored = assessment.examples, assessment.scored
    metrics: dict[str, Any] = assessment.metrics | {
        "objective": assessment.objective.title,
        "truncated": int((examples.column("tokens_cut") > 0).sum()),
        "dropped": sum(examples.dropped.values()) + len(examples.skipped),
    }
    rows = judge(assessment)
    if not len(rows):
        return metrics
    if not assessment.has_threshold:
        undefined = {"loss", "accuracy", "predicted_right"}.intersection(metrics)
        return metrics | dict.fromkeys(undefined, math.nan) | _against_labels(assessment)
    metrics |= _accuracies(rows, scored)
    if rows.observed.min() >= 0 and rows.observed.max() <= 1:
        metrics["calibration"] = statistics.calibration(
            rows.predicted, rows.observed, rows.weight, rows.pairs, rows.variance
        )
    if examples.kind == "questions":
        metrics |= questions.metrics(scored)
        metrics["calibration"]["brier"] = metrics["brier"]  # It counts every option.
        return metrics
    if assessment.is_by_judge and not assessment.is_graded:
        sureness = np.maximum(rows.predicted, 1 - rows.predicted)
        metrics |= statistics.acceptance(sureness, rows.hit, rows.weight)
    if answers.is_pair(scored[0].example):
        return metrics | _order_bias(scored)
    if examples.kind == "preference":
        bias = _length_bias_of_pairs(rows, assessment)
        both = bias["accuracy_if_longer_is_better"] + bias["accuracy_if_shorter_is_better"]
        first = {"count": metrics["count"], "accuracy": metrics["accuracy"]}
        return first | {"length_balanced_accuracy": both / 2} | metrics | {"length_bias": bias}
    return metrics | _against_labels(assessment)


def _accuracies(rows: np.recarray, scored: list[Scored]) -> dict[str, Any]:
    """Return the accuracy's interval, and each subset's accuracy."""
    prompts = np.array([item.example.prompt_key for item in scored])[rows.example]
    names, subsets = np.unique([item.subset for item in scored], return_inverse=True)
    metrics: dict[str, Any] = {
        "accuracy_interval": statistics.interval(rows.hit, rows.weight, prompts)
    }
    has_subsets = bool(names[-1])  # The names are sorted, so only the first can be empty.
    for number, name in enumerate(names.tolist() if has_subsets else ()):
        inside = subsets[rows.example] == number
        hits, weights = rows.hit[inside], rows.weight[inside]
        metrics.setdefault("subsets", {})[name] = {
            "count": int((subsets == number).sum()),
            "accuracy": statistics.mean(hits, weights),
            "accuracy_interval": statistics.interval(hits, weights, prompts[inside]),
        }
    return metrics


def _order_bias(scored: list[Scored]) -> dict[str, float]:
    """Return how often the order changed a judge's pick, and how often it picked the first."""
    weights = np.array([item.example.weight for item in scored])
    changed = [answers.order_changed_pick([[a] for a in item.answers]) for item in scored]
    firsts = [np.mean([a.probabilities[0] > 0.5 for a in item.answers]) for item in scored]
    return {
        "order_changed": statistics.mean(np.array(changed), weights),
        "picked_first": statistics.mean(np.array(firsts), weights),
    }


def _length_bias_of_pairs(rows: np.recarray, assessment: Assessment) -> dict[str, float]:
    lengths = text_lengths(assessment)
    scores = np.concatenate([item.scores for item in assessment.scored])
    longer, shorter = rows.weight * (rows.longer > 0), rows.weight * (rows.longer < 0)
    picks_longer = np.where(rows.longer > 0, rows.hit, 1 - rows.hit)
    return {
        "score_spearman": statistics.correlation(stats.spearmanr, scores, lengths),
        "model_prefers_longer": statistics.mean(picks_longer, longer + shorter),
        "labels_prefer_longer": statistics.mean(rows.longer > 0, longer + shorter),
        "accuracy_if_longer_is_better": statistics.mean(rows.hit, longer),
        "accuracy_if_shorter_is_better": statistics.mean(rows.hit, shorter),
    }


def text_labels(item: Scored) -> np.ndarray:
    """Return each text's label. Without an outcome, that is its worst step's label, or NaN."""
    if not item.steps or len(item.example.texts[0].labels):
        return np.array([text.labels[0] for text in item.example.texts], np.float64)
    known = (text.step_labels[text.step_labels_known] for text in item.example.texts)
    return np.array([labels.min() if len(labels) else np.nan for labels in known], np.float64)


def _against_labels(assessment: Assessment) -> dict[str, Any]:
    """Return how the scores of whole texts relate to their labels."""
    scored, examples = assessment.scored, assessment.examples
    owners = [item.example for item in scored for _ in item.example.texts]
    labels = np.concatenate([text_labels(item) for item in scored])
    weights = np.array([example.weight for example in owners])
    known = ~np.isnan(labels) & (weights > 0)
    if not known.any():
        return {}
    scores = np.concatenate([item.scores for item in scored])[known]
    labels, weights, lengths = labels[known], weights[known], text_lengths(assessment)[known]
    prompts = np.array([example.prompt_key for example in owners])[known]
    metrics: dict[str, Any] = {
        "spearman": statistics.correlation(stats.spearmanr, scores, labels),
        "kendall": statistics.correlation(stats.kendalltau, scores, labels),
        "length_bias": {
            "score_spearman": statistics.correlation(stats.spearmanr, scores, lengths),
            "label_spearman": statistics.correlation(stats.spearmanr, labels, lengths),
        },
    }
    is_binary = np.isin(labels, (0, 1)).all()
    if is_binary:
        metrics["auc"] = statistics.auc(scores, labels == 1, weights)
    # Graded texts with one prompt are usually prefixes of one solution, and so are branches.
    are_candidates = (is_binary or examples.nested or examples.has_tasks) and len(owners) == len(
        scored
    )
    are_candidates &= not examples.layout.startswith("openr")
    if are_candidates and (curve := _best_of(scores, labels, prompts)):
        metrics["best_of_n"] = curve
    return metrics


def _best_of(scores: np.ndarray, labels: np.ndarray, prompts: np.ndarray) -> list[dict[str, Any]]:
    """Return for each n the mean label of the model's pick among n texts of a prompt."""
    curve = []
    bounds = (min(labels.min(), 0), max(labels.max(), 1))
    for n, candidates in draws(by_prompt(map(Candidate, prompts.tolist(), scores, labels))):
        picked = np.array([best_of(n, *each) for each in candidates])
        weights, groups = np.ones(len(candidates)), np.arange(len(candidates))
        curve.append(
            {
                "n": n,
                "prompts": len(candidates),
                "model": float(picked.mean()),
                "model_interval": statistics.interval(picked, weights, groups, bounds),
                "chance": float(np.mean([right.mean() for _, right in candidates])),
                "ceiling": float(np.mean([best_of(n, right, right) for _, right in candidates])),
            }
        )
    return curve
