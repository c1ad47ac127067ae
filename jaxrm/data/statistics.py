"""These statistics of tokenized data tend to reveal its faults. Results are plain JSON values."""

import array
import hashlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxrm.data.example import Example
from jaxrm.data.example_set import ExampleSet
from jaxrm.data.order import Order
from jaxrm.data.prefixes import Indices, tree_size

_BINS = 10
_SAMPLED_STEPS = 200
_LISTED_RECORDS = 5


class Survey:
    """A survey reads a set once, and keeps a few numbers for each example but none of its texts."""

    def __init__(self, examples: ExampleSet) -> None:
        self._examples = examples
        self._lengths = array.array("q")
        self._labels = {name: array.array("f") for name in (*examples.label_names, "steps")}
        self._contents = array.array("q")
        self._label_hashes = array.array("q")
        self._comparisons = self._ties = self._longer_wins = self._equally_long = 0
        for example in examples:
            self._add(example)

    def _add(self, example: Example) -> None:
        for text in example.texts:
            self._lengths.extend(len(one.ids) for one in text.with_each_question())
            labels = zip(self._examples.label_names, text.labels, text.labels_known, strict=False)
            for name, label, is_known in labels:
                if is_known:
                    self._labels[name].append(label)
            self._labels["steps"].extend(text.step_labels[text.step_labels_known])
            self._labels["steps"].extend(t.label for t in text.turns if not np.isnan(t.label))
        content, label_hash = _hashes(example)
        self._contents.append(content)
        self._label_hashes.append(label_hash)
        if self._examples.kind == "preference":
            self._compare(example)

    def _compare(self, example: Example) -> None:
        for a, b in itertools.combinations(example.texts, 2):
            if a.rank == b.rank:
                self._ties += 1
                continue
            self._comparisons += 1
            self._equally_long += len(a.ids) == len(b.ids)
            self._longer_wins += (b.rank - a.rank) * (len(a.ids) - len(b.ids)) > 0

    def report(self) -> dict[str, Any]:
        examples = self._examples
        cut = self._examples.column("tokens_cut")
        unused = (name for summary in examples.summaries for name in summary.unused_columns)
        report = {
            "sources": [summary.source for summary in examples.summaries],
            "layout": examples.layout,
            "kind": examples.kind,
            "unused_columns": list(dict.fromkeys(unused)),
            "records": sum(len(np.unique(part.column("record"))) for part in examples.parts),
            "examples": len(examples),
            "texts": len(self._lengths),
            "tokens": sum(self._lengths),
            "lengths": distribution(self._lengths),
            "labels": {
                name: distribution(values) for name, values in self._labels.items() if values
            },
            "cut": {"examples": int(np.count_nonzero(cut)), "tokens": int(cut.sum())},
            "dropped": examples.dropped,
            "skipped": examples.skipped,
            **self._repeats(),
        }
        if examples.kind == "preference":
            wins = self._longer_wins + self._equally_long / 2
            report["comparisons"] = self._comparisons
            report["ties"] = self._ties
            report["longer_wins"] = wins / self._comparisons if self._comparisons else None
        return report

    def _repeats(self) -> dict[str, Any]:
        """List the examples that repeat earlier texts, with the same labels or with others."""
        # A source that a mixture takes twice is not thereby full of duplicates.
        parts = self._examples.parts
        stores = np.concatenate([np.full(len(part.chosen), id(part.store)) for part in parts])
        is_original = _is_first(stores, np.concatenate([part.chosen for part in parts]))
        new_texts = _is_first(self._contents)
        new_labels = _is_first(self._contents, self._label_hashes)
        return {
            "duplicates": self._listed(is_original & ~new_labels),
            "contradictions": self._listed(new_labels & ~new_texts),
        }

    def overlap(self, train: "Survey") -> dict[str, Any]:
        """List the examples of this set whose texts, or whose prompt, the training set has too."""
        prompts, train_prompts = (survey._examples.column("prompt_key") for survey in (self, train))
        return {
            "texts_in_train": self._listed(np.isin(self._contents, train._contents)),
            "prompts_in_train": self._listed(np.isin(prompts, train_prompts)),
        }

    def _listed(self, marked: np.ndarray) -> dict[str, Any]:
        """Return how many examples are marked, and their first few records, counted from 1."""
        records = np.unique(self._examples.column("record")[marked])[:_LISTED_RECORDS] + 1
        return {"count": int(marked.sum()), "first_records": records.tolist()}


