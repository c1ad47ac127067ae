"""This module gathers what a report shows of a run: its files, and its held-out scores."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import numpy as np

from jaxrm.checkpoints.run_folder import RunFolder
from jaxrm.config.run import Config
from jaxrm.data.example_set import ExampleSet
from jaxrm.errors import UserError
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.evaluation import assess_finite, read_labelled
from jaxrm.inference.evaluation.assessment import Assessment
from jaxrm.inference.evaluation.comparison import compare
from jaxrm.inference.evaluation.summary import summarize
from jaxrm.inference.held_out import HeldOut, config_of, held_out
from jaxrm.json_files import read_versioned
from jaxrm.objectives.stored import stored_objective
from jaxrm.reporting import samples
from jaxrm.storage import files

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Run:
    """This is what a report knows of one run."""

    name: str
    config: Config
    lines: list[dict[str, Any]]
    """The lines of its metrics.jsonl."""
    summary: dict[str, Any]
    note: str = ""
    """Which records were scored, or why none were."""
    assessment: Assessment | None = None
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    mistakes: list[samples.ShownRecord] = dataclasses.field(default_factory=list)
    solutions: list[samples.ShownRecord] = dataclasses.field(default_factory=list)
    decode: samples.Decode | None = None
    against: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The metrics of its comparison, with the first run as A and this one as B."""
    disputed: list[samples.ShownRecord] = dataclasses.field(default_factory=list)


def read_run(path: Path) -> Run:
    """Read a run's folder. The run need not have finished."""
    folder = RunFolder(path)
    if not (files.is_file(folder.config) and files.is_file(folder.metrics)):
        raise UserError(f"{path} is not a run folder: that has a config.json and a metrics.jsonl.")
    summary = read_versioned(folder.summary) if files.exists(folder.summary) else {}
    return Run(str(path), config_of(folder), folder.read_metrics(), summary)


def add_scores(run: Run, data: Any, most: int, **loading: Any) -> None:
    """Score at most `most` examples of a source, or of a config's held-out records.

    If the run's own records are gone by now, `run.note` says so.
    """
    objective = stored_objective(dataclasses.asdict(run.config.objective))
    model = run.config.model
    if objective.reference is not None and not (model.warm_start or model.adapter):
        loading["reference"] = model.name
    elif not (objective.uses_head or objective.mode.is_judge):
        run.note = "A language model has no scores to show."
        return
    try:
        engine = InferenceEngine(run.name, **loading)
        records = data
        if isinstance(data, Config):
            given = None if data is run.config else data
            records = held_out(run.name, engine.trained.tokenization, "", given)
        examples = read_labelled(engine, records)
    except UserError as error:
        if data is not run.config:
            raise
        run.note = f"No records were scored. {error} --data names other records."
        logger.warning("%s: %s", run.name, run.note)
        return
    chosen = _sample(examples, most)
    origin = ", ".join(summary.source for summary in examples.summaries)
    is_split_off = isinstance(records, HeldOut) and records.places
    origin = f"held out from {origin}" if is_split_off else f"of {origin}"
    run.note = f"Scored on {len(chosen):,} of the {len(examples):,} examples {origin}."
    logger.info("%s: scoring %d examples.", run.name, len(chosen))
    run.assessment, failed = assess_finite(engine, chosen)
    run.metrics = summarize(run.assessment) | failed
    run.decode = decode = engine.tokenization.tokenizer.decode
    run.mistakes, run.solutions = samples.Samples(run.assessment, decode).choose()


def add_comparison(first: Run, run: Run) -> None:
    """Compare `run` with `first`, over the records on which both were scored."""
    if not (first.assessment and first.decode and run.assessment):
        return
    try:
        run.against, disputed = compare(first.assessment, run.assessment)
    except UserError as error:
        run.note += f" Not compared with {first.name}. {error}"
    else:
        shown = samples.Samples(first.assessment, first.decode)
        run.disputed = [shown.of_both(a, b) for a, b in disputed[: samples.SHOWN]]


def _sample(examples: ExampleSet, most: int) -> ExampleSet:
    """Return a seeded sample of the examples, which keeps each prompt's examples together.

    It is chosen by record, so runs that drop different records still get nearly the same sample.
    """
    if len(examples) <= most:
        return examples
    _, firsts, prompt = np.unique(
        examples.column("prompt_key"), return_index=True, return_inverse=True
    )
    records = examples.column("record")
    places = np.random.default_rng(0).random(records.max() + 1)[records[firsts]][prompt]
    kept = np.argsort(places, kind="stable")[:most]
    return examples.only(np.isin(np.arange(len(examples)), kept))
