"""Compute an objective's metrics over a data set, on the host, as the results arrive."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxrm.data.example import Floats
from jaxrm.data.example_set import ExampleSet
from jaxrm.data.order import prefix_order
from jaxrm.forest.readouts import Readouts, Terms
from jaxrm.models.forward import Result
from jaxrm.objectives.base import Objective, options_of

_MEMBERS_AT_ONCE = 8192


def evaluate(
    objective: Objective,
    examples: ExampleSet,
    run: Callable[[Iterable[Readouts]], Iterable[Result]],
    losses: np.ndarray | None = None,
) -> dict[str, float]:
    """Return the metrics of `examples`, whose results `run` computes. No result is kept."""
    objective, order = objective.for_data(examples), prefix_order(examples).tolist()
    items, to_run = itertools.tee(_measured(objective, examples, order))
    return measure(objective, order, items, run(to_run), losses)


def measured_items(objective: Objective, examples: ExampleSet) -> Iterator[Readouts]:
    """Yield the read-outs that `evaluate` computes, in its order."""
    return _measured(objective.for_data(examples), examples, prefix_order(examples).tolist())


def _measured(fitted: Objective, examples: ExampleSet, order: list[int]) -> Iterator[Readouts]:
    return (fitted.evaluation_readouts(examples[i]) for i in order)


def random_results(items: Iterable[Readouts], outputs: int) -> Iterator[Result]:
    """Yield a result for each item, with seeded scores from 0 to 1 in the place of a model's."""
    rng = np.random.default_rng(0)
    for item in items:
        texts = range(len(item.texts))
        widths = list(map(len, item.options)) if item.options else [outputs] * len(texts)
        scores = [rng.random((item.read(text), widths[text]), np.float32) for text in texts]
        losses = [np.zeros(item.predicted(text), np.float32) for text in texts]
        yield Result(scores, losses, [zeros.astype(np.int32) for zeros in losses])


def compile_metrics(objective: Objective, examples: ExampleSet, outputs: int) -> None:
    """Compile the program with which `evaluate` will compute these examples' loss terms."""
    objective = objective.for_data(examples)
    if (item := objective.evaluation_readouts(examples[0])).terms:
        means, reads = _TermMeans(objective, 1), sum(map(item.read, range(len(item.texts))))
        means.add(0, item.terms, np.zeros((reads, outputs), np.float32))
        means.means()


def measure(
    objective: Objective,
    order: Sequence[int],
    items: Iterable[Readouts],
    results: Iterable[Result],
    losses: np.ndarray | None = None,
) -> dict[str, float]:
    """Return the training metrics, as if the whole set were one step, and `dataset_metrics`.

    `order` has each item's place in the data. `losses` is filled with each example's own.
    """
    terms = _TermMeans(objective, len(order))
    observations: list[Any] = [None] * len(order)
    token_sums, token_masses = np.zeros((2, len(order)))
    predicts = False
    for index, item, result in zip(order, items, results, strict=True):
        observations[index] = objective.observe(item, result)
        if item.terms:
            terms.add(index, item.terms, np.concatenate(result.scores))
        else:
            terms.add_sums(index, *objective.term_sums(item, result))
        if item.predict:
            own, predicts = np.concatenate(result.token_losses), True
            token_sums[index] = item.example.weight * own.sum(dtype=np.float64)
            token_masses[index] = item.example.weight * len(own)
    token_loss: Any = token_sums.sum() / (token_masses.sum() or 1) if predicts else None
    metrics = objective.combine(terms.means(), token_loss)
    if losses is not None:
        with np.errstate(invalid="ignore"):  # An example without weight has no loss.
            token_loss = token_sums / token_masses if predicts else None
            losses[:] = objective.combine(terms.of_each(), token_loss)["loss"]
    reported = objective.derive({name: float(value) for name, value in metrics.items()})
    return {"count": len(order)} | reported | objective.dataset_metrics(observations)


class _TermMeans:
    """Accumulates weighted means of `term_values`, in blocks of one size that compile once."""

    def __init__(self, objective: Objective, examples: int) -> None:
        self._values = _compiled_terms(objective)
        self._sums: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(examples))
        self._masses, self._count = np.zeros(examples), 0
        self._waiting: list[tuple[Floats, Floats, Floats, np.ndarray]] = []

    def add(self, example: int, terms: Terms, scores: Floats) -> None:
        members = scores[terms.reads]
        unlike = self._waiting and self._waiting[0][0].shape[1:] != members.shape[1:]
        if unlike or self._count + len(members) > _block_size(members):
            self._flush()
        self._waiting.append(
            (members, terms.targets, terms.weights, np.full(len(members), example))
        )
        self._masses[example] = terms.mass
        self._count += len(members)

    def add_sums(self, example: int, sums: dict[str, float], mass: float) -> None:
        self._masses[example] = mass
        for name, total in sums.items():
            self._sums[name][example] = total

    def means(self) -> dict[str, Any]:
        self._flush()
        return {name: sums.sum() / (self._masses.sum() or 1) for name, sums in self._sums.items()}

    def of_each(self) -> dict[str, Any]:
        self._flush()
        return {name: sums / self._masses for name, sums in self._sums.items()}

    def _flush(self) -> None:
        if not self._waiting:
            return
        scores, targets, weights, examples = map(np.concatenate, zip(*self._waiting, strict=True))
        self._waiting, self._count = [], 0
        size = _block_size(scores)
        for start in range(0, len(weights), size):
            block = slice(start, start + size)
            used = weights[block].astype(np.float64)
            values = self._values(_padded(scores[block], size), _padded(targets[block], size))
            for name, value in values.items():
                np.add.at(self._sums[name], examples[block], used * np.asarray(value)[: len(used)])


_programs: dict[tuple[Any, ...], Callable[..., Any]] = {}


def _compiled_terms(objective: Objective) -> Callable[..., Any]:
    """Return `term_values` as a program. Only a built-in one follows from its options."""
    program = jax.jit(objective.term_values)
    if not objective.is_built_in:
        return program
    key = type(objective), *options_of(objective).values(), objective.label_names
    return _programs.setdefault(key, program)


def _block_size(members: Floats) -> int:
    return max(_MEMBERS_AT_ONCE // max(members.shape[1], 2), 1)


def _padded(block: Floats, size: int) -> Floats:
    return np.pad(block, [(0, size - len(block))] + [(0, 0)] * (block.ndim - 1))
