"""Reads a conversation from a field: a list of messages, or a transcript in one string."""

import re
from collections.abc import Mapping
from typing import Any

from jaxrm.data.message import Content, Message, Messages
from jaxrm.data.record import BadValue, Record, list_of, text, unpacked
from jaxrm.data.spellings import CALLS_ONLY, UNSEEN, read_item

_STEER_TURN = re.compile(r"\n?<extra_id_1>(User|Assistant)\n")
_MESSAGES_START = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']\s*:""")
_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")
_KEYS_OF_A_MESSAGE = (
    *({"role", body} for body in ("content", "tool_calls", "parts")),
    {"from", "value"},
    {"human", "assistant"},
    {"source", "message", "step_id"},
    {"type", "content", "additional_kwargs"},
    {"lc", "kwargs"},
)


def messages(value: Any) -> Messages:
    """Read a list of messages, or a single one, as the assistant saw them."""
    value = unpacked(value)
    turns = Messages()
    unseen = 0
    items = list_of(read_item)([value] if isinstance(value, Mapping) else value)
    for place, item in enumerate(items):
        for message in item:
            message.places = (place,)
            if message.role == UNSEEN:  # Either calls, whose results follow, or such a result.
                unseen = len(message.calls) or max(unseen - 1, 0)
            elif message.role == "tool" and unseen:
                unseen -= 1
            elif turns and _continues(turns[-1], message):
                turns[-1] = turns[-1].joined(message)
                unseen = 0
            else:
                is_call = message.role == CALLS_ONLY
                turns.append(message.but(role="assistant") if is_call else message)
                unseen = 0
    if not turns:
        raise BadValue("a list with a message that the model sees", value)
    return turns


def _continues(last: Message, message: Message) -> bool:
    """Return whether two items are one turn, whose reasoning or calls were listed apart."""
    if last.role != "assistant" or message.role not in ("assistant", CALLS_ONLY):
        return False
    is_only_thought = not (last.content or last.calls) and bool(last.reasoning)
    return is_only_thought or (message.role == CALLS_ONLY and bool(message.calls))


def content(record: Record, name: str) -> Content:
    """Read a field that holds plain text or messages."""
    value = record.raw(name)
    if isinstance(value, list | Mapping) or (record.cells and spells_messages(value or "")):
        return record.get(name, messages)
    return record.get(name, text)


def spells_messages(value: Any) -> bool:
    """Return whether a value, or a CSV cell, holds messages. Any other JSON in a cell is text."""
    value = unpacked(value)
    if isinstance(value, str):  # Messages that do not parse must be reported, not learnt.
        return bool(_MESSAGES_START.match(value))
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, Mapping) and any(keys <= set(first) for keys in _KEYS_OF_A_MESSAGE)


def steer_turns(prompt: str) -> Messages:
    """Return the turns of a HelpSteer2 prompt that has several, or [] for any other text."""
    first, *parts = _STEER_TURN.split(prompt)
    if not parts or not first or "<extra_id_" in first or parts[-2] != "User":
        return []
    later = zip(parts[::2], parts[1::2], strict=True)
    return [Message("user", first), *(Message(speaker.lower(), said) for speaker, said in later)]


def transcript_turns(transcript: str) -> Messages:
    """Return the turns of an hh-rlhf transcript, or [] for any other text."""
    before, *parts = _TRANSCRIPT_TURN.split(transcript)
    if before:
        return []
    roles = ("user" if speaker == "Human" else "assistant" for speaker in parts[::2])
    return [Message(role, said) for role, said in zip(roles, parts[1::2], strict=True)]
