"""This module decides where a scored text is read, and builds its record's output line."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
from scipy import special

from jaxrm.data.example import Example, Floats, Text
from jaxrm.data.layouts.base import BuiltinLayout
from jaxrm.data.reader import PASSED_THROUGH
from jaxrm.data.score_spec import ScoreSpec
from jaxrm.data.store import Summary
from jaxrm.data.tokenization.mode import Turns
from jaxrm.forest.readouts import (
    Readouts,
    branches_of,
    split_turn_scores,
    tokens_from,
    with_questions,
    with_turn_ends,
)
from jaxrm.inference import answers
from jaxrm.inference.notices import RESULT_COUNTS
from jaxrm.inference.runners import is_finite
from jaxrm.models.forward import Result

Reduce = Literal["min", "product", "last"]
NOT_FINITE = "The model gave a score that is not finite. Try a wider --dtype."


def usual_reduce(score_spec: ScoreSpec) -> Reduce | None:
    """Return how a model's step scores become one score, unless the user chooses."""
    return "min" if score_spec.rates_steps and not score_spec.rates_turns else None


def reduced(steps: np.ndarray, reduce: Reduce, are_logits: bool) -> float:
    """Reduce step scores to one on the same scale. A product of logits is that of probabilities."""
    if reduce != "product":
        return float(steps.min() if reduce == "min" else steps[-1])
    if not are_logits:
        return float(steps.prod())
    log = min(special.log_expit(steps).sum(), -np.finfo(float).tiny)
    return float(log - np.log(-np.expm1(log)))


def metadata_of(examples: Iterable[Example]) -> dict[str, Any]:
    """Return a record's metadata: the fields that pass through, and its examples' summed counts."""
    passed_through = {}
    counts = collections.Counter[str]()
    for example in examples:
        for name, value in (example.metadata or {}).items():
            if name in PASSED_THROUGH:
                passed_through[name] = value
            elif name != "place":
                counts[name] += value
    return passed_through | counts


def _ids_of(text: Text) -> list[Any]:
    """Return a text's ids, or a list of them for each question that a judge was asked."""
    each = [one.ids.tolist() for one in text.with_each_question()]
    return each if text.has_question_branches else each[0]


@dataclasses.dataclass(frozen=True)
class Lines:
    """This turns examples into read-outs, and the model's results into output lines."""

    score_spec: ScoreSpec
    reduce: Reduce | None = None
    """How step scores become one. Without it, a text is scored at its last token."""
    ids: bool = False
    """Whether a line includes the token ids."""
    turns: bool = False
    """Whether a line includes each turn's score."""

    @property
    def reads_turns(self) -> bool:
        return self.turns or (self.score_spec.rates_turns and self.reduce is not None)

    @property
    def spans(self) -> Turns:
        """Return which turns need spans. A language model's score leaves out tools' results."""
        if self.score_spec.read_at == "response":
            return "response"
        return "all" if self.reads_turns else "none"

    def readouts(self, example: Example) -> Readouts:
        """Return the positions at which the example is read, or whose tokens are predicted."""
        texts = example.texts
        if texts[0].has_question_branches:
            return with_questions(Readouts(example))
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
        return with_questions(with_turn_ends(item) if self.reads_turns else item)

    def of_texts(self, example: Example, result: Result) -> list[dict[str, Any]]:
        """Return each text's `score`, and `step_scores`, `turn_scores` or `input_ids` if asked."""
        if example.texts[0].has_question_branches:
            lines = answers.lines_of(self._answers(example, result))
        elif self.score_spec.read_at == "response":
            lines = [{"score": 0.0} for _ in example.texts]
            # A reference's runner has joined each text's branches already.
            for (owner, _), losses in zip(branches_of(example), result.token_losses, strict=False):
                lines[owner]["score"] -= float(losses.sum())
        elif self.reads_turns:
            lines = list(map(self._with_turns, *split_turn_scores(example, result.scores)))
        else:
            lines = list(map(self._with_steps, result.scores))
        if not self.ids:
            return lines
        pairs = zip(lines, example.texts, strict=True)
        return [line | {"input_ids": _ids_of(text)} for line, text in pairs]

    def _answers(self, example: Example, result: Result) -> list[list[answers.Answer]]:
        return answers.answers_of(example, result, self.score_spec.temperature)

    def _with_steps(self, outputs: Floats) -> dict[str, Any]:
        """Return a text's scores, from a row of `outputs` for each step and one for the end."""
        steps = outputs[:-1]
        line = {"score": self._score(steps if self.reduce and len(steps) else outputs[-1:])}
        if len(steps) or (self.score_spec.rates_steps and not self.score_spec.rates_turns):
            line["step_scores"] = [self._score(step[None]) for step in steps]
        return line

    def _with_turns(self, outputs: Floats, turns: Floats) -> dict[str, Any]:
        """Return a chat's scores. A turn that truncation removed has the score None."""
        line = self._with_steps(outputs)
        kept = np.flatnonzero(~np.isnan(turns[:, 0]))
        scores: list[Any] = [None] * len(turns)
        for count, number in enumerate(kept, 1):
            scores[number] = self._score(turns[kept[:count] if self.reduce else [number]])
        if self.reduce and len(kept):
            line["score"] = scores[kept[-1]]
        return line | {"turn_scores": scores} if self.turns else line

    def _score(self, outputs: Floats) -> Any:
        """Return the score of one read, or the reduced score of several."""
        score_spec = self.score_spec
        if not np.isfinite(outputs).all():  # A sigmoid or a minimum would hide an infinity.
            outputs = np.full_like(outputs, math.nan)
        joined = score_spec.joined(outputs)
        score = joined[0]
        if self.reduce and len(joined) > 1:
            score = np.array(
                [reduced(s, self.reduce, score_spec.scale != "value") for s in joined.T]
            )
        return (special.expit(score) if score_spec.rates_steps else score).squeeze().tolist()

    def of_record(
        self, record: Sequence[tuple[Example, Result]], layout: BuiltinLayout | Summary
    ) -> dict[str, Any]:
        """Return the output line of a record, from its examples and their results."""
        metadata = metadata_of(example for example, _ in record)
        line = {name: metadata[name] for name in PASSED_THROUGH if name in metadata}
        line |= self._scores(record, layout)
        if answers.is_pair(record[0][0]):
            line["order_changed"] = answers.order_changed_pick(self._answers(*record[0]))
        line |= {name: metadata[name] for name in RESULT_COUNTS if name in metadata}
        return line if all(is_finite(r) for _, r in record) else line | {"error": NOT_FINITE}

    def _scores(
        self, record: Sequence[tuple[Example, Result]], layout: BuiltinLayout | Summary
    ) -> dict[str, Any]:
        texts = [text for example, result in record for text in self.of_texts(example, result)]
        if len(texts) == 1 and not layout.nested:
            return texts[0]
        if len(texts) == 2 and layout.kind == "preference":
            first, second = (text.rank for example, _ in record for text in example.texts)
            if second < first:  # A label names the second reply.
                texts.reverse()
            sides = zip(("chosen", "rejected"), texts, strict=True)
            return {f"{side}_{key}": value for side, text in sides for key, value in text.items()}
        keys = dict.fromkeys(key for text in texts for key in text)
        return {"scores" if k == "score" else k: [text.get(k, []) for text in texts] for k in keys}
