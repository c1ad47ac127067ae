"""The labelling methods. Each gives a problem's training records, less its prompt."""

import collections
import dataclasses
import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxrm.data.forms import Chat, listed, steps_of
from jaxrm.solving.problems import Problem
from jaxrm.solving.settings import Labelling
from jaxrm.solving.tree import Draw, Judge, Method, Node, draw

Lines = list[dict[str, Any]]
Verdicts = list[bool | None]
Given = Sequence[list[str]]
"""Solutions in steps."""


class Solution(NamedTuple):
    steps: list[str]
    prefixes: list[str]
    """Where a policy goes on from after each step."""
    right: bool | None
    cut: bool

    def stepwise(self, labels: Sequence[Any], separator: str) -> dict[str, Any]:
        """The last step of a solution that was cut is no whole step, and gets no label."""
        steps = listed(self.steps, separator)
        labels = [*labels[:-1], None if self.cut else labels[-1]]
        return {"completions": steps, "labels": labels, "outcome": self.right} | _mark(self.cut)


def outcome(problem: Problem, settings: Labelling) -> Method[Lines]:
    solutions = yield from _solutions(problem, (), settings)
    outputs = [{"response": "".join(s.steps), "label": s.right} | _mark(s.cut) for s in solutions]
    return [{"outputs": outputs}] if outputs else []


def rollouts(problem: Problem, settings: Labelling) -> Method[Lines]:
    """A last step has nothing left to complete, so its label is the solution's outcome."""
    solutions = yield from _solutions(problem, problem.solutions, settings)
    found = yield from _complete([p for s in solutions for p in s.prefixes[:-1]], settings)
    label = _any_right if settings.hard else _share_right
    return [
        s.stepwise(
            [*(label(found[p]) for p in s.prefixes[:-1]), label([s.right])], problem.separator
        )
        for s in solutions
    ]


def bisect(problem: Problem, settings: Labelling) -> Method[Lines]:
    """Steps after the first wrong one get no label. All wrong solutions are halved in one round."""
    solutions = yield from _solutions(problem, problem.solutions, settings)
    halvings = [_Halving(s, len(s.steps) if s.right else 0, len(s.steps)) for s in solutions]
    found: dict[str, Verdicts] = {}
    while going := [halving for halving in halvings if halving.goes_on]:
        tried = [halving.solution.prefixes[halving.middle - 1] for halving in going]
        found |= yield from _complete([text for text in tried if text not in found], settings)
        for halving, text in zip(going, tried, strict=True):
            halving.learn(_any_right(found[text]))
    return [halving.solution.stepwise(halving.labels(), problem.separator) for halving in halvings]


@dataclasses.dataclass
class _Halving:
    solution: Solution
    good: int
    """How many steps are known to be right."""
    bad: int
    """How many are known to hold an error, if the solution is wrong."""
    is_stuck: bool = False

    @property
    def goes_on(self) -> bool:
        return self.bad - self.good > 1 and not self.is_stuck

    @property
    def middle(self) -> int:
        return (self.good + self.bad) // 2

    def learn(self, middle_is_right: bool | None) -> None:
        if middle_is_right is None:
            self.is_stuck = True
        elif middle_is_right:
            self.good = self.middle
        else:
            self.bad = self.middle

    def labels(self) -> Verdicts:
        numbers = range(1, len(self.solution.steps) + 1)
        return [True if n <= self.good else False if n == self.bad else None for n in numbers]


@dataclasses.dataclass
class _Step:
    after: dict[str, "_Step"] = dataclasses.field(default_factory=dict)
    to_go: int | None = None
    """Steps to the nearest right leaf, this one included."""
    unsure: bool = False
    """Whether the checker failed on a leaf below."""


