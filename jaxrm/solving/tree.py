"""This module has the tree of partial solutions, and the queries that a method may make.

A method of `label` or `search` is a Python generator. It yields a query, and is sent the reply. So
it reads as if it had the models to itself, while the `Scheduler` batches the queries of many
problems.
"""

import dataclasses
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from jaxrm.sampling.policy import End

T = TypeVar("T")


@dataclasses.dataclass(eq=False)
class Node:
    """A node is a partial or a finished solution."""

    response: str = ""
    """All the text after the prompt."""
    end: End = "step"
    tokens: int = 0
    """How many tokens of the limit on new tokens it has used."""
    parent: "Node | None" = None
    children: list["Node"] = dataclasses.field(default_factory=list)
    score: float | None = None
    """The verifier's score, on the verifier's own scale."""
    value: float = 0.0
    """The score on a scale from 0 to 1."""
    tokens_cut: int = 0
    """How many tokens were cut from the text before the verifier read it."""
    stop: str = ""
    """The stop text that ended it. That is no part of the response, but may close its answer."""

    @property
    def finished(self) -> bool:
        return self.end == "stop"

    @property
    def can_continue(self) -> bool:
        return self.end == "step"

    def path(self) -> Iterator["Node"]:
        """Yield this node and its ancestors, up to the root."""
        node: Node | None = self
        while node:
            yield node
            node = node.parent


class Expand(NamedTuple):
    """This query samples children for each node. The reply has a list of them for each node."""

    nodes: Sequence[Node]
    samples: int
    whole: bool = False
    """Whether to sample to the end of the solution, instead of only the next step."""
    greedy: bool = False


class Score(NamedTuple):
    """This query has the verifier fill in the nodes' scores. The reply is None."""

    nodes: Sequence[Node]


class Check(NamedTuple):
    """This query checks solutions. Each gets True or False, or None if the checker failed."""

    nodes: Sequence[Node]


class GroupByAnswer(NamedTuple):
    """This query groups nodes with equal answers into lists. A node without one is left out."""

    nodes: Sequence[Node]


Query = Expand | Score | Check | GroupByAnswer
Method = Generator[Query, Any, T]


def expand(nodes: Sequence[Node], count: int, whole: bool = False) -> Method[list[Node]]:
    """Sample `count` children for each node, and return them all in one list."""
    children = yield Expand(nodes, count, whole)
    return [child for siblings in children for child in siblings]


def distinct(nodes: Sequence[Node]) -> list[Node]:
    """Return the nodes without those that repeat an earlier one's text and ending."""
    firsts: dict[tuple[str, End], Node] = {}
    for node in nodes:
        firsts.setdefault((node.response, node.end), node)
    return list(firsts.values())
