"""This module renders records as prompts that a policy can continue."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxrm.data import sources
from jaxrm.data.draft import Draft
from jaxrm.data.forms import Chat, Plain, TextForm, raw_text
from jaxrm.data.layouts import unused
from jaxrm.data.layouts.context import ChatContext
from jaxrm.data.message import Content, Messages
from jaxrm.data.record import Record, Renames, as_json, column_name, is_blank, number
from jaxrm.data.tokenization.mode import TokenizationMode
from jaxrm.data.tokenization.replies import CONTINUE
from jaxrm.data.tokenization.template import TemplateRefusal
from jaxrm.data.tokenization.texts import Rendered, Tokenization

logger = logging.getLogger(__name__)

_PROMPTS = TokenizationMode(purpose="predict_tokens")


def records_of(source: Any, columns: Sequence[str], renames: Renames = ()) -> Iterator[Record]:
    """Yield the records of a source. A string in a list is a prompt.

    A table's header is taken to be the line that has the most of `columns`.
    """
    if isinstance(source, list | tuple):
        source = [{"prompt": item} if isinstance(item, str) else item for item in source]
    known = {*columns, *(user_name for _, user_name in renames), "id"}
    for item in sources.find(source, "any"):
        for record in item.source.records(lambda row: len({*map(column_name, row)} & known)):
            if record.problem:
                raise record.error(record.problem)
            yield record.rename(renames)


def identity(record: Record) -> dict[str, Any]:
    """Return the record's `id` as a dict to copy into its output, or {} if it has none."""
    return {} if is_blank(value := record.raw("id")) else {"id": as_json(value)}


class OpenPrompt(NamedTuple):
    """This is a prompt that is rendered up to the place where the reply starts."""

    form: TextForm
    rendered: Rendered
    length: int
    """The number of tokens, or 0 without a tokenizer."""
    tokenization: Tokenization | None

    @property
    def continues(self) -> bool:
        """Return whether the prompt ends inside an assistant's turn."""
        form = self.form
        return isinstance(form, Chat) and bool(form.response or form.arguments.get(CONTINUE))

    @property
    def before_reply(self) -> str:
        """Return the white space that `continued` puts between the prompt and a reply."""
        is_chat = isinstance(self.form, Chat)
        return self.tokenization.marks.gap if self.tokenization and is_chat else ""

    def continued(self, response: str) -> Rendered:
        """Render the prompt with a partial reply, as training and scoring render a sampled one."""
        if self.tokenization is None:
            return dataclasses.replace(self.rendered, text=self.rendered.text + response)
        so_far = str(self.form.response) + response
        return self.tokenization.render(dataclasses.replace(self.form, response=so_far))


class PromptReader:
    """This renders and checks the prompts of records, and gives each warning only once."""

    def __init__(
        self, tokenization: Tokenization | None, continue_final_message: bool | None
    ) -> None:
        self._tokenization = tokenization and tokenization.but(_PROMPTS, replies="sampled")
        self._continue = continue_final_message
        self._warned: set[str] = set()

    def warn(self, record: Record, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s: %s.", record.where, message)

    def read(
        self, record: Record, name: str, content: Content, ends_line: bool = False
    ) -> OpenPrompt:
        """Render `content`, the record's field `name`. `ends_line` ends a plain prompt's line."""
        chat_context = ChatContext(record, self._tokenization, ends_line)
        form = chat_context.apply(raw_text(content, "", finished=False))
        if isinstance(form, Chat):
            if isinstance(form.response, list):  # A transcript that ends with the user's turn.
                form.prompt, form.response = form.messages, ""
            form.arguments = self._arguments(record, name, form.prompt, form.arguments)
        for column in unused.columns(record, [Draft([form])], unused.PROMPT_PARTS):
            raise record.error(
                f"the column {column!r} would not reach the model. Put its text into the prompt, "
                f"or ignore it with --columns '{column}='"
            )
        if (tokenization := self._tokenization) is None:
            if not isinstance(form, Plain):
                raise record.error("a chat needs the served model's template: give --tokenizer")
            if not content:
                raise record.field_error(name, "is empty")
            return OpenPrompt(form, Rendered(form.prompt, False, finished=False), 0, None)
        try:
            rendered = tokenization.render(form)
        except TemplateRefusal as error:
            raise record.field_error(name, f"can't be used: {error}") from None
        (ids,) = tokenization.encode_open([rendered])
        limit = tokenization.settings.max_length
        if not 0 < len(ids) <= limit:
            raise record.field_error(
                name, f"has {len(ids)} tokens, not 1 to {limit} (--max-length)"
            )
        for message in rendered.omissions:
            self.warn(record, message)
        return OpenPrompt(form, rendered, len(ids), tokenization)

    def _arguments(
        self, record: Record, name: str, turns: Messages, arguments: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return the chat template's arguments, with whether to continue the final message."""
        record_choice = record.optional(CONTINUE, number)
        record_choice = arguments.get(CONTINUE) if record_choice is None else record_choice
        is_partial = turns[-1].role == "assistant"
        if record_choice and not is_partial:
            raise record.field_error(name, f"must end with an assistant's turn for {CONTINUE}")
        if is_partial and record_choice is None and self._continue is None:
            raise record.field_error(
                name,
                "ends with an assistant's turn. Continue that with --continue-final-message, or "
                "start another with --continue-final-message false",
            )
        others = {key: value for key, value in arguments.items() if key != CONTINUE}
        continues = is_partial and (self._continue if record_choice is None else record_choice)
        return others | {CONTINUE: True} if continues else others
