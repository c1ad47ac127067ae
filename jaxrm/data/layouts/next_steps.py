"""A solution so far, with `responses` that could each be its next step."""

from jaxrm.data.draft import Draft
from jaxrm.data.layouts.base import PROMPTS, Layout, Reading, each, prompt_of, stepped
from jaxrm.data.record import Record, list_of, text, unpacked

_JUDGEMENTS = ("labels", "step_labels", "ranks", "scores")


def _read(record: Record, reading: Reading) -> list[Draft]:
    prompt, name = prompt_of(record), record.first_of(("steps", "completions")) or "steps"
    steps = [] if unpacked(record.raw(name)) in ([], None) else record.get(name, list_of(text))
    return [
        Draft([stepped(prompt, [*steps, candidate], [None] * (len(steps) + 1), reading)])
        for candidate in record.get("responses", list_of(text))
    ]


NEXT_STEPS = Layout(
    "next_steps",
    "steps",
    each(PROMPTS, ("steps", "completions"), "responses"),
    _read,
    nested=True,
    fits=lambda record: not record.first_of(_JUDGEMENTS),
)
