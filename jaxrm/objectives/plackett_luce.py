"""Plackett-Luce: the negative log-likelihood of a ranking, picked one place after another."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrm.data.example import Example
from jaxrm.data.example_set import ExampleSet
from jaxrm.errors import UserError
from jaxrm.forest.readouts import Readouts, Terms, last_tokens
from jaxrm.objectives.base import Scores, Targets, Values
from jaxrm.objectives.preference import Preference


class PlackettLuce(Preference):
    """A ranking is one term. Its targets are the members' places from 1, and 0 pads a short one.

    Texts that tie share their place's loss equally, so for any pair this is Bradley-Terry.
    """

    options = ("center_rewards",)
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
        count = len(example.texts)
        padding = (0, max(self.width - count, 0))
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
        own, other = targets[..., :, None], targets[..., None, :]
        lead = reward[..., :, None] - reward[..., None, :]
        surprise = jax.nn.logsumexp(jnp.where(other >= own, -lead, -jnp.inf), axis=-1)
        loss = (present * surprise / (other == own).sum(-1)).sum(-1)
        if self.config.center_rewards:
            mean = (present * reward).sum(-1) / present.sum(-1).clip(1)
            loss += self.config.center_rewards * jnp.square(2 * mean)

        pairs = present.sum(-1) * (present.sum(-1) - 1) / 2
        decided = ((own > 0) & (other > own)) / pairs.clip(1)[..., None, None]
        return {"loss": loss} | {
            name: value.sum((-2, -1)) for name, value in self.verdicts(lead, decided).items()
        }


OBJECTIVE = PlackettLuce
