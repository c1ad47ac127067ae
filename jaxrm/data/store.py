"""A store keeps one source's examples as a few flat tables, in memory or mapped from a folder.

The tables are not Arrow's because checkpoints keep a hash of these very bytes, by which a resumed
run knows its data.
"""

import bisect
import contextlib
import dataclasses
import functools
import hashlib
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxrm.data.config import Replies
from jaxrm.data.example import (
    NO_INTS,
    Example,
    Kind,
    QuestionBranch,
    Spliced,
    Text,
    Turn,
    branch_tokens,
)
from jaxrm.data.prefixes import Indices, sort_sequences, tree_size
from jaxrm.data.question import Question

# An (x_start, x_stop) pair is a slice of table x.
_TABLES: dict[str, np.dtype] = {
    "examples": np.dtype(
        [
            (f"{x}_{end}", "<i8")
            for x in ("texts", "documents", "notes")
            for end in ("start", "stop")
        ]
        + [("record", "<i8"), ("prompt_key", "<i8"), ("tokens_cut", "<i8"), ("tree_size", "<i8")]
        + [("weight", "<f8"), ("margin", "<f8"), ("preference", "<f8")]
    ),
    "texts": np.dtype(
        [(f"{x}_{end}", "<i8") for x in ("ids", "labels", "step_ends") for end in ("start", "stop")]
        + [("response_start", "<i4"), ("rank", "<i4")]
    ),
    "ids": np.dtype("<i4"),
    "labels": np.dtype("<f4"),
    "labels_known": np.dtype("?"),
    "step_ends": np.dtype("<i4"),
    "step_labels": np.dtype("<f4"),
    "step_labels_known": np.dtype("?"),
    "documents": np.dtype([("document_ids_start", "<i8"), ("document_ids_stop", "<i8")]),
    "document_ids": np.dtype("<i4"),
    "document_scores": np.dtype("<f4"),
    "notes": np.dtype("u1"),  # JSON: an example's subset, answers and any metadata.
    "turns": np.dtype(
        [(x, "<i8") for x in ("text", "start", "shared", "turn_ids_start", "turn_ids_stop")]
        + [("label", "<f4")]
    ),
    "turn_ids": np.dtype("<i4"),
    # A turn's own tokens start with the first `length` of a prefix. Its row has only the rest.
    "branch_prefixes": np.dtype(
        [(x, "<i8") for x in ("turn", "turn_ids_start", "turn_ids_stop", "length")]
    ),
    "old_values": np.dtype("<f4"),  # Beside `step_ends`, where the examples are rollouts.
    # The ids of a question are its `own` tokens, and then those of its options' labels.
    "questions": np.dtype(
        [(x, "<i8") for x in ("text", "shared", "own")]
        + [(f"question_{x}_{end}", "<i8") for x in ("ids", "notes") for end in ("start", "stop")]
    ),
    "question_ids": np.dtype("<i4"),
    "question_notes": np.dtype("u1"),  # JSON: the fields of a `Question`.
}
_HASHED_IF_USED = (
    *("turns", "turn_ids", "branch_prefixes", "old_values"),
    *("questions", "question_ids", "question_notes"),
)
"""These tables are hashed only if they have rows, so that older checkpoints' fingerprints hold."""
_SORTED = "sorted.npy"
_SUMMARY = "summary.json"


