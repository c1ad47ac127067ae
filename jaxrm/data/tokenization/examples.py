"""Turns records into examples, a batch at a time."""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxrm.data.chat import TemplateRefusal
from jaxrm.data.draft import Draft, DraftText, Label
from jaxrm.data.example import Bools, Example, Floats, Ints, Text
from jaxrm.data.layouts import context, unused
from jaxrm.data.layouts.base import Layout, Reading
from jaxrm.data.prefixes import common_start
from jaxrm.data.record import MAX_RENDERED_CHARACTERS, BadRecord, Record
from jaxrm.data.store import Summary
from jaxrm.data.tokenization.preparing import Preparing, losses, passed_through
from jaxrm.data.tokenization.texts import Rendered, Tokenization
from jaxrm.data.tokenization.truncation import Tokenized, truncate
from jaxrm.errors import UserError

_BATCH_CHARACTERS = 500_000
_BATCH_EXAMPLES = 512
_NO_LABELS = np.zeros(0, np.float32), np.zeros(0, np.bool_)


class _Pending(NamedTuple):
    where: str
    draft: Draft
    rendered: list[Rendered]


@dataclasses.dataclass
class Tokenizing:
    """One pass over a source. What it skips and drops is counted in `summary`."""

    layout: Layout
    reading: Reading
    tokenization: Tokenization
    summary: Summary
    skip_bad_records: bool
    join_blocks: bool
    preparing: Preparing | None = None

    def batches(self, records: Iterable[Record]) -> Iterator[list[Example]]:
        batches = map(self._examples, _batched(self._pending(records)))
        if self.join_blocks:
            return _blocks(batches, self.tokenization.settings.max_length)
        return batches

    def _pending(self, records: Iterable[Record]) -> Iterator[_Pending]:
        for record in records:
            number = self.summary.records
            self.summary.records += 1
            try:
                yield from self._render(record, number)
            except BadRecord as error:
                if self.reading.scoring:
                    raise
                if not self.skip_bad_records:
                    raise UserError(
                        f"{error} --data.skip_bad_records skips such records."
                    ) from None
                self.summary.skipped.append(str(error))

    def _render(self, record: Record, number: int) -> list[_Pending]:
        pending, size = [], 0
        drafts = self.layout.drafts(record, self.reading)
        unread, form = unused.warnings(record, drafts), context.form(record, drafts)
        for part, draft in enumerate(drafts):
            draft.record = number
            rendered = []
            try:
                for text in self._texts(draft, record):
                    rendered.append(text)
                    size += len(text.text)
                    if size > MAX_RENDERED_CHARACTERS:
                        raise record.too_much_text()
            except TemplateRefusal as error:
                raise record.error(str(error)) from None
            rendered = self.preparing.clip(rendered) if self.preparing else rendered
            draft.remarks["place"] = record.where, part
            pending.append(_Pending(record.where, draft, rendered))
        omissions = (m for item in pending for text in item.rendered for m in text.omissions)
        self.summary.warn([*unread, *omissions], record.where)
        if form and not self.reading.as_chat:
            self.summary.forms[form] = self.summary.forms.get(form, 0) + 1
        if not pending:
            self._drop("no label")
        return pending

    def _texts(self, draft: Draft, record: Record) -> Iterator[Rendered]:
        if self.preparing:
            return self.preparing.render(draft, record, self.layout.kind)
        draft.remarks = passed_through(record) if self.reading.scoring else {}
        return (self.tokenization.render(text, draft.template_arguments) for text in draft.texts)

    def _examples(self, batch: Sequence[_Pending]) -> list[Example]:
        tokenize = (self.preparing or self.tokenization).tokenize
        texts = iter(tokenize([text for item in batch for text in item.rendered]))
        if self.tokenization.document_tokenizer is None:
            for item in batch:
                item.draft.documents = item.draft.document_scores = ()
        passages = [passage for item in batch for passage in item.draft.documents]
        documents = iter(self.tokenization.encode_documents(passages))
        examples = (self._example(item, texts, documents) for item in batch)
        return [example for example in examples if example is not None]

    def _example(
        self, item: _Pending, tokenized: Iterator[Tokenized], passages: Iterator[Ints]
    ) -> Example | None:
        uncut = [next(tokenized) for _ in item.rendered]
        documents = tuple(next(passages) for _ in item.draft.documents)
        draft, cut = item.draft, self._truncate(uncut)
        texts = tuple(map(_text, draft.texts, cut))
        lost = sum(len(text.ids) for text in uncut) - sum(len(text.ids) for text in cut)
        lost += sum(text.tokens_clipped for text in item.rendered)
        if self.reading.scoring:
            if not all(len(text.ids) for text in texts):
                raise UserError(f"{item.where}: an empty text cannot be scored.")
        elif reason := self._reason_to_drop(draft, texts, cut, lost):
            self._drop(reason)
            return None
        has_remarks = self.preparing or self.reading.scoring
        return Example(
            texts=texts,
            record=draft.record,
            prompt_key=_prompt_key(item.rendered),
            weight=draft.weight,
            margin=draft.margin,
            preference=draft.preference,
            subset=draft.subset,
            documents=documents,
            document_scores=np.array(draft.document_scores, np.float32),
            answers=tuple(draft.answers),
            tokens_cut=lost,
            remarks=draft.remarks | losses(draft, cut, lost) if has_remarks else None,
        )

    def _truncate(self, texts: list[Tokenized]) -> list[Tokenized]:
        settings, kind = self.tokenization.settings, self.layout.kind
        limit = len(texts[0].ids) if self.join_blocks else settings.max_length
        # A language model must not learn that a text ends where it was cut.
        scored_at_end = kind in ("labelled", "preference") or (
            kind == "text" and self.reading.scoring
        )
        if self.preparing and self.preparing.use.read_at != "response":
            scored_at_end = self.preparing.use.read_at == "end"
        return truncate(texts, limit, settings.truncate, scored_at_end and settings.keep_ending)

    def _reason_to_drop(
        self, draft: Draft, texts: Sequence[Text], cut: Sequence[Tokenized], lost: int
    ) -> str:
        kind = self.layout.kind
        is_blank = not any(text.prompt or text.response for text in draft.texts)
        if is_blank or not all(len(text.ids) for text in texts):
            return "empty text"
        if lost and self.tokenization.settings.truncate == "drop":
            return "longer than max_length"
        if kind == "steps" and not any(text.step_labels_known.any() for text in texts):
            return "no labelled step within max_length" if lost else "no label"
        if kind == "preference" and len({text.ids.tobytes() for text in texts}) == 1:
            if lost:
                return "identical within max_length"
            said = [(text.prompt, text.response) for text in draft.texts]
            if said.count(said[0]) < len(said):
                return "identical once rendered"
        if lost and not any(text.has_response for text in cut):
            return "no response within max_length"
        return ""

    def _drop(self, reason: str) -> None:
        self.summary.dropped[reason] = self.summary.dropped.get(reason, 0) + 1


