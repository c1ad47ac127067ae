"""Metrics of how well scores pick the right ones among a question's sampled solutions."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxrm.forest.readouts import Readouts
from jaxrm.models.forward import Result


class Candidate(NamedTuple):
    """One scored solution of a prompt."""

    prompt_key: int
    score: float
    label: float
    weight: float = 1.0

    @classmethod
    def of(cls, item: Readouts, result: Result) -> "Candidate":
        """Return the candidate of a labelled text, whose last read is at its last token."""
        example, score = item.example, float(result.scores[0][-1, 0])
        return cls(example.prompt_key, score, float(example.texts[0].labels[0]), example.weight)


def precision_at(scores: ArrayLike, labels: ArrayLike, k: int) -> float:
    """Return the mean label of the `k` highest scores. Equal scores share their places."""
    scores = np.asarray(scores)
    k, rising = min(k, len(scores)), np.sort(scores)
    below, up_to = (np.searchsorted(rising, scores, side) for side in ("left", "right"))
    chance_of_a_place = np.clip((k - (len(scores) - up_to)) / (up_to - below), 0, 1)
    return float(chance_of_a_place @ np.asarray(labels) / k)


def best_of(n: int, scores: np.ndarray, labels: np.ndarray) -> float:
    """Return the mean label of the top-scored text, over all ways to draw `n`. Ties share."""
    _, level, counts = np.unique(scores, return_inverse=True, return_counts=True)
    # The chance that all `n` are among the lowest `k`, from all of them downwards.
    sizes = np.arange(len(scores), 0, -1)
    within = np.cumprod([1, *((sizes - n).clip(0) / sizes)])[::-1]
    draws_within = within[np.cumsum(counts)]
    return float(np.diff([0, *draws_within]) @ (np.bincount(level, labels) / counts))


def by_prompt(candidates: Iterable[Candidate]) -> list[np.ndarray]:
    """Return each prompt's scores and labels, as two rows. A weight of 0 leaves a text out."""
    groups: dict[int, list[tuple[float, float]]] = {}
    for key, score, label, weight in candidates:
        if weight:
            groups.setdefault(key, []).append((score, label))
    return [np.array(group, np.float64).T for group in groups.values()]


def draws(prompts: Sequence[np.ndarray]) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Yield each `n` of best of n, with the prompts that have so many texts.

    It runs over the powers of two, up to and with the most texts that half of the prompts have.
    """
    sizes = sorted(prompt.shape[1] for prompt in prompts)
    most = sizes[len(sizes) // 2] if sizes else 1
    for n in (*_powers_below(most), most) if most > 1 else ():
        yield n, [prompt for prompt in prompts if prompt.shape[1] >= n]


def selection_metrics(candidates: Sequence[Candidate]) -> dict[str, float]:
    """Return the means over prompts of `precision_at_K` and `best_of_N`."""
    prompts = by_prompt(candidates)
    most = max((prompt.shape[1] for prompt in prompts), default=1)
    found = {
        f"precision_at_{k}": [precision_at(scores, labels > 0.5, k) for scores, labels in prompts]
        for k in _powers_below(most)
    }
    found |= {f"best_of_{n}": [best_of(n, *own) for own in enough] for n, enough in draws(prompts)}
    return {name: float(np.mean(values)) for name, values in found.items()}


def _powers_below(count: int) -> list[int]:
    return [2**power for power in range((count - 1).bit_length())]
