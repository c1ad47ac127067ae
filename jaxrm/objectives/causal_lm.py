"""The causal language model: the mean cross-entropy of each next token."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from jaxtyping import Array

from jaxrm.data.example import Example, Kind
from jaxrm.forest.readouts import Readouts
from jaxrm.models.forward import Result
from jaxrm.objectives.base import Objective


class CausalLM(Objective):
    kinds: ClassVar[tuple[Kind, ...]] = ("text",)
    options: ClassVar[tuple[str, ...]] = ("response_only",)
    uses_head = False
    uses_logits = True

    def readouts(self, example: Example) -> Readouts:
        (text,) = example.texts
        first = text.response_start if self.config.response_only else 1
        return Readouts(example, predict_from=(max(first, 1),))

    def combine(self, means: dict[str, Array], token_loss: Array | None) -> dict[str, Array]:
        assert token_loss is not None
        return {"loss": token_loss}

    def derive(self, figures: dict[str, float]) -> dict[str, float]:
        with np.errstate(over="ignore"):
            return figures | {"perplexity": float(np.exp(figures["loss"]))}

    def observe(self, item: Readouts, result: Result) -> tuple[int, int]:
        (predictions,), ids = result.predictions, item.example.texts[0].ids
        return int((predictions == ids[len(ids) - len(predictions) :]).sum()), len(predictions)

    def set_metrics(self, observations: Sequence[tuple[int, int]]) -> dict[str, float]:
        hits, tokens = map(sum, zip(*observations, strict=True))
        return {"accuracy": hits / (tokens or 1)}


OBJECTIVE = CausalLM
