"""Reads Parquet and Arrow. A column becomes Python values only if a layout asks for it."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

from jaxrm.data.record import Record, TypedFloat, without_nulls
from jaxrm.errors import UserError

BATCH_ROWS = 1024


def read_parquet(name: str, file: IO[bytes]) -> Iterator[Record]:
    import pyarrow.parquet

    with _reading(name):
        parquet = pyarrow.parquet.ParquetFile(
            file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        yield from read_batches(name, parquet.iter_batches(BATCH_ROWS, use_threads=False))


def read_arrow(name: str, file: IO[bytes]) -> Iterator[Record]:
    import pyarrow.ipc

    is_stream = file.read(6) != b"ARROW1"  # `datasets` writes the stream format.
    file.seek(0)
    with _reading(name):
        if is_stream:
            batches = pyarrow.ipc.open_stream(file)
        else:
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        yield from read_batches(name, batches)


def read_batches(name: str, batches: Iterable[Any]) -> Iterator[Record]:
    """Yield the rows of Arrow tables or record batches."""
    number = 0
    for batch in batches:
        keys = tuple(batch.schema.names)
        for start in range(0, batch.num_rows, BATCH_ROWS):
            columns = _Columns(name, batch, start)
            for row in range(min(BATCH_ROWS, batch.num_rows - start)):
                number += 1
                yield Record(f"{name}, row {number}", keys, _Row(columns, row))


class _Columns(dict[int, list[Any]]):
    """This holds some rows of a batch, and converts a column when it is first asked for."""

    def __init__(self, name: str, batch: Any, start: int) -> None:
        self._name = name
        self._batch = batch
        self._start = start

    def __missing__(self, position: int) -> list[Any]:
        with _reading(f"column {self._batch.schema.names[position]!r} of {self._name}"):
            column = self._batch.column(position)
            column.validate()  # Arrow trusts the sizes and offsets that a file gives it.
            rows = column.slice(self._start, BATCH_ROWS)
            rows.validate(full=True)
            self[position] = [_as_saved(value, rows.type) for value in rows.to_pylist()]
        return self[position]


def _as_saved(value: Any, kind: Any) -> Any:
    """Undo what Arrow does to a value of this type.

    `datasets` keeps values of mixed types as JSON text, and a struct has a null for each key that
    only other rows have.
    """
    if value is None:
        return None
    if getattr(kind, "extension_name", "") == "arrow.json":
        try:
            return json.loads(value, parse_float=TypedFloat)
        except (ValueError, RecursionError):  # `datasets` checks only a column's first values.
            return value
    if isinstance(value, dict) and hasattr(kind, "fields"):
        return without_nulls({k: _as_saved(v, kind.field(k).type) for k, v in value.items()})
    if isinstance(value, list) and hasattr(kind, "item_type"):  # A map comes as its items.
        return {key: _as_saved(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_saved(item, kind.value_type) for item in value]
    return value


class _Row:
    """A row gives its values by position, as a `Record` asks for them."""

    def __init__(self, columns: _Columns, row: int) -> None:
        self._columns = columns
        self._row = row

    def __getitem__(self, position: int) -> Any:
        return self._columns[position][self._row]


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, MemoryError) as error:
        raise UserError(f"Cannot read {what}, which may be damaged: {str(error)[:200]!r}") from None
