"""`label` and `search`, from opened models to lines, a few problems at a time."""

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
from jaxrm.solving.answers import Answers
from jaxrm.solving.checker import CheckChoice, Checker
from jaxrm.solving.journal import Done, Heading, Journal, journal_of, open_journal
from jaxrm.solving.problems import Problem, ProblemReader
from jaxrm.solving.rounds import Rounds, Task
from jaxrm.solving.settings import Labelling, Searching, SolveParams
from jaxrm.solving.tree import Judge, Method, Node
from jaxrm.solving.verifier import Verifier

logger = logging.getLogger(__name__)

Watcher = Callable[[int, int], None]
"""It gets the number of problems that are done, and of all."""

_FREE_TO_CHANGE: tuple[str, ...] = ("batch_size", "check_timeout", "output", "report")
_FREE_TO_CHANGE += ("skip_long_prompts", "keep_old_lines")
_BATCHES_AT_ONCE = 2
_PROBLEMS_DRAWN = 3
_SECONDS_BETWEEN_REWRITES = 60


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
    problems, totals = reader.read(records, settings.columns), summary.Totals(settings)
    with _checker(check, settings) as checker:
        checker.require_truths(problems)
        rounds = Rounds(policy, settings, separator, checker)
        solve = functools.partial(_labelled, rounds, settings)
        work = _Work(rounds, problems, solve, _label_heading, settings.samples, watcher)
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


def _label_heading(problem: Problem) -> dict[str, Any]:
    return problem.identity | problem.asked


def _labelled(rounds: Rounds, settings: Labelling, problems: Sequence[Problem]) -> Iterator[Done]:
    method = labels.METHODS[settings.method]
    tasks = [Task(p, method(p, settings)) for p in problems]
    rounds.run(tasks)
    for problem, task in zip(problems, tasks, strict=True):
        truth = {} if problem.truth is None else {"ground_truth": problem.truth}
        lines = [_label_heading(problem) | line | truth for line in task.result or ()]
        yield Done(lines, summary.notes_of([task]))


def search(
    policy: Policy,
    verifier: Verifier,
    records: Any,
    settings: Searching,
    check: CheckChoice,
    watcher: Watcher | None = None,
) -> Iterator[Done]:
    page = _report_path(settings)
    reader, totals = (
        ProblemReader(policy.tokenization, verifier.separator),
        summary.Totals(settings),
    )
    problems, figures, trees = reader.read(records, settings.columns), summary.Figures(), []
    verifier.check_endings(problems)
    checks = bool(check) or any(problem.truth is not None for problem in problems)
    with _checker(check, settings) as checker:
        checker.require_truths(problems if checks else ())
        rounds = Rounds(policy, settings, verifier.separator, checker, verifier)
        solve = functools.partial(_searched, rounds, settings, checks)
        work = _Work(rounds, problems, solve, _search_heading, settings.largest_budget, watcher)
        for done in totals.counted(problems, work.results(settings)):
            figures.add(done.lines)
            trees += done.notes["trees"]
            yield done
    totals.warn()
    totals.require_checks(checks)
    rows = figures.rows()
    for row in rows:
        logger.info("%s", summary.describe(row))
    if page:
        content = render_search(policy.name, verifier.name, rows, trees)
        # Results may have gone to that file since, by way of standard output.
        destination.write(destination.checked(settings.report, "--report"), content)


def _report_path(settings: Searching) -> Path | None:
    if not settings.report:
        return None
    if settings.output and "://" not in settings.report:
        report, output = (Path(name).expanduser() for name in (settings.report, settings.output))
        if report.resolve() in (output.resolve(), journal_of(output).resolve()):
            raise UserError("--report and --output name one file.")
    return destination.checked(settings.report, "--report")


def _search_heading(problem: Problem) -> dict[str, Any]:
    return {"id": problem.number} | problem.identity


def _searched(
    rounds: Rounds, settings: Searching, checks: bool, problems: Sequence[Problem]
) -> Iterator[Done]:
    def one(problem: Problem, method: str, samples: int) -> Method[tuple[Node, dict[str, Any]]]:
        width = settings.width or (3 if method == "mcts" else 4)
        pick = yield from searches.METHODS[method](Node(), samples, width)
        line = {"method": method, "samples": samples, "response": pick.response}
        line |= {"answer": rounds.checker.answer(problem, pick), "score": pick.score}
        if checks:
            (line["correct"],) = yield Judge([pick])
        if not pick.finished:
            line["cut"] = True
        if pick.tokens_cut:
            line["tokens_cut"] = pick.tokens_cut
        return pick, line

    tasks = [[Task(p, one(p, *run)) for run in settings.runs] for p in problems]
    rounds.run([task for own in tasks for task in own])
    for problem, own in zip(problems, tasks, strict=True):
        heading, lines, trees = _search_heading(problem) | problem.asked, [], []
        for task in (task for task in own if task.has_room):
            pick, line = task.result
            lines.append(heading | line | {"tokens": task.counts["tokens"]})
            if problem.number < _PROBLEMS_DRAWN and line["samples"] == settings.largest_budget:
                trees.append(summary.outline(problem, pick, line))
        yield Done(lines, summary.notes_of(own) | {"trees": trees})


