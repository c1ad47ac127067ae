"""Train a causal LM as a judge: cross-entropy over the labels of each question's options."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxrm.data.example import Example, Floats, Text
from jaxrm.data.example_set import ExampleSet
from jaxrm.data.score_spec import ScoreSpec
from jaxrm.data.tokenization.mode import TokenizationMode
from jaxrm.errors import UserError
from jaxrm.forest.readouts import Readouts, Terms, last_tokens, with_questions
from jaxrm.models.forward import Result
from jaxrm.objectives.base import Objective, Scores, Targets, Values
from jaxrm.objectives.binary import require_probabilities


@dataclasses.dataclass
class Judge(Objective):
    """The mean cross-entropy of all labelled questions. A labelled text's question is the verdict.

    A question has a term for each option that its label gives any probability. A term's targets
    are the number of options, its own option, and what a pick of that adds to the accuracy.
    """

    name = "judge"
    kinds = ("questions", "labelled")
    scale = "log_odds"
    uses_head = False
    uses_logits = True
    mode = TokenizationMode(ending="reply_start", is_judge=True)
    _learns_verdicts = True

    @property
    def reads_one_place(self) -> bool:
        return True

    def for_data(self, examples: ExampleSet) -> Self:
        fitted = super().for_data(examples)
        fitted._learns_verdicts = examples.kind == "labelled"
        if fitted._learns_verdicts:
            if len(examples.label_names) > 1:
                raise UserError("A verdict has one label. Give several as a record's `questions`.")
            require_probabilities(examples, self.name)
        return fitted

    def score_spec(self, outputs: tuple[str, ...]) -> ScoreSpec:
        mode = self.mode
        gives_verdicts = self._learns_verdicts or bool(mode.question)
        return ScoreSpec.of_judge(mode.words, mode.question, gives_verdicts=gives_verdicts)

    def evaluation_readouts(self, example: Example) -> Readouts:
        example = only_labelled(example)
        return with_questions(Readouts(example, last_tokens(example)))

    def readouts(self, example: Example) -> Readouts:
        reads, targets, shares = [], [], []
        labels = labels_of(example)
        for read, label in enumerate(labels):
            credit = credits(label)
            for option in np.flatnonzero(label):
                reads.append([read])
                targets.append((len(label), option, credit[option] / label[option]))
                shares.append(label[option])
        terms = Terms(
            reads=np.array(reads, np.int32),
            targets=np.array(targets, np.float32),
            weights=example.weight * np.array(shares, np.float32),
            mass=example.weight * len(labels),
        )
        return dataclasses.replace(self.evaluation_readouts(example), terms=terms)

    def term_values(self, scores: Scores, targets: Targets) -> Values:
        count, option, credit = (targets[..., i, None] for i in range(3))
        places = jnp.arange(scores.shape[-1])
        logits = jnp.where(places < count.clip(1), scores[..., 0, :], -jnp.inf)
        is_own = places == option
        return {
            "loss": -jnp.where(is_own, jax.nn.log_softmax(logits), 0).sum(-1),
            "accuracy": (credit * (logits.argmax(-1, keepdims=True) == option))[..., 0],
        }

    def term_sums(self, item: Readouts, result: Result) -> tuple[dict[str, float], float]:
        loss = accuracy = 0.0
        for text, (logits,) in zip(item.texts, result.scores, strict=True):
            loss -= text.labels @ special.log_softmax(logits.astype(float))
            accuracy += credits(text.labels)[logits.argmax()]
        weight = item.example.weight
        return {"loss": weight * loss, "accuracy": weight * accuracy}, weight * len(item.texts)


def only_labelled(example: Example) -> Example:
    """Return the example without its unlabelled questions. A verdict gets its text's label."""

    def labelled(text: Text) -> Text:
        if text.has_question_branches:
            questions = tuple(branch for branch in text.questions if branch.question.targets)
            return dataclasses.replace(text, questions=questions)
        (verdict,) = text.questions
        targets = [1 - float(text.labels[0]), float(text.labels[0])]
        verdict = verdict._replace(question=verdict.question._replace(targets=targets))
        return dataclasses.replace(text, questions=(verdict,), labels=np.array(targets))

    texts = tuple(text for text in map(labelled, example.texts) if text.questions)
    return dataclasses.replace(example, texts=texts)


def labels_of(example: Example) -> list[np.ndarray]:
    """Return the probabilities of the options, for each of the example's labelled questions."""
    return [np.array(branch.question.targets) for branch in only_labelled(example).questions]


def credits(label: Sequence[float] | Floats) -> np.ndarray:
    """Return the accuracy of picking each option. The likeliest by the label share a total of 1."""
    is_likeliest = np.asarray(label) >= np.max(label) - 1e-6
    return is_likeliest / is_likeliest.sum()
