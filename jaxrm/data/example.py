"""A tokenized record: what the trainer, the evaluator and the scorer all consume.

Nothing changes one once it is made. They are not frozen only because that doubles the time to make
one, and every process makes all of a step's.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Bools = NDArray[np.bool_]

Kind = Literal["text", "labelled", "preference", "steps", "document", "rollouts"]
"""What a record holds.

- `text`: one text with no label, to score or to learn from.
- `labelled`: one text with a label for each of the head's outputs.
- `preference`: two or more texts with ranks. A pair is (chosen, rejected).
- `steps`: one or more texts with labels at the ends of their steps.
- `document`: one text whose response is answered by a document.
- `rollouts`: one text with a step before each token that has a return, which is the step's label.
"""

NO_INTS: Ints = np.zeros(0, np.int32)
NO_FLOATS: Floats = np.zeros(0, np.float32)
NO_BOOLS: Bools = np.zeros(0, np.bool_)


class Turn(NamedTuple):
    """What the model wrote at one go, at the end of the chat as it saw that.

    That chat is the text's first `shared` tokens and then `own`. So a turn with tokens of its own
    is a branch, as where a template drops earlier reasoning. One that truncation took, or that a
    mask turns off, is empty. `own` may be `Spliced` from a limb, which other turns start with too.
    """

    start: int = 0
    shared: int = 0
    own: Ints = NO_INTS
    label: float = math.nan

    @property
    def stop(self) -> int:
        return self.shared + len(self.own)

    def parts(self) -> tuple[Ints, int, Ints]:
        """Return `own` as its limb, how many of that limb's tokens it starts with, and the rest."""
        own: Any = self.own
        return (
            (own.trunk, own.shared, own.own) if type(own) is Spliced else (own, len(own), NO_INTS)
        )


def branch_tokens(turns: Sequence[Turn]) -> int:
    """Return how many tokens these turns have besides their text's. A limb counts once."""
    limbs: dict[int, int] = {}
    for limb, length, _ in map(Turn.parts, turns):
        limbs[id(limb)] = max(limbs.get(id(limb), 0), length)
    return sum(limbs.values()) + sum(len(turn.parts()[2]) for turn in turns)


@dataclasses.dataclass(eq=False, slots=True)
class Text:
    """One token sequence. It is scored at its last token."""

    ids: Ints
    response_start: int = 0
    """Index of the token that holds the response's first character; 0 with no prompt."""
    labels: Floats = dataclasses.field(default_factory=lambda: NO_FLOATS)
    """One for each output of the head; empty for an unlabelled text."""
    labels_known: Bools = dataclasses.field(default_factory=lambda: NO_BOOLS)
    step_ends: Ints = dataclasses.field(default_factory=lambda: NO_INTS)
    """Index of the last token of each step."""
    step_labels: Floats = dataclasses.field(default_factory=lambda: NO_FLOATS)
    """From 0 (wrong) to 1 (right), one for each of `step_ends`."""
    step_labels_known: Bools = dataclasses.field(default_factory=lambda: NO_BOOLS)
    rank: int = 0
    """Place among the example's texts: lower is better, equal is a tie."""
    turns: tuple[Turn, ...] = ()
    """Only where they were asked for, and say more than `response_start` does."""
    old_values: Floats = dataclasses.field(default_factory=lambda: NO_FLOATS)
    """Of a rollout, one for each of `step_ends`: what its critic said then, or NaN."""

    # Only truncation reads the fields below, so the store does not keep them.
    leading: int = 0
    """The number of tokens at its start that are BOS or the like."""
    trailing: int = 0
    """The number of tokens at its end that are the terminator or the template's end of a turn."""
    greetings: int = 0
    """The number of its turns that come before the first user's turn."""
    has_response: bool = True
    """Whether any of its response is left."""

    @property
    def longest_branch(self) -> int:
        """Return the length of the text, or that of its longest branch if that is longer."""
        if not self.turns:
            return len(self.ids)
        return max(len(self.ids), *(turn.stop for turn in self.turns))

    @property
    def tree_size(self) -> int:
        """Return the number of tokens in the text and its branches together."""
        return len(self.ids) + branch_tokens(self.turns)

    def written(self) -> tuple[Turn, ...]:
        """The model's turns. A text that marks none has one: its response."""
        return self.turns or (Turn(self.response_start, len(self.ids)),)

    def branches(self) -> list["Branch"]:
        """The sequences that hold its turns. The first is the text itself."""
        trunk: dict[int, Turn] = {}
        others: list[dict[int, Turn]] = []
        on_limb: dict[int, dict[int, Turn]] = {}  # The turns of the branch that goes furthest.
        for number, turn in reversed(list(enumerate(self.written()))):
            limb, _, rest = turn.parts()
            if not len(turn.own):
                trunk |= {number: turn} if turn.stop else {}
            elif id(limb) in on_limb and not len(rest):
                on_limb[id(limb)][number] = turn
            else:
                others.append({number: turn})
                on_limb.setdefault(id(limb), others[-1])
        found = [Branch(self, dict(sorted(trunk.items())))]
        for turns in reversed(others):
            first, last = turns[min(turns)], turns[max(turns)]
            ids = cast(Ints, Spliced(self.ids, last.shared, last.own))  # type: ignore[abstract]
            found.append(Branch(Text(ids, first.start), dict(sorted(turns.items()))))
        return found


