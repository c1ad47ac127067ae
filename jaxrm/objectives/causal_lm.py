"""The causal language model: the mean cross-entropy of each next token."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Array

from jaxrm.data.example import Example
from jaxrm.data.tokenization.mode import TokenizationMode
from jaxrm.errors import UserError
from jaxrm.forest.readouts import Readouts, tokens_from
from jaxrm.models.forward import Result
from jaxrm.objectives.base import Objective
from jaxrm.objectives.config import ObjectiveConfig


class NextToken(Objective):
    """The base of the losses that are the mean cross-entropy of the tokens to `predict`."""

    uses_head = False
    uses_logits = True

    def combine(self, means: dict[str, Array], token_loss: Array | None) -> dict[str, Array]:
        assert token_loss is not None
        return {"loss": token_loss}

    def derive(self, metrics: dict[str, float]) -> dict[str, float]:
        with np.errstate(over="ignore"):
            return metrics | {"perplexity": float(np.exp(metrics["loss"]))}

    def observe(self, item: Readouts, result: Result) -> tuple[int, int]:
        ids = [text.ids[at] for text, at in zip(item.texts, item.predict or (), strict=True)]
        hits = np.concatenate(result.predictions) == np.concatenate(ids)
        return int(hits.sum()), len(hits)

    def dataset_metrics(self, observations: Sequence[tuple[int, int]]) -> dict[str, float]:
        hits, tokens = map(sum, zip(*observations, strict=True))
        return {"accuracy": hits / (tokens or 1)}


@dataclasses.dataclass
class CausalLM(NextToken):
    """Supervised fine-tuning, on all of a text or only on what the assistant wrote."""

    response_only: bool = ObjectiveConfig.response_only
    assistant_only: bool = ObjectiveConfig.assistant_only

    name = "causal_lm"
    kinds = ("text", "labelled")
    """It ignores labels, so that it can train on the right solutions that `label` has kept."""

    def __post_init__(self) -> None:
        if self.assistant_only and self.response_only:
            raise UserError("Choose --objective.response_only or --objective.assistant_only.")
        self.mode = TokenizationMode(
            turns="own" if self.assistant_only else "none", is_language_model=True
        )

    def readouts(self, example: Example) -> Readouts:
        (text,) = example.texts
        if not (self.response_only or self.assistant_only):
            return Readouts(example, predict=(tokens_from(1, text),))
        branches = text.branches()
        predict = tuple(branch.written(1) for branch in branches)
        return Readouts(example, predict=predict, branches=tuple(b.text for b in branches[1:]))
