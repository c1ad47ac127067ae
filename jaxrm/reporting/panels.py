"""This module chooses a report's charts. Each chart overlays all runs."""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxrm.inference.evaluation.assessment import Assessment, Scored
from jaxrm.inference.evaluation.judgements import text_lengths
from jaxrm.inference.evaluation.summary import text_labels
from jaxrm.reporting.chart import Chart, Series, Style, chart
from jaxrm.reporting.runs import Run

MAX_POINTS = 400
"""The most points that a run has in a curve or a scatter plot."""
_BINS = 24
_VALIDATED = ("loss", "accuracy", "perplexity")


def training_charts(runs: Sequence[Run]) -> list[Chart]:
    """Return the charts of the metrics that the runs logged."""

    def curves(key: str, style: Style) -> list[Series]:
        return [Series(i, style, *_curve(run, key)) for i, run in enumerate(runs)]

    keys = dict.fromkeys(key for run in runs for line in run.lines for key in line)
    valid_keys = [key for key in keys if key.startswith("valid/")]
    names = dict.fromkeys([*_VALIDATED, *(run.config.eval.metric for run in runs)])
    validated = dict.fromkeys(
        key for name in names for key in valid_keys if key.endswith(f"/{name}")
    )
    loss = curves("loss", "faint") + curves("loss_average", "line")
    charts = [
        chart("Training loss", "step", loss, "Bold: the moving average."),
        *(
            chart(" ".join(["Validation", *key.split("/")[1:]]), "step", curves(key, "marked"))
            for key in validated
        ),
        chart("Tokens per second", "step", curves("tokens_per_second", "line")),
        chart("Gradient norm", "step", curves("grad_norm", "line")),
        chart("Learning rate", "step", curves("lr", "line")),
    ]
    return list(filter(None, charts))


def _curve(run: Run, key: str) -> np.ndarray:
    """Return a metric's steps and values. A long run is averaged over windows of steps."""
    points = [(line["step"], line[key]) for line in run.lines if line.get(key) is not None]
    if not points:
        return np.zeros((2, 0))
    windows = np.array_split(np.array(points, np.float64), min(len(points), MAX_POINTS))
    return np.array([window.mean(0) for window in windows]).T


def score_charts(runs: Sequence[Run]) -> list[Chart]:
    """Return the charts of the runs' scores on held-out records."""
    assessed = {i: r.assessment for i, r in enumerate(runs) if r.assessment and r.assessment.scored}
    # The answers to different questions share no scale, so only their calibration is drawn.
    assessed = {i: own for i, own in assessed.items() if own.examples.kind != "questions"}
    scored = {i: assessment.scored for i, assessment in assessed.items()}
    are_runs = any(assessment.examples.has_runs for assessment in assessed.values())
    reliability = [Series(None, "dotted", (0, 1), (0, 1))]
    selection = []
    for i, run in enumerate(runs):
        bins = run.metrics.get("calibration", {}).get("bins", [])
        reliability.append(Series(i, "marked", *_columns(bins, "predicted", "observed")))
        styles: dict[str, Style] = {"model": "marked", "chance": "dotted", "ceiling": "dashed"}
        curve = run.metrics.get("best_of_n", [])
        selection += [Series(i, style, *_columns(curve, "n", k)) for k, style in styles.items()]
    charts = [
        chart(
            "Score distribution",
            "score",
            [series for i, items in scored.items() for series in _histograms(i, items)],
            "Share of texts. Solid: the chosen, or the higher labels. Dashed: the rest.",
        ),
        chart(
            "Calibration",
            "the model's probability",
            reliability,
            "How often it came true. Below the diagonal, the model is too sure.",
        ),
        chart(
            "Score against length",
            "tokens in the whole run" if are_runs else "tokens in the response",
            [_length_scatter(i, assessment) for i, assessment in assessed.items()],
        ),
        chart("Best of n", "n", selection, "Dotted: a random pick. Dashed: the best pick."),
        *(
            chart(
                f"Values by turn: {runs[i].name}" if len(runs) > 1 else "Values by turn",
                "the model's turn",
                list(_turn_curves(items)),
                "A line for each chat. Blue: a good outcome. Orange and dashed: a bad one.",
            )
            for i, items in scored.items()
        ),
    ]
    return list(filter(None, charts))


def _columns(rows: Sequence[dict], *keys: str) -> list[list[float]]:
    return [[row[key] for row in rows] for key in keys]


def _histograms(run: int, items: Sequence[Scored]) -> Iterator[Series]:
    scores = np.concatenate([item.scores for item in items])
    if items[0].steps or len(items[0].scores) == 1:
        is_better = _are_good(np.concatenate([text_labels(item) for item in items]))
    else:
        is_better = np.array([text.rank == 0 for item in items for text in item.example.texts])
    finite = np.isfinite(scores)
    edges = np.histogram_bin_edges(scores[finite], _BINS)
    sides: dict[Style, np.ndarray] = {"line": is_better, "dashed": ~is_better}
    for style, side in sides.items():
        if (inside := side & finite).any():
            shares = np.histogram(scores[inside], edges)[0] / inside.sum()
            yield Series(run, style, edges.repeat(2), np.pad(shares.repeat(2), 1))


def _are_good(labels: np.ndarray) -> np.ndarray:
    """Return which labels lie in the upper half of their scale, which spans at least 0 to 1."""
    known = labels[~np.isnan(labels)]
    return labels >= (known.min(initial=0) + known.max(initial=1)) / 2


def _turn_curves(items: Sequence[Scored]) -> Iterator[Series]:
    chats = [item for item in items if item.turns and len(item.scores) == 1][:MAX_POINTS]
    labels = np.array([text_labels(item)[0] for item in chats])
    for item, is_good in zip(chats, _are_good(labels), strict=True):
        (values,) = item.turns
        yield Series("good" if is_good else "bad", "line", np.arange(len(values)) + 1, values)


def _length_scatter(run: int, assessment: Assessment) -> Series:
    scores = np.concatenate([item.scores for item in assessment.scored])
    shown = np.random.default_rng(0).permutation(len(scores))[:MAX_POINTS]
    return Series(run, "dots", text_lengths(assessment)[shown], scores[shown])
