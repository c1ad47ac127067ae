"""Reads a record's `rubric` and `questions`, with their labels for each of its responses."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxrm.data.columns import QUESTION_COLUMNS, RUBRICS, column_name
from jaxrm.data.question import (
    MAX_CHOICES,
    MAX_LEVELS,
    MAX_QUESTIONS,
    NAMED_TYPES,
    Question,
    as_text,
)
from jaxrm.data.record import (
    BadRecord,
    BadValue,
    Record,
    WithoutNulls,
    as_json,
    brief,
    integer,
    is_blank,
    number,
    probability,
    text,
    unpacked,
)

_FIELDS = ("type", "instructions", "criteria", "label")
_CRITERION, _POINTS = ("criterion", "description"), ("points", "weight")
_LABELS = ("label", "criteria_met")
_IDS = ("id", "index", "number")
_SUM_TOLERANCE = 0.02

Labelled = tuple[Question, Record | None]
"""A question without its targets, and the object that may hold its `label`."""


def read_rubric(record: Record, name: str) -> list[Labelled]:
    """Read a list of criteria. Their `instructions` are left for the caller to word."""
    items = unpacked(record.raw(name))
    if not isinstance(items, list):
        problem = BadValue("a list of criteria", items)
        raise record.field_error(name, f"{problem}. If it is no rubric, pass --columns {name}=")
    _check_count(record, name, items)
    criteria = [_criterion(f"{record.where}, in {name}[{i}]", item) for i, item in enumerate(items)]
    if not any(question.points > 0 for question, _ in criteria):
        raise record.field_error(name, "has no positive points, so it gives no score")
    return criteria


def _criterion(where: str, item: Any) -> Labelled:
    has_fields = isinstance(item, Mapping)
    fields = Record.of(where, item if has_fields else {"criterion": item})
    key = fields.first_of(_CRITERION) or _CRITERION[0]
    if is_blank(criterion := fields.get(key, text)):
        raise fields.field_error(key, "is blank")
    points = 1.0
    if key := fields.first_of(_POINTS) or "":
        points = fields.get(key, number)
    else:
        for other in fields.names() - {*_CRITERION, *_LABELS, *_IDS}:
            if not isinstance(fields.raw(other), str | list | dict | None):
                raise fields.error(f"there is {other!r}, but no number of `points`")
    return Question("criterion", criterion.strip(), points=points), fields if has_fields else None


def read_questions(record: Record) -> list[Labelled]:
    """Read an object of questions, in the form of the System One API."""
    items = unpacked(record.raw("questions"))
    if not isinstance(items, Mapping):
        problem = BadValue("an object with a question under each name", items)
        raise record.field_error("questions", f"{problem}. To ignore it, pass --columns questions=")
    _check_count(record, "questions", items)
    return [
        _question(text(name), Record.of(f"{record.where}, in the question {brief(name)}", item))
        for name, item in items.items()
        if item is not None  # Arrow gives each row the names of all rows.
    ]


def _question(name: str, fields: Record) -> Labelled:
    if fields.problem:
        raise fields.error("a question should be an object with a `type` and `instructions`")
    if unknown := sorted(key for key in fields.names() - set(_FIELDS) if fields.has(key)):
        raise fields.error(f"{unknown[0]!r} is none of a question's fields: {', '.join(_FIELDS)}")
    kind: Any = column_name(fields.get("type", text))
    if kind not in NAMED_TYPES:
        raise fields.field_error("type", f"should be noul, choice or score, but is {brief(kind)}")
    instructions = fields.optional("instructions", _content)
    criteria: Any
    if kind == "noul":
        criteria = fields.optional("criteria", _sides)
        if not (instructions or criteria):
            raise fields.error("a noul needs `instructions` or `criteria`")
    elif isinstance(fields.raw("criteria"), WithoutNulls):
        raise fields.error(
            "an option is null, which in Parquet or Arrow may also mean that only other rows have "
            "it. Save `questions` as a JSON string, or the options as a list of names"
        )
    else:
        criteria = fields.get("criteria", _choices if kind == "choice" else _levels)
    return Question(kind, name, instructions, criteria), fields


def _check_count(record: Record, name: str, items: Any) -> None:
    if len(items) > MAX_QUESTIONS:
        raise record.field_error(name, f"has {len(items):,} items. The limit is {MAX_QUESTIONS:,}")


def _content(value: Any) -> Any:
    """Read instructions or a description, which the API takes as text, an object or a list."""
    if not isinstance(value, Mapping | list):
        return text(value)
    content = as_json(value)
    text(as_text(content))  # It must be valid text too.
    return content


def _sides(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or set(map(column_name, value)) - {"true", "false"}:
        raise BadValue("an object that describes `true` and `false`", value)
    return {column_name(side): _content(item) for side, item in value.items() if not is_blank(item)}


def _choices(value: Any) -> dict[str, Any]:
    if isinstance(value, list) and len(set(map(text, value))) == len(value):
        value = dict.fromkeys(value)
    if not isinstance(value, Mapping) or any(map(is_blank, value)):
        raise BadValue("an object with a description or null under each option's name", value)
    if not 1 <= len(value) <= MAX_CHOICES:
        raise BadValue(f"from 1 to {MAX_CHOICES} options", len(value))
    return {text(name): None if is_blank(item) else _content(item) for name, item in value.items()}


def _levels(value: Any) -> list[Any]:
    if not isinstance(value, list) or any(map(is_blank, value)):
        raise BadValue("a list that describes each level, from the lowest up", value)
    if not 1 <= len(value) <= MAX_LEVELS:
        raise BadValue(f"from 1 to {MAX_LEVELS} levels", len(value))
    return list(map(_content, value))


def for_each_text(question: Question, fields: Record | None, count: int) -> list[Question]:
    """Return the question with its label for each of a record's `count` texts."""
    name = fields and fields.first_of(_LABELS)
    if not (fields and name):
        return [question] * count

    def read(value: Any) -> list[Question]:
        if not isinstance(value, list) and count == 1:
            value = [value]
        if not isinstance(value, list) or len(value) != count:
            raise BadValue(f"a list with a label or null for each of {count} responses", value)
        return [
            question if is_blank(label) else question._replace(targets=_targets(question, label))
            for label in value
        ]

    return fields.optional(name, read) or [question] * count


