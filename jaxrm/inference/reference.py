"""A causal LM as a reward model: how much likelier it finds a response than a reference does."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from jaxrm.errors import UserError
from jaxrm.forest.readouts import Readouts
from jaxrm.hf.trained import TrainedModel
from jaxrm.models.forward import Result
from jaxrm.objectives.dpo import response_starts

Runner = Callable[[Iterable[Readouts]], Iterator[Result]]

NAME_A_REFERENCE = (
    "To use it as a reward model, give `jaxrm score` or `eval` the model that it was tuned from, "
    "as --reference MODEL."
)


def check_reference(model: TrainedModel, reference: TrainedModel, name: str) -> None:
    """Both are given the model's tokens, so an id must mean the same to both."""
    if reference.model.head is not None or reference.model.extension:
        raise UserError(f"--reference {name} has a head or an encoder. It should be a causal LM.")
    if model.tokenization.tokenizer.get_vocab() != reference.tokenization.tokenizer.get_vocab():
        raise UserError(
            f"--reference {name} has another tokenizer than the model, so their probabilities "
            "can't be compared. Name the model that it was tuned from."
        )


def log_ratios(
    beta: float, model: Runner, reference: Runner, items: Iterable[Readouts]
) -> Iterator[Result]:
    """A token's loss is beta times its excess over the reference's. A score is minus the sum."""
    responses = (Readouts(i.example, predict_from=response_starts(i.example)) for i in items)
    for_model, for_reference = itertools.tee(responses)
    for own, other in zip(model(for_model), reference(for_reference), strict=True):
        both = zip(own.token_losses, other.token_losses, strict=True)
        losses = [beta * (ours - theirs) for ours, theirs in both]
        yield Result([np.full((1, 1), -text.sum(), np.float32) for text in losses], losses, [])