class Spliced(np.lib.mixins.NDArrayOperatorsMixin):
    """The array `trunk[:shared]` followed by `own`, which is made only while it is needed.

    A chat may branch at every turn, so copies would take the square of its length.
    """

    def __init__(self, trunk: Ints, shared: int, own: Ints) -> None:
        self.trunk, self.shared, self.own = trunk, shared, own

    def __len__(self) -> int:
        return self.shared + len(self.own)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice) or index.step:
            return self[:][index]
        start, stop, _ = index.indices(len(self))
        own = self.own[max(start - self.shared, 0) : max(stop - self.shared, 0)]
        return np.concatenate([self.trunk[start : min(stop, self.shared)], own])

    def __iter__(self) -> Iterator[int]:
        return iter(self[:])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # NumPy would take the address of a passing copy.
            raise AttributeError(name)
        return getattr(self[:], name)


class Branch(NamedTuple):
    text: Text
    turns: dict[int, Turn]
    """By their numbers among all the turns of the text that it branches from."""

    def written(self, first: int = 0) -> Ints:
        """The positions of the model's tokens, from `first` on."""
        spans = (np.arange(max(turn.start, first), turn.stop) for turn in self.turns.values())
        return np.concatenate([NO_INTS, *spans], dtype=np.int32)

    def turn_ends(self) -> Ints:
        return np.array([turn.stop - 1 for turn in self.turns.values()], np.int32)


@dataclasses.dataclass(eq=False, slots=True)
class Example:
    """The unit that `train.batch_size` counts."""

    texts: tuple[Text, ...]
    record: int = 0
    """Number of its record in the source, from 0. Nested solutions share one."""
    prompt_key: int = 0
    """A 63-bit hash of the task, or else of the prompt, or else of the texts' common start."""
    weight: float = 1.0
    margin: float = 0.0
    """By how much the better text should win."""
    preference: float = 1.0
    """The probability that the better-ranked text is the better one: a soft label."""
    subset: str = ""
    """The part of a benchmark that the record belongs to."""
    documents: tuple[Ints, ...] = ()
    """Passages, in the ids of the document encoder's tokenizer."""
    document_scores: Floats = dataclasses.field(default_factory=lambda: NO_FLOATS)
    answers: tuple[str, ...] = ()
    """Every answer that counts as right, for a record with a document."""
    tokens_cut: int = 0
    """How many tokens truncation took from its texts."""
    metadata: dict[str, Any] | None = None
    """For a trained model's input only: the record's `id`, counts of what was counts, and
    `place`: where the record is, and which of its examples this was before any were dropped."""
