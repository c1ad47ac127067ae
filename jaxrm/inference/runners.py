"""Compute the results of read-outs: with one model, or as log-ratios to a reference."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from jaxrm.data.example import Example
from jaxrm.errors import UserError
from jaxrm.forest.readouts import Readouts
from jaxrm.hf.trained import TrainedModel
from jaxrm.models.forward import Result, ShardedForward, Weights
from jaxrm.objectives.dpo import responses

Runner = Callable[[Iterable[Readouts]], Iterator[Result]]

NAME_A_REFERENCE = (
    "To use it as a reward model, give `jaxrm score` or `eval` the model that it was tuned from, "
    "as --reference MODEL."
)


def is_finite(result: Result) -> bool:
    return all(np.isfinite(values).all() for values in (*result.scores, *result.token_losses))


def by_text(item: Readouts) -> list[Readouts]:
    """Return an item for each text. `joined` puts their results together again."""
    return [
        Readouts(
            Example((text,), prompt_key=item.example.prompt_key),
            item.reads and item.reads[t : t + 1],
            predict=item.predict and item.predict[t : t + 1],
            options=item.options and item.options[t : t + 1],
        )
        for t, text in enumerate(item.texts)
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
    """Run `forward`, so that only a text that overflows by itself is not finite.

    Attention spreads an infinity along its row, so the texts that it reached run again alone.
    """
    items, to_run = itertools.tee(items)
    for item, result in zip(items, forward.run(weights, to_run), strict=True):
        if is_finite(result):
            yield result
        else:
            yield joined([next(forward.run(weights, [text])) for text in by_text(item)])


def check_reference(model: TrainedModel, reference: TrainedModel, name: str) -> None:
    """Refuse a reference that is no causal LM, or to which the model's ids mean other tokens."""
    if reference.definition.head is not None or reference.definition.extension:
        raise UserError(f"--reference {name} has a head or an encoder. It should be a causal LM.")
    if model.tokenization.tokenizer.get_vocab() != reference.tokenization.tokenizer.get_vocab():
        raise UserError(
            f"--reference {name} has another tokenizer than the model, so their probabilities "
            "can't be compared. Name the model that it was tuned from."
        )


def log_ratios(
    beta: float, model: Runner, reference: Runner, items: Iterable[Readouts]
) -> Iterator[Result]:
    """Yield DPO's rewards: beta times each text's log-probability less the reference's."""
    asked, *copies = itertools.tee((responses(item.example) for item in items), 3)
    for_model, for_reference = ((item for item, _ in copy) for copy in copies)
    results = zip(asked, model(for_model), reference(for_reference), strict=True)
    for (item, owners), own, other in results:
        both = zip(own.token_losses, other.token_losses, strict=True)
        excess = [beta * (ours - theirs) for ours, theirs in both]
        losses = [
            np.concatenate(list(itertools.compress(excess, owners == number)))
            for number in range(len(item.example.texts))
        ]
        yield Result([np.full((1, 1), -text.sum(), np.float32) for text in losses], losses, [])
