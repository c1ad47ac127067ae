"""What is read of a text that is scored, and the line that its record gets."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
from scipy import special

from jaxrm.data.example import Example, Floats
from jaxrm.data.layouts.base import Layout
from jaxrm.data.reader import PASSED_THROUGH
from jaxrm.data.score_spec import ScoreSpec
from jaxrm.data.store import Summary
from jaxrm.data.tokenization.mode import Turns
from jaxrm.forest.readouts import Readouts, branches_of, part_turns, tokens_from, with_turn_ends
from jaxrm.inference.notices import IN_LINES
from jaxrm.inference.runners import is_finite, with_own_spacing
from jaxrm.models.forward import Result

Reduce = Literal["min", "product", "last"]
NOT_FINITE = "The model gave a score that is not finite. Try a wider --dtype."


def usual_reduce(score_spec: ScoreSpec) -> Reduce | None:
    """Return how a model's step scores become one score, unless the user chooses."""
    return "min" if score_spec.rates_steps and not score_spec.rates_turns else None


def reduced(steps: np.ndarray, reduce: Reduce, are_logits: bool) -> float:
    """One score on the steps' own scale. Of logits, a product is that of their probabilities."""
    if reduce != "product":
        return float(steps.min() if reduce == "min" else steps[-1])
    if not are_logits:
        return float(steps.prod())
    log = min(special.log_expit(steps).sum(), -np.finfo(float).tiny)
    return float(log - np.log(-np.expm1(log)))


def metadata_of(examples: Iterable[Example]) -> dict[str, Any]:
    """A record's remarks: the counts of its examples, summed."""
    given, counts = {}, collections.Counter[str]()
    for name, value in (item for e in examples for item in (e.metadata or {}).items()):
        if name in PASSED_THROUGH:
            given[name] = value
        elif name != "place":
            counts[name] += value
    return given | counts


@dataclasses.dataclass(frozen=True)
class Lines:
    score_spec: ScoreSpec
    reduce: Reduce | None = None
    """Without one, a text is scored at its last token."""
    ids: bool = False
    turns: bool = False

    @property
    def reads_turns(self) -> bool:
        return self.turns or (self.score_spec.rates_turns and self.reduce is not None)

    @property
    def spans(self) -> Turns:
        """The turns that need spans. A language model's score leaves out the tools' results."""
        if self.score_spec.read_at == "response":
            return "response"
        return "all" if self.reads_turns else "none"

    def readouts(self, example: Example) -> Readouts:
        texts = example.texts
        if self.score_spec.read_at == "response":
            branches = branches_of(example)
            predict = tuple(
                branch.written(1)
                if any(turn.stop for turn in texts[owner].turns)
                else tokens_from(branch.text.response_start, branch.text)
                for owner, branch in branches
            )
            others = tuple(branch.text for _, branch in branches[len(texts) :])
            return Readouts(example, predict=predict, branches=others)
        reads = (np.array([*text.step_ends, len(text.ids) - 1], np.int32) for text in texts)
        item = Readouts(example, tuple(reads))
        return with_turn_ends(item) if self.reads_turns else item

    def of_texts(self, example: Example, result: Result) -> list[dict[str, Any]]:
        """For each: `score`, with `step_scores`, `turn_scores` and `input_ids` where they apply."""
        result = with_own_spacing(example, result, self.score_spec)
        if self.score_spec.read_at == "response":
            found: list[dict[str, Any]] = [{"score": 0.0} for _ in example.texts]
            # A reference's runner has joined each text's branches already.
            for (owner, _), losses in zip(branches_of(example), result.token_losses, strict=False):
                found[owner]["score"] -= float(losses.sum())
        elif self.reads_turns:
            found = list(map(self._with_turns, *part_turns(example, result.scores)))
        else:
            found = list(map(self._with_steps, result.scores))
        if not self.ids:
            return found
        both = zip(found, example.texts, strict=True)
        return [line | {"input_ids": text.ids.tolist()} for line, text in both]

    def _with_steps(self, outputs: Floats) -> dict[str, Any]:
        """`outputs` has a row for each step, and then one for the last token."""
        steps = outputs[:-1]
        found = {"score": self._score(steps if self.reduce and len(steps) else outputs[-1:])}
        if len(steps) or (self.score_spec.rates_steps and not self.score_spec.rates_turns):
            found["step_scores"] = [self._score(step[None]) for step in steps]
        return found

    def _with_turns(self, outputs: Floats, turns: Floats) -> dict[str, Any]:
        """A turn that truncation took has no score."""
        found, kept = self._with_steps(outputs), np.flatnonzero(~np.isnan(turns[:, 0]))
        scores: list[Any] = [None] * len(turns)
        for count, number in enumerate(kept, 1):
            scores[number] = self._score(turns[kept[:count] if self.reduce else [number]])
        if self.reduce and len(kept):
            found["score"] = scores[kept[-1]]
        return found | {"turn_scores": scores} if self.turns else found

    def _score(self, outputs: Floats) -> Any:
        """Of one read, or what several reduce to."""
        score_spec = self.score_spec
        if not np.isfinite(outputs).all():  # A sigmoid or a minimum would hide an infinity.
            outputs = np.full_like(outputs, math.nan)
        (whole, *others) = joined = score_spec.joined(outputs)
        if self.reduce and others:
            whole = np.array(
                [reduced(s, self.reduce, score_spec.scale != "value") for s in joined.T]
            )
        return (special.expit(whole) if score_spec.rates_steps else whole).squeeze().tolist()

    def of_record(
        self, record: Sequence[tuple[Example, Result]], of: Layout | Summary
    ) -> dict[str, Any]:
        metadata = metadata_of(example for example, _ in record)
        line = {name: metadata[name] for name in PASSED_THROUGH if name in metadata}
        line |= self._scores(record, of)
        line |= {name: metadata[name] for name in IN_LINES if name in metadata}
        return line if all(is_finite(r) for _, r in record) else line | {"error": NOT_FINITE}

    def _scores(
        self, record: Sequence[tuple[Example, Result]], of: Layout | Summary
    ) -> dict[str, Any]:
        texts = [text for example, result in record for text in self.of_texts(example, result)]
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
