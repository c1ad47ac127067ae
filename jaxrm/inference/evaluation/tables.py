"""This module lays metrics out as tables of text, for the terminal and the report."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

_INTERVAL = "_interval"


class Table(NamedTuple):
    """This is a table whose cells are already formatted."""

    title: str
    header: list[str]
    """The columns' names. It is empty for a table of names and values."""
    rows: list[list[str]]


def tables(metrics: Mapping[str, Any], title: str = "") -> Iterator[Table]:
    """Yield a table of the scalar metrics, and then one for each group or list of rows."""
    if shown := cells(metrics):
        yield Table(title, [], [[name or "(none)", cell] for name, cell in shown.items()])
    for name, value in metrics.items():
        inner = f"{title} {name}".strip()
        if isinstance(value, Mapping) and _are_rows(list(value.values())):
            yield _table_of_rows(
                inner, [{"name": key or "(none)", **row} for key, row in value.items()]
            )
        elif isinstance(value, Mapping):
            yield from tables(value, inner)
        elif isinstance(value, list) and _are_rows(value):
            yield _table_of_rows(inner, value)


def cells(metrics: Mapping[str, Any]) -> dict[str, str]:
    """Format the scalar metrics, each with its interval if it has one."""
    formatted = {}
    for name, value in metrics.items():
        if not isinstance(value, Mapping | list):
            bounds = metrics.get(name + _INTERVAL, ())
            ends = [format_value(end) for end in bounds]
            if len(set(ends)) == 1:  # Four digits would make a narrow interval look like a point.
                ends = [format_value(end, digits=8) for end in bounds]
            span = f" ({' to '.join(ends)})" if ends and "-" not in ends else ""
            formatted[name] = format_value(value) + span
    return formatted


def format_value(value: Any, digits: int = 4) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "-"
    return f"{value:.{digits}g}" if isinstance(value, float) else str(value)


def _are_rows(values: Sequence[Any]) -> bool:
    return bool(values) and all(isinstance(value, Mapping) for value in values)


def _table_of_rows(title: str, rows: Sequence[Mapping[str, Any]]) -> Table:
    formatted = list(map(cells, rows))
    header = list(dict.fromkeys(name for row in formatted for name in row))
    return Table(title, header, [[row.get(name, "-") for name in header] for row in formatted])
