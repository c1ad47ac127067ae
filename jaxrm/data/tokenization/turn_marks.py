"""What a chat template writes around turns, by which a text that it rendered is known again."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxrm.data import chat
from jaxrm.data.prefixes import common_start

_SAMPLE = [
    chat.turn("user", "The first question"),
    chat.turn("assistant", "The first reply"),
    chat.turn("user", "The last question"),
    chat.turn("assistant", "The last reply"),
]
_SAID = re.compile("|".join(turn["content"] for turn in _SAMPLE))


class TurnMarks(NamedTuple):
    """All are empty if the template refuses a plain chat."""

    opening: str = ""
    """The template's BOS, if it has one."""
    start: str = ""
    """What follows that: a word such as `User:`, or `<|`."""
    before_reply: str = ""
    """From the end of a question to where a model starts to write."""
    ending: str = ""
    """What follows the last reply."""
    around: str = ""
    """All that it writes around a finished exchange."""

    @classmethod
    def of(cls, render: Callable[..., str], tokenizer: Any) -> "TurnMarks":
        try:
            short = _SAID.split(render(_SAMPLE[2:]))
            asked = _SAID.split(render(_SAMPLE[:1], {"add_generation_prompt": True}))
        except chat.TemplateRefusal:
            return cls()
        if len(short) < 3:
            return cls()
        try:  # Only the last reply gets a reasoning model's `<think>`.
            earlier = _SAID.split(render(_SAMPLE))[:3]
        except chat.TemplateRefusal:
            earlier = short
        bos = tokenizer.bos_token or ""
        opening = bos if short[0].startswith(bos) else ""
        start = re.findall(r"(?s)\w+\W|.{0,2}", short[0].removeprefix(bos))[0]
        # Without a template of its own, `User: ... Assistant: ...` is just a plain text.
        before_reply = common_start(earlier[1], asked[-1]) if tokenizer.chat_template else ""
        return cls(opening, start, before_reply, short[-1], "".join([*earlier, short[-1]]))

    def unended(self, text: str, bos: str, eos: str) -> str | None:
        """A rendered chat with its BOS and without its ending; None for any other text.

        Clients strip the BOS or the last line break, and a rollout may stop anywhere in its reply.
        """
        body, ending = text.removeprefix(bos), self.ending.strip()
        # EOS may end plain texts and chats alike, so the start must be the template's too.
        if not ending or not body.startswith(self.start):
            return None
        # A model stops at the first of several tokens that end a turn.
        for written in (self.ending.rstrip(), ending.split()[0]):
            if body.rstrip().endswith(written):
                return self.opening + body.rstrip().removesuffix(written)
        is_open = self.before_reply.strip() and self.before_reply.rstrip() in body
        return self.opening + body if is_open and not (eos and body.endswith(eos)) else None
