"""These are the search methods. Each grows a tree from its root, and returns its pick."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

from jaxrm.solving.tree import Expand, GroupByAnswer, Method, Node, Score, distinct, expand

EXPLORATION = 0.7
ROLLOUT_STEPS = 3
ROLLOUT_WEIGHT = 0.5
GOOD_ENOUGH = 0.9


def best(nodes: Sequence[Node]) -> Node:
    """Return the first node with the best score, and a finished one if there is any."""
    return max(nodes, key=lambda node: (node.finished, node.score))


def best_of_n(root: Node, samples: int, width: int) -> Method[Node]:
    """Pick the best-scored of `samples` whole solutions."""
    solutions = yield from expand([root], samples, whole=True)
    yield Score(solutions)
    return best(solutions)


def weighted_vote(root: Node, samples: int, width: int) -> Method[Node]:
    """Pick the best solution of the answer whose solutions' values add up highest."""
    solutions = yield from _finished_samples(root, samples)
    yield Score(solutions)
    groups = yield GroupByAnswer(solutions)
    return best(max(groups, key=lambda group: sum(n.value for n in group), default=solutions))


def majority(root: Node, samples: int, width: int) -> Method[Node]:
    """Pick the first solution of the commonest answer. The verifier only scores the pick."""
    solutions = yield from _finished_samples(root, samples)
    groups = yield GroupByAnswer(solutions)
    pick = max(groups, key=len, default=solutions)[0]
    yield Score([pick])
    return pick


def _finished_samples(root: Node, samples: int) -> Method[list[Node]]:
    """Sample whole solutions, and return the finished ones, or all if none has finished."""
    solutions = yield from expand([root], samples, whole=True)
    return [node for node in solutions if node.finished] or solutions


def beam(root: Node, samples: int, width: int) -> Method[Node]:
    """Run a beam search over steps, which keeps the best `samples // width` candidates.

    Equal candidates take one place in the beam. Places that are left over go to the best again.
    """
    candidates = yield from expand([root], samples)
    ended: list[Node] = []
    while True:
        yield Score(candidates)
        ended += [node for node in candidates if not node.can_continue]
        active = distinct([node for node in candidates if node.can_continue])
        if not active or sum(node.finished for node in ended) >= samples:
            return best(ended)
        ranked = itertools.cycle(sorted(active, key=lambda node: node.score or 0, reverse=True))
        kept = list(itertools.islice(ranked, max(samples // width, 1)))
        candidates = yield from expand(kept, min(width, samples))


def dvts(root: Node, samples: int, width: int) -> Method[Node]:
    """Run diverse verifier tree search: `samples // width` greedy searches that are independent."""
    ends = yield from _descend([root] * max(samples // width, 1), min(width, samples))
    return best(ends)


def _descend(tips: list[Node], width: int) -> Method[list[Node]]:
    """Extend each tip by the best of `width` next steps until it ends, and return the ends."""
    ends: list[Node] = []
    not_taken: list[Node] = []
    while tips:
        children_of_each = yield Expand(tips, width)
        candidates = [node for siblings in children_of_each for node in siblings]
        yield Score(candidates)
        not_taken += [node for node in candidates if node.finished]
        tips = [
            max(siblings, key=lambda n: (n.end != "length", n.score))
            for siblings in children_of_each
        ]
        ends += [node for node in tips if not node.can_continue]
        tips = [node for node in tips if node.can_continue]
    return ends if any(node.finished for node in ends) else ends + not_taken


@dataclasses.dataclass(eq=False)
class _MctsNode:
    """This is a node with the search's own estimate of its value."""

    node: Node
    value: float
    visits: int = 0
    children: list["_MctsNode"] = dataclasses.field(default_factory=list)

    def select(self) -> "_MctsNode":
        """Return the child with the highest upper confidence bound."""

        def bound(child: _MctsNode) -> float:
            if not child.visits:
                return child.value + 1
            return child.value + EXPLORATION * math.sqrt(2 * math.log(self.visits) / child.visits)

        return max(self.children, key=bound)

    def back_up(self) -> None:
        """Count a visit, and make the value the children's mean, weighted by their visits."""
        self.visits += 1
        if total := sum(child.visits for child in self.children):
            self.value = sum(child.value * child.visits for child in self.children) / total


def mcts(root: Node, samples: int, width: int) -> Method[Node]:
    """Run MCTS* for at most `samples` rounds. Only a finished solution can stop it early."""
    top = _MctsNode(root, 0.0)
    seen: list[Node] = []
    for _ in range(samples):
        path = [top]
        while path[-1].children:
            path.append(path[-1].select())
        leaf = path[-1]
        if leaf.node.can_continue:
            children = distinct((yield from expand([leaf.node], width)))
            yield Score(children)
            leaf.children = [_MctsNode(child, child.value) for child in children]
            first = leaf.select()
            rollout = yield from _roll_out(first.node)
            if rollout:
                first.value += ROLLOUT_WEIGHT * (max(node.value for node in rollout) - first.value)
            first.visits += 1
            seen += children + rollout
        for visited in reversed(path):
            visited.back_up()
        if any(node.finished and node.value >= GOOD_ENOUGH for node in seen):
            break
    if not any(node.finished for node in seen):
        while top.children:
            top = max(top.children, key=lambda child: child.value)
        seen = (yield from _descend([top.node], width)) if top.node.can_continue else [top.node]
    return best(seen)


def _roll_out(node: Node) -> Method[list[Node]]:
    """Take a few greedy steps from `node`, and return them with their scores."""
    rollout: list[Node] = []
    while node.can_continue and len(rollout) < ROLLOUT_STEPS:
        ((node,),) = yield Expand([node], 1, greedy=True)
        rollout.append(node)
    yield Score(rollout)
    return rollout


METHODS: dict[str, Callable[[Node, int, int], Method[Node]]] = {
    method.__name__: method for method in (best_of_n, weighted_vote, majority, beam, dvts, mcts)
}
