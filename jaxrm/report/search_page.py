"""The page of a search: accuracy against tokens, and a few trees."""

from collections.abc import Sequence
from typing import Any

from jaxrm.inference.evaluation.tables import tables
from jaxrm.report.chart import Series, chart
from jaxrm.report.page import filled


def render(
    policy: str, verifier: str, rows: list[dict[str, Any]], trees: Sequence[dict[str, Any]]
) -> str:
    """`rows` has the figures of each method and budget."""
    methods, series = list(dict.fromkeys(row["method"] for row in rows)), []
    for colour, method in enumerate(methods):
        own = [row for row in rows if row["method"] == method and "accuracy" in row]
        own.sort(key=lambda row: row["samples"])
        series += [Series(colour, "faint", [r["tokens"]] * 2, r["accuracy_interval"]) for r in own]
        tokens, accuracies = ([row[name] for row in own] for name in ("tokens", "accuracy"))
        series.append(Series(colour, "marked", tokens, accuracies))
    caption = "A point for each budget, with its 95% interval."
    curve = chart("Accuracy", "tokens sampled for a problem", series, caption)
    return filled(
        "search.html",
        policy=policy,
        verifier=verifier,
        methods=methods,
        curves=[curve] if curve else [],
        figures=list(tables({"Methods": rows})),
        trees=trees,
    )
