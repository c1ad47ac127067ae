"""Where a sample ends. One machine reads its text, and the devices get a table of that machine."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxrm.data.tokenization.reasoning import REASONING, Reasoning, is_reasoning, opens_reasoning
from jaxrm.data.tokenization.texts import Rendered, Tokenization
from jaxrm.sampling.policy import End, Request

MATCHED = -1
_SPACE, _OTHER = "\u2029", "\U0010ffff"
"""They stand for all the characters, blank and not, that nothing looks for."""


def end_of_turn(tokenization: Tokenization) -> str:
    """The control token with which the chat template ends a reply. Empty if it has none."""
    tokenizer = tokenization.tokenizer
    if not tokenizer.chat_template:
        return ""
    ending = tokenization.marks.ending.lstrip()
    controls = (token.content for token in tokenizer.added_tokens_decoder.values())
    return max(filter(ending.startswith, controls), key=len, default="")


class _State(NamedTuple):
    """All that matters of a text so far."""

    tail: str
    """The longest start of a stop text, or of a mark of reasoning, that it ends with."""
    thinking: bool
    of_separator: str | None = None
    """Likewise of the separator. None while the step is blank."""


@dataclasses.dataclass(frozen=True)
class Stops:
    texts: tuple[str, ...] = ()
    """They end a sample, except inside its reasoning."""
    separator: str = ""
    """It ends a step, and stays in it. White space at the start of a step ends nothing."""
    end_of_turn: str = ""
    """It ends a sample anywhere, and is left out. For those who see no token ids."""
    reasoning: Reasoning = REASONING
    """Each mark makes an `Automaton` larger, so a model here has only its own."""

    def __bool__(self) -> bool:
        return bool(self.watched or self.separator)

    def finder(self, request: Request) -> "StopFinder":
        return StopFinder(self, self.start(request))

    @functools.cached_property
    def watched(self) -> tuple[str, ...]:
        marks = (*self.reasoning.opens, *self.reasoning.closes) if self.texts else ()
        return tuple(filter(None, (*self.texts, *marks, self.end_of_turn)))

    def start(self, request: Request) -> _State:
        prompt = request.prompt.text if isinstance(request.prompt, Rendered) else ""
        is_open = is_reasoning(request.begun) or opens_reasoning(prompt)
        return _State(_tail(request.begun, self.watched), bool(self.texts) and is_open)

    @functools.lru_cache(maxsize=1 << 16)  # noqa: B019
    def after(self, state: _State, character: str) -> tuple[_State, str, bool]:
        """The next state, the stop text that has just ended, and whether the separator has."""
        text = state.tail + character
        thinking = state.thinking and not text.endswith(self.reasoning.closes)
        live = [self.end_of_turn] if thinking else [self.end_of_turn, *self.texts]
        stop = max(filter(text.endswith, live), key=len, default="")
        of_separator, ends_step = state.of_separator, False
        if self.separator and (of_separator is not None or not character.isspace()):
            step = (of_separator or "") + character
            of_separator, ends_step = _tail(step, [self.separator]), step.endswith(self.separator)
        thinking = thinking or text.endswith(self.reasoning.opens)
        return _State(_tail(text, self.watched), thinking, of_separator), stop, ends_step


def _tail(text: str, watched: Collection[str]) -> str:
    starts = (whole[:length] for whole in watched for length in range(len(whole)))
    return max(filter(text.endswith, starts), key=len, default="")


class StopFinder:
    """Reads one sample, a piece at a time."""

    def __init__(self, stops: Stops, state: _State) -> None:
        self._stops, self._state = stops, state
        self._characters: list[str] = []
        self.end: End | None = None
        self.stop = ""
        """The stop text that ended the sample."""

    @property
    def text(self) -> str:
        """As `Sample.text`."""
        return "".join(self._characters)

    def read(self, piece: str, is_token: bool = False) -> bool:
        """Whether the sample has ended. A step keeps the rest of the token that ends it.

        Of a piece that may hold several tokens, it keeps the line breaks that follow.
        """
        for character in piece:
            if self.end and not is_token and character not in "\r\n":
                break
            self._characters.append(character)
            self._state, stop, ends_step = self._stops.after(self._state, character)
            if stop:
                self.end = "stop"
                if stop == self._stops.end_of_turn:
                    del self._characters[-len(stop) :]
                else:
                    self.stop = stop
                break
            if ends_step:
                self.end = "step"
        return self.end is not None


class Automaton:
    """`Stops.after` for whole tokens, by which a device draws no further than it needs to.

    It misses a character that is spelt in several tokens, so a `StopFinder` has the last word.
    """

    def __init__(self, stops: Stops, tokens: Sequence[str]) -> None:
        letters = sorted({*"".join(stops.watched), *stops.separator, _SPACE, _OTHER})
        tails = sorted({"", *(whole[:n] for whole in stops.watched for n in range(len(whole)))})
        states = [_State(*start) for start in itertools.product(tails, (False, True))]
        self.numbers = {state: number for number, state in enumerate(states)}
        by_letter = []
        for state in states:  # It grows as further states are reached.
            row = []
            for letter in letters:
                following, stop, ends_step = stops.after(state, letter)
                if following not in self.numbers:
                    self.numbers[following] = len(states)
                    states.append(following)
                row.append(MATCHED if stop or ends_step else self.numbers[following])
            by_letter.append(row)
        by_letter.append([MATCHED] * len(letters))
        self.table = _for_tokens(np.array(by_letter, np.int16), letters, tokens)
        """[tokens, states]: the next state, or `MATCHED`."""


def _for_tokens(by_letter: NDArray[np.int16], letters: list[str], tokens: Sequence[str]) -> NDArray:
    text = "".join(tokens)
    columns = {
        character: letters.index(
            character if character in letters else _SPACE if character.isspace() else _OTHER
        )
        for character in set(text)
    }
    spelt = np.array([columns[character] for character in text], np.int32)
    lengths = np.array([len(token) for token in tokens])
    starts = np.cumsum(lengths) - lengths
    table = np.tile(np.arange(len(by_letter) - 1, dtype=np.int16), (len(tokens), 1))
    for place in range(lengths.max()):
        longer = np.flatnonzero(lengths > place)
        table[longer] = by_letter[table[longer], spelt[starts[longer] + place, None]]
    return table
