"""An example set is a data set as the trainer sees it: chosen examples of one or more sources."""

import bisect
import collections
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from jaxrm.data.example import Example, Kind
from jaxrm.data.layouts import layouts
from jaxrm.data.layouts.base import BuiltinLayout
from jaxrm.data.prefixes import Indices
from jaxrm.data.store import Store, Summary


class Part(NamedTuple):
    """A part is a subset of one store's examples."""

    store: Store
    chosen: Indices
    """The indices of its examples in the store, in rising order and without repeats."""

    @classmethod
    def whole(cls, store: Store) -> "Part":
        return cls(store, np.arange(len(store)))

    def column(self, name: str) -> np.ndarray:
        return self.store.tables["examples"][name][self.chosen]

    def sorted(self) -> tuple[Indices, Indices]:
        """Return `Store.sorted` for the chosen examples, as indices into `chosen`."""
        order, shared = self.store.sorted
        place = np.full(len(order), -1)
        place[self.chosen] = np.arange(len(self.chosen))
        kept = np.flatnonzero(place[order] >= 0)
        # Two sequences share the least that any neighbours between them share.
        between = np.minimum.reduceat(shared[: kept[-1] + 1], np.append(0, kept[:-1] + 1))
        return place[order[kept]], between


class ExampleSet:
    """This is a sequence of examples, with a summary of each source that they came from."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.summaries: list[Summary] = list({id(p.store): p.store.summary for p in parts}.values())
        self.parts = [part for part in parts if len(part.chosen)]
        self._starts = [0, *itertools.accumulate(len(part.chosen) for part in self.parts)]
        self.kind: Kind = self.summaries[0].kind
        self.layout = ", ".join(dict.fromkeys(summary.layout for summary in self.summaries))
        self.nested = any(s.nested or s.lists_results for s in self.summaries)
        """Whether a record gives a list of examples."""
        self.label_names = tuple(self.summaries[0].label_names)
        self.max_id = max(summary.max_id for summary in self.summaries)
        """The largest token id in the sources."""
        self.skipped = [message for summary in self.summaries for message in summary.skipped]
        """A message for each bad record of the sources."""
        counts = (collections.Counter(summary.dropped) for summary in self.summaries)
        self.dropped = dict(sum(counts, collections.Counter()))
        """How many examples of the sources were left out, for each reason."""

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int | np.integer) -> Example:
        index = range(len(self))[index]
        number = bisect.bisect_right(self._starts, index) - 1
        store, chosen = self.parts[number]
        return store[chosen[index - self._starts[number]]]

    def __iter__(self) -> Iterator[Example]:
        return (store[index] for store, chosen in self.parts for index in chosen)

    def __repr__(self) -> str:
        return f"ExampleSet({len(self)} {self.kind} examples, {self.fingerprint[:12]})"

    def only(self, kept: np.ndarray) -> "ExampleSet":
        """Return the examples for which `kept` is true, with this set's counts of what was lost."""
        masks = zip(self.parts, np.split(kept, self._starts[1:-1]), strict=True)
        subset = ExampleSet([Part(part.store, part.chosen[mask]) for part, mask in masks])
        subset.dropped = self.dropped
        subset.skipped = self.skipped
        return subset

    def places(self) -> list[tuple[str, int]]:
        """Return each example's source, and the number of its record there."""
        records = ((p.store.summary.source, p.column("record").tolist()) for p in self.parts)
        return [(source, number) for source, numbers in records for number in numbers]

    def column(self, name: str) -> np.ndarray:
        """Return each example's `record`, `prompt_key`, `tokens_cut` or `tree_size`."""
        return np.concatenate([np.zeros(0, np.int64), *(p.column(name) for p in self.parts)])

    def most(self, what: Literal["texts", "step_ends", "document_ids"]) -> int:
        """Return its sources' most texts in an example, steps in a text, or ids in a passage."""
        owner = {"texts": "examples", "step_ends": "texts", "document_ids": "documents"}[what]
        tables = (part.store.tables[owner] for part in self.parts)
        return max(int((t[f"{what}_stop"] - t[f"{what}_start"]).max(initial=0)) for t in tables)

    @property
    def has_turns(self) -> bool:
        return any(len(part.store.tables["turns"]) for part in self.parts)

    @property
    def has_question_branches(self) -> bool:
        """Return whether a judge is asked anything but verdicts about its sources' texts."""
        return any(part.store.tables["questions"]["own"].any() for part in self.parts)

    @property
    def has_texts_without_questions(self) -> bool:
        tables = (part.store.tables for part in self.parts)
        return any(len(np.unique(t["questions"]["text"])) < len(t["texts"]) for t in tables)

    @property
    def has_tasks(self) -> bool:
        return any(summary.has_tasks for summary in self.summaries)

    @property
    def has_runs(self) -> bool:
        """Return whether its examples are single chats, in which the model may have many turns."""
        return self.kind != "preference" and any(summary.has_runs for summary in self.summaries)

    def most_branches(self) -> int:
        """Return the most branches that a text of its sources has, counting the text itself."""
        return max(part.store.most_branches() for part in self.parts)

    def labels(self) -> np.ndarray:
        """Return the labels as [examples, label names], with NaN for unknown ones."""
        tables = [(part.store.tables, part.chosen) for part in self.parts]
        known = ((np.where(t["labels_known"], t["labels"], np.nan), rows) for t, rows in tables)
        return np.concatenate([a.reshape(-1, len(self.label_names))[rows] for a, rows in known])

    def layout_of(self, record: int) -> BuiltinLayout:
        """Return the layout of a record of the first source. Each record of a list has its own."""
        summary = self.summaries[0]
        layout = layouts()[summary.own_layouts.get(record, summary.layout)]
        return dataclasses.replace(layout, nested=True) if summary.lists_results else layout

    def place(self, index: int) -> str:
        """Return where an example came from, for a message."""
        part = self.parts[bisect.bisect_right(self._starts, index) - 1]
        return f"{part.store.summary.source}, record {self[index].record + 1}"

    @functools.cached_property
    def tree_sizes(self) -> Indices:
        """Return each example's number of tokens, counting shared prefixes once."""
        return self.column("tree_size")

    @functools.cached_property
    def prompt_tree_sizes(self) -> Indices:
        """Return about how many tokens each prompt has with all its examples, as one tree."""
        starts = []
        for store, chosen in self.parts:
            first_texts = store.tables["examples"]["texts_start"][chosen]
            starts.append(store.tables["texts"]["response_start"][first_texts])
        prompt_lengths = np.concatenate(starts)
        _, first, prompts = np.unique(self.column("prompt_key"), True, True)
        after_prompts = np.bincount(prompts, self.tree_sizes - prompt_lengths)
        return after_prompts.astype(np.int64) + prompt_lengths[first]

    @functools.cached_property
    def longest_text(self) -> int:
        longest = 0
        for store, chosen in self.parts:
            first_texts = store.tables["examples"]["texts_start"]
            each = np.maximum.reduceat(store.longest_branches(), first_texts)
            longest = max(longest, int(each[chosen].max()))
        return longest

    @functools.cached_property
    def fingerprint(self) -> str:
        """Return a hash of the tokens and labels, whatever file they came from."""
        digest = hashlib.sha256()
        for store, chosen in self.parts:
            digest.update(store.summary.fingerprint.encode() + chosen.tobytes())
        return digest.hexdigest()
