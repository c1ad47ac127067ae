"""What a reference model gave for each text, kept in place of that model."""

import hashlib

import numpy as np

from jaxrm.data.example import Floats
from jaxrm.forest.readouts import Readouts


class ReferenceValues:
    """Found by a hash of the text, so they hold for any set, mixture or order that has it."""

    def __init__(self) -> None:
        self.keys, self.values = np.zeros(0, "<u8"), np.zeros(0, "<f4")

    def of(self, item: Readouts) -> Floats:
        """One for each text; NaN where none is known."""
        keys = keys_of(item)
        if not len(self.keys):
            return np.full(len(keys), np.nan, np.float32)
        at = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[at] == keys, self.values[at], np.float32("nan"))

    def add(self, keys: np.ndarray, values: Floats) -> None:
        """A text that has a value keeps it."""
        self.keys, first = np.unique(np.append(self.keys, keys), return_index=True)
        self.values = np.append(self.values, values).astype("<f4")[first]


def keys_of(item: Readouts) -> np.ndarray:
    """Of each text's ids and the tokens that count. The first names those that run to its end."""
    digests = []
    for text, predicted in zip(item.texts, item.predict or (), strict=True):
        runs_to_end = len(predicted) and predicted[0] + len(predicted) == len(text.ids)
        content = np.append(text.ids, predicted[:1] if runs_to_end else [-1, *predicted])
        digests.append(hashlib.blake2b(content.astype("<i4").tobytes(), digest_size=8).digest())
    return np.frombuffer(b"".join(digests), "<u8")
