"""This module renders the pages. Their templates escape every value, and have no script."""

from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from jaxrm.inference.evaluation.tables import cells, format_value, tables
from jaxrm.reporting import chart, panels
from jaxrm.reporting.chart import Series
from jaxrm.reporting.runs import Run

_ALWAYS_SHOWN = ("model.name", "objective.name", "data.train")
_NEVER_SHOWN = ("output",)


def _render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxrm.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["plot"] = chart
    return environment.get_template(template).render(values)


def render_runs(runs: Sequence[Run]) -> str:
    """Return the HTML page that compares these runs."""
    return _render(
        "page.html",
        runs=runs,
        overview=_side_by_side([_overview(run) for run in runs]) | _settings(runs),
        metrics=_side_by_side([cells(run.metrics) for run in runs]),
        details=[[table for table in tables(run.metrics) if table.title] for run in runs],
        against=[list(tables(run.against)) for run in runs],
        training=panels.training_charts(runs),
        scores=panels.score_charts(runs),
    )


def _overview(run: Run) -> dict[str, str]:
    results = {k: v for k, v in run.summary.items() if k.endswith(("/loss", "/accuracy"))}
    steps = max((line["step"] for line in run.lines), default=0)
    state = f"{steps}" if run.summary.get("finished") else f"{steps}, not finished"
    return cells({"steps": state, "best step": run.summary.get("best_step")} | results)


def _settings(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Return the main settings, and all those in which the runs differ."""
    rows = _side_by_side([{k: str(v) for k, v in run.config.flatten().items()} for run in runs])
    return {
        name: values
        for name, values in rows.items()
        if name in _ALWAYS_SHOWN or (len(set(values)) > 1 and name not in _NEVER_SHOWN)
    }


def _side_by_side(columns: Sequence[Mapping[str, Any]]) -> dict[str, list[str]]:
    names = dict.fromkeys(name for column in columns for name in column)
    return {name: [format_value(column.get(name)) for column in columns] for name in names}


def render_search(
    policy: str, verifier: str, rows: list[dict[str, Any]], trees: Sequence[dict[str, Any]]
) -> str:
    """Return a search's HTML page. `rows` has the metrics of each method and budget."""
    methods = list(dict.fromkeys(row["method"] for row in rows))
    series = []
    for colour, method in enumerate(methods):
        points = [row for row in rows if row["method"] == method and "accuracy" in row]
        points.sort(key=lambda row: row["samples"])
        series += [
            Series(colour, "faint", [r["tokens"]] * 2, r["accuracy_interval"]) for r in points
        ]
        tokens, accuracies = ([row[name] for row in points] for name in ("tokens", "accuracy"))
        series.append(Series(colour, "marked", tokens, accuracies))
    caption = "A point for each budget, with its 95% interval."
    curve = chart.chart("Accuracy", "tokens sampled for a problem", series, caption)
    return _render(
        "search.html",
        policy=policy,
        verifier=verifier,
        methods=methods,
        curves=[curve] if curve else [],
        metrics=list(tables({"Methods": rows})),
        trees=trees,
    )
