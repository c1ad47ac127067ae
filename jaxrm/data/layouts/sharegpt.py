"""ShareGPT pairs: a conversation, and two last turns for it."""

from jaxrm.data.draft import Draft
from jaxrm.data.layouts.base import PROMPTS, Layout, Reading, chat_prompt_of, each
from jaxrm.data.layouts.pairs import SIDES, pair
from jaxrm.data.record import Record, unpacked

_CHATS = ("conversations", "messages")


def _read(record: Record, reading: Reading) -> list[Draft]:
    return pair(record, reading, chat_prompt_of(record, _CHATS))


def _holds_the_prompt(record: Record) -> bool:
    """UltraFeedback's `messages` does not: it repeats the chosen conversation."""
    turns = unpacked(record.raw(record.first_of(_CHATS) or ""))
    last = turns[-1] if isinstance(turns, list) and turns else None
    if isinstance(last, dict) and (last.get("role") or last.get("from")) in ("user", "human"):
        return True
    return not (record.first_of(PROMPTS) or isinstance(unpacked(record.raw("chosen")), list))


SHAREGPT = Layout("sharegpt", "preference", each(_CHATS, *SIDES), _read, fits=_holds_the_prompt)
