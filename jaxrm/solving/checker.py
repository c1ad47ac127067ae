"""The checker decides whether a solution is right, and which answers are equal."""

import collections
import functools
import hashlib
import importlib.util
import json
import logging
import re
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxrm.data.record import BadValue, brief, text, unpacked
from jaxrm.data.tokenization.reasoning import MISTRAL_MARKS, opens_reasoning, reply_of
from jaxrm.errors import UserError
from jaxrm.solving.answers import AnswerExtractor
from jaxrm.solving.check_pool import ProcessPool, ThreadRunner, Verdict
from jaxrm.solving.equality import NormalizedAnswer, are_equal, equal_without_algebra, normalize
from jaxrm.solving.problems import Problem
from jaxrm.solving.tree import Node
from jaxrm.storage.paths import with_home

logger = logging.getLogger(__name__)

_ENDS_IN_TIME = re.compile(r'\d:[0-5]\d[}"]')
"""A time of day at the end of a box or of a JSON string."""

CheckChoice = str | Callable[[dict[str, Any], str], Any]


class Checker:
    """This checks solutions against the right answer, or with a user's function."""

    def __init__(self, check: CheckChoice, timeout: float, extractor: AnswerExtractor) -> None:
        check = with_home(check) if isinstance(check, str) else check
        self._check, self._extractor, self._timeout = check, extractor, timeout
        self._pool = _pool(check, timeout)
        self._compares_answers = check in ("", "exact", "math")

    def identity(self) -> dict[str, str]:
        """Return a fingerprint of the checker's file, or of its function's code and constants."""
        if callable(self._check):
            name = getattr(self._check, "__qualname__", type(self._check).__name__)
            code = hashlib.sha256(repr(_constants(self._check)).encode()).hexdigest()
            return {"check": name, "checking_function": code[:16]}
        if self._compares_answers:
            return {"check": self._check or "exact"}
        file, _, function = self._check.rpartition(":")
        return {"check": f"{function} {hashlib.sha256(Path(file).read_bytes()).hexdigest()}"}

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def require_truths(self, problems: Sequence[Problem]) -> None:
        """Check that each problem has a right answer. A formula makes `math` the default."""
        if not self._compares_answers:
            return
        formulas = [problem for problem in problems if self._truth(problem).is_formula]
        if not formulas or self._check:
            return
        reason = f"The right answer at {formulas[0].where} is a formula"
        if not importlib.util.find_spec("math_verify"):
            raise UserError(
                f"{reason}, and as text it differs from an equal one in other terms. Install "
                '"jaxrm[math]", or compare answers as text with --check exact.'
            )
        logger.info("%s, so --check is math.", reason)
        self._check, self._pool = "math", _pool("math", self._timeout)

    def _truth(self, problem: Problem) -> NormalizedAnswer:
        """Return the problem's right answer, normalized."""
        if problem.truth is None:
            raise UserError(
                f"{problem.where}: there is no right answer: expected answer or ground_truth."
            )
        truth, listed = problem.truth, unpacked(problem.truth)
        # A table spells a list of one as ['27'], while the text [27] may be meant as it stands.
        is_one = isinstance(listed, list) and len(listed) == 1
        if is_one and (isinstance(truth, list) or isinstance(listed[0], str)):
            truth = listed[0]
        try:
            return normalize(self._extractor.expected(reply_of(text(truth), opened=False)))
        except BadValue:
            raise UserError(
                f"{problem.where}: the right answer should be text or a number, but is "
                f"{brief(problem.truth)}. --check FILE.py:FUNCTION takes any."
            ) from None

    def was_misjudged(self, problem: Problem, lines: str) -> bool:
        """Return whether version 1 of the answer rules may have given wrong `lines`.

        It did not know [THINK], told yes from Yes under `exact`, and divided times under `math`.
        """
        if any(mark in problem.open_prompt.rendered.text + lines for mark in MISTRAL_MARKS):
            return True
        if not self._compares_answers:
            return False
        answers = [json.loads(line).get("answer") for line in lines.splitlines()]
        forms = [normalize(answer) for answer in answers if isinstance(answer, str)]
        forms += [] if problem.truth is None else [self._truth(problem)]
        if self._check != "math":
            return any(form.is_words for form in forms)
        return any(form.is_time for form in forms) or bool(_ENDS_IN_TIME.search(lines))

    def answer(self, problem: Problem, node: Node) -> str | None:
        """Return the node's final answer, or None if it has none."""
        return ", ".join(self._parts(problem, node)) or None

    def _parts(self, problem: Problem, node: Node) -> list[str]:
        """Return the parts of the node's answer.

        A record's own solution has no parent. It did not follow the generation prompt, so it never
        starts inside reasoning that the prompt opened.
        """
        prompt = problem.open_prompt.rendered.text
        reply = reply_of(node.response, node.parent is not None and opens_reasoning(prompt))
        return self._extractor.parts(reply) or self._extractor.parts(reply + node.stop)

    def answer_counts(self, problem: Problem, nodes: Sequence[Node]) -> dict[str, int]:
        """Count the solutions that have no answer, and those whose answer is several boxes."""
        if not self._compares_answers:
            return {}
        counts = [len(self._parts(problem, node)) for node in nodes]
        return {"unanswered": counts.count(0), "several": sum(count > 1 for count in counts)}

    def check(self, solutions: Sequence[tuple[Problem, Node]]) -> list[Verdict]:
        """Return a verdict for each solution."""
        if self._pool and not self._compares_answers:
            return self._pool.map([[problem.record, node.response] for problem, node in solutions])
        problems = {problem.number: problem for problem, _ in solutions}
        truths = {number: self._truth(problem) for number, problem in problems.items()}
        pairs = []
        for problem, node in solutions:
            answer = self.answer(problem, node)
            pairs.append((truths[problem.number], normalize(answer)) if answer else None)
        verdicts = self._equal([pair for pair in pairs if pair])
        return [verdicts[pair] if pair else False for pair in pairs]

    def group(self, answers: Sequence[str]) -> tuple[list[NormalizedAnswer], list[str]]:
        """Return the first answer that each answer equals, and why any comparisons failed."""
        forms = [normalize(answer) for answer in answers]
        leaders: dict[Any, list[NormalizedAnswer]] = collections.defaultdict(list)
        leader_of = {}
        failures: list[str] = []
        for form in dict.fromkeys(forms):
            rivals = leaders[None if self._check == "math" else form.key]
            verdicts = self._equal([(leader, form) for leader in rivals])
            failures += [verdict for verdict in verdicts.values() if isinstance(verdict, str)]
            leader_of[form] = next(
                (leader for leader in rivals if verdicts[leader, form] is True), form
            )
            if leader_of[form] == form:
                rivals.append(form)
        return [leader_of[form] for form in forms], failures

    def _equal(
        self, pairs: Sequence[tuple[NormalizedAnswer, NormalizedAnswer]]
    ) -> dict[tuple[NormalizedAnswer, NormalizedAnswer], Verdict]:
        """Compare pairs of answers. Only those that need algebra go to math-verify."""
        if not (self._pool and self._check == "math"):
            return {pair: are_equal(*pair) for pair in pairs}
        known = {pair: equal_without_algebra(*pair) for pair in pairs}
        unsure = [pair for pair, verdict in known.items() if verdict is None]
        verdicts = self._pool.map([[first.formula, second.formula] for first, second in unsure])
        decided: dict[tuple[NormalizedAnswer, NormalizedAnswer], Verdict] = {
            pair: bool(known[pair]) for pair in known
        }
        return decided | dict(zip(unsure, verdicts, strict=True))


