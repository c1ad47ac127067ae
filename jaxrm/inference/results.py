"""Results text by text, so that one text that overflows or takes long holds up no other."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jaxrm.data.example import Example
from jaxrm.forest.readouts import Readouts
from jaxrm.models.forward import Result, ShardedForward, Weights


def is_finite(result: Result) -> bool:
    return all(np.isfinite(values).all() for values in (*result.scores, *result.token_losses))


def by_text(item: Readouts) -> list[Readouts]:
    """An item for each text. `joined` puts their results together again."""
    return [
        Readouts(
            Example((text,)),
            item.reads and item.reads[t : t + 1],
            predict_from=item.predict_from and item.predict_from[t : t + 1],
        )
        for t, text in enumerate(item.example.texts)
    ]


def joined(results: Sequence[Result]) -> Result:
    return Result(
        [values for result in results for values in result.scores],
        [values for result in results for values in result.token_losses],
        [values for result in results for values in result.predictions],
    )


def run_apart(
    forward: ShardedForward, weights: Weights, items: Iterable[Readouts]
) -> Iterator[Result]:
    """`forward.run`, in which only a text that overflows by itself is not finite.

    Attention spreads an infinity along its row, so the texts that it reached run again alone.
    """
    items, to_run = itertools.tee(items)
    for item, result in zip(items, forward.run(weights, to_run), strict=True):
        if is_finite(result):
            yield result
        else:
            yield joined([next(forward.run(weights, [text])) for text in by_text(item)])
