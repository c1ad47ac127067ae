"""A model's metrics on labelled records."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxrm.data.example import Kind
from jaxrm.data.example_set import ExampleSet, Part
from jaxrm.errors import RunError
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.evaluation import processbench, rewardbench, rm_bench
from jaxrm.inference.evaluation.assessment import assess, gives_odds, own_objective
from jaxrm.inference.evaluation.summary import summarize
from jaxrm.inference.lines import NOT_FINITE, Reduce

logger = logging.getLogger(__name__)

_JUDGED_KINDS: tuple[Kind, ...] = ("preference", "steps", "labelled")


def evaluate(
    engine: InferenceEngine, records: Any, *, reduce: Reduce | None = None, **options: Any
) -> dict[str, Any]:
    """`options` are fields of `DataConfig`, such as `layout`."""
    if engine.model.extension:
        return engine.model.extension.evaluate(engine, records, **options)
    records = list(records) if isinstance(records, Iterator) else records
    examples = read_labelled(engine, records, reduce=reduce, **options)
    assessment = assess(engine, examples, reduce)
    if failed := assessment.failed:
        if len(failed) == len(examples):
            raise RunError(NOT_FINITE)
        first = examples.place(failed[0])
        logger.warning("%s, and %d more: %s", first, len(failed) - 1, NOT_FINITE)
        examples = _without(examples, failed)
        assessment = assess(engine, examples, reduce)
    metrics = summarize(assessment) | ({"failed": len(failed)} if failed else {})
    tally, ids = engine.tally("examples"), []
    for remarks in (example.remarks or {} for example in examples):
        tally.add(remarks)
        ids.append(str(remarks.get("id", "")))
    tally.warn()
    if examples.layout == "rewardbench":
        metrics |= rewardbench.metrics(assessment.scored, ids)
    if examples.layout == "rm_bench":
        metrics |= rm_bench.metrics(assessment.scored)
    if examples.kind == "steps":
        ids = ids if examples.layout == "processbench" else [""] * len(examples)
        metrics |= processbench.metrics(assessment.scored, ids)
    return metrics


def read_labelled(engine: InferenceEngine, records: Any, **options: Any) -> ExampleSet:
    """Where records can be read in several ways, the way that the model trained on comes first."""
    own, names = own_objective(engine), engine.trained.label_names
    kinds: tuple[Kind, ...] = ("text",)
    if engine.has_head:
        kinds = tuple(dict.fromkeys((*(own.kinds if own else ()), *_JUDGED_KINDS)))
    if len(names) > 1 and not gives_odds(engine):
        options.setdefault("attributes", names)
    return engine.read(records, scoring=False, kinds=kinds, **options)


def _without(examples: ExampleSet, places: list[int]) -> ExampleSet:
    kept = ~np.isin(np.arange(len(examples)), places)
    each = np.split(kept, np.cumsum([len(part.chosen) for part in examples.parts])[:-1])
    both = zip(examples.parts, each, strict=True)
    return ExampleSet([Part(part.store, part.chosen[own]) for part, own in both])
