"""`jaxrm eval`"""

import dataclasses
import json
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import tyro

from jaxrm.cli.arguments import FileOptions, parse_options
from jaxrm.cli.console import plain
from jaxrm.errors import RunError
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.evaluation import evaluate
from jaxrm.inference.evaluation.tables import Table, tables
from jaxrm.json_files import finite_or_null


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(FileOptions):
    """Print a model's metrics on labelled records."""

    json: bool = False
    """Print one JSON object."""
    attributes: Annotated[tuple[str, ...], tyro.conf.arg(aliases=["--data.attributes"])] = ()
    """The columns that hold the labels. By default `label`, or the names of several outputs."""
    skip_bad_records: Annotated[bool, tyro.conf.arg(aliases=["--data.skip-bad-records"])] = False
    """Skip and count the records that cannot be read, instead of stopping at the first."""


def main(argv: list[str]) -> None:
    options = parse_options(Options, argv, "jaxrm eval")
    fields = ("layout", "columns", "attributes", "skip_bad_records")
    reading: dict[str, Any] = {name: value for name in fields if (value := getattr(options, name))}
    engine = InferenceEngine(**options.loading())
    metrics = evaluate(engine, options.file, reduce=options.reduce, **reading)
    if options.json:
        print(json.dumps(finite_or_null(metrics)))
    else:
        shown = "\n\n".join("\n".join(_lines(table)) for table in tables(metrics))
        print(shown.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
    if failed := metrics.get("failed"):
        raise RunError(f"Examples without a score: {failed:,}. The figures leave them out.")


def _lines(table: Table) -> Iterator[str]:
    if table.title:
        yield f"{table.title}:"
    rows = [table.header, *table.rows] if table.header else table.rows
    rows = [[plain(" ".join(cell.split())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        yield ("  " if table.title else "") + "  ".join(cells).rstrip()
