"""Reads CSV and TSV. Every cell stays the string that was typed, `NA` and `007` included."""

import csv
import itertools
import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

from jaxrm.data.record import MAX_RECORD_CHARACTERS, TOO_LONG, Record
from jaxrm.data.sources.source import HeaderScore
from jaxrm.errors import UserError

logger = logging.getLogger(__name__)

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # For a file of one column, in which a comma is text.
_LINES_ABOVE_HEADER = 20
_LONGEST_HEADER = 100_000
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_TOTAL = re.compile(
    r"((grand|sub)[ -]?)?(totals?|totale|totaal|sum|summe|somme|suma|gesamt|average|avg|mean"
    r"|итого|合计|合計|总计) ?:?",
    re.IGNORECASE,
)


def read_delimited(name: str, file: IO[str], header_score: HeaderScore) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    lines = _lines(name, file)
    top = list(itertools.islice(lines, _LINES_ABOVE_HEADER + 1))
    if not any(line.strip() for line in top):
        return
    above, separator = _find_header(top, header_score)
    if any(line.strip(_SEPARATORS + " \n") for line in top[:above]):
        logger.warning("%s: taking line %d as the header, and nothing above it.", name, above + 1)
    header = tuple(_cells(top[above], separator))
    if len(header) == 1:
        separator = _NO_SEPARATOR
    rest = itertools.chain(top[above + 1 :], lines)
    # In `a, "b"` the space is padding only if the header is written that way too.
    padded = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    columns = _Columns(len(header))
    for where, cells in _rows(name, rest, separator, above + 2, padded):
        if any(cell.strip() for cell in cells) and not (len(cells) > 1 and tuple(cells) == header):
            record = _record(where, header, cells)
            record.is_total = columns.are_summed_by(cells)
            yield record


class _Columns:
    """This tracks what each column holds so far, to tell a spreadsheet's totals from a record."""

    def __init__(self, width: int) -> None:
        self._sums = [0.0] * width
        self._addends = [0] * width
        self._has_words = [False] * width

    def are_summed_by(self, row: Sequence[str]) -> bool:
        """Return whether `row` is one of totals, and otherwise add it to the rows so far.

        Such a row has numbers, and no word but one like `Total`. It also has a blank where the row
        above has words, or a number that is its column's sum.
        """
        cells = [cell.strip() for cell in row[: len(self._sums)]]
        cells += [""] * (len(self._sums) - len(cells))
        numbers = {
            i: float(c.replace(",", ".")) for i, c in enumerate(cells) if _NUMBER.fullmatch(c)
        }
        has_words = [bool(cell) and i not in numbers for i, cell in enumerate(cells)]
        words = list(itertools.compress(cells, has_words))
        if numbers and len(words) == 1 and _TOTAL.fullmatch(words[0]):
            has_gap = not all(itertools.compress(cells, self._has_words))
            adds_up = any(
                self._addends[i] > 1
                and number
                and math.isclose(number, self._sums[i], rel_tol=1e-3)
                for i, number in numbers.items()
            )
            if has_gap or adds_up:
                return True
        self._has_words = has_words
        for i, number in numbers.items():
            self._sums[i] += number
            self._addends[i] += bool(number)
        return False


def _lines(name: str, file: IO[str]) -> Iterator[str]:
    for number in itertools.count(1):
        if not (line := file.readline(MAX_RECORD_CHARACTERS + 2)):
            return
        if len(line) > MAX_RECORD_CHARACTERS + 1:
            raise UserError(f"{name}, line {number}: {TOO_LONG}.")
        yield line


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator), [])


def _find_header(top: Sequence[str], header_score: HeaderScore) -> tuple[int, str]:
    """Return the line that names the most columns of a layout, and its separator.

    If no line names any, return the first, so that a message can list its cells.
    """
    scores = {
        (number, separator): header_score(_cells(line, separator))
        for number, line in enumerate(top)
        for separator in _SEPARATORS
        if len(line) <= _LONGEST_HEADER
    }
    if any(scores.values()):
        return max(scores, key=scores.__getitem__)
    filled = [number for number, line in enumerate(top) if line.strip(_SEPARATORS + " \n")] or [0]
    return filled[0], max(_SEPARATORS, key=top[filled[0]].count)


def _rows(
    name: str, lines: Iterable[str], separator: str, first_line: int, padded: bool
) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=padded, strict=True)
    while True:
        where = f"{name}, line {first_line + reader.line_num}"
        try:
            yield where, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # After a stray quote there is no telling where the next row starts.
            problem = (
                TOO_LONG + ", or a quote is never closed"
                if "field limit" in str(error)
                else 'a quote is out of place. Put the cell in quotes, and write each " in it as ""'
            )
            raise UserError(f"{where}: {problem}.") from None


def _record(where: str, header: tuple[str, ...], cells: list[str]) -> Record:
    if any(cell.strip() for cell in cells[len(header) :]):
        problem = (
            f"the row has {len(cells)} cells, but the header has {len(header)}. "
            "Put a cell in quotes if it holds the separator"
        )
        return Record(where, problem=problem)
    missing = [None] * (len(header) - len(cells))
    return Record(where, header, cells + missing, cells=True)
