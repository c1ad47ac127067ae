"""A rendered text is the string that the tokenizer gets, with its spans in characters."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jaxrm.data.example import Text


class RenderedTurn(NamedTuple):
    """This is a `Turn` that is counted in characters."""

    start: int = 0
    shared: int = 0
    own: str = ""
    follows: bool = False
    """Whether it shares those characters with the last turn's chat, and not with the text."""


@dataclasses.dataclass(frozen=True)
class Rendered:
    """This holds the string that the tokenizer gets, and its spans in characters."""

    text: str
    templated: bool
    """Whether a chat template wrote it with special tokens, so that the tokenizer adds none."""
    response_start: int = 0
    step_ends: Sequence[int] = dataclasses.field(default=(), hash=False)
    ending: str = ""
    """What closes the text: the terminator, or the template's end of a turn."""
    finished: bool = True
    turns: Sequence[RenderedTurn] = ()
    greetings: int = 0
    """How many of its turns come before the task."""
    omissions: Sequence[str] = ()
    """A sentence for each part of the record that it lacks."""
    answer_has_space: bool = False
    """For a verdict, whether the token of the answer would start with a space."""
    escaped: bool = False
    """Whether it holds escaped control tokens, which must stay text. See `ControlTokens`."""
    tokens_clipped: int = 0
    """About how many tokens were taken out of it before tokenizing."""
    prompt_fills_limit: bool = False
    """Whether it was clipped on the left, since its prompt alone was longer than the limit."""
    given: Text | None = None
    """The tokens of a text that came as ids, and so has no string."""

    @property
    def characters(self) -> int:
        return len(self.text) + (sum(len(turn.own) for turn in self.turns) if self.turns else 0)
