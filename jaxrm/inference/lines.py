"""What is read of a text that is scored, and the line that its record gets."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from scipy import special

from jaxrm.data.example import Example, Text
from jaxrm.data.layouts.base import Layout
from jaxrm.data.store import Summary
from jaxrm.errors import UserError
from jaxrm.forest.readouts import Readouts
from jaxrm.models.forward import Result

Reduce = Literal["min", "product", "last"]
_REDUCERS: dict[Reduce, Callable[[np.ndarray], Any]] = {
    "min": np.min,
    "product": np.prod,
    "last": lambda steps: steps[-1],
}


def reducer(name: Reduce) -> Callable[[np.ndarray], Any]:
    if name not in _REDUCERS:
        raise UserError(f"reduce should be min, product or last, not {name!r}.")
    return _REDUCERS[name]


def step_logits(outputs: np.ndarray) -> np.ndarray:
    """The log-odds that each step is right, from one output or from (wrong, right)."""
    logits = outputs.astype(np.float64)
    return logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]


@dataclasses.dataclass(frozen=True)
class Lines:
    has_head: bool
    """Without one, a text's score is the log-probability of its response."""
    rates_steps: bool
    """Whether the head gives logits of a step being right: one, or (wrong, right)."""
    reduce: Reduce = "min"
    ids: bool = False

    def __post_init__(self) -> None:
        reducer(self.reduce)

    def readouts(self, example: Example) -> Readouts:
        texts = example.texts
        if not self.has_head:
            return Readouts(example, predict_from=tuple(max(t.response_start, 1) for t in texts))
        reads = (np.array([*text.step_ends, len(text.ids) - 1], np.int32) for text in texts)
        return Readouts(example, tuple(reads))

    def of_text(self, text: Text, result: Result, index: int) -> dict[str, Any]:
        """`score`, with `step_scores` and `input_ids` where they apply."""
        found: dict[str, Any] = {}
        if not self.has_head:
            found["score"] = -float(result.token_losses[index].sum())
        elif self.rates_steps:
            *steps, last = special.expit(step_logits(result.scores[index])).tolist()
            found["score"] = float(_REDUCERS[self.reduce](np.array(steps or [last])))
            found["step_scores"] = steps
        else:
            *steps, found["score"] = (row.squeeze().tolist() for row in result.scores[index])
            found |= {"step_scores": steps} if steps else {}
        return found | ({"input_ids": text.ids.tolist()} if self.ids else {})

    def of_record(
        self, record: Sequence[tuple[Example, Result]], of: Layout | Summary
    ) -> dict[str, Any]:
        texts = [self.of_text(t, r, i) for e, r in record for i, t in enumerate(e.texts)]
        if len(texts) == 1 and not of.nested:
            return texts[0]
        if len(texts) == 2 and of.kind == "preference":
            sides = zip(("chosen", "rejected"), texts, strict=True)
            return {f"{side}_{key}": value for side, text in sides for key, value in text.items()}
        keys = dict.fromkeys(key for text in texts for key in text)
        return {"scores" if k == "score" else k: [text.get(k, []) for text in texts] for k in keys}
