"""Validate the read-outs of a user's objective, since a wrong index would read another text."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrm.data.example import Example
from jaxrm.data.example_set import ExampleSet
from jaxrm.errors import UserError
from jaxrm.forest.readouts import Readouts, Terms


class ReadoutChecker:
    """Converts lists to arrays, and refuses read-outs that can't be packed as they were meant."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._widths: tuple[int, int] | None = None
        """The members and the targets in a term of the first example."""

    def check(self, item: Any) -> Readouts:
        """Return `item` with arrays of the types that packing needs, or raise `UserError`."""
        if not isinstance(item, Readouts):
            raise self._error(f"must return a jaxrm.Readouts, not {type(item).__name__}")
        if item.terms is None and item.predict is not None:
            return item  # It is a language model's, by way of a built-in class.
        if item.reads is None or item.terms is None or len(item.reads) != len(item.texts):
            raise self._error("must give `terms`, and `reads` with a list for each text")
        reads = tuple(
            self._indices(positions, "reads", 1, len(text.ids))
            for positions, text in zip(item.reads, item.texts, strict=True)
        )
        terms = self._checked_terms(item.terms, sum(map(len, reads)))
        return dataclasses.replace(item, reads=reads, terms=terms)

    def refuse_ignored_columns(
        self, readouts: Callable[[Example], Readouts], examples: ExampleSet
    ) -> None:
        """Refuse data with a weight, a margin or a soft label that changes none of the terms."""
        for column, neutral in (("weight", 1.0), ("margin", 0.0), ("preference", 1.0)):
            differing = np.flatnonzero(examples.column(column) != neutral)
            if not len(differing):
                continue
            example = examples[int(differing[0])]
            without = dataclasses.replace(example, **{column: neutral})  # type: ignore[arg-type]
            own, usual = (self.check(readouts(one)).terms for one in (example, without))
            if own and usual and all(map(np.array_equal, *map(dataclasses.astuple, (own, usual)))):
                raise self._error(
                    f"does not use `example.{column}`, which the data has. Use it in the terms, or "
                    f"ignore the column with --data.columns {column}="
                )

    def _checked_terms(self, terms: Terms, read_count: int) -> Terms:
        members = self._indices(terms.reads, "terms.reads", 2, read_count)
        targets = np.asarray(terms.targets, np.float32)
        weights = np.asarray(terms.weights, np.float32)
        if targets.ndim != 2 or len(targets) != len(members) or weights.shape != (len(members),):
            raise self._error(
                f"must give a row of targets and a weight for each of its {len(members)} terms, "
                f"but their shapes are {targets.shape} and {weights.shape}"
            )
        widths = members.shape[1], targets.shape[1]
        self._widths = self._widths or widths
        if widths != self._widths:
            raise self._error(
                f"must give all terms the same numbers of members and of targets, but gives both "
                f"{self._widths} and {widths}. Pad the shorter, and mark the padding in the targets"
            )
        if weights.any() and not terms.mass > 0:
            raise self._error("must give a `mass` above 0, such as the example's weight")
        return Terms(members, targets, weights, float(terms.mass))

    def _indices(self, values: Any, field: str, axes: int, size: int) -> np.ndarray:
        """Return indices into a list of `size` items. Negative ones count from its end."""
        indices = np.asarray(values)
        if indices.ndim != axes or (indices.size and indices.dtype.kind not in "iu"):
            expected = "a list for each text" if axes == 1 else "a row for each term"
            raise self._error(f"must give whole numbers as `{field}`, in {expected}")
        outside = indices[(indices < -size) | (indices >= size)]
        if outside.size:
            raise self._error(f"has the index {outside[0]} in `{field}`, where there are {size}")
        return np.where(indices < 0, indices + size, indices).astype(np.int32)

    def _error(self, problem: str) -> UserError:
        return UserError(f"{self._title}.readouts {problem}.")
