"""The columns that any layout may have around its texts: `system`, `history` and `tools`."""

from typing import Any, Literal

from jaxrm.data import chat, tools
from jaxrm.data.draft import Draft, DraftText
from jaxrm.data.record import BadValue, Record, is_blank, list_of, text, unpacked

PROMPTS = ("prompt", "question", "problem", "instruction", "query", "input")
CHATS = ("messages", "conversations", "conversation")
COLUMNS = ("system", "history", "tools", "functions", "chat_template_kwargs")


def two_texts(value: Any) -> list[str]:
    if len(texts := list_of(text)(value)) != 2:
        raise BadValue("a list of two texts", value)
    return texts


def _history(value: Any) -> chat.Messages:
    """Messages, or pairs of what was asked and what was answered."""
    if (items := unpacked(value)) == []:
        return []
    if isinstance(items, list) and isinstance(items[0], dict):
        return chat.messages(items)
    return [
        message
        for asked, answered in list_of(two_texts)(value)
        for message in (chat.turn("user", asked), chat.turn("assistant", answered))
    ]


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


class Context:
    """What a record puts before each of its texts. A text that gets any of it is a chat."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._system = record.optional("system", text)
        self._history = _listed(record, "history", _history)
        self._tools = _listed(record, "tools", tools.schemas)
        self._tools = self._tools or _listed(record, "functions", tools.schemas)

    def __bool__(self) -> bool:
        return bool(self._system or self._history or self._tools)

    def template_arguments(self) -> dict[str, Any]:
        """TRL's `tools` and `chat_template_kwargs`."""
        options = self._record.optional("chat_template_kwargs", _options) or {}
        return {"tools": self._tools, **options} if self._tools else options

    def before(self, turns: chat.Messages) -> chat.Messages:
        """A system turn or a history that the turns start with already is not repeated."""
        system = [chat.turn("system", self._system)] if self._system else []
        if turns and turns[0]["role"] == "system":
            system, turns = turns[:1], turns[1:]
            self._record.asked.discard("system")  # It is unused, unless it says the same.
        has_history = chat.gists(turns[: len(self._history)]) == chat.gists(self._history)
        return [*system, *([] if has_history else self._history), *turns]


def apply(record: Record, drafts: list[Draft], as_chat: bool, all_chats: bool) -> None:
    """Gives each text its context, unless it is plain and nothing tells its prompt apart."""
    if not all_chats and record.names().isdisjoint(COLUMNS):
        return
    if not drafts or not (_is_chat(first := drafts[0].texts[0]) or _as_chat(first)):
        return
    context = Context(record)
    if not (context or as_chat or all_chats or _is_chat(first)):
        return
    arguments = context.template_arguments()
    for draft in drafts:
        draft.template_arguments = arguments
        for each in draft.texts if context or not as_chat else ():
            if not _is_chat(each):
                each.prompt, each.response = _as_chat(each) or (each.prompt, each.response)
            turns = chat.as_turns(each.prompt, "user") if each.prompt else []
            if turns or isinstance(each.response, str) or each.response[0]["role"] != "system":
                each.prompt = context.before(turns)
            else:  # Texts that differ in their system turns have no prompt in common.
                each.response = context.before(each.response)


def form(record: Record, drafts: list[Draft]) -> Literal["chat", "plain", ""]:
    """How a prompt and its responses are rendered. Empty for any other record."""
    if not drafts or not any(map(record.has, PROMPTS)) or any(map(record.has, CHATS)):
        return ""
    first = drafts[0].texts[0]
    return "chat" if _is_chat(first) else "plain" if _as_chat(first) else ""


def _is_chat(draft: DraftText) -> bool:
    return isinstance(draft.prompt, list) or isinstance(draft.response, list)


def _as_chat(draft: DraftText) -> tuple[chat.Messages, chat.Content] | None:
    """A plain text's prompt and response as turns, if it has both."""
    prompt, response = draft.prompt, draft.response
    assert isinstance(prompt, str) and isinstance(response, str)
    may_be_transcript = (prompt or response).startswith("\n\n") and not draft.step_ends
    if may_be_transcript and (turns := chat.transcript_turns(prompt + response)):
        return turns[:-1], turns[-1:]
    return None if draft.whole or not prompt else ([chat.turn("user", prompt)], response)
