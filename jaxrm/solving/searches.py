"""The search methods. Each grows a tree from its root, and returns the solution that it picks."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

from jaxrm.solving.tree import Draw, Group, Method, Node, Rate, distinct, draw

EXPLORATION = 0.7
ROLLOUT_STEPS = 3
ROLLOUT_SHARE = 0.5
GOOD_ENOUGH = 0.9


def best(nodes: Sequence[Node]) -> Node:
    """An unfinished solution is picked only if none has finished. Of equals, the first wins."""
    return max(nodes, key=lambda node: (node.finished, node.score))


def best_of_n(root: Node, samples: int, width: int) -> Method[Node]:
    solutions = yield from draw([root], samples, whole=True)
    yield Rate(solutions)
    return best(solutions)


def weighted_vote(root: Node, samples: int, width: int) -> Method[Node]:
    solutions = yield from _voters(root, samples)
    yield Rate(solutions)
    groups = yield Group(solutions)
    return best(max(groups, key=lambda group: sum(n.value for n in group), default=solutions))


def majority(root: Node, samples: int, width: int) -> Method[Node]:
    """The verifier has no say. It only scores the pick."""
    solutions = yield from _voters(root, samples)
    groups = yield Group(solutions)
    pick = max(groups, key=len, default=solutions)[0]
    yield Rate([pick])
    return pick


def _voters(root: Node, samples: int) -> Method[list[Node]]:
    solutions = yield from draw([root], samples, whole=True)
    return [node for node in solutions if node.finished] or solutions


def beam(root: Node, samples: int, width: int) -> Method[Node]:
    """Equal candidates take one place. Places that are left over go to the best again."""
    candidates = yield from draw([root], samples)
    ended: list[Node] = []
    while True:
        yield Rate(candidates)
        ended += [node for node in candidates if not node.can_go_on]
        going = distinct([node for node in candidates if node.can_go_on])
        if not going or sum(node.finished for node in ended) >= samples:
            return best(ended)
        ranked = itertools.cycle(sorted(going, key=lambda node: node.score or 0, reverse=True))
        kept = list(itertools.islice(ranked, max(samples // width, 1)))
        candidates = yield from draw(kept, min(width, samples))


def dvts(root: Node, samples: int, width: int) -> Method[Node]:
    ends = yield from _descend([root] * max(samples // width, 1), min(width, samples))
    return best(ends)


def _descend(tips: list[Node], width: int) -> Method[list[Node]]:
    """Each tip takes the best of `width` next steps until it ends."""
    ends, passed_over = list[Node](), list[Node]()
    while tips:
        broods = yield Draw(tips, width)
        yield Rate(candidates := [node for brood in broods for node in brood])
        passed_over += [node for node in candidates if node.finished]
        tips = [max(brood, key=lambda n: (n.end != "length", n.score)) for brood in broods]
        ends += [node for node in tips if not node.can_go_on]
        tips = [node for node in tips if node.can_go_on]
    return ends if any(node.finished for node in ends) else ends + passed_over


@dataclasses.dataclass(eq=False)
class _Choice:
    """A node with the search's own estimate of it."""

    node: Node
    value: float
    visits: int = 0
    options: list["_Choice"] = dataclasses.field(default_factory=list)

    def select(self) -> "_Choice":
        def bound(option: _Choice) -> float:
            if not option.visits:
                return option.value + 1
            return option.value + EXPLORATION * math.sqrt(2 * math.log(self.visits) / option.visits)

        return max(self.options, key=bound)

    def back_up(self) -> None:
        self.visits += 1
        if total := sum(option.visits for option in self.options):
            self.value = sum(option.value * option.visits for option in self.options) / total


def mcts(root: Node, samples: int, width: int) -> Method[Node]:
    """MCTS*, for at most `samples` rounds. Only a finished solution can stop it early."""
    top, seen = _Choice(root, 0.0), list[Node]()
    for _ in range(samples):
        path = [top]
        while path[-1].options:
            path.append(path[-1].select())
        if (leaf := path[-1]).node.can_go_on:
            children = distinct((yield from draw([leaf.node], width)))
            yield Rate(children)
            leaf.options = [_Choice(child, child.value) for child in children]
            first = leaf.select()
            ahead = yield from _roll_out(first.node)
            if ahead:
                first.value += ROLLOUT_SHARE * (max(node.value for node in ahead) - first.value)
            first.visits += 1
            seen += children + ahead
        for choice in reversed(path):
            choice.back_up()
        if any(node.finished and node.value >= GOOD_ENOUGH for node in seen):
            break
    if not any(node.finished for node in seen):
        while top.options:
            top = max(top.options, key=lambda option: option.value)
        seen = (yield from _descend([top.node], width)) if top.node.can_go_on else [top.node]
    return best(seen)


def _roll_out(node: Node) -> Method[list[Node]]:
    ahead: list[Node] = []
    while node.can_go_on and len(ahead) < ROLLOUT_STEPS:
        ((node,),) = yield Draw([node], 1, greedy=True)
        ahead.append(node)
    yield Rate(ahead)
    return ahead


METHODS: dict[str, Callable[[Node, int, int], Method[Node]]] = {
    method.__name__: method for method in (best_of_n, weighted_vote, majority, beam, dvts, mcts)
}
