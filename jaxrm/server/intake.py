"""From what a client sent to tokens, within the server's limits."""

import itertools
import json
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pydantic

from jaxrm.data import layouts
from jaxrm.data.config import DataConfig
from jaxrm.data.draft import Draft, DraftText
from jaxrm.data.example import NO_INTS, Example
from jaxrm.data.forms import Chat, Ids
from jaxrm.data.layouts.base import Layout, ReadOptions
from jaxrm.data.reader import Pass
from jaxrm.data.record import Record, TypedFloat, text
from jaxrm.data.sources.source import Objects
from jaxrm.data.store import Summary
from jaxrm.data.tokenization.examples import to_score
from jaxrm.data.tokenization.texts import Tokenization
from jaxrm.errors import UserError
from jaxrm.forest.readouts import Readouts
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.lines import metadata_of
from jaxrm.models.forward import Result
from jaxrm.server.config import Refusal, ServerConfig

Schema = TypeVar("Schema", bound=pydantic.BaseModel)
RecordExamples = tuple[list[Example], Summary]

QUICK_CHARACTERS = 100_000
"""A request with more than these waits for a thread of its own, and holds up no short one."""
_DEFAULTS = DataConfig()


class NotQuick(Exception):
    """The request has more than `QUICK_CHARACTERS`."""


class Work(NamedTuple):
    """What a route makes of a request."""

    items: list[Readouts]
    reply: Callable[[list[Result]], Any]
    reports_errors: bool = False
    """Whether its reply can say which records got no finite score."""


def parse(body: bytearray) -> dict[str, Any]:
    try:
        content = json.loads(body, parse_float=TypedFloat)
    except (ValueError, RecursionError) as error:
        raise UserError(f"The body is not JSON: {error}.") from None
    if not isinstance(content, dict):
        raise UserError("The body should be a JSON object.")
    return content


def validated(schema: type[Schema], content: dict[str, Any]) -> Schema:
    try:
        return schema.model_validate(content, strict=True)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise UserError(f"Field {field[:60]!r}: {first['msg']}.") from None


class Intake:
    """Of one request. Sizes are checked before anything is tokenized."""

    def __init__(
        self, engine: InferenceEngine, config: ServerConfig, gone: threading.Event, quick: bool
    ) -> None:
        self.engine, self.config, self._gone, self._quick = engine, config, gone, quick
        self.metadata: list[dict[str, Any]] = []
        """Of each record that it has tokenized."""
        self.warnings: set[str] = set()

    def records(self, values: Sequence[Any], tokenization: Tokenization) -> list[RecordExamples]:
        """The examples of each record, as `jaxrm score` reads them. Each has its own layout."""
        self._check_count(len(values))
        records, reading = list(Objects(values).records(len)), _reading(tokenization)
        for value in (value for record in records for value in record.values):
            self._check_count(len(value) if isinstance(value, list) else 0)
        found = [layouts.recognise(r.where, [r], reading, "", ()) for r in records]
        return self._tokenize(list(zip(records, found, strict=True)), tokenization)

    def rendered(
        self, texts: Sequence[str], tokenization: Tokenization, prompts: Sequence[Any] = ()
    ) -> list[Example]:
        """Texts that a client may have put through the chat template, and what they start with."""
        self._check_count(len(texts))
        both = itertools.zip_longest(texts, prompts[: len(texts)])
        records = Objects({"text": whole, "prompt": prompt} for whole, prompt in both).records(len)
        found = self._tokenize([(record, _QUERY) for record in records], tokenization)
        return [example for (example,), _ in found]

    def token_ids(self, lists: Sequence[Sequence[int]]) -> list[Example]:
        """Texts that are scored exactly as they come."""
        self._check_count(len(lists))
        limit, vocab = self.engine.tokenization.settings.max_length, self.engine.model.spec.vocab
        for ids in lists:
            if len(ids) > limit:
                raise Refusal(413, f"A list of {len(ids):,} ids is past the limit of {limit:,}.")
            if not ids or min(ids) < 0 or max(ids) >= vocab:
                raise UserError(f"A text needs at least one id, each from 0 to {vocab - 1}.")
        texts = (("input", Ids(NO_INTS, np.array(ids, np.int32))) for ids in lists)
        return self._checked(to_score(self.engine.tokenization_for(steps=False), texts))

    def _tokenize(
        self, records: list[tuple[Record, Layout]], tokenization: Tokenization
    ) -> list[RecordExamples]:
        reading, found = _reading(tokenization), []
        self._check_texts(d for record, layout in records for d in layout.drafts(record, reading))
        for record, layout in records:
            if self._gone.is_set():
                raise Refusal(499, "The client closed the connection.")
            summary = Summary(record.where, layout.name, layout.kind, layout.nested, (), ())
            work = Pass(layout, reading, tokenization, summary)
            examples = list(itertools.chain.from_iterable(work.batches([record])))
            if not examples:
                raise record.error("there is no text to score")
            self.warnings.update(summary.warnings)
            self.metadata.append(metadata_of(examples))
            found.append((self._checked(examples), summary))
        return found

    def _checked(self, examples: list[Example]) -> list[Example]:
        for ids in (each.ids for example in examples for each in example.texts):
            self.engine.model.spec.check_tokens(len(ids), int(ids.max()))
        return examples

    def _check_count(self, count: int) -> None:
        if count > (limit := self.config.max_texts):
            raise Refusal(413, f"A request may have {limit:,} texts, and a list as many items.")

    def _check_texts(self, drafts: Iterable[Draft]) -> None:
        """A prompt is tokenized once for each response, so a small body can ask for much."""
        characters, limit = 0, self.config.max_request_bytes
        for count, form in enumerate((form for draft in drafts for form in draft.forms), 1):
            parts = form.prompt, form.response, isinstance(form, Chat) and form.arguments
            self._check_count(count)
            characters += sum(len(str(part)) for part in parts if part)
            if characters > limit:
                raise Refusal(
                    413, f"The texts, each with its prompt, have more than {limit:,} characters."
                )
        if self._quick and characters > QUICK_CHARACTERS:
            raise NotQuick


def _reading(tokenization: Tokenization) -> ReadOptions:
    return ReadOptions.of(_DEFAULTS, tokenization, scoring=True)


def _read_query(record: Record, reading: ReadOptions) -> list[Draft]:
    whole, prompt = record.get("text", text), record.raw("prompt")
    if isinstance(prompt, str) and prompt and prompt != whole and prompt in whole:
        # A query is decoded from tokens, so it may have a BOS that its prompt lacks.
        start = whole.index(prompt) + len(prompt)
        return [
            Draft([DraftText(whole[:start], whole[start:], in_one_piece=not reading.rules.as_chat)])
        ]
    return [Draft([DraftText("", whole, in_one_piece=True)])]


_QUERY = Layout("query", "text", (), _read_query)
