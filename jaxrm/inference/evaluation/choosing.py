"""This module lets any metric that `jaxrm eval` prints choose a run's best model."""

import difflib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from jaxrm.config.run import EvalConfig
from jaxrm.data.example_set import ExampleSet
from jaxrm.data.score_spec import ScoreSpec
from jaxrm.errors import UserError
from jaxrm.inference.evaluation import benchmarks
from jaxrm.inference.evaluation.assessment import EvaluatedModel, assess
from jaxrm.inference.evaluation.summary import summarize
from jaxrm.inference.lines import usual_reduce
from jaxrm.inference.runners import Runner
from jaxrm.objectives.base import Objective
from jaxrm.objectives.dpo import Dpo
from jaxrm.objectives.evaluation import evaluate, random_results

_DATA_STATISTICS = {
    "count",
    "answers",
    "truncated",
    "dropped",
    "version",
    "undecided",
    "labelled_right",
    "mean_return",
    "label_spearman",
    "labels_prefer_longer",
    "best_of_1",
}
_WITHOUT_DIRECTION = {
    "score_spearman",
    "model_prefers_longer",
    "predicted_right",
    "mean_value",
    "accept_from",
}


def validate(
    objective: Objective, score_spec: ScoreSpec, examples: ExampleSet, run: Runner, wanted: str
) -> dict[str, float]:
    """Return the objective's metrics on a set, and the one of `jaxrm eval` that is `wanted`."""
    run = objective.rewarding(run) if isinstance(objective, Dpo) else run
    objective_metrics, eval_metrics = _measure(objective, score_spec, examples, run)
    name = _full_name(wanted, eval_metrics)
    return objective_metrics | {
        wanted: objective_metrics.get(wanted, eval_metrics.get(name, math.nan))
    }


def needs_eval(
    objective: Objective, score_spec: ScoreSpec, examples: ExampleSet, rule: EvalConfig
) -> bool:
    """Return whether `rule` names a metric that only `validate` gives, and refuse a useless one.

    Which metrics exist depends on the data, so they are found from random scores.
    """
    wanted = rule.metric
    random_scores = functools.partial(random_results, outputs=len(score_spec.outputs))
    objective_metrics, eval_metrics = _measure(objective, score_spec, examples, random_scores)
    metrics = eval_metrics | objective_metrics
    if not (name := _full_name(wanted, metrics)):
        names = [
            name
            for name in objective_metrics | eval_metrics
            if _base_name(name) not in _DATA_STATISTICS
        ]
        close = [name for name in names if _base_name(name) == wanted]
        close = close or difflib.get_close_matches(wanted, names, n=1)
        advice = f" Did you mean {' or '.join(close)}?" if close else ""
        raise UserError(f"--eval.best_by {wanted!r} is not one of {', '.join(names)}.{advice}")
    if _base_name(name) in _DATA_STATISTICS:
        raise UserError(f"--eval.best_by {wanted!r} describes the data, and no model changes it.")
    if math.isnan(metrics[name]):
        raise UserError(
            f"--eval.best_by {wanted!r} is undefined on {examples.summaries[0].source}, whatever "
            "the model. It needs validation records of other kinds, or with other labels."
        )
    is_users = wanted in objective_metrics and not objective.is_built_in
    is_users = is_users and not wanted.endswith(("loss", "accuracy"))
    if rule.best_is == "auto" and (is_users or _base_name(name) in _WITHOUT_DIRECTION):
        problem = "is your own metric" if is_users else "is better neither high nor low"
        raise UserError(
            f"--eval.best_by {wanted!r} {problem}. Choose with --eval.best_is lowest or highest."
        )
    return wanted not in objective_metrics


def _measure(
    objective: Objective, score_spec: ScoreSpec, examples: ExampleSet, run: Runner
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the objective's own metrics, and all those of `jaxrm eval` under flat names."""
    has_head = objective.uses_head
    is_judge = score_spec.is_judge
    is_unlike_labels = not objective.is_built_in and score_spec.width != len(examples.label_names)
    if is_unlike_labels or not (has_head or is_judge or isinstance(objective, Dpo)):
        return evaluate(objective, examples, run), {}
    model = EvaluatedModel(
        "The model", score_spec, objective, has_head, True, run, usual_reduce(score_spec)
    )
    assessment = assess(
        model.of_judge(model.name, score_spec, run) if is_judge else model, examples
    )
    objective_metrics = assessment.metrics
    if assessment.objective.title != objective.title:  # As for outcomes that label turns.
        objective_metrics = evaluate(objective, examples, run)
    if assessment.failed:
        return objective_metrics, {}
    eval_metrics = summarize(assessment)
    if examples.kind != "questions":
        eval_metrics |= benchmarks.metrics(examples, assessment.scored)
    return objective_metrics, dict(_flat(eval_metrics))


def _flat(metrics: Mapping[str, Any], group: str = "") -> Iterator[tuple[str, float]]:
    """Yield nested metrics under names such as `calibration/ece`."""
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{group}{name}/")
        elif name == "best_of_n":
            yield from ((f"best_of_{row['n']}", row["model"]) for row in value)
            yield name, value[-1]["model"]
        elif isinstance(value, int | float):
            yield group + name, float(value)


def _full_name(wanted: str, metrics: Mapping[str, float]) -> str:
    """Return the metric's name with its groups, which may be left out if only one has it."""
    wanted_path = wanted.replace(".", "/")
    names = {name.replace(".", "/"): name for name in metrics}
    matches = [name for path, name in names.items() if path.endswith(f"/{wanted_path}")]
    return names.get(wanted_path) or (matches[0] if len(matches) == 1 else "")


def _base_name(name: str) -> str:
    return name.rpartition("/")[2]
