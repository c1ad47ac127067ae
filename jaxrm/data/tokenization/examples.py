"""Turns drafts into examples, a batch at a time."""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxrm.data.draft import Draft
from jaxrm.data.example import (
    NO_BOOLS,
    NO_FLOATS,
    NO_INTS,
    Bools,
    Example,
    Floats,
    Ints,
    Kind,
    QuestionBranch,
    Text,
    branch_tokens,
)
from jaxrm.data.forms import Form, Label
from jaxrm.data.prefixes import common_start
from jaxrm.data.question import VERDICT
from jaxrm.data.record import MAX_RENDERED_CHARACTERS, Record
from jaxrm.data.tokenization.clipping import CHARACTERS_PER_TOKEN, clip
from jaxrm.data.tokenization.endings import before_pad
from jaxrm.data.tokenization.middle import without_middle_turns
from jaxrm.data.tokenization.mode import BRANCH_TOKENS_CUT, Counts
from jaxrm.data.tokenization.questions import (
    Ending,
    QuestionEndings,
    QuestionTooLong,
    require_room,
    with_questions,
)
from jaxrm.data.tokenization.rendered import Rendered
from jaxrm.data.tokenization.template import TemplateRefusal
from jaxrm.data.tokenization.texts import Tokenization
from jaxrm.data.tokenization.truncation import truncate
from jaxrm.errors import UserError

_BATCH_CHARACTERS = 500_000
_BATCH_EXAMPLES = 512
_NO_ENCODER = (
    "The column 'document' does not reach a model that has no document encoder. Put its text in "
    "the question"
)


class Pending(NamedTuple):
    """This holds a draft and its rendered texts, until a batch is ready for the tokenizer."""

    where: str
    draft: Draft
    rendered: list[Rendered]
    endings: Sequence[Sequence[Ending]] = ()
    """For each text, the endings of its questions."""


def to_score(tokenization: Tokenization, texts: Iterable[tuple[str, Form]]) -> list[Example]:
    """Return an example for each text. Each text comes with its place, for error messages."""
    work = ExampleBuilder(tokenization, "text", scoring=True)
    pending = (work.render(Record(where), [Draft([text])])[0] for where, text in texts)
    return [example for batch in work.batches(pending) for example in batch]


