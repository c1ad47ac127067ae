"""This module defines what every source offers, and the sources that are Python objects."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from jaxrm.data.record import MAX_NESTING, TOO_DEEP, Record, without_nulls

HeaderScore = Callable[[Sequence[str]], int]
"""How many of a row's cells name the columns of a layout."""


class Source(Protocol):
    """A source is a named sequence of records."""

    @property
    def name(self) -> str:
        """Return what messages call the source."""

    def identity(self) -> str | None:
        """Return a string that changes whenever the records do, or None if they can't be cached."""

    def records(self, header_score: HeaderScore) -> Iterator[Record]:
        """Yield every record in order, the unreadable ones included."""


@dataclasses.dataclass(frozen=True)
class Objects:
    """This source is a list of dicts from Python."""

    objects: Iterable[Any]
    name: str = "the input"

    def identity(self) -> None:
        return None

    def records(self, header_score: HeaderScore) -> Iterator[Record]:
        for number, value in enumerate(self.objects, 1):
            yield record_of(f"record {number}", value)


def record_of(where: str, value: Any) -> Record:
    """Return the record for a copy of a Python object, which may hold tuples and NumPy values."""
    try:
        return Record.of(where, _plain(value, MAX_NESTING))
    except RecursionError:
        return Record(where, problem=TOO_DEEP)


@dataclasses.dataclass(frozen=True)
class Frame:
    """This source is the rows of a pandas DataFrame."""

    frame: Any
    name: str = "the DataFrame"

    def identity(self) -> None:
        return None

    def records(self, header_score: HeaderScore) -> Iterator[Record]:
        keys = tuple(self.frame.columns)
        gaps = self.frame.isna().to_numpy()
        for number, row in enumerate(self.frame.itertuples(index=False, name=None)):
            where = f"{self.name}, row {number + 1}"
            values = [None if gap else value for value, gap in zip(row, gaps[number], strict=True)]
            try:
                yield Record(where, keys, _plain(values, MAX_NESTING))
            except RecursionError:
                yield Record(where, problem=TOO_DEEP)


def is_frame(value: Any) -> bool:
    pandas = sys.modules.get("pandas")  # Whoever holds one has imported the library.
    return pandas is not None and isinstance(value, pandas.DataFrame)


def _plain(value: Any, levels: int, from_arrow: bool = False) -> Any:
    """Return a value with JSON's types in place of tuples and of NumPy's, which pandas gives.

    Objects in an array came through Arrow, which gave each a null for every key of the others.
    """
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
        from_arrow = True
    if not isinstance(value, Mapping | list | tuple):
        return value
    if not levels:
        raise RecursionError
    if isinstance(value, Mapping):
        fields = {key: _plain(item, levels - 1, from_arrow) for key, item in value.items()}
        return without_nulls(fields) if from_arrow else fields
    return [_plain(item, levels - 1, from_arrow) for item in value]
