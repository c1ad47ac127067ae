"""How a model will read a text, so far as that changes its tokens and spans."""

import collections
import dataclasses
from typing import Literal

from jaxrm.data import forms
from jaxrm.data.account import Ending
from jaxrm.data.forms import Chat, Plain, Templated, Words
from jaxrm.data.tokenization.control_tokens import ControlTokens
from jaxrm.data.tokenization.settings import TokenizationSettings
from jaxrm.data.tokenization.template import TurnMarks

SpecialTokens = Literal["parse", "text"]
Turns = Literal["none", "response", "own", "all"]
"""Which of a chat's assistant turns get spans. The model's `own` are those of the response, or all
in a record that is one chat."""
Noticed = collections.Counter[str]
"""Counts of what a record's remarks will say."""


@dataclasses.dataclass(frozen=True)
class Use:
    read_at: Literal["labels", "response", "end", "steps"] = "labels"
    """Training data is read where its labels are. Once trained, a language model is read over the
    response, and a head at the end or after each step."""
    ending: Ending = "whole"
    pad_id: int | None = None
    question: str = ""
    """These three are as in a `ScoreAccount`."""
    turns: Turns = "none"
    special_tokens: SpecialTokens = "parse"
    from_elsewhere: bool = False
    expects_chats: bool = False

    @property
    def is_training(self) -> bool:
        return self.read_at == "labels"

    def first_turn(self, text: Chat) -> int:
        """The message from which on the assistant's turns get spans."""
        if self.turns == "all":
            return 0
        if text.first_own is None or (self.turns == "response" and text.response):
            return len(text.prompt)
        return text.first_own


def parted(text: Words, marks: TurnMarks) -> Words:
    """A chat that a client has rendered as one text gets its last reply for a response."""
    if not isinstance(text, Templated) or text.prompt or not marks.before_reply:
        return text
    earlier, mark, reply = text.response.rpartition(marks.before_reply)
    opened = marks.thinking if reply.startswith(marks.thinking) else ""
    return Templated(earlier + mark + opened, reply.removeprefix(opened))


def disguised(text: Words, tokens: ControlTokens, terminator: str) -> tuple[Words, int]:
    """And how many control tokens it spells. A plain prompt is the user's own markup, and so is
    a text that has none."""
    if isinstance(text, Chat):
        (prompt, response), count = tokens.disguise([text.prompt, text.response])
        return dataclasses.replace(text, prompt=prompt, response=response), count
    if not text.prompt:
        return text, 0
    said = text.response.removesuffix(terminator) if isinstance(text, Plain) else text.response
    body, count = tokens.disguise(said)
    return dataclasses.replace(text, response=body + text.response[len(said) :]), count


def in_steps(
    text: Words, settings: TokenizationSettings, use: Use, terminator: str, noticed: Noticed
) -> Words:
    """The text that its record would give with the parts of its response as `steps`."""
    if not isinstance(text, Chat) and not text.prompt:
        noticed["unmarked_responses"] += 1
        if "\n" in text.response.rstrip():
            first_line, rest = text.response.split("\n", 1)
            text = dataclasses.replace(text, prompt=first_line + "\n", response=rest)
        elif use.from_elsewhere:
            return text
    if isinstance(text, Chat) and text.response == []:
        noticed["unmarked_responses"] += 1
        return text
    said = text.response if isinstance(text.response, str) else text.response[-1]["content"]
    if isinstance(text, Plain):
        said = said.removesuffix(terminator)
        if settings.prompt_ends_line:
            text = dataclasses.replace(text, prompt=forms.ending_its_line(text.prompt))
    said, ends = forms.joined(_steps(said, settings), settings.step_separator)
    if isinstance(text.response, str):
        return dataclasses.replace(text, response=said, step_ends=ends)
    assert isinstance(text, Chat)
    response = [*text.response[:-1], text.response[-1] | {"content": said}]
    return dataclasses.replace(text, response=response, step_ends=ends)


def _steps(said: str, settings: TokenizationSettings) -> list[str]:
    separator, other = settings.step_separator, settings.step_break
    if other and not (separator and separator in said):
        parts = said.split(other)
        return [part for part in parts if settings.blank_steps or part.strip()] or [""]
    if settings.blank_steps and separator:
        return said.split(separator)
    return forms.steps_of(said, separator)
