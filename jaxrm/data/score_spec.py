"""A `ScoreSpec` says what a model's score is: its outputs, their scale, and where they are read.

An objective gives the spec of the model that it trains, and loading works one out for a model from
elsewhere. It is saved with the model, and all code that uses a score asks only this.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np

from jaxrm import migrations
from jaxrm.data.question import USUAL_WORDS
from jaxrm.errors import UserError

Scale = Literal["reward", "log_odds", "value", "log_probability", "log_ratio"]
"""
- `reward`: a difference of two is the log-odds that the first text is the better.
- `log_odds`: that a text or a step is right.
- `value`: on the labels' own scale.
- `log_probability`: of a response, by a language model.
- `log_ratio`: the same, less that by a reference, which the model needs for a score.
"""

ReadAt = Literal["end", "tokens", "steps", "response"]
"""A head is read at a text's `end` only, at any of its `tokens`, or at the ends of its `steps`. A
language model is read over the whole `response`."""

Ending = Literal["whole", "last_turn", "before_pad", "eos", "reply_start"]
"""
- `whole`: a text ends as its tokenization ends it, and is read at its last token.
- `last_turn`: a chat that goes on after the model's last turn is read where that turn ends.
- `before_pad`: it loses any pad tokens at its end, which `transformers` reads past.
- `eos`: it ends in EOS, as OpenRLHF ends it.
- `reply_start`: it is followed by a question, and read where the reply to that would start.
"""

WRONG_RIGHT = (-1.0, 1.0)
"""The weights that make log-odds of two logits."""


@dataclasses.dataclass(frozen=True)
class ScoreSpec:
    """This describes a model's outputs, and how a score is made of them."""

    outputs: tuple[str, ...] = ("score",)
    """A name for each output of the head."""
    scale: Scale = "reward"
    read_at: ReadAt = "end"
    ending: Ending = "whole"
    pad_id: int | None = None
    """The id of the pad token, for the ending `before_pad`."""
    question: str = ""
    """The question for the ending `reply_start`. With none, the text is itself the question.

    It may name the record's columns, as `verdict_prompt` describes.
    """
    weights: tuple[float, ...] = ()
    """A weight for each output. If there are any, the score is the outputs' weighted sum."""
    beta: float = 1.0
    """The factor of a log-ratio to a reference."""
    rates_unfinished: bool = False
    """Whether it may have learnt from unfinished solutions, so that their scores mean something."""
    is_critic: bool = False
    """Whether an output is the value of the next token, as RL trainers read their critics."""
    tokens_known: bool = True
    """Whether its trainer has said how texts became tokens. If not, `transformers`' way is used."""
    is_judge: bool = False
    """Whether it is a causal LM that answers with the LM head's logits for the options' labels."""
    words: tuple[str, ...] = ()
    """A judge's labels for no and yes, if the user has chosen them."""
    gives_verdicts: bool = True
    """Whether a judge has a score for a record without a rubric or questions."""
    temperature: float = 1.0
    """What a judge's logits are divided by."""

    @classmethod
    def of_judge(cls, words: tuple[str, ...], question: str, **fields: Any) -> Self:
        """Return the spec of a judge, whose verdict is the logit of yes less that of no."""
        return cls(
            words or USUAL_WORDS,
            scale="log_odds",
            ending="reply_start",
            question=question,
            weights=WRONG_RIGHT,
            is_judge=True,
            words=words,
            **fields,
        )

    @classmethod
    def of_steps(cls, outputs: tuple[str, ...], tokens_known: bool = True) -> Self:
        """Return the spec of a process reward model with one logit, or two: (wrong, right)."""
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
        saved = migrations.score_spec(saved)
        lists = {name: tuple(value) for name, value in saved.items() if isinstance(value, list)}
        return cls(**{**saved, **lists})

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @property
    def rates_steps(self) -> bool:
        return self.read_at == "steps"

    @property
    def rates_turns(self) -> bool:
        """Return whether it is a process reward model whose steps are a chat's turns."""
        return self.rates_steps and self.ending == "last_turn"

    @property
    def per_token(self) -> bool:
        """Return whether the head is meant to be read before a text's last token too."""
        return self.read_at in ("tokens", "steps")

    @property
    def width(self) -> int:
        """Return how many numbers a score has."""
        return 1 if self.weights else len(self.outputs)

    def weighted(self, asked: str | Mapping[str, float]) -> Self:
        """Return a spec that sums the named outputs, as in `helpfulness=1,verbosity=-0.2`."""
        if self.read_at == "response":
            raise UserError("--weights joins the outputs of a head, which a language model lacks.")
        if isinstance(asked, str):
            entries: list[Any] = [part.rpartition("=")[::2] for part in asked.split(",")]
        else:
            entries = list(asked.items())
        weights: dict[str, float] = {}
        for name, value in entries:
            name = str(name).strip()
            if name not in self.outputs or name in weights:
                raise UserError(
                    f"--weights should name each output at most once, as in {self.outputs[-1]}=1, "
                    f"not {asked!r}. The outputs are {', '.join(self.outputs)}."
                )
            weights[name] = _weight(name, value)
        if not any(weights.values()):
            raise UserError("--weights are all 0, which would give every text the same score.")
        keeps_scale = self.rates_steps or [w for w in weights.values() if w] == [1]
        return dataclasses.replace(
            self,
            scale=self.scale if keeps_scale else "reward",
            weights=tuple(weights.get(name, 0.0) for name in self.outputs),
        )

    def joined(self, outputs: np.ndarray) -> np.ndarray:
        """Turn each row of the head's outputs into a row of `width` scores."""
        outputs = outputs.astype(np.float64) / self.temperature
        return outputs @ np.array(self.weights)[:, None] if self.weights else outputs


def _weight(name: str, value: Any) -> float:
    try:
        weight = float(value)
    except (TypeError, ValueError):
        weight = math.nan
    if not math.isfinite(weight):
        raise UserError(f"--weights gives {name} the weight {value!r}, which is no number.")
    return weight
