"""An assessment is one pass over labelled examples, for the metrics and every text's score."""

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
from jaxrm.forest.readouts import Readouts, split_turn_scores, with_questions, with_turn_ends
from jaxrm.inference import answers
from jaxrm.inference.answers import Answer
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.lines import Reduce, reduced
from jaxrm.inference.runners import Runner, is_finite
from jaxrm.models.forward import Result
from jaxrm.objectives import evaluation
from jaxrm.objectives.base import Objective, options_of
from jaxrm.objectives.config import ObjectiveConfig
from jaxrm.objectives.dpo import Dpo
from jaxrm.objectives.judge import Judge, only_labelled
from jaxrm.objectives.labelled import Labelled
from jaxrm.objectives.pairwise import Pairwise
from jaxrm.objectives.process import Process, with_steps
from jaxrm.objectives.registry import make_objective
from jaxrm.objectives.stored import stored_objective

_PROBABILITY_EPSILON = 1e-6
_WRONG_AND_RIGHT = {
    ("label_0", "label_1"),
    ("0", "1"),
    ("no", "yes"),
    ("false", "true"),
    ("-", "+"),
    ("wrong", "right"),
    ("incorrect", "correct"),
    ("bad", "good"),
    ("negative", "positive"),
    ("rejected", "chosen"),
}
"""The names that a two-class model may give its wrong and its right class."""


class Scored(NamedTuple):
    """This is an example with the scores that a model gave it."""

    example: Example
    subset: str
    """The record's subset, or else its source if there are several sources."""
    scores: np.ndarray
    """The score of each text."""
    steps: list[np.ndarray]
    """For each text of a stepwise example, the probability that each step is right."""
    turns: Sequence[np.ndarray] = ()
    """For each text, the score at each of the model's turns, if the data has those."""
    answers: Sequence[Answer] = ()
    """A judge's answers to the example's labelled questions, or to a pair in each order."""


@dataclasses.dataclass(frozen=True)
class Assessment:
    """This is the result of scoring a set of labelled examples."""

    examples: ExampleSet
    objective: Objective
    """The objective that gave the metrics: the model's own, or else the usual one for such data."""
    metrics: dict[str, float]
    scored: list[Scored]
    """The examples in their order. It is empty without a head, with several attributes, and for
    rollouts."""
    failed: list[int]
    """The indices of the examples with a score that is not finite."""
    losses: np.ndarray
    """The loss of each example."""
    attributes: dict[int, Floats]
    """For a model with several attributes, each example's scores."""
    has_threshold: bool = True
    """Whether a score alone says right or wrong. Training on pairs fixes only differences."""
    is_by_judge: bool = False

    @property
    def is_graded(self) -> bool:
        """Return whether a score counts as right when it is near its label, as in regression."""
        return isinstance(self.objective, Labelled) and self.objective.scale == "value"


def own_objective(engine: InferenceEngine) -> Objective | None:
    """Return the objective with which jaxrm trained the model, or None if it did not."""
    if not engine.trained.objective:
        return None
    objective = stored_objective(engine.trained.objective)
    objective.uses_logits &= engine.definition.logits  # An exported verifier has no LM head.
    return objective


def judged_spec(engine: InferenceEngine) -> ScoreSpec:
    """Return the model's `ScoreSpec`, with a foreign model's two classes joined into one score.

    They are joined only if their names say which class is the right one.
    """
    score_spec = engine.score_spec
    if score_spec.width != 2 or score_spec.tokens_known:
        return score_spec
    names = tuple(name.lower() for name in score_spec.outputs)
    for order, weights in ((names, WRONG_RIGHT), (names[::-1], WRONG_RIGHT[::-1])):
        if order in _WRONG_AND_RIGHT:
            return dataclasses.replace(score_spec, scale="log_odds", weights=weights)
    return score_spec


class EvaluatedModel(NamedTuple):
    """This is what `assess` needs of a model, which an engine has loaded or a run is training."""

    name: str
    score_spec: ScoreSpec
    objective: Objective | None
    """The objective with which jaxrm trained it, if it did."""
    has_head: bool
    gives_scores: bool
    runner: Runner
    reduce: Reduce | None

    @classmethod
    def of(
        cls, engine: InferenceEngine, examples: ExampleSet, reduce: Reduce | None = None
    ) -> "EvaluatedModel":
        spec, runner = engine.score_spec, _lazy_runner(engine, examples)
        if examples.has_question_branches and not spec.is_judge:
            spec = ScoreSpec.of_judge((), "", temperature=spec.temperature)
        if spec.is_judge:
            return cls.of_judge(engine.name, spec, runner)
        return cls(
            name=engine.name,
            score_spec=judged_spec(engine),
            objective=own_objective(engine),
            has_head=engine.has_head,
            gives_scores=engine.gives_scores,
            runner=runner,
            reduce=engine.reduce_for(reduce),
        )

    @classmethod
    def of_judge(cls, name: str, score_spec: ScoreSpec, runner: Runner) -> "EvaluatedModel":
        """Return a judge, whose metrics depend on the data and not on how it has trained."""
        return cls(name, score_spec, None, True, True, runner, None)


