"""A model's metrics on labelled records."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxrm.data.example import Kind
from jaxrm.data.example_set import ExampleSet, Part
from jaxrm.errors import RunError, UserError
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.evaluation import benchmarks
from jaxrm.inference.evaluation.assessment import Assessment, assess, judged_account, own_objective
from jaxrm.inference.evaluation.comparison import compare
from jaxrm.inference.evaluation.listing import check_destination, write_listing
from jaxrm.inference.evaluation.summary import summarize
from jaxrm.inference.lines import NOT_FINITE, Reduce
from jaxrm.inference.runners import NAME_A_REFERENCE
from jaxrm.parallel import hosts
from jaxrm.storage.paths import locate

logger = logging.getLogger(__name__)

_JUDGED_KINDS: tuple[Kind, ...] = ("preference", "steps", "labelled")


def evaluate(
    engine: InferenceEngine,
    records: Any,
    *,
    reduce: Reduce | None = None,
    against: InferenceEngine | None = None,
    records_file: str | Path | None = None,
    **options: Any,
) -> dict[str, Any]:
    """`options` are fields of `DataConfig`, such as `layout`."""
    if (against or records_file) and any(e and e.model.extension for e in (engine, against)):
        raise UserError("--against and --records don't apply to a document encoder.")
    if engine.model.extension:
        return engine.model.extension.evaluate(engine, records, **options)
    listing = locate(records_file) if records_file else None
    if listing:
        hosts.on_primary(lambda: check_destination(listing))
    if against and isinstance(records, str | Path) and (records == "-" or Path(records).is_fifo()):
        raise UserError("--against reads the records twice, which a pipe can't give. Name a file.")
    records = list(records) if isinstance(records, Iterator) else records
    examples = read_labelled(engine, records, reduce=reduce, **options)
    if against:
        theirs = read_labelled(against, records, reduce=reduce, **options)
        _check_comparable((engine, examples), (against, theirs))
    assessment, failed = _assess_finite(engine, examples, reduce)
    metrics = _metrics(engine, assessment, failed)
    if listing:
        hosts.on_primary(lambda: write_listing(assessment, listing, engine.tokenization.tokenizer))
    if against:
        engine.unload()
        other, failed = _assess_finite(against, theirs, reduce)
        against.unload()
        _warn_of_remarks(against, other.examples, f"examples for {against.name}")
        metrics["against"] = {"model": against.name} | compare(assessment, other).metrics | failed
    return metrics


def _check_comparable(*sides: tuple[InferenceEngine, ExampleSet]) -> None:
    for engine, examples in sides:
        if examples.kind == "rollouts":
            raise UserError("--against compares accuracies, and rollouts have none.")
        if not engine.gives_scores or len(examples.label_names) > 1:
            raise UserError(f"--against needs one score for each text, which {engine.name} lacks.")
    if len({examples.layout for _, examples in sides}) > 1:
        ways = " and ".join(f"{engine.name} as {examples.layout}" for engine, examples in sides)
        raise UserError(f"The records are read by {ways}. Choose one way with --layout.")


def _assess_finite(
    engine: InferenceEngine, examples: ExampleSet, reduce: Reduce | None
) -> tuple[Assessment, dict[str, int]]:
    """Without the examples that overflow, which are counted as `failed`."""
    assessment = assess(engine, examples, reduce)
    if failed := assessment.failed:
        if len(failed) == len(examples):
            raise RunError(NOT_FINITE)
        first = examples.place(failed[0])
        logger.warning("%s, and %d more: %s", first, len(failed) - 1, NOT_FINITE)
        examples = only(examples, ~np.isin(np.arange(len(examples)), failed))
        assessment = assess(engine, examples, reduce)
    return assessment, {"failed": len(failed)} if failed else {}


def _warn_of_remarks(engine: InferenceEngine, examples: ExampleSet, unit: str) -> None:
    tally = engine.tally(unit)
    for example in examples:
        tally.add(example.remarks or {})
    tally.warn()


def _metrics(
    engine: InferenceEngine, assessment: Assessment, failed: dict[str, int]
) -> dict[str, Any]:
    examples, metrics = assessment.examples, summarize(assessment) | failed
    _warn_of_remarks(engine, examples, "examples")
    ids = [str((item.example.remarks or {}).get("id", "")) for item in assessment.scored]
    if examples.layout == "rewardbench":
        metrics |= benchmarks.rewardbench(assessment.scored, ids)
    if examples.layout == "rm_bench":
        metrics |= benchmarks.rm_bench(assessment.scored)
    if examples.kind == "steps":
        ids = ids if examples.layout == "processbench" else [""] * len(examples)
        metrics |= benchmarks.processbench(assessment.scored, ids)
    return metrics


def read_labelled(engine: InferenceEngine, records: Any, **options: Any) -> ExampleSet:
    """Where records can be read in several ways, the way that the model trained on comes first."""
    own, account = own_objective(engine), judged_account(engine)
    kinds: tuple[Kind, ...] = ("text", *_JUDGED_KINDS)
    if engine.reference:
        kinds = ("preference", "labelled")
    elif engine.has_head:
        first: tuple[Kind, ...] = ("steps",) if account.rates_steps and account.tokens_known else ()
        kinds = tuple(dict.fromkeys((*(own.kinds if own else first), *_JUDGED_KINDS)))
    if account.ending == "reply_start":  # A verdict has no score for a step.
        kinds = tuple(kind for kind in kinds if kind != "steps")
    if account != engine.account:
        first_output, second_output = account.outputs
        logger.warning(
            "%s has two outputs, which are read as (wrong, right): the score is %s less %s. To use "
            "one alone, name it, as in --weights %s=1.",
            *(engine.name, second_output, first_output, second_output),
        )
    if account.width > 1:
        options.setdefault("attributes", account.outputs)
    if own and (account.ending == "last_turn" or not engine.has_head):
        options["turns"] = own.use.turns
    examples = engine.read(records, scoring=False, kinds=kinds, **options)
    if examples.kind != "text" and not engine.gives_scores:
        raise UserError(
            f"{engine.name} is a causal LM, which has no score to judge by {examples.layout} "
            f"records. {NAME_A_REFERENCE}"
        )
    return examples


def only(examples: ExampleSet, kept: np.ndarray) -> ExampleSet:
    """Those for which `kept` is true."""
    by_part = np.split(kept, np.cumsum([len(part.chosen) for part in examples.parts])[:-1])
    both = zip(examples.parts, by_part, strict=True)
    return ExampleSet([Part(part.store, part.chosen[own]) for part, own in both])
