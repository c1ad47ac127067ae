"""Renders the chat so far at each of the assistant's turns, in time linear in the chat's length."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from jaxrm.data.message import Messages
from jaxrm.data.prefixes import common_start
from jaxrm.data.tokenization.rendered import RenderedTurn
from jaxrm.data.tokenization.template import TemplateRefusal

FEW_TURNS = 32
"""The most turns for which each is rendered with all that came before it."""
_PROMPT_CHARACTERS = 64
"""An upper bound on the length of a generation prompt."""

ChatSoFar = tuple[str, int]
"""A chat that ends with one of the assistant's turns, and where that turn starts."""
NO_TURN = "", 0


def compressed_turns(whole: str, chats: Iterable[ChatSoFar]) -> list[RenderedTurn]:
    """Return each chat by how it differs from the `whole` text, or from the chat before it."""
    turns, last = [], ""
    for chat, start in chats:
        in_whole, in_last = (len(common_start(chat, other)) for other in (whole, last))
        shared = max(in_whole, in_last)
        turns.append(RenderedTurn(start, shared, chat[shared:], follows=in_last > in_whole))
        last = chat or last
    return turns


def expanded_turns(whole: str, turns: Iterable[RenderedTurn]) -> Iterator[ChatSoFar]:
    """Yield each turn's whole chat again, which undoes `compressed_turns`."""
    last = ""
    for turn in turns:
        chat = (last if turn.follows else whole)[: turn.shared] + turn.own
        yield chat, turn.start
        last = chat or last


class TurnRenderer:
    """This renders the chat so far at each of the assistant's turns.

    `render` takes the messages before a turn and that turn's index, and returns their chat.
    """

    def __init__(
        self, messages: Messages, whole: str, render: Callable[[Messages, int], ChatSoFar]
    ) -> None:
        self._messages = messages
        self._whole = whole
        self._render = render

    def turns(
        self, numbers: Sequence[int], keep: Callable[[int, ChatSoFar], ChatSoFar]
    ) -> list[RenderedTurn]:
        """Return a turn for each of these messages, which are all the assistant's last.

        `keep` is given each message's number and chat, and returns that chat or `NO_TURN`.
        """
        if len(numbers) > FEW_TURNS:
            with contextlib.suppress(TemplateRefusal):
                return compressed_turns(
                    self._whole, map(keep, numbers, self._from_windows(numbers))
                )
        return compressed_turns(self._whole, map(keep, numbers, map(self._exact, numbers)))

    def _exact(self, number: int) -> ChatSoFar:
        return self._render(self._messages[:number], number)

    def _from_windows(self, numbers: Sequence[int]) -> Iterator[ChatSoFar]:
        """Make each chat from the one before, by the change that its turn makes in a short one.

        A turn can change earlier text, as a user's does by dropping reasoning. But it can't
        change what is already as in the whole text, so windows start at the `unsettled` turn.
        A template that counts turns, say, fails the checks, and is refused here.
        """
        checked = {8, len(numbers) // 3, len(numbers) - 1}
        asking = (i for i, n in enumerate(numbers) if n and self._messages[n - 1].role == "user")
        first = next(asking, 0)
        task = self._messages[: numbers[first]]
        # DeepSeek's templates print a chat's first call and result unlike all others.
        pairs = itertools.pairwise(numbers[first:])
        calls = next((range(a, b) for a, b in pairs if self._messages[a].calls), range(0))
        last = NO_TURN
        unsettled = first
        in_whole = 0
        for index, number in enumerate(numbers):
            chat = None
            if index > first + 2:
                earlier = [self._messages[n] for n in calls if n < numbers[unsettled]]
                chat = self._next(last[0], task + earlier, numbers[unsettled : index + 1])
            if chat is None or index in checked:
                exact = self._exact(number)
                if chat not in (None, exact):
                    raise TemplateRefusal("the chat template needs all earlier turns")
                chat = exact
            if (shared := len(common_start(chat[0], self._whole))) > in_whole:
                unsettled = max(index - 1, first)
                in_whole = shared
            last = chat
            yield chat

    def _next(self, last: str, task: Messages, numbers: Sequence[int]) -> ChatSoFar | None:
        """Return the chat that ends with the last of `numbers`, given the one before it.

        In a long tool loop, its first turns stand for all: if the new turn leaves those as they
        were, it has changed nothing before the turn that it follows.
        """
        *_, previous, number = numbers
        windows = [task + self._messages[numbers[0] : previous]]
        if len(numbers) > 6:
            first_turns = self._messages[numbers[0] : numbers[3]]
            windows.insert(0, task + first_turns + self._messages[numbers[-3] : previous])
        for before in windows:
            old, old_start = self._render(before, previous)
            new, start = self._render(before + self._messages[previous:number], number)
            kept = len(common_start(old, new))
            is_local = before is windows[-1] or kept >= old_start - _PROMPT_CHARACTERS
            if is_local and last.endswith(old[kept:]):
                offset = len(last) - len(old)
                return last[: kept + offset] + new[kept:], start + offset
        return None
