"""LLMBar: `output_1` and `output_2`, read as chats, and in `label` the better one's number."""

from typing import Any

from jaxrm.data import chat
from jaxrm.data.draft import Draft
from jaxrm.data.layouts.base import Layout, Reading, chat_prompt_of, each, ranked, replies
from jaxrm.data.layouts.context import PROMPTS
from jaxrm.data.record import BadValue, Record, integer

_OUTPUTS = ("output_1", "output_2")


def _winner(value: Any) -> int:
    if isinstance(value, bool) or (winner := integer(value)) not in (1, 2):
        raise BadValue("1 or 2, the number of the better output", value)
    return winner


def _read(record: Record, reading: Reading) -> list[Draft]:
    name = record.first_of(["label", "preference"]) or "label"  # AlpacaFarm has the second.
    winner = reading.label(record, name, _winner)
    texts = replies(chat_prompt_of(record), [chat.content(record, side) for side in _OUTPUTS])
    return [ranked(texts, [winner == 1, winner == 2])]


LLMBAR = Layout(
    "llmbar", "preference", each(PROMPTS, *_OUTPUTS), _read, fits=lambda r: not r.has("chosen")
)
