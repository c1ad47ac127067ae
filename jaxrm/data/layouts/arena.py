"""Chatbot Arena: sides A and B, read as chats, and a winner or a tie."""

from typing import Any

from jaxrm.data import chat
from jaxrm.data.draft import Draft, DraftText
from jaxrm.data.layouts.base import Layout, Reading, chat_prompt_of, one_each, ranked, replies
from jaxrm.data.record import BadValue, Record, column_name, list_of, number, text, unpacked

_CONVERSATIONS = ("conversation_a", "conversation_b")
_RESPONSES = ("response_a", "response_b")
_FLAGS = ("winner_model_a", "winner_model_b")
_MERITS = {
    **dict.fromkeys(["model_a", "response_a", "a"], (1.0, 0.0)),
    **dict.fromkeys(["model_b", "response_b", "b"], (0.0, 1.0)),
    **dict.fromkeys(["tie", "tie_(bothbad)", "both_bad"], (0.0, 0.0)),
}


def _winner(value: Any) -> tuple[float, float]:
    if (merits := _MERITS.get(column_name(value))) is None:
        raise BadValue("model_a, model_b or tie", value)
    return merits


def _read(record: Record, reading: Reading) -> list[Draft]:
    if record.first_of(_FLAGS):
        merits = [reading.label(record, flag, number) or 0.0 for flag in _FLAGS]
    else:
        merits = list(reading.label(record, "winner", _winner) or (0.0, 0.0))
    return [ranked(_sides(record), merits)]


def _sides(record: Record) -> list[DraftText]:
    if record.first_of(_CONVERSATIONS):
        return replies("", [record.get(name, chat.messages) for name in _CONVERSATIONS])
    if record.first_of(_FLAGS) and isinstance(unpacked(record.raw("prompt")), list):
        return replies("", [_rounds(record, name) for name in _RESPONSES])
    return replies(chat_prompt_of(record), [chat.content(record, name) for name in _RESPONSES])


def _rounds(record: Record, name: str) -> chat.Messages:
    """The Kaggle release lists each round's prompt and reply. A null reply is an empty one."""
    prompts = record.get("prompt", list_of(text))
    answers = record.get(name, list_of(lambda value: "" if value is None else text(value)))
    one_each(record, name, answers, len(prompts), "prompts")
    return [
        message
        for asked, answered in zip(prompts, answers, strict=True)
        for message in (chat.turn("user", asked), chat.turn("assistant", answered))
    ]


ARENA = Layout("arena", "preference", [_CONVERSATIONS, ("prompt", *_RESPONSES)], _read)
