"""A question, its answer, and a document that goes to an encoder instead of into the prompt."""

from typing import Any

from jaxrm.data.draft import Draft, DraftText
from jaxrm.data.layouts.base import Layout, Reading, one_each
from jaxrm.data.layouts.context import Context
from jaxrm.data.record import Record, list_of, number, text, unpacked


def _one_or_more(record: Record, name: str, read: Any) -> list[Any]:
    value = record.raw(name)
    is_list = isinstance(unpacked(value) if record.cells else value, list)
    return record.get(name, list_of(read)) if is_list else [record.get(name, read)]


def _answers(record: Record, reading: Reading) -> list[str]:
    """The first is the one to learn."""
    of_form = "short_answers" if reading.form == "short" else "long_answer"
    name = record.first_of([of_form, "answer", "answers"]) or of_form
    if record.raw(name) in ([], "", "[]") or (reading.scoring and not record.has(name)):
        return []
    return _one_or_more(record, name, text)


def _read(record: Record, reading: Reading) -> list[Draft]:
    question, answers = record.get("question", text), _answers(record, reading)
    if not answers and not reading.scoring:
        return []
    passages = _one_or_more(record, "document", text)
    scores = [0.0] * len(passages)
    if record.raw("score") not in (None, ""):
        scores = _one_or_more(record, "score", number)
        one_each(record, "score", scores, len(passages), "passages")
    answer = answers[0] if answers else ""
    if reading.makes_chats or Context(record):
        draft = DraftText(question, answer)
    else:
        draft = DraftText(f"Question: {question}\nAnswer:", answer and f" {answer}", whole=True)
    return [Draft([draft], documents=passages, document_scores=scores, answers=answers)]


DOCUMENT = Layout("document", "document", [("question", "document")], _read)
