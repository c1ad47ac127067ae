"""From records to prompts that are left open for a policy."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxrm.data import chat, sources
from jaxrm.data.draft import Draft, DraftText
from jaxrm.data.layouts import unused
from jaxrm.data.layouts.context import Context
from jaxrm.data.record import Record, Renames, as_json, column_name, is_blank, number
from jaxrm.data.tokenization.texts import Rendered, Tokenization
from jaxrm.errors import UserError

logger = logging.getLogger(__name__)

CONTINUE = "continue_final_message"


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
    rendered: Rendered
    length: int
    """In tokens; 0 without a tokenizer."""
    continues: bool
    """Whether it ends within an assistant's turn."""
    before_reply: str
    """The white space that training would put between this and a reply."""


class PromptReader:
    """It gives each warning once."""

    def __init__(self, tokenization: Tokenization | None, continue_final_message: bool) -> None:
        self._tokenization, self._continue = tokenization, continue_final_message
        self._warned: set[str] = set()

    def warn(self, record: Record, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s: %s.", record.where, message)

    def read(self, record: Record, name: str, content: chat.Content) -> Opening:
        tokenization, context, arguments = self._tokenization, Context(record), {}
        if context or isinstance(content, list) or (tokenization and tokenization.settings.as_chat):
            content = context.before(chat.as_turns(content, "user"))
            arguments = self._arguments(record, name, content, context.template_arguments())
        draft = Draft([DraftText(content, "")], template_arguments=arguments)
        for column in unused.columns(record, [draft], unused.PROMPT_PARTS):
            self.warn(record, f"The column {column!r} does not reach the model")
        if tokenization is None:
            if not isinstance(content, str):
                raise record.error("a chat needs the served model's template: give --tokenizer")
            if not content:
                raise record.field_error(name, "is empty")
            return Opening(Rendered(content, False), 0, False, "")
        try:
            rendered = tokenization.render_prompt(content, arguments)
        except UserError as error:
            raise record.field_error(name, f"can't be used. {error}") from None
        length, limit = (
            len(tokenization.encode_open([rendered])[0]),
            tokenization.settings.max_length,
        )
        if not 0 < length <= limit:
            raise record.field_error(name, f"has {length} tokens, not 1 to {limit} (--max-length)")
        if isinstance(content, str):
            return Opening(rendered, length, False, "")
        for message in tokenization.prompt_omissions(content, arguments):
            self.warn(record, message)
        if arguments.get(CONTINUE):
            return Opening(rendered, length, True, "")
        return Opening(rendered, length, False, self._before_reply(content, arguments, rendered))

    def _arguments(
        self, record: Record, name: str, turns: chat.Messages, arguments: Mapping[str, Any]
    ) -> dict[str, Any]:
        own = record.optional(CONTINUE, number)
        own = arguments.get(CONTINUE) if own is None else own
        is_partial = turns[-1]["role"] == "assistant"
        if own and not is_partial:
            raise record.field_error(name, f"must end with an assistant's turn for {CONTINUE}")
        if is_partial and own is None and not self._continue:
            self.warn(
                record,
                "The chat ends with an assistant's turn, and the model starts another. "
                "--continue-final-message continues it",
            )
        others = {key: value for key, value in arguments.items() if key != CONTINUE}
        continues = is_partial and (self._continue if own is None else own)
        return others | {CONTINUE: True} if continues else others

    def _before_reply(
        self, turns: chat.Messages, arguments: dict[str, Any], asked: Rendered
    ) -> str:
        assert self._tokenization is not None
        try:
            whole = self._tokenization.render(DraftText(turns, "Reply"), arguments).text
        except chat.TemplateRefusal:
            return ""
        start = whole.rpartition("Reply")[0]
        between = start.removeprefix(asked.text)
        return between if between.isspace() else ""
