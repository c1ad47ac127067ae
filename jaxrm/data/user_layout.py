"""A user's own layout rewrites each record as records of a built-in layout.

Its results are then a source like any other, so they get the same checks, cache and checksum.
"""

import hashlib
import inspect
import logging
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrm import user_code
from jaxrm.data.columns import column_name
from jaxrm.data.record import Record, brief
from jaxrm.data.sources.source import HeaderScore, Source, record_of
from jaxrm.errors import UserError

logger = logging.getLogger(__name__)

_FLAG = "--data.layout"
_BYTES_IN_MEMORY = 1 << 25


class Layout:
    """Subclass this to read records in a format of your own.

    Name the subclass as `--data.layout formats.py:MyLayout`, or from Python pass the class or an
    instance as `layout`. A class is instantiated without arguments, once for each source.

    ```python
    class Votes(jaxrm.Layout):
        columns = ("ask", "best", "others")

        def read(self, record):
            for other in record["others"]:
                yield {"prompt": record["ask"], "chosen": record["best"], "rejected": other}
    ```

    Attributes:
        columns: The columns that every record must have, in any letter case. `read` gets them
            as they are spelt here. They also find a CSV file's header.
        output_layout: The built-in layout that `read` gives. By default its keys tell.
    """

    columns: Sequence[str] = ()
    output_layout: str = ""

    def read(
        self, record: dict[str, Any]
    ) -> Mapping[str, Any] | Iterable[Mapping[str, Any]] | None:
        """Return or yield dicts in a built-in layout. It is called once for each record, in order.

        Args:
            record: All the record's columns, under their names in the source. Every cell of a CSV
                file is a string.

        Returns:
            One dict, any number of dicts, or None to leave the record out. A record to score can't
            be left out, and the scores of all its results share one line.
        """
        raise NotImplementedError


def is_user_layout(layout: object) -> bool:
    """Return whether a value of `data.layout`, given or saved, stands for a user's own code."""
    if not isinstance(layout, str):
        return True
    return user_code.names_code(layout) or user_code.is_missing(layout)


def load_layout(layout: Any) -> Layout:
    """Return the instance for `file.py:name`, a subclass of `Layout`, or an instance of one."""
    name = user_code.plain_name(layout)
    if user_code.names_code(layout):
        layout = user_code.load_object(layout, _FLAG)
    elif isinstance(layout, str):
        raise UserError(
            f"The run's layout is {name}, and jaxrm runs no code that a run names. Pass it again "
            f"from Python, or name its file, as in {_FLAG} formats.py:MyLayout."
        )
    layout_class = layout if isinstance(layout, type) else type(layout)
    if not issubclass(layout_class, Layout):
        raise UserError(
            f"{_FLAG} {name} should be a subclass of jaxrm.Layout or an instance of one, "
            f"but is {brief(layout)}."
        )
    if layout_class.read is Layout.read:
        raise UserError(f"{_FLAG} {name} needs a method read(self, record).")
    if isinstance(layout, type):
        with user_code.errors_of(_file_of(layout_class)):
            layout = layout_class()
    if isinstance(layout.columns, str):
        raise UserError(f"{_FLAG} {name}: columns should be a list, as in [{layout.columns!r}].")
    return layout


def _file_of(layout_class: type[Layout]) -> Path:
    """Return the file, or the notebook cell, that has the `read` method."""
    code = getattr(inspect.unwrap(layout_class.read), "__code__", None)
    return Path(code.co_filename if code else layout_class.__name__)


