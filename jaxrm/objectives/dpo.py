"""DPO: Bradley-Terry on `beta * (log p(response) - log reference(response))`."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Self

import numpy as np

from jaxrm.data.example import Example
from jaxrm.data.example_set import ExampleSet
from jaxrm.data.prefixes import common_length
from jaxrm.data.score_spec import ScoreSpec
from jaxrm.data.tokenization.mode import TokenizationMode
from jaxrm.forest.readouts import Readouts, branches_of, tokens_from
from jaxrm.models.forward import Result
from jaxrm.objectives.base import Scores, Targets, Values
from jaxrm.objectives.bradley_terry import BradleyTerry
from jaxrm.objectives.config import ObjectiveConfig
from jaxrm.objectives.reference import ReferenceValues


class Dpo(BradleyTerry):
    """A text's log-probability is the sum over its branches, of the tokens that the model wrote.

    So a term has the same number of reads for each of its two texts. Its targets are
    Bradley-Terry's, the reference's two values, and then 1 for each read that is no filler.
    """

    options = ("beta", "label_smoothing")
    uses_head = False
    uses_logits = True
    mode = TokenizationMode(turns="response")
    reference: ReferenceValues
    _branches = 1

    def __init__(self, config: ObjectiveConfig) -> None:
        super().__init__(config)
        self.reference = ReferenceValues()

    def for_data(self, examples: ExampleSet) -> Self:
        fitted = super().for_data(examples)
        fitted._branches = examples.most_branches()
        return fitted

    def score_spec(self, outputs: tuple[str, ...]) -> ScoreSpec:
        return ScoreSpec(scale="log_ratio", read_at="response", beta=self.config.beta)

    def readouts(self, example: Example) -> Readouts:
        pairs, (item, owners) = super().readouts(example).terms, responses(example)
        assert pairs is not None
        item.reads = tuple(np.array([len(text.ids) - 1], np.int32) for text in item.texts)
        counts = np.bincount(owners)
        is_used = np.arange(max(self._branches, counts.max())) < counts[:, None]
        reads = np.tile(np.arange(len(counts), dtype=np.int32)[:, None], is_used.shape[1])
        reads[is_used] = np.argsort(owners, kind="stable")
        theirs, terms = np.bincount(owners, self.reference.of(item)), len(pairs.weights)
        targets = pairs.targets, theirs[pairs.reads], is_used[pairs.reads].reshape(terms, -1)
        item.terms = dataclasses.replace(
            pairs,
            reads=reads[pairs.reads].reshape(terms, -1),
            targets=np.hstack(targets, dtype=np.float32),
        )
        return item

    def measured(self, example: Example) -> Readouts:
        """A long ranking too: its terms hold the reference's values."""
        return self.readouts(example)

    def rewarding(
        self, run: Callable[[Iterable[Readouts]], Iterable[Result]]
    ) -> Callable[[Iterable[Readouts]], Iterator[Result]]:
        """Return a form of `run` whose one score for each text is its implicit reward."""

        def rewards(items: Iterable[Readouts]) -> Iterator[Result]:
            asked, to_run = itertools.tee(self.readouts(item.example) for item in items)
            for item, result in zip(asked, run(to_run), strict=True):
                excess = np.ravel(result.scores) - self.reference.of(item)
                sums = self.config.beta * np.bincount(responses(item.example)[1], excess)
                yield Result(list(sums.astype(np.float32)[:, None, None]), [], [])

        return rewards

    def term_values(self, scores: Scores, targets: Targets) -> Values:
        reads = scores[..., 0] * targets[..., 5:]
        sums = reads.reshape(*reads.shape[:-1], 2, -1).sum(-1)
        rewards = self.config.beta * (sums - targets[..., 3:5])[..., None]
        values = super().term_values(rewards, targets[..., :3])
        return values | {"chosen_reward": rewards[..., 0, 0], "rejected_reward": rewards[..., 1, 0]}


def responses(example: Example) -> tuple[Readouts, np.ndarray]:
    """The tokens that the model wrote, and for each sequence the text that it belongs to."""
    starts, branches = response_starts(example), branches_of(example)
    predict = tuple(
        branch.written(1) if example.texts[owner].turns else tokens_from(starts[owner], branch.text)
        for owner, branch in branches
    )
    others = tuple(branch.text for _, branch in branches[len(example.texts) :])
    owners = np.array([owner for owner, _ in branches])
    return Readouts(example, predict=predict, branches=others), owners


def response_starts(example: Example) -> tuple[int, ...]:
    """Texts with one prompt count from the same token, though one may merge with the prompt's end.

    With no prompt marked, it is whatever they all start with.
    """
    texts = example.texts
    starts = [text.response_start for text in texts]
    common = min(common_length(texts[0].ids, text.ids) for text in texts)
    if len(texts) > 1 and min(starts) <= common:
        starts = [min(starts) or common] * len(texts)
    return tuple(max(start, 1) for start in starts)


OBJECTIVE = Dpo
