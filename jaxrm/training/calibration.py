"""Fit the temperature by which a judge's logits are divided, and evaluate the judge with it."""

import dataclasses
import logging
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jaxrm.data.example_set import ExampleSet
from jaxrm.data.order import prefix_order
from jaxrm.forest.readouts import Readouts
from jaxrm.inference.runners import Runner
from jaxrm.models.forward import Result
from jaxrm.objectives.base import Objective
from jaxrm.objectives.evaluation import measured_items
from jaxrm.objectives.judge import labels_of

logger = logging.getLogger(__name__)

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
        if temperature == HOTTEST:
            logger.warning(
                "The judge is no better than a guess on the validation data, so its temperature "
                "makes all options about equally likely. Train it for longer, or on more labels."
            )

    def repeat(items: Iterable[Readouts]) -> Iterator[Result]:
        # The full metrics also read at each turn, which the first pass did not.
        again = (
            run(items) if examples.has_turns else (r for _, r in zip(items, results, strict=True))
        )
        for result in again:
            yield dataclasses.replace(result, scores=[s / temperature for s in result.scores])

    return repeat, temperature


def fit_temperature(
    logits: Sequence[np.ndarray], labels: Sequence[np.ndarray], weights: np.ndarray
) -> float:
    """Return the temperature with the lowest cross-entropy, for questions with any options.

    As in Platt's scaling, the labels are smoothed as if two more answers were guesses. Otherwise a
    few answers that are all right would make the judge certain.
    """
    from scipy import optimize  # It imports slowly.

    counts = np.array(list(map(len, labels)))
    starts = np.cumsum(counts) - counts
    flat = np.concatenate(logits).astype(float)
    flat -= np.maximum.reduceat(flat, starts).repeat(counts)
    if not (np.isfinite(flat).all() and flat.any()):
        return 1.0
    smoothed = (len(labels) * np.concatenate(labels) + 2 / counts.repeat(counts)) / (
        len(labels) + 2
    )
    labelled = np.add.reduceat(flat * smoothed, starts)

    def slope(log_temperature: float) -> float:
        """Return the loss's derivative by the inverse temperature, in which it is convex."""
        odds = np.exp(flat / math.exp(log_temperature))
        expected = np.add.reduceat(odds * flat, starts) / np.add.reduceat(odds, starts)
        return weights @ (expected - labelled)

    low, high = math.log(COLDEST), math.log(HOTTEST)
    if slope(low) <= 0:
        return COLDEST
    return HOTTEST if slope(high) >= 0 else math.exp(optimize.brentq(slope, low, high))
