"""This module runs `label` and `search` on opened models, a few problems at a time."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxrm.errors import UserError
from jaxrm.remote import is_url
from jaxrm.reporting import destination
from jaxrm.reporting.page import render_search
from jaxrm.sampling.policy import Policy
from jaxrm.solving import labels, searches, summary
from jaxrm.solving.answers import AnswerExtractor
from jaxrm.solving.checker import CheckChoice, Checker
from jaxrm.solving.journal import Journal, LeadingFields, ProblemResult, journal_of, open_journal
from jaxrm.solving.problems import Problem, ProblemReader
from jaxrm.solving.scheduler import Scheduler, Task
from jaxrm.solving.settings import LabelParams, SearchParams, SolveParams
from jaxrm.solving.tree import Check, Method, Node
from jaxrm.solving.verifier import Verifier

logger = logging.getLogger(__name__)

Watcher = Callable[[int, int], None]
"""A function that is told how many problems are done, and how many there are."""

_FREE_TO_CHANGE = (
    "batch_size",
    "check_timeout",
    "output",
    "report",
    "skip_long_prompts",
    "keep_old_lines",
)
"""The settings that may differ when a command resumes."""
_BATCHES_AT_ONCE = 2
_TREES_IN_REPORT = 3
_SECONDS_BETWEEN_REWRITES = 60


def label(
    policy: Policy,
    records: Any,
    settings: LabelParams,
    check: CheckChoice,
    watcher: Watcher | None = None,
) -> Iterator[ProblemResult]:
    """Yield each problem's labelled records, in order, and log a summary at the end."""
    trained = policy.tokenization.settings if policy.tokenization else None
    separator = settings.step_separator or (trained and trained.step_separator) or "\n"
    stepwise = settings.method in ("rollouts", "bisect")
    reader = ProblemReader(policy.tokenization, separator, stepwise, settings.method != "outcome")
    problems = reader.read(records, settings.columns)
    totals = summary.Totals(settings)
    with _checker(check, settings) as checker:
        checker.require_truths(problems)
        scheduler = Scheduler(policy, settings, separator, checker)
        solve = functools.partial(_label_problems, scheduler, settings)
        work = _Run(scheduler, problems, solve, _label_fields, settings.samples, watcher)
        yield from totals.counted(problems, work.results(settings))
    totals.warn()
    totals.require_checks(checked=True)
    counts = totals.counts
    logger.info(
        "%s",
        f"{counts['lines']:,} records from {counts['problems']:,} problems and "
        f"{counts['tokens']:,} tokens. {counts['right']:,} of the {counts['checked']:,} solutions "
        "and rollouts that were checked are right.",
    )


def _label_fields(problem: Problem) -> dict[str, Any]:
    return problem.identity | problem.prompt_fields


def _label_problems(
    scheduler: Scheduler, settings: LabelParams, problems: Sequence[Problem]
) -> Iterator[ProblemResult]:
    method = labels.METHODS[settings.method]
    tasks = [Task(p, method(p, settings)) for p in problems]
    scheduler.run(tasks)
    for problem, task in zip(problems, tasks, strict=True):
        truth = {} if problem.truth is None else {"ground_truth": problem.truth}
        lines = [_label_fields(problem) | line | truth for line in task.result or ()]
        yield ProblemResult(lines, summary.metadata_of([task]))