@dataclasses.dataclass
class Summary:
    """A summary says what a source held, and what became of it."""

    source: str
    layout: str
    kind: Kind
    nested: bool
    label_names: Sequence[str]
    unused_columns: Sequence[str]
    records: int = 0
    dropped: dict[str, int] = dataclasses.field(default_factory=dict)
    skipped: list[str] = dataclasses.field(default_factory=list)
    max_id: int = 0
    fingerprint: str = ""
    """A hash of the tokens and labels that jaxrm made of the records."""
    checksum: str = ""
    """For training data, a hash of the records as the source or a user's layout gave them."""
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    warnings: dict[str, tuple[int, str]] = dataclasses.field(default_factory=dict)
    """For each warning, how many records it is about, and where the first is."""
    spaced_answers: int = 0
    """How many records have a verdict whose words start with a space."""
    has_plain_texts: bool = False
    """Whether any text was not a chat."""
    forms: dict[str, int] = dataclasses.field(default_factory=dict)
    """How many prompts were rendered as a "chat", and how many as "plain" text."""
    replies: Replies = "auto"
    """How its chats' last replies were rendered."""
    has_tasks: bool = False
    has_runs: bool = False
    """Whether the model wrote several turns of some chat."""
    lists_results: bool = False
    """Whether a user's layout gave a list of results for some record."""
    own_layouts: dict[int, str] = dataclasses.field(default_factory=dict)
    """The layout of each record of a list that is not in `layout`, by the record's number."""
    trials: dict[str, dict[str, list[int]]] = dataclasses.field(default_factory=dict)
    """The numbers of the records that have a task id, by their file and their `tasks.opening`."""

    def warn(self, messages: Iterable[str], where: str) -> None:
        for message in dict.fromkeys(messages):
            count, first = self.warnings.get(message, (0, where))
            self.warnings[message] = count + 1, first


