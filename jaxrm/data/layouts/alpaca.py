"""Alpaca pairs: `instruction`, with optional `input`, `system` and `history`, read as a chat."""

from jaxrm.data.draft import Draft
from jaxrm.data.layouts.base import Layout, Reading, chat_prompt_of, ranked, replies
from jaxrm.data.layouts.context import two_texts
from jaxrm.data.layouts.pairs import SIDES, pair
from jaxrm.data.record import Record


def _read(record: Record, reading: Reading) -> list[Draft]:
    prompt = chat_prompt_of(record, ["instruction"])
    if record.has("chosen") or not record.has("output"):
        return pair(record, reading, prompt)
    return [ranked(replies(prompt, record.get("output", two_texts)), [1, 0])]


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
