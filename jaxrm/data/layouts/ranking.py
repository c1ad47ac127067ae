"""A prompt with a list of responses: ranked, scored, labelled, or only to be scored."""

from jaxrm.data import chat
from jaxrm.data.draft import Draft, DraftText
from jaxrm.data.layouts.base import (
    PROMPTS_OR_CHATS,
    Layout,
    Reading,
    each,
    has_prompt,
    one_each,
    prompt_of,
    ranked,
    replies,
)
from jaxrm.data.layouts.value import outcome
from jaxrm.data.record import Record, list_of, number, text


def _texts(record: Record) -> list[DraftText]:
    def response(value: object) -> chat.Content:
        return chat.messages(value) if isinstance(value, list | dict) else text(value)

    return replies(prompt_of(record), record.get("responses", list_of(response)))


def _read_ranking(record: Record, reading: Reading) -> list[Draft]:
    texts = _texts(record)
    if len(texts) < 2 and not reading.scoring:
        raise record.field_error("responses", "needs two or more items to rank")
    name, sign = (
        ("scores", 1) if record.has("scores") and not record.has("ranks") else ("ranks", -1)
    )
    values = reading.label(record, name, list_of(number)) or [0.0] * len(texts)
    one_each(record, name, values, len(texts), "responses")
    return [ranked(texts, [sign * value for value in values])]


def _read_labelled(record: Record, reading: Reading) -> list[Draft]:
    texts = _texts(record)
    labels = reading.label(record, "labels", list_of(outcome))
    if labels is not None:
        one_each(record, "labels", labels, len(texts), "responses")
    for i, draft in enumerate(texts):
        draft.labels = [None if labels is None else labels[i]]
    return [Draft([draft]) for draft in texts]


def _read_unlabelled(record: Record, reading: Reading) -> list[Draft]:
    return [Draft([draft]) for draft in _texts(record)]


RANKING = Layout(
    "ranking",
    "preference",
    each(PROMPTS_OR_CHATS, "responses", ["ranks", "scores"]),
    _read_ranking,
    fits=has_prompt,
)
LABELLED = Layout(
    "labelled_responses",
    "labelled",
    each(PROMPTS_OR_CHATS, "responses", "labels"),
    _read_labelled,
    fits=has_prompt,
    nested=True,
)
RESPONSES = Layout(
    "responses",
    "text",
    each(PROMPTS_OR_CHATS, "responses"),
    _read_unlabelled,
    fits=has_prompt,
    nested=True,
)
