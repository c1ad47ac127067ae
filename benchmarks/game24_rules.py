"""In the Game of 24, a player combines four numbers, two at a time, until only 24 is left.

A step such as `9 - 5 = 4 : 2 3 4` ends with the numbers that are left. Every number is whole, and
from 0 to 60. `check` is a checker for `jaxrm label` and `jaxrm search`.
"""

import functools
import itertools
import random
from typing import Any

LARGEST = 60
Numbers = tuple[int, ...]


def spelt(numbers: Numbers) -> str:
    return " ".join(map(str, numbers))


@functools.cache
def steps(numbers: Numbers) -> dict[str, Numbers]:
    """List every legal step, with the numbers that it leaves."""
    found = {}
    for a, b, *others in itertools.permutations(numbers):
        results = {"+": a + b, "-": a - b, "*": a * b, "/": a // b if b and not a % b else -1}
        for sign, result in results.items():
            if 0 <= result <= LARGEST:
                left = tuple(sorted([*others, result]))
                found[f"{a} {sign} {b} = {result} : {spelt(left)}"] = left
    return found


@functools.cache
def can_win(numbers: Numbers) -> bool:
    return any(map(can_win, steps(numbers).values())) if numbers[1:] else numbers == (24,)


def puzzles() -> list[Numbers]:
    return list(filter(can_win, itertools.combinations_with_replacement(range(1, 14), 4)))


def walk(numbers: Numbers, rng: random.Random, aimed: bool) -> str:
    """Return a game of three legal steps. It is sure to end at 24 only if it is aimed."""
    lines = []
    while numbers[1:]:
        ways = {left: step for step, left in steps(numbers).items()}  # One spelling of each.
        numbers = rng.choice([left for left in ways if not aimed or can_win(left)])
        lines.append(ways[numbers])
    return "\n".join(lines)


def check(record: dict[str, Any], response: str) -> bool:
    numbers = tuple(map(int, record["question"].split()))
    for line in response.strip().split("\n"):
        step = " ".join(line.split())
        if not numbers[1:] or step not in steps(numbers):
            return False
        numbers = steps(numbers)[step]
    return numbers == (24,)
