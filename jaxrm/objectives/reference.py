"""A cache of a reference model's log-probabilities, which takes the place of that model."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from jaxrm.data.example import Floats
from jaxrm.forest.readouts import Readouts
from jaxrm.models.forward import Result


class ReferenceValues:
    """Maps a hash of each text to its value, which then holds in any set, mixture or order."""

    def __init__(self) -> None:
        self.keys, self.values = np.zeros(0, "<u8"), np.zeros(0, "<f4")

    def of(self, item: Readouts) -> Floats:
        """Return the value of each text, or NaN where none is known."""
        keys = keys_of(item)
        if not len(self.keys):
            return np.full(len(keys), np.nan, np.float32)
        at = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[at] == keys, self.values[at], np.float32("nan"))

    def missing(self, items: Iterable[Readouts]) -> Iterator[Readouts]:
        """Yield the items that have a text without a value."""
        return (item for item in items if np.isnan(self.of(item)).any())

    def compute(
        self, items: Iterable[Readouts], run: Callable[[Iterable[Readouts]], Iterable[Result]]
    ) -> None:
        """Store the values that `run`, which is the reference model, gives for `items`."""
        items, to_run = itertools.tee(items)
        keys, values = [], []
        for item, result in zip(items, run(to_run), strict=True):
            keys.append(keys_of(item))
            values.append(np.ravel(result.scores))
        if keys:
            self.add(np.concatenate(keys), np.concatenate(values))

    def add(self, keys: np.ndarray, values: Floats) -> None:
        """Store new values. A text that has a value already keeps it."""
        self.keys, first = np.unique(np.append(self.keys, keys), return_index=True)
        self.values = np.append(self.values, values).astype("<f4")[first]


def keys_of(item: Readouts) -> np.ndarray:
    """Return a hash of each text's ids, and of the positions that count in its value."""
    digests = []
    for text, predicted in zip(item.texts, item.predict or (), strict=True):
        runs_to_end = len(predicted) and predicted[0] + len(predicted) == len(text.ids)
        content = np.append(text.ids, predicted[:1] if runs_to_end else [-1, *predicted])
        digests.append(hashlib.blake2b(content.astype("<i4").tobytes(), digest_size=8).digest())
    return np.frombuffer(b"".join(digests), "<u8")
