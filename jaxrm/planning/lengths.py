"""Measure the lengths that batch shapes are chosen by: of a whole data set, or batch by batch."""

from collections.abc import Sequence

import numpy as np

from jaxrm.data.example_set import ExampleSet
from jaxrm.forest.readouts import Readouts
from jaxrm.forest.rows import ROW_MULTIPLE
from jaxrm.forest.trees import grow_trees
from jaxrm.planning.planner import Planner
from jaxrm.planning.sizes import LengthStats, most_tokens, short_example, whole_tree

SMALLEST = LengthStats(ROW_MULTIPLE, ROW_MULTIPLE, 0)
"""The statistics from which a trainer starts, before it has seen a batch."""
GROWTH = 1.25
"""Rows that are too short grow by at least this factor, so that they soon stop compiling."""


def of_data_set(
    train: ExampleSet,
    steps: Sequence[Sequence[Readouts]],
    longest: int,
    share_prefixes: bool,
    step_count: int,
) -> LengthStats:
    """Return the statistics of a run of `step_count` steps, from its data and its first `steps`."""
    step_sizes = [
        sum(tree.size for tree in grow_trees(items, 1 << 30, share_prefixes)) for items in steps
    ]
    sample = [item for items in steps for item in items]
    copies = 1 if share_prefixes else min(max(len(item.texts) for item in sample), 2)
    example_sizes = copies * train.tree_sizes
    usual_size = int(np.quantile(example_sizes, 0.99, method="higher"))
    # A row has as many slots for read-outs as for tokens, and empty steps share a token.
    longest = max(longest, train.most("step_ends"))
    loads = [sum(map(item.load, range(len(item.texts)))) for item in sample]
    usual_size = max(usual_size, int(np.quantile(loads, 0.99)))
    short = short_example(example_sizes)
    if short:
        short = max(short, short_example(np.array(loads)))
    prompt_tree = 0
    if train.has_question_branches:
        usual_tree = np.quantile(train.prompt_tree_sizes, 0.99, method="higher")
        prompt_tree = whole_tree(int(usual_tree), longest)
    return LengthStats(
        longest, usual_size, int(np.mean(step_sizes)), short, step_count, prompt_tree
    )


def grown(
    stats: LengthStats, items: Sequence[Readouts], planner: Planner, share_prefixes: bool
) -> LengthStats:
    """Return `stats` with room for one more batch. They only grow, so that few batches compile."""
    needed = _of_batch(items, planner, share_prefixes)
    longest, tree, step = (
        old if new <= old else max(new, int(GROWTH * old))
        for old, new in zip(stats[:3], needed[:3], strict=True)
    )
    return LengthStats(longest, tree, step, short_example(np.array([tree])))


def _of_batch(items: Sequence[Readouts], planner: Planner, share_prefixes: bool) -> LengthStats:
    """Let a row hold a prompt with all its responses, unless that would leave devices idle."""
    shards = planner.shape.data_shards
    usual = planner.shape.cp * most_tokens(planner.definition, planner.hardware)
    longest = max(
        max(len(text.ids), item.load(number))
        for item in items
        for number, text in enumerate(item.texts)
    )
    most = max(usual, whole_tree(1 << 30, longest) if items[0].options else 4 * longest)
    trees = [tree.size for tree in grow_trees(items, most, share_prefixes)]
    tree = min(max(trees), max(2 * longest, sum(trees) // shards))
    # A row with room for one and a half trees would be a third padding.
    step = min(sum(trees), usual * shards) if 2 * tree <= usual else 0
    return LengthStats(longest, tree, step)
