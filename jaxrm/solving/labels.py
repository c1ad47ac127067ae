"""These are the labelling methods. Each returns a problem's training records, without prompts."""

import collections
import dataclasses
import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxrm.data.forms import Chat, listed, steps_of
from jaxrm.solving.problems import Problem
from jaxrm.solving.settings import LabelParams
from jaxrm.solving.tree import Check, Expand, Method, Node, expand

Lines = list[dict[str, Any]]
Verdicts = list[bool | None]
GivenSteps = Sequence[list[str]]
"""The solutions that a record brings, each as a list of steps."""


class Solution(NamedTuple):
    """This is a solution that has been split into steps and checked."""

    steps: list[str]
    prefixes: list[str]
    """For each step, the text from which a policy continues after it."""
    right: bool | None
    cut: bool

    def stepwise(self, labels: Sequence[Any], separator: str) -> dict[str, Any]:
        """Return the solution as a stepwise record. If it was cut, its last step gets no label."""
        steps = listed(self.steps, separator)
        labels = [*labels[:-1], None if self.cut else labels[-1]]
        return {"completions": steps, "labels": labels, "outcome": self.right} | _cut_field(
            self.cut
        )


def outcome(problem: Problem, settings: LabelParams) -> Method[Lines]:
    """Label each whole solution as right or wrong."""
    solutions = yield from _solutions(problem, (), settings)
    outputs = [
        {"response": "".join(solution.steps), "label": solution.right} | _cut_field(solution.cut)
        for solution in solutions
    ]
    return [{"outputs": outputs}] if outputs else []


def rollouts(problem: Problem, settings: LabelParams) -> Method[Lines]:
    """Label each step by the rollouts that continue it, as Math-Shepherd does.

    A last step has nothing left to complete, so its label is the solution's outcome.
    """
    solutions = yield from _solutions(problem, problem.solutions, settings)
    prefixes = [prefix for solution in solutions for prefix in solution.prefixes[:-1]]
    verdicts = yield from _roll_out(prefixes, settings)
    label = _any_right if settings.hard else _fraction_right
    lines = []
    for solution in solutions:
        labels = [label(verdicts[prefix]) for prefix in solution.prefixes[:-1]]
        lines.append(solution.stepwise([*labels, label([solution.right])], problem.separator))
    return lines


def bisect(problem: Problem, settings: LabelParams) -> Method[Lines]:
    """Find each wrong solution's first wrong step by binary search, as OmegaPRM does.

    The steps after it get no label. All wrong solutions are halved in the same round.
    """
    solutions = yield from _solutions(problem, problem.solutions, settings)
    bisections = [
        _Bisection(solution, len(solution.steps) if solution.right else 0, len(solution.steps))
        for solution in solutions
    ]
    verdicts: dict[str, Verdicts] = {}
    while active := [bisection for bisection in bisections if bisection.is_open]:
        tried = [bisection.solution.prefixes[bisection.middle - 1] for bisection in active]
        verdicts |= yield from _roll_out([text for text in tried if text not in verdicts], settings)
        for bisection, text in zip(active, tried, strict=True):
            bisection.narrow(_any_right(verdicts[text]))
    return [
        bisection.solution.stepwise(bisection.labels(), problem.separator)
        for bisection in bisections
    ]


@dataclasses.dataclass
class _Bisection:
    """This is the state of a binary search for one solution's first wrong step."""

    solution: Solution
    good: int
    """How many of the first steps are known to be right."""
    bad: int
    """How many of the first steps are known to hold an error, if the solution is wrong."""
    is_stuck: bool = False

    @property
    def is_open(self) -> bool:
        return self.bad - self.good > 1 and not self.is_stuck

    @property
    def middle(self) -> int:
        return (self.good + self.bad) // 2

    def narrow(self, middle_is_right: bool | None) -> None:
        if middle_is_right is None:
            self.is_stuck = True
        elif middle_is_right:
            self.good = self.middle
        else:
            self.bad = self.middle

    def labels(self) -> Verdicts:
        labels: Verdicts = [None] * len(self.solution.steps)
        labels[: self.good] = [True] * self.good
        if self.bad > self.good:
            labels[self.bad - 1] = False
        return labels


@dataclasses.dataclass
class _Step:
    """This is a step in the trie of a problem's checked solutions."""

    children: dict[str, "_Step"] = dataclasses.field(default_factory=dict)
    steps_to_right: int | None = None
    """How many steps lead to the nearest right leaf, with this one. None if no leaf is right."""
    unsure: bool = False
    """Whether the checker failed on a leaf below."""


