"""Adds a record's chat context to its texts, and decides whether each is plain or a chat."""

import dataclasses
import functools
from typing import Any, Literal

from jaxrm.data import chat, tools
from jaxrm.data.columns import COLUMNS
from jaxrm.data.draft import Draft
from jaxrm.data.forms import Chat, Ids, Plain, Templated, TextForm, ending_its_line
from jaxrm.data.message import Content, Message, Messages, comparison_keys
from jaxrm.data.record import BadValue, Record, is_blank, list_of, text, unpacked
from jaxrm.data.tokenization.texts import Tokenization

PROMPTS = ("prompt", "question", "problem", "instruction", "query", "input")
CHATS = ("messages", "conversations", "conversation", "traj")


def two_texts(value: Any) -> list[str]:
    if len(texts := list_of(text)(value)) != 2:
        raise BadValue("a list of two texts", value)
    return texts


def _history(value: Any) -> Messages:
    """Read a history, which is messages, or pairs of what was asked and what was answered."""
    if (items := unpacked(value)) == []:
        return []
    if isinstance(items, list) and isinstance(items[0], dict):
        return chat.messages(items)
    return [
        message
        for asked, answered in list_of(two_texts)(value)
        for message in (Message("user", asked), Message("assistant", answered))
    ]


def _system(value: Any) -> str:
    """Read a system prompt. Anthropic's and Gemini's APIs take it in parts too."""
    if isinstance(value, dict) and "parts" in value:
        value = value["parts"]
    if not isinstance(value, list):
        return text(value)
    return chat.messages({"role": "system", "content": value})[0].content if value else ""


def _listed(record: Record, name: str, read: Any) -> list[Any]:
    """Read a column that holds a list. Mere words, such as a patient's history, are left unused."""
    value = unpacked(record.raw(name))
    first = value[0] if isinstance(value, list) and value else value
    is_nested = isinstance(first, list | dict) or str(first).lstrip().startswith(("[", "{"))
    if not (is_nested or is_blank(first)):
        record.asked.discard(name)
        return []
    return record.optional(name, read) or []


def _options(value: Any) -> dict[str, Any]:
    if not isinstance(arguments := unpacked(value), dict):
        raise BadValue("a JSON object", value)
    return {key: item for key, item in arguments.items() if item is not None}


class ChatContext:
    """A record's chat context is its `system`, `history` and `tools`.

    A text that gets any of them becomes a chat. They are read only for a text that can take them,
    so that they count as unused columns beside any other.

    Args:
        record: The record that has the columns.
        tokenization: The model's tokenization, or None if its tokenizer is not known.
        ends_line: Whether a line break follows a plain prompt.
    """

    def __init__(
        self, record: Record, tokenization: Tokenization | None = None, ends_line: bool = False
    ) -> None:
        self._record = record
        self._tokenization = tokenization
        self._ends_line = ends_line and (not tokenization or tokenization.settings.prompt_ends_line)

    @property
    def makes_chats(self) -> bool:
        """Return whether a plain prompt and response become two turns of a chat."""
        return any(self._columns) or bool(
            self._tokenization and self._tokenization.settings.as_chat
        )

    @functools.cached_property
    def _columns(self) -> tuple[str | None, Messages, list[Any]]:
        record = self._record
        if record.names().isdisjoint(COLUMNS):
            return None, [], []
        schemas = _listed(record, "tools", tools.schemas)
        schemas = schemas or _listed(record, "functions", tools.schemas)
        return record.optional("system", _system), _listed(record, "history", _history), schemas

    def apply(self, text: Plain | Chat) -> TextForm:
        """Return `text` with this context, in the form that the model will get."""
        if isinstance(text, Chat):
            return self._chat(text.prompt, text.response, text)
        turns = _as_chat(text)
        if turns and any(self._columns):
            return self._chat(*turns, text)
        if templated := self._templated(text):
            return templated
        if turns and self.makes_chats:
            return self._chat(*turns, text)
        if self._ends_line and not text.in_one_piece:
            return dataclasses.replace(text, prompt=ending_its_line(text.prompt))
        return text

    def _chat(self, prompt: Messages, response: Content, text: Plain | Chat) -> Chat:
        """Return a chat with the context put in, and with TRL's `chat_template_kwargs`."""
        schemas = self._columns[2]
        arguments: dict[str, object] = {"tools": schemas} if schemas else {}
        arguments |= self._record.optional("chat_template_kwargs", _options) or {}
        if prompt or isinstance(response, str) or response[0].role != "system":
            prompt = self._with_system_and_history(prompt)
        else:  # Texts that differ in their system turns have no prompt in common.
            response = self._with_system_and_history(response)
        return Chat(prompt, response, text.step_ends, text.finished, arguments, **text.annotations)

    def _with_system_and_history(self, turns: Messages) -> Messages:
        """Put the system turn and the history before `turns`, unless those have them already."""
        system_prompt, history, _ = self._columns
        if not (system_prompt or history):
            return turns
        system = [Message("system", system_prompt)] if system_prompt else []
        if turns and turns[0].role == "system":
            system = turns[:1]
            turns = turns[1:]
            self._record.asked.discard("system")  # It is unused, unless it says the same.
        has_history = comparison_keys(turns[: len(history)]) == comparison_keys(history)
        return [*system, *([] if has_history else history), *turns]

    def _templated(self, text: Plain) -> Templated | None:
        """Return `text` as a chat that the template has rendered, or None if it is not one."""
        tokenization = self._tokenization
        prompt = text.prompt
        response = text.response
        if tokenization is None or (text.step_ends and not prompt):
            return None
        if prompt and not (text.in_one_piece or tokenization.takes_rendered_prompts):
            return None
        marks = tokenization.marks
        if (whole := marks.unended(prompt + response)) is None:
            return None
        start = len(marks.opening + prompt.removeprefix(marks.bos)) if prompt else 0
        reply = response if text.step_ends else whole[start:]
        is_open = whole.endswith((prompt + response).removeprefix(marks.bos))
        return Templated(
            whole[:start], reply, text.step_ends, text.finished, is_open, **text.annotations
        )


def chosen_form(record: Record, drafts: list[Draft]) -> Literal["chat", "plain", ""]:
    """Return the form that a record got if it could have had either, and otherwise ""."""
    if not drafts or not any(map(record.has, PROMPTS)) or any(map(record.has, CHATS)):
        return ""
    if drafts[0].has_questions:
        return ""
    first = drafts[0].texts[0]
    if isinstance(first, Chat):
        return "chat"
    return "plain" if not isinstance(first, Ids) and _as_chat(first) else ""


def _as_chat(text: Plain | Templated) -> tuple[Messages, Content] | None:
    """Return a text's prompt and response as those of a chat, or None if it lacks one of them."""
    prompt = text.prompt
    response = text.response
    if (prompt or response).startswith("\n\n"):
        turns = chat.transcript_turns(prompt if text.step_ends else prompt + response)
        if turns and not text.step_ends:
            is_reply = turns[-1].role == "assistant"
            return turns[:-1], turns[-1].content if is_reply else turns[-1:]
        if turns and turns[-1] == Message("assistant", ""):
            return turns[:-1], response
    return None if text.in_one_piece or not prompt else ([Message("user", prompt)], response)
