"""A search tree as plain data that is small enough to keep and to draw."""

from typing import Any

from jaxrm.solving.problems import Problem
from jaxrm.solving.tree import Node, distinct

MOST_SIBLINGS = 4
MOST_ROWS = 120
"""Besides those on the way to the pick."""


def tree(problem: Problem, pick: Node, line: dict[str, Any]) -> dict[str, Any]:
    """Depth first. Of siblings, the best are shown, and those that were continued."""
    *_, root = way = list(pick.path())
    rows: list[dict[str, Any]] = []
    pending = [(node, 0) for node in reversed(_shown(root, way))]
    while pending:
        node, depth = pending.pop()
        if node in way or len(rows) < MOST_ROWS:
            row = {"depth": depth, "score": node.score, "value": min(max(node.value, 0), 1)}
            text = node.response[len(node.parent.response if node.parent else "") :]
            rows.append(row | {"text": text, "end": node.end, "picked": node in way})
            pending += [(child, depth + 1) for child in reversed(_shown(node, way))]
    about = {name: line.get(name) for name in ("method", "samples", "answer", "correct")}
    return about | {"prompt": problem.opening.rendered.text, "rows": rows}


def _shown(node: Node, way: list[Node]) -> list[Node]:
    matters = sorted(node.children, key=lambda child: (child not in way, not child.children))
    ranked = sorted(distinct(matters), key=lambda child: -child.value)
    return [n for i, n in enumerate(ranked) if i < MOST_SIBLINGS or n.children or n in way]
