"""This module extracts a solution's final answer, in time linear in the solution's length."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxrm.errors import UserError
from jaxrm.solving.equality import normalize

_BOX_OR_BRACE = re.compile(
    r"(?P<box>\\(?:boxed|fbox)(?![a-zA-Z])\s*+(?:\{(?!\s*+\})|(?P<bare>(?!\{)(?:(?!\\[)\]])[^\s$])+)))|\\.|[{}]"
)
_SENTENCE_END = re.compile(r"[.!?](?!\w)|\N{IDEOGRAPHIC FULL STOP}")
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}")

_TITLE = r"[* \t]*+(?:the )?(?:final )?answer(?: is)?\b[*: \t]*+"
_HASHES = re.compile(
    rf"(?:^[ \t]*+#{{1,6}}{_TITLE}(?![a-z])|(?<!#)####(?!#)(?:{_TITLE}(?![a-z]))?)"
    r"(?P<gap>(?:\s|\\\[|\$\$)*+)(?P<line>.*)",
    re.IGNORECASE | re.MULTILINE,
)
_FINAL_ANSWER = re.compile(
    rf"^[^\w\n]*+final answer[* \t]*+(?::|$)(?:\s|\\\[|\$\$)*+(?:{_TITLE})?[*\s]*+(?P<line>.+)",
    re.IGNORECASE | re.MULTILINE,
)
_NOT_BLANK = re.compile(r"\S")
_PROSE = re.compile(r"[*(]*+(?:[^\W\d_]{2,}+(?:[\s:*,.!?'-]|$)|[\d.]++[):]?[ *]++[A-Z][a-z])")
_TRAILING_PROSE = re.compile(
    r"(?<=[\d$])(?:\.\s|,? (?:and (?:that|so|we|this|it)|is|so|which|because|since)\b)"
)
_WORKED_SOLUTION = re.compile(r"\n|[a-zA-Z]:|(?<![\\a-zA-Z{])[a-zA-Z]{3}")


class _Span(NamedTuple):
    """This is an answer, with the place of its markup in the text."""

    start: int
    end: int
    answer: str


class AnswerExtractor:
    """This finds final answers, by a user's `pattern` or else by the usual markup."""

    def __init__(self, pattern: str = "") -> None:
        try:
            self._pattern = re.compile(pattern, re.MULTILINE) if pattern else None
        except re.error as error:
            raise UserError(f"--answer-pattern is no regular expression: {error}.") from None

    def parts(self, reply: str) -> list[str]:
        """Return the reply's answer as a list: empty, one text, or boxes that form one answer."""
        return self._by_pattern(reply) if self._pattern else _by_markup(reply)

    def expected(self, truth: str) -> str:
        r"""Return the right answer, which may be inside a worked solution, as GSM8K's are.

        A bare answer is kept whole, since a pattern such as \d+ would take 4 from 3/4.
        """
        matched = self._by_pattern(truth) if _WORKED_SOLUTION.search(truth.strip()) else []
        return ", ".join(matched or _by_markup(truth)) or truth.strip()

    def _by_pattern(self, text: str) -> list[str]:
        if not self._pattern:
            return []
        group = min(self._pattern.groups, 1)
        answers = [match[group].strip() for match in self._pattern.finditer(text) if match[group]]
        return [answer for answer in answers[-1:] if answer]


def _by_markup(text: str) -> list[str]:
    """Return the last box or what follows the last ####, whichever comes later.

    Prose after #### does not replace an earlier value. With neither, return what follows a line
    that starts with "Final answer", however that is marked up.
    """
    boxes, lines = _boxes(text), list(_after_hashes(text))
    if not (boxes or lines):
        lines = [
            _Span(*match.span(), match["line"].strip()) for match in _FINAL_ANSWER.finditer(text)
        ]
    values = [span for span in lines if not _is_sentence(span.answer)]
    if values or any(not _PROSE.match(box.answer) for box in boxes):
        lines = values
    if lines and (not boxes or lines[-1].start >= boxes[-1].end):
        return [_TRAILING_PROSE.split(lines[-1].answer, maxsplit=1)[0]]
    return _last_sentence(text, boxes)


def _is_sentence(line: str) -> bool:
    answer = _TRAILING_PROSE.split(line, maxsplit=1)[0]
    return bool(_PROSE.match(line)) or ("\\" not in answer and len(_WORD.findall(answer)) > 2)


def _boxes(text: str) -> list[_Span]:
    """Return the text's boxes. Of nested boxes, only the inner ones count.

    A box that is never closed has no answer. An empty box, as in an echo of the instructions, is
    skipped.
    """
    boxes: list[_Span] = []
    depth, content_start = 0, 0
    for match in _BOX_OR_BRACE.finditer(text):
        if match["box"]:
            if depth:
                boxes.pop()
            bare = (match["bare"] or "").rstrip(".,;")
            end = match.start("bare") + len(bare) if match["bare"] else len(text)
            boxes.append(_Span(match.start(), end, bare))
            depth = 0 if match["bare"] else 1
            content_start = match.end()
        elif depth and match[0] == "{":
            depth += 1
        elif depth and match[0] == "}":
            depth -= 1
            if not depth:
                answer = text[content_start : match.start()].strip()
                boxes[-1] = _Span(boxes[-1].start, match.end(), answer)
    return boxes


def _last_sentence(text: str, boxes: list[_Span]) -> list[str]:
    """Return the distinct answers in the boxes of the last sentence that has any.

    If the last box is never closed there is no answer, since the earlier ones were taken back.
    """
    if not boxes or not boxes[-1].answer:
        return []
    first = len(boxes) - 1
    while first and _continues_sentence(text[boxes[first - 1].end : boxes[first].start]):
        first -= 1
    answers = {}
    for answer in dict.fromkeys(box.answer for box in boxes[first:] if box.answer):
        form = normalize(answer)
        answers[form.value, form.unit, form.name] = answer
    return list(answers.values())


def _continues_sentence(gap: str) -> bool:
    """Return whether a sentence runs on through `gap`. Only a list runs over a line break."""
    if _SENTENCE_END.search(gap):
        return False
    if "\n" not in gap:
        return True
    words = set(_WORD.findall(gap))
    return words <= {"and", "or"} and (bool(words) or "," in gap)


def _after_hashes(text: str) -> Iterator[_Span]:
    """Yield what follows each #### that is no Markdown heading, and each "Final answer" heading."""
    for match in _HASHES.finditer(text):
        line = match["line"].strip()
        starts_line = text[max(match.start() - 1, 0) : match.start()] in ("", "\n")
        is_titled = "answer" in text[match.start() : match.start("gap")].lower()
        has_body = _NOT_BLANK.search(text, match.end())
        is_heading = starts_line and has_body and not is_titled and _PROSE.match(line)
        if line and not is_heading:
            yield _Span(match.start(), match.end(), line)
