"""RM-Bench: a right and a wrong reply, each concise, detailed, and detailed in Markdown."""

from jaxrm.data.draft import Draft
from jaxrm.data.layouts.base import Layout, Reading, chat_prompt_of, one_each, ranked, replies
from jaxrm.data.layouts.pairs import SIDES
from jaxrm.data.record import Record, list_of, text, unpacked

STYLES = 3


def has_styles(record: Record) -> bool:
    """In RewardBench 2 only the subset Ties has several right replies."""
    sides = (unpacked(record.raw(side)) if record.cells else record.raw(side) for side in SIDES)
    if not all(isinstance(s, list) and len(s) == STYLES and isinstance(s[0], str) for s in sides):
        return False
    return not record.has("num_correct") and str(record.raw("subset")).lower() != "ties"


def _read(record: Record, reading: Reading) -> list[Draft]:
    chosen, rejected = (
        one_each(record, side, record.get(side, list_of(text)), STYLES, "styles") for side in SIDES
    )
    draft = ranked(replies(chat_prompt_of(record), chosen + rejected), [1] * STYLES + [0] * STYLES)
    if not reading.scoring:  # The benchmark averages over its domains.
        draft.subset = record.optional("domain", text) or ""
    return [draft]


RM_BENCH = Layout("rm_bench", "preference", [("prompt", *SIDES)], _read, fits=has_styles)
