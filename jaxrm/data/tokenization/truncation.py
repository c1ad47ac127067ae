"""Cuts the texts of an example to length together, so that they keep one prompt."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxrm.data.config import Truncation
from jaxrm.data.example import Text, Turn
from jaxrm.data.prefixes import common_length
from jaxrm.data.tokenization.texts import Tokenization


def truncate(
    tokenization: Tokenization, texts: Sequence[Text], side: Truncation, keep_ending: bool
) -> list[Text]:
    """Cut every text to `max_length` tokens. A step's labels are cut with its last token.

    From the left or the middle, all texts first lose the same tokens, and only ones that they
    share. What is then still too long loses its own middle, or else its end. With `keep_ending`,
    a text still ends as it did, so it is scored at the same kind of token as a short one. A
    turn whose branch is then too long is lost.
    """
    limit = tokenization.settings.max_length
    if max(text.longest_branch for text in texts) <= limit:
        return list(texts)
    excess = max(map(tokenization.length, texts)) - limit
    first = texts[0]
    head = _task_length(first, limit) if side == "middle" else first.leading
    if side in ("left", "middle"):
        shared = min(common_length(first.ids, text.ids) for text in texts)
        skip = max(min(excess, shared - head - first.trailing - 1), 0)
        texts = [_without(text, head, head + skip) for text in texts]
    cut = []
    for text in texts:
        if (excess := len(text.ids) - limit) > 0:
            trailing = min(text.trailing, limit - 1) if keep_ending else 0
            start = min(head if side == "middle" else limit, limit - trailing)
            text = _without(text, start, start + excess)
        if text.turns:
            turns = tuple(turn if turn.stop <= limit else Turn() for turn in text.turns)
            has_response = any(turn.stop for turn in turns)
            text = dataclasses.replace(text, turns=turns, has_response=has_response)
        cut.append(text)
    return cut


def _task_length(text: Text, limit: int) -> int:
    """Return how many tokens a cut in the middle keeps at the start.

    That is the prompt, if it leaves a quarter of the `limit` for the end, and otherwise half.
    Where a long ending, such as a verdict's question, leaves less, it is half of what is left.
    """
    starts = (turn.start for turn in text.turns[text.greetings :] if turn.stop)
    task = min(starts, default=text.response_start)
    length, room = task if 0 < 4 * task <= 3 * limit else limit // 2, limit - text.trailing
    return length if 8 * length <= 7 * room or room <= 0 else room // 2


def _without(text: Text, start: int, stop: int) -> Text:
    """Return `text` without its tokens from `start` to `stop`.

    A step or a turn is lost with its last token, and a turn also with all its content.
    """
    if stop <= start:
        return text
    ids = np.concatenate([text.ids[:start], text.ids[stop:]])
    body = len(text.ids) - text.trailing

    def moved(index: int) -> int:
        return index - (min(max(index, start), stop) - start)

    def moved_turn(turn: Turn) -> Turn:
        is_blank = start <= turn.start and body <= stop
        if start < turn.shared <= stop or is_blank:
            return Turn()
        if turn.shared <= start:
            return turn
        return turn._replace(start=moved(turn.start), shared=moved(turn.shared))

    cut = dataclasses.replace(
        text,
        ids=ids,
        response_start=min(moved(text.response_start), len(ids) - 1),
        turns=tuple(map(moved_turn, text.turns)),
        has_response=text.has_response and (text.response_start < start or stop < body),
    )
    if len(text.step_ends):
        is_kept = text.step_ends < start
        if stop < body:  # Otherwise the ending that is kept would close a step that is not.
            is_kept |= text.step_ends >= stop
        ends = text.step_ends[is_kept]
        cut.step_ends = np.where(ends < start, ends, ends - (stop - start))
        cut.step_labels = text.step_labels[is_kept]
        cut.step_labels_known = text.step_labels_known[is_kept]
        if len(text.old_values):
            cut.old_values = text.old_values[is_kept]
    return cut
