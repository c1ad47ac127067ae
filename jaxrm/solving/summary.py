"""This module summarizes `label` and `search`: totals, accuracy, failures and a few trees."""

import collections
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxrm.errors import RunError, UserError
from jaxrm.inference.evaluation import statistics
from jaxrm.sampling.settings import SamplingParams
from jaxrm.solving.journal import ProblemResult
from jaxrm.solving.problems import Problem
from jaxrm.solving.scheduler import Task
from jaxrm.solving.tree import Node, distinct

logger = logging.getLogger(__name__)

RULES_VERSION = 2
"""The version of the rules that find and compare answers. Version 1 was not stored."""
_MAX_FAILURES_LOGGED = 10
_WHAT_IS_AN_ANSWER = (
    r"That is its last \boxed{}, what follows ####, or --answer-pattern, after any reasoning."
)
_MAX_SIBLINGS = 4
_MAX_ROWS = 120
"""The most rows in an outline, besides those on the path to the pick."""


def metadata_of(tasks: Sequence[Task]) -> dict[str, Any]:
    """Return what the journal keeps about one problem's tasks, besides their lines."""
    counts = sum((task.counts for task in tasks), collections.Counter[str]())
    failures = collections.Counter(failure for task in tasks for failure in task.failures)
    no_room = max(task.no_room for task in tasks)
    metadata = {"counts": counts, "failures": failures, "rules": RULES_VERSION}
    return metadata | {"no_room": no_room} if no_room else metadata


def has_failed(metadata: dict[str, Any]) -> bool:
    """Return whether a problem was skipped, or all its checks failed."""
    return "no_room" in metadata or bool(
        metadata["failures"] and not metadata["counts"].get("checked")
    )


class Totals:
    """This adds up the counts of all problems, and warns of what went wrong."""

    def __init__(self, settings: SamplingParams) -> None:
        self.counts = collections.Counter[str]()
        self._failures_logged = 0
        self._settings = settings

    def counted(
        self, problems: Sequence[Problem], results: Iterable[ProblemResult]
    ) -> Iterator[ProblemResult]:
        """Count and yield the results. Log each prompt that is too long, and the first failures."""
        for problem, result in zip(problems, results, strict=True):
            self.counts.update(result.metadata["counts"], problems=1, lines=len(result.lines))
            if cause := result.metadata.get("no_room"):
                self._settings.refuse_long_prompt(problem.where, cause)
                self.counts["passed_over"] += 1
                logger.warning("%s: passed over, as it is too long: %s", problem.where, cause)
            for cause, count in result.metadata["failures"].items():
                self.counts["failed"] += count
                if self._failures_logged < _MAX_FAILURES_LOGGED:
                    self._failures_logged += 1
                    times = "once" if count == 1 else f"{count} times"
                    logger.warning("%s: the checker failed %s: %s.", problem.where, times, cause)
            yield result

    def warn(self) -> None:
        counts = self.counts
        if counts["cut"]:
            share = f"{counts['cut']:,} of {counts['ended']:,}"
            logger.warning("%s solutions were cut at --max-new-tokens, unfinished.", share)
        if counts["unanswered"]:
            share = f"{counts['unanswered']:,} of {counts['checked']:,}"
            logger.warning(
                "%s solutions have no answer, and are wrong. %s", share, _WHAT_IS_AN_ANSWER
            )
        if counts["several"]:
            logger.warning(
                "%s solutions end in a sentence with several boxes, which are one answer together.",
                f"{counts['several']:,} of {counts['checked']:,}",
            )
        if counts["passed_over"]:
            share = f"{counts['passed_over']:,} of {counts['problems']:,}"
            logger.warning("%s problems were passed over, and have no line.", share)
        if counts["no_vote"]:
            message = f"In {counts['no_vote']:,} votes no solution had an answer."
            logger.warning("%s %s", message, _WHAT_IS_AN_ANSWER)
        if counts["failed"]:
            logger.warning(
                "%s checks failed. Those solutions count as neither right nor wrong.",
                f"{counts['failed']:,}",
            )

    def require_checks(self, checked: bool) -> None:
        """Raise an error if every check failed, or if every problem was skipped."""
        if checked and self.counts["failed"] and not self.counts["checked"]:
            raise RunError("The checker failed on every solution.")
        if self.counts["passed_over"] == self.counts["problems"]:
            raise UserError("Every prompt is too long for the policy's context.")


class SearchMetrics:
    """This gathers a search's metrics for each method and budget."""

    def __init__(self) -> None:
        self._runs: dict[tuple[str, int], list[dict[str, Any]]] = collections.defaultdict(list)

    def add(self, lines: Sequence[dict[str, Any]]) -> None:
        for line in lines:
            kept: dict[str, Any] = {
                name: line[name] for name in ("tokens", "correct") if name in line
            }
            self._runs[line["method"], line["samples"]].append(kept)

    def rows(self) -> list[dict[str, Any]]:
        """Return a row for each method and budget. Accuracy is over the checked problems."""
        rows = []
        for (method, samples), lines in self._runs.items():
            row = {"method": method, "samples": samples, "problems": len(lines)}
            row["tokens"] = round(float(np.mean([line["tokens"] for line in lines])))
            if "correct" in lines[0]:
                hits = np.array([x["correct"] for x in lines if x["correct"] is not None], float)
                weights, prompts = np.ones(len(hits)), np.arange(len(hits))
                row |= {"checked": len(hits), "accuracy": statistics.mean(hits, weights)}
                row["accuracy_interval"] = statistics.interval(hits, weights, prompts)
            rows.append(row)
        return rows


def describe(row: dict[str, Any]) -> str:
    """Return a row of metrics as a line of the log."""
    text = f"{row['method']}, {row['samples']} samples: "
    if row.get("checked"):
        low, high = row["accuracy_interval"]
        span = "" if math.isnan(low) else f" (95% interval {low:.1%} to {high:.1%})"
        text += f"accuracy {row['accuracy']:.1%}{span} on {row['checked']:,} problems, "
    return text + f"{row['tokens']:,} tokens a problem"


def outline(problem: Problem, pick: Node, line: dict[str, Any]) -> dict[str, Any]:
    """Return a search tree depth first, as plain data that is small enough to store and draw."""
    picked_path = list(pick.path())
    root = picked_path[-1]
    rows: list[dict[str, Any]] = []
    pending = [(node, 0) for node in reversed(_children_to_show(root, picked_path))]
    while pending:
        node, depth = pending.pop()
        if node in picked_path or len(rows) < _MAX_ROWS:
            row = {"depth": depth, "score": node.score, "value": min(max(node.value, 0), 1)}
            text = node.response[len(node.parent.response if node.parent else "") :]
            rows.append(row | {"text": text, "end": node.end, "picked": node in picked_path})
            pending += [
                (child, depth + 1) for child in reversed(_children_to_show(node, picked_path))
            ]
    header = {name: line.get(name) for name in ("method", "samples", "answer", "correct")}
    return header | {"prompt": problem.open_prompt.rendered.text, "rows": rows}


def _children_to_show(node: Node, picked_path: list[Node]) -> list[Node]:
    """Return the node's best children, and those that were continued."""
    by_importance = sorted(
        node.children, key=lambda child: (child not in picked_path, not child.children)
    )
    ranked = sorted(distinct(by_importance), key=lambda child: -child.value)
    return [n for i, n in enumerate(ranked) if i < _MAX_SIBLINGS or n.children or n in picked_path]
