"""PPO's value loss, as verl has it: each token of a response has a return to predict."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from jaxrm.data.example import Example, Text
from jaxrm.data.score_spec import ScoreSpec
from jaxrm.forest.readouts import Readouts, Terms
from jaxrm.objectives.base import Objective, Scores, Targets, Values
from jaxrm.objectives.config import ObjectiveConfig


@dataclasses.dataclass
class ClippedValue(Objective):
    """The clipped squared error of a critic, with a term for each token.

    A term's targets are its return, its old value, and whether it has an old value.
    """

    value_clip: float | None = ObjectiveConfig.value_clip

    name = "critic"
    kinds = ("rollouts",)
    scale = "value"
    per_token = True

    def score_spec(self, outputs: tuple[str, ...]) -> ScoreSpec:
        return dataclasses.replace(
            super().score_spec(outputs), rates_unfinished=True, is_critic=True
        )

    def readouts(self, example: Example) -> Readouts:
        (text,) = example.texts
        count = len(text.step_ends)
        old = text.old_values if len(text.old_values) else np.full(count, np.nan)
        targets = np.stack([text.step_labels, np.nan_to_num(old), ~np.isnan(old)], axis=1)
        terms = Terms(
            reads=np.arange(count, dtype=np.int32)[:, None],
            targets=targets.astype(np.float32),
            weights=np.full(count, example.weight, np.float32),
            mass=example.weight * count,
        )
        needed = Text(text.ids[: text.step_ends[-1] + 1], text.response_start)
        return Readouts(dataclasses.replace(example, texts=(needed,)), (text.step_ends,), terms)

    def term_values(self, scores: Scores, targets: Targets) -> Values:
        value = scores[..., 0, 0]
        returns, old, has_old = jnp.unstack(targets, axis=-1)
        plain = clipped = jnp.square(value - returns)
        if (reach := self.value_clip) is not None:
            held = jnp.clip(value, old - reach, old + reach)
            clipped = jnp.where(has_old > 0, jnp.square(held - returns), plain)
        return {
            "loss": jnp.maximum(plain, clipped) / 2,
            "clipped_share": clipped > plain,
            "mean_value": value,
            "mean_return": returns,
        }
