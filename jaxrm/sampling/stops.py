"""Where a sample ends: found in its text, and foreseen from its tokens on the device."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

End = Literal["stop", "step", "length"]
"""An end token or a stop text; a step's separator; the limit of tokens."""
MATCHED = -1


@dataclasses.dataclass(frozen=True)
class Stops:
    texts: tuple[str, ...] = ()
    separator: str = ""
    """It ends a step, and stays in it. White space at the start of a step ends nothing."""

    def cut(self, text: str) -> tuple[str, End] | None:
        """The text up to the first thing that ends it. None if nothing does."""
        found: list[tuple[int, int, End]] = [
            (at + len(stop), at, "stop") for stop in self.texts if (at := text.find(stop)) >= 0
        ]
        said = len(text) - len(text.lstrip())
        if self.separator and (at := text.find(self.separator, said)) >= 0:
            found.append((at + len(self.separator), at + len(self.separator), "step"))
        if not found:
            return None
        _, kept, end = min(found)
        return text[:kept], end

    def automaton(self, tokens: Sequence[str]) -> NDArray[np.int16]:
        """[states, tokens]: the next state, or `MATCHED`. It only saves work: `cut` decides.

        A state is the part of a stop that the text ends with. In state 0 the text is blank so far.
        """
        stops = [*self.texts, *filter(None, [self.separator])]
        parts = sorted({stop[:n] for stop in stops for n in range(len(stop))})
        states = {part: number for number, part in enumerate(parts, 1)}
        starts = tuple(sorted(parts, key=len, reverse=True))

        def after(text: str) -> int:
            if any(stop in text for stop in stops):
                return MATCHED
            return states[next(part for part in starts if text.endswith(part))]

        table = np.tile(np.array([*map(after, tokens)], np.int16), (len(parts) + 1, 1))
        by_first = collections.defaultdict(list)
        for i, token in enumerate(tokens):
            by_first[token[:1]].append(i)
            if token[:1].isspace() or not token:
                is_stop = any(stop in token for stop in self.texts)
                table[0, i] = MATCHED if is_stop else after(token.lstrip()) if token.strip() else 0
        for part in filter(None, parts):
            tails = [part[n:] for n in range(len(part))]
            going_on = {s[len(tail)] for s in stops for tail in tails if s[:-1].startswith(tail)}
            for i in (i for first in ("", *going_on) for i in by_first[first]):
                table[states[part], i] = after(part + tokens[i])
        return table


def steps_of(text: str, separator: str) -> list[str]:
    """The steps that sampling a step at a time would have given. Joined, they are the text."""
    steps: list[str] = []
    stops = Stops(separator=separator)
    while text.strip():
        steps.append((stops.cut(text) or (text,))[0])
        text = text[len(steps[-1]) :]
    return [*steps[:-1], steps[-1] + text] if steps else [text]
