"""The `--objective.*` settings."""

import dataclasses
import math

from jaxrm.errors import UserError


@dataclasses.dataclass(frozen=True)
class ObjectiveConfig:
    name: str = "bradley_terry"
    """The loss: bradley_terry, plackett_luce, regression, binary, verifier, process, causal_lm,
    dpo, or answer (for a document encoder)."""
    label_smoothing: float = 0.0
    """The probability that a label is the wrong way round. For bradley_terry, binary, process
    and dpo."""
    beta: float = 0.1
    """Scales the log-ratio to the reference: a higher one keeps the model nearer it. For dpo."""
    center_rewards: float = 0.0
    """The weight of the penalty (chosen + rejected)^2. For bradley_terry and plackett_luce."""
    per_token: bool = False
    """Compare two texts at each token from where they part, not at the last. For bradley_terry."""
    response_only: bool = False
    """Learn a prompt's response or a chat's last reply, and nothing before it. For causal_lm."""
    lm_weight: float = 1.0
    """The weight of the language-model loss; at 0 no logit is computed. For verifier."""
    step_labels: bool = False
    """Give a token its line's label, where there is one, in place of the outcome. For verifier."""
    kl_weight: float = 0.0
    """The weight of the divergence from the plain LM on the answer, such as 0.1. For answer."""
    plain_epochs: int = 1
    """The first epochs, which skip the document and its encoder. For answer."""

    def __post_init__(self) -> None:
        if not 0 < self.beta < math.inf:
            raise UserError(f"--objective.beta must be above 0, not {self.beta}.")
        for name, limit in (
            ("label_smoothing", 0.5),
            ("center_rewards", math.inf),
            ("lm_weight", math.inf),
            ("kl_weight", math.inf),
            ("plain_epochs", math.inf),
        ):
            if not 0 <= (value := getattr(self, name)) < limit:
                raise UserError(f"--objective.{name} must be in [0, {limit}), not {value}.")
