"""How a model will read a text, so far as that changes its tokens and spans."""

import collections
import dataclasses
from typing import Literal

from jaxrm.data import forms
from jaxrm.data.config import SpecialTokens
from jaxrm.data.forms import Chat, Plain, Templated, Words
from jaxrm.data.score_spec import Ending
from jaxrm.data.tokenization.control_tokens import ControlTokens
from jaxrm.data.tokenization.settings import TokenizationSettings
from jaxrm.data.tokenization.template import TurnMarks

Turns = Literal["none", "response", "own", "all"]
"""Which of a chat's assistant turns get spans. The model's `own` are those of the response, or all
in a record that is one chat."""
Noticed = collections.Counter[str]
"""Counts of what a record's remarks will say."""
BRANCH_TOKENS_CUT = "branch_tokens_cut"
"""The remark that counts those of an example's cut tokens that were only in branches."""
SPACED_ANSWERS = "spaced_answers"
"""The remark of an example whose verdict is in words that start with a space."""

_NO_TURNS = (
    "A text in one piece does not say which words are the assistant's, so all would be trained. "
    "Give messages, or a prompt and a response"
)
_EVERY_TOKEN = (
    "A message has a mask or a weight, but every token would be trained. Pass "
    "--objective.assistant_only"
)
_FRACTION = "A message has a weight or a mask other than 0 or 1, but a turn is trained whole or not"
_NOT_OWN = "A message asks to be trained on, but only the assistant's turns are"


@dataclasses.dataclass(frozen=True)
class TokenizationMode:
    read_at: Literal["labels", "response", "end", "steps"] = "labels"
    """Training data is read where its labels are. Once trained, a language model is read over the
    response, and a head at the end or after each step."""
    ending: Ending = "whole"
    pad_id: int | None = None
    question: str = ""
    """These three are as in a `ScoreSpec`."""
    turns: Turns = "none"
    is_language_model: bool = False
    """Whether it trains to predict tokens. With no `turns`, those are all of a text's."""
    keeps_responses: bool = False
    """Whether a text to score is cut on the left, if a cut on the right leaves no response."""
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
    return Templated(earlier + mark + opened, reply.removeprefix(opened), is_open=text.is_open)


def disguised(
    text: Words, tokens: ControlTokens, mode: SpecialTokens, terminator: str
) -> tuple[Words, int]:
    """Return a text with the control tokens that `mode` keeps as text disguised, and their count.

    A plain prompt is the user's own markup, and so is a text that has none.
    """
    found: list[str] = []
    theirs, own = (tokens.of_template, tokens.ending_a_reply)
    if mode == "text":
        theirs = own = tokens.every
    if isinstance(text, Chat):
        turns = [
            tokens.disguise(turn, own if turn.role == "assistant" else theirs, found)
            for turn in text.messages
        ]
        schemas = tokens.disguise(text.arguments.get("tools"), theirs, found)
        if found:
            text = text.with_messages(turns)
            text.arguments = text.arguments | ({"tools": schemas} if schemas else {})
    elif text.prompt:
        said = text.response.removesuffix(terminator) if isinstance(text, Plain) else text.response
        body = tokens.disguise(said, own, found)
        text = dataclasses.replace(text, response=body + text.response[len(said) :])
    return text, len(found)


def unheeded(text: Words, mode: TokenizationMode) -> list[str]:
    """Return a sentence for each thing that a text says about its loss, and training would miss."""
    if not isinstance(text, Chat):
        is_whole = not text.prompt and (mode.is_language_model or isinstance(text, Templated))
        return [_NO_TURNS] if is_whole and mode.turns == "own" and not text.step_ends else []
    weights = {(t.role == "assistant", t.weight) for t in text.messages if t.weight is not None}
    if mode.turns == "none":
        return [_EVERY_TOKEN] if mode.is_language_model and any(w != 1 for _, w in weights) else []
    found = [_FRACTION] if any(is_own and w not in (0, 1) for is_own, w in weights) else []
    return found + [_NOT_OWN] * any(w != 0 and not is_own for is_own, w in weights)


def in_steps(
    text: Words,
    settings: TokenizationSettings,
    mode: TokenizationMode,
    terminator: str,
    noticed: Noticed,
) -> Words:
    """The text that its record would give with the parts of its response as `steps`."""
    if not isinstance(text, Chat) and not text.prompt:
        noticed["unmarked_responses"] += 1
        if "\n" in text.response.rstrip():
            first_line, rest = text.response.split("\n", 1)
            text = dataclasses.replace(text, prompt=first_line + "\n", response=rest)
        elif mode.from_elsewhere:
            return text
    if isinstance(text, Chat) and text.response == []:
        noticed["unmarked_responses"] += 1
        return text
    said = text.response if isinstance(text.response, str) else text.response[-1].content
    if isinstance(text, Plain):
        said = said.removesuffix(terminator)
        if settings.prompt_ends_line:
            text = dataclasses.replace(text, prompt=forms.ending_its_line(text.prompt))
    said, ends = forms.joined(_steps(said, settings), settings.step_separator)
    if isinstance(text.response, str):
        return dataclasses.replace(text, response=said, step_ends=ends)
    assert isinstance(text, Chat)
    response = [*text.response[:-1], text.response[-1].but(content=said)]
    return dataclasses.replace(text, response=response, step_ends=ends)


def _steps(said: str, settings: TokenizationSettings) -> list[str]:
    separator, other = settings.step_separator, settings.step_break
    if other and not (separator and separator in said):
        parts = said.split(other)
        return [part for part in parts if settings.blank_steps or part.strip()] or [""]
    if settings.blank_steps and separator:
        return said.split(separator)
    return forms.steps_of(said, separator)