def _targets(question: Question, label: Any) -> list[float]:
    """Return a label as a probability for each option."""
    count = question.option_count
    if question.type not in ("choice", "score"):
        return [1 - probability(label), probability(label)]
    if question.type == "choice":
        index = _choice_finder(list(question.criteria))
        return _distribution(
            label if isinstance(label, Mapping) else {text(label): 1}, index, count
        )
    if isinstance(label, Mapping):
        return _distribution(label, lambda key: int(_level(integer(key), count)), count)
    # A number is always a level, even where another level is described by that number.
    is_described = label in question.criteria and not str(label).strip().isdecimal()
    level = question.criteria.index(label) if is_described else number(label)
    # A label between two levels is shared by them, so that it is their mean.
    return [max(1 - abs(_level(level, count) - other), 0.0) for other in range(count)]


def _level(level: float, count: int) -> float:
    if not 0 <= level <= count - 1:
        raise BadValue(f"a level from 0 to {count - 1}", level)
    return level


def _choice_finder(names: Sequence[str]) -> Callable[[Any], int]:
    def index(key: Any) -> int:
        if (name := text(key)) in names:
            return names.index(name)
        alike = [i for i, other in enumerate(names) if column_name(other) == column_name(name)]
        if len(alike) != 1:
            raise BadValue(f"one of {brief(names)}", key)
        return alike[0]

    return index


def _distribution(label: Mapping[Any, Any], index: Callable[[Any], int], count: int) -> list[float]:
    targets = [0.0] * count
    for key, share in label.items():
        if share is not None:
            targets[index(key)] += probability(share)
    if abs(sum(targets) - 1) > _SUM_TOLERANCE:
        raise BadValue("probabilities that add up to 1", label)
    return [share / sum(targets) for share in targets]


def given_columns(record: Record) -> list[str]:
    """Return those of `rubric`, `rubrics` and `questions` in which the record has anything."""
    if record.names().isdisjoint(QUESTION_COLUMNS):
        return []
    values = ((name, record.at(name)) for name in QUESTION_COLUMNS if record.has(name))
    return [name for name, value in values if value is None or not _is_empty(value)]


def _is_empty(value: Any) -> bool:
    value = unpacked(value)
    if isinstance(value, Mapping):
        return all(item is None for item in value.values())
    return is_blank(value) or value == []


def has_labels(record: Record) -> bool:
    """Return whether any of a record's questions or criteria has a label."""
    with contextlib.suppress(BadRecord):
        for name in given_columns(record):
            read = read_rubric(record, name) if name in RUBRICS else read_questions(record)
            if any(fields and fields.first_of(_LABELS) for _, fields in read):
                return True
    return False
