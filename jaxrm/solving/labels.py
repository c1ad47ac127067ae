"""The labelling methods. Each gives a problem's training records, less its prompt."""

import collections
import dataclasses
import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxrm.sampling.stops import steps_of
from jaxrm.solving.settings import Labelling
from jaxrm.solving.tree import Draw, Judge, Method, Node, draw

Lines = list[dict[str, Any]]
Verdicts = list[bool | None]
Given = Sequence[list[str]]
"""Solutions in steps."""


class Solution(NamedTuple):
    steps: list[str]
    right: bool | None
    cut: bool

    @property
    def prefixes(self) -> list[str]:
        return list(itertools.accumulate(self.steps))

    def stepwise(self, labels: Sequence[Any], separator: str) -> dict[str, Any]:
        """The last step of a solution that was cut is no whole step, and gets no label."""
        steps = [step.removesuffix(separator) for step in self.steps]
        labels = [*labels[:-1], None if self.cut else labels[-1]]
        return {"completions": steps, "labels": labels, "outcome": self.right} | _mark(self.cut)


def outcome(given: Given, settings: Labelling, separator: str) -> Method[Lines]:
    solutions = yield from _solutions((), settings, separator)
    outputs = [{"response": "".join(s.steps), "label": s.right} | _mark(s.cut) for s in solutions]
    return [{"outputs": outputs}] if outputs else []


def rollouts(given: Given, settings: Labelling, separator: str) -> Method[Lines]:
    """A last step has nothing left to complete, so its label is the solution's outcome."""
    solutions = yield from _solutions(given, settings, separator)
    found = yield from _complete([p for s in solutions for p in s.prefixes[:-1]], settings)
    label = _any_right if settings.hard else _share_right
    return [
        s.stepwise([*(label(found[p]) for p in s.prefixes[:-1]), label([s.right])], separator)
        for s in solutions
    ]


def bisect(given: Given, settings: Labelling, separator: str) -> Method[Lines]:
    """Steps after the first wrong one get no label. All wrong solutions are halved in one round."""
    solutions = yield from _solutions(given, settings, separator)
    # How many steps are known to be right, and how many to hold an error.
    bounds = [[len(s.steps)] * 2 if s.right else [0, len(s.steps)] for s in solutions]
    found: dict[str, Verdicts] = {}
    going = list(zip(solutions, bounds, strict=True))
    while going := [(s, ends) for s, ends in going if ends[1] - ends[0] > 1]:
        tried = [s.prefixes[sum(ends) // 2 - 1] for s, ends in going]
        found |= yield from _complete([text for text in tried if text not in found], settings)
        verdicts = [_any_right(found[text]) for text in tried]
        for (_, ends), verdict in zip(going, verdicts, strict=True):
            if verdict is not None:
                ends[0 if verdict else 1] = sum(ends) // 2
        going = [pair for pair, v in zip(going, verdicts, strict=True) if v is not None]
    return [
        s.stepwise(
            [True if n < good else False if n == bad - 1 else None for n in range(len(s.steps))],
            separator,
        )
        for s, (good, bad) in zip(solutions, bounds, strict=True)
    ]


@dataclasses.dataclass
class _Step:
    after: dict[str, "_Step"] = dataclasses.field(default_factory=dict)
    to_go: int | None = None
    """Steps to the nearest right leaf, this one included."""
    unsure: bool = False
    """Whether the checker failed on a leaf below."""


def rest_mcts(given: Given, settings: Labelling, separator: str) -> Method[Lines]:
    leaves = _ends(given) if given else (yield from _attempts(settings))
    root = _Step()
    for solution in (yield from _checked(leaves, given, separator)):
        step = root
        for number, text in enumerate(solution.steps):
            step = step.after.setdefault(text, _Step())
            step.unsure |= solution.right is None
            if solution.right:
                left = len(solution.steps) - number
                step.to_go = min(left, step.to_go or left)
    lines: Lines = []
    pending = [(text, step, 0.0, 1) for text, step in reversed(root.after.items())]
    while pending:
        text, step, before, inherited = pending.pop()
        if step.to_go or not step.unsure:
            m = step.to_go or inherited
            value = max(0.0, before + (1 - before) * (1 if step.to_go else -1) / m)
            lines.append({"response": text, "label": value})
            pending += [(text + t, below, value, m) for t, below in reversed(step.after.items())]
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


def _checked(leaves: list[Node], given: Given, separator: str) -> Method[list[Solution]]:
    verdicts = yield Judge(leaves)
    steps = given or [steps_of(leaf.response, separator) for leaf in leaves]
    return list(map(Solution, steps, verdicts, (not leaf.finished for leaf in leaves)))


def _solutions(given: Given, settings: Labelling, separator: str) -> Method[list[Solution]]:
    """Those on which the checker failed are left out."""
    leaves = _ends(given) or (yield from draw([Node()], settings.samples, whole=True))
    return [s for s in (yield from _checked(leaves, given, separator)) if s.right is not None]


def _complete(prefixes: list[str], settings: Labelling) -> Method[dict[str, Verdicts]]:
    """Solutions that start alike share their rollouts."""
    starts, count = [Node(text) for text in dict.fromkeys(prefixes)], settings.rollouts
    verdicts = yield Judge((yield from draw(starts, count, whole=True)))
    return {node.response: verdicts[i * count : (i + 1) * count] for i, node in enumerate(starts)}


def _any_right(verdicts: Verdicts) -> bool | None:
    return True if True in verdicts else None if None in verdicts else False


def _share_right(verdicts: Verdicts) -> float | None:
    known = [verdict for verdict in verdicts if verdict is not None]
    return statistics.fmean(known) if known else None


def _mark(is_cut: bool) -> dict[str, bool]:
    return {"cut": True} if is_cut else {}


METHODS: dict[str, Callable[[Given, Labelling, str], Method[Lines]]] = {
    method.__name__: method for method in (outcome, rollouts, bisect, rest_mcts)
}
