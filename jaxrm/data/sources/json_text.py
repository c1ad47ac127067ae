"""Reads JSON Lines and JSON arrays, a record at a time.

No library reader keeps what we promise: pyarrow turns text into timestamps and fails on an unused
column of mixed types, and ijson gives a record no line number for its errors.
"""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from jaxrm.data.record import (
    MAX_NESTING,
    MAX_RECORD_CHARACTERS,
    TOO_DEEP,
    TOO_LONG,
    Record,
    TypedFloat,
    brief,
)
from jaxrm.errors import UserError

_DECODER = json.JSONDecoder(parse_float=TypedFloat, strict=False)
_SPACE = re.compile(r"[ \t\n]*")
_CHUNK = 1 << 16
LISTS_OF_RUNS = ("simulations", "samples")
"""Where tau2-bench and Inspect list the runs in a file of results."""
_RESULTS_START = re.compile(
    r"""\{\s*(?:"timestamp":\s*"[^"]*",\s*"info":\s*\{\s*"git_commit"
    |"version":\s*\d+,\s*"status":\s*"\w+",\s*"eval":)""",
    re.VERBOSE,
)


def read_json(name: str, file: IO[str]) -> Iterator[Record]:
    line = 1
    while (start := file.readline(MAX_RECORD_CHARACTERS + 1)) and not start.strip():
        line += 1
    if start.lstrip().startswith("["):
        return _Stream(name, file, start, line).array()
    if start.strip() == "{":
        return _Stream(name, file, start, line).objects()
    return _lines(name, file, start, line)


def _lines(name: str, file: IO[str], text: str, line: int) -> Iterator[Record]:
    while text:
        where = f"{name}, line {line}"
        if len(text.removesuffix("\n")) > MAX_RECORD_CHARACTERS:
            yield Record(where, problem=TOO_LONG)
            while text and not text.endswith("\n"):
                text = file.readline(_CHUNK)
        elif body := text.strip().lstrip("\ufeff"):  # Joined files have marks in the middle.
            yield _parse_line(where, body)
        text = file.readline(MAX_RECORD_CHARACTERS + 1)
        line = line + 1


def _parse_line(where: str, text: str) -> Record:
    try:
        return _record(where, _DECODER.decode(text), text)
    except RecursionError:
        return Record(where, problem=TOO_DEEP)
    except ValueError as error:
        return Record(where, problem=_describe(error))


def _record(where: str, value: Any, text: str) -> Record:
    if text.count("[") + text.count("{") > MAX_NESTING and _is_too_deep(value):
        return Record(where, problem=TOO_DEEP)
    return Record.of(where, value)


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        inner = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    return bool(level)


def _describe(error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "this is not valid JSON: a number has too many digits"
    near = brief(error.doc[max(error.pos - 20, 0) : error.pos + 20])
    return f"this is not valid JSON ({error.msg.removesuffix(' at')}, near {near})"


class _Stream:
    """This reads JSON whose records span lines. It can't go on after a syntax error."""

    def __init__(self, name: str, file: IO[str], start: str, line: int) -> None:
        self._name = name
        self._file = file
        self._text = start
        self._line = line
        self._at = 0

    def array(self) -> Iterator[Record]:
        number = 0
        while self._take("["):  # Arrays follow each other where files were joined.
            number += 1
            for record in self._items():
                record.array = number
                yield record
        if self._peek():
            raise self._error(f"expected nothing after the array, but found {self._found()}")

    def _items(self) -> Iterator[Record]:
        while not self._take("]"):
            yield self._next_record()
            if not self._take(",") and self._peek() != "]":
                raise self._error(f"expected , or ] after a record, but found {self._found()}")

    def objects(self) -> Iterator[Record]:
        while self._peek():
            yield from self._runs() if self._lists_runs() else [self._next_record()]
            self._take(",")

    def _lists_runs(self) -> bool:
        """Return whether the next object starts with the keys of a file of results."""
        while len(self._text) - self._at < _CHUNK and self._read_more():
            pass
        return bool(_RESULTS_START.match(self._text, self._at))

    def _runs(self) -> Iterator[Record]:
        """Yield the runs in a file of results one by one, as the whole may be past the limit."""
        self._take("{")
        while not self._take("}"):
            key = self._next_value()[0]
            if not self._take(":"):
                raise self._error(f"expected : after a key, but found {self._found()}")
            if key in LISTS_OF_RUNS and self._take("["):
                yield from self._items()
            else:
                self._next_value()
            self._take(",")

    def _next_record(self) -> Record:
        self._peek()
        where = f"{self._name}, line {self._line}"
        value, text = self._next_value()
        if len(text) > MAX_RECORD_CHARACTERS:
            return Record(where, problem=TOO_LONG)
        return _record(where, value, text)

    def _next_value(self) -> tuple[Any, str]:
        self._peek()
        value, end = self._decode()
        text = self._text[self._at : end]
        self._advance(end)
        return value, text

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise self._error(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                # Only an error at the end of what has been read can be mended by reading on.
                cut_short = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if cut_short and len(self._text) - self._at > MAX_RECORD_CHARACTERS:
                    raise self._error(TOO_LONG) from None
                if not (cut_short and self._read_more()):
                    self._advance(error.pos)
                    raise self._error(_describe(error)) from None
            except ValueError as error:
                raise self._error(_describe(error)) from None

    def _peek(self) -> str:
        """Return the next character that is not a space, or "" at the end of the file."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._at += found
        return found

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        more = self._file.read(max(_CHUNK, len(self._text) - self._at))
        if more:
            self._text = self._text[self._at :] + more
            self._at = 0
        return bool(more)

    def _found(self) -> str:
        return brief(self._text[self._at : self._at + 20]) if self._peek() else "the file's end"

    def _error(self, problem: str) -> UserError:
        return UserError(f"{self._name}, line {self._line}: {problem}.")
