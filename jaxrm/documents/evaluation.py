"""Does a document encoder carry anything? Answers with the right passage, a wrong one and none."""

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
from jaxrm.sampling.settings import Sampling

logger = logging.getLogger(__name__)


def evaluate(engine: InferenceEngine, records: Any, **options: Any) -> dict[str, Any]:
    options.setdefault("form", engine.trained.tokenization.settings.form)
    examples = engine.read(records, scoring=False, kinds=Answer.kinds, **options)
    objective = Answer().for_data(examples)
    right = [best_passage(example) for example in examples]
    settings: dict[str, Sequence[Ints | None]] = {"": right}
    if wrong := _wrong_passages(right):
        settings["wrong_document/"] = wrong
    else:
        logger.warning("Every record has the same passage, so there is no wrong one to try.")
    settings["no_document/"] = [None] * len(right)

    longest = max(objective.readouts(example).predicted(0) for example in examples)
    policy, sampling = LocalPolicy(engine), Sampling(max_new_tokens=longest, batch_size=32)
    forward = engine.forward(examples.longest_text)
    metrics: dict[str, Any] = {"count": len(examples)}
    losses = {prefix: np.zeros(len(right)) for prefix in settings}
    for prefix, passages in settings.items():
        items = [objective.given(*pair) for pair in zip(examples, passages, strict=True)]
        results = forward.run(engine.weights, items)
        loss = measure(objective, range(len(items)), items, results, losses[prefix])["loss"]
        requests = [
            Request(question_of(x), i, 1, longest, joins=False) for i, x in enumerate(items)
        ]
        drawn = policy.sample(requests, sampling)
        pairs = [(sample.text, e.answers) for (sample,), e in zip(drawn, examples, strict=True)]
        metrics |= {
            f"{prefix}loss": loss,
            f"{prefix}exact_match": statistics.fmean(exact_match(*pair) for pair in pairs),
            f"{prefix}f1": statistics.fmean(f1(*pair) for pair in pairs),
        }
        if prefix:
            difference, ends = _paired(items, losses[""] - losses[prefix])
            metrics |= {f"{prefix}difference": difference, f"{prefix}difference_interval": ends}
    return metrics


def _paired(items: Sequence[Readouts], differences: np.ndarray) -> tuple[float, list[float]]:
    """The mean over tokens, and its interval. A loss has no bound but the widest that was seen."""
    weights = np.array([item.example.weight * item.predicted(0) for item in items])
    differences = np.where(weights > 0, differences, 0)
    questions, widest = np.array([i.example.prompt_key for i in items]), np.abs(differences).max()
    return mean(differences, weights), interval(differences, weights, questions, (-widest, widest))


def prompts(engine: InferenceEngine, records: Any) -> list[tuple[Prompt, dict[str, Any]]]:
    """Each with its record's `id`."""
    examples = engine.read(records, scoring=True, kinds=Answer.kinds)
    objective = Answer().for_data(examples)
    ids = ({k: v for k, v in (e.metadata or {}).items() if k == "id"} for e in examples)
    return [(question_of(objective.readouts(e)), i) for e, i in zip(examples, ids, strict=True)]


def question_of(item: Readouts) -> Prompt:
    (text,) = item.example.texts
    ids = text.ids[: max(text.response_start, 1)]
    return Prompt(ids, item.side_input.ids if item.side_input else None)


def _wrong_passages(right: Sequence[Ints]) -> list[Ints]:
    """For each passage, the distinct one half the set away: neighbours are often related."""
    distinct = {passage.tobytes(): passage for passage in right}
    others, half = list(distinct.values()), len(distinct) // 2
    swap = dict(zip(distinct, others[half:] + others[:half], strict=True))
    return [swap[passage.tobytes()] for passage in right] if half else []


def exact_match(text: str, answers: Sequence[str]) -> bool:
    return _words(text) in map(_words, answers)


def f1(text: str, answers: Sequence[str]) -> float:
    """The overlap in words with the nearest answer."""

    def overlap(found: list[str], wanted: list[str]) -> float:
        common = (collections.Counter(found) & collections.Counter(wanted)).total()
        return 2 * common / (len(found) + len(wanted)) if found or wanted else 1.0

    return max(overlap(_words(text), _words(answer)) for answer in answers)


def _words(text: str) -> list[str]:
    """As SQuAD compares answers: in lower case, without punctuation and articles."""
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()
