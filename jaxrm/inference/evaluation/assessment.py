"""One pass over labelled examples, which gives an objective's figures and every text's score."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from jaxrm.data.example import Example, Floats
from jaxrm.data.example_set import ExampleSet
from jaxrm.data.order import prefix_order
from jaxrm.data.score_spec import WRONG_RIGHT, ScoreSpec
from jaxrm.errors import UserError
from jaxrm.forest.readouts import Readouts, part_turns, with_turn_ends
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.lines import Reduce, reduced
from jaxrm.inference.runners import Runner, is_finite, with_own_spacing
from jaxrm.models.forward import Result
from jaxrm.objectives import evaluation
from jaxrm.objectives.base import Objective, options_of
from jaxrm.objectives.config import ObjectiveConfig
from jaxrm.objectives.dpo import Dpo
from jaxrm.objectives.labelled import Labelled
from jaxrm.objectives.pairwise import Pairwise
from jaxrm.objectives.preference import Preference
from jaxrm.objectives.process import Process, with_steps
from jaxrm.objectives.registry import make_objective
from jaxrm.objectives.stored import StoredObjective, stored_objective

_NEVER_SURE = 1e-6
_WRONG_AND_RIGHT = {
    *(("label_0", "label_1"), ("0", "1"), ("no", "yes"), ("false", "true"), ("-", "+")),
    *(("wrong", "right"), ("incorrect", "correct"), ("bad", "good"), ("negative", "positive")),
    ("rejected", "chosen"),
}


class Scored(NamedTuple):
    example: Example
    subset: str
    """The record's own, or else its source where there are several."""
    scores: np.ndarray
    """One for each text."""
    steps: list[np.ndarray]
    """For each text of a stepwise example, the probability that each step is right."""
    turns: Sequence[np.ndarray] = ()
    """For each text, the score at each of the model's turns, if the data has those."""


@dataclasses.dataclass(frozen=True)
class Assessment:
    examples: ExampleSet
    objective: Objective
    """What judged the model: its own, or else the usual one for such data."""
    metrics: dict[str, float]
    scored: list[Scored]
    """In the data's order. Empty without a head, with several attributes, and for rollouts."""
    failed: list[int]
    """The examples with a score that is not finite."""
    losses: np.ndarray
    """Each example's own."""
    attributes: dict[int, Floats]
    """For a model with several attributes, each example's scores."""
    has_threshold: bool = True
    """Whether a score alone says right or wrong. Training on pairs fixes only differences."""

    @property
    def is_graded(self) -> bool:
        """Whether a score is accurate by its distance from its label, and not by its side."""
        return isinstance(self.objective, Labelled) and self.objective.scale == "value"


def own_objective(engine: InferenceEngine) -> Objective | None:
    """What the model was trained with, if that was here."""
    if not engine.trained.objective:
        return None
    own = stored_objective(engine.trained.objective)
    own.uses_logits &= engine.model.logits  # An exported verifier has no LM head.
    return own


def judged_spec(engine: InferenceEngine) -> ScoreSpec:
    """Return the model's account, with the two classes of one from elsewhere joined into a score.

    That is done only if their names say which class is the right one.
    """
    score_spec = engine.score_spec
    if score_spec.width != 2 or score_spec.tokens_known:
        return score_spec
    names = tuple(name.lower() for name in score_spec.outputs)
    for order, weights in ((names, WRONG_RIGHT), (names[::-1], WRONG_RIGHT[::-1])):
        if order in _WRONG_AND_RIGHT:
            return dataclasses.replace(score_spec, scale="log_odds", weights=weights)
    return score_spec


class Subject(NamedTuple):
    """A model that is assessed: one that an engine has loaded, or one that is in training."""

    name: str
    score_spec: ScoreSpec
    own: Objective | None
    """What it was trained with, if that was here."""
    has_head: bool
    gives_scores: bool
    runner: Runner
    reduce: Reduce | None

    @classmethod
    def of(
        cls, engine: InferenceEngine, examples: ExampleSet, reduce: Reduce | None = None
    ) -> "Subject":
        about = engine.name, judged_spec(engine), own_objective(engine)
        runner, join = _when_needed(engine, examples), engine.reduce_for(reduce)
        return cls(*about, engine.has_head, engine.gives_scores, runner, join)


def _when_needed(engine: InferenceEngine, examples: ExampleSet) -> Runner:
    """Return a runner that loads the weights at its first call, after any refusal."""
    return lambda items: engine.runner(examples)(items)


