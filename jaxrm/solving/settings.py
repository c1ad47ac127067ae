"""The settings of `label` and `search`."""

import dataclasses
import typing
from typing import Any, ClassVar, Literal

from jaxrm.errors import UserError
from jaxrm.sampling.settings import Sampling, check_count

LabelMethod = Literal["outcome", "rollouts", "bisect", "rest_mcts"]
SEARCH_METHODS = ("best_of_n", "weighted_vote", "majority", "beam", "dvts", "mcts")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SolveParams(Sampling):
    max_new_tokens: int = 512
    """The most tokens in a solution, and in a rollout."""
    temperature: float = 0.8
    """0 is greedy."""
    batch_per_device: ClassVar[int] = 64
    step_separator: str | None = None
    """What the policy ends a step with. By default as the verifier trained, or a line break."""
    check: str = ""
    """How a solution is judged: exact, math, or FILE.py:FUNCTION. By default exact, or math if
    some right answer is a formula."""
    check_timeout: float = 10
    """Seconds after which a check counts as failed."""
    answer_pattern: str = ""
    r"""A regular expression, whose last match (or its first group) is a response's answer. By
    default the answer is in the last \boxed{} or after ####. Reasoning holds no answer."""
    output: str = ""
    """Write to this file, not to standard output. The same command then resumes."""
    keep_old_lines: bool = False
    """Add to an --output that is too old to tell whether its models have changed."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step_separator == "":
            raise UserError("--step-separator can't be empty.")
        if not 0 < self.check_timeout < 1e6:
            raise UserError("--check-timeout must be above 0, and below a million seconds.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Labelling(SolveParams):
    method: LabelMethod = "outcome"
    """`outcome` labels whole solutions, and the others label steps."""
    samples: int = 8
    """Solutions for each problem. The step methods take a record's own, if it has any."""
    rollouts: int = 8
    """For `rollouts` and `bisect`: completions from each step that is tried."""
    hard: bool = False
    """For `rollouts`: label a step right if any completion is, not by the share that are."""
    width: int = 2
    """For `rest_mcts`: into how many branches a step's attempts part."""
    only_right: bool = False
    """Keep only the right solutions, as to train the policy on them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_method(self.method, typing.get_args(LabelMethod))
        for name in ("samples", "rollouts", "width"):
            check_count(f"--{name}", getattr(self, name))
        if self.hard and self.method not in ("rollouts", "bisect"):
            raise UserError(f"--hard is for --method rollouts, not {self.method}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Searching(SolveParams):
    method: str = "best_of_n"
    """best_of_n, weighted_vote, majority, beam, dvts or mcts. Commas part several."""
    samples: str = "16"
    """Whole solutions; for beam and dvts, candidates at each step; for mcts, the most rounds.
    Commas part several budgets."""
    width: int | None = None
    """Next steps drawn from a step that is kept. By default 4, and 3 for mcts."""
    reduce: Literal["min", "product", "last"] | None = None
    """How step scores become one. By default `min` for a process model, and else `last`."""
    end_unfinished: bool | None = None
    """Close an unfinished solution as a finished one is, for a value model that trained so. A
    search by steps needs true or false, if its verifier was trained only at a text's ending."""
    report: str = ""
    """An HTML page to write, with accuracy against tokens and a few search trees."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for method, samples in self.runs:
            _check_method(method, SEARCH_METHODS)
            check_count("--samples", samples)
        check_count("--width", 1 if self.width is None else self.width)
        if self.reduce not in (None, "min", "product", "last"):
            raise UserError(f"--reduce should be min, product or last, not {self.reduce!r}.")

    @property
    def runs(self) -> list[tuple[str, Any]]:
        """Each method with each budget."""
        budgets = [int(n) if n.isdecimal() else n for n in _listed(self.samples)]
        return [(method, samples) for method in _listed(self.method) for samples in budgets]

    @property
    def rates_steps(self) -> bool:
        """Whether a pick depends on the scores of unfinished solutions."""
        by_steps = any(method in ("beam", "dvts", "mcts") for method, _ in self.runs)
        return by_steps or self.reduce in ("min", "product")

    @property
    def largest_budget(self) -> int:
        return max(samples for _, samples in self.runs)


def _listed(value: Any) -> list[str]:
    items = value if isinstance(value, list | tuple) and value else str(value).split(",")
    return list(dict.fromkeys(str(item).strip() for item in items))


def _check_method(method: str, known: tuple[str, ...]) -> None:
    if method not in known:
        raise UserError(f"--method should be one of {', '.join(known)}, not {method!r}.")
