"""What a check finds."""

import dataclasses
from typing import Any, Literal


@dataclasses.dataclass(frozen=True)
class Finding:
    """A check returns one of these. One that raises has failed."""

    summary: str
    figures: dict[str, Any] = dataclasses.field(default_factory=dict)
    status: Literal["passed", "failed", "skipped"] = "passed"


def skipped(reason: str) -> Finding:
    return Finding(reason, status="skipped")


def failed(error: Exception) -> Finding:
    """With the start of the message, since a compiler's can run to megabytes."""
    kind = "" if type(error).__module__.startswith("jaxrm") else f"{type(error).__name__}: "
    return Finding(kind + " ".join(str(error)[:600].split()), status="failed")


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    finding: Finding
    seconds: float

    @property
    def ok(self) -> bool:
        return self.finding.status != "failed"

    def to_json(self) -> dict[str, Any]:
        head = {"name": self.name, "ok": self.ok, "seconds": round(self.seconds, 2)}
        return head | dataclasses.asdict(self.finding)
