"""What an objective wants from one example: where to read, and the loss terms over the reads."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from jaxrm.data.example import Example, Floats, Ints


@dataclasses.dataclass(eq=False, slots=True)
class Terms:
    """Summands of the loss on scores. An objective keeps `members` and `values` constant."""

    reads: Ints
    """[terms, members]: which of the example's reads each term takes, counted across its texts."""
    targets: Floats
    """[terms, values]: whatever else the loss needs."""
    weights: Floats
    """[terms]"""
    mass: float
    """The example's share of the denominator by which a step's weights are divided."""


class SideInput(NamedTuple):
    """Ids that all of an example's tokens depend on, besides the tokens before them."""

    ids: Ints
    """Padded with -1, to one length for a whole data set."""
    room: int
    """A row has a place for one side input in every so many slots."""


@dataclasses.dataclass(eq=False, slots=True)
class Readouts:
    example: Example
    reads: tuple[Ints, ...] | None = None
    """For each text, the positions at which the head is read. With no head, a text's one read
    gives the summed log-probability of the tokens from `predict_from` on."""
    terms: Terms | None = None
    predict_from: tuple[int, ...] | None = None
    """For each text, the first token that counts in the language-model loss; at least 1."""
    dropout_seed: tuple[int, ...] | None = None
    """Names this visit to this example, for dropout on its reads."""
    side_input: SideInput | None = None

    @property
    def side_key(self) -> bytes:
        """Examples can share nodes only if this is equal."""
        return self.side_input.ids.tobytes() if self.side_input else b""

    def read(self, text: int) -> int:
        return len(self.reads[text]) if self.reads else 0

    def predicted(self, text: int) -> int:
        if self.predict_from is None:
            return 0
        return max(len(self.example.texts[text].ids) - self.predict_from[text], 0)

    def load(self, text: int) -> int:
        """The most slots that a text takes in any of its row's lists of read-outs."""
        return max(self.read(text), self.predicted(text)) if self.predict_from else self.read(text)


def last_tokens(example: Example) -> tuple[Ints, ...]:
    return tuple([_only(len(text.ids) - 1) for text in example.texts])


@functools.lru_cache(1 << 14)
def _only(position: int) -> Ints:
    return np.array([position], np.int32)
