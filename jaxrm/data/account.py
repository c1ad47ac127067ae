"""What a model's score is: its outputs, their scale, and where in a text they are read.

An objective gives the account of the model that it trains, and a reader that of a model from
elsewhere. It is saved with the model, and all that uses a score asks only this.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np

from jaxrm.errors import UserError

Scale = Literal["reward", "log_odds", "value", "log_probability", "log_ratio"]
"""
- `reward`: a difference of two is the log-odds that the first text is the better.
- `log_odds`: that a text or a step is right.
- `value`: on the labels' own scale.
- `log_probability`: of a response, by a language model.
- `log_ratio`: the same, less that by a reference, which the model needs for a score.
"""

Place = Literal["end", "tokens", "steps", "response"]
"""A head is read at a text's `end` only, at any of its `tokens`, or at the ends of its `steps`. A
language model is read over the whole `response`."""

Ending = Literal["whole", "last_turn"]
"""
- `whole`: a text ends as its tokenization ends it, and is read at its last token.
- `last_turn`: a chat that goes on after the model's last turn is read where that turn ends.
"""

WRONG_RIGHT = (-1.0, 1.0)
"""The weights that make log-odds of two logits."""


@dataclasses.dataclass(frozen=True)
class ScoreAccount:
    outputs: tuple[str, ...] = ("score",)
    """A name for each of the head's."""
    scale: Scale = "reward"
    read_at: Place = "end"
    ending: Ending = "whole"
    weights: tuple[float, ...] = ()
    """If there are any, the score is one number: the sum of the outputs, each times its weight."""
    beta: float = 1.0
    """The factor of a log-ratio to a reference."""
    rates_unfinished: bool = False
    """Whether it may have learnt from unfinished solutions, so that their scores mean something."""
    tokens_known: bool = True
    """Whether its trainer has said how texts became tokens. If not, `transformers`' way is used."""

    @classmethod
    def of_steps(cls, outputs: tuple[str, ...], tokens_known: bool = True) -> Self:
        """A process model, with one logit or with those of (wrong, right)."""
        return cls(
            outputs,
            scale="log_odds",
            read_at="steps",
            weights=WRONG_RIGHT if len(outputs) == 2 else (),
            rates_unfinished=True,
            tokens_known=tokens_known,
        )

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        if unknown := sorted(saved.keys() - {field.name for field in dataclasses.fields(cls)}):
            raise UserError(f"The model's score has {unknown[0]!r}, which needs a newer jaxrm.")
        return cls(**{k: tuple(v) if isinstance(v, list) else v for k, v in saved.items()})

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @property
    def rates_steps(self) -> bool:
        return self.read_at == "steps"

    @property
    def per_token(self) -> bool:
        """Whether a head is meant to be read before a text's last token too."""
        return self.read_at in ("tokens", "steps")

    @property
    def width(self) -> int:
        """How many numbers a score has."""
        return 1 if self.weights else len(self.outputs)

    def joined(self, outputs: np.ndarray) -> np.ndarray:
        """From a row of the head's outputs for each read, to a row of `width` numbers."""
        outputs = outputs.astype(np.float64)
        return outputs @ np.array(self.weights)[:, None] if self.weights else outputs
