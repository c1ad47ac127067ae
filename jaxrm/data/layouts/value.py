"""One text with a label: ReST-MCTS's values and TRL's unpaired preferences."""

from typing import Any

from jaxrm.data.draft import Draft
from jaxrm.data.layouts.base import Layout, Reading
from jaxrm.data.layouts.text import TEXT_COLUMNS, single_text
from jaxrm.data.record import Record, number


def outcome(value: Any) -> float:
    """A label. OVM writes "[invalid]" for a solution without an answer, which is wrong."""
    return 0.0 if isinstance(value, str) and value.strip() == "[invalid]" else number(value)


def with_attributes(record: Record, reading: Reading, names: tuple[str, ...]) -> list[Draft]:
    """The record's text with several labels, any of which may be missing."""
    text = single_text(record)
    text.labels = [reading.extra(record, name, number) for name in names]
    is_labelled = any(label is not None for label in text.labels)
    return [Draft([text])] if is_labelled or reading.scoring else []


def _read(record: Record, reading: Reading) -> list[Draft]:
    if reading.attributes:
        return with_attributes(record, reading, reading.attributes)
    text = single_text(record)
    text.labels = [reading.label(record, "label", outcome)]
    return [Draft([text])]


VALUE = Layout(
    "value",
    "labelled",
    [(*columns, "label") for columns in TEXT_COLUMNS],
    _read,
    takes_attributes=True,
)