def rest_mcts(problem: Problem, settings: LabelParams) -> Method[Lines]:
    """Give each step in a tree of solutions the value that ReST-MCTS defines."""
    given = problem.solutions
    leaves = _as_leaves(given) if given else (yield from _grow_tree(settings))
    root = _Step()
    for solution in (yield from _checked(problem, leaves, given)):
        step, prefixes = root, list(dict.fromkeys(solution.prefixes))
        for number, text in enumerate(prefixes):
            step = step.children.setdefault(text, _Step())
            step.unsure |= solution.right is None
            if solution.right:
                left = len(prefixes) - number
                step.steps_to_right = min(left, step.steps_to_right or left)
    lines: Lines = []
    # Training could not otherwise tell such a record from a rated reply.
    is_unclear = isinstance(problem.open_prompt.form, Chat) and problem.truth is None
    mark = {"sampled": True} if is_unclear and "prompt" in problem.prompt_fields else {}
    pending = [(text, step, 0.0, 1) for text, step in reversed(root.children.items())]
    while pending:
        text, step, parent_value, parent_distance = pending.pop()
        if step.steps_to_right or not step.unsure:
            distance = step.steps_to_right or parent_distance
            reward = 1 if step.steps_to_right else -1
            value = max(0.0, parent_value + (1 - parent_value) * reward / distance)
            is_right_solution = step.steps_to_right == 1
            if is_right_solution or not settings.only_right:
                lines.append({"response": text, "label": value} | mark)
            pending += [
                (child_text, child, value, distance)
                for child_text, child in reversed(step.children.items())
            ]
    return lines


def _grow_tree(settings: LabelParams) -> Method[list[Node]]:
    """Return the leaves of a tree in which each node splits its samples among `width` children."""
    active = [(Node(), settings.samples)]
    lone: list[Node] = []
    leaves: list[Node] = []
    while active:
        children_of_each = yield Expand([node for node, _ in active], settings.width)
        shares = collections.Counter[str]()
        firsts: dict[str, Node] = {}
        for (_, attempts), siblings in zip(active, children_of_each, strict=True):
            for child in itertools.islice(itertools.cycle(siblings), attempts):
                if child.can_continue:
                    firsts.setdefault(child.response, child)
                    shares[child.response] += 1
                elif child not in leaves:
                    leaves.append(child)
        lone += [firsts[text] for text, share in shares.items() if share == 1]
        active = [(firsts[text], share) for text, share in shares.items() if share > 1]
    return leaves + (yield from expand(lone, 1, whole=True))


def _as_leaves(given: GivenSteps) -> list[Node]:
    return [Node("".join(steps), "stop") for steps in given]


def _checked(problem: Problem, leaves: list[Node], given: GivenSteps) -> Method[list[Solution]]:
    """Check the leaves, and return them as solutions."""
    verdicts = yield Check(leaves)
    steps = given or [steps_of(leaf.response, problem.separator) for leaf in leaves]
    are_cut = (not leaf.finished for leaf in leaves)
    return list(map(Solution, steps, map(problem.prefixes, steps), verdicts, are_cut))


def _solutions(
    problem: Problem, given: GivenSteps, settings: LabelParams
) -> Method[list[Solution]]:
    """Return the given solutions, or else sampled ones, without those whose check failed."""
    leaves = _as_leaves(given) or (yield from expand([Node()], settings.samples, whole=True))
    solutions = yield from _checked(problem, leaves, given)
    kept = (True,) if settings.only_right else (True, False)
    return [solution for solution in solutions if solution.right in kept]


def _roll_out(prefixes: list[str], settings: LabelParams) -> Method[dict[str, Verdicts]]:
    """Return the verdicts of each prefix's rollouts. Equal prefixes share their rollouts."""
    starts = [Node(text) for text in dict.fromkeys(prefixes)]
    children_of_each = yield Expand(starts, settings.rollouts, whole=True)
    usable = [
        siblings for siblings in children_of_each if _had_room(siblings, settings.max_new_tokens)
    ]
    judged = [node for siblings in usable for node in siblings]
    verdicts = dict(zip(judged, (yield Check(judged)), strict=True))
    return {start.response: [verdicts.get(node) for node in start.children] for start in starts}


def _had_room(rollouts: list[Node], limit: int) -> bool:
    """Return False if the policy's context cut every rollout short, so that they show nothing."""
    return any(node.finished or node.tokens >= limit for node in rollouts)


def _any_right(verdicts: Verdicts) -> bool | None:
    """Return whether a rollout is right, or None if none is and some could not be checked."""
    if True in verdicts:
        return True
    return None if None in verdicts else False


def _fraction_right(verdicts: Verdicts) -> float | None:
    known = [verdict for verdict in verdicts if verdict is not None]
    return statistics.fmean(known) if known else None


def _cut_field(is_cut: bool) -> dict[str, bool]:
    return {"cut": True} if is_cut else {}


METHODS: dict[str, Callable[[Problem, LabelParams], Method[Lines]]] = {
    method.__name__: method for method in (outcome, rollouts, bisect, rest_mcts)
}
