"""These are the layouts of one text or chat: alone, with labels, or with a document."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxrm.data import chat
from jaxrm.data.columns import QUESTION_COLUMNS
from jaxrm.data.draft import Draft
from jaxrm.data.forms import Chat, Label, Plain, raw_text
from jaxrm.data.layouts.asking import column_text
from jaxrm.data.layouts.base import (
    PROMPTS_OR_CHATS,
    RESPONSES,
    BuiltinLayout,
    ReadOptions,
    each,
    one_each,
    prompt_of,
    replies,
)
from jaxrm.data.layouts.context import CHATS, PROMPTS, ChatContext
from jaxrm.data.message import Message, Messages
from jaxrm.data.record import (
    BadValue,
    Record,
    integer,
    list_of,
    number,
    or_none,
    probability,
    text,
    unpacked,
)

# One text without a label: whole, as a prompt and a response, or as a conversation.

_WHOLE = ("prompt_answer", "text")
_OUTCOMES = ("reward", "resolved")
_TURN_LABELS = ("turn_labels", "step_labels")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_FIRST_STEP = re.compile(r"Solution:\s*|Step 1:")

TEXT_COLUMNS = [
    *each(CHATS),
    *each(_WHOLE),
    *each(PROMPTS, RESPONSES),
    *each("state", QUESTION_COLUMNS),
]


def single_text(record: Record) -> Plain | Chat:
    """Read a record's one text, from a chat, a whole text, or a prompt and a response."""
    if name := record.first_of(CHATS):
        return _chat_text(record, record.get(name, chat.messages))
    if name := record.first_of(_WHOLE):
        return _whole_text(record, name)
    response = record.first_of(RESPONSES)
    if not response and record.has("state") and record.first_of(QUESTION_COLUMNS):
        return _state(record)
    if not response and not record.first_of(PROMPTS):
        raise record.error("there is no text: expected text, messages, or prompt and response")
    return replies(prompt_of(record), [chat.content(record, response or "response")])[0]


def _state(record: Record) -> Plain | Chat:
    """Read the `state` of the System One API: a text, a chat, or any other JSON as text."""
    value = unpacked(record.raw("state")) if record.cells else record.raw("state")
    turns = value if isinstance(value, list) else []
    if turns and all(isinstance(turn, Mapping) and turn.get("role") in _ROLES for turn in turns):
        return replies("", [record.get("state", chat.messages)])[0]
    return Plain("", record.get("state", column_text))


def _chat_text(record: Record, turns: Messages) -> Plain | Chat:
    """Return a chat's text, whose reply or prompt may be in another column.

    Beside a whole run, though, such a column holds the gold answer or a simulated user's brief.
    """
    roles = {turn.role for turn in turns}
    names: Sequence[str] = RESPONSES
    if "assistant" in roles:
        has_outcome = record.first_of((*_OUTCOMES, *_TURN_LABELS))
        names = [n for n in names if record.is_mapped(n) or not (has_outcome or n == "answer")]
    if turns[-1].role != "assistant" and (name := record.first_of(names)):
        if name == "output" and "assistant" in roles and not record.is_mapped(name):
            raise record.field_error(
                name,
                "could be the chat's last reply, or the right answer to a whole run. Pass "
                "--data.columns response=output for the first, or output= for the second",
            )
        return replies(turns, [chat.content(record, name)])[0]
    prompts = [name for name in PROMPTS if "user" not in roles or record.is_mapped(name)]
    is_reply = turns[0].role == "assistant" and record.first_of(prompts)
    return replies(prompt_of(record, prompts) if is_reply else "", [turns])[0]


def _whole_text(record: Record, name: str) -> Plain | Chat:
    if name == "text":
        return replies("", [chat.content(record, name)])[0]
    # ReST-MCTS runs the problem and its steps together. Finding the problem keeps all of its
    # records on one side of a validation split.
    whole = record.get(name, text)
    cut = match.end() if (match := _FIRST_STEP.search(whole)) else 0
    return Plain(whole[:cut], whole[cut:], in_one_piece=True)


def _read_text(record: Record, options: ReadOptions) -> list[Draft]:
    return [Draft([single_text(record)])]


def _is_sample(record: Record) -> bool:
    """Return whether the record looks like one that `search` or `label` wrote."""
    marks = (("method", "samples"), ("label", "ground_truth"), ("sampled",))
    return record.has("response") and any(all(map(record.has, names)) for names in marks)


TEXT = BuiltinLayout("text", "text", TEXT_COLUMNS, _read_text, holds_samples=_is_sample)


# One text with a label: ReST-MCTS's values and TRL's unpaired preferences.


def outcome(value: Any) -> float:
    """Read a label. OVM writes "[invalid]" for a solution without an answer, which is wrong."""
    return 0.0 if isinstance(value, str) and value.strip() == "[invalid]" else number(value)


def with_attributes(record: Record, options: ReadOptions, names: tuple[str, ...]) -> list[Draft]:
    """Read the record's text with several labels, any of which may be missing."""
    text = single_text(record)
    text.labels = [options.extra(record, name, number) for name in names]
    is_labelled = any(label is not None for label in text.labels)
    return [Draft([text])] if is_labelled or options.scoring else []


def _read_value(record: Record, options: ReadOptions) -> list[Draft]:
    if options.attributes:
        return with_attributes(record, options, options.attributes)
    text = single_text(record)
    text.labels = [options.label(record, "label", outcome)]
    text.turn_labels = _turn_labels(record, options, text, outcome)
    return [Draft([text])]


