"""What a record has around its texts, and the one choice of whether a text is plain or a chat."""

import functools
from typing import Any, Literal, NamedTuple

from jaxrm.data import chat, tools
from jaxrm.data.columns import COLUMNS
from jaxrm.data.draft import Draft, DraftText
from jaxrm.data.forms import Chat, Plain, Templated, Words, ending_its_line
from jaxrm.data.message import Content, Message, Messages, as_turns, gists
from jaxrm.data.record import BadValue, Record, is_blank, list_of, text, unpacked
from jaxrm.data.tokenization.template import TurnMarks
from jaxrm.data.tokenization.texts import Tokenization

PROMPTS = ("prompt", "question", "problem", "instruction", "query", "input")
CHATS = ("messages", "conversations", "conversation", "traj")


def two_texts(value: Any) -> list[str]:
    if len(texts := list_of(text)(value)) != 2:
        raise BadValue("a list of two texts", value)
    return texts


def _history(value: Any) -> Messages:
    """Messages, or pairs of what was asked and what was answered."""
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
    """Mere words or numbers under this name, such as a patient's history, are left unused."""
    value = unpacked(record.raw(name))
    first = value[0] if isinstance(value, list) and value else value
    is_nested = isinstance(first, list | dict) or str(first).lstrip().startswith(("[", "{"))
    if not (is_nested or is_blank(first)):
        record.asked.discard(name)
        return []
    return record.optional(name, read) or []


def _options(value: Any) -> dict[str, Any]:
    if not isinstance(options := unpacked(value), dict):
        raise BadValue("a JSON object", value)
    return {key: item for key, item in options.items() if item is not None}


class FormRules(NamedTuple):
    """What a model brings to that choice."""

    as_chat: bool = False
    marks: TurnMarks = TurnMarks()
    knows_markup: bool = False
    """Whether it takes a prompt that its template has rendered for a chat, even without `as_chat`.
    A model that trained here may have learnt such prompts as plain text."""
    prompt_ends_line: bool = True

    @classmethod
    def of(cls, tokenization: Tokenization | None) -> "FormRules":
        if tokenization is None:
            return cls()
        mode = tokenization.mode
        has_foreign_head = mode.from_elsewhere and mode.read_at != "response"
        settings = tokenization.settings
        return cls(
            settings.as_chat, tokenization.marks, has_foreign_head, settings.prompt_ends_line
        )


class Surroundings:
    """A record's `system`, `history` and `tools`. A text that gets any of them is a chat.

    They are read only for a text that can take them, so that they count as unused beside another.
    """

    def __init__(self, record: Record, ends_line: bool = False) -> None:
        """`ends_line` says whether a line break follows a plain prompt."""
        self._record, self._ends_line = record, ends_line

    def __bool__(self) -> bool:
        return any(self._columns)

    @functools.cached_property
    def _columns(self) -> tuple[str | None, Messages, list[Any]]:
        record = self._record
        if record.names().isdisjoint(COLUMNS):
            return None, [], []
        schemas = _listed(record, "tools", tools.schemas)
        schemas = schemas or _listed(record, "functions", tools.schemas)
        return record.optional("system", _system), _listed(record, "history", _history), schemas

    def form(self, draft: DraftText, rules: FormRules) -> Words:
        prompt, response = draft.prompt, draft.response
        if not (isinstance(prompt, str) and isinstance(response, str)):
            return self._chat(as_turns(prompt, "user") if prompt else [], response, draft)
        recast = _as_chat(draft)
        if recast and self:
            return self._chat(*recast, draft)
        may_be_rendered = rules.as_chat or rules.knows_markup or draft.in_one_piece or not prompt
        if may_be_rendered and (rendered := _templated(draft, rules.marks)):
            return rendered
        if recast and rules.as_chat:
            return self._chat(*recast, draft)
        if self._ends_line and rules.prompt_ends_line and not draft.in_one_piece:
            prompt = ending_its_line(prompt)
        return Plain(prompt, response, draft.step_ends, draft.finished)

    def _chat(self, prompt: Messages, response: Content, draft: DraftText) -> Chat:
        """`chat_template_kwargs` are TRL's."""
        schemas = self._columns[2]
        arguments: dict[str, object] = {"tools": schemas} if schemas else {}
        arguments |= self._record.optional("chat_template_kwargs", _options) or {}
        if prompt or isinstance(response, str) or response[0].role != "system":
            prompt = self._before(prompt)
        else:  # Texts that differ in their system turns have no prompt in common.
            response = self._before(response)
        return Chat(prompt, response, draft.step_ends, draft.finished, arguments)

    def _before(self, turns: Messages) -> Messages:
        """A system turn or a history that the turns start with already is not repeated."""
        told, history, _ = self._columns
        if not (told or history):
            return turns
        system = [Message("system", told)] if told else []
        if turns and turns[0].role == "system":
            system, turns = turns[:1], turns[1:]
            self._record.asked.discard("system")  # It is unused, unless it says the same.
        has_history = gists(turns[: len(history)]) == gists(history)
        return [*system, *([] if has_history else history), *turns]


def chosen_form(record: Record, drafts: list[Draft]) -> Literal["chat", "plain", ""]:
    """Of a record whose prompt and responses could be either. Empty for any other."""
    if not drafts or not any(map(record.has, PROMPTS)) or any(map(record.has, CHATS)):
        return ""
    if isinstance(drafts[0].forms[0], Chat):
        return "chat"
    return "plain" if _as_chat(drafts[0].texts[0]) else ""


def _as_chat(draft: DraftText) -> tuple[Messages, Content] | None:
    """A plain text's prompt and response as turns, if it has both."""
    prompt, response = draft.prompt, draft.response
    if not (isinstance(prompt, str) and isinstance(response, str)):
        return None
    if (prompt or response).startswith("\n\n"):
        turns = chat.transcript_turns(prompt if draft.step_ends else prompt + response)
        if turns and not draft.step_ends:
            is_reply = turns[-1].role == "assistant"
            return turns[:-1], turns[-1].content if is_reply else turns[-1:]
        if turns and turns[-1] == Message("assistant", ""):
            return turns[:-1], response
    return None if draft.in_one_piece or not prompt else ([Message("user", prompt)], response)


def _templated(draft: DraftText, marks: TurnMarks) -> Templated | None:
    """If it is a chat that the template has rendered."""
    prompt, response = str(draft.prompt), str(draft.response)
    if (draft.step_ends and not prompt) or (whole := marks.unended(prompt + response)) is None:
        return None
    start = len(marks.opening + prompt.removeprefix(marks.bos)) if prompt else 0
    said = response if draft.step_ends else whole[start:]
    is_open = whole.endswith((prompt + response).removeprefix(marks.bos))
    return Templated(whole[:start], said, draft.step_ends, draft.finished, is_open)
