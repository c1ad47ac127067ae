"""`label` and `search`, from opened models to lines, a few problems at a time."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxrm.errors import UserError
from jaxrm.remote import is_url
from jaxrm.report import destination
from jaxrm.report.page import render_search
from jaxrm.sampling.policy import Policy
from jaxrm.solving import labels, outlines, searches, summary
from jaxrm.solving.answers import Answers
from jaxrm.solving.checker import CheckChoice, Checker
from jaxrm.solving.journal import Done, open_journal
from jaxrm.solving.problems import Problem, ProblemReader
from jaxrm.solving.rounds import Rounds, Task
from jaxrm.solving.settings import Labelling, Searching, Solving
from jaxrm.solving.tree import Judge, Method, Node
from jaxrm.solving.verifier import Verifier

logger = logging.getLogger(__name__)

Watcher = Callable[[int, int], None]
"""It gets the number of problems that are done, and of all."""

_FREE_TO_CHANGE = ("batch_size", "check_timeout", "output", "report")
_BATCHES_AT_ONCE = 2
_PROBLEMS_DRAWN = 3


def label(
    policy: Policy,
    records: Any,
    settings: Labelling,
    check: CheckChoice,
    watcher: Watcher | None = None,
) -> Iterator[Done]:
    own = policy.tokenization.settings if policy.tokenization else None
    separator = settings.step_separator or (own and own.step_separator) or "\n"
    stepwise = settings.method in ("rollouts", "bisect")
    reader = ProblemReader(policy.tokenization, separator, stepwise, settings.method != "outcome")
    problems, totals = reader.read(records, settings.columns), summary.Totals()
    with _checker(check, settings) as checker:
        checker.require_truths(problems)
        rounds = Rounds(policy, settings, separator, checker)

        def solve(some: Sequence[Problem]) -> Iterator[Done]:
            method = labels.METHODS[settings.method]
            rounds.run(tasks := [Task(p, method(p.solutions, settings, separator)) for p in some])
            for problem, task in zip(some, tasks, strict=True):
                truth = {} if problem.truth is None else {"ground_truth": problem.truth}
                lines = [problem.identity | problem.asked | line | truth for line in task.result]
                yield Done(lines, summary.notes_of([task]))

        yield from _each(problems, solve, rounds, settings, settings.samples, totals, watcher)
    totals.warn()
    totals.require_checks(checked=True)
    counts = totals.counts
    logger.info(
        "%s",
        f"{counts['lines']:,} records from {counts['problems']:,} problems and "
        f"{counts['tokens']:,} tokens. {counts['right']:,} of the {counts['checked']:,} solutions "
        "and rollouts that were checked are right.",
    )


def search(
    policy: Policy,
    verifier: Verifier,
    records: Any,
    settings: Searching,
    check: CheckChoice,
    watcher: Watcher | None = None,
) -> Iterator[Done]:
    page = destination.checked(settings.report, "--report") if settings.report else None
    if page and settings.report == settings.output:
        raise UserError("--report and --output name one file.")
    reader, totals = ProblemReader(policy.tokenization, verifier.separator), summary.Totals()
    problems, lines, trees = reader.read(records, settings.columns), [], []
    checks = bool(check) or any(problem.truth is not None for problem in problems)
    most = max(samples for _, samples in settings.runs)
    with _checker(check, settings) as checker:
        checker.require_truths(problems if checks else ())
        rounds = Rounds(policy, settings, verifier.separator, checker, verifier)

        def one(method: str, samples: int) -> Method[tuple[Node, dict[str, Any]]]:
            width = settings.width or (3 if method == "mcts" else 4)
            pick = yield from searches.METHODS[method](Node(), samples, width)
            line = {"method": method, "samples": samples, "response": pick.response}
            line |= {"answer": checker.answers.of(pick.response), "score": pick.score}
            line |= {"correct": (yield Judge([pick]))[0]} if checks else {}
            line |= {} if pick.finished else {"cut": True}
            return pick, line | ({"tokens_cut": pick.tokens_cut} if pick.tokens_cut else {})

        def solve(some: Sequence[Problem]) -> Iterator[Done]:
            tasks = [[Task(problem, one(*run)) for run in settings.runs] for problem in some]
            rounds.run([task for own in tasks for task in own])
            for problem, own in zip(some, tasks, strict=True):
                named = {"id": problem.number} | problem.identity
                found = [named | t.result[1] | {"tokens": t.counts["tokens"]} for t in own]
                shown = [t.result for t in own if problem.number < _PROBLEMS_DRAWN]
                drawn = [outlines.tree(problem, *r) for r in shown if r[1]["samples"] == most]
                yield Done(found, summary.notes_of(own) | {"trees": drawn})

        for done in _each(problems, solve, rounds, settings, most, totals, watcher):
            lines += [line | {"response": None} for line in done.lines]
            trees += done.notes["trees"]
            yield done
    totals.warn()
    totals.require_checks(checks)
    for row in (rows := summary.figures(lines)):
        logger.info("%s", summary.describe(row))
    if page:
        destination.write(page, render_search(policy.name, verifier.name, rows, trees))


def _checker(check: CheckChoice, settings: Solving) -> contextlib.closing[Checker]:
    answers = Answers(settings.answer_pattern)
    return contextlib.closing(Checker(check, settings.check_timeout, answers))


def _each(
    problems: Sequence[Problem],
    solve: Callable[[Sequence[Problem]], Iterator[Done]],
    rounds: Rounds,
    settings: Solving,
    samples: int,
    totals: summary.Totals,
    watcher: Watcher | None,
) -> Iterator[Done]:
    """In order, and first those that `--output` has already."""
    window, start = max(_BATCHES_AT_ONCE * settings.batch_size // samples, 1), 0
    with (
        open_journal(str(settings.output)) if settings.output else contextlib.nullcontext() as file
    ):
        for start, done in enumerate(file.resume(_fixed(rounds), problems) if file else (), 1):
            totals.add(problems[start - 1], done)
            yield done
        if start:
            logger.info("%s has %s of %s problems.", settings.output, start, len(problems))
        for first in range(start, len(problems), window):
            if watcher:
                watcher(first, len(problems))
            some = problems[first : first + window]
            for problem, done in zip(some, solve(some), strict=True):
                if file:
                    file.add(problem, done)
                totals.add(problem, done)
                yield done
    if watcher:
        watcher(len(problems), len(problems))


def _fixed(rounds: Rounds) -> dict[str, Any]:
    """What a resume may not change. A server may have moved, so its address is not among it."""
    found = {
        k: v for k, v in dataclasses.asdict(rounds.sampling).items() if k not in _FREE_TO_CHANGE
    }
    if isinstance(rounds.sampling, Searching):
        methods, budgets = (list(dict.fromkeys(c)) for c in zip(*rounds.sampling.runs, strict=True))
        found |= {"method": methods, "samples": budgets}
    for role, model in (("policy", rounds.policy), ("verifier", rounds.verifier)):
        found[role] = model and ("a server" if is_url(model.name) else model.name.rstrip("/"))
    tokenization = rounds.policy.tokenization
    found["as_chat"] = bool(tokenization and tokenization.settings.as_chat)
    return found | {"check": rounds.checker.identity, "step_separator": rounds.separator}