def search(
    policy: Policy,
    verifier: Verifier,
    records: Any,
    settings: SearchParams,
    check: CheckChoice,
    watcher: Watcher | None = None,
) -> Iterator[ProblemResult]:
    """Yield each problem's picks, in order. At the end, log the accuracy and write any report."""
    page = _report_path(settings)
    reader = ProblemReader(policy.tokenization, verifier.separator)
    problems = reader.read(records, settings.columns)
    totals = summary.Totals(settings)
    metrics = summary.SearchMetrics()
    trees = []
    verifier.check_endings(problems)
    checks = bool(check) or any(problem.truth is not None for problem in problems)
    with _checker(check, settings) as checker:
        checker.require_truths(problems if checks else ())
        scheduler = Scheduler(policy, settings, verifier.separator, checker, verifier)
        solve = functools.partial(_search_problems, scheduler, settings, checks)
        work = _Run(scheduler, problems, solve, _search_fields, settings.largest_budget, watcher)
        for result in totals.counted(problems, work.results(settings)):
            metrics.add(result.lines)
            trees += result.metadata["trees"]
            yield result
    totals.warn()
    totals.require_checks(checks)
    rows = metrics.rows()
    for row in rows:
        logger.info("%s", summary.describe(row))
    if page:
        content = render_search(policy.name, verifier.name, rows, trees)
        # Results may have gone to that file since, by way of standard output.
        destination.write(destination.checked(settings.report, "--report"), content)


def _report_path(settings: SearchParams) -> Path | None:
    if not settings.report:
        return None
    if settings.output and "://" not in settings.report:
        report, output = (Path(name).expanduser() for name in (settings.report, settings.output))
        if report.resolve() in (output.resolve(), journal_of(output).resolve()):
            raise UserError("--report and --output name one file.")
    return destination.checked(settings.report, "--report")


def _search_fields(problem: Problem) -> dict[str, Any]:
    return {"id": problem.number} | problem.identity


def _search_problems(
    scheduler: Scheduler, settings: SearchParams, checks: bool, problems: Sequence[Problem]
) -> Iterator[ProblemResult]:
    """Run every method with every budget on these problems, and yield their results."""

    def run_method(
        problem: Problem, method: str, samples: int
    ) -> Method[tuple[Node, dict[str, Any]]]:
        width = settings.width or (3 if method == "mcts" else 4)
        pick = yield from searches.METHODS[method](Node(), samples, width)
        line = {"method": method, "samples": samples, "response": pick.response}
        line |= {"answer": scheduler.checker.answer(problem, pick), "score": pick.score}
        if checks:
            (line["correct"],) = yield Check([pick])
        if not pick.finished:
            line["cut"] = True
        if pick.tokens_cut:
            line["tokens_cut"] = pick.tokens_cut
        return pick, line

    tasks = [[Task(p, run_method(p, *run)) for run in settings.runs] for p in problems]
    scheduler.run([task for problem_tasks in tasks for task in problem_tasks])
    for problem, problem_tasks in zip(problems, tasks, strict=True):
        leading_fields = _search_fields(problem) | problem.prompt_fields
        lines, trees = [], []
        for task in problem_tasks:
            if not task.has_room:
                continue
            pick, line = task.result
            lines.append(leading_fields | line | {"tokens": task.counts["tokens"]})
            if problem.number < _TREES_IN_REPORT and line["samples"] == settings.largest_budget:
                trees.append(summary.outline(problem, pick, line))
        yield ProblemResult(lines, summary.metadata_of(problem_tasks) | {"trees": trees})


def _checker(check: CheckChoice, settings: SolveParams) -> contextlib.closing[Checker]:
    answers = AnswerExtractor(settings.answer_pattern)
    return contextlib.closing(Checker(check, settings.check_timeout, answers))


