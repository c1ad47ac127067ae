"""How well scores pick the right ones among a question's sampled solutions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxrm.forest.readouts import Readouts
from jaxrm.models.forward import Result


class Candidate(NamedTuple):
    prompt_key: int
    score: float
    right: bool

    @classmethod
    def of(cls, item: Readouts, result: Result) -> "Candidate":
        """A labelled text, whose last read is at its last token."""
        label = item.example.texts[0].labels[0]
        return cls(item.example.prompt_key, float(result.scores[0][-1, 0]), bool(label > 0.5))


def precision_at(scores: ArrayLike, labels: ArrayLike, k: int) -> float:
    """The mean label of the `k` highest scores. Equal scores share the places that they span."""
    scores = np.asarray(scores)
    k, rising = min(k, len(scores)), np.sort(scores)
    below, up_to = (np.searchsorted(rising, scores, side) for side in ("left", "right"))
    chance_of_a_place = np.clip((k - (len(scores) - up_to)) / (up_to - below), 0, 1)
    return float(chance_of_a_place @ np.asarray(labels) / k)


def selection_metrics(candidates: Sequence[Candidate]) -> dict[str, float]:
    """Means over questions of `precision_at_K` among all solutions, and of `best_of_N` among the
    first N. Both run over powers of two; N ends at the most solutions that a question has.
    """
    by_prompt: dict[int, list[tuple[float, bool]]] = {}
    for candidate in candidates:
        by_prompt.setdefault(candidate.prompt_key, []).append(candidate[1:])
    questions = [np.array(solutions).T for solutions in by_prompt.values()]
    most = max(map(len, by_prompt.values()))
    if most == 1:
        return {}

    def mean(k: int, first: int) -> float:
        return float(np.mean([precision_at(s[:first], r[:first], k) for s, r in questions]))

    powers = [2**power for power in range((most - 1).bit_length())]
    precisions = {f"precision_at_{k}": mean(k, most) for k in powers}
    return precisions | {f"best_of_{n}": mean(1, n) for n in (*powers, most)}
