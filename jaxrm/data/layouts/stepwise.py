"""A prompt and a list of steps: with a label for each (TRL), or with none, to be scored."""

import contextlib

from jaxrm.data.draft import Draft, Label
from jaxrm.data.layouts.base import (
    PROMPTS_OR_CHATS,
    Layout,
    Reading,
    each,
    has_prompt,
    one_each,
    prompt_of,
    stepped,
)
from jaxrm.data.layouts.ultrafeedback import has_rated_completions
from jaxrm.data.record import BadRecord, Record, list_of, or_none, probability, text

_STEPS = ("completions", "steps")
_LABELS = ("labels", "step_labels")


def _read(record: Record, reading: Reading) -> list[Draft]:
    steps = record.get(record.first_of(_STEPS) or _STEPS[0], list_of(text))
    name = record.first_of(_LABELS) or _LABELS[0]
    unknown: list[Label] = [None] * len(steps)
    labels = reading.label(record, name, list_of(or_none(probability))) or unknown
    if reading.scoring and len(labels) != len(steps):
        labels = unknown
    one_each(record, name, labels, len(steps), "steps")
    solution = stepped(prompt_of(record), steps, labels, reading)
    with contextlib.suppress(BadRecord):  # Other data has words under this name.
        solution.labels = [record.get("outcome", probability)]
    return [Draft([solution])]


def _fits(record: Record) -> bool:
    is_processbench = record.has("label") and not record.first_of(_LABELS)
    if not has_prompt(record):
        return False
    return not (has_rated_completions(record) or (is_processbench and record.has("steps")))


STEPWISE = Layout("stepwise", "steps", each(PROMPTS_OR_CHATS, _STEPS), _read, fits=_fits)
