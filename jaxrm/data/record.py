"""A record is one row of a source. A layout asks for each field by name and type."""

import ast
import collections
import decimal
import functools
import json
import math
import re
import reprlib
import warnings
from collections.abc import Callable, KeysView, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxrm.data.columns import column_name
from jaxrm.errors import UserError

T = TypeVar("T")
Renames = tuple[tuple[str, str], ...]
"""Pairs of (the layout's name for a column, the user's name for it, or "" to ignore it)."""

MAX_RECORD_CHARACTERS = 8_000_000
MAX_RENDERED_CHARACTERS = 8 * MAX_RECORD_CHARACTERS
"""For all the texts of a record, each with its own copy of the prompt."""
MAX_NESTING = 64
TOO_LONG = f"the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters"
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_NESTING} levels"

_REPEATED = -1
_DECIMAL = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?", re.ASCII)
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+(e[+-]?\d+)?", re.ASCII)
_THOUSANDS_COMMA = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}", re.ASCII)
_TRUTHS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_LARGEST = float(np.finfo(np.float32).max)

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 60
_brief.maxlevel = 2


class BadRecord(UserError):
    """This record cannot be read, though the records after it can."""


class BadValue(ValueError):
    """A value has the wrong type. The message continues "field 'x' ..."."""

    def __init__(self, expected: str, value: Any) -> None:
        super().__init__(f"should be {expected}, but is {brief(value)}")


class TypedFloat(float):
    """This JSON number remembers how it was written, in case its field turns out to be text."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


class WithoutNulls(dict[Any, Any]):
    """This object from Arrow had nulls, which may have stood for the keys of other rows."""


def without_nulls(fields: Mapping[Any, Any]) -> dict[Any, Any]:
    kept = {key: value for key, value in fields.items() if value is not None}
    return kept if len(kept) == len(fields) else WithoutNulls(kept)


def brief(value: Any) -> str:
    """Return a short form of a user's value that is safe to print."""
    return _brief.repr(value)


def as_json(value: Any) -> Any:
    """Return a user's value in JSON's types. Any other type, such as a date, becomes text."""
    return json.loads(json.dumps(value, default=str))


@functools.lru_cache(maxsize=256)
def _positions(keys: tuple[Any, ...], renames: Renames) -> dict[str, int]:
    """Return the position of each column by its normalized or mapped name."""
    positions: dict[str, int] = {}
    for position, key in enumerate(keys):
        name = column_name(key)
        positions[name] = _REPEATED if name in positions else position
    counts = collections.Counter(keys)  # Of `Label` and `label`, the exact name wins.
    positions |= {key: i for i, key in enumerate(keys) if key in positions and counts[key] == 1}
    renamed = {
        standard: positions[given] for standard, given in renames if given and given in positions
    }
    taken = {given or standard for standard, given in renames}
    return {name: i for name, i in positions.items() if name not in taken} | renamed


