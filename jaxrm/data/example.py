"""An example is a tokenized record, which training, evaluation and scoring all consume.

Nothing changes an example once it is built. The classes are not frozen only because that doubles
the time to make one, and every process makes all of a step's examples.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from jaxrm.data.question import Question

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Bools = NDArray[np.bool_]

Kind = Literal["text", "labelled", "preference", "steps", "document", "rollouts", "questions"]
"""What a record holds.

- `text`: one text with no label, to score or to learn from.
- `labelled`: one text with a label for each of the head's outputs.
- `preference`: two or more texts with ranks. A pair is (chosen, rejected).
- `steps`: one or more texts with labels at the ends of their steps.
- `document`: one text whose response is answered by a document.
- `rollouts`: one text with a step before each token that has a return, which is the step's label.
- `questions`: one or more texts with questions for a judge, of which some have labels.
"""

NO_INTS: Ints = np.zeros(0, np.int32)
NO_FLOATS: Floats = np.zeros(0, np.float32)
NO_BOOLS: Bools = np.zeros(0, np.bool_)


class Turn(NamedTuple):
    """A turn is what the model wrote at one go, at the end of the chat as the model saw it.

    That chat is the text's first `shared` tokens and then `own`. So a turn with tokens of its own
    is a branch, as where a template drops earlier reasoning. A turn that was truncated away or
    masked is empty. `own` may be `Spliced` from a branch prefix, which other turns share.
    """

    start: int = 0
    shared: int = 0
    own: Ints = NO_INTS
    label: float = math.nan

    @property
    def stop(self) -> int:
        return self.shared + len(self.own)

    def parts(self) -> tuple[Ints, int, Ints]:
        """Return `own` as its branch prefix, how many tokens of that it uses, and the rest."""
        own: Any = self.own
        if type(own) is Spliced:
            return own.trunk, own.shared, own.own
        return own, len(own), NO_INTS


def branch_tokens(turns: Sequence[Turn]) -> int:
    """Return how many tokens these turns have besides their text's. Shared ones count once."""
    prefixes: dict[int, int] = {}
    for prefix, length, _ in map(Turn.parts, turns):
        prefixes[id(prefix)] = max(prefixes.get(id(prefix), 0), length)
    return sum(prefixes.values()) + sum(len(turn.parts()[2]) for turn in turns)


class QuestionBranch(NamedTuple):
    """This is a question in tokens. A judge reads the text's first `shared` and then `own`."""

    question: Question
    shared: int
    own: Ints
    options: Ints
    """The id of each option's label."""


@dataclasses.dataclass(eq=False, slots=True)
class Text:
    """A text is one sequence of tokens, with its spans and labels."""

    ids: Ints
    response_start: int = 0
    """Index of the token that holds the response's first character; 0 with no prompt."""
    labels: Floats = dataclasses.field(default_factory=lambda: NO_FLOATS)
    """A label for each output of the head. It is empty for an unlabelled text."""
    labels_known: Bools = dataclasses.field(default_factory=lambda: NO_BOOLS)
    step_ends: Ints = dataclasses.field(default_factory=lambda: NO_INTS)
    """Index of the last token of each step."""
    step_labels: Floats = dataclasses.field(default_factory=lambda: NO_FLOATS)
    """A label for each of `step_ends`, from 0 (wrong) to 1 (right)."""
    step_labels_known: Bools = dataclasses.field(default_factory=lambda: NO_BOOLS)
    rank: int = 0
    """Its place among the example's texts: lower is better, and equal is a tie."""
    turns: tuple[Turn, ...] = ()
    """The model's turns, if the mode asks for them and they say more than `response_start` does."""
    old_values: Floats = dataclasses.field(default_factory=lambda: NO_FLOATS)
    """For a rollout, the critic's earlier value at each of `step_ends`, or NaN."""
    questions: tuple[QuestionBranch, ...] = ()
    """What a judge answers. A verdict is the one question of a text, and has no own tokens."""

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

    @property
    def has_question_branches(self) -> bool:
        """Return whether a judge answers questions that follow the text, and gives no verdict."""
        return bool(self.questions) and self.questions[0].question.type != "verdict"

    def with_each_question(self) -> list["Text"]:
        """Return the whole text that a judge reads for each question. With none, it is this one.

        The `labels` of such a text are the question's targets.
        """
        if not self.has_question_branches:
            return [self]
        return [
            Text(np.concatenate([self.ids[:shared], own]), self.response_start, np.array(q.targets))
            for q, shared, own, _ in self.questions
        ]

    def written(self) -> tuple[Turn, ...]:
        """Return the model's turns. A text that marks none has one, which is its response."""
        return self.turns or (Turn(self.response_start, len(self.ids)),)

    def branches(self) -> list["Branch"]:
        """Return the sequences that hold its turns. The first is the text itself."""
        trunk: dict[int, Turn] = {}
        others: list[dict[int, Turn]] = []
        on_prefix: dict[int, dict[int, Turn]] = {}  # The turns of the branch that goes furthest.
        for number, turn in reversed(list(enumerate(self.written()))):
            prefix, _, rest = turn.parts()
            if not len(turn.own):
                if turn.stop:
                    trunk[number] = turn
            elif id(prefix) in on_prefix and not len(rest):
                on_prefix[id(prefix)][number] = turn
            else:
                others.append({number: turn})
                on_prefix.setdefault(id(prefix), others[-1])
        branches = [Branch(self, dict(sorted(trunk.items())))]
        for turns in reversed(others):
            first = turns[min(turns)]
            last = turns[max(turns)]
            ids = cast(Ints, Spliced(self.ids, last.shared, last.own))  # type: ignore[abstract]
            branches.append(Branch(Text(ids, first.start), dict(sorted(turns.items()))))
        return branches


class Spliced(np.lib.mixins.NDArrayOperatorsMixin):
    """This acts as the array `trunk[:shared]` followed by `own`, but builds that only on demand.

    A chat may branch at every turn, so copies would take the square of its length.
    """

    def __init__(self, trunk: Ints, shared: int, own: Ints) -> None:
        self.trunk = trunk
        self.shared = shared
        self.own = own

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
    """A branch is a token sequence that holds some of a text's turns."""

    text: Text
    turns: dict[int, Turn]
    """The turns in this branch, by their indices among all the turns of its text."""

    def written(self, first: int = 0) -> Ints:
        """Return the positions of the model's tokens, from `first` on."""
        spans = (np.arange(max(turn.start, first), turn.stop) for turn in self.turns.values())
        return np.concatenate([NO_INTS, *spans], dtype=np.int32)

    def turn_ends(self) -> Ints:
        """Return the position of each turn's last token."""
        return np.array([turn.stop - 1 for turn in self.turns.values()], np.int32)


@dataclasses.dataclass(eq=False, slots=True)
class Example:
    """An example is the unit that `train.batch_size` counts, such as one pair."""

    texts: tuple[Text, ...]
    record: int = 0
    """The index of its record in the source. The examples of one record share it."""
    prompt_key: int = 0
    """A 63-bit hash of the task, or else of the prompt, or else of the texts' common prefix."""
    weight: float = 1.0
    margin: float = 0.0
    """The amount by which the better text should win."""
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
    """Only a trained model's input has this. It holds the record's `id`, counts for warnings, and
    `place`: where the record is, and the example's index in it before any were dropped."""

    @property
    def questions(self) -> list[QuestionBranch]:
        """Return the questions of all its texts, in order."""
        return [branch for text in self.texts for branch in text.questions]