class Store:
    """A store gives random access to examples, whose arrays are read-only views of its tables."""

    def __init__(self, tables: Mapping[str, np.ndarray], summary: Summary) -> None:
        self.tables = tables
        self.summary = summary

    @classmethod
    def in_memory(cls, batches: Iterable[Sequence[Example]], summary: Summary) -> "Store":
        files = {name: io.BytesIO() for name in _TABLES}
        _write(batches, files, summary)
        tables = {name: np.frombuffer(files[name].getvalue(), _TABLES[name]) for name in files}
        return cls(tables, summary)

    @classmethod
    def write(cls, batches: Iterable[Sequence[Example]], summary: Summary, folder: Path) -> None:
        with contextlib.ExitStack() as stack:
            files = {name: stack.enter_context((folder / name).open("wb")) for name in _TABLES}
            _write(batches, files, summary)
        np.save(folder / _SORTED, cls(_map_tables(folder, summary), summary).sorted)
        (folder / _SUMMARY).write_text(json.dumps(dataclasses.asdict(summary)))

    @classmethod
    def open(cls, folder: Path) -> "Store":
        """Map a store from disk. A missing or short file raises OSError, EOFError or ValueError."""
        summary = Summary(**json.loads((folder / _SUMMARY).read_text()))
        store = cls(_map_tables(folder, summary), summary)
        store.sorted = np.asarray(np.load(folder / _SORTED, mmap_mode="r"))
        return store

    def __len__(self) -> int:
        return len(self.tables["examples"])

    def __getitem__(self, index: int) -> Example:
        tables = self.tables
        row = tables["examples"][index].item()
        # The first six are where its texts, documents and notes start and stop.
        t0, t1, d0, d1, n0, n1, record, key, cut, _, weight, margin, preference = row
        notes = json.loads(tables["notes"][n0:n1].tobytes()) if n1 > n0 else ("", ())
        subset, answers, *metadata = notes
        texts = tuple(map(self._text, range(t0, t1), tables["texts"][t0:t1].tolist()))
        example = Example(texts, record, key, weight, margin, preference, subset, tokens_cut=cut)
        if d1 > d0:
            spans = tables["documents"][d0:d1].tolist()
            example.documents = tuple(tables["document_ids"][start:stop] for start, stop in spans)
            example.document_scores = tables["document_scores"][d0:d1]
        example.answers = tuple(answers)
        example.metadata = metadata[0] if metadata else None
        return example

    def _text(self, number: int, row: tuple[int, ...]) -> Text:
        # The first six are where its ids, labels and steps start and stop.
        i0, i1, l0, l1, s0, s1, response_start, rank = row
        tables = self.tables
        text = Text(tables["ids"][i0:i1], response_start, rank=rank)
        if l1 > l0:
            text.labels = tables["labels"][l0:l1]
            text.labels_known = tables["labels_known"][l0:l1]
        if s1 > s0:
            text.step_ends = tables["step_ends"][s0:s1]
            text.step_labels = tables["step_labels"][s0:s1]
            text.step_labels_known = tables["step_labels_known"][s0:s1]
            text.old_values = tables["old_values"][s0:s1]
        if len(tables["turns"]):
            text.turns = self._turns(number)
        if len(tables["questions"]):
            text.questions = self._questions(number)
        return text

    def _questions(self, text: int) -> tuple[QuestionBranch, ...]:
        rows, ids, notes = (self.tables[f"question{x}"] for x in ("s", "_ids", "_notes"))
        first, last = (bisect.bisect_left(rows["text"], n) for n in (text, text + 1))
        branches = []
        for _, shared, own, i0, i1, n0, n1 in rows[first:last].tolist():
            question = Question(*json.loads(notes[n0:n1].tobytes()))
            branches.append(
                QuestionBranch(question, shared, ids[i0 : i0 + own], ids[i0 + own : i1])
            )
        return tuple(branches)

    def _turns(self, text: int) -> tuple[Turn, ...]:
        turns = self.tables["turns"]
        ids = self.tables["turn_ids"]
        first, last = (bisect.bisect_left(turns["text"], n) for n in (text, text + 1))
        tokens = functools.cache(
            lambda start, stop: ids[start:stop]
        )  # A branch prefix is one object.
        rows = turns[first:last].tolist()
        result = [
            Turn(start, shared, tokens(ids_start, ids_stop), label)
            for _, start, shared, ids_start, ids_stop, label in rows
        ]
        prefixes = self.tables["branch_prefixes"]
        span = (bisect.bisect_left(prefixes["turn"], turn) for turn in (first, last))
        for turn, ids_start, ids_stop, length in prefixes[slice(*span)].tolist():
            own: Any = Spliced(tokens(ids_start, ids_stop), length, result[turn - first].own)  # type: ignore[abstract]
            result[turn - first] = result[turn - first]._replace(own=own)
        return tuple(result)

    def text_lengths(self) -> Indices:
        return self.tables["texts"]["ids_stop"] - self.tables["texts"]["ids_start"]

    def most_branches(self) -> int:
        """Return the most branches that any text has, with the text itself."""
        turns = self.tables["turns"]
        branching = turns["turn_ids_stop"] > turns["turn_ids_start"]
        with_prefixes = np.unique(turns["text"][self.tables["branch_prefixes"]["turn"]]).tolist()
        counted = (len(Text(NO_INTS, turns=self._turns(text)).branches()) for text in with_prefixes)
        return max([1 + int(np.bincount(turns["text"][branching]).max(initial=0)), *counted])

    def longest_branches(self) -> Indices:
        """Return each text's length, or that of its longest branch."""
        lengths = self.text_lengths()
        turns = self.tables["turns"]
        stops = turns["shared"] + turns["turn_ids_stop"] - turns["turn_ids_start"]
        stops[self.tables["branch_prefixes"]["turn"]] += self.tables["branch_prefixes"]["length"]
        np.maximum.at(lengths, turns["text"], stops)
        questions = self.tables["questions"]
        np.maximum.at(lengths, questions["text"], questions["shared"] + questions["own"])
        return lengths

    @functools.cached_property
    def sorted(self) -> Indices:
        """Return the examples' order by first text, and how much each shares with the last."""
        first = self.tables["examples"]["texts_start"]
        starts = self.tables["texts"]["ids_start"][first]
        return np.stack(sort_sequences(self.tables["ids"], starts, self.text_lengths()[first]))


def _map_tables(folder: Path, summary: Summary) -> dict[str, np.ndarray]:
    return {
        name: np.asarray(np.memmap(folder / name, _TABLES[name], "r", shape=size))
        if size
        else np.zeros(0, _TABLES[name])  # An empty file cannot be mapped.
        for name, size in summary.sizes.items()
    }