@dataclasses.dataclass
class ExampleBuilder:
    """A builder renders drafts one record at a time, and tokenizes them in batches."""

    tokenization: Tokenization
    kind: Kind
    scoring: bool
    """Whether labels are optional, and no example is dropped."""
    join_blocks: bool = False
    dropped: dict[str, int] = dataclasses.field(default_factory=dict)
    """The number of dropped examples for each reason."""

    def render(self, record: Record, drafts: Sequence[Draft]) -> list[Pending]:
        """Render a record's drafts, or raise `BadRecord`."""
        if drafts and drafts[0].has_questions:
            return self._for_questions._render_with_questions(record, drafts)
        return self._render(record, drafts)

    @functools.cached_property
    def _for_questions(self) -> "ExampleBuilder":
        return dataclasses.replace(self, tokenization=self.tokenization.for_questions)

    def _render_with_questions(self, record: Record, drafts: Sequence[Draft]) -> list[Pending]:
        endings, pending = QuestionEndings(self.tokenization), []
        size, longest = 0, CHARACTERS_PER_TOKEN * self.tokenization.settings.max_length
        for item in self._render(record, drafts):
            texts = [
                (text, form.questions)
                for text, form in zip(item.rendered, item.draft.texts, strict=True)
            ]
            size += sum(min(text.characters, longest) * len(asked) for text, asked in texts)
            if size > MAX_RENDERED_CHARACTERS:
                raise record.too_much_text("each with the prompt and once for each question")
            try:
                pending.append(item._replace(endings=[endings.of(*text) for text in texts]))
            except TemplateRefusal as error:
                raise record.error(str(error)) from None
        return pending

    def _render(self, record: Record, drafts: Sequence[Draft]) -> list[Pending]:
        pending = []
        size = 0
        is_training = self.tokenization.mode.is_training
        for draft in drafts:
            rendered, counts = [], Counts()
            for form in draft.texts:
                try:
                    rendered.append(self._with_documents(draft, form, counts))
                except TemplateRefusal as error:
                    raise record.error(str(error)) from None
                size += rendered[-1].characters
                if size > MAX_RENDERED_CHARACTERS:
                    raise record.too_much_text()
            if not is_training:
                rendered = clip(self.tokenization, rendered, self._keeps_responses)
                draft.metadata |= +counts
            pending.append(Pending(record.where, draft, rendered))
        return pending

    def _with_documents(self, draft: Draft, form: Form, counts: Counts) -> Rendered:
        """Render a text. Only a model with a document encoder reads the documents beside it."""
        rendered = self.tokenization.render(form, counts)
        if not draft.documents or self.tokenization.document_tokenizer is not None:
            return rendered
        draft.documents = draft.document_scores = ()
        self.tokenization.check_omissions([_NO_ENCODER])
        return dataclasses.replace(rendered, omissions=[*rendered.omissions, _NO_ENCODER])

    def batches(self, pending: Iterable[Pending]) -> Iterator[list[Example]]:
        batches = map(self._examples, _batched(pending))
        if self.join_blocks:
            return _blocks(batches, self.tokenization.settings.max_length)
        return batches

    def drop(self, reason: str) -> None:
        self.dropped[reason] = self.dropped.get(reason, 0) + 1

    def _examples(self, batch: Sequence[Pending]) -> list[Example]:
        examples = []
        for has_questions, items in itertools.groupby(batch, lambda item: bool(item.endings)):
            examples += (self._for_questions if has_questions else self)._tokenized(list(items))
        return examples

    def _tokenized(self, batch: Sequence[Pending]) -> list[Example]:
        texts = iter(self.tokenization.tokenize([text for item in batch for text in item.rendered]))
        passages = [passage for item in batch for passage in item.draft.documents]
        documents = iter(self.tokenization.encode_documents(passages))
        examples = (self._example(item, texts, documents) for item in batch)
        return [example for example in examples if example is not None]

    def _example(
        self, item: Pending, tokenized: Iterator[Text], passages: Iterator[Ints]
    ) -> Example | None:
        """Build an example from the next tokenized texts and passages, or None if it is dropped."""
        draft = item.draft
        uncut = [next(tokenized) for _ in item.rendered]
        documents = tuple(next(passages) for _ in draft.documents)
        branched: list[Text] = []
        try:
            if item.endings:
                limit = self.tokenization.settings.max_length
                cut_for = functools.partial(self._cut_for, item, uncut)
                texts, branched = with_questions(uncut, item.endings, limit, cut_for)
            else:
                texts = self._labelled_and_cut(item, uncut)
        except TemplateRefusal as error:
            if self.scoring or not isinstance(error, QuestionTooLong):
                raise UserError(f"{item.where}: {error}.") from None
            self.drop("a question that fills max_length")
            return None
        pairs = zip(uncut, texts, strict=True)
        lost = sum(whole.tree_size - cut.tree_size for whole, cut in pairs if cut is not whole)
        lost += sum(text.tokens_clipped for text in item.rendered)
        if (pad_id := self.tokenization.mode.pad_id) is not None:
            texts = [before_pad(text, pad_id) for text in texts]
        metadata = None
        if self.scoring or not self.tokenization.mode.is_training:
            metadata = draft.metadata | _truncation_counts(draft, uncut, texts, lost)
        for raw, text in zip(draft.texts, texts, strict=True):
            _add_turn_labels(raw, text)
        if branched:
            texts = branched
        elif self.tokenization.mode.gives_verdicts:
            texts = list(map(self._with_verdict, texts, item.rendered))
        if self.scoring:
            if not all(len(text.ids) for text in texts):
                raise UserError(f"{item.where}: an empty text cannot be scored.")
        elif reason := self._reason_to_drop(draft, texts, lost):
            self.drop(reason)
            return None
        return Example(
            texts=tuple(texts),
            record=draft.record,
            prompt_key=self._prompt_key(item),
            weight=draft.weight,
            margin=draft.margin,
            preference=draft.preference,
            subset=draft.subset,
            documents=documents,
            document_scores=np.array(draft.document_scores, np.float32),
            answers=tuple(draft.answers),
            tokens_cut=lost,
            metadata=metadata,
        )

    def _cut_for(self, item: Pending, texts: list[Text], room: int) -> list[Text]:
        """Return the texts with their labels, cut so that a question of `room` tokens fits."""
        if not room:
            for raw, text in zip(item.draft.texts, texts, strict=True):
                _add_labels(raw, text)
            return texts
        shorter = dataclasses.replace(self, tokenization=self.tokenization.shorter_by(room))
        return shorter._labelled_and_cut(item, texts)

    def _with_verdict(self, text: Text, rendered: Rendered) -> Text:
        labels = self.tokenization.labels
        options = labels.ids(labels.words, rendered.answer_has_space)
        text.questions = (QuestionBranch(VERDICT, len(text.ids), NO_INTS, options),)
        return text

    def _prompt_key(self, item: Pending) -> int:
        texts = item.rendered
        if item.draft.task:
            return _key(f"task {item.draft.task}".encode())
        if given := texts[0].given:
            return _key(given.ids[: given.response_start].tobytes())
        prompt = texts[0].text[: texts[0].response_start]
        prompt = prompt or common_start(*(text.text for text in texts))
        # Texts that share next to nothing have no prompt: a first word must not tie them together.
        if not texts[0].response_start and len(prompt) < 16:
            prompt = min(text.text for text in texts)
        if any(text.escaped for text in texts):
            prompt = self.tokenization.control_tokens.unescape(prompt)
        return _key(prompt.encode())

    def _labelled_and_cut(self, item: Pending, texts: list[Text]) -> list[Text]:
        """Give an example's texts their labels, and truncate them unless they will be joined."""
        tokenization = self.tokenization
        raw_texts = item.draft.texts
        settings = tokenization.settings
        purpose = tokenization.mode.purpose
        is_too_long = any(len(text.ids) > settings.max_length for text in texts)
        if is_too_long and settings.truncate == "middle" and not self.join_blocks:
            texts = without_middle_turns(tokenization, raw_texts, texts) or texts
        for raw, text in zip(raw_texts, texts, strict=True):
            _add_labels(raw, text)
        if self.join_blocks:
            return texts
        # A language model must not learn that a text ends where it was cut.
        at_end = self.kind in ("labelled", "preference", "questions")
        at_end |= self.kind == "text" and self.scoring
        if purpose in ("score_text", "score_steps"):
            at_end = purpose == "score_text"
        keep_ending = at_end and settings.keep_ending
        if tokenization.mode.question and keep_ending and is_too_long:
            require_room("the verdict's prompt", texts[0].trailing, settings.max_length)
        cut = truncate(tokenization, texts, settings.truncate, keep_ending)
        lacks_response = item.rendered[0].prompt_fills_limit or not all(t.has_response for t in cut)
        if lacks_response and self._keeps_responses and settings.truncate == "right":
            return truncate(tokenization, texts, "left", keep_ending)
        return cut

    @property
    def _keeps_responses(self) -> bool:
        """Return whether a cut must keep the response. Training and `eval` drop such a text."""
        return self.scoring and self.tokenization.mode.keeps_responses

    def _reason_to_drop(self, draft: Draft, texts: Sequence[Text], lost: int) -> str:
        """Return why nothing can be learnt from an example that `lost` so many tokens, or ""."""
        if draft.is_blank or not all(len(text.ids) for text in texts):
            return "empty text"
        if lost and self.tokenization.settings.truncate == "drop":
            return "longer than max_length"
        if self.kind == "steps" and not any(map(_has_labelled_step, draft.texts, texts)):
            return "no labelled step within max_length" if lost else "no label"
        if self.kind == "rollouts" and not len(texts[0].step_ends):
            return "no response within max_length"
        if self.kind == "questions" and not any(
            q.question.targets for t in texts for q in t.questions
        ):
            return "no label"
        if self.kind == "preference" and len(set(map(_content, texts))) == 1:
            if lost:
                return "identical within max_length"
            if draft.texts.count(draft.texts[0]) < len(draft.texts):
                return "identical once rendered"
        if lost and not any(text.has_response for text in texts):
            return "no response within max_length"
        are_silent = [text.turns and not any(turn.stop for turn in text.turns) for text in texts]
        if all(are_silent) or (any(are_silent) and self.kind == "preference" and not lost):
            return "no assistant's turn"
        return ""