@dataclasses.dataclass(frozen=True)
class _Run:
    """This solves all problems of a command in chunks, and resumes from its output file."""

    scheduler: Scheduler
    problems: Sequence[Problem]
    solve: Callable[[Sequence[Problem]], Iterator[ProblemResult]]
    leading_fields: LeadingFields
    samples: int
    """The most samples that one problem draws at once."""
    watcher: Watcher | None

    def results(self, settings: SolveParams) -> Iterator[ProblemResult]:
        """Yield each problem's result in order. Those in the output file are read from there."""
        output, keep_old = settings.output, settings.keep_old_lines
        if not output:
            yield from (result for _, result in self._solve_in_chunks(self.problems))
            return
        with open_journal(str(output)) as journal:
            metadata = journal.resume(self._fixed_settings(), self.problems, self.leading_fields)
            if metadata:
                logger.info("%s has %s of %s problems.", output, len(metadata), len(self.problems))
            failed = {n for n, stored in enumerate(metadata) if summary.has_failed(stored)}
            if failed:
                logger.info("%s of those came to nothing, and are tried again.", len(failed))
            if misjudged := self._misjudged(metadata, journal) - failed:
                message = (
                    "%s of those were judged by rules that have been corrected, and are redone."
                )
                logger.info(message, len(misjudged))
            to_redo = sorted(failed | misjudged)
            if journal.is_old and (to_redo or len(metadata) < len(self.problems)) and not keep_old:
                raise UserError(
                    f"{output} was begun by an earlier jaxrm, which found answers and steps by "
                    "other rules, and left no way to tell whether a model has changed since. "
                    "Choose another --output, or add to this one with --keep-old-lines."
                )
            if to_redo:
                self._redo([self.problems[n] for n in to_redo], journal)
            yield from journal.read()
            for problem, result in self._solve_in_chunks(self.problems[len(metadata) :]):
                journal.add(problem, result)
                yield result

    def _misjudged(self, metadata: Sequence[dict[str, Any]], journal: Journal) -> set[int]:
        """Return the numbers of the stored problems whose lines today's rules may change."""
        if all("rules" in stored for stored in metadata):
            return set()
        return {
            problem.number
            for problem, result in zip(self.problems, journal.read(), strict=False)
            if "rules" not in result.metadata
            and self.scheduler.checker.was_misjudged(problem, result.text())
        }

    def _solve_in_chunks(
        self, problems: Sequence[Problem]
    ) -> Iterator[tuple[Problem, ProblemResult]]:
        batch = self.scheduler.sampling.total_batch_size(self.scheduler.policy.devices)
        chunk_size = max(_BATCHES_AT_ONCE * batch // self.samples, 1)
        total = len(self.problems)
        watch = self.watcher or (lambda done, total: None)
        for first in range(0, len(problems), chunk_size):
            watch(total - len(problems) + first, total)
            chunk = problems[first : first + chunk_size]
            yield from zip(chunk, self.solve(chunk), strict=True)
        watch(total, total)

    def _redo(self, problems: Sequence[Problem], journal: Journal) -> None:
        """Solve stored problems again. Replacing their lines rewrites the file, so that is rare."""
        results: dict[int, ProblemResult] = {}
        written_at = time.monotonic()
        for problem, result in dataclasses.replace(self, problems=problems)._solve_in_chunks(
            problems
        ):
            results[problem.number] = result
            if problem is problems[-1] or time.monotonic() > written_at + _SECONDS_BETWEEN_REWRITES:
                journal.replace(results)
                results, written_at = {}, time.monotonic()

    def _fixed_settings(self) -> dict[str, Any]:
        """Return what a resume may not change. A server may move, so its address is left out."""
        scheduler = self.scheduler
        settings = dataclasses.asdict(scheduler.sampling)
        fixed = {name: value for name, value in settings.items() if name not in _FREE_TO_CHANGE}
        if isinstance(scheduler.sampling, SearchParams):
            methods, budgets = zip(*scheduler.sampling.runs, strict=True)
            fixed["end_unfinished"] = bool(scheduler.sampling.end_unfinished)
            fixed["method"] = list(dict.fromkeys(methods))
            fixed["samples"] = list(dict.fromkeys(budgets))
        tokenization = scheduler.policy.tokenization
        fixed["as_chat"] = bool(tokenization and tokenization.settings.as_chat)
        fixed["step_separator"] = scheduler.separator
        for role, model in (("policy", scheduler.policy), ("verifier", scheduler.verifier)):
            fixed[role] = None
            if model:
                fixed[role] = "a server" if is_url(model.name) else model.name.rstrip("/")
                fixed |= {f"{role}'s {name}": value for name, value in model.identity().items()}
        return fixed | scheduler.checker.identity()
