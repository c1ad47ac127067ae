"""Split validation data off from the training data, and keep that split when the tokens change.

The split follows hashes of the rendered prompts, so a correction to the rendering would draw it
anew, and a run would then validate on records that it has trained on. A checkpoint therefore says
which records are held out.
"""

import base64
import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from jaxrm.data.example_set import Part
from jaxrm.errors import UserError

HeldOut = Mapping[str, str]
"""For each source's checksum, a packed bit for each record, which is set if that is held out."""


def choose(parts: Sequence[Part], fraction: float, seed: int, before: HeldOut) -> list[np.ndarray]:
    """Return which examples of each part are held out. No prompt is on both sides.

    If these very sources were split `before`, the same records are held out.
    """
    keys = [part.column("prompt_key") for part in parts]
    prompts = np.unique(np.concatenate(keys))
    if len(prompts) < 2:
        raise UserError(
            "The training data has only one prompt, so none can be held out. "
            "Name validation data with --data.valid, or pass --data.valid ''."
        )
    count = int(np.clip(round(fraction * len(prompts)), 1, len(prompts) - 1))
    held = np.random.default_rng(seed % 2**64).permutation(prompts)[:count]
    drawn = [np.isin(key, held) for key in keys]
    now = packed(parts, drawn)
    if now.keys() != before.keys():
        return drawn
    # A record may have examples on both sides, so an equal split is kept as it was drawn.
    if all(np.array_equal(_records(now[source]), _records(before[source])) for source in now):
        return drawn
    kept = [np.isin(p.column("record"), _records(before[p.store.summary.checksum])) for p in parts]
    return kept if any(map(np.any, kept)) else drawn


def packed(parts: Sequence[Part], held: Sequence[np.ndarray]) -> HeldOut:
    """Return the records of the `held` examples, as a checkpoint stores them."""
    by_source = {}
    for part, is_held in zip(parts, held, strict=True):
        bits = np.packbits(np.bincount(part.column("record")[is_held]) > 0)
        by_source[part.store.summary.checksum] = base64.b64encode(
            zlib.compress(bits.tobytes())
        ).decode()
    return by_source


def _records(text: str) -> np.ndarray:
    bits = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
    return np.flatnonzero(np.unpackbits(bits))
