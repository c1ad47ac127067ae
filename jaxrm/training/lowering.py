"""Lower the programs that a packed batch will run, so that they can compile ahead of it."""

from collections.abc import Callable, Iterable, Iterator

import jax

from jaxrm.forest.batch import Batch
from jaxrm.forest.packing import Packing
from jaxrm.models.forward import ShardedForward
from jaxrm.training.step import Stepper

Program = tuple[Callable[[Batch], jax.stages.Lowered], Batch]
"""A `lower` method, and the abstract batch to call it with."""


def lower_each(programs: Iterable[Program]) -> Iterator[jax.stages.Lowered]:
    """Lower each of `programs` the first time that it occurs."""
    seen: set[Program] = set()
    for lower, batch in programs:
        if (lower, batch) not in seen:
            seen.add((lower, batch))
            yield lower(batch)


def with_gradients(stepper: Stepper, packing: Packing) -> Iterator[Program]:
    """Yield the program that adds each micro-batch's gradient."""
    return ((stepper.lower, stepper.abstract_batch(packing, b)) for b in _numbers(packing))


def without_gradients(
    forward: ShardedForward, packing: Packing, numbers: Iterable[int] | None = None
) -> Iterator[Program]:
    """Yield the forward program of each micro-batch, or of those with these `numbers`."""
    numbers = _numbers(packing) if numbers is None else numbers
    return ((forward.lower, forward.abstract(packing.blank(b))) for b in numbers)


def _numbers(packing: Packing) -> range:
    return range(len(packing.batches))
