"""The examples of each step are a pure function of the seed, the data and the step."""

import numpy as np

from jaxrm.data.example_set import ExampleSet, Part
from jaxrm.data.prefixes import Indices

# Keeping examples together makes a batch less varied, so it is done only for a prefix of at least
# this many tokens, which must also be this share of the shorter example.
MIN_SHARED_TOKENS = 12
MIN_SHARED_FRACTION = 0.1


class Order:
    """An order shuffles each epoch anew, and keeps examples with a long shared prefix together."""

    def __init__(
        self,
        examples: ExampleSet,
        *,
        batch_size: int,
        seed: int,
        share_prefixes: bool,
        max_group: int,
    ) -> None:
        self.steps_per_epoch = -(-len(examples) // batch_size)
        self._size = len(examples)
        self._batch_size = batch_size
        self._seed = seed
        self._max_group = max_group
        self._families = _families(examples) if share_prefixes and max_group > 1 else None
        self._prompts = np.unique(examples.column("prompt_key"), return_inverse=True)[1]
        self._recent: dict[int, Indices] = {}

    def indices(self, step: int) -> Indices:
        """Return the examples of a step, counted from 0. An epoch's last step may be short."""
        epoch, place = divmod(step, self.steps_per_epoch)
        recent = self._recent  # Replaced, never changed: prefetching threads call this.
        if epoch not in recent:
            neighbours = {other: order for other, order in recent.items() if abs(other - epoch) < 2}
            self._recent = recent = neighbours | {epoch: self._shuffle(epoch)}
        return recent[epoch][place * self._batch_size : (place + 1) * self._batch_size].copy()

    def _shuffle(self, epoch: int) -> Indices:
        rng = np.random.default_rng([self._seed % 2**64, epoch])
        order = rng.permutation(self._size)
        if self._families is None:
            return order
        # Line up each family, prompt by prompt, and cut it into groups.
        prompts = rng.permutation(self._size)[self._prompts]
        order = order[np.lexsort((prompts[order], self._families[order]))]
        families = self._families[order]
        place_in_family = np.arange(self._size) - np.searchsorted(families, families)
        groups = np.cumsum(place_in_family % self._max_group == 0) - 1
        return order[np.argsort(rng.permutation(groups[-1] + 1)[groups], kind="stable")]


def prefix_order(examples: ExampleSet) -> Indices:
    """Return a permutation that puts examples with shared prefixes next to each other."""
    orders = [np.zeros(0, np.int64)]
    start = 0
    for part in examples.parts:
        orders.append(start + part.sorted()[0])
        start += len(part.chosen)
    return np.concatenate(orders)


def _families(examples: ExampleSet) -> Indices:
    """Return a number for each example, which is the same for those that share a long prefix."""
    families = np.zeros(len(examples), np.int64)
    if len(examples):
        joins = np.concatenate([_joins_previous(part) for part in examples.parts])
        families[prefix_order(examples)] = np.cumsum(~joins)
    if any(summary.has_tasks for summary in examples.summaries):
        # A task's trials stay together, in the family of its first one.
        _, first, tasks = np.unique(examples.column("prompt_key"), True, True)
        families = families[first][tasks]
    return families


def _joins_previous(part: Part) -> np.ndarray:
    """Return whether each example, in sorted order, shares a long prefix with the one before."""
    order, shared = part.sorted()
    usual = _usual_prefix(shared)
    sizes = part.column("tree_size")[order]
    smaller = np.minimum(sizes, np.roll(sizes, 1)) - usual
    return shared - usual >= np.maximum(MIN_SHARED_TOKENS, MIN_SHARED_FRACTION * smaller)


def _usual_prefix(shared: Indices) -> Indices:
    """Return how much each example, in sorted order, has of the prefix that most examples have."""
    if len(shared) < 2:
        return np.zeros_like(shared)
    # Those examples are a run of more than half of the order, so the middle one is among them.
    middle = len(shared) // 2
    before = np.minimum.accumulate(shared[middle:0:-1])[::-1]
    after = np.minimum.accumulate(shared[middle + 1 :])
    with_middle = np.concatenate([before, [shared.max()], after])
    return np.minimum(with_middle, np.sort(with_middle)[-middle - 1])