def _is_solution(record: Record) -> bool:
    """Return whether the record is a sampled solution. TRL's unpaired preferences are not."""
    is_marked = record.first_of(("question", "problem", "ground_truth", "sampled"))
    return bool(is_marked) and not record.first_of(CHATS)


def _turn_labels(
    record: Record, options: ReadOptions, text: Plain | Chat, read: Callable[[Any], float]
) -> list[Label]:
    """Read a label for each assistant's turn of a chat, or none at all.

    The record lists them, or maps the indices of its messages to them.
    """
    name = record.first_of(_TURN_LABELS)
    if not name or isinstance(text.response, str) or options.scoring:
        return []
    turns = [*(text.prompt if text.in_one_piece else ()), *text.response]
    item_indices = [
        turn.places for turn in turns if isinstance(turn, Message) and turn.role == "assistant"
    ]
    places = [indices[:1] for indices in item_indices]

    def by_index(value: Any) -> list[Label]:
        given = {integer(key): item for key, item in unpacked(value).items() if item is not None}
        if strays := sorted(given.keys() - set(itertools.chain(*item_indices))):
            raise BadValue("the index of an assistant's message", strays[0])
        return [
            or_none(read)(next((given[i] for i in indices if i in given), None))
            for indices in item_indices
        ]

    if isinstance(unpacked(record.raw(name)), Mapping):
        return record.get(name, by_index)
    labels = record.optional(name, list_of(or_none(read))) or []
    items = list(dict.fromkeys(places))  # One of the record's messages may hold several turns.
    if len(labels) == len(items) < len(places):
        labels = [labels[items.index(place)] for place in places]
    return labels and one_each(record, name, labels, len(places), "assistant's turns")


VALUE = BuiltinLayout(
    "value",
    "labelled",
    [(*columns, "label") for columns in TEXT_COLUMNS],
    _read_value,
    takes_attributes=True,
    holds_samples=_is_solution,
)


# An agent's run: a chat with its outcome, as tau-bench and SWE-Gym save them, or with turn labels.

_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
"""Inspect's correct, partly correct, incorrect and no answer."""


def _reward(value: Any) -> float:
    return _GRADES[value] if isinstance(value, str) and value in _GRADES else number(value)


def _read_trajectory(record: Record, options: ReadOptions) -> list[Draft]:
    text = single_text(record)
    text.labels = [options.label(record, record.first_of(_OUTCOMES) or _OUTCOMES[0], _reward)]
    text.turn_labels = _turn_labels(record, options, text, number)
    return [Draft([text])]


def _read_turns(record: Record, options: ReadOptions) -> list[Draft]:
    text = single_text(record)
    if name := record.first_of(("label", *_OUTCOMES)):
        text.labels = [options.extra(record, name, probability)]
    text.turn_labels = _turn_labels(record, options, text, probability)
    return [Draft([text])]


def _is_one_chat(record: Record) -> bool:
    return not record.first_of(("chosen", "responses", "completions", "steps", "rejected_response"))


TRAJECTORY = BuiltinLayout(
    "trajectory",
    "labelled",
    [*each(CHATS, _OUTCOMES), *each("prompt", "completion", "reward")],
    _read_trajectory,
    fits=lambda record: _is_one_chat(record) and not record.has("label"),
)
TURNS = BuiltinLayout(
    "turns",
    "steps",
    [*each(CHATS, _TURN_LABELS), *each(CHATS, _TURN_LABELS, ("label", *_OUTCOMES))],
    _read_turns,
    fits=_is_one_chat,
)


# A solution so far, exactly as it was written. It is scored with no ending after it.


def _read_unfinished(record: Record, options: ReadOptions) -> list[Draft]:
    if not options.scoring:
        raise record.field_error("unfinished", "can be scored, but not trained or evaluated on")
    parts = record.get("unfinished", list_of(text))
    ends = list(itertools.accumulate(map(len, parts)))
    return [Draft([raw_text(prompt_of(record), "".join(parts), step_ends=ends, finished=False)])]


UNFINISHED = BuiltinLayout(
    "unfinished", "text", each(PROMPTS_OR_CHATS, "unfinished"), _read_unfinished
)


# A question, its answer, and a document that goes to an encoder instead of into the prompt.


def _one_or_more(record: Record, name: str, read: Any) -> list[Any]:
    value = record.raw(name)
    is_list = isinstance(unpacked(value) if record.cells else value, list)
    return record.get(name, list_of(read)) if is_list else [record.get(name, read)]


def _answers(record: Record, options: ReadOptions) -> list[str]:
    """Read the answers that count as right. The first is the one to learn."""
    of_form = "short_answers" if options.form == "short" else "long_answer"
    name = record.first_of([of_form, "answer", "answers"]) or of_form
    if record.raw(name) in ([], "", "[]") or (options.scoring and not record.has(name)):
        return []
    return _one_or_more(record, name, text)


def _read_document(record: Record, options: ReadOptions) -> list[Draft]:
    question = record.get("question", text)
    answers = _answers(record, options)
    if not answers and not options.scoring:
        return []
    passages = _one_or_more(record, "document", text)
    scores = [0.0] * len(passages)
    if record.raw("score") not in (None, ""):
        scores = _one_or_more(record, "score", number)
        one_each(record, "score", scores, len(passages), "passages")
    answer = answers[0] if answers else ""
    if ChatContext(record, options.tokenization).makes_chats:
        draft = Plain(question, answer)
    else:
        draft = Plain(f"Question: {question}\nAnswer:", answer and f" {answer}", in_one_piece=True)
    return [Draft([draft], documents=passages, document_scores=scores, answers=answers)]


DOCUMENT = BuiltinLayout("document", "document", [("question", "document")], _read_document)
