"""One state machine finds where a sample ends. The devices get it as a transition table."""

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
"""Placeholders for all the white space, and all the other characters, that no stop text has."""


def end_of_turn(tokenization: Tokenization) -> str:
    """Return the special token with which the chat template ends a reply, or "" if it has none."""
    tokenizer = tokenization.tokenizer
    if not tokenizer.chat_template:
        return ""
    ending = tokenization.marks.ending.lstrip()
    controls = (token.content for token in tokenizer.added_tokens_decoder.values())
    return max(filter(ending.startswith, controls), key=len, default="")


class _State(NamedTuple):
    """This is all that the state machine remembers of the text so far."""

    tail: str
    """The longest end of the text with which a stop text or a reasoning tag starts."""
    thinking: bool
    """Whether the text ends inside the reasoning."""
    separator_tail: str | None = None
    """The same as `tail`, for the step separator. It is None while the step is blank."""


@dataclasses.dataclass(frozen=True)
class Stops:
    """These are the texts at which a sample ends, with the state machine that finds them."""

    texts: tuple[str, ...] = ()
    """The stop texts, which end a sample anywhere but inside its reasoning."""
    separator: str = ""
    """The text that ends a step, and stays in it. White space at a step's start ends nothing."""
    end_of_turn: str = ""
    """The text that ends a sample anywhere, and is left out. Servers need it, as they send no
    ids."""
    reasoning: Reasoning = REASONING
    """The reasoning tags. Each makes a `StopAutomaton` larger, so a local model lists only its
    own."""

    def __bool__(self) -> bool:
        return bool(self.watched or self.separator)

    def finder(self, request: Request) -> "StopFinder":
        return StopFinder(self, self.start(request))

    @functools.cached_property
    def watched(self) -> tuple[str, ...]:
        """Return every text that the state machine looks for, apart from the separator."""
        marks = (*self.reasoning.opens, *self.reasoning.closes) if self.texts else ()
        return tuple(filter(None, (*self.texts, *marks, self.end_of_turn)))

    def start(self, request: Request) -> _State:
        """Return the state after the request's prompt."""
        prompt = request.prompt.text if isinstance(request.prompt, Rendered) else ""
        is_open = is_reasoning(request.response_so_far) or opens_reasoning(prompt)
        return _State(_tail(request.response_so_far, self.watched), bool(self.texts) and is_open)

    @functools.lru_cache(maxsize=1 << 16)  # noqa: B019
    def transition(self, state: _State, character: str) -> tuple[_State, str, bool]:
        """Return the next state, the stop text that has just ended, and whether a step has."""
        text = state.tail + character
        thinking = state.thinking and not text.endswith(self.reasoning.closes)
        live = [self.end_of_turn] if thinking else [self.end_of_turn, *self.texts]
        stop = max(filter(text.endswith, live), key=len, default="")
        separator_tail = state.separator_tail
        ends_step = False
        if self.separator and (separator_tail is not None or not character.isspace()):
            step = (separator_tail or "") + character
            separator_tail = _tail(step, [self.separator])
            ends_step = step.endswith(self.separator)
        thinking = thinking or text.endswith(self.reasoning.opens)
        return _State(_tail(text, self.watched), thinking, separator_tail), stop, ends_step


def _tail(text: str, watched: Collection[str]) -> str:
    """Return the longest end of `text` that is a proper prefix of a watched text."""
    starts = (whole[:length] for whole in watched for length in range(len(whole)))
    return max(filter(text.endswith, starts), key=len, default="")


class StopFinder:
    """This reads one sample a piece at a time, and finds where it ends."""

    def __init__(self, stops: Stops, state: _State) -> None:
        self._stops, self._state = stops, state
        self._characters: list[str] = []
        self.end: End | None = None
        self.stop = ""
        """The stop text that ended the sample."""

    @property
    def text(self) -> str:
        """Return the text so far, as `Sample.text` has it."""
        return "".join(self._characters)

    def read(self, piece: str, is_token: bool = False) -> bool:
        """Read the next piece, and return whether the sample has ended.

        A step keeps the rest of the token that ends it. If the piece may hold several tokens, the
        step keeps only the line breaks that follow.
        """
        for character in piece:
            if self.end and not is_token and character not in "\r\n":
                break
            self._characters.append(character)
            self._state, stop, ends_step = self._stops.transition(self._state, character)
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


class StopAutomaton:
    """This is `Stops.transition` as a table over tokens, by which a device stops decoding.

    It misses a character that is split over several tokens, so a `StopFinder` decides in the end.
    """

    def __init__(self, stops: Stops, tokens: Sequence[str]) -> None:
        alphabet = sorted({*"".join(stops.watched), *stops.separator, _SPACE, _OTHER})
        tails = sorted({"", *(whole[:n] for whole in stops.watched for n in range(len(whole)))})
        states = [_State(*start) for start in itertools.product(tails, (False, True))]
        self.state_ids = {state: number for number, state in enumerate(states)}
        by_character = []
        for state in states:  # It grows as further states are reached.
            row = []
            for symbol in alphabet:
                following, stop, ends_step = stops.transition(state, symbol)
                if following not in self.state_ids:
                    self.state_ids[following] = len(states)
                    states.append(following)
                row.append(MATCHED if stop or ends_step else self.state_ids[following])
            by_character.append(row)
        by_character.append([MATCHED] * len(alphabet))
        self.table = _for_tokens(np.array(by_character, np.int16), alphabet, tokens)
        """An array of shape [tokens, states] that holds the next state, or `MATCHED`."""


def _for_tokens(
    by_character: NDArray[np.int16], alphabet: list[str], tokens: Sequence[str]
) -> NDArray:
    """Turn a transition table over characters into one over whole tokens."""
    text = "".join(tokens)

    def column_of(character: str) -> int:
        if character in alphabet:
            return alphabet.index(character)
        return alphabet.index(_SPACE if character.isspace() else _OTHER)

    columns = {character: column_of(character) for character in set(text)}
    symbols = np.array([columns[character] for character in text], np.int32)
    lengths = np.array([len(token) for token in tokens])
    starts = np.cumsum(lengths) - lengths
    table = np.tile(np.arange(len(by_character) - 1, dtype=np.int16), (len(tokens), 1))
    for place in range(lengths.max()):
        longer = np.flatnonzero(lengths > place)
        table[longer] = by_character[table[longer], symbols[starts[longer] + place, None]]
    return table
