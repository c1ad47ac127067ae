"""What is read of a text that is scored, and the line that its record gets."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
from scipy import special

from jaxrm.data.account import ScoreAccount
from jaxrm.data.example import Example, Text
from jaxrm.data.layouts.base import Layout
from jaxrm.data.store import Summary
from jaxrm.data.tokenization.preparing import PASSED_THROUGH
from jaxrm.forest.readouts import Readouts
from jaxrm.inference.remarks import IN_LINES
from jaxrm.inference.runners import is_finite
from jaxrm.models.forward import Result

Reduce = Literal["min", "product", "last"]
NOT_FINITE = "The model gave a score that is not finite. Try a wider --dtype."


def reduced(steps: np.ndarray, reduce: Reduce, are_logits: bool) -> float:
    """One score on the steps' own scale. Of logits, a product is that of their probabilities."""
    if reduce != "product":
        return float(steps.min() if reduce == "min" else steps[-1])
    if not are_logits:
        return float(steps.prod())
    log = min(special.log_expit(steps).sum(), -np.finfo(float).tiny)
    return float(log - np.log(-np.expm1(log)))


def remarks_of(examples: Iterable[Example]) -> dict[str, Any]:
    """A record's remarks: the counts of its examples, summed."""
    given, counts = {}, collections.Counter[str]()
    for name, value in (item for e in examples for item in (e.remarks or {}).items()):
        if name in PASSED_THROUGH:
            given[name] = value
        elif name != "place":
            counts[name] += value
    return given | counts


@dataclasses.dataclass(frozen=True)
class Lines:
    account: ScoreAccount
    reduce: Reduce | None = None
    """Without one, a text is scored at its last token."""
    ids: bool = False

    def readouts(self, example: Example) -> Readouts:
        texts = example.texts
        if self.account.read_at == "response":
            return Readouts(example, predict_from=tuple(max(t.response_start, 1) for t in texts))
        reads = (np.array([*text.step_ends, len(text.ids) - 1], np.int32) for text in texts)
        return Readouts(example, tuple(reads))

    def of_text(self, text: Text, result: Result, index: int) -> dict[str, Any]:
        """`score`, with `step_scores` and `input_ids` where they apply."""
        account = self.account
        found: dict[str, Any] = {}
        if account.read_at == "response":
            found["score"] = -float(result.token_losses[index].sum())
            return self._with_ids(found, text)
        outputs = result.scores[index]
        if not np.isfinite(outputs).all():  # A sigmoid or a minimum would hide an infinity.
            outputs = np.full_like(outputs, math.nan)
        outputs = account.joined(outputs)
        steps, whole = outputs[:-1], outputs[-1]
        if self.reduce and len(steps):
            whole = np.array([reduced(s, self.reduce, account.scale != "value") for s in steps.T])
        if account.rates_steps:
            steps, whole = special.expit(steps), special.expit(whole)
        found["score"] = whole.squeeze().tolist()
        if len(steps) or account.rates_steps:
            found["step_scores"] = [step.squeeze().tolist() for step in steps]
        return self._with_ids(found, text)

    def _with_ids(self, found: dict[str, Any], text: Text) -> dict[str, Any]:
        return found | ({"input_ids": text.ids.tolist()} if self.ids else {})

    def of_record(
        self, record: Sequence[tuple[Example, Result]], of: Layout | Summary
    ) -> dict[str, Any]:
        remarks = remarks_of(example for example, _ in record)
        line = {name: remarks[name] for name in PASSED_THROUGH if name in remarks}
        line |= self._scores(record, of)
        line |= {name: remarks[name] for name in IN_LINES if name in remarks}
        return line if all(is_finite(r) for _, r in record) else line | {"error": NOT_FINITE}

    def _scores(
        self, record: Sequence[tuple[Example, Result]], of: Layout | Summary
    ) -> dict[str, Any]:
        texts = [self.of_text(t, r, i) for e, r in record for i, t in enumerate(e.texts)]
        if len(texts) == 1 and not of.nested:
            return texts[0]
        if len(texts) == 2 and of.kind == "preference":
            first, second = (text.rank for example, _ in record for text in example.texts)
            if second < first:  # A label names the second reply.
                texts.reverse()
            sides = zip(("chosen", "rejected"), texts, strict=True)
            return {f"{side}_{key}": value for side, text in sides for key, value in text.items()}
        keys = dict.fromkeys(key for text in texts for key in text)
        return {"scores" if k == "score" else k: [text.get(k, []) for text in texts] for k in keys}