def _lazy_runner(engine: InferenceEngine, examples: ExampleSet) -> Runner:
    """Return a runner that loads the weights at its first call, so that bad input fails first."""
    return lambda items: engine.runner(examples)(items)


def assess(model: EvaluatedModel, examples: ExampleSet) -> Assessment:
    """Run the model on the examples once, and return the metrics with every text's score."""
    if examples.kind == "questions":
        return _assess_answers(model, examples)
    objective = _objective_for(model, examples)
    reduce = model.reduce
    score_spec, runner = model.score_spec, model.runner
    rescale = _rescaling(score_spec, objective)
    are_logits = score_spec.scale != "value"
    has_one_label = len(examples.label_names) == 1 and examples.kind != "rollouts"
    keeps_scores = model.gives_scores and has_one_label
    sources = _sources(examples)
    scored: dict[int, Scored] = {}
    failed: list[int] = []
    losses = np.zeros(len(examples))
    attributes: dict[int, Floats] = {}
    by_steps = model.has_head and reduce and examples.kind not in ("steps", "rollouts")
    has_turns = model.has_head and examples.has_turns and not examples.has_question_branches

    def with_step_ends(item: Readouts) -> Readouts:
        pairs = zip(item.reads or (), item.texts, strict=True)
        return dataclasses.replace(item, reads=tuple(np.append(r, t.step_ends) for r, t in pairs))

    def one_score(outputs: Floats, steps: int) -> Floats:
        """Return the objective's reads, with the last one replaced by the steps' reduced score."""
        if not (steps and reduce):
            return outputs
        text_scores = [
            reduced(each, reduce, are_logits) for each in outputs[-steps:].astype(float).T
        ]
        return np.vstack([outputs[: -steps - 1], text_scores]).astype(np.float32)

    def keep(
        index: int, example: Example, outputs: list[Floats], turns: list[Floats], pair: list[Answer]
    ) -> None:
        """Store an example's scores in `scored`."""
        steps = []
        scores = [rescale(text) for text in outputs[: len(example.texts)]]
        if examples.kind == "steps":
            steps = [special.expit(text[:, 0].astype(float)) for text in scores]
            step_outputs = (text[:, 0].astype(float) for text in outputs)
            text_scores = [
                reduced(s, reduce or "min", are_logits) if len(s) else np.nan for s in step_outputs
            ]
            text_scores = special.expit(text_scores).tolist() if are_logits else text_scores
        else:
            text_scores = [
                text[-1, 0] for text in scores
            ]  # Every objective's last read is at the end.
        by_turn = [text[:, 0].astype(float) for text in turns]
        if score_spec.rates_steps:
            by_turn = list(map(special.expit, by_turn))
        final = np.array(text_scores, np.float64)
        scored[index] = Scored(
            example, example.subset or sources[index], final, steps, by_turn, pair
        )

    def run(items: Iterable[Readouts]) -> Iterator[Result]:
        """Run the model for the objective, and keep each example's scores on the way."""
        items = map(with_step_ends, items) if by_steps else items
        results = runner(map(with_questions, map(with_turn_ends, items) if has_turns else items))
        for index, result in zip(prefix_order(examples).tolist(), results, strict=True):
            example = examples[index]
            turns: list[Floats] = []
            pair: list[Answer] = []
            if example.texts[0].has_question_branches:
                given = answers.answers_of(example, result, score_spec.temperature)
                each = answers.comparable_scores(given, examples.kind == "preference")
                outputs = list(each.astype(np.float32).reshape(-1, 1, 1))
                pair = [own[0] for own in given] if answers.is_pair(example) else []
            else:
                outputs = [score_spec.joined(text).astype(np.float32) for text in result.scores]
            if not is_finite(result):
                failed.append(index)
            if has_turns:
                outputs, turns = split_turn_scores(example, outputs)
            for number, text in enumerate(example.texts):
                steps = len(text.step_ends)
                if text.turns and (examples.kind == "steps" or score_spec.rates_turns):
                    turn_scores = turns[number][[turn.stop > 0 for turn in text.turns]]
                    if examples.kind == "steps":
                        outputs[number] = turn_scores
                        example = _turns_as_steps(example)
                    elif by_steps:
                        outputs[number] = np.vstack([outputs[number], turn_scores])
                        steps = len(turn_scores)
                if by_steps:
                    outputs[number] = one_score(outputs[number], steps)
            scores = [rescale(text) for text in outputs]
            if keeps_scores:
                keep(index, example, outputs, turns, pair)
            elif model.has_head:
                attributes[index] = scores[0][-1]
            yield dataclasses.replace(result, scores=scores)

    metrics = evaluation.evaluate(objective, examples, run, losses)
    in_order = [scored[i] for i in sorted(scored)]
    trained = model.objective
    gives_rewards = trained and trained.uses_head and trained.scale == "reward"
    is_relative = (gives_rewards or isinstance(trained, Dpo)) and examples.kind != "preference"
    return Assessment(
        examples,
        objective,
        metrics,
        in_order,
        sorted(failed),
        losses,
        attributes,
        has_threshold=not (is_relative and model.gives_scores),
        is_by_judge=score_spec.is_judge,
    )


