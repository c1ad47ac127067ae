"""This package computes a model's metrics on labelled records, for `jaxrm eval`."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxrm.config.run import Config
from jaxrm.data.columns import QUESTION_COLUMNS, column_name
from jaxrm.data.example import Kind
from jaxrm.data.example_set import ExampleSet
from jaxrm.data.layouts.base import parse_renames
from jaxrm.data.score_spec import ScoreSpec
from jaxrm.errors import RunError, UserError
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.evaluation import benchmarks
from jaxrm.inference.evaluation.assessment import (
    Assessment,
    EvaluatedModel,
    assess,
    judged_spec,
    own_objective,
)
from jaxrm.inference.evaluation.comparison import compare
from jaxrm.inference.evaluation.listing import check_destination, write_listing
from jaxrm.inference.evaluation.summary import summarize
from jaxrm.inference.held_out import held_out, share_training_data
from jaxrm.inference.lines import NOT_FINITE, Reduce
from jaxrm.inference.runners import NAME_A_REFERENCE
from jaxrm.objectives.base import Objective
from jaxrm.parallel import hosts
from jaxrm.storage.paths import locate

logger = logging.getLogger(__name__)

_LABELLED_KINDS: tuple[Kind, ...] = ("preference", "steps", "labelled")


def evaluate(
    engine: InferenceEngine,
    records: Any = None,
    *,
    split: str = "",
    config: Config | None = None,
    reduce: Reduce | None = None,
    against: InferenceEngine | None = None,
    records_file: str | Path | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Return the metrics on `records`, or without them on the `split` of the model's run.

    `config` names the records of a run that did not save them. `options` are fields of
    `DataConfig`, such as `layout`.
    """
    options = {name: value for name, value in options.items() if value}
    records = list(records) if isinstance(records, Iterator) else records
    other_records = records
    if records is None or split:
        which = split, config, records, options.get("layout", "")
        records = other_records = held_out(engine.name, engine.trained.tokenization, *which)
        if against and records.places and share_training_data(engine.name, against.name):
            # It may have trained on some of the first model's held-out records.
            other_records = held_out(against.name, against.trained.tokenization, *which)
    elif config:
        raise UserError("--config names a run's own records, so it takes no file beside it.")
    if (against or records_file) and any(e and e.definition.extension for e in (engine, against)):
        raise UserError("--against and --records don't apply to a document encoder.")
    if engine.definition.extension:
        return engine.definition.extension.evaluate(engine, records, **options)
    listing = locate(records_file) if records_file else None
    if listing:
        hosts.on_primary(lambda: check_destination(listing))
    if against and _is_pipe(records):
        raise UserError("--against reads the records twice, which a pipe can't give. Name a file.")
    examples = read_labelled(engine, records, reduce=reduce, **options)
    if against:
        other_examples = read_labelled(against, other_records, reduce=reduce, **options)
        _check_comparable((engine, examples), (against, other_examples))
    assessment, failed = assess_finite(engine, examples, reduce)
    _warn_of_metadata(engine, assessment.examples, "examples")
    metrics = summarize(assessment) | failed
    metrics |= _benchmark_metrics(
        engine, assessment, bool(failed), records, reduce=reduce, **options
    )
    if listing:
        hosts.on_primary(lambda: write_listing(assessment, listing, engine.tokenization.tokenizer))
    if against:
        engine.unload()
        other, failed = assess_finite(against, other_examples, reduce)
        against.unload()
        _warn_of_metadata(against, other.examples, f"examples for {against.name}")
        metrics["against"] = {"model": against.name} | compare(assessment, other).metrics | failed
    return metrics


def _check_comparable(*sides: tuple[InferenceEngine, ExampleSet]) -> None:
    for engine, examples in sides:
        if examples.kind == "rollouts":
            raise UserError("--against compares accuracies, and rollouts have none.")
        if not _has_scores(engine, examples) or len(examples.label_names) > 1:
            raise UserError(f"--against needs one score for each text, which {engine.name} lacks.")
    if len({examples.layout for _, examples in sides}) > 1:
        ways = " and ".join(f"{engine.name} as {examples.layout}" for engine, examples in sides)
        raise UserError(f"The records are read by {ways}. Choose one way with --layout.")


def _has_scores(engine: InferenceEngine, examples: ExampleSet) -> bool:
    return engine.gives_scores or not examples.has_texts_without_questions


def assess_finite(
    engine: InferenceEngine, examples: ExampleSet, reduce: Reduce | None = None
) -> tuple[Assessment, dict[str, int]]:
    """Assess the examples whose scores are finite, and count the others as `failed`."""
    model = EvaluatedModel.of(engine, examples, reduce)
    assessment = assess(model, examples)
    if failed := assessment.failed:
        if len(failed) == len(examples):
            raise RunError(NOT_FINITE)
        first = examples.place(failed[0])
        logger.warning("%s, and %d more: %s", first, len(failed) - 1, NOT_FINITE)
        assessment = assess(model, examples.only(~np.isin(np.arange(len(examples)), failed)))
    return assessment, {"failed": len(failed)} if failed else {}