class ConvertedSource:
    """This source holds the records that a user's layout makes of those of another source.

    The layout runs over the whole source first, and its results wait in a temporary file. Their
    hash is the cache key, so no change to the user's code, or to what it reads, meets stale tokens.

    Args:
        source: The records as the user has them.
        layout: The layout that converts them.
        scoring: Whether every record must give something to score.
        skip_bad_records: Whether reading goes on after a record that can't be converted.
    """

    def __init__(
        self, source: Source, layout: Layout, *, scoring: bool, skip_bad_records: bool
    ) -> None:
        self.name = source.name
        self.original = source
        self.layout = layout
        self._declared = {column_name(name): name for name in layout.columns}
        self._layout_name = type(layout).__name__
        self._layout_file = _file_of(type(layout))
        self._scoring = scoring
        self._sizes: list[int] = []  # Of each record's pickled results.
        self._digest = hashlib.sha256()
        self._spool = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        try:
            self._convert_all(stop_at_bad_record=scoring or not skip_bad_records)
        except OSError as error:
            raise UserError(
                f"Cannot keep the results of {self._layout_name} in {tempfile.gettempdir()}: "
                f"{error.strerror or error}. Set TMPDIR to another folder."
            ) from None

    def identity(self) -> str | None:
        return self.original.identity() and self._digest.hexdigest()

    def records(self, header_score: HeaderScore) -> Iterator[Record]:
        start = 0
        for size in self._sizes:
            self._spool.seek(start)
            start += size
            yield from pickle.loads(self._spool.read(size))

    def _convert_all(self, stop_at_bad_record: bool) -> None:
        left_out = 0
        for number, record in enumerate(self.original.records(self._header_score)):
            results = self._converted(record)
            if not results:
                left_out += 1
                continue
            for result in results:
                result.file = record.file
                result.cells = record.cells
                result.number = number
            self._keep(record, results)
            if stop_at_bad_record and any(result.problem for result in results):
                return  # The reader reports it, unless it meets an earlier fault.
        if left_out and not self._sizes:
            raise UserError(f"{self._layout_name} gave nothing for any record of {self.name}.")
        if left_out:
            total = left_out + len(self._sizes)
            counts = f"{left_out:,} of the {total:,} records of {self.name}"
            logger.warning("%s gave nothing for %s.", self._layout_name, counts)

    def _header_score(self, cells: Sequence[str]) -> int:
        return len(self._declared.keys() & map(column_name, cells))

    def _keep(self, record: Record, results: list[Record]) -> None:
        try:
            pickled = pickle.dumps(results)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UserError(
                f"{record.where}: {self._layout_name} gave a value that is not plain data: {error}."
            ) from None
        self._spool.write(pickled)
        self._digest.update(pickled)
        self._sizes.append(len(pickled))

    def _converted(self, record: Record) -> list[Record]:
        """Return the layout's results for `record`, or one unreadable record that says why not."""
        if record.problem:
            return [record]
        fields = {key: record.values[position] for position, key in enumerate(record.keys)}
        for key in list(fields):  # A file may spell a declared column in another case.
            name = self._declared.get(column_name(key), key)
            if name not in fields:
                fields[name] = fields.pop(key)
        if missing := [name for name in self.layout.columns if name not in fields]:
            problem = f"{self._layout_name} needs the column {missing[0]!r}"
            return [Record(record.where, problem=f"{problem}, but it has {brief(list(fields))}")]
        record_id = fields.get("id")
        try:
            with user_code.errors_of(self._layout_file):
                results = self._results(record.where, self.layout.read(fields), record_id)
        except UserError as error:
            return [Record(record.where, problem=str(error).rstrip("."))]
        if self._scoring and not results:
            return [Record(record.where, problem=f"{self._layout_name} gave nothing to score")]
        if record.is_total and results and not self._scoring:
            return [Record(record.where, problem=record.total_row_problem)]
        return results

    def _results(self, where: str, returned: Any, record_id: Any) -> list[Record]:
        """Return a record for each dict that `read` returned, with the `id` of its own record."""
        if returned is None:
            return []
        is_listed = isinstance(returned, Iterable) and not isinstance(returned, Mapping | str)
        results = []
        for index, value in enumerate(returned if is_listed else [returned], 1):
            if record_id is not None and isinstance(value, Mapping):
                value = {"id": record_id, **value}
            which = f"result {index}" if is_listed else "result"
            results.append(record_of(f"{where}, {which} of {self._layout_name}", value))
            results[-1].is_listed = is_listed
        return results