def _content(text: Text) -> bytes:
    return b"".join([text.ids.tobytes(), *(branch.own.tobytes() for branch in text.questions)])


def _batched(pending: Iterable[Pending]) -> Iterator[list[Pending]]:
    batch: list[Pending] = []
    characters = 0
    for item in pending:
        batch.append(item)
        characters += sum(text.characters for text in item.rendered)
        characters += sum(map(len, item.draft.documents))
        if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_EXAMPLES:
            yield batch
            batch, characters = [], 0
    yield batch


def _add_labels(raw: Form, text: Text) -> None:
    """Give `text` its rank and labels. Steps that the record did not list get unknown labels."""
    text.rank = raw.rank
    text.labels, text.labels_known = _labels(raw.labels)
    if steps := len(text.step_ends):
        text.step_labels, text.step_labels_known = _labels(
            raw.step_labels[:steps] or [None] * steps
        )
        text.old_values = np.array(raw.old_values[:steps], np.float32)


def _add_turn_labels(raw: Form, text: Text) -> None:
    """Give the turns of a truncated `text` their labels, counting both from the end."""
    if not raw.turn_labels:
        return
    turns = list(text.written())
    for index, label in zip(reversed(range(len(turns))), reversed(raw.turn_labels), strict=False):
        turns[index] = turns[index]._replace(label=math.nan if label is None else label)
    text.turns = tuple(turns)


