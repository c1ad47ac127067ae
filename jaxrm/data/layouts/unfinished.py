"""A solution so far, exactly as it was written. It is scored with no ending after it."""

import itertools

from jaxrm.data.draft import Draft, DraftText
from jaxrm.data.layouts.base import PROMPTS_OR_CHATS, Layout, Reading, each, prompt_of
from jaxrm.data.record import Record, list_of, text


def _read(record: Record, reading: Reading) -> list[Draft]:
    if not reading.scoring:
        raise record.field_error("unfinished", "can be scored, but not trained or evaluated on")
    parts = record.get("unfinished", list_of(text))
    ends = list(itertools.accumulate(map(len, parts)))
    so_far = DraftText(prompt_of(record), "".join(parts), (), ends, [None] * len(ends))
    so_far.unfinished = True
    return [Draft([so_far])]


UNFINISHED = Layout("unfinished", "text", each(PROMPTS_OR_CHATS, "unfinished"), _read)
