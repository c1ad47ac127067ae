"""What an objective wants from one example: where to read, and the loss terms over the reads."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxrm.data.example import NO_INTS, Branch, Example, Floats, Ints, Text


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
    gives the summed log-probability of the tokens to `predict`."""
    terms: Terms | None = None
    predict: tuple[Ints, ...] | None = None
    """For each text, the positions of the tokens in the language-model loss. None is 0."""
    dropout_seed: tuple[int, ...] | None = None
    """Names this visit to this example, for dropout on its reads."""
    side_input: SideInput | None = None
    branches: tuple[Text, ...] = ()
    """Further texts to compute, for turns that the example's own don't hold."""

    @property
    def texts(self) -> tuple[Text, ...]:
        return self.example.texts + self.branches

    @property
    def side_key(self) -> bytes:
        """Examples can share nodes only if this is equal."""
        return self.side_input.ids.tobytes() if self.side_input else b""

    def read(self, text: int) -> int:
        return len(self.reads[text]) if self.reads else 0

    def predicted(self, text: int) -> int:
        return len(self.predict[text]) if self.predict else 0

    def positions(self, text: int) -> Ints:
        """Whose states are needed: those that are read, and then those that predict."""
        reads = self.reads[text] if self.reads else NO_INTS
        return np.concatenate([reads, self.predict[text] - 1]) if self.predict else reads

    def load(self, text: int) -> int:
        """The most slots that a text takes in any of its row's lists of read-outs."""
        return max(self.read(text), self.predicted(text))


def tokens_from(first: int, text: Text) -> Ints:
    """To predict. A text's first token can't be."""
    return np.arange(max(first, 1), len(text.ids), dtype=np.int32)


def branches_of(example: Example) -> list[tuple[int, Branch]]:
    """Each with the number of its text, in the order of `Readouts.texts`."""
    each = [text.branches() for text in example.texts]
    trunks = [(number, own[0]) for number, own in enumerate(each)]
    return trunks + [(number, branch) for number, own in enumerate(each) for branch in own[1:]]


def with_turn_ends(item: Readouts) -> Readouts:
    """Also read at the end of each turn. `part_turns` takes those scores out again."""
    branches = [branch for _, branch in branches_of(item.example)]
    return dataclasses.replace(
        item,
        reads=(*(item.reads or ()), *(branch.turn_ends() for branch in branches)),
        predict=item.predict and (*item.predict, *(NO_INTS for _ in branches)),
        branches=(*item.branches, *(branch.text for branch in branches)),
    )


def part_turns(example: Example, scores: Sequence[Floats]) -> tuple[list[Floats], list[Floats]]:
    """The item's own scores, and for each text a row for each turn. That of a cut turn is NaN."""
    branches = branches_of(example)
    turns = [np.full((len(t.written()), scores[0].shape[1]), np.nan, "f") for t in example.texts]
    for (number, branch), rows in zip(branches, scores[-len(branches) :], strict=True):
        turns[number][list(branch.turns)] = rows
    return list(scores[: -len(branches)]), turns


def last_tokens(example: Example) -> tuple[Ints, ...]:
    return tuple([_only(len(text.ids) - 1) for text in example.texts])


@functools.lru_cache(1 << 14)
def _only(position: int) -> Ints:
    return np.array([position], np.int32)
