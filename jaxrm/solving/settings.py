"""These are the parameters of `label` and `search`."""

import dataclasses
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from jaxrm.errors import UserError
from jaxrm.inference.lines import Reduce
from jaxrm.sampling.settings import SampleCount, SamplingParams
from jaxrm.sections import Amount, Count

LabelMethod = Literal["outcome", "rollouts", "bisect", "rest_mcts"]
SEARCH_METHODS = ("best_of_n", "weighted_vote", "majority", "beam", "dvts", "mcts")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SolveParams(SamplingParams):
    """These are the parameters that `label` and `search` share."""

    max_new_tokens: Count = 512
    """The most tokens in a solution or a rollout."""
    temperature: Amount = 0.8
    """The sampling temperature. 0 is greedy."""
    batch_per_device: ClassVar[int] = 64
    step_separator: str | None = None
    """The text with which the policy ends a step. The default is the one that the verifier (in
    `label`, the policy) trained with, or a line break."""
    check: str = ""
    """How a solution is checked: exact, math, or FILE.py:FUNCTION. The default is exact, or math if
    some right answer is a formula."""
    check_timeout: Annotated[float, Field(gt=0, lt=1e6)] = 10
    """The seconds after which a check counts as failed."""
    answer_pattern: str = ""
    r"""A regular expression whose last match, or its first group, is a response's answer. By
    default the answer is in the last \boxed{} or after ####. The reasoning is never searched."""
    output: str = ""
    """Write to this file instead of standard output. Run the same command again to resume."""
    keep_old_lines: bool = False
    """Add to an --output that an older jaxrm began, although it can't be checked that the models
    are the same."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step_separator == "":
            raise UserError("--step-separator can't be empty.")
        self._validate("check_timeout")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelParams(SolveParams):
    """These are the parameters of `label`."""

    method: LabelMethod = "outcome"
    """`outcome` labels whole solutions. The other methods label steps."""
    samples: SampleCount = 8
    """How many solutions to sample for each problem. The methods that label steps use a record's
    own solutions instead, if it has any."""
    rollouts: SampleCount = 8
    """For `rollouts` and `bisect`: how many completions to sample from a step."""
    hard: bool = False
    """For `rollouts`: label a step right if any completion is right, instead of with the fraction
    that are."""
    width: SampleCount = 2
    """For `rest_mcts`: how many next steps to sample from each step."""
    only_right: bool = False
    """Keep only the right solutions, for example to train the policy on them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate("method", "samples", "rollouts", "width")
        if self.hard and self.method not in ("rollouts", "bisect"):
            raise UserError(f"--hard is for --method rollouts, not {self.method}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchParams(SolveParams):
    """These are the parameters of `search`."""

    method: str = "best_of_n"
    """best_of_n, weighted_vote, majority, beam, dvts or mcts. Separate several with commas."""
    samples: str = "16"
    """The budget. It counts whole solutions, but candidates at each step for beam and dvts, and
    rounds for mcts. Separate several budgets with commas."""
    width: SampleCount | None = None
    """How many next steps to sample from a step that is kept. The default is 4, and 3 for mcts."""
    reduce: Reduce | None = None
    """How step scores become one score. The default is `min` for a process reward model, and `last`
    for any other."""
    end_unfinished: bool | None = None
    """Whether to score an unfinished solution with the ending of a finished one, such as an EOS. A
    search by steps needs true or false if the verifier was trained only at such an ending."""
    report: str = ""
    """An HTML file to write, with accuracy against tokens and a few search trees."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate("width", "reduce")
        for method, _ in self.runs:
            if method not in SEARCH_METHODS:
                known = ", ".join(SEARCH_METHODS)
                raise UserError(f"--method must be one of {known}, not {method!r}.")

    @property
    def runs(self) -> list[tuple[str, int]]:
        """Return every pair of a method and a budget."""
        budgets = [LabelParams.checked_value("samples", n) for n in _listed(self.samples)]
        return [(method, samples) for method in _listed(self.method) for samples in budgets]

    @property
    def scores_steps(self) -> bool:
        """Return whether a pick depends on the scores of unfinished solutions."""
        by_steps = any(method in ("beam", "dvts", "mcts") for method, _ in self.runs)
        return by_steps or self.reduce in ("min", "product")

    @property
    def largest_budget(self) -> int:
        return max(samples for _, samples in self.runs)


def _listed(value: Any) -> list[str]:
    """Return the distinct items of a list, or of a text with commas, as texts."""
    items = value if isinstance(value, list | tuple) and value else str(value).split(",")
    return list(dict.fromkeys(str(item).strip() for item in items))
