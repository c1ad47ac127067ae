"""The causal language model: the mean cross-entropy of each next token."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from jaxtyping import Array

from jaxrm.data.example import Example, Kind
from jaxrm.data.tokenization.mode import TokenizationMode
from jaxrm.errors import UserError
from jaxrm.forest.readouts import Readouts, tokens_from
from jaxrm.models.forward import Result
from jaxrm.objectives.base import Objective
from jaxrm.objectives.config import ObjectiveConfig


class CausalLM(Objective):
    kinds: ClassVar[tuple[Kind, ...]] = ("text", "labelled")
    """The labels go unused. So it reads the right solutions that `label` has kept."""
    options: ClassVar[tuple[str, ...]] = ("response_only", "assistant_only")
    uses_head = False
    uses_logits = True

    def __init__(self, config: ObjectiveConfig) -> None:
        super().__init__(config)
        if config.assistant_only and config.response_only:
            raise UserError("Choose --objective.response_only or --objective.assistant_only.")
        self.mode = TokenizationMode(
            turns="own" if config.assistant_only else "none", is_language_model=True
        )

    def readouts(self, example: Example) -> Readouts:
        (text,) = example.texts
        if not (self.config.response_only or self.config.assistant_only):
            return Readouts(example, predict=(tokens_from(1, text),))
        branches = text.branches()
        predict = tuple(branch.written(1) for branch in branches)
        return Readouts(example, predict=predict, branches=tuple(b.text for b in branches[1:]))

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

    def set_metrics(self, observations: Sequence[tuple[int, int]]) -> dict[str, float]:
        hits, tokens = map(sum, zip(*observations, strict=True))
        return {"accuracy": hits / (tokens or 1)}


OBJECTIVE = CausalLM