class Record:
    """A record holds values under column names, and knows where it came from."""

    __slots__ = (
        "_positions",
        "array",
        "asked",
        "cells",
        "file",
        "is_listed",
        "is_total",
        "keys",
        "number",
        "problem",
        "renames",
        "values",
        "where",
    )

    def __init__(
        self,
        where: str,
        keys: tuple[Any, ...] = (),
        values: Any = (),
        *,
        cells: bool = False,
        problem: str = "",
    ) -> None:
        self.where = where
        self.file = ""  # Set by a source that has files.
        self.array = 0  # Which of a JSON file's arrays it is in.
        self.is_total = False  # A spreadsheet's row that sums up those above it.
        self.number: int | None = None  # If a user's layout made it, the index of its original.
        self.is_listed = False  # Whether that layout gave it in a list of results.
        self.keys = keys
        self.values = values
        self.cells = cells  # From CSV, where every value is a string.
        self.problem = problem  # Why the reader could not make out any fields.
        self.asked: set[str] = set()  # The names that have been looked up.
        self.renames: Renames = ()
        self._positions = _positions(keys, ())

    @classmethod
    def of(cls, where: str, value: Any) -> "Record":
        """Return the record for a JSON value or a Python object. A list of messages is a chat."""
        first = value[0] if isinstance(value, list) and value else None
        if isinstance(first, Mapping) and "role" in first:
            return cls(where, ("messages",), (value,))
        if not isinstance(value, Mapping):
            return cls(where, problem=f"a record should have named fields, but is {brief(value)}")
        return cls(where, tuple(value), tuple(value.values()))

    def rename(self, renames: Renames) -> "Record":
        """Give columns the layouts' names. A dotted name makes a nested field a column."""
        for _, given in renames:
            is_nested = "." in given and given not in self._positions
            if is_nested and (value := self.at(given)) is not None:
                self.keys = (*self.keys, given)
                self.values = (*self.values, value)
        self.renames = renames
        self._positions = _positions(self.keys, renames)
        return self

    def is_mapped(self, name: str) -> bool:
        return any(standard == name and given for standard, given in self.renames)

    def at(self, path: str) -> Any:
        """Return the value at a path such as `info.rewards.0`, or None. It is not `asked` for."""
        first, *inner = [path] if path in self._positions else path.split(".")
        position = self._positions.get(first, _REPEATED)
        value = None if position == _REPEATED else self.values[position]
        for name in inner:
            if isinstance(value := unpacked(value), list):
                value = dict(enumerate(value))
            items = value.items() if isinstance(value, Mapping) else ()
            value = next((item for key, item in items if column_name(key) == name), None)
        return value

    @property
    def total_row_problem(self) -> str:
        """Return the message for a spreadsheet's row that `is_total`."""
        row = brief(",".join(filter(None, self.values)))
        return f"the row {row} sums up those above it. Delete it"

    def error(self, message: str) -> BadRecord:
        return BadRecord(f"{self.where}: {message}.")

    def too_much_text(self, counted: str = "each with the prompt") -> BadRecord:
        limit = f"the limit of {MAX_RENDERED_CHARACTERS:,} characters"
        return self.error(f"its texts, {counted}, are longer than {limit}")

    def field_error(self, name: str, message: str) -> BadRecord:
        """Return an error about a field, under the user's name for it."""
        position = self._positions.get(name, _REPEATED)
        key = name if position == _REPEATED else self.keys[position]
        return self.error(f"field {brief(key)} {message}")

    def raw(self, name: str) -> Any:
        """Return a field as the reader gave it, or None if it is absent."""
        self.asked.add(name)
        position = self._positions.get(name)
        if position == _REPEATED:
            raise self.field_error(name, "occurs more than once")
        return None if position is None else self.values[position]

    def has(self, name: str) -> bool:
        position = self._positions.get(name)
        if position is None:
            return False
        return position == _REPEATED or self.values[position] is not None

    def names(self) -> KeysView[str]:
        """Return the names by which its fields can be looked up."""
        return self._positions.keys()

    def used_keys(self) -> set[Any]:
        """Return the user's names for the columns that have been looked up."""
        return {self.keys[self._positions[name]] for name in self.asked & set(self._positions)}

    def first_of(self, names: Sequence[str]) -> str | None:
        """Return the first of these columns that the record has, or None."""
        return next((name for name in names if self.has(name)), None)

    def get(self, name: str, read: Callable[[Any], T]) -> T:
        """Return a required field, converted by `read`."""
        value = self.raw(name)
        if value is None:
            raise self.field_error(name, "is missing")
        try:
            return read(value)
        except BadValue as error:
            raise self.field_error(name, str(error)) from None

    def optional(self, name: str, read: Callable[[Any], T]) -> T | None:
        """Return a field converted by `read`, or None if it is absent, null, NaN or blank."""
        return None if is_blank(self.raw(name)) else self.get(name, read)

    def child(self, name: str) -> "Record":
        """Return the record for a field that has fields of its own."""
        return Record.of(f"{self.where}, in {name}", self.get(name, _mapping))

    def children(self, name: str) -> list["Record"]:
        """Return a record for each object in a field that lists objects."""
        items = self.get(name, list_of(_mapping))
        return [Record.of(f"{self.where}, in {name}[{i}]", item) for i, item in enumerate(items)]


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def text(value: Any) -> str:
    """Read text as it was typed. A bare number or boolean, such as 1.50 or true, is text too."""
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, TypedFloat):
        return value.spelling
    if isinstance(value, int | float | decimal.Decimal) and not is_blank(value):
        return str(value)
    if not isinstance(value, str):
        raise BadValue("text", value)
    if len(value) > MAX_RECORD_CHARACTERS:
        raise BadValue(f"within the limit of {MAX_RECORD_CHARACTERS:,} characters", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        around = value[max(error.start - 20, 0) : error.end + 20]
        raise BadValue("valid UTF-8 (save the file in that encoding)", around) from None
    return value


def number(value: Any) -> float:
    """Read a finite number from a number, a boolean or a string of either."""
    if isinstance(value, str):
        parsed: Any = _parsed_number(value)
    elif isinstance(value, int | float | decimal.Decimal):
        parsed = value
    else:
        raise BadValue("a number or a boolean", value)
    if parsed != parsed or not -_LARGEST <= parsed <= _LARGEST:
        raise BadValue("a finite number", value)
    return float(parsed)


def _parsed_number(value: str) -> float:
    spelling = value.strip().lower().replace("\N{MINUS SIGN}", "-")
    if spelling in _TRUTHS:
        return _TRUTHS[spelling]
    if _DECIMAL.fullmatch(spelling):
        return float(spelling)
    if _THOUSANDS_COMMA.fullmatch(spelling):
        raise BadValue("written with a decimal point (a comma could mark thousands)", value)
    if _DECIMAL_COMMA.fullmatch(spelling):
        return float(spelling.replace(",", "."))
    raise BadValue("a number or a boolean", value)


def probability(value: Any) -> float:
    if not 0 <= (parsed := number(value)) <= 1:
        raise BadValue("from 0 to 1", value)
    return parsed


def integer(value: Any) -> int:
    if not (parsed := number(value)).is_integer():
        raise BadValue("a whole number", value)
    return int(parsed)


def or_none(read: Callable[[Any], T]) -> Callable[[Any], T | None]:
    """Return a reader like `read` that gives None for a blank value."""
    return lambda value: None if is_blank(value) else read(value)


def list_of(read: Callable[[Any], T]) -> Callable[[Any], list[T]]:
    """Return a reader of a list that is not empty, whose items `read` converts."""

    def read_list(value: Any) -> list[T]:
        items = unpacked(value)
        if not isinstance(items, list) or not items:
            raise BadValue("a list that is not empty", value)
        try:
            return [read(item) for item in items]
        except BadValue as error:
            error.args = (f"has an item that {error}",)
            raise

    return read_list


def _mapping(value: Any) -> Mapping[str, Any]:
    if not isinstance(fields := unpacked(value), Mapping):
        raise BadValue("an object with fields", value)
    return fields


def unpacked(value: Any) -> Any:
    """Parse a string that holds a list or an object, as JSON or from pandas. Other values stay."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    for parse in (functools.partial(json.loads, parse_float=TypedFloat), _python_literal):
        try:
            return parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return value


def _python_literal(spelling: str) -> Any:
    # NumPy prints ['a' 'b'] without commas, which Python would read as the one string 'ab'.
    with warnings.catch_warnings(action="ignore"):
        value = ast.literal_eval(spelling)
    if repr(value) != spelling:
        raise ValueError(spelling)
    return value
