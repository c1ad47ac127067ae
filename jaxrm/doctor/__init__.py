"""Check that a machine or a cluster can train, before a long run finds out."""

from typing import Any, Literal, NamedTuple


class Finding(NamedTuple):
    """A check returns one of these. One that raises has failed."""

    status: Literal["passed", "failed", "skipped"]
    summary: str
    figures: dict[str, Any] | None = None
