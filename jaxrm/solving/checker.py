"""Whether a solution is right, and which answers are equal."""

import hashlib
import importlib.util
import itertools
from collections.abc import Callable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from jaxrm.data.record import BadValue, brief, text
from jaxrm.errors import UserError
from jaxrm.solving.answers import Answers, Form, normal_form
from jaxrm.solving.check_pool import Processes, Threads, Verdict
from jaxrm.solving.problems import Problem

CheckChoice = str | Callable[[dict[str, Any], str], Any]


class Checker:
    def __init__(self, check: CheckChoice, timeout: float, answers: Answers) -> None:
        self.answers, self.needs_answers = answers, check in ("", "exact", "math")
        self._is_math, self._pool = check == "math", _pool(check, timeout)
        self.identity = str(getattr(check, "__qualname__", check or "exact"))
        """It changes with the checker's file."""
        if isinstance(check, str) and not self.needs_answers:
            file, _, function = check.rpartition(":")
            self.identity = f"{function} {hashlib.sha256(Path(file).read_bytes()).hexdigest()}"

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def require_truths(self, problems: Sequence[Problem]) -> None:
        for problem in problems if self.needs_answers else ():
            if problem.truth is None:
                raise UserError(
                    f"{problem.where}: there is no right answer: expected answer or ground_truth."
                )
            try:
                text(problem.truth)
            except BadValue:
                raise UserError(
                    f"{problem.where}: the right answer should be text or a number, but is "
                    f"{brief(problem.truth)}. --check FILE.py:FUNCTION takes any."
                ) from None

    def check(self, solutions: Sequence[tuple[Problem, str]]) -> list[Verdict]:
        if self._pool and not self.needs_answers:
            return self._pool.map([[problem.record, response] for problem, response in solutions])
        truths = (self.answers.expected(text(problem.truth)) for problem, _ in solutions)
        pairs = list(zip(truths, (self.answers.of(s) for _, s in solutions), strict=True))
        found = self._equal([(truth, answer) for truth, answer in pairs if answer])
        return [found[truth, answer] if answer else False for truth, answer in pairs]

    def group(self, answers: Sequence[str]) -> tuple[list[Form], list[str]]:
        """For each, a key that equal values share; and why any comparisons failed."""
        firsts = {normal_form(answer): answer for answer in reversed(answers)}
        leaders: list[str] = []
        keys, failures = {}, list[str]()
        for form, answer in firsts.items():
            found = self._equal([(leader, answer) for leader in leaders]) if self._is_math else {}
            failures += [verdict for verdict in found.values() if isinstance(verdict, str)]
            equals = (leader for (leader, _), verdict in found.items() if verdict is True)
            keys[form] = normal_form(leader := next(equals, answer))
            leaders += [answer] * (leader == answer)
        return [keys[normal_form(answer)] for answer in answers], failures

    def _equal(self, pairs: Sequence[tuple[str, str]]) -> dict[tuple[str, str], Verdict]:
        forms = {answer: normal_form(answer) for answer in itertools.chain(*pairs)}
        found: dict[tuple[str, str], Verdict] = {(a, b): forms[a] == forms[b] for a, b in pairs}

        def is_whole(answer: str) -> bool:
            return isinstance(form := forms[answer], Fraction) and form.denominator == 1

        if self._pool and self._is_math:
            unsure = [pair for pair in found if not (found[pair] or all(map(is_whole, pair)))]
            found |= zip(unsure, self._pool.map([list(pair) for pair in unsure]), strict=True)
        return found


def _pool(check: CheckChoice, timeout: float) -> Processes | Threads | None:
    if callable(check):
        return Threads(check, timeout)
    if check in ("", "exact"):
        return None
    file = str(check).rpartition(":")[0]
    if check == "math" and not importlib.util.find_spec("math_verify"):
        raise UserError('--check math needs math-verify: pip install "jaxrm[math]".')
    if check != "math" and not file.endswith(".py"):
        raise UserError(f"--check should be exact, math or FILE.py:FUNCTION, not {check!r}.")
    if check != "math" and not Path(file).is_file():
        raise UserError(f"--check names {file}, and there is no such file.")
    return Processes(check, timeout)
