"""Plackett-Luce: the negative log-likelihood of a ranking, picked one place after another."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrm.data.example import Example
from jaxrm.data.example_set import ExampleSet
from jaxrm.errors import UserError
from jaxrm.forest.readouts import Readouts, Terms, last_tokens
from jaxrm.objectives.base import Scores, Targets, Values
from jaxrm.objectives.config import ObjectiveConfig
from jaxrm.objectives.preference import LONG_RANKING, Preference


@dataclasses.dataclass
class PlackettLuce(Preference):
    """The listwise loss, with one term for a whole ranking.

    A term's targets are its members' places from 1, and 0 pads a short ranking. Texts that tie
    share their place's loss equally, so for any pair this is Bradley-Terry.
    """

    center_rewards: float = ObjectiveConfig.center_rewards

    name = "plackett_luce"
    width = 2

    def for_data(self, examples: ExampleSet) -> Self:
        for column, neutral in (("margin", 0), ("preference", 1)):
            if (examples.column(column) != neutral).any():
                raise UserError(
                    f"The data has a {column}, which plackett_luce can't use. Choose "
                    f"--objective.name bradley_terry, or ignore it with --data.columns {column}=."
                )
        fitted = super().for_data(examples)
        fitted.width = examples.most("texts")
        return fitted

    def readouts(self, example: Example) -> Readouts:
        return self._padded(example, self.width)

    def evaluation_readouts(self, example: Example) -> Readouts:
        """Pad to a power of two, so that one long ranking doesn't make all the others as costly."""
        power = 1 << (len(example.texts) - 1).bit_length()
        return self._padded(example, min(self.width, max(power, LONG_RANKING)))

    def _padded(self, example: Example, width: int) -> Readouts:
        count = len(example.texts)
        padding = (0, max(width - count, 0))
        places = np.array([text.rank + 1 for text in example.texts], np.float32)
        terms = Terms(
            reads=np.pad(np.arange(count, dtype=np.int32), padding)[None],
            targets=np.pad(places, padding)[None],
            weights=np.array([example.weight], np.float32),
            mass=example.weight,
        )
        return Readouts(example, last_tokens(example), terms)

    def term_values(self, scores: Scores, targets: Targets) -> Values:
        reward, present = scores[..., 0], targets > 0
        loss = jnp.vectorize(_negative_log_likelihood, signature="(n),(n)->()")(reward, targets)
        if self.center_rewards:
            mean = (present * reward).sum(-1) / present.sum(-1).clip(1)
            loss += self.center_rewards * jnp.square(2 * mean)

        pairs = present.sum(-1) * (present.sum(-1) - 1) / 2

        def against_the_rest(member: tuple[Array, Array]) -> Values:
            own, place = (each[..., None] for each in member)
            verdicts = self.verdicts(own - reward, ((place > 0) & (targets > place)) * 1.0)
            return {name: value.sum(-1) for name, value in verdicts.items()}

        members = jnp.moveaxis(reward, -1, 0), jnp.moveaxis(targets, -1, 0)
        each = jax.lax.map(
            against_the_rest, jax.lax.stop_gradient(members), batch_size=LONG_RANKING
        )
        return {"loss": loss} | {name: value.sum(0) / pairs.clip(1) for name, value in each.items()}


def _negative_log_likelihood(rewards: Array, places: Array) -> Array:
    """Return one ranking's loss. Once it is sorted, the texts left at each pick are a suffix."""
    order = jnp.argsort(places)
    rewards, places = rewards[order], places[order]
    first, stop = (jnp.searchsorted(places, places, side) for side in ("left", "right"))
    left = jax.lax.cumlogsumexp(rewards, reverse=True)[first]
    return ((places > 0) * (left - rewards) / (stop - first)).sum()
