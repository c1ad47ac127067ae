"""Alpaca pairs: `instruction`, with optional `input`, `system` and `history`, read as a chat."""

from typing import Any

from jaxrm.data import chat
from jaxrm.data.draft import Draft
from jaxrm.data.layouts.base import Layout, Reading, chat_prompt_of, ranked, replies
from jaxrm.data.layouts.pairs import SIDES, pair
from jaxrm.data.record import BadValue, Record, list_of, text, unpacked


def _two_texts(value: Any) -> list[str]:
    if len(texts := list_of(text)(value)) != 2:
        raise BadValue("a list of two texts", value)
    return texts


def _history(value: Any) -> chat.Messages:
    exchanges = [] if unpacked(value) == [] else list_of(_two_texts)(value)
    return [
        message
        for asked, answered in exchanges
        for message in (chat.turn("user", asked), chat.turn("assistant", answered))
    ]


def _read(record: Record, reading: Reading) -> list[Draft]:
    *system, request = chat_prompt_of(record, ["instruction"])
    prompt = [*system, *(record.optional("history", _history) or []), request]
    if record.has("chosen") or not record.has("output"):
        return pair(record, reading, prompt)
    return [ranked(replies(prompt, record.get("output", _two_texts)), [1, 0])]


def _has_two_sides(record: Record) -> bool:
    """The older form lists both in `output`, the better one first."""
    has_two = record.has("chosen") or isinstance(record.raw("output"), list)
    return has_two and not record.has("prompt")


ALPACA = Layout(
    "alpaca",
    "preference",
    [("instruction", *SIDES), ("instruction", "output")],
    _read,
    fits=_has_two_sides,
)
