"""Cuts the texts of an example to length together, so that they keep one prompt."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxrm.data.config import Truncation
from jaxrm.data.example import Ints
from jaxrm.data.prefixes import common_length


class Tokenized(NamedTuple):
    """A tokenized text. Places in it are counted in tokens."""

    ids: Ints
    response_start: int
    step_ends: Sequence[int]
    opening: int
    """How many tokens at its start are BOS or the like."""
    closing: int
    """How many tokens at its end are the terminator or the template's end of a turn."""
    steps: slice = slice(None)
    """Which of the record's steps truncation has left."""
    has_response: bool = True


def truncate(
    texts: Sequence[Tokenized], limit: int, side: Truncation, keep_closing: bool
) -> list[Tokenized]:
    """Cuts every text to `limit` tokens.

    From the left, all texts lose the same tokens, and only ones that they share. What is then
    still too long is cut from the right. With `keep_closing`, a text still ends as it did, so it
    is scored at the same kind of token as a short one.
    """
    excess = max(len(text.ids) for text in texts) - limit
    if excess <= 0:
        return list(texts)
    skip = 0
    if side == "left":
        first = texts[0]
        shared = min(common_length(first.ids, text.ids) for text in texts)
        skip = max(min(excess, shared - first.opening - first.closing - 1), 0)
    return [_cut(text, skip, limit, keep_closing) for text in texts]


def _cut(text: Tokenized, skip: int, limit: int, keep_closing: bool) -> Tokenized:
    opening = text.opening
    ids = np.concatenate([text.ids[:opening], text.ids[opening + skip :]])
    body = len(ids)
    if body > limit:
        body = limit - (min(text.closing, limit - 1) if keep_closing else 0)
        ids = np.concatenate([ids[:body], ids[len(ids) - (limit - body) :]])
    start = max(text.response_start - skip, opening) if text.response_start else 0
    ends = np.array(text.step_ends, np.int64) - skip
    steps = slice(*np.searchsorted(ends, [opening, body]).tolist())
    first, kept = min(start, len(ids) - 1), ends[steps].tolist()
    return Tokenized(ids, first, kept, opening, text.closing, steps, start < body)
