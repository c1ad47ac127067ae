"""Write the report on some runs, for `jaxrm report` and for Python."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pydantic

from jaxrm.config.recipes import load_config
from jaxrm.config.run import Config
from jaxrm.errors import UserError
from jaxrm.loading.options import AnyRecords, ComputeType, Name
from jaxrm.reporting import destination
from jaxrm.reporting.page import render_runs
from jaxrm.reporting.runs import add_comparison, add_scores, read_run
from jaxrm.sections import TextOrObject, Whole, checks_arguments
from jaxrm.storage.paths import locate

if TYPE_CHECKING:
    AnyConfig = str | Path | Config
    Names = Name | Sequence[Name]
else:  # The command line gives only texts.
    AnyConfig = TextOrObject
    Names = pydantic.SkipValidation[list[str]]


@checks_arguments
def report(
    runs: Names,
    /,
    *,
    output: Name | None = None,
    data: AnyRecords | None = None,
    config: AnyConfig | None = None,
    max_examples: Whole = 1000,
    mesh: str = "auto",
    cpu_devices: int | None = None,
    dtype: ComputeType = "auto",
) -> Path:
    """Write runs' curves, scores and mistakes as one HTML page that needs no other file.

    Args:
        runs: One run folder or several, finished or not.
        output: By default report.html, in the run or, if there are several, in the working folder.
        data: Labelled records to score. By default a run's first validation or test set.
        config: A config or a recipe to take those sets from, if a run's records were in memory, or
            were read with a layout of your own.
        max_examples: Score a seeded sample of at most this many. With 0, no model is loaded.
        mesh: The sizes of dp, fsdp, cp and tp. By default a model that fits is replicated.
        cpu_devices: Emulate this many devices on the CPU.
        dtype: The compute type.

    Returns:
        The path of the page.
    """
    runs = [runs] if isinstance(runs, str | Path) else runs
    if not runs:
        raise UserError("Name at least one run folder.")
    read = [read_run(locate(path)) for path in runs]
    default = (locate(runs[0]) if len(runs) == 1 else Path()) / "report.html"
    page = destination.checked(output or default, "--output")
    records: Any = data
    if data is None and config:
        records = config if isinstance(config, Config) else load_config(config)
    if max_examples:
        devices: dict[str, Any] = {"mesh": mesh, "cpu_devices": cpu_devices, "dtype": dtype}
        for run in read:
            add_scores(run, run.config if records is None else records, max_examples, **devices)
    for run in read[1:]:
        add_comparison(read[0], run)
    destination.write(page, render_runs(read))
    return page
