"""Finds the columns whose names suggest text for the model, but whose text it does not get."""

import contextlib
import difflib
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxrm.data.draft import Draft
from jaxrm.data.forms import Chat, Ids
from jaxrm.data.layouts.context import CHATS, PROMPTS
from jaxrm.data.message import Message
from jaxrm.data.record import BadRecord, Record, is_blank, unpacked

_MEDIA = frozenset(("image", "images", "videos", "audios"))
_BESIDE_A_PROMPT = _MEDIA | {
    "system",
    "system_prompt",
    "system_message",
    "history",
    "chat_history",
    "instructions",
    "system_instruction",
    "systeminstruction",
    "input",
    "context",
    "document",
    "documents",
    "tools",
    "functions",
    "rejected_tools",
}
PROMPT_PARTS = _BESIDE_A_PROMPT | {*PROMPTS, *CHATS, "chat_template_kwargs"}
_MEANINGFUL = PROMPT_PARTS | {
    "response",
    "completion",
    "output",
    "responses",
    "completions",
    "outputs",
    "steps",
    "candidate",
    "candidates",
    "chosen",
    "rejected",
    "response_a",
    "response_b",
    "tool_calls",
    "response_c",
    "response_3",
    "response3",
    "output_3",
    *(f"{side}_{what}" for side in ("chosen", "rejected") for what in ("messages", "response")),
}
_NOT_WORDS = ("role", "from", "type", "loss_weight", "loss")
_PIECES_COMPARED = 1000


def omissions(record: Record, drafts: Sequence[Draft]) -> tuple[list[str], list[str]]:
    """Return a sentence for each column that the model lacks, and for each that it may lack.

    The second kind holds another prompt or response, or lies beside a whole chat.
    """
    misspelt = frozenset(filter(_nearly_names_a_prompt, record.names()))
    if "questions" in misspelt and isinstance(unpacked(record.at("questions")), Mapping):
        misspelt -= {"questions"}  # These are for a judge.
    others = misspelt | {"state"} if drafts and drafts[0].has_questions else misspelt
    names = columns(record, drafts, _MEANINGFUL | others if others else _MEANINGFUL)
    needed = _BESIDE_A_PROMPT
    if names and _is_whole_chat(drafts):
        needed = _MEDIA
    elif names and not getattr(drafts[0].texts[0], "prompt", True):
        needed |= misspelt
    unread = "The column {!r} does not reach the model. Map it with --data.columns"
    ignore = ", or ignore it with --data.columns '{}='"
    return (
        [unread.format(name) for name in names if name in needed],
        [unread.format(name) + ignore.format(name) for name in names if name not in needed],
    )


@functools.lru_cache(1024)
def _nearly_names_a_prompt(name: str) -> bool:
    return name not in PROMPTS and bool(difflib.get_close_matches(name, PROMPTS, 1, cutoff=0.9))


def _is_whole_chat(drafts: Sequence[Draft]) -> bool:
    first = drafts[0].texts[0]
    return first.in_one_piece and isinstance(first, Chat)


def columns(record: Record, drafts: Sequence[Draft], among: frozenset[str]) -> list[str]:
    """Return those columns `among` these that the `drafts` just read from `record` lack.

    A column that only repeats what was read does not count.
    """
    if not drafts:
        return []
    doubtful = set(among.intersection(record.names())) - record.asked
    if _is_whole_chat(drafts):  # It brings its own prompt.
        doubtful |= record.names() & set(PROMPTS)
    content = _DraftContent(drafts)
    missing = []
    for name in sorted(doubtful):
        with contextlib.suppress(BadRecord):  # A column that occurs twice.
            if not content.holds(record.raw(name)):
                missing.append(name)
    return missing


class _DraftContent:
    """This holds the text of some drafts, to test whether a column's value is already in it."""

    def __init__(self, drafts: Sequence[Draft]) -> None:
        self._drafts = drafts

    def holds(self, value: Any) -> bool:
        pieces = itertools.islice(_pieces(unpacked(value)), _PIECES_COMPARED)
        if isinstance(value, str) and (is_blank(value) or value.strip() in self._whole):
            return True
        return all(piece in self._whole or _words(piece) in self._all for piece in pieces)

    @functools.cached_property
    def _whole(self) -> dict[str, None]:
        texts = [text for draft in self._drafts for text in draft.texts if type(text) is not Ids]
        parts = {id(part): part for text in texts for part in (text.prompt, text.response)}
        arguments = [text.arguments for text in texts[:1] if isinstance(text, Chat)]
        asked = [question.instructions for text in texts[:1] for question in text.questions]
        return dict.fromkeys(_pieces([*parts.values(), arguments, asked]))

    @functools.cached_property
    def _all(self) -> str:
        return _words(" ".join(self._whole))


def _words(text: str) -> str:
    """Return a text's words with single spaces, so that white space does not matter."""
    return " " + " ".join(re.findall(r"\w+|\S", text)) + " "


def _pieces(value: Any) -> Iterator[str]:
    """Yield the strings in a nested value, leaving out keys and roles."""
    stack = [value]
    while stack:
        value = stack.pop()
        if isinstance(value, Mapping):
            stack += reversed([item for key, item in value.items() if key not in _NOT_WORDS])
        elif isinstance(value, Message):
            calls = [[call.id, call.name, call.arguments] for call in value.calls]
            stack += [
                value.others,
                value.name,
                value.call_id,
                calls,
                value.content,
                value.reasoning,
            ]
        elif isinstance(value, list):
            stack += reversed(value)
        elif not is_blank(value):
            yield str(value).strip() if isinstance(value, str | int | float) else "\0"
