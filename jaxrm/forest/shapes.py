"""Choose a few micro-batch shapes that hold a run's steps with little padding."""

import heapq
import itertools
from collections.abc import Sequence

import numpy as np

from jaxrm.forest.rows import ROW_MULTIPLE, BatchShape, fewest_rows, round_up

MOST_SHAPES = 3
"""The largest number of shapes, which is as many as compile in parallel."""
SHAPE_COST = 0.005
"""One more shape to compile must save this share of the steps' cost."""
BATCH_COST = 400
"""The fixed cost of a micro-batch, in slots.

It reads the weights and adds a gradient, which is 12 bytes for each weight. In that time an H100
computes about this many tokens.
"""
_LEVELS = 48
_SHORTLIST = 3


def fitted_shapes(
    steps: Sequence[Sequence[int]], shapes: Sequence[BatchShape], shards: int, least: int
) -> list[BatchShape]:
    """Return up to three shapes for steps like these, or `shapes` if those are better.

    Each step is the sizes of its trees, grown for `shapes`. The first shape stays within
    `shapes[0]`, and keeps `least` slots or more. A shape with longer rows than that is kept.
    """
    usual = [shape for shape in shapes if shape.length <= shapes[0].length]
    if len(usual) == 1:
        return list(shapes)
    steps = [sorted(sizes, reverse=True) for sizes in steps]
    if shapes[0].rows == 1:  # Rows get shorter, and must still hold these trees whole.
        least = max(least, *(sizes[0] for sizes in steps))
    levels = _levels(shapes[0])
    slots_needed = np.array([_busiest_share(sizes, shards) for sizes in steps])
    # Where a step is a few large trees, each does best in one micro-batch that just holds it.
    typical = np.quantile(slots_needed, [0.75, 0.4])
    just_enough = (
        min((s for s in levels if s.tokens >= need), default=levels[0]) for need in typical
    )
    choices = [usual, list(dict.fromkeys([levels[0], *just_enough]))]
    for count in range(1, MOST_SHAPES + 1):
        choices += _shortlist(levels, count, slots_needed, min(least, shapes[0].tokens))

    def cost(choice: list[BatchShape]) -> float:
        used = (shape for sizes in steps for shape in fewest_rows(sizes, choice, shards).shapes)
        return sum(shape.tokens + BATCH_COST for shape in used) * (1 + SHAPE_COST * len(choice))

    return min(([*choice, *shapes[len(usual) :]] for choice in choices), key=cost)


def _levels(largest: BatchShape) -> list[BatchShape]:
    """Return the shapes to choose from, largest first: fewer rows, or else one shorter row."""
    parts = np.arange(_LEVELS, 0, -1) / _LEVELS
    if largest.rows > 1:
        candidates = (largest._replace(rows=round_up(largest.rows * part, 1)) for part in parts)
    else:
        candidates = (
            BatchShape(1, round_up(largest.length * part, ROW_MULTIPLE)) for part in parts
        )
    return list(dict.fromkeys(candidates))


def _busiest_share(sizes: Sequence[int], shards: int) -> int:
    """Return the slots that a data shard needs, if each tree goes to the one that has fewest."""
    loads = [0] * shards
    for size in sizes:
        heapq.heapreplace(loads, loads[0] + size)
    return max(loads)


def _shortlist(
    levels: Sequence[BatchShape], count: int, slots_needed: np.ndarray, least: int
) -> list[list[BatchShape]]:
    """Return the cheapest choices of `count` shapes, as if a tree could span micro-batches.

    That takes a moment for all choices, where packing each would take minutes. As in packing, a
    step is micro-batches of the first shape, and up to three others in the place of the last two.
    """
    tokens = np.array([shape.tokens for shape in levels])
    choices = np.array([*itertools.combinations(range(len(levels)), count)], int).reshape(-1, count)
    choices = choices[tokens[choices[:, 0]] >= max(least, tokens[0] // 2)]
    first, others = tokens[choices[:, :1]], tokens[choices[:, 1:]]
    # The run's other steps differ a little from these, so no choice should fit only these.
    shift = np.ptp(np.quantile(slots_needed, [0.25, 0.75])) / 4
    slots_needed = np.concatenate([slots_needed - shift, slots_needed + shift])
    fewest = np.maximum(np.ceil(slots_needed / first) - 2, 0)
    slots, batches = np.full(fewest.shape, np.inf), np.zeros(fewest.shape)
    for length in range(4):
        for tail in itertools.combinations_with_replacement(range(count - 1), length):
            held = others[:, tail].sum(1, keepdims=True)
            whole = np.maximum(np.ceil((slots_needed - held) / first), fewest)
            is_tighter = whole * first + held < slots
            slots = np.where(is_tighter, whole * first + held, slots)
            batches = np.where(is_tighter, whole + length, batches)
    best = np.argsort((slots + BATCH_COST * batches).sum(1), kind="stable")[:_SHORTLIST]
    return [[levels[i] for i in choice] for choice in choices[best]]
