"""Make the inputs that the sides share, at full size or at a size for a CPU."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Ids = list[int]

LR = 1e-9
"""A step at this rate does all its work, but leaves the weights the same on every side."""
STEPS = 12
"""The steps in an epoch of pairs."""
MAX_LENGTH = 1024
"""Pairs like hh-rlhf's are cut to this length."""
TOP_P = 0.95
CHECKED_QUESTIONS = 2
"""How many of a judge's answers about each record the sides compare."""

# Token counts in 500 pairs of hh-rlhf's helpful-base set, at these quantiles.
QUANTILES = (0, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97, 0.99, 1)
HH_LENGTHS = (
    (14, 19, 43, 103, 185, 291, 409, 577, 793),
    (3, 12, 24, 44, 73, 128, 227, 258, 476),
    (1, 9, 17, 31, 61, 96, 163, 214, 349),
)


def hh_lengths(rng: np.random.Generator) -> tuple[int, ...]:
    """Draw the lengths of a prompt, a chosen response and a rejected one."""
    return tuple(round(np.interp(rng.random(), QUANTILES, part)) for part in HH_LENGTHS)


class Group(NamedTuple):
    """A group is a prompt with its completions."""

    prompt: Ids
    responses: list[Ids]

    @property
    def texts(self) -> list[Ids]:
        return [self.prompt + response for response in self.responses]

    @property
    def distinct_tokens(self) -> int:
        return len(self.prompt) + sum(map(len, self.responses))


@dataclasses.dataclass(frozen=True)
class Workload:
    """A workload describes a stage to each of its sides, and gives them all the same inputs."""

    stage: str
    model: str
    """The folder of a model with random weights."""
    scratch: str
    """A folder in which jaxrm's side leaves inputs for the peers."""
    tiny: bool
    vocab_size: int

    def leave(self, value: Any) -> None:
        Path(self.scratch, "left.json").write_text(json.dumps(value))

    def left(self) -> Any:
        return json.loads(Path(self.scratch, "left.json").read_text())

    def scaled(self, count: int) -> int:
        return max(count // 32, 4) if self.tiny else count

    @property
    def batch_size(self) -> int:
        return 16 if self.tiny else 128

    def pairs(self) -> list[Group]:
        """Return an epoch of pairs with hh-rlhf's lengths."""
        rng = np.random.default_rng(0)
        return [self._group(rng, *hh_lengths(rng)) for _ in range(STEPS * self.batch_size)]

    def rollouts(self) -> list[Group]:
        rng = np.random.default_rng(0)
        return [self._group(rng, 1000, *rng.integers(100, 900, 8)) for _ in range(self.scaled(16))]

    def requests(self) -> Iterator[tuple[str, int, list[Group]]]:
        """Yield the name, the clients and the requests of each load. No request comes twice."""
        rng = np.random.default_rng(0)
        for name, clients, count, lengths in (
            ("one request", 1, 32, (100, 50)),
            ("short texts", 32, 864, (100, 50)),
            ("a prompt with 8 responses", 32, 64, (1000, *[500] * 8)),
        ):
            requests = range(32 if self.tiny else count)
            yield name, clients, [self._group(rng, *lengths) for _ in requests]

    def prompts(self, seed: int) -> Iterator[tuple[str, list[Ids], int]]:
        """Yield a name, the prompts, and how many samples each prompt gets."""
        rng, each = np.random.default_rng(seed), self.scaled(16)
        for count in (1, each):
            prompts = [self._group(rng, 500).prompt for _ in range(count)]
            yield f"{count * each} samples", prompts, each

    @property
    def new_tokens(self) -> int:
        return self.scaled(256)

    def attention_inputs(self) -> Iterator[tuple[str, "Row", list[np.ndarray]]]:
        """Yield a name, a row, and its queries, keys, values and cotangent."""
        rng, length = np.random.default_rng(0), self.scaled(16384)
        for row, size in (
            ("one pair", 128),
            ("hh pairs", 128),
            ("one pair", 64),
            ("one pair", 256),
        ):
            heads = 4 if self.tiny else min(32, 4096 // size)
            shapes = [(1, length, n, size) for n in (heads, heads // 4, heads // 4, heads)]
            arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
            yield f"{row}, heads of {size}", rows(length)[row], arrays

    def _group(self, rng: np.random.Generator, *lengths: int) -> Group:
        ids = (rng.integers(3, self.vocab_size, self.scaled(n)).tolist() for n in lengths)
        return Group(next(ids), list(ids))


class Row(NamedTuple):
    positions: np.ndarray
    subtree_end: np.ndarray


def rows(length: int) -> dict[str, Row]:
    """Return a row of one pair whose prompt is three quarters of it, and one of many hh pairs."""
    rng, reply = np.random.default_rng(0), length // 8
    return {
        "one pair": _row(length, [(length - 2 * reply, reply, reply)]),
        "hh pairs": _row(length, [hh_lengths(rng) for _ in range(length // 16)]),
    }


def _row(length: int, pairs: list[tuple[int, ...]]) -> Row:
    row, at = Row(np.zeros(length, np.int32), np.arange(1, length + 1, dtype=np.int32)), 0
    for prompt, *replies in pairs:
        size = prompt + sum(replies)
        if at + size <= length:
            for depth, count, reach in [(0, prompt, size), *((prompt, n, n) for n in replies)]:
                row.positions[at : at + count] = depth + np.arange(count)
                row.subtree_end[at : at + count] = at + reach
                at += count
    return row


def samples(arrays: list[np.ndarray]) -> dict[str, list[float]]:
    """Return enough of attention's results to tell whether two sides computed the same."""
    named = zip(("output", "dq", "dk", "dv"), arrays, strict=False)
    return {name: array.ravel()[:: array.size // 997 | 1].tolist() for name, array in named}
