"""A response's final answer, and the form in which answers are compared."""

import contextlib
import re
from fractions import Fraction

from jaxrm.errors import UserError

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_AFTER_HASHES = re.compile(r"(?<!#)####(?!#)\s*(.*)")
_WRAPPED = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")
_DECORATION = re.compile(r"\\?\$|\\[()!,; ]|\\left\b|\\right\b|^\*\*|\*\*$")
_FRACTION = re.compile(r"(-?)\\frac\{(-?\d+)\}\{(\d+)\}")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+|\d+/\d+)([eE][+-]?\d{1,3})?")

Form = Fraction | str


class Answers:
    def __init__(self, pattern: str = "") -> None:
        try:
            self._pattern = re.compile(pattern, re.MULTILINE) if pattern else None
        except re.error as error:
            raise UserError(f"--answer-pattern is no regular expression: {error}.") from None

    def of(self, response: str) -> str | None:
        return (self._matched(response) if self._pattern else _marked(response)) or None

    def expected(self, truth: str) -> str:
        """The right answer may be given within a worked solution, as GSM8K's are."""
        return _marked(truth) or truth.strip()

    def _matched(self, text: str) -> str:
        assert self._pattern is not None
        found = (m[min(self._pattern.groups, 1)] or "" for m in self._pattern.finditer(text))
        return [text.strip() for text in ("", *filter(None, found))][-1]


def _marked(text: str) -> str:
    """A last box that is never closed is no answer, since an earlier one was taken back."""
    if not (boxes := list(_BOX.finditer(text))):
        return ["", *_AFTER_HASHES.findall(text)][-1].strip()
    depth, start = 1, boxes[-1].end()
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start : brace.start()].strip()
    return ""


def normal_form(answer: str) -> Form:
    r"""The value of a number, as of $1,000.00 or \frac{1}{2}; else the text in even spacing."""
    text = _WRAPPED.sub(r"\1", re.sub(r"\\[dt]frac", r"\\frac", answer.strip().removesuffix(".")))
    text = _DECORATION.sub("", text).replace("{,}", ",").replace("\N{MINUS SIGN}", "-")
    text = re.sub(r" ?([^\w ]) ?", r"\1", " ".join(text.split())).removesuffix(".")
    if _THOUSANDS.fullmatch(text) and ", " not in answer:
        text = text.replace(",", "")
    with contextlib.suppress(ValueError, ZeroDivisionError):
        if fraction := _FRACTION.fullmatch(text):
            return Fraction(int(fraction[2]), int(fraction[3])) * (-1 if fraction[1] else 1)
        if _NUMBER.fullmatch(text):
            return Fraction(text)
    return text