def rest_mcts(problem: Problem, settings: Labelling) -> Method[Lines]:
    given = problem.solutions
    leaves = _ends(given) if given else (yield from _attempts(settings))
    root = _Step()
    for solution in (yield from _checked(problem, leaves, given)):
        step, prefixes = root, list(dict.fromkeys(solution.prefixes))
        for number, text in enumerate(prefixes):
            step = step.after.setdefault(text, _Step())
            step.unsure |= solution.right is None
            if solution.right:
                left = len(prefixes) - number
                step.to_go = min(left, step.to_go or left)
    lines: Lines = []
    # Training could not otherwise tell such a record from a rated reply.
    is_unclear = isinstance(problem.opening.form, Chat) and problem.truth is None
    mark = {"sampled": True} if is_unclear and "prompt" in problem.asked else {}
    pending = [(text, step, 0.0, 1) for text, step in reversed(root.after.items())]
    while pending:
        text, step, before, inherited = pending.pop()
        if step.to_go or not step.unsure:
            m = step.to_go or inherited
            value = max(0.0, before + (1 - before) * (1 if step.to_go else -1) / m)
            is_right_solution = step.to_go == 1
            if is_right_solution or not settings.only_right:
                lines.append({"response": text, "label": value} | mark)
            pending += [(longer, below, value, m) for longer, below in reversed(step.after.items())]
    return lines


def _attempts(settings: Labelling) -> Method[list[Node]]:
    """A tree with `samples` leaves: a node shares its attempts out among `width` next steps."""
    going, lone, leaves = [(Node(), settings.samples)], list[Node](), list[Node]()
    while going:
        broods = yield Draw([node for node, _ in going], settings.width)
        shares, firsts = collections.Counter[str](), dict[str, Node]()
        for (_, attempts), brood in zip(going, broods, strict=True):
            for child in itertools.islice(itertools.cycle(brood), attempts):
                if child.can_go_on:
                    shares[firsts.setdefault(child.response, child).response] += 1
                elif child not in leaves:
                    leaves.append(child)
        lone += [firsts[text] for text, share in shares.items() if share == 1]
        going = [(firsts[text], share) for text, share in shares.items() if share > 1]
    return leaves + (yield from draw(lone, 1, whole=True))


def _ends(given: Given) -> list[Node]:
    return [Node("".join(steps), "stop") for steps in given]


def _checked(problem: Problem, leaves: list[Node], given: Given) -> Method[list[Solution]]:
    verdicts = yield Judge(leaves)
    steps = given or [steps_of(leaf.response, problem.separator) for leaf in leaves]
    are_cut = (not leaf.finished for leaf in leaves)
    return list(map(Solution, steps, map(problem.prefixes, steps), verdicts, are_cut))


def _solutions(problem: Problem, given: Given, settings: Labelling) -> Method[list[Solution]]:
    """Those on which the checker failed are left out."""
    leaves = _ends(given) or (yield from draw([Node()], settings.samples, whole=True))
    solutions = yield from _checked(problem, leaves, given)
    kept = (True,) if settings.only_right else (True, False)
    return [solution for solution in solutions if solution.right in kept]


def _complete(prefixes: list[str], settings: Labelling) -> Method[dict[str, Verdicts]]:
    """Solutions that start alike share their rollouts."""
    starts, count = [Node(text) for text in dict.fromkeys(prefixes)], settings.rollouts
    broods = yield Draw(starts, count, whole=True)
    roomy = [brood for brood in broods if _had_room(brood, settings.max_new_tokens)]
    judged = [node for brood in roomy for node in brood]
    verdicts = dict(zip(judged, (yield Judge(judged)), strict=True))
    return {start.response: [verdicts.get(node) for node in start.children] for start in starts}


def _had_room(rollouts: list[Node], limit: int) -> bool:
    """If the policy's context cut every rollout short, they say nothing of their step."""
    return any(node.finished or node.tokens >= limit for node in rollouts)


def _any_right(verdicts: Verdicts) -> bool | None:
    return True if True in verdicts else None if None in verdicts else False


def _share_right(verdicts: Verdicts) -> float | None:
    known = [verdict for verdict in verdicts if verdict is not None]
    return statistics.fmean(known) if known else None


def _mark(is_cut: bool) -> dict[str, bool]:
    return {"cut": True} if is_cut else {}


METHODS: dict[str, Callable[[Problem, Labelling], Method[Lines]]] = {
    method.__name__: method for method in (outcome, rollouts, bisect, rest_mcts)
}
