"""The base of the losses on a text's labels."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrm.data.example import Example
from jaxrm.forest.readouts import Readouts, Terms, last_tokens
from jaxrm.objectives.base import Objective, Scores, Targets, Values


class Labelled(Objective):
    """A loss with one output for each label, and one term for each label that a text has.

    A term's targets are the number of its output, and its label.
    """

    kinds = ("labelled",)

    def label_values(self, score: Array, label: Array, outputs: int) -> Values:
        """Return the `loss` and the metrics of each label, for a head with so many `outputs`."""
        raise NotImplementedError

    def output_names(
        self, label_names: tuple[str, ...], existing: tuple[str, ...] = ()
    ) -> tuple[str, ...]:
        return label_names

    def readouts(self, example: Example) -> Readouts:
        (text,) = example.texts
        (known,) = text.labels_known.nonzero()
        terms = Terms(
            reads=np.zeros((len(known), 1), np.int32),
            targets=np.stack([known, text.labels[known]], axis=1).astype(np.float32),
            weights=np.full(len(known), example.weight, np.float32),
            mass=example.weight * len(known),
        )
        return Readouts(example, last_tokens(example), terms)

    def term_values(self, scores: Scores, targets: Targets) -> Values:
        output, label = targets[..., 0].astype(jnp.int32), targets[..., 1]
        score = jnp.take_along_axis(scores[..., 0, :], output[..., None], axis=-1)[..., 0]
        values = self.label_values(score, label, scores.shape[-1])
        for i, name in enumerate(self._attributes):
            values |= {f"{name}_loss": (output == i) * values["loss"], f"{name}_share": output == i}
        return values

    def derive(self, metrics: dict[str, float]) -> dict[str, float]:
        metrics = dict(metrics)
        for name in self._attributes:
            metrics[f"{name}_loss"] /= metrics.pop(f"{name}_share") or np.nan
        return metrics

    @property
    def _attributes(self) -> tuple[str, ...]:
        return self.label_names if len(self.label_names) > 1 else ()
