"""The command `jaxrm eval`."""

import dataclasses
import json
import sys
from collections.abc import Iterator

import tyro

from jaxrm.cli.arguments import call_with_flags
from jaxrm.cli.console import plain
from jaxrm.cli.scoring import FileArguments
from jaxrm.config.recipes import load_config
from jaxrm.errors import RunError
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.evaluation import evaluate
from jaxrm.inference.evaluation.tables import Table, tables
from jaxrm.json_files import finite_or_null
from jaxrm.loading.opening import open_trained
from jaxrm.loading.options import ScoreOptions

_OF_FIRST = ("base", "quantize", "weights", "step_separator", "temperature")
"""The flags that describe the first model, and not the one that it is compared with."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(FileArguments):
    """Print a model's metrics on labelled records."""

    file: tyro.conf.Positional[str | None] = None
    """The records: a file, a glob, a folder, a hub data set, or - for standard input. By default,
    those that the model's run held out."""
    split: str = ""
    """Which of the run's sets to take: valid, test, or a validation set's name. With a file, valid
    is the part of that file which the run held out."""
    config: str = ""
    """A config file or recipe to take those sets from, for a run whose records were in memory."""
    json: bool = False
    """Print one JSON object."""
    against: str | None = None
    """Another model, to compare with on the same records."""
    records: str | None = None
    """Write each record's place, id, loss and scores to this JSON Lines file, worst first."""
    attributes: tuple[str, ...] = ()
    """The columns that hold the labels. By default `label`, or the names of several outputs."""
    skip_bad_records: bool = False
    """Skip and count the records that cannot be read, instead of stopping at the first."""


def main(argv: list[str]) -> None:
    options = call_with_flags(Options, argv, "jaxrm eval")
    fields = ("layout", "columns", "attributes", "skip_bad_records")
    engine, against = _engines(options)
    metrics = evaluate(
        engine,
        options.file,
        split=options.split,
        config=load_config(options.config) if options.config else None,
        reduce=options.reduce,
        against=against,
        records_file=options.records,
        **{name: getattr(options, name) for name in fields},
    )
    if options.json:
        print(json.dumps(finite_or_null(metrics)))
    else:
        shown = "\n\n".join("\n".join(_lines(table)) for table in tables(metrics))
        encoding = sys.stdout.encoding or "utf-8"
        print(shown.encode(encoding, "backslashreplace").decode(encoding))
    if failed := metrics.get("failed") or metrics.get("against", {}).get("failed"):
        raise RunError(f"Examples without a score: {failed:,}. The metrics leave them out.")


def _engines(options: Options) -> tuple[InferenceEngine, InferenceEngine | None]:
    """Open both models. --reference and a verdict's flags are for any without a head."""
    loading = ScoreOptions.among(options) | {"reference": None}
    each = [(options.model, loading)]
    if options.against:
        each.append((options.against, loading | dict.fromkeys(_OF_FIRST)))
    of_judges = {"verdict_tokens": None, "verdict_prompt": None, "pairwise": False}
    if options.against and (options.verdict_tokens or options.verdict_prompt or options.pairwise):
        have_heads = [open_trained(name, base=own["base"]).definition.head for name, own in each]
        for (_, own), has_head in zip(each, have_heads, strict=True):
            if has_head and not all(have_heads):
                own.update(of_judges)
    engine, *others = (InferenceEngine(name, **own) for name, own in each)
    against = others[0] if others else None
    if options.reference:
        for one in [e for e in (engine, *others) if not e.has_head] or [engine]:
            one.use_reference(options.reference)
    return engine, against


def _lines(table: Table) -> Iterator[str]:
    if table.title:
        yield f"{table.title}:"
    rows = [table.header, *table.rows] if table.header else table.rows
    rows = [[plain(" ".join(cell.split())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        yield ("  " if table.title else "") + "  ".join(cells).rstrip()
