"""What `label` and `search` say on stderr: totals, accuracy, and what went wrong."""

import collections
import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrm.errors import RunError
from jaxrm.inference.evaluation import statistics
from jaxrm.solving.journal import Done
from jaxrm.solving.problems import Problem
from jaxrm.solving.rounds import Task

logger = logging.getLogger(__name__)

_MOST_NAMED = 10
_WHAT_IS_AN_ANSWER = r"That is its last \boxed{}, what follows ####, or --answer-pattern."


def notes_of(tasks: Sequence[Task]) -> dict[str, Any]:
    counts = sum((task.counts for task in tasks), collections.Counter[str]())
    failures = collections.Counter(failure for task in tasks for failure in task.failures)
    return {"counts": counts, "failures": failures}


class Totals:
    def __init__(self) -> None:
        self.counts, self._named = collections.Counter[str](), 0

    def add(self, problem: Problem, done: Done) -> None:
        """The checker's first failures are named at once."""
        self.counts.update(done.notes["counts"], problems=1, lines=len(done.lines))
        for cause, count in done.notes["failures"].items():
            self.counts["failed"] += count
            if self._named < _MOST_NAMED:
                self._named += 1
                times = "once" if count == 1 else f"{count} times"
                logger.warning("%s: the checker failed %s: %s.", problem.where, times, cause)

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
        if counts["no_vote"]:
            said = f"In {counts['no_vote']:,} votes no solution had an answer."
            logger.warning("%s %s", said, _WHAT_IS_AN_ANSWER)
        if counts["failed"]:
            logger.warning(
                "%s checks failed. Those solutions count as neither right nor wrong.",
                f"{counts['failed']:,}",
            )

    def require_checks(self, checked: bool) -> None:
        if checked and self.counts["failed"] and not self.counts["checked"]:
            raise RunError("The checker failed on every solution.")


def figures(lines: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """For each method and budget of a search. Accuracy is over the problems that were checked."""
    runs = collections.defaultdict(list)
    for line in lines:
        runs[line["method"], line["samples"]].append(line)
    found = []
    for (method, samples), own in runs.items():
        row = {"method": method, "samples": samples, "problems": len(own)}
        row["tokens"] = round(float(np.mean([line["tokens"] for line in own])))
        if "correct" in own[0]:
            hits = np.array([x["correct"] for x in own if x["correct"] is not None], float)
            alike, each = np.ones(len(hits)), np.arange(len(hits))
            row |= {"checked": len(hits), "accuracy": statistics.mean(hits, alike)}
            row["accuracy_interval"] = statistics.interval(hits, alike, each)
        found.append(row)
    return found


def describe(row: dict[str, Any]) -> str:
    text = f"{row['method']}, {row['samples']} samples: "
    if row.get("checked"):
        low, high = row["accuracy_interval"]
        span = "" if math.isnan(low) else f" (95% interval {low:.1%} to {high:.1%})"
        text += f"accuracy {row['accuracy']:.1%}{span} on {row['checked']:,} problems, "
    return text + f"{row['tokens']:,} tokens a problem"
