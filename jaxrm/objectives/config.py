"""The `--objective.*` settings."""

import dataclasses
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from jaxrm.sections import Amount, Positive, Section, TextOrObject, Whole

if TYPE_CHECKING:
    Loss = Any  # A name, or from Python an `Objective` or its class.
else:
    Loss = TextOrObject


@dataclasses.dataclass(frozen=True)
class ObjectiveConfig(Section):
    """The loss and its options."""

    name: Loss = "bradley_terry"
    """The loss: bradley_terry, plackett_luce, regression, binary, verifier, process, judge,
    causal_lm, dpo, critic, answer (for a document encoder), or your own as losses.py:NAME."""
    options: str = ""
    """The options of your own loss, as in width=2,power=1."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """The probability that a label is the wrong way round. For bradley_terry, binary, process
    and dpo."""
    beta: Positive = 0.1
    """Scales the log-ratio to the reference: a higher one keeps the model nearer it. For dpo."""
    center_rewards: Amount = 0.0
    """The weight of the penalty (chosen + rejected)^2. For bradley_terry and plackett_luce."""
    per_token: bool = False
    """Compare two texts at each token from where they part, not at the last. For bradley_terry."""
    response_only: bool = False
    """Learn a prompt's response or a chat's last reply, and nothing before it. For causal_lm."""
    assistant_only: bool = False
    """Learn all of a chat's assistant turns, or a prompt's response, and no more. For causal_lm."""
    discount: Annotated[float, Field(gt=0, le=1)] = 1.0
    """A turn's target is the outcome times this for each turn that follows. For verifier and
    process."""
    lm_weight: Amount = 1.0
    """The weight of the language-model loss; at 0 no logit is computed. For verifier."""
    step_labels: bool = False
    """Give a token its line's or turn's label, if it has one, and not the outcome. For verifier."""
    kl_weight: Amount = 0.0
    """The weight of the divergence from the plain LM on the answer, such as 0.1. For answer."""
    plain_epochs: Whole = 1
    """The first epochs, which skip the document and its encoder. For answer."""
    value_clip: Positive | None = 0.5
    """How far a value may move from its old one before the loss stops pushing it. For critic."""
