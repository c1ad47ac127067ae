"""A chat template with its date fixed: what it writes around turns, and what it leaves out."""

import contextlib
import datetime
import functools
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxrm.data import chat, tools
from jaxrm.data.prefixes import common_start
from jaxrm.data.tokenization.reasoning import THINK, with_think_tags

OPEN_REPLY = {"add_generation_prompt": True}

_MARK = re.compile(r"Mark\d+[crf]\d*kraM")
_THINKING = re.compile(r"</?think>")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_REMEMBERED_SHAPES = 256
_LOST = "the chat template leaves the reply out, so the model would not see it"
_PART = "The chat template leaves out a part of the reply, such as reasoning or a tool call"
_SAMPLE = [
    chat.turn("user", "The first question"),
    chat.turn("assistant", "The first reply"),
    chat.turn("user", "The last question"),
    chat.turn("assistant", "The last reply"),
]
_SAID = re.compile("|".join(turn["content"] for turn in _SAMPLE))


def prints_date(tokenizer: Any) -> bool:
    return "strftime_now" in str(tokenizer.chat_template)


def today() -> str:
    return datetime.datetime.now().date().isoformat()


@functools.cache
def fixed_clock(date: str) -> str:
    """Jinja to put before a template, so that its `strftime_now` gives the start of this day.

    It can't be an argument of the template: `transformers` passes in no functions.
    """
    day = datetime.datetime.fromisoformat(date)
    codes = [f"%{letter}" for letter in "aAbBdeDFHIjmMpSTyYzZ"] + ["%-d", "%-m"]
    filters = "".join(f"|replace('{code}','{day.strftime(code)}')" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


class TurnMarks(NamedTuple):
    """By these a text that the template rendered is known again. All are empty if it refuses a
    plain chat."""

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
    gap: str = ""
    """White space that it puts between the generation prompt and a reply."""
    lead_in: str = ""
    """More than white space there, which a model writes itself: an empty thought, or a channel."""
    thinking: str = ""
    """The `<think>` that the generation prompt ends with, if any, and the white space after it."""
    bos: str = ""
    eos: str = ""

    @classmethod
    def of(cls, render: Callable[..., str], tokenizer: Any) -> "TurnMarks":
        try:
            short = _SAID.split(render(_SAMPLE[2:], {}))
            asked = _SAID.split(render(_SAMPLE[:1], OPEN_REPLY))[-1]
        except chat.TemplateRefusal:
            return cls()
        if len(short) < 3:
            return cls()
        try:  # Only the last reply gets a reasoning model's `<think>`.
            earlier = _SAID.split(render(_SAMPLE, {}))[:3]
        except chat.TemplateRefusal:
            earlier = short
        bos, gap = tokenizer.bos_token or "", short[1].removeprefix(asked)
        # Without a template of its own, `User: ... Assistant: ...` is just a plain text.
        before_reply = common_start(earlier[1], asked) if tokenizer.chat_template else ""
        thinking = asked[asked.rindex(THINK) :] if asked.rstrip().endswith(THINK) else ""
        return cls(
            opening=bos if short[0].startswith(bos) else "",
            start=re.findall(r"(?s)\w+\W|.{0,2}", short[0].removeprefix(bos))[0],
            before_reply=before_reply,
            ending=short[-1],
            around="".join([*earlier, short[-1]]),
            gap=gap if gap.isspace() and gap != short[1] else "",
            lead_in=gap.strip() if gap != short[1] else "",
            thinking=thinking,
            bos=bos,
            eos=tokenizer.eos_token or "",
        )

    def unended(self, text: str) -> str | None:
        """A rendered chat with its BOS and without its ending; None for any other text.

        Clients strip the BOS or the last line break, and a rollout may stop anywhere in its reply.
        """
        body, ending = text.removeprefix(self.bos), self.ending.strip()
        # EOS may end plain texts and chats alike, so the start must be the template's too.
        if not ending or not body.startswith(self.start):
            return None
        # A model stops at the first of several tokens that end a turn.
        for written in (self.ending.rstrip(), ending.split()[0]):
            if body.rstrip().endswith(written):
                return self.opening + body.rstrip().removesuffix(written)
        is_open = self.before_reply.strip() and self.before_reply.rstrip() in body
        has_ended = self.eos and body.endswith(self.eos)
        return self.opening + body if is_open and not has_ended else None


class Template:
    """`source` stands in for the tokenizer's own template."""

    def __init__(self, tokenizer: Any, source: str | None, date: str) -> None:
        self._tokenizer, self._source = tokenizer, source
        self._clock = fixed_clock(date) if date and prints_date(tokenizer) else ""
        self._probes: dict[int, tuple[str, ...]] = {}

    @functools.cached_property
    def marks(self) -> TurnMarks:
        return TurnMarks.of(self.render, self._tokenizer)

    def render(self, turns: chat.Messages, arguments: dict[str, Any]) -> str:
        source = self._source
        if self._clock:
            source = self._clock + self._tokenizer.get_chat_template(None, arguments.get("tools"))
        try:
            return chat.render(self._tokenizer, source, turns, arguments)
        except chat.TemplateRefusal:
            if (spelt := list(map(tools.spelt_out, turns))) == turns:
                raise
        return chat.render(self._tokenizer, source, spelt, arguments)

    def omissions(
        self, turns: chat.Messages, arguments: dict[str, Any], text: str, has_reply: bool
    ) -> tuple[str, ...]:
        """A warning for each thing that `text` lacks. To lack the reply is a refusal."""
        options = {key: bool(v) if key == "tools" else v for key, v in arguments.items()}
        parts = (tuple(map(_shape, turns)), repr(options), has_reply)
        if (shape := hash(parts)) not in self._probes:
            if len(self._probes) >= _REMEMBERED_SHAPES:
                self._probes.clear()
            self._probes[shape] = self._probe(turns, arguments, has_reply)
        found = self._probes[shape]
        if has_reply:
            found += self._rewriting(turns, arguments, text)
        if _LOST in found:
            raise chat.TemplateRefusal(_LOST)
        return found

    def _probe(
        self, turns: chat.Messages, arguments: dict[str, Any], has_reply: bool
    ) -> tuple[str, ...]:
        """Renders marks in place of the words, which a text could also hold by chance."""
        marked = [_marked(message, number) for number, message in enumerate(turns)]
        tool = f"Mark{len(turns)}fkraM"
        if arguments.get("tools"):
            parameters = {"type": "object", "properties": {}, "required": []}
            schema = {"name": tool, "description": "?", "parameters": parameters}
            arguments = arguments | {"tools": tools.schemas([schema])}
        try:
            seen = set(_MARK.findall(self.render(marked, arguments)))
        except chat.TemplateRefusal:  # It looks at the words themselves.
            return ()
        found = []
        if arguments.get("tools") and tool not in seen:
            found.append("The chat template leaves out the tools")
        for number, message in enumerate(marked):
            marks = set(_MARK.findall(json.dumps(message, default=str)))
            if has_reply and number == len(turns) - 1:
                if marks - seen:
                    found.append(_PART if marks & seen else _LOST)
            elif marks - seen - {f"Mark{number}rkraM"}:  # Earlier reasoning is dropped by design.
                role = message["role"]
                whose = f"the role {role}" if role in _ROLES else "a role that it does not know"
                what = "a part of a turn" if marks & seen else "a turn"
                found.append(f"The chat template leaves out {what} with {whose}")
        return tuple(dict.fromkeys(found))

    def _rewriting(
        self, turns: chat.Messages, arguments: dict[str, Any], text: str
    ) -> tuple[str, ...]:
        """What a template drops for the reply's words, as R1's drops all before `</think>`."""
        *before, reply = turns
        if reply["role"] == "tool":
            return ()
        pieces = _THINKING.split(with_think_tags(reply["content"]))
        if all(piece.strip() in text for piece in pieces):
            return ()
        with contextlib.suppress(chat.TemplateRefusal):
            is_all = not reply.get("tool_calls")
            if is_all and self.render([*before, reply | {"content": ""}], arguments) == text:
                return (_LOST,)
        return (_PART,)


def _shape(message: chat.Message) -> tuple[Any, ...]:
    filled = tuple(key for key, value in message.items() if value)
    return message["role"], filled, len(message.get("tool_calls", ()))


def _marked(message: chat.Message, number: int) -> chat.Message:
    reasoning = filter(message.get, chat.REASONING_KEYS)
    changes: dict[str, Any] = dict.fromkeys(reasoning, f"Mark{number}rkraM")
    if message["content"]:
        changes["content"] = f"Mark{number}ckraM"
    if calls := message.get("tool_calls"):
        changes["tool_calls"] = [
            call | {"function": {"name": f"Mark{number}f{i}kraM", "arguments": {}}}
            for i, call in enumerate(calls)
        ]
    return message | changes
