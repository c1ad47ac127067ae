"""One text without a label: whole, as a prompt and a response, or as a conversation."""

import re

from jaxrm.data import chat
from jaxrm.data.draft import Draft, DraftText
from jaxrm.data.layouts.base import (
    RESPONSES,
    Layout,
    Reading,
    each,
    prompt_of,
    replies,
)
from jaxrm.data.layouts.context import CHATS, PROMPTS
from jaxrm.data.record import Record, text

_WHOLE = ("prompt_answer", "text")
_FIRST_STEP = re.compile(r"Solution:\s*|Step 1:")

TEXT_COLUMNS = [*each(CHATS), *each(_WHOLE), *each(PROMPTS, RESPONSES)]


def single_text(record: Record) -> DraftText:
    if name := record.first_of(CHATS):
        return _chat_text(record, record.get(name, chat.messages))
    if name := record.first_of(_WHOLE):
        return _whole_text(record, name)
    response = record.first_of(RESPONSES)
    if not response and not record.first_of(PROMPTS):
        raise record.error("there is no text: expected text, messages, or prompt and response")
    return replies(prompt_of(record), [chat.content(record, response or "response")])[0]


def _chat_text(record: Record, turns: chat.Messages) -> DraftText:
    """A chat may leave its reply, or its prompt, to another column."""
    if turns[-1]["role"] != "assistant" and (name := record.first_of(RESPONSES)):
        return replies(turns, [chat.content(record, name)])[0]
    is_reply = turns[0]["role"] == "assistant" and record.first_of(PROMPTS)
    return replies(prompt_of(record) if is_reply else "", [turns])[0]


def _whole_text(record: Record, name: str) -> DraftText:
    if name == "text":
        return replies("", [chat.content(record, name)])[0]
    # ReST-MCTS runs the problem and its steps together. Finding the problem keeps all of its
    # records on one side of a validation split.
    whole = record.get(name, text)
    cut = match.end() if (match := _FIRST_STEP.search(whole)) else 0
    return DraftText(whole[:cut], whole[cut:], whole=True)


def _read(record: Record, reading: Reading) -> list[Draft]:
    return [Draft([single_text(record)])]


TEXT = Layout("text", "text", TEXT_COLUMNS, _read)