def _pool(check: CheckChoice, timeout: float) -> ProcessPool | ThreadRunner | None:
    if callable(check):
        return ThreadRunner(check, timeout)
    if check in ("", "exact"):
        return None
    file = str(check).rpartition(":")[0]
    if check == "math" and not importlib.util.find_spec("math_verify"):
        raise UserError('--check math needs math-verify: pip install "jaxrm[math]".')
    if check != "math" and not file.endswith(".py"):
        raise UserError(f"--check should be exact, math or FILE.py:FUNCTION, not {check!r}.")
    if check != "math" and not Path(file).is_file():
        raise UserError(f"--check names {file}, and there is no such file.")
    return ProcessPool(check, timeout)


def _constants(value: Any, depth: int = 8) -> Any:
    """Return what is fixed about a function: its code, and the numbers and texts bound to it."""
    parts: Sequence[Any]
    if isinstance(value, str | bytes | int | float) or not depth:
        return value if depth else None
    if isinstance(value, tuple):
        parts = value
    elif isinstance(value, frozenset):
        parts = sorted(value, key=repr)
    elif isinstance(value, types.CodeType):
        parts = value.co_code, value.co_names, value.co_consts
    elif isinstance(value, types.FunctionType):
        bound = [cell.cell_contents for cell in value.__closure__ or ()]
        parts = value.__code__, value.__defaults__, *(value.__kwdefaults__ or {}).items(), *bound
    elif isinstance(value, types.MethodType):
        parts = [value.__func__]
    elif isinstance(value, functools.partial):
        parts = value.func, value.args, *value.keywords.items()
    else:
        parts = [type(value).__call__] if callable(value) else []
    return [_constants(part, depth - 1) for part in parts]
