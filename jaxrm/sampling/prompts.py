"""From records to prompts that are left open for a policy."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxrm.data import sources
from jaxrm.data.draft import Draft, DraftText
from jaxrm.data.forms import Chat, Plain, Words
from jaxrm.data.layouts import unused
from jaxrm.data.layouts.context import FormRules, Surroundings
from jaxrm.data.message import Content, Messages
from jaxrm.data.record import Record, Renames, as_json, column_name, is_blank, number
from jaxrm.data.tokenization.mode import TokenizationMode
from jaxrm.data.tokenization.replies import CONTINUE
from jaxrm.data.tokenization.template import TemplateRefusal
from jaxrm.data.tokenization.texts import Rendered, Tokenization

logger = logging.getLogger(__name__)

_PROMPTS = TokenizationMode(read_at="response")


def records_of(source: Any, columns: Sequence[str], renames: Renames = ()) -> Iterator[Record]:
    """A table's header is the line with the most of `columns`. A string in a list is a prompt."""
    if isinstance(source, list | tuple):
        source = [{"prompt": item} if isinstance(item, str) else item for item in source]
    known = {*columns, *(theirs for _, theirs in renames), "id"}
    for item in sources.find(source, "any"):
        for record in item.source.records(lambda row: len({*map(column_name, row)} & known)):
            if record.problem:
                raise record.error(record.problem)
            yield record.rename(renames)


def identity(record: Record) -> dict[str, Any]:
    """The record's `id`, to pass through."""
    return {} if is_blank(value := record.raw("id")) else {"id": as_json(value)}


class Opening(NamedTuple):
    """A prompt that awaits its reply."""

    form: Words
    rendered: Rendered
    length: int
    """In tokens; 0 without a tokenizer."""
    tokenization: Tokenization | None

    @property
    def continues(self) -> bool:
        """Whether it ends within an assistant's turn."""
        form = self.form
        return isinstance(form, Chat) and bool(form.response or form.arguments.get(CONTINUE))

    @property
    def before_reply(self) -> str:
        """The white space that `continued` puts between this and a reply."""
        is_chat = isinstance(self.form, Chat)
        return self.tokenization.marks.gap if self.tokenization and is_chat else ""

    def continued(self, response: str) -> Rendered:
        """With a reply so far, as training and scoring render a sampled one."""
        if self.tokenization is None:
            return dataclasses.replace(self.rendered, text=self.rendered.text + response)
        so_far = str(self.form.response) + response
        return self.tokenization.render(dataclasses.replace(self.form, response=so_far))


class PromptReader:
    """It gives each warning once."""

    def __init__(
        self, tokenization: Tokenization | None, continue_final_message: bool | None
    ) -> None:
        self._tokenization = tokenization and tokenization.but(_PROMPTS, replies="sampled")
        self._rules, self._continue = FormRules.of(tokenization), continue_final_message
        self._warned: set[str] = set()

    def warn(self, record: Record, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s: %s.", record.where, message)

    def read(self, record: Record, name: str, content: Content, ends_line: bool = False) -> Opening:
        """`ends_line` says whether a line break follows a plain prompt."""
        draft = DraftText(content, "", finished=False)
        form = Surroundings(record, ends_line).form(draft, self._rules)
        if isinstance(form, Chat):
            if isinstance(form.response, list):  # A transcript that ends with the user's turn.
                form.prompt, form.response = form.messages, ""
            form.arguments = self._arguments(record, name, form.prompt, form.arguments)
        for column in unused.columns(record, [Draft([draft], [form])], unused.PROMPT_PARTS):
            raise record.error(
                f"the column {column!r} would not reach the model. Put its text into the prompt, "
                f"or ignore it with --columns '{column}='"
            )
        if (tokenization := self._tokenization) is None:
            if not isinstance(form, Plain):
                raise record.error("a chat needs the served model's template: give --tokenizer")
            if not content:
                raise record.field_error(name, "is empty")
            return Opening(form, Rendered(form.prompt, False, finished=False), 0, None)
        try:
            rendered = tokenization.render(form)
        except TemplateRefusal as error:
            raise record.field_error(name, f"can't be used: {error}") from None
        (ids,), limit = tokenization.encode_open([rendered]), tokenization.settings.max_length
        if not 0 < len(ids) <= limit:
            raise record.field_error(
                name, f"has {len(ids)} tokens, not 1 to {limit} (--max-length)"
            )
        for message in rendered.omissions:
            self.warn(record, message)
        return Opening(form, rendered, len(ids), tokenization)

    def _arguments(
        self, record: Record, name: str, turns: Messages, arguments: Mapping[str, Any]
    ) -> dict[str, Any]:
        own = record.optional(CONTINUE, number)
        own = arguments.get(CONTINUE) if own is None else own
        is_partial = turns[-1].role == "assistant"
        if own and not is_partial:
            raise record.field_error(name, f"must end with an assistant's turn for {CONTINUE}")
        if is_partial and own is None and self._continue is None:
            raise record.field_error(
                name,
                "ends with an assistant's turn. Continue that with --continue-final-message, or "
                "start another with --continue-final-message false",
            )
        others = {key: value for key, value in arguments.items() if key != CONTINUE}
        continues = is_partial and (self._continue if own is None else own)
        return others | {CONTINUE: True} if continues else others
