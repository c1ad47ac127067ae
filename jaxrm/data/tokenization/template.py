"""This module applies a chat template with a fixed date, and finds what it writes around turns."""

import contextlib
import dataclasses
import datetime
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxrm.data import tools
from jaxrm.data.message import Message, Messages, linked
from jaxrm.data.prefixes import common_start
from jaxrm.data.record import brief
from jaxrm.data.tokenization import chunks
from jaxrm.data.tokenization.dialect import Dialect, MessageDicts, Spelling
from jaxrm.data.tokenization.reasoning import THINK, THOUGHT
from jaxrm.data.tokenization.settings import TokenizationSettings

Arguments = dict[str, Any]
OPEN_REPLY = {"add_generation_prompt": True}
STAND_IN = "MarkReplykraM"
"""A placeholder for a message's text, which shows what the template writes around it."""
PLAIN_TEMPLATE = (
    "{{ bos_token if add_bos else '' }}"
    "{{ 'Tools: ' ~ tools | tojson ~ '\\n\\n' if tools else '' }}"
    "{% for message in messages %}{{ '' if loop.first else '\\n\\n' }}"
    "{{ message.role | capitalize }}: {{ message.content }}"
    "{% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
    "{{ '\\n\\nAssistant:' if add_generation_prompt else eos_token or '' }}"
)
"""The template for tokenizers that have none."""

_SAMPLE = [
    Message("user", "The first question"),
    Message("assistant", "The first reply"),
    Message("user", "The last question"),
    Message("assistant", "The last reply"),
]
_SAID = re.compile("|".join(turn.content for turn in _SAMPLE))
_TAG = re.compile(r"<[^<>]+>")


class TemplateRefusal(ValueError):
    """The chat template cannot render a conversation, or would lose a part of it."""


def sample_tools(name: str) -> list[Any]:
    parameters = {"type": "object", "properties": {}, "required": []}
    return tools.schemas([{"name": name, "description": "?", "parameters": parameters}])


def prints_date(tokenizer: Any) -> bool:
    return "strftime_now" in str(tokenizer.chat_template)


def today() -> str:
    return datetime.datetime.now().date().isoformat()


