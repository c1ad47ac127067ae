"""The forms that a text has before it is rendered: plain, a chat, already rendered, or ids."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrm.data.example import Bools, Ints
from jaxrm.data.message import Content, Messages, as_turns
from jaxrm.data.question import Question

Label = float | None
"""A label, or None where it is not known."""


@dataclasses.dataclass(kw_only=True)
class RawText:
    """This base class holds what a record says about a text, whatever the text's form.

    Its fields take no part in `==`, so two texts are equal if their content is.
    """

    labels: Sequence[Label] = dataclasses.field(default=(), compare=False)
    step_labels: Sequence[Label] = dataclasses.field(default=(), compare=False)
    turn_labels: Sequence[Label] = dataclasses.field(default=(), compare=False)
    """The labels of the assistant's turns. The last label belongs to the last turn."""
    old_values: Sequence[float] = dataclasses.field(default=(), compare=False)
    rank: int = dataclasses.field(default=0, compare=False)
    in_one_piece: bool = dataclasses.field(default=False, compare=False)
    """Whether it came as one string or one chat, so the layout guessed where its prompt ends."""
    questions: Sequence[Question] = dataclasses.field(default=(), compare=False)
    """What a judge is asked about it."""
    columns: Mapping[str, str] | None = dataclasses.field(default=None, compare=False)
    """The texts of the record's columns that a verdict's prompt names."""

    @property
    def annotations(self) -> dict[str, Any]:
        """Return the fields of this base class, to pass to the same text in another form."""
        return {name: getattr(self, name) for name in RawText.__dataclass_fields__}


@dataclasses.dataclass
class Plain(RawText):
    """A plain text gets the prefix and the terminator. With no prompt, it is all response."""

    prompt: str
    response: str
    step_ends: Sequence[int] = ()
    """The end of each step, in characters from the start of the response."""
    finished: bool = True
    """Whether it gets an ending. An unfinished text is left open for a model to continue."""


@dataclasses.dataclass
class Templated(RawText):
    """This is a chat that the template has rendered already, less the ending of its last turn."""

    prompt: str
    response: str
    step_ends: Sequence[int] = ()
    finished: bool = True
    is_open: bool = False
    """Whether the record had no ending either, and so stopped inside a turn."""


@dataclasses.dataclass
class Chat(RawText):
    """A chat is a list of messages for the chat template to render."""

    prompt: Messages
    response: Content
    """The text of one reply, or a list of turns. Any steps are in the last turn."""
    step_ends: Sequence[int] = ()
    finished: bool = True
    arguments: dict[str, object] = dataclasses.field(default_factory=dict)
    """Keyword arguments for the chat template, such as `tools`."""
    first_own: int | None = None
    """The index from which assistant turns are the model's own. By default, the response's."""

    @property
    def messages(self) -> Messages:
        return self.prompt + as_turns(self.response, "assistant")

    @property
    def task(self) -> int:
        """Return the index of the first user's turn, or 0 if there is none."""
        return next((n for n, turn in enumerate(self.messages) if turn.role == "user"), 0)

    def droppable(self, keep_response: bool) -> list[int]:
        """Return the indices of the assistant's turns after the task.

        The chat stays valid if all messages from one of these up to another are dropped.
        """
        turns = self.messages
        stop = min(len(self.prompt) + 1, len(turns)) if keep_response else len(turns)
        return [number for number in range(self.task, stop) if turns[number].role == "assistant"]

    def with_messages(self, turns: Messages) -> "Chat":
        """Return this chat with other messages, one for each of its own."""
        asked = len(self.prompt)
        response = turns[-1].content if isinstance(self.response, str) else turns[asked:]
        return dataclasses.replace(self, prompt=turns[:asked], response=response)

    def without(self, start: int, stop: int) -> "Chat":
        """Return this chat without its messages from `start` to `stop`."""

        def moved(place: int) -> int:
            return place - (min(max(place, start), stop) - start)

        left = self.messages[:start] + self.messages[stop:]
        asked = moved(len(self.prompt))
        return dataclasses.replace(
            self,
            prompt=left[:asked],
            response=self.response if isinstance(self.response, str) else left[asked:],
            first_own=None if self.first_own is None else moved(self.first_own),
        )


@dataclasses.dataclass
class Ids(RawText):
    """This text came as token ids, which are used as they are."""

    prompt: Ints
    response: Ints
    written: Bools | None = None
    """Which tokens of the response the model wrote, if not all."""
    step_ends: Sequence[int] = ()
    """The index of each step's last token, counted from the prompt's first."""


TextForm = Plain | Templated | Chat
Form = TextForm | Ids


def raw_text(prompt: Content, response: Content, **fields: Any) -> Plain | Chat:
    """Return a plain text if both parts are strings, and otherwise a chat."""
    if isinstance(prompt, str) and isinstance(response, str):
        return Plain(prompt, response, **fields)
    return Chat(as_turns(prompt, "user") if prompt else [], response, **fields)


def steps_of(text: str, separator: str) -> list[str]:
    """Split a text into steps that keep their separators, so that joined they are the text.

    White space at the start of a step ends nothing, and at the text's end it starts no step.
    """
    if not separator:
        return [text]
    steps = re.findall(rf"(?s)\s*+.*?(?:{re.escape(separator)}|\Z)", text)
    rest = ""
    while len(steps) > 1 and not steps[-1].strip():
        rest = steps.pop() + rest
    return [*steps[:-1], steps[-1] + rest]


def joined(steps: Sequence[str], separator: str) -> tuple[str, list[int]]:
    """Return a solution with the separator after each step, and where its steps end."""
    pieces = [step if step.endswith(separator) else step + separator for step in steps]
    return "".join(pieces), list(itertools.accumulate(map(len, pieces)))


def listed(steps: Sequence[str], separator: str) -> list[str]:
    """Return steps as a record lists them, without a separator that `joined` would put back."""
    bare = (step.removesuffix(separator) for step in steps)
    return [s if b.endswith(separator) else b for s, b in zip(steps, bare, strict=True)]


def with_line_breaks(text: str) -> str:
    r"""Turn the two characters \n from a shell into a line break. LaTeX's \neq stays."""
    return re.sub(r"\\n(?![a-z])", "\n", text)


def ending_its_line(prompt: str) -> str:
    """Return `prompt` with a line break after it, unless it is empty or ends in white space."""
    return prompt + "\n" if prompt[-1:].strip() else prompt
