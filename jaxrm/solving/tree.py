"""A tree of partial solutions, and what a method may ask about it.

A method is a generator. It yields a question, and is sent the reply. So it reads as if it had the
models to itself, while `Rounds` asks them for many problems at once.
"""

import dataclasses
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from jaxrm.sampling.policy import End

T = TypeVar("T")


@dataclasses.dataclass(eq=False)
class Node:
    response: str = ""
    """All that was written after the prompt."""
    end: End = "step"
    tokens: int = 0
    """How many of the limit on new tokens it has used."""
    parent: "Node | None" = None
    children: list["Node"] = dataclasses.field(default_factory=list)
    score: float | None = None
    """The verifier's own."""
    value: float = 0.0
    """The score on a scale from 0 to 1."""
    tokens_cut: int = 0
    """Of the text that the verifier read."""
    stop: str = ""
    """The stop text that ended it. That is no part of the response, but may close its answer."""

    @property
    def finished(self) -> bool:
        return self.end == "stop"

    @property
    def can_go_on(self) -> bool:
        return self.end == "step"

    def path(self) -> Iterator["Node"]:
        """From this node up to the root."""
        node: Node | None = self
        while node:
            yield node
            node = node.parent


class Draw(NamedTuple):
    """The reply has a list of new children for each node."""

    nodes: Sequence[Node]
    samples: int
    whole: bool = False
    """To the end of the solution, and not only of the next step."""
    greedy: bool = False


class Rate(NamedTuple):
    """The nodes get their scores."""

    nodes: Sequence[Node]


class Judge(NamedTuple):
    """The reply has True, False or, where the checker failed, None for each node."""

    nodes: Sequence[Node]


class Group(NamedTuple):
    """The reply has a list of nodes for each answer. Those without one are left out."""

    nodes: Sequence[Node]


Question = Draw | Rate | Judge | Group
Method = Generator[Question, Any, T]


def draw(nodes: Sequence[Node], count: int, whole: bool = False) -> Method[list[Node]]:
    broods = yield Draw(nodes, count, whole)
    return [child for brood in broods for child in brood]


def distinct(nodes: Sequence[Node]) -> list[Node]:
    """The first of each text."""
    firsts: dict[tuple[str, End], Node] = {}
    for node in nodes:
        firsts.setdefault((node.response, node.end), node)
    return list(firsts.values())