def cut_to_contradictions(examples: ExampleSet) -> int:
    """Return how many examples were truncated, and now have the texts of one with other labels."""
    contents, label_hashes = np.array(list(map(_hashes, examples))).T
    each_once, counts = np.unique(contents[_is_first(contents, label_hashes)], return_counts=True)
    is_contradicted = np.isin(contents, each_once[counts > 1])
    return int(np.count_nonzero(is_contradicted & (examples.column("tokens_cut") > 0)))


def _hashes(example: Example) -> tuple[int, int]:
    """Return a hash of the example's texts in any order, and a hash of its labels and ranks."""
    texts = sorted(example.texts, key=lambda text: text.ids.tobytes())
    content = [ids.tobytes() for ids in (*(text.ids for text in texts), *example.documents)]
    content += [branch.own.tobytes() for text in texts for branch in text.questions]
    labels = [np.array([text.rank for text in texts]).tobytes()]
    labels += [np.array(q.question.targets).tobytes() for text in texts for q in text.questions]
    for text in texts:
        arrays = (text.labels, text.labels_known, text.step_labels, text.step_labels_known)
        labels += [values.tobytes() for values in arrays]
        labels.append(np.array([t.label for t in text.turns if t.label >= 0]).tobytes())
    return _hash(content), _hash(labels)


def _hash(pieces: Iterable[bytes]) -> int:
    digest = hashlib.blake2b(b"\xff\xff\xff\xff".join(pieces), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def _is_first(*columns: Sequence[int] | Indices) -> np.ndarray:
    """Return whether each row is the first with its values."""
    rows = np.stack([np.asarray(column) for column in columns], axis=1)
    is_first = np.zeros(len(rows), bool)
    is_first[np.unique(rows, axis=0, return_index=True)[1]] = True
    return is_first


def distribution(numbers: Sequence[float]) -> dict[str, Any]:
    """Return a summary and a histogram, which has a bin for each value if there are few."""
    values = np.asarray(numbers, np.float64)
    lows, counts = np.unique(values, return_counts=True)
    highs = lows
    if len(lows) > _BINS:
        counts, edges = np.histogram(values, _BINS)
        lows = edges[:-1]
        highs = edges[1:]
    bins = zip(lows.tolist(), highs.tolist(), counts.tolist(), strict=True)
    return {
        "count": len(values),
        "min": float(values.min()),
        "median": float(np.median(values)),
        "mean": float(values.mean()),
        "max": float(values.max()),
        "histogram": [{"from": low, "to": high, "count": count} for low, high, count in bins],
    }


def sharing(examples: ExampleSet, order: Order) -> dict[str, Any]:
    """Count the tokens of the first steps, as separate texts and with shared prefixes merged."""
    steps = min(order.steps_per_epoch, _SAMPLED_STEPS)
    separate = merged = 0
    for step in range(steps):
        forests: dict[bytes, list[np.ndarray]] = {}  # Different documents share nothing.
        for example in map(examples.__getitem__, order.indices(step)):
            document = b"".join(passage.tobytes() for passage in example.documents)
            texts = (one for text in example.texts for one in text.with_each_question())
            branches = (branch for text in texts for branch in text.branches())
            forests.setdefault(document, []).extend(b.text.ids for b in branches)
        separate += sum(len(ids) for texts in forests.values() for ids in texts)
        merged += sum(map(tree_size, forests.values()))
    return {"steps": steps, "separate": separate, "merged": merged, "saved": 1 - merged / separate}
