"""Fit the temperature by which a judge's logits are divided, and evaluate the judge with it."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from jaxrm.data.example_set import ExampleSet
from jaxrm.data.order import prefix_order
from jaxrm.forest.readouts import Readouts
from jaxrm.models.forward import Result
from jaxrm.objectives.base import Objective
from jaxrm.objectives.evaluation import measured_items
from jaxrm.objectives.judge import labels_of

Runner = Callable[[Iterable[Readouts]], Iterator[Result]]

COLDEST, HOTTEST = 0.1, 100.0


def calibrated(
    objective: Objective, examples: ExampleSet, run: Runner, temperature: float | None
) -> tuple[Runner, float]:
    """Run a judge on `examples`, and return a runner that repeats its results at a temperature.

    With None, that is the temperature which fits these examples best. It is returned too.
    """
    results = list(run(measured_items(objective, examples)))
    if temperature is None:
        labels, weights = [], []
        for example in map(examples.__getitem__, prefix_order(examples)):
            labels += (own := labels_of(example))
            weights += [example.weight] * len(own)
        logits = [scores[0] for result in results for scores in result.scores]
        temperature = fit_temperature(logits, labels, np.array(weights))

    def repeat(items: Iterable[Readouts]) -> Iterator[Result]:
        for _, result in zip(items, results, strict=True):
            yield dataclasses.replace(result, scores=[s / temperature for s in result.scores])

    return repeat, temperature


def fit_temperature(
    logits: Sequence[np.ndarray], labels: Sequence[np.ndarray], weights: np.ndarray
) -> float:
    """Return the temperature with the lowest cross-entropy, for questions with any options.

    If every answer is right, the loss falls without end as the temperature does. Such data can't
    say how sure the judge should be, so the temperature then stays 1.
    """
    from scipy import optimize  # It imports slowly.

    counts = np.array(list(map(len, labels)))
    starts = np.cumsum(counts) - counts
    flat = np.concatenate(logits).astype(float)
    flat -= np.maximum.reduceat(flat, starts).repeat(counts)
    labelled = np.add.reduceat(flat * np.concatenate(labels), starts)

    def slope(log_temperature: float) -> float:
        """Return the loss's derivative by the inverse temperature, in which it is convex."""
        odds = np.exp(flat / math.exp(log_temperature))
        expected = np.add.reduceat(odds * flat, starts) / np.add.reduceat(odds, starts)
        return weights @ (expected - labelled)

    low, high = math.log(COLDEST), math.log(HOTTEST)
    if not (np.isfinite(flat).all() and slope(low) > 0):
        return 1.0
    return HOTTEST if slope(high) >= 0 else math.exp(optimize.brentq(slope, low, high))
