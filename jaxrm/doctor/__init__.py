"""This package checks that a machine or a cluster can train, before a long run finds out."""

from typing import Any, Literal, NamedTuple


class CheckResult(NamedTuple):
    """Every check returns one of these. A check that raises an exception has failed."""

    status: Literal["passed", "failed", "skipped"]
    summary: str
    metrics: dict[str, Any] | None = None