def _batched(pending: Iterable[_Pending]) -> Iterator[list[_Pending]]:
    batch: list[_Pending] = []
    characters = 0
    for item in pending:
        batch.append(item)
        characters += sum(len(text.text) for text in item.rendered)
        characters += sum(map(len, item.draft.documents))
        if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_EXAMPLES:
            yield batch
            batch, characters = [], 0
    yield batch


def _text(draft: DraftText, cut: Tokenized) -> Text:
    step_ends = np.array(cut.step_ends, np.int32)
    step_labels = _labels(draft.step_labels[cut.steps])
    return Text(
        cut.ids, cut.response_start, *_labels(draft.labels), step_ends, *step_labels, draft.rank
    )


def _labels(labels: Sequence[Label]) -> tuple[Floats, Bools]:
    if not labels:
        return _NO_LABELS
    values = np.array([label or 0.0 for label in labels], np.float32)
    return values, np.array([label is not None for label in labels])


def _prompt_key(texts: Sequence[Rendered]) -> int:
    prompt = texts[0].text[: texts[0].response_start]
    prompt = prompt or common_start(*(text.text for text in texts))
    # Texts that share next to nothing have no prompt: a first word must not tie them together.
    if not texts[0].response_start and len(prompt) < 16:
        prompt = min(text.text for text in texts)
    return _key(prompt.encode())


def _key(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()) >> 1


def _blocks(batches: Iterable[list[Example]], length: int) -> Iterator[list[Example]]:
    """Joins texts and cuts them into blocks. A block has the record that it starts in."""
    ids, records = np.zeros(0, np.int32), np.zeros(0, np.int64)

    def block(start: int) -> Example:
        text = Text(ids[start : start + length])
        return Example((text,), int(records[start]), _key(text.ids.tobytes()))

    for batch in batches:
        ids = np.concatenate([ids, *(example.texts[0].ids for example in batch)])
        records = np.concatenate(
            [records, *(np.full(len(e.texts[0].ids), e.record) for e in batch)]
        )
        whole = len(ids) // length * length
        yield [block(start) for start in range(0, whole, length)]
        ids, records = ids[whole:], records[whole:]
    if len(ids) > 1:  # A lone token has no next one to learn.
        yield [block(0)]
