"""PRM800K: at each step, rated alternatives and the one that the solution went on with."""

from typing import Any

from jaxrm.data.draft import Draft, Label
from jaxrm.data.layouts.base import Layout, Reading, stepped
from jaxrm.data.record import BadValue, Record, integer, text, unpacked

Step = tuple[str, Label]


def _rating(value: Any) -> float:
    """A neutral step (0) has no mistake in it, so it counts as right."""
    if (rating := integer(value)) not in (-1, 0, 1):
        raise BadValue("-1, 0 or 1", value)
    return float(rating >= 0)


def _alternatives(step: Record) -> tuple[Step | None, list[Step]]:
    """The step that was taken, if any, and the others."""
    completions = step.children("completions") if step.raw("completions") else []
    options = [(item.get("text", text), item.optional("rating", _rating)) for item in completions]
    if (chosen := step.optional("chosen_completion", integer)) is not None:
        if not 0 <= chosen < len(options):
            raise step.field_error(
                "chosen_completion", f"is {chosen}, of {len(options)} completions"
            )
        return options.pop(chosen), options
    if not step.has("human_completion"):
        return None, options
    if isinstance(step.raw("human_completion"), str):
        return (step.get("human_completion", text), 1.0), options
    return (step.child("human_completion").get("text", text), 1.0), options


def _read(record: Record, reading: Reading) -> list[Draft]:
    """The first text is the solution itself. Each other rated step ends a branch of it."""
    problem, label = record.child("question").get("problem", text), record.child("label")
    path: list[Step] = []
    branches: list[list[Step]] = []
    for step in label.children("steps") if label.raw("steps") != [] else []:
        taken, others = _alternatives(step)
        before: list[Step] = [(said, None) for said, _ in path]
        ends_here = taken is None
        if taken is None and others:
            taken = others.pop(0)  # The solution's own step is listed first.
        branches += [[*before, other] for other in others if other[1] is not None]
        path += [taken] if taken else []
        if ends_here:
            break
    texts = [
        stepped(problem, [said for said, _ in steps], [rating for _, rating in steps], reading)
        for steps in (path, *branches)
    ]
    return [Draft(texts)]


PRM800K = Layout(
    "prm800k",
    "steps",
    [("question", "label")],
    _read,
    fits=lambda record: isinstance(unpacked(record.raw("question")), dict),
)