def _checker(check: CheckChoice, settings: SolveParams) -> contextlib.closing[Checker]:
    answers = Answers(settings.answer_pattern)
    return contextlib.closing(Checker(check, settings.check_timeout, answers))


@dataclasses.dataclass(frozen=True)
class _Work:
    rounds: Rounds
    problems: Sequence[Problem]
    solve: Callable[[Sequence[Problem]], Iterator[Done]]
    heading: Heading
    samples: int
    """The most that a problem draws at once."""
    watcher: Watcher | None

    def results(self, settings: SolveParams) -> Iterator[Done]:
        """One for each problem, in order. Those that the output has are read from there."""
        output, keep_old = settings.output, settings.keep_old_lines
        if not output:
            yield from (done for _, done in self._solved(self.problems))
            return
        with open_journal(str(output)) as journal:
            notes = journal.resume(self._fixed(), self.problems, self.heading)
            if notes:
                logger.info("%s has %s of %s problems.", output, len(notes), len(self.problems))
            failed = {n for n, own in enumerate(notes) if summary.has_failed(own)}
            if failed:
                logger.info("%s of those came to nothing, and are tried again.", len(failed))
            if misjudged := self._misjudged(notes, journal) - failed:
                said = "%s of those were judged by rules that have been corrected, and are redone."
                logger.info(said, len(misjudged))
            again = sorted(failed | misjudged)
            if journal.is_old and (again or len(notes) < len(self.problems)) and not keep_old:
                raise UserError(
                    f"{output} was begun by an earlier jaxrm, which found answers and steps by "
                    "other rules, and left no way to tell whether a model has changed since. "
                    "Choose another --output, or add to this one with --keep-old-lines."
                )
            if again:
                self._try_again([self.problems[n] for n in again], journal)
            yield from journal.read()
            for problem, done in self._solved(self.problems[len(notes) :]):
                journal.add(problem, done)
                yield done

    def _misjudged(self, notes: Sequence[dict[str, Any]], journal: Journal) -> set[int]:
        """Return the numbers of the stored problems whose lines today's rules may change."""
        if all("rules" in own for own in notes):
            return set()
        return {
            problem.number
            for problem, done in zip(self.problems, journal.read(), strict=False)
            if "rules" not in done.notes and self.rounds.checker.was_misjudged(problem, done.text())
        }

    def _solved(self, problems: Sequence[Problem]) -> Iterator[tuple[Problem, Done]]:
        batch = self.rounds.sampling.total_batch_size(self.rounds.policy.devices)
        window = max(_BATCHES_AT_ONCE * batch // self.samples, 1)
        total, watch = len(self.problems), self.watcher or (lambda done, total: None)
        for first in range(0, len(problems), window):
            watch(total - len(problems) + first, total)
            some = problems[first : first + window]
            yield from zip(some, self.solve(some), strict=True)
        watch(total, total)

    def _try_again(self, problems: Sequence[Problem], journal: Journal) -> None:
        """Their lines go in their places, for which the whole file is written anew now and then."""
        results, written_at = dict[int, Done](), time.monotonic()
        for problem, done in dataclasses.replace(self, problems=problems)._solved(problems):
            results[problem.number] = done
            if problem is problems[-1] or time.monotonic() > written_at + _SECONDS_BETWEEN_REWRITES:
                journal.replace(results)
                results, written_at = {}, time.monotonic()

    def _fixed(self) -> dict[str, Any]:
        """What a resume may not change. A server may have moved, so its address is not among it."""
        rounds = self.rounds
        settings = dataclasses.asdict(rounds.sampling)
        found = {name: value for name, value in settings.items() if name not in _FREE_TO_CHANGE}
        if isinstance(rounds.sampling, Searching):
            methods, budgets = zip(*rounds.sampling.runs, strict=True)
            found["end_unfinished"] = bool(rounds.sampling.end_unfinished)
            found["method"], found["samples"] = [*dict.fromkeys(methods)], [*dict.fromkeys(budgets)]
        tokenization = rounds.policy.tokenization
        found["as_chat"] = bool(tokenization and tokenization.settings.as_chat)
        found["step_separator"] = rounds.separator
        for role, model in (("policy", rounds.policy), ("verifier", rounds.verifier)):
            found[role] = model and ("a server" if is_url(model.name) else model.name.rstrip("/"))
            if model:
                found |= {f"{role}'s {name}": value for name, value in model.identity().items()}
        return found | rounds.checker.identity()
