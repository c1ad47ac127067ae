"""Define what an objective wants from one example: where to read, and the loss terms there.

A **read** is a position in a text at which the head gives a score. A **term** is one summand of the
loss, which takes the scores of a fixed number of reads, its **members**. An objective returns both
in a `Readouts`, and never sees rows, padding or devices. For a pair, that is:

    terms = Terms(
        reads=np.array([[0, 1]]),  # One term, which takes the read of each text.
        targets=np.zeros((1, 0), np.float32),
        weights=np.array([example.weight], np.float32),
        mass=example.weight,
    )
    Readouts(example, last_tokens(example), terms)
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxrm.data.example import NO_INTS, Branch, Example, Floats, Ints, Text


@dataclasses.dataclass(eq=False, slots=True)
class Terms:
    """These are one example's summands of the loss on scores.

    A step's loss is the sum of each term's value times its weight, over all examples, divided by
    the sum of their `mass`. The sizes of the axes `members` and `values` must be the same in every
    example, while the number of terms may differ.
    """

    reads: Ints
    """[terms, members], integers: the reads whose scores each term takes.

    The example's reads are numbered from 0: those of its first text, then those of its second, and
    so on. With one read for each text, these are the indices of the texts.
    """
    targets: Floats
    """[terms, values], float32: whatever else `Objective.loss` needs, such as a label."""
    weights: Floats
    """[terms], float32: each term's weight. `example.weight` counts only if it is included here."""
    mass: float
    """The example's part of the step's denominator. For a weighted mean, the sum of `weights`."""


class SideInput(NamedTuple):
    """A side input holds ids that all of an example's tokens depend on, such as a document's."""

    ids: Ints
    """The ids, padded with -1 to one length for a whole data set."""
    room: int
    """The number of slots that it takes: a row can list one side input for every so many slots."""


@dataclasses.dataclass(eq=False, slots=True)
class Readouts:
    """This says what to compute for one example: scores, loss terms and token losses.

    Positions count a text's tokens from 0. `reads` and `predict` have an integer array for each of
    `texts`, which may be empty. All examples of a step must set the same fields.
    """

    example: Example
    reads: tuple[Ints, ...] | None = None
    """For each text, the positions at which the head is read. `last_tokens` gives the usual ones.

    A score at a position has seen the tokens up to and including it. For a model with no head, a
    text's one read gives the summed log-probability of its tokens in `predict`.
    """
    terms: Terms | None = None
    """The loss terms over the reads, or None if there is no loss on scores."""
    predict: tuple[Ints, ...] | None = None
    """For each text, the positions of the tokens that the language-model loss predicts.

    Position 0 is not allowed, since no token comes before it. See `tokens_from`.
    """
    dropout_seed: tuple[int, ...] | None = None
    """The seed for dropout at this example's reads, which the trainer sets."""
    side_input: SideInput | None = None
    branches: tuple[Text, ...] = ()
    """Further texts to compute, for turns of a chat that are no prefix of the example's texts."""
    options: tuple[Ints, ...] | None = None
    """For a judge, each text's token ids whose logits its reads give, in the place of a head's."""

    @property
    def texts(self) -> tuple[Text, ...]:
        """Return all texts to compute: the example's, and then the `branches`."""
        return self.example.texts + self.branches

    @property
    def side_key(self) -> bytes:
        """Return the side input's bytes. Examples can share tokens only if these are equal."""
        return self.side_input.ids.tobytes() if self.side_input else b""

    def read(self, text: int) -> int:
        """Return the number of reads in the text with this index."""
        return len(self.reads[text]) if self.reads else 0

    def predicted(self, text: int) -> int:
        """Return the number of tokens to predict in the text with this index."""
        return len(self.predict[text]) if self.predict else 0

    def positions(self, text: int) -> Ints:
        """Return the positions whose hidden states are needed: to be read, and then to predict."""
        reads = self.reads[text] if self.reads else NO_INTS
        return np.concatenate([reads, self.predict[text] - 1]) if self.predict else reads

    def load(self, text: int) -> int:
        """Return the larger of a text's numbers of reads and of tokens to predict."""
        return max(self.read(text), self.predicted(text))


def tokens_from(first: int, text: Text) -> Ints:
    """Return the positions from `first` to the text's end, for `Readouts.predict`.

    Position 0 is left out, since a text's first token can't be predicted.
    """
    return np.arange(max(first, 1), len(text.ids), dtype=np.int32)


def branches_of(example: Example) -> list[tuple[int, Branch]]:
    """Return (index of a text, branch) for all branches, in the order of `Readouts.texts`."""
    by_text = list(enumerate(text.branches() for text in example.texts))
    trunks = [(number, branches[0]) for number, branches in by_text]
    others = [(number, branch) for number, branches in by_text for branch in branches[1:]]
    return trunks + others


def with_turn_ends(item: Readouts) -> Readouts:
    """Return `item` with a read at the end of each turn too. See also `split_turn_scores`."""
    branches = [branch for _, branch in branches_of(item.example)]
    return dataclasses.replace(
        item,
        reads=(*(item.reads or ()), *(branch.turn_ends() for branch in branches)),
        predict=item.predict and (*item.predict, *(NO_INTS for _ in branches)),
        branches=(*item.branches, *(branch.text for branch in branches)),
    )


def split_turn_scores(
    example: Example, scores: Sequence[Floats]
) -> tuple[list[Floats], list[Floats]]:
    """Split the scores of `with_turn_ends` into the original reads' and the turns'.

    The second result has an array for each text, with a row for each turn. The row of a turn that
    was truncated away is NaN.
    """
    branches = branches_of(example)
    outputs = scores[0].shape[1]
    turns = [np.full((len(text.written()), outputs), np.nan, np.float32) for text in example.texts]
    for (number, branch), rows in zip(branches, scores[-len(branches) :], strict=True):
        turns[number][list(branch.turns)] = rows
    return list(scores[: -len(branches)]), turns


def with_questions(item: Readouts) -> Readouts:
    """Return what a judge computes for `item`, or `item` itself if its texts have no questions.

    A verdict is read where `item` says. Other questions each become a text, read at its end.
    """
    example = item.example
    if item.options is not None or not example.texts[0].questions:
        return item
    options = tuple(branch.options for branch in example.questions)
    if not example.texts[0].has_question_branches:
        owners = [owner for owner, _ in branches_of(example)] if item.branches else []
        return dataclasses.replace(item, options=options + tuple(options[n] for n in owners))
    texts = tuple(one for text in example.texts for one in text.with_each_question())
    asked = dataclasses.replace(example, texts=texts)
    return Readouts(asked, last_tokens(asked), options=options)


def last_tokens(example: Example) -> tuple[Ints, ...]:
    """Return one read for each of the example's texts, at its last token, for `Readouts.reads`.

    The arrays are cached and shared between examples, so they must not be changed.
    """
    return tuple([_single_read(len(text.ids) - 1) for text in example.texts])


@functools.lru_cache(1 << 14)
def _single_read(position: int) -> Ints:
    return np.array([position], np.int32)
