"""Check the texts of a request against the server's limits, and tokenize them."""

import itertools
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxrm.data import layouts
from jaxrm.data.config import DataConfig
from jaxrm.data.draft import Draft
from jaxrm.data.example import NO_INTS, Example
from jaxrm.data.forms import Chat, Ids, Plain
from jaxrm.data.layouts.base import BuiltinLayout, ReadOptions
from jaxrm.data.reader import Pass
from jaxrm.data.record import MAX_RENDERED_CHARACTERS, Record, text
from jaxrm.data.sources.source import Objects
from jaxrm.data.store import Summary
from jaxrm.data.tokenization.examples import to_score
from jaxrm.data.tokenization.texts import Tokenization
from jaxrm.errors import UserError
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.lines import metadata_of
from jaxrm.server.config import HttpError, ServerConfig

TokenizedRecord = tuple[list[Example], Summary]
"""A record's examples, and the summary that names its layout."""

SHORT_REQUEST_CHARACTERS = 100_000
"""The most characters in the texts of a short request. A longer one is tokenized separately."""
_DEFAULT_DATA_CONFIG = DataConfig()


class LongRequest(Exception):
    """Says that a request's texts have more than `SHORT_REQUEST_CHARACTERS`."""


class Preprocessor:
    """Tokenizes the texts of one request, after it has checked their sizes.

    Args:
        engine: The served model.
        config: The server's options, which hold the limits.
        cancelled: An event that is set when the client has gone, and stops the tokenizing.
        short_only: Whether to raise `LongRequest` instead of tokenizing a long request.
    """

    def __init__(
        self,
        engine: InferenceEngine,
        config: ServerConfig,
        cancelled: threading.Event,
        short_only: bool,
    ) -> None:
        self.engine = engine
        self.config = config
        self._cancelled = cancelled
        self._short_only = short_only
        self.metadata: list[dict[str, Any]] = []
        """The metadata of each record that was tokenized, such as `tokens_cut`."""
        self.warnings: set[str] = set()
        """The warnings about those records, such as of a column that does not reach the model."""

    def records(self, values: Sequence[Any], tokenization: Tokenization) -> list[TokenizedRecord]:
        """Tokenize records as `jaxrm score` does, except that each may have another layout."""
        self._check_count(len(values))
        records = list(Objects(values).records(len))
        for record in records:
            for value in record.values:
                if isinstance(value, list):
                    self._check_count(len(value))
        options = _read_options(tokenization)
        with_layouts = [
            (record, layouts.recognise(record.where, [record], options, "", ()))
            for record in records
        ]
        return self._tokenize(with_layouts, tokenization)

    def rendered(
        self, texts: Sequence[str], tokenization: Tokenization, prompts: Sequence[Any] = ()
    ) -> list[Example]:
        """Tokenize texts to which the client may have applied the chat template already.

        Each text includes its prompt. `prompts` only tells where the responses start.
        """
        self._check_count(len(texts))
        values = (
            {"text": whole, "prompt": prompt}
            for whole, prompt in itertools.zip_longest(texts, prompts[: len(texts)])
        )
        with_layouts = [(record, _QUERY_LAYOUT) for record in Objects(values).records(len)]
        return [example for (example,), _ in self._tokenize(with_layouts, tokenization)]

    def token_ids(self, sequences: Sequence[Sequence[int]]) -> list[Example]:
        """Return an example for each sequence of token ids, which is scored exactly as it is."""
        self._check_count(len(sequences))
        limit = self.engine.tokenization.settings.max_length
        vocab = self.engine.definition.spec.vocab
        for ids in sequences:
            if len(ids) > limit:
                raise HttpError(413, f"A list of {len(ids):,} ids is past the limit of {limit:,}.")
            if not ids or min(ids) < 0 or max(ids) >= vocab:
                raise UserError(f"A text needs at least one id, each from 0 to {vocab - 1}.")
        texts = (("input", Ids(NO_INTS, np.array(ids, np.int32))) for ids in sequences)
        examples = to_score(self.engine.tokenization_for(steps=False), texts)
        self._check_tokens(examples)
        return examples

    def _tokenize(
        self, records: list[tuple[Record, BuiltinLayout]], tokenization: Tokenization
    ) -> list[TokenizedRecord]:
        options = _read_options(tokenization)
        self._check_size(
            draft for record, layout in records for draft in layout.drafts(record, options)
        )
        tokenized = []
        for record, layout in records:
            if self._cancelled.is_set():
                raise HttpError(499, "The client closed the connection.")
            summary = Summary(record.where, layout.name, layout.kind, layout.nested, (), ())
            batches = Pass(layout, options, summary).batches([record])
            examples = list(itertools.chain.from_iterable(batches))
            if not examples:
                raise record.error("there is no text to score")
            self._check_tokens(examples)
            self.warnings.update(summary.warnings)
            self.metadata.append(metadata_of(examples))
            tokenized.append((examples, summary))
        return tokenized

    def _check_tokens(self, examples: list[Example]) -> None:
        """Refuse a text that is too long for the model, or has an id outside its vocabulary."""
        for example in examples:
            for tokenized in example.texts:
                self.engine.definition.spec.check_tokens(
                    len(tokenized.ids), int(tokenized.ids.max())
                )

    def _check_count(self, count: int) -> None:
        limit = self.config.max_texts
        if count > limit:
            raise HttpError(413, f"A request may have {limit:,} texts, and a list as many items.")

    def _check_size(self, drafts: Iterable[Draft]) -> None:
        """Refuse a request that has too many texts or characters.

        A prompt is tokenized once for each of its responses, so it counts that many times, and
        the size of the body is no bound.
        """
        limit = self.config.max_request_bytes
        characters = in_branches = 0
        for count, form in enumerate((form for draft in drafts for form in draft.texts), 1):
            self._check_count(count)
            template_arguments = form.arguments if isinstance(form, Chat) else None
            parts = form.prompt, form.response, template_arguments, form.columns
            own = sum(len(str(part)) for part in parts if part)
            characters += own + sum(len(str(q)) for q in form.questions)
            in_branches += own * len(form.questions)
            if in_branches > MAX_RENDERED_CHARACTERS:
                raise HttpError(
                    413,
                    "The texts, once for each question, have more than "
                    f"{MAX_RENDERED_CHARACTERS:,} characters.",
                )
            if characters > limit:
                raise HttpError(
                    413,
                    f"The texts with their prompts and questions exceed {limit:,} characters.",
                )
        if self._short_only and characters > SHORT_REQUEST_CHARACTERS:
            raise LongRequest


def _read_options(tokenization: Tokenization) -> ReadOptions:
    return ReadOptions.of(_DEFAULT_DATA_CONFIG, tokenization, scoring=True)


def _read_query(record: Record, options: ReadOptions) -> list[Draft]:
    """Read a text that includes its prompt, and split it after the prompt if that is found."""
    whole = record.get("text", text)
    prompt = record.raw("prompt")
    if not isinstance(prompt, str) or prompt in ("", whole) or prompt not in whole:
        return [Draft([Plain("", whole, in_one_piece=True)])]
    # A query is decoded from tokens, so it may have a BOS that its prompt lacks.
    start = whole.index(prompt) + len(prompt)
    as_chat = options.tokenization.settings.as_chat
    split = Plain(whole[:start], whole[start:], in_one_piece=not as_chat)
    return [Draft([split])]


_QUERY_LAYOUT = BuiltinLayout("query", "text", (), _read_query)
