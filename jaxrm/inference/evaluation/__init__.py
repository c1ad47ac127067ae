"""A model's metrics on labelled records."""

import logging
from collections.abc import Iterator
from typing import Any

from jaxrm.data import sources
from jaxrm.data.example import Kind
from jaxrm.data.example_set import ExampleSet
from jaxrm.data.record import column_name
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.evaluation import processbench, rewardbench, rm_bench
from jaxrm.inference.evaluation.assessment import assess, gives_odds, own_objective
from jaxrm.inference.evaluation.summary import summarize
from jaxrm.inference.lines import Reduce

logger = logging.getLogger(__name__)

_JUDGED_KINDS: tuple[Kind, ...] = ("preference", "steps", "labelled")


def evaluate(
    engine: InferenceEngine, records: Any, *, reduce: Reduce = "min", **options: Any
) -> dict[str, Any]:
    """`options` are fields of `DataConfig`, such as `layout`."""
    if engine.model.extension:
        return engine.model.extension.evaluate(engine, records, **options)
    records = list(records) if isinstance(records, Iterator) else records
    examples = read_labelled(engine, records, **options)
    assessment = assess(engine, examples, reduce)
    metrics = summarize(assessment)
    if metrics["truncated"]:
        logger.warning(
            "%d of %d examples were cut to %d tokens. --max-length raises the limit.",
            *(metrics["truncated"], len(examples), engine.tokenization.settings.max_length),
        )
    if examples.layout == "rewardbench":
        metrics |= rewardbench.metrics(assessment.scored, _ids(records, examples))
    if examples.layout == "rm_bench":
        metrics |= rm_bench.metrics(assessment.scored)
    if examples.kind == "steps":
        ids = _ids(records, examples) if examples.layout == "processbench" else [""] * len(examples)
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


def _ids(records: Any, examples: ExampleSet) -> list[str]:
    """The `id` of each example's record, which two benchmarks group by. Empty where unknown."""
    found = []
    for item, part in zip(sources.find(records, "any"), examples.parts, strict=True):
        is_spent = isinstance(item.source, sources.StandardInput)
        again = () if is_spent else item.source.records(lambda row: "id" in map(column_name, row))
        ids = dict(enumerate(str(record.raw("id") or "") for record in again))
        found += [ids.get(number, "") for number in part.column("record").tolist()]
    return found
