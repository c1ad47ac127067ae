"""DPO: Bradley-Terry on `beta * (log p(response) - log reference(response))`."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Self

import numpy as np
from jaxtyping import Array

from jaxrm.data.example import Example
from jaxrm.data.example_set import ExampleSet
from jaxrm.data.prefixes import common_length
from jaxrm.data.score_spec import ScoreSpec
from jaxrm.data.tokenization.mode import TokenizationMode
from jaxrm.forest.readouts import Readouts, branches_of, tokens_from
from jaxrm.models.forward import Result
from jaxrm.objectives.base import Scores, Targets, Values, logistic_loss
from jaxrm.objectives.config import ObjectiveConfig
from jaxrm.objectives.pairwise import Pairwise
from jaxrm.objectives.reference import ReferenceValues


@dataclasses.dataclass
class Dpo(Pairwise):
    """Direct preference optimization, against the model as it was before training.

    A text's log-probability is summed over its branches, so a term has the same number of reads for
    each of its two texts. Its targets are those of `Pairwise`, the reference's two values, and then
    1 for each read that is no filler.
    """

    beta: float = ObjectiveConfig.beta
    label_smoothing: float = ObjectiveConfig.label_smoothing

    name = "dpo"
    uses_head = False
    uses_logits = True
    mode = TokenizationMode(turns="response")
    _branches = 1

    def __post_init__(self) -> None:
        self.reference: ReferenceValues = ReferenceValues()

    def for_data(self, examples: ExampleSet) -> Self:
        fitted = super().for_data(examples)
        fitted._branches = examples.most_branches()
        return fitted

    def score_spec(self, outputs: tuple[str, ...]) -> ScoreSpec:
        return ScoreSpec(scale="log_ratio", read_at="response", beta=self.beta)

    def readouts(self, example: Example) -> Readouts:
        pairs = super().readouts(example).terms
        item, owners = responses(example)
        assert pairs is not None
        item.reads = tuple(np.array([len(text.ids) - 1], np.int32) for text in item.texts)
        counts = np.bincount(owners)
        is_used = np.arange(max(self._branches, counts.max())) < counts[:, None]
        reads = np.tile(np.arange(len(counts), dtype=np.int32)[:, None], is_used.shape[1])
        reads[is_used] = np.argsort(owners, kind="stable")
        reference = np.bincount(owners, self.reference.of(item))
        terms = len(pairs.weights)
        targets = pairs.targets, reference[pairs.reads], is_used[pairs.reads].reshape(terms, -1)
        item.terms = dataclasses.replace(
            pairs,
            reads=reads[pairs.reads].reshape(terms, -1),
            targets=np.hstack(targets, dtype=np.float32),
        )
        return item

    def rewarding(
        self, run: Callable[[Iterable[Readouts]], Iterable[Result]]
    ) -> Callable[[Iterable[Readouts]], Iterator[Result]]:
        """Return a form of `run` whose one score for each text is its implicit reward."""

        def rewards(items: Iterable[Readouts]) -> Iterator[Result]:
            asked, to_run = itertools.tee(self.readouts(item.example) for item in items)
            for item, result in zip(asked, run(to_run), strict=True):
                excess = np.ravel(result.scores) - self.reference.of(item)
                sums = self.beta * np.bincount(responses(item.example)[1], excess)
                yield Result(list(sums.astype(np.float32)[:, None, None]), [], [])

        return rewards

    def term_values(self, scores: Scores, targets: Targets) -> Values:
        reads = scores[..., 0] * targets[..., 5:]
        sums = reads.reshape(*reads.shape[:-1], 2, -1).sum(-1)
        rewards = self.beta * (sums - targets[..., 3:5])[..., None]
        return super().term_values(rewards, targets[..., :3])

    def pair_values(self, first: Array, second: Array, label: Array, margin: Array) -> Values:
        loss = logistic_loss(first - second - margin, label, self.label_smoothing)
        return {"loss": loss, "chosen_reward": first, "rejected_reward": second}


def responses(example: Example) -> tuple[Readouts, np.ndarray]:
    """Return the tokens that the model wrote, and for each sequence the text that it belongs to."""
    starts, branches = response_starts(example), branches_of(example)
    predict = tuple(
        branch.written(1) if example.texts[owner].turns else tokens_from(starts[owner], branch.text)
        for owner, branch in branches
    )
    others = tuple(branch.text for _, branch in branches[len(example.texts) :])
    owners = np.array([owner for owner, _ in branches])
    return Readouts(example, predict=predict, branches=others), owners


def response_starts(example: Example) -> tuple[int, ...]:
    """Return the position at which each text's response starts.

    Texts with one prompt start at the same token, even if one response merges with the prompt's
    end. If no prompt is marked, it is whatever all the texts start with.
    """
    texts = example.texts
    starts = [text.response_start for text in texts]
    common = min(common_length(texts[0].ids, text.ids) for text in texts)
    if len(texts) > 1 and min(starts) <= common:
        starts = [min(starts) or common] * len(texts)
    return tuple(max(start, 1) for start in starts)