def _warn_of_metadata(engine: InferenceEngine, examples: ExampleSet, unit: str) -> None:
    """Warn of what the examples' metadata records, such as truncation."""
    tally = engine.tally(unit)
    for example in examples:
        tally.add(example.metadata or {})
    tally.warn()


def _benchmark_metrics(
    engine: InferenceEngine, assessment: Assessment, has_failed: bool, records: Any, **options: Any
) -> dict[str, Any]:
    """Return a benchmark's own metrics, which also count the records that evaluation dropped.

    If some record can't be scored at all, the benchmark's `score` is NaN.
    """
    examples, scored = assessment.examples, assessment.scored
    if not assessment.has_threshold or examples.kind == "questions":
        return {}
    if examples.layout not in benchmarks.OF_EVERY_RECORD:
        return benchmarks.metrics(examples, scored)
    lost = sum(examples.dropped.values()) + len(examples.skipped)
    can_be_read_again = len(examples.summaries) == 1 and not _is_pipe(records)
    if lost and can_be_read_again and not examples.skipped:
        options |= {"layout": options.get("layout") or examples.layout}
        all_examples = engine.read(records, scoring=True, **options)
        is_lost = ~np.isin(all_examples.column("record"), examples.column("record"))
        if is_lost.any():
            rest = assess(
                EvaluatedModel.of(engine, all_examples, options["reduce"]),
                all_examples.only(is_lost),
            )
            scored = [*scored, *rest.scored]
            lost = len(rest.failed)
    metrics = benchmarks.metrics(examples, scored)
    if lost or has_failed:
        metrics[examples.layout]["score"] = math.nan
    return metrics


def _is_pipe(records: Any) -> bool:
    return isinstance(records, str | Path) and (records == "-" or Path(records).is_fifo())


def _may_have_own_label(
    objective: Objective | None, score_spec: ScoreSpec, options: dict[str, Any]
) -> bool:
    """Return whether the model trained on one attribute, and the user has named no other label."""
    is_labelled = objective is not None and objective.kinds == ("labelled",)
    is_named = score_spec.width == 1 and score_spec.outputs[0] not in ("label", "score")
    return is_labelled and is_named and not ({"attributes", "columns"} & options.keys())


def read_labelled(engine: InferenceEngine, records: Any, **options: Any) -> ExampleSet:
    """Read labelled records. If they fit several layouts, prefer the kind the model trained on."""
    objective = own_objective(engine)
    score_spec = judged_spec(engine)
    kinds: tuple[Kind, ...] = ("text", *_LABELLED_KINDS)
    if engine.reference:
        kinds = ("preference", "labelled")
    elif engine.options.pairwise:
        kinds = ("preference",)
    elif score_spec.is_judge:
        kinds = ("labelled", "preference") if objective else ("preference", "labelled")
    elif engine.has_head:
        preferred: tuple[Kind, ...] = ()
        if objective:
            preferred = objective.kinds
        elif score_spec.rates_steps and score_spec.tokens_known:
            preferred = ("steps",)
        kinds = tuple(dict.fromkeys((*preferred, *_LABELLED_KINDS)))
    if score_spec.ending == "reply_start":  # A verdict has no score for a step.
        kinds = tuple(kind for kind in kinds if kind != "steps")
    if score_spec.width > 1:
        options.setdefault("attributes", score_spec.outputs)
    if objective and (score_spec.ending == "last_turn" or not engine.has_head):
        options["turns"] = objective.mode.turns
    read = functools.partial(engine.read, records, scoring=False, kinds=kinds)
    examples = None
    if _may_have_own_label(objective, score_spec, options) and not _is_pipe(records):
        with contextlib.suppress(UserError):  # Other data has its label in the usual column.
            examples = read(**options, attributes=score_spec.outputs)
    if examples is None or np.isnan(examples.labels()).all():
        examples = read(**options)
    unused = {column_name(name) for part in examples.summaries for name in part.unused_columns}
    unused -= {name for name, _ in parse_renames(options.get("columns", ""))}
    asked = [name for name in QUESTION_COLUMNS if name in unused]
    if examples.kind == "text" and asked and not objective:
        raise UserError(
            f"Nothing in the column {asked[0]!r} has a `label`, so there are no answers to "
            f"evaluate. For the texts' perplexity, pass --columns {asked[0]}="
        )
    if examples.kind != "text" and not _has_scores(engine, examples):
        raise UserError(
            f"{engine.name} is a causal LM, which has no score to judge by {examples.layout} "
            f"records that lack a rubric. {NAME_A_REFERENCE}"
        )
    return examples