def _sources(examples: ExampleSet) -> list[str]:
    """Return the subset of each example that names none: its source, if there are several."""
    return [source if len(examples.parts) > 1 else "" for source, _ in examples.places()]


def _assess_answers(model: EvaluatedModel, examples: ExampleSet) -> Assessment:
    """Return the assessment of a judge on labelled questions."""
    temperature, sources = model.score_spec.temperature, _sources(examples)
    scored: dict[int, Scored] = {}
    failed: list[int] = []

    def run(items: Iterable[Readouts]) -> Iterator[Result]:
        for index, result in zip(prefix_order(examples).tolist(), model.runner(items), strict=True):
            example = only_labelled(examples[index])
            given = list(itertools.chain(*answers.answers_of(example, result, temperature)))
            levels = np.array([answer.mean_level for answer in given])
            scored[index] = Scored(example, example.subset or sources[index], levels, [], (), given)
            failed.extend([] if is_finite(result) else [index])
            yield dataclasses.replace(result, scores=[s / temperature for s in result.scores])

    losses = np.zeros(len(examples))
    metrics = evaluation.evaluate(Judge(), examples, run, losses) | {"temperature": temperature}
    in_order = [scored[i] for i in sorted(scored)]
    return Assessment(examples, Judge(), metrics, in_order, sorted(failed), losses, {}, True, True)


def _objective_for(model: EvaluatedModel, examples: ExampleSet) -> Objective:
    """Return the objective that computes the model's metrics on these examples."""
    trained = model.objective
    names = model.score_spec.outputs
    if model.gives_scores and model.score_spec.width != len(examples.label_names):
        advice = f" Choose its score, as with --weights {names[-1]}=1."
        raise UserError(
            f"{model.name} gives {', '.join(names)}, so it can't be evaluated on "
            f"{examples.layout} records, which judge {', '.join(examples.label_names)}."
            + (advice if model.score_spec.width > 1 else "")
        )
    if examples.kind == "steps":
        return _EveryStep(**options_of(trained) if isinstance(trained, Process) else {})
    is_own_kind = trained is not None and examples.kind in trained.kinds
    # A user's own read-outs need not end where `score` reads, and a stored one has no code.
    is_known = trained and not trained.has_users_readouts
    if trained and is_own_kind and is_known and not isinstance(trained, Process):
        return _GivenRewards(**options_of(trained)) if isinstance(trained, Dpo) else trained
    if examples.kind == "rollouts":
        name = "critic"
    elif trained and is_own_kind and examples.kind == "labelled" and trained.scale == "value":
        name = "regression"
    elif examples.kind == "labelled":
        name = "binary" if np.isin(np.nan_to_num(examples.labels()), (0, 1)).all() else "regression"
    else:
        name = "bradley_terry" if examples.kind == "preference" else "causal_lm"
    return make_objective(ObjectiveConfig(name))


def _rescaling(score_spec: ScoreSpec, objective: Objective) -> Callable[[Floats], Floats]:
    """Return the function that puts a model's scores on the scale that `objective` expects."""
    if score_spec.scale == "log_odds" and objective.scale == "value":
        return special.expit
    if score_spec.scale == "value" and isinstance(objective, Process):
        return lambda scores: special.logit(
            scores.clip(_PROBABILITY_EPSILON, 1 - _PROBABILITY_EPSILON)
        )
    return np.asarray


def _turns_as_steps(example: Example) -> Example:
    """Return the example with its turns as steps.

    Their scores must come from `split_turn_scores`, since some turns lie in branches.
    """
    if not any(text.turns for text in example.texts):
        return example
    (text,) = example.texts
    kept = [turn for turn in text.turns if turn.stop]
    ends, labels = np.array([(min(t.stop, len(text.ids)) - 1, t.label) for t in kept]).T
    if np.isnan(labels).all():
        labels[:] = text.labels[0]
    return dataclasses.replace(example, texts=(with_steps(text, ends, labels),))


class _GivenRewards(Dpo):
    """This computes DPO's metrics from scores that already include beta and the reference."""

    readouts, term_values = Pairwise.readouts, Pairwise.term_values


class _EveryStep(Process):
    """This has the loss terms of `Process`, but also reads the steps that have no label."""

    def readouts(self, example: Example) -> Readouts:
        example = _turns_as_steps(example)
        terms = super().readouts(example).terms
        assert terms is not None
        known = list(itertools.chain.from_iterable(t.step_labels_known for t in example.texts))
        terms = dataclasses.replace(terms, reads=np.flatnonzero(known).astype(np.int32)[:, None])
        return Readouts(example, tuple(text.step_ends for text in example.texts), terms)
