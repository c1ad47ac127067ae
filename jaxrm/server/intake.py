"""From what a client sent to tokens, within the server's limits."""

import itertools
import json
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pydantic

from jaxrm.data import layouts
from jaxrm.data.config import DataConfig
from jaxrm.data.draft import Draft
from jaxrm.data.example import Example, Text
from jaxrm.data.layouts.base import Layout, Reading
from jaxrm.data.record import Record, TypedFloat
from jaxrm.data.sources.source import Objects
from jaxrm.data.store import Summary
from jaxrm.data.tokenization.examples import Tokenizing
from jaxrm.errors import UserError
from jaxrm.forest.readouts import Readouts
from jaxrm.inference.engine import InferenceEngine
from jaxrm.models.forward import Result
from jaxrm.server.config import Refusal, ServerConfig

logger = logging.getLogger(__name__)

Schema = TypeVar("Schema", bound=pydantic.BaseModel)


class Work(NamedTuple):
    """What a route makes of a request."""

    items: list[Readouts]
    reply: Callable[[list[Result]], Any]


def parse(body: bytes) -> dict[str, Any]:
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
    """Sizes are checked before anything is tokenized. It is for one thread, as tokenizers are."""

    def __init__(self, engine: InferenceEngine, config: ServerConfig) -> None:
        self.engine, self._config, self._tokenization = engine, config, engine.tokenization
        self._reading = Reading.from_config(DataConfig(), self._tokenization.settings, scoring=True)
        self._warned: set[str] = set()

    def records(self, values: Sequence[Any]) -> list[tuple[list[Example], Summary]]:
        """The examples of each record, as `jaxrm score` reads them. Each has its own layout."""
        self._check_count(len(values))
        records = list(Objects(values).records(len))
        for value in (value for record in records for value in record.values):
            self._check_count(len(value) if isinstance(value, list) else 0)
        found = [layouts.recognise(r.where, [r], self._reading, "", ()) for r in records]
        both = list(zip(records, found, strict=True))
        self._check_texts(
            d for record, layout in both for d in layout.drafts(record, self._reading)
        )
        return list(itertools.starmap(self._tokenize, both))

    def rendered(self, texts: Sequence[str]) -> list[Example]:
        """Texts that a client may have put through the chat template already."""
        self._check_count(len(texts))
        return self._checked(
            [Example((self._tokenization.encode_rendered(text),)) for text in texts]
        )

    def token_ids(self, lists: Sequence[Sequence[int]]) -> list[Example]:
        """Texts that are scored exactly as they come."""
        self._check_count(len(lists))
        limit, vocab = self._tokenization.settings.max_length, self.engine.model.spec.vocab
        for ids in lists:
            if len(ids) > limit:
                raise Refusal(413, f"A list of {len(ids):,} ids is past the limit of {limit:,}.")
            if not ids or min(ids) < 0 or max(ids) >= vocab:
                raise UserError(f"A text needs at least one id, each from 0 to {vocab - 1}.")
        return self._checked([Example((Text(np.array(ids, np.int32)),)) for ids in lists])

    def _tokenize(self, record: Record, layout: Layout) -> tuple[list[Example], Summary]:
        summary = Summary(record.where, layout.name, layout.kind, layout.nested, (), ())
        work = Tokenizing(layout, self._reading, self._tokenization, summary, False, False)
        examples = list(itertools.chain.from_iterable(work.batches([record])))
        for message in summary.warnings.keys() - self._warned:
            self._warned.add(message)
            logger.warning("%s. This is said once, of the first such request.", message)
        if not examples:
            raise record.error("there is no text to score")
        return self._checked(examples), summary

    def _checked(self, examples: list[Example]) -> list[Example]:
        for text in (text for example in examples for text in example.texts):
            self.engine.model.spec.check_tokens(len(text.ids), int(text.ids.max()))
        return examples

    def _check_count(self, count: int) -> None:
        if count > (limit := self._config.max_texts):
            raise Refusal(413, f"A request may have {limit:,} texts, and a list as many items.")

    def _check_texts(self, drafts: Iterable[Draft]) -> None:
        """A prompt is tokenized once for each response, so a small body can ask for much."""
        characters, limit = 0, self._config.max_request_bytes
        texts = (
            (t.prompt, t.response, d.template_arguments or "") for d in drafts for t in d.texts
        )
        for count, parts in enumerate(texts, 1):
            self._check_count(count)
            characters += sum(len(str(part)) for part in parts)
            if characters > limit:
                raise Refusal(
                    413, f"The texts, each with its prompt, have more than {limit:,} characters."
                )
