"""Evaluate a document encoder by its answers with the right passage, a wrong one and none."""

import collections
import logging
import re
import statistics
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrm.data.example import Ints
from jaxrm.documents.answer import Answer, best_passage
from jaxrm.forest.readouts import Readouts
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.evaluation.statistics import interval, mean
from jaxrm.objectives.evaluation import measure
from jaxrm.sampling.local_policy import LocalPolicy
from jaxrm.sampling.policy import Prompt, Request
from jaxrm.sampling.settings import SamplingParams

logger = logging.getLogger(__name__)


def evaluate(engine: InferenceEngine, records: Any, **options: Any) -> dict[str, Any]:
    """Return the loss, exact match and F1 with the right passage, a wrong one and none."""
    options.setdefault("form", engine.trained.tokenization.settings.form)
    examples = engine.read(records, scoring=False, kinds=Answer.kinds, **options)
    objective = Answer().for_data(examples)
    right = [best_passage(example) for example in examples]
    conditions: dict[str, Sequence[Ints | None]] = {"": right}
    if wrong := _wrong_passages(right):
        conditions["wrong_document/"] = wrong
    else:
        logger.warning("Every record has the same passage, so there is no wrong one to try.")
    conditions["no_document/"] = [None] * len(right)

    longest = max(objective.readouts(example).predicted(0) for example in examples)
    policy = LocalPolicy(engine)
    sampling = SamplingParams(max_new_tokens=longest, batch_size=32)
    forward = engine.forward(examples.longest_text)
    metrics: dict[str, Any] = {"count": len(examples)}
    losses = {prefix: np.zeros(len(right)) for prefix in conditions}
    for prefix, passages in conditions.items():
        items = [objective.given(*pair) for pair in zip(examples, passages, strict=True)]
        results = forward.run(engine.weights, items)
        loss = measure(objective, range(len(items)), items, results, losses[prefix])["loss"]
        requests = [
            Request(question_of(item), i, 1, longest, joins=False) for i, item in enumerate(items)
        ]
        samples = policy.sample(requests, sampling)
        pairs = [
            (sample.text, example.answers)
            for (sample,), example in zip(samples, examples, strict=True)
        ]
        metrics |= {
            f"{prefix}loss": loss,
            f"{prefix}exact_match": statistics.fmean(exact_match(*pair) for pair in pairs),
            f"{prefix}f1": statistics.fmean(f1(*pair) for pair in pairs),
        }
        if prefix:
            difference, bounds = _paired(items, losses[""] - losses[prefix])
            metrics |= {f"{prefix}difference": difference, f"{prefix}difference_interval": bounds}
    return metrics


def _paired(items: Sequence[Readouts], differences: np.ndarray) -> tuple[float, list[float]]:
    """Return the mean difference in loss over tokens, and its confidence interval.

    A loss is unbounded, so the largest observed difference serves as the interval's bound.
    """
    weights = np.array([item.example.weight * item.predicted(0) for item in items])
    differences = np.where(weights > 0, differences, 0)
    questions = np.array([item.example.prompt_key for item in items])
    widest = np.abs(differences).max()
    return mean(differences, weights), interval(differences, weights, questions, (-widest, widest))


def prompts(engine: InferenceEngine, records: Any) -> list[tuple[Prompt, dict[str, Any]]]:
    """Return each record's prompt for generation, and a dict with its `id` if it has one."""
    examples = engine.read(records, scoring=True, kinds=Answer.kinds)
    objective = Answer().for_data(examples)
    result = []
    for example in examples:
        metadata = example.metadata or {}
        record_id = {"id": metadata["id"]} if "id" in metadata else {}
        result.append((question_of(objective.readouts(example)), record_id))
    return result


def question_of(item: Readouts) -> Prompt:
    """Return the prompt of an example: its tokens before the answer, and its passage."""
    (text,) = item.example.texts
    ids = text.ids[: max(text.response_start, 1)]
    return Prompt(ids, item.side_input.ids if item.side_input else None)


def _wrong_passages(right: Sequence[Ints]) -> list[Ints]:
    """Return a wrong passage for each right one, or an empty list if all are the same.

    It is taken from half the data set away, since neighbouring passages are often related.
    """
    distinct = {passage.tobytes(): passage for passage in right}
    others = list(distinct.values())
    half = len(distinct) // 2
    swap = dict(zip(distinct, others[half:] + others[:half], strict=True))
    return [swap[passage.tobytes()] for passage in right] if half else []


def exact_match(text: str, answers: Sequence[str]) -> bool:
    return _words(text) in map(_words, answers)


def f1(text: str, answers: Sequence[str]) -> float:
    """Return SQuAD's word-level F1 between `text` and the closest of `answers`."""

    def overlap(predicted: list[str], expected: list[str]) -> float:
        common = (collections.Counter(predicted) & collections.Counter(expected)).total()
        return 2 * common / (len(predicted) + len(expected)) if predicted or expected else 1.0

    return max(overlap(_words(text), _words(answer)) for answer in answers)


def _words(text: str) -> list[str]:
    """Split a text as SQuAD does: in lower case, without punctuation and articles."""
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()