@functools.cache
def fixed_clock(date: str) -> str:
    """Return Jinja to put before a template, so that its `strftime_now` gives this day's start.

    It can't be an argument of the template: `transformers` passes in no functions.
    """
    day = datetime.datetime.fromisoformat(date)
    codes = [f"%{letter}" for letter in "aAbBdeDFHIjmMpSTyYzZ"] + ["%-d", "%-m"]
    filters = "".join(f"|replace('{code}','{day.strftime(code)}')" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


class TurnMarks(NamedTuple):
    """These strings are what a template writes around turns, and identify a text that it rendered.

    All are empty if the template refuses a plain chat.
    """

    opening: str = ""
    """The template's BOS, if it has one."""
    start: str = ""
    """The text that follows the BOS: a word such as `User:`, or `<|`."""
    before_reply: str = ""
    """The text from the end of a question to where a model starts to write."""
    ending: str = ""
    """What follows the last reply."""
    around: str = ""
    """All that it writes around a finished exchange."""
    gap: str = ""
    """White space that it puts between the generation prompt and a reply."""
    channel: str = ""
    """Markup that every reply starts with, such as the name of gpt-oss's final channel."""
    thinking: str = ""
    """The `<think>` that the generation prompt ends with, if any, and the white space after it."""
    bos: str = ""
    eos: str = ""

    @classmethod
    def of(cls, render: Callable[..., str], tokenizer: Any) -> "TurnMarks":
        """Find a template's marks by rendering sample chats."""
        try:
            short = _SAID.split(render(_SAMPLE[2:], {}))
            prompt = _SAID.split(render(_SAMPLE[:1], OPEN_REPLY))[-1]
        except TemplateRefusal:
            return cls()
        if len(short) < 3:
            return cls()
        try:  # Only the last reply gets a reasoning model's `<think>`.
            earlier = _SAID.split(render(_SAMPLE, {}))[:3]
        except TemplateRefusal:
            earlier = short
        bos = tokenizer.bos_token or ""
        gap = short[1].removeprefix(prompt)
        # Without a template of its own, `User: ... Assistant: ...` is just a plain text.
        before_reply = common_start(earlier[1], prompt) if tokenizer.chat_template else ""
        thinking = prompt[prompt.rindex(THINK) :] if prompt.rstrip().endswith(THINK) else ""
        return cls(
            opening=bos if short[0].startswith(bos) else "",
            start=re.findall(r"(?s)\w+\W|.{0,2}", short[0].removeprefix(bos))[0],
            before_reply=before_reply,
            ending=short[-1],
            around="".join([*earlier, short[-1]]),
            gap=gap if gap.isspace() and gap != short[1] else "",
            channel=gap if gap != short[1] and _TAG.search(gap) and "think" not in gap else "",
            thinking=thinking,
            bos=bos,
            eos=tokenizer.eos_token or "",
        )

    @property
    def channel_end(self) -> str:
        """Return the last tag of the `channel`. A reply that has it names its channels itself."""
        return _TAG.findall(self.channel)[-1]

    def before_words(self, reply: str) -> str:
        """Return what comes between the generation prompt and a reply that was saved as text."""
        if self.channel and not (reply.startswith("<|") or self.channel_end in reply):
            return self.channel
        return self.gap

    def unended(self, text: str) -> str | None:
        """Return a rendered chat with its BOS and without its ending, or None for any other text.

        Clients strip the BOS or the last line break, and a rollout may stop anywhere in its reply.
        """
        body = text.removeprefix(self.bos)
        ending = self.ending.strip()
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
    """This renders messages with a tokenizer's chat template, or with `source` if that is given.

    Messages are adapted to what the template takes, except in revision 1.
    """

    def __init__(self, tokenizer: Any, source: str | None, settings: TokenizationSettings) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self.settings = settings
        self._clock = fixed_clock(settings.date) if settings.date and prints_date(tokenizer) else ""
        self.source = str(source or tokenizer.chat_template)
        self.dialects = [
            Dialect(functools.partial(self._try, arguments), self.source)
            for arguments in ({}, {"tools": sample_tools("tool")})  # These may pick a template.
        ]

    @functools.cached_property
    def marks(self) -> TurnMarks:
        marks = TurnMarks.of(self.render, self._tokenizer)
        return marks._replace(channel="") if self.settings.is_first_revision else marks

    def prepared(self, turns: Messages) -> Messages:
        """Return a whole chat's messages, ready for any run of them to be rendered."""
        if self.settings.is_first_revision:
            return turns
        if any(turn.reasoning for turn in turns) and self.dialects[0].wants_reasoning_inline:
            turns = list(map(_with_reasoning_inline, turns))
        return linked(turns)

    def render(self, turns: Messages, arguments: Arguments) -> str:
        if len(turns) > chunks.FEW_MESSAGES and self._works_in_chunks:
            with contextlib.suppress(TemplateRefusal):
                render = functools.partial(self._in_one_piece, arguments=arguments)
                if (text := chunks.render_in_chunks(render, turns)) is not None:
                    return text
        return self._in_one_piece(turns, arguments)

    @functools.cached_property
    def _works_in_chunks(self) -> bool:
        try:
            return chunks.works_in_chunks(functools.partial(self._in_one_piece, arguments={}))
        except TemplateRefusal:
            return False

    def _in_one_piece(self, turns: Messages, arguments: Arguments) -> str:
        dialect = self.dialects[bool(arguments.get("tools"))]
        is_first_revision = self.settings.is_first_revision
        if is_first_revision:
            spelling = Spelling(dialect.spelling(turns).reasoning_key)
        else:
            turns = dialect.adapted(turns, bool(arguments.get("add_generation_prompt")))
            spelling = dialect.spelling(turns)

        def apply(spelling: Spelling) -> str:
            messages = dialect.as_dicts(turns, spelling, inline_objects=not is_first_revision)
            return dialect.mended(self._apply(messages, arguments))

        try:
            return apply(spelling)
        except TemplateRefusal:  # Some templates can only join strings.
            if not any(turn.calls or turn.role == "tool" for turn in turns):
                raise
        return apply(dataclasses.replace(spelling, arguments_as_json=True, results_as_json=True))

    def _try(self, arguments: Arguments, turns: MessageDicts) -> str:
        """Return a rendering, or "" if the template refuses the messages."""
        try:
            return self._apply(turns, arguments)
        except TemplateRefusal:
            return ""

    def _apply(self, turns: MessageDicts, arguments: Arguments) -> str:
        source = self._source
        if self._clock:
            source = self._clock + self._tokenizer.get_chat_template(None, arguments.get("tools"))
        try:
            rendered = self._tokenizer.apply_chat_template(
                turns, chat_template=source, tokenize=False, **arguments
            )
            rendered.encode()
        except Exception as error:  # A template is a program, and may raise anything.
            roles = brief([message["role"] for message in turns])
            cause = repr(str(error)[:200])
            raise TemplateRefusal(f"the chat template refuses the roles {roles}: {cause}") from None
        return rendered


def _with_reasoning_inline(turn: Message) -> Message:
    if not turn.reasoning:
        return turn
    return turn.but(content=f"{THINK}\n{turn.reasoning}\n{THOUGHT}\n\n{turn.content}", reasoning="")