def _write(
    batches: Iterable[Sequence[Example]], files: Mapping[str, IO[bytes]], summary: Summary
) -> None:
    """Append the examples to the tables' files, and complete the summary."""
    summary.sizes = dict.fromkeys(_TABLES, 0)
    digests = {name: hashlib.sha256() for name in _TABLES}
    for batch in batches:
        rows = _Rows(summary.sizes)
        for example in batch:
            rows.add_example(example)
        for name, table in rows.tables().items():
            files[name].write(table.tobytes())
            digests[name].update(table.tobytes())
            if name in ("ids", "turn_ids", "question_ids"):
                summary.max_id = max(summary.max_id, int(table.max(initial=0)))
    hashed = (name for name in _TABLES if summary.sizes[name] or name not in _HASHED_IF_USED)
    whole = hashlib.sha256(b"".join(digests[name].digest() for name in hashed))
    summary.fingerprint = whole.hexdigest()


class _Rows:
    """This collects the rows that a batch adds to each table, and keeps `sizes` up to date."""

    def __init__(self, sizes: dict[str, int]) -> None:
        self._sizes = sizes
        self._pieces: dict[str, list[Any]] = {name: [] for name in _TABLES}

    def _add(self, name: str, rows: Any) -> tuple[int, int]:
        """Append `rows` to a table, and return where they start and stop."""
        start = self._sizes[name]
        if count := len(rows):
            self._pieces[name].append(rows)
            self._sizes[name] += count
        return start, start + count

    def add_example(self, example: Example) -> None:
        notes = b""
        metadata = [example.metadata] if example.metadata else []  # Training data has none.
        if example.subset or example.answers or metadata:
            notes = json.dumps([example.subset, example.answers, *metadata]).encode()
        self._add("document_scores", example.document_scores)
        size = tree_size([one.ids for text in example.texts for one in text.with_each_question()])
        for number, text in enumerate(example.texts, self._sizes["texts"]):
            if text.turns:
                self._add_turns(number, text.turns)
                size += branch_tokens(text.turns)
            for branch in text.questions:
                self._add_question(number, branch)
        row = (
            *self._add("texts", [self._text_row(text) for text in example.texts]),
            *self._add("documents", [self._add("document_ids", d) for d in example.documents]),
            *self._add("notes", np.frombuffer(notes, np.uint8)),
            example.record,
            example.prompt_key,
            example.tokens_cut,
            size,
            example.weight,
            example.margin,
            example.preference,
        )
        self._add("examples", [row])

    def _add_question(self, text: int, branch: QuestionBranch) -> None:
        start, _ = self._add("question_ids", branch.own)
        _, stop = self._add("question_ids", branch.options)
        notes = np.frombuffer(json.dumps(branch.question).encode(), np.uint8)
        row = text, branch.shared, len(branch.own), start, stop, *self._add("question_notes", notes)
        self._add("questions", [row])

    def _add_turns(self, text: int, turns: Sequence[Turn]) -> None:
        prefixes: dict[int, tuple[int, int]] = {}
        for turn in turns:
            prefix, length, rest = turn.parts()
            if id(prefix) not in prefixes or not length:
                prefixes[id(prefix)] = self._add("turn_ids", prefix)
            own = prefixes[id(prefix)]
            if prefix is not turn.own:
                self._add("branch_prefixes", [(self._sizes["turns"], *own, length)])
                own = self._add("turn_ids", rest)
            self._add("turns", [(text, turn.start, turn.shared, *own, turn.label)])

    def _text_row(self, text: Text) -> tuple[int, ...]:
        for name in ("labels_known", "step_labels", "step_labels_known", "old_values"):
            self._add(name, getattr(text, name))
        return (
            *self._add("ids", text.ids),
            *self._add("labels", text.labels),
            *self._add("step_ends", text.step_ends),
            text.response_start,
            text.rank,
        )

    def tables(self) -> dict[str, np.ndarray]:
        return {
            name: np.array([row for piece in pieces for row in piece], _TABLES[name])
            if _TABLES[name].names
            else np.concatenate(pieces).astype(_TABLES[name], copy=False)
            for name, pieces in self._pieces.items()
            if pieces
        }
