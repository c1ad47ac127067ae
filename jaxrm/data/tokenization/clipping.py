"""Takes out of very long texts what truncation is sure to cut, so that it is never tokenized."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxrm.data.prefixes import common_start
from jaxrm.data.tokenization.rendered import Rendered
from jaxrm.data.tokenization.texts import Tokenization

SHORTEST_WINDOW = 8192
CHARACTERS_PER_TOKEN = 8
"""The guess that sizes a first window, which grows until it really holds enough tokens."""
_SPARE_TOKENS = 64
"""Tokens beside a gap may differ from the whole text's, so they must be among those cut."""
_HEAD = 256
"""Characters that are left at the start, for the BOS."""


def clip(
    tokenization: Tokenization, texts: Sequence[Rendered], keeps_responses: bool
) -> list[Rendered]:
    """Return an example's `texts` without the characters that `truncate` is sure to cut.

    With `keeps_responses`, truncation will cut on the left where the prompt alone is too long.
    """
    limit = tokenization.settings.max_length
    side = tokenization.settings.truncate

    def count(text: Rendered, start: int, stop: int) -> int:
        part = Rendered(text.text[start:stop], True, escaped=text.escaped)
        return len(tokenization.tokenize([part])[0].ids)

    least = max(SHORTEST_WINDOW, CHARACTERS_PER_TOKEN * limit)
    is_short = all(len(text.text) <= 2 * least for text in texts)
    if is_short or side == "middle" or any(text.turns for text in texts):
        return list(texts)
    if keeps_responses and side == "right":
        start = min(text.response_start for text in texts)
        tokens = count(texts[0], 0, min(start, 4 * least))
        if tokens >= limit + _SPARE_TOKENS:
            side = "left"
            texts = [dataclasses.replace(t, prompt_fills_limit=True) for t in texts]
        elif start > 4 * least or tokens > limit - _SPARE_TOKENS - len(texts[0].ending):
            return list(texts)  # Only the whole text's tokens can tell which side is cut.

    def window(text: Rendered, edge: int, direction: int, room: int) -> tuple[int, float]:
        """Return the size of a window at `edge` with enough tokens, and their density."""
        size = least
        while 2 * size < room:
            start, stop = sorted((edge, edge + direction * size))
            if (tokens := count(text, start, stop)) >= limit + _SPARE_TOKENS:
                return size, tokens / size
            size *= 4
        return room, 0.0

    origin = 0
    if side == "left":  # What is kept starts at the end of the common prefix, or before it.
        origin = len(common_start(*(text.text for text in texts)))
        size, rate = window(texts[0], origin, -1, origin - _HEAD)
        texts = [_without(text, _HEAD, origin - size, rate) for text in texts]
        origin = _HEAD + size
    clipped = []
    for text in texts:
        stop = len(text.text) - len(text.ending)
        size, rate = window(text, origin, 1, stop - origin)
        clipped.append(_without(text, origin + size, stop, rate))
    return clipped


def _without(text: Rendered, start: int, stop: int, rate: float) -> Rendered:
    if stop <= start:
        return text
    places = np.array([text.response_start, *text.step_ends])
    response_start, *step_ends = (places - (places.clip(start, stop) - start)).tolist()
    return dataclasses.replace(
        text,
        text=text.text[:start] + text.text[stop:],
        response_start=response_start,
        step_ends=step_ends,
        tokens_clipped=text.tokens_clipped + round(rate * (stop - start)),
    )
