"""ProcessBench: `steps`, and in `label` the first wrong one from 0, or -1 if all are right."""

from jaxrm.data.draft import Draft, Label
from jaxrm.data.layouts.base import (
    PROMPTS_OR_CHATS,
    Layout,
    Reading,
    each,
    has_prompt,
    prompt_of,
    stepped,
)
from jaxrm.data.record import BadValue, Record, integer, list_of, text


def _read(record: Record, reading: Reading) -> list[Draft]:
    steps = record.get("steps", list_of(text))
    count = len(steps)

    def step_labels(value: object) -> list[Label]:
        if isinstance(value, bool) or not -1 <= (wrong := integer(value)) < count:
            raise BadValue(f"the first wrong step, from 0 to {count - 1}, or -1", value)
        if wrong == -1:
            return [1.0] * count
        return [*[1.0] * wrong, 0.0, *[None] * (count - wrong - 1)]  # Nobody judged the rest.

    labels = reading.label(record, "label", step_labels) or [None] * count
    return [Draft([stepped(prompt_of(record), steps, labels, reading)])]


PROCESSBENCH = Layout(
    "processbench",
    "steps",
    each(PROMPTS_OR_CHATS, "steps", "label"),
    _read,
    fits=lambda record: has_prompt(record) and not record.first_of(["labels", "step_labels"]),
)
