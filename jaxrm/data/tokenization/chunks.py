"""Renders a very long chat a chunk at a time.

Some templates, such as Gemma 4's, look through all later messages for each one. In one piece, their
time would grow with the square of the chat's length.
"""

import itertools
from collections.abc import Callable, Sequence

from jaxrm.data.message import Call, Message, Messages, first_of, linked
from jaxrm.data.prefixes import common_end

FEW_MESSAGES = 128
"""The most messages that are rendered in one piece."""
_CHUNK_EXCHANGES = 12

Render = Callable[[Messages], str]

_INFLUENTIAL: tuple[Callable[[Message], bool], ...] = (
    lambda turn: turn.role == "user",
    lambda turn: turn.role == "assistant" and not turn.calls,
    lambda turn: bool(turn.calls),
)
"""The kinds of turn whose presence changes how templates print the turns around them."""


def render_in_chunks(
    render: Render, turns: Messages, chunk_size: int = _CHUNK_EXCHANGES
) -> str | None:
    """Return the rendering of `turns`, or None if a chunk would change the text far from it.

    The text starts as the task and the chat's end, and earlier chunks are put in one by one. A
    short chat shows the change that each makes: the task, the chunk, and a sample of what comes
    after it. An exchange is an assistant's turn with all that answers it.
    """
    roles = [turn.role for turn in turns]
    task = first_of(turns, "user")
    starts = [n for n in range(task + 1, len(turns)) if roles[n] == "assistant" != roles[n - 1]]
    exchanges = [turns[a:b] for a, b in itertools.pairwise([*starts, len(turns)])]
    if len(exchanges) <= 2 * chunk_size:
        return None
    head = turns[: starts[0]]
    stop = len(exchanges) - chunk_size
    text = render(head + turns[starts[stop] :])
    nearest = dict[int, int]()
    while stop > 0:
        for number in reversed(range(stop, min(stop + chunk_size, len(exchanges)))):
            kinds = (
                k for k, tells in enumerate(_INFLUENTIAL) if any(map(tells, exchanges[number]))
            )
            nearest |= dict.fromkeys(kinds, number)
        later = _joined(exchanges, sorted({stop, stop + 1, *nearest.values()}))
        start = max(stop - chunk_size, 0)
        old = render(head + later)
        new = render(head + turns[starts[start] : starts[stop]] + later)
        kept = len(common_end(old, new))
        if not text.startswith(old[: len(old) - kept]):
            return None
        text = new[: len(new) - kept] + text[len(old) - kept :]
        stop = start
    return text


def works_in_chunks(render: Render) -> bool:
    """Return whether a sample renders the same in chunks. It won't if turns are numbered."""
    turns = [Message("user", "Task")]
    for number in range(12):
        thought = f"Thought {number}" if number % 3 else ""
        turns += [Message("assistant", "", thought, (Call("tool", {"number": number}),))]
        turns += [Message("tool", f"Result {number}")]
        if number % 4 == 1:
            turns += [Message("assistant", "Reply", thought), Message("user", "More")]
    turns = linked([*turns, Message("assistant", "Done")])
    plain = [Message(role, f"Turn {n}") for n in range(12) for role in ("user", "assistant")]
    return all(
        render_in_chunks(render, chat, chunk_size=3) == render(chat) for chat in (plain, turns)
    )


def _joined(exchanges: Sequence[Messages], numbers: Sequence[int]) -> Messages:
    return [turn for number in numbers for turn in exchanges[number]]
