"""A question is what a judge is asked about a text. It is answered by one of a few options.

A trained judge has learnt the words in this module, so changing them needs a new revision.
"""

import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

MAX_QUESTIONS = 1024
"""The most questions and criteria that a record may have together."""
MAX_ANSWERS = 65_536
"""The most that a record's texts may be asked together."""
MAX_CHOICES = 255
MAX_LEVELS = 10
"""These two limits are also those of the System One API."""

QuestionType = Literal["noul", "choice", "score", "criterion", "pair", "verdict"]
"""
- `noul`, `choice` and `score` are the System One API's: yes or no, one of some names, or a level.
- `criterion`: whether a rubric's criterion is met.
- `pair`: whether the first or the second of two responses is the better.
- `verdict`: the model's own question, with which the text ends already.
"""
NAMED_TYPES = ("noul", "choice", "score")
USUAL_WORDS = ("No", "Yes")

CRITERION = "Does {what} meet this criterion? Answer {yes} or {no}.\n\nCriterion: {criterion}"
"""The criterion comes last, so that a rubric's branches share the other words."""
JUDGED_PART = {True: "the last response", False: "the text above"}
"""What a criterion is about, by whether the text ends with a reply."""


class Question(NamedTuple):
    """This is a question as a record gives it, with its label for one text."""

    type: QuestionType
    name: str = ""
    """The question's key in `questions`, or the text of a criterion."""
    instructions: Any = None
    """Any JSON for the API's types, and for the others the whole turn that asks the question."""
    criteria: Any = None
    """As in the API: descriptions of true and false, of each choice by its name, or of levels."""
    points: float = 0.0
    targets: Sequence[float] = ()
    """The label, as a probability for each option. It is empty if the label is missing."""

    @property
    def option_count(self) -> int:
        return len(self.criteria) if self.type in ("choice", "score") else 2

    def wording(self, labels: Sequence[str]) -> str:
        """Return the user's turn that asks this question, given a label for each option."""
        if self.type not in NAMED_TYPES:
            return self.instructions.strip()
        return word_question(self._asdict(), labels)


VERDICT = Question("verdict")


def as_text(value: Any) -> str:
    """Return a text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


# An export's card holds the source of this function and of `as_text`.
def word_question(question: dict[str, Any], labels: Sequence[str]) -> str:
    """Return the user's turn for a question in the System One API's form."""
    criteria = question.get("criteria") or {}
    if question["type"] == "noul":
        sides = ((labels[1], criteria.get("true")), (labels[0], criteria.get("false")))
        options = [f"{label}: {as_text(text)}" for label, text in sides if text]
        request = f"Answer {labels[1]} or {labels[0]}."
    elif question["type"] == "choice":
        names = [f"{name}: {as_text(text)}" if text else name for name, text in criteria.items()]
        options = [f"{label}. {name}" for label, name in zip(labels, names, strict=True)]
        request = "Answer with the label of one option."
    else:
        options = [f"{level}. {as_text(text)}" for level, text in enumerate(criteria)]
        request = f"Answer with a number from 0 to {len(criteria) - 1}."
    # An option's further lines are indented, so that none looks like another option.
    options = ["\n   ".join(option.splitlines()) for option in options]
    return "\n".join([as_text(question.get("instructions") or ""), *options, request]).strip()
