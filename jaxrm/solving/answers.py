"""Where a solution gives its final answer. The time taken is linear in the solution's length."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxrm.errors import UserError
from jaxrm.solving.equality import form_of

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
_AFTERWORD = re.compile(
    r"(?<=[\d$])(?:\.\s|,? (?:and (?:that|so|we|this|it)|is|so|which|because|since)\b)"
)
_WORKED = re.compile(r"\n|[a-zA-Z]:|(?<![\\a-zA-Z{])[a-zA-Z]{3}")


class _Mark(NamedTuple):
    start: int
    end: int
    answer: str


class Answers:
    def __init__(self, pattern: str = "") -> None:
        try:
            self._pattern = re.compile(pattern, re.MULTILINE) if pattern else None
        except re.error as error:
            raise UserError(f"--answer-pattern is no regular expression: {error}.") from None

    def parts(self, reply: str) -> list[str]:
        """None, one, or the several boxes that are one answer together."""
        return self._matched(reply) if self._pattern else _marked(reply)

    def expected(self, truth: str) -> str:
        r"""The right answer may be given within a worked solution, as GSM8K's are.

        A bare one is kept whole, since a pattern such as \d+ would take 4 from 3/4.
        """
        matched = self._matched(truth) if _WORKED.search(truth.strip()) else []
        return ", ".join(matched or _marked(truth)) or truth.strip()

    def _matched(self, text: str) -> list[str]:
        if not self._pattern:
            return []
        group = min(self._pattern.groups, 1)
        found = [match[group].strip() for match in self._pattern.finditer(text) if match[group]]
        return [answer for answer in found[-1:] if answer]


def _marked(text: str) -> list[str]:
    """The later of the last box and the last ####. Words after #### don't undo a value.

    With neither, it is what follows a line that starts "Final answer", however that is marked up.
    """
    boxes, lines = _boxes(text), list(_after_hashes(text))
    if not (boxes or lines):
        lines = [
            _Mark(*found.span(), found["line"].strip()) for found in _FINAL_ANSWER.finditer(text)
        ]
    values = [mark for mark in lines if not _is_sentence(mark.answer)]
    if values or any(not _PROSE.match(box.answer) for box in boxes):
        lines = values
    if lines and (not boxes or lines[-1].start >= boxes[-1].end):
        return [_AFTERWORD.split(lines[-1].answer, maxsplit=1)[0]]
    return _last_sentence(text, boxes)


def _is_sentence(line: str) -> bool:
    said = _AFTERWORD.split(line, maxsplit=1)[0]
    return bool(_PROSE.match(line)) or ("\\" not in said and len(_WORD.findall(said)) > 2)


def _boxes(text: str) -> list[_Mark]:
    """Of boxes within boxes, the inner ones. One that is never closed has no answer.

    An empty one, as in an echo of the instructions, is none.
    """
    boxes: list[_Mark] = []
    depth, content = 0, 0
    for found in _BOX_OR_BRACE.finditer(text):
        if found["box"]:
            if depth:
                boxes.pop()
            bare = (found["bare"] or "").rstrip(".,;")
            end = found.start("bare") + len(bare) if found["bare"] else len(text)
            boxes.append(_Mark(found.start(), end, bare))
            depth, content = (0 if found["bare"] else 1), found.end()
        elif depth and found[0] == "{":
            depth += 1
        elif depth and found[0] == "}":
            depth -= 1
            if not depth:
                answer = text[content : found.start()].strip()
                boxes[-1] = _Mark(boxes[-1].start, found.end(), answer)
    return boxes


def _last_sentence(text: str, boxes: list[_Mark]) -> list[str]:
    """Its different boxes. A last one that is open gives none: the earlier were taken back."""
    if not boxes or not boxes[-1].answer:
        return []
    first = len(boxes) - 1
    while first and _joins(text[boxes[first - 1].end : boxes[first].start]):
        first -= 1
    answers = {}
    for answer in dict.fromkeys(box.answer for box in boxes[first:] if box.answer):
        form = form_of(answer)
        answers[form.value, form.unit, form.name] = answer
    return list(answers.values())


def _joins(gap: str) -> bool:
    """Whether a sentence goes on through this. Only a list goes on over a line break."""
    if _SENTENCE_END.search(gap):
        return False
    if "\n" not in gap:
        return True
    words = set(_WORD.findall(gap))
    return words <= {"and", "or"} and (bool(words) or "," in gap)


def _after_hashes(text: str) -> Iterator[_Mark]:
    """What follows each #### that is no Markdown heading, and each heading "Final answer"."""
    for found in _HASHES.finditer(text):
        line = found["line"].strip()
        starts_line = text[max(found.start() - 1, 0) : found.start()] in ("", "\n")
        is_titled = "answer" in text[found.start() : found.start("gap")].lower()
        has_body = _NOT_BLANK.search(text, found.end())
        is_heading = starts_line and has_body and not is_titled and _PROSE.match(line)
        if line and not is_heading:
            yield _Mark(found.start(), found.end(), line)
