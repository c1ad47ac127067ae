"""`jaxrm report`"""

import dataclasses
from pathlib import Path

import tyro

from jaxrm.cli.arguments import parse_options
from jaxrm.config.recipes import load_config
from jaxrm.errors import UserError
from jaxrm.inference.options import DeviceOptions
from jaxrm.reporting import destination
from jaxrm.reporting.page import render_runs
from jaxrm.reporting.runs import add_comparison, add_scores, read_run
from jaxrm.storage.paths import locate


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(DeviceOptions):
    """Write runs' curves, scores and mistakes as one HTML page that needs no other file."""

    runs: tyro.conf.Positional[list[str]]
    """Run folders, finished or not."""
    output: str | None = None
    """By default report.html: in the run, or in the working directory if there are several."""
    data: str = ""
    """Labelled records to score. By default each run's first validation set, or its test set."""
    config: str = ""
    """A config file or recipe to take those sets from, for a run whose records were in memory."""
    max_examples: int = 1000
    """Score a seeded sample of at most this many. With 0, no model is loaded."""


def main(argv: list[str]) -> None:
    options = parse_options(Options, argv, "jaxrm report")
    if not options.runs:
        raise UserError("Name at least one run folder.")
    if options.max_examples < 0:
        raise UserError(f"--max-examples must be at least 0, not {options.max_examples}.")
    runs = [read_run(locate(path)) for path in options.runs]
    default = (locate(options.runs[0]) if len(runs) == 1 else Path()) / "report.html"
    output = destination.checked(options.output or default, "--output")
    data = options.data or (options.config and load_config(options.config))
    for run in runs if options.max_examples else ():
        add_scores(run, data or run.config, options.max_examples, **DeviceOptions.among(options))
    for run in runs[1:]:
        add_comparison(runs[0], run)
    destination.write(output, render_runs(runs))
    print(output)
