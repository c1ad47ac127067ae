"""ShareGPT pairs: a conversation, and two last turns for it."""

from jaxrm.data import chat
from jaxrm.data.draft import Draft
from jaxrm.data.layouts.base import Layout, Reading, chat_prompt_of, each
from jaxrm.data.layouts.context import PROMPTS
from jaxrm.data.layouts.pairs import SIDES, pair
from jaxrm.data.record import BadRecord, Record

_CHATS = ("conversations", "messages", "conversation", "context")


def _read(record: Record, reading: Reading) -> list[Draft]:
    prompt = chat_prompt_of(record, _CHATS)
    chosen = chat.as_turns(chat.content(record, "chosen"), "assistant")
    ends_with_chosen = len(prompt) > len(chosen) and prompt[-len(chosen) :] == chosen
    return pair(record, reading, prompt[: -len(chosen)] if ends_with_chosen else prompt)


def _holds_the_prompt(record: Record) -> bool:
    """UltraFeedback's `messages` does not: it repeats the chosen conversation."""
    name = record.first_of(_CHATS) or ""
    try:
        turns, chosen = chat.content(record, name), chat.content(record, "chosen")
    except BadRecord:
        return name != "context" and not record.first_of(PROMPTS)
    if isinstance(turns, str):
        return name != "context" and not record.first_of(PROMPTS)
    if turns[-1]["role"] != "assistant":
        return True
    return not (record.first_of(PROMPTS) or chosen[:1] == turns[:1])


SHAREGPT = Layout("sharegpt", "preference", each(_CHATS, *SIDES), _read, fits=_holds_the_prompt)
