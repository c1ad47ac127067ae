"""Whether a solution is right, and which answers are equal."""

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
from jaxrm.solving.answers import Answers
from jaxrm.solving.check_pool import Processes, Threads, Verdict
from jaxrm.solving.equality import Form, are_equal, form_of, settled
from jaxrm.solving.problems import Problem
from jaxrm.solving.tree import Node
from jaxrm.storage.paths import with_home

logger = logging.getLogger(__name__)

_ENDS_IN_TIME = re.compile(r'\d:[0-5]\d[}"]')
"""It finds a time at the end of a box or of a text, in JSON."""

CheckChoice = str | Callable[[dict[str, Any], str], Any]


class Checker:
    def __init__(self, check: CheckChoice, timeout: float, answers: Answers) -> None:
        check = with_home(check) if isinstance(check, str) else check
        self._check, self._answers, self._pool = check, answers, _pool(check, timeout)
        self._timeout, self._compares_answers = timeout, check in ("", "exact", "math")

    def identity(self) -> dict[str, str]:
        """It changes with the checker's file, or with a function's code and constants."""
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
        said = f"The right answer at {formulas[0].where} is a formula"
        if not importlib.util.find_spec("math_verify"):
            raise UserError(
                f"{said}, and as text it differs from an equal one in other terms. Install "
                '"jaxrm[math]", or compare answers as text with --check exact.'
            )
        logger.info("%s, so --check is math.", said)
        self._check, self._pool = "math", _pool("math", self._timeout)

    def _truth(self, problem: Problem) -> Form:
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
            return form_of(self._answers.expected(reply_of(text(truth), opened=False)))
        except BadValue:
            raise UserError(
                f"{problem.where}: the right answer should be text or a number, but is "
                f"{brief(problem.truth)}. --check FILE.py:FUNCTION takes any."
            ) from None

    def was_misjudged(self, problem: Problem, lines: str) -> bool:
        """Return whether the first rules for answers may have given other `lines`.

        They knew no [THINK], told yes from Yes under `exact`, and divided times under `math`.
        """
        if any(mark in problem.opening.rendered.text + lines for mark in MISTRAL_MARKS):
            return True
        if not self._compares_answers:
            return False
        answers = [json.loads(line).get("answer") for line in lines.splitlines()]
        forms = [form_of(answer) for answer in answers if isinstance(answer, str)]
        forms += [] if problem.truth is None else [self._truth(problem)]
        if self._check != "math":
            return any(form.is_words for form in forms)
        return any(form.is_time for form in forms) or bool(_ENDS_IN_TIME.search(lines))

    def answer(self, problem: Problem, node: Node) -> str | None:
        return ", ".join(self._parts(problem, node)) or None

    def _parts(self, problem: Problem, node: Node) -> list[str]:
        """A record's own solution, which has no parent, did not follow the generation prompt."""
        prompt = problem.opening.rendered.text
        reply = reply_of(node.response, node.parent is not None and opens_reasoning(prompt))
        return self._answers.parts(reply) or self._answers.parts(reply + node.stop)

    def metadata(self, problem: Problem, nodes: Sequence[Node]) -> dict[str, int]:
        """How many of these solutions have no answer, and how many have one of several boxes."""
        if not self._compares_answers:
            return {}
        counts = [len(self._parts(problem, node)) for node in nodes]
        return {"unanswered": counts.count(0), "several": sum(count > 1 for count in counts)}

    def check(self, solutions: Sequence[tuple[Problem, Node]]) -> list[Verdict]:
        if self._pool and not self._compares_answers:
            return self._pool.map([[problem.record, node.response] for problem, node in solutions])
        problems = {problem.number: problem for problem, _ in solutions}
        truths = {number: self._truth(problem) for number, problem in problems.items()}
        pairs = []
        for problem, node in solutions:
            answer = self.answer(problem, node)
            pairs.append((truths[problem.number], form_of(answer)) if answer else None)
        found = self._equal([pair for pair in pairs if pair])
        return [found[pair] if pair else False for pair in pairs]

    def group(self, answers: Sequence[str]) -> tuple[list[Form], list[str]]:
        """For each, the first answer that it equals; and why any comparisons failed."""
        forms = [form_of(answer) for answer in answers]
        leaders: dict[Any, list[Form]] = collections.defaultdict(list)
        led_by, failures = {}, list[str]()
        for form in dict.fromkeys(forms):
            rivals = leaders[None if self._check == "math" else form.key]
            found = self._equal([(leader, form) for leader in rivals])
            failures += [verdict for verdict in found.values() if isinstance(verdict, str)]
            led_by[form] = next((leader for leader in rivals if found[leader, form] is True), form)
            if led_by[form] == form:
                rivals.append(form)
        return [led_by[form] for form in forms], failures

    def _equal(self, pairs: Sequence[tuple[Form, Form]]) -> dict[tuple[Form, Form], Verdict]:
        if not (self._pool and self._check == "math"):
            return {pair: are_equal(*pair) for pair in pairs}
        known = {pair: settled(*pair) for pair in pairs}
        unsure = [pair for pair, verdict in known.items() if verdict is None]
        verdicts = self._pool.map([[one.formula, other.formula] for one, other in unsure])
        found: dict[tuple[Form, Form], Verdict] = {pair: bool(known[pair]) for pair in known}
        return found | dict(zip(unsure, verdicts, strict=True))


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


def _constants(value: Any, depth: int = 8) -> Any:
    """What is fixed about a function: its code, and the numbers and texts that are bound to it."""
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