def assess(model: Subject, examples: ExampleSet) -> Assessment:
    objective, join = _objective_for(model, examples), model.reduce
    score_spec, runner = model.score_spec, model.runner
    rescale, are_logits = _rescaling(score_spec, objective), score_spec.scale != "value"
    has_verdicts = len(examples.label_names) == 1 and examples.kind != "rollouts"
    keeps = model.gives_scores and has_verdicts
    places = examples.places()
    scored: dict[int, Scored] = {}
    failed: list[int] = []
    losses, attributes = np.zeros(len(examples)), dict[int, Floats]()
    by_steps = model.has_head and join and examples.kind not in ("steps", "rollouts")

    has_turns = model.has_head and examples.has_turns

    def with_step_ends(item: Readouts) -> Readouts:
        both = zip(item.reads or (), item.texts, strict=True)
        return dataclasses.replace(item, reads=tuple(np.append(r, t.step_ends) for r, t in both))

    def one_score(outputs: Floats, steps: int) -> Floats:
        """The objective's own reads, with the last replaced by what the steps reduce to."""
        if not (steps and join):
            return outputs
        whole = [reduced(each, join, are_logits) for each in outputs[-steps:].astype(float).T]
        return np.vstack([outputs[: -steps - 1], whole]).astype(np.float32)

    def keep(index: int, example: Example, outputs: list[Floats], turns: list[Floats]) -> None:
        steps, scores = [], [rescale(text) for text in outputs[: len(example.texts)]]
        if examples.kind == "steps":
            steps = [special.expit(text[:, 0].astype(float)) for text in scores]
            own = (text[:, 0].astype(float) for text in outputs)
            whole = [reduced(s, join or "min", are_logits) if len(s) else np.nan for s in own]
            whole = special.expit(whole).tolist() if are_logits else whole
        else:
            whole = [text[-1, 0] for text in scores]  # Every objective's last read is at the end.
        by_turn = [text[:, 0].astype(float) for text in turns]
        if score_spec.rates_steps:
            by_turn = list(map(special.expit, by_turn))
        subset = example.subset or (places[index][0] if len(examples.parts) > 1 else "")
        scored[index] = Scored(example, subset, np.array(whole, np.float64), steps, by_turn)

    def run(items: Iterable[Readouts]) -> Iterator[Result]:
        items = map(with_step_ends, items) if by_steps else items
        results = runner(map(with_turn_ends, items) if has_turns else items)
        for index, result in zip(prefix_order(examples).tolist(), results, strict=True):
            example, turns = examples[index], list[Floats]()
            result = with_own_spacing(example, result, score_spec)
            outputs = [score_spec.joined(text).astype(np.float32) for text in result.scores]
            if not is_finite(result):
                failed.append(index)
            if has_turns:
                outputs, turns = part_turns(example, outputs)
            for number, text in enumerate(example.texts):
                steps = len(text.step_ends)
                if text.turns and (examples.kind == "steps" or score_spec.rates_turns):
                    read = turns[number][[turn.stop > 0 for turn in text.turns]]
                    if examples.kind == "steps":
                        outputs[number], example = read, _turns_as_steps(example)
                    elif by_steps:
                        outputs[number], steps = np.vstack([outputs[number], read]), len(read)
                if by_steps:
                    outputs[number] = one_score(outputs[number], steps)
            scores = [rescale(text) for text in outputs]
            if keeps:
                keep(index, example, outputs, turns)
            elif model.has_head:
                attributes[index] = scores[0][-1]
            yield dataclasses.replace(result, scores=scores)

    metrics = evaluation.evaluate(objective, examples, run, losses)
    in_order = [scored[i] for i in sorted(scored)]
    found = examples, objective, metrics, in_order, sorted(failed), losses, attributes
    is_relative = bool(model.own and model.own.uses_head and model.own.scale == "reward")
    is_relative = (
        is_relative or isinstance(model.own, Preference)
    ) and examples.kind != "preference"
    return Assessment(*found, has_threshold=not (is_relative and model.gives_scores))


def _objective_for(model: Subject, examples: ExampleSet) -> Objective:
    own, names = model.own, model.score_spec.outputs
    if model.gives_scores and model.score_spec.width != len(examples.label_names):
        raise UserError(
            f"{model.name} gives {', '.join(names)}, so it can't be evaluated on "
            f"{examples.layout} records, which judge {', '.join(examples.label_names)}."
            + f" Choose its score, as with --weights {names[-1]}=1."
            * (model.score_spec.width > 1)
        )
    if examples.kind == "steps":
        return _EveryStep(**options_of(own) if isinstance(own, Process) else {})
    is_own_kind = own is not None and examples.kind in own.kinds
    if own and is_own_kind and not isinstance(own, Process | StoredObjective):
        return _GivenRewards(**options_of(own)) if isinstance(own, Dpo) else own
    if examples.kind == "rollouts":
        name = "critic"
    elif own and is_own_kind and examples.kind == "labelled" and own.scale == "value":
        name = "regression"
    elif examples.kind == "labelled":
        name = "binary" if np.isin(np.nan_to_num(examples.labels()), (0, 1)).all() else "regression"
    else:
        name = "bradley_terry" if examples.kind == "preference" else "causal_lm"
    return make_objective(ObjectiveConfig(name))


def _rescaling(score_spec: ScoreSpec, objective: Objective) -> Callable[[Floats], Floats]:
    """From a text's scores to what an objective that the model did not train with expects."""
    if score_spec.scale == "log_odds" and objective.scale == "value":
        return special.expit
    if score_spec.scale == "value" and isinstance(objective, Process):
        return lambda scores: special.logit(scores.clip(_NEVER_SURE, 1 - _NEVER_SURE))
    return np.asarray


def _turns_as_steps(example: Example) -> Example:
    """To be judged as steps. Their scores must come from `part_turns`, as some lie in branches."""
    if not any(text.turns for text in example.texts):
        return example
    (text,) = example.texts
    kept = [turn for turn in text.turns if turn.stop]
    ends, labels = np.array([(min(t.stop, len(text.ids)) - 1, t.label) for t in kept]).T
    if np.isnan(labels).all():
        labels[:] = text.labels[0]
    return dataclasses.replace(example, texts=(with_steps(text, ends, labels),))


class _GivenRewards(Dpo):
    """DPO's metrics, from scores that have beta and the reference in them already."""

    readouts, term_values = Pairwise.readouts, Pairwise.term_values


class _EveryStep(Process):
    """The same terms, with the steps that have no label read as well."""

    def readouts(self, example: Example) -> Readouts:
        example = _turns_as_steps(example)
        terms = super().readouts(example).terms
        assert terms is not None
        known = list(itertools.chain.from_iterable(t.step_labels_known for t in example.texts))
        terms = dataclasses.replace(terms, reads=np.flatnonzero(known).astype(np.int32)[:, None])
        return Readouts(example, tuple(text.step_ends for text in example.texts), terms)