def _has_labelled_step(raw: Form, text: Text) -> bool:
    """Return whether a step or a turn has a label. A chat's outcome stands in for turn labels."""
    if raw.step_ends:
        return bool(text.step_labels_known.any())
    if all(label is None for label in raw.turn_labels):
        return bool(text.labels_known.any())
    return any(turn.stop and not math.isnan(turn.label) for turn in text.turns)


def _labels(labels: Sequence[Label]) -> tuple[Floats, Bools]:
    if not labels:
        return NO_FLOATS, NO_BOOLS
    values = np.array([label or 0.0 for label in labels], np.float32)
    return values, np.array([label is not None for label in labels])


def _truncation_counts(
    draft: Draft, uncut: Sequence[Text], cut: Sequence[Text], tokens_cut: int
) -> dict[str, int]:
    """Return the metadata that counts what truncation took."""
    counts = Counts(tokens_cut=tokens_cut)
    for form, whole, left in zip(draft.texts, uncut, cut, strict=True):
        counts["responses_lost"] += len(form.response) > 0 and not left.has_response
        counts[BRANCH_TOKENS_CUT] += branch_tokens(whole.turns) - branch_tokens(left.turns)
        counts["steps_lost"] += len(whole.step_ends) - len(left.step_ends)
    return dict(+counts)


def _key(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()) >> 1


def _blocks(batches: Iterable[list[Example]], length: int) -> Iterator[list[Example]]:
    """Join texts and cut them into blocks. A block has the record that it starts in."""
    ids = np.zeros(0, np.int32)
    records = np.zeros(0, np.int64)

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
        ids = ids[whole:]
        records = records[whole:]
    if len(ids) > 1:  # A lone token has no next one to learn.
        yield [block(0)]
