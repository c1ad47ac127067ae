"""OVM: a question with sampled solutions and their outcomes, nested or one to a record."""

import itertools

from jaxrm.data import chat
from jaxrm.data.draft import Draft, DraftText, Label
from jaxrm.data.layouts.base import Layout, Reading, each, one_each, prompt_of
from jaxrm.data.layouts.value import outcome
from jaxrm.data.record import Record, list_of, or_none, text, unpacked

QUESTIONS = ("input", "question", "prompt", "problem")


def _solution(prompt: chat.Content, record: Record, name: str, reading: Reading) -> Draft:
    response = record.get(name, text)
    draft = DraftText(prompt, response, labels=[reading.label(record, "label", outcome)])
    if unpacked(record.raw("step_labels")) != []:
        labels = reading.extra(record, "step_labels", list_of(or_none(outcome)))
        if labels and not reading.scoring:
            draft.step_ends, draft.step_labels = _line_ends(record, response, labels), labels
    return Draft([draft])


def _line_ends(record: Record, response: str, labels: list[Label]) -> list[int]:
    """The end of each line; blank lines count only if there are labels for them."""
    lines = response.split("\n")
    ends = [min(end, len(response)) for end in itertools.accumulate(len(x) + 1 for x in lines)]
    if len(labels) != len(lines):
        ends = [end for end, line in zip(ends, lines, strict=True) if line.strip()]
    one_each(record, "step_labels", labels, len(ends), "lines")
    return ends


def _read_nested(record: Record, reading: Reading) -> list[Draft]:
    prompt = prompt_of(record, QUESTIONS)
    return [_solution(prompt, output, "response", reading) for output in record.children("outputs")]


def _read_flat(record: Record, reading: Reading) -> list[Draft]:
    return [_solution(prompt_of(record, QUESTIONS), record, "candidate", reading)]


NESTED = Layout("ovm", "labelled", each(QUESTIONS, "outputs"), _read_nested, nested=True)
FLAT = Layout("ovm_flat", "labelled", each(QUESTIONS, "candidate"), _read_flat)
