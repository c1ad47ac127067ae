"""Shortens a long chat by whole turns, from between its opening and its end."""

import bisect
import functools
from collections.abc import Callable, Sequence

from jaxrm.data.example import Text, Turn
from jaxrm.data.forms import Chat, Form
from jaxrm.data.tokenization.texts import Tokenization


def without_middle_turns(
    tokenization: Tokenization, forms: Sequence[Form], uncut: Sequence[Text]
) -> list[Text]:
    """Return an example's chats with as few turns dropped as makes them fit `max_length`.

    They keep their task, and further opening turns in up to a third of the remaining room, since a
    goal often follows a first exchange about the rules. The result is empty if no turn can go.
    """
    limit = tokenization.settings.max_length
    chats = [form for form in forms if isinstance(form, Chat)]
    places = chats[0].droppable(len(chats) > 1) if chats else []
    if len(places) < 2:
        return []

    def tokenized(texts: Sequence[Chat]) -> list[Text]:
        return tokenization.tokenize([tokenization.render(text) for text in texts])

    @functools.cache
    def shortened(opening: int, ending: int) -> list[Text]:
        """Keep `opening` exchanges after the task and `ending` before the last, and tokenize."""
        return tokenized([chat.without(places[opening], places[-1 - ending]) for chat in chats])

    def size(opening: int, ending: int = 0) -> int:
        return max(map(tokenization.length, shortened(opening, ending)))

    opening = 0
    if not tokenization.settings.is_first_revision:
        first = chats[0]
        task = Chat(first.messages[: places[0]], [], arguments=first.arguments, **first.annotations)
        room = (limit - len(tokenized([task])[0].ids)) // 3
        opening = _most(len(places) - 2, lambda n: size(n) <= min(size(0) + room, limit))
    ending = _most(len(places) - 2 - opening, lambda n: size(opening, n) <= limit)
    texts = list(shortened(opening, ending))
    for text, whole, chat in zip(texts, uncut, chats, strict=True):
        if whole.turns:
            left = list(text.written())
            after = sum(turn.role == "assistant" for turn in chat.messages[places[-1 - ending] :])
            gap = max(len(left) - after, 0)
            left[gap:gap] = [Turn()] * (len(whole.turns) - len(left))
            text.turns = tuple(left)
    return texts


def _most(limit: int, fits: Callable[[int], bool]) -> int:
    """Return the largest count up to `limit` that fits, or 0. It tries none over twice as large."""
    low = 0
    while 2 * low + 1 <= limit and fits(2 * low + 1):
        low = 2 * low + 1
    counts = range(low + 1, min(2 * low, limit) + 1)
    return low + bisect.bisect(counts, False, key=lambda count: not fits(count))
