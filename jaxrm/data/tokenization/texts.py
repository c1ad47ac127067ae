"""The one way from text to tokens, for training, evaluation, scoring and generation."""

import bisect
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxrm.data import chat, record
from jaxrm.data.config import DataConfig, Truncation
from jaxrm.data.draft import DraftText
from jaxrm.data.example import Ints, Text
from jaxrm.data.prefixes import common_start
from jaxrm.data.tokenization.template import Template, prints_date, today
from jaxrm.data.tokenization.truncation import Tokenized, truncate
from jaxrm.data.tokenization.turn_marks import TurnMarks
from jaxrm.errors import UserError

SHORT_FORM_LENGTH = 128

_OPEN_REPLY = {"add_generation_prompt": True}


@dataclasses.dataclass(frozen=True)
class TokenizationSettings:
    """Saved with a model. Fields mean what they do in `DataConfig`.

    The defaults add nothing to what the tokenizer and its template do, which is how
    `transformers` feeds a model that was trained elsewhere.
    """

    max_length: int = 1024
    prefix: str = ""
    terminator: str = "none"
    truncate: Truncation = "right"
    step_separator: str = "\n"
    as_chat: bool = False
    max_document_length: int = 256
    form: str = "long"
    keep_ending: bool = True
    """Whether a cut pair keeps its ending. Not for DPO, which would learn to end texts there."""
    date: str = ""
    steps_apart: bool = False
    step_break: str = ""
    blank_steps: bool = False

    @classmethod
    def from_config(cls, config: DataConfig) -> "TokenizationSettings":
        fields: dict[str, Any] = {
            f.name: getattr(config, f.name, f.default) for f in dataclasses.fields(cls)
        }
        if config.form == "short":
            fields["max_length"] = min(config.max_length, SHORT_FORM_LENGTH)
        return cls(**fields)


@dataclasses.dataclass(frozen=True)
class Rendered:
    """The string that the tokenizer gets, with places in it counted in characters."""

    text: str
    templated: bool
    """A chat template wrote it, special tokens included, so the tokenizer adds none."""
    response_start: int = 0
    step_ends: Sequence[int] = ()
    ending: str = ""
    """What closes the text: the terminator, or the template's end of a turn."""
    omissions: Sequence[str] = ()
    """A warning for each thing that the template left out."""
    disguised: bool = False
    """It holds control tokens that must stay text. See `ControlTokens`."""
    tokens_clipped: int = 0
    """About how many tokens were taken out of it before tokenizing."""
    unfinished: bool = False


class Tokenization:
    """Renders a text, tokenizes it in one piece, and finds its parts by character offsets."""

    def __init__(
        self, tokenizer: Any, settings: TokenizationSettings, document_tokenizer: Any = None
    ) -> None:
        if not tokenizer.is_fast:
            raise UserError(
                f"The tokenizer of {tokenizer.name_or_path} gives no character offsets. "
                "Use a model that has a tokenizer.json."
            )
        if prints_date(tokenizer) and not settings.date:
            settings = dataclasses.replace(settings, date=today())
        self.tokenizer = tokenizer
        self.settings = settings
        self.document_tokenizer = document_tokenizer
        self._opening, self._closing = _added_ids(tokenizer)
        self._bos = tokenizer.bos_token if tokenizer.bos_token_id in self._opening else ""
        self.terminator = self._terminator()
        """The text that is appended to a plain text."""
        self._template = Template(tokenizer, self.fallback_template, settings.date)

    def but(self, **changes: Any) -> "Tokenization":
        settings = dataclasses.replace(self.settings, **changes)
        return Tokenization(self.tokenizer, settings, self.document_tokenizer)

    def _terminator(self) -> str:
        name = self.settings.terminator
        if name != "eos":
            return "" if name == "none" else name
        if self._closing:
            return ""  # The tokenizer ends every text by itself.
        if self.tokenizer.eos_token is None:
            raise UserError(
                f"The tokenizer of {self.tokenizer.name_or_path} has no EOS token. "
                "Set --data.terminator to none, or to the text that ends a record."
            )
        return self.tokenizer.eos_token

    @functools.cached_property
    def fallback_template(self) -> str | None:
        """The template that chats get where the tokenizer has none; otherwise None."""
        if self.tokenizer.chat_template:
            return None
        return chat.PLAIN_TEMPLATE.replace("add_bos", "true" if self._bos else "false")

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with anything that can change the tokens."""
        tokenizers = [self.tokenizer, self.document_tokenizer]
        parts = [dataclasses.asdict(self.settings)]
        parts += [_describe(tokenizer) for tokenizer in tokenizers if tokenizer is not None]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def render(self, draft: DraftText, template_arguments: dict[str, Any]) -> Rendered:
        prompt, response = draft.prompt, draft.response
        if draft.unfinished:
            whole = self.render(dataclasses.replace(draft, unfinished=False), template_arguments)
            so_far = whole.text[: whole.step_ends[-1]]
            return dataclasses.replace(whole, text=so_far, ending="", unfinished=True)
        if isinstance(prompt, str) and isinstance(response, str):
            if draft.opened:
                ends, ending = [len(prompt) + end for end in draft.step_ends], self.marks.ending
                return Rendered(prompt + response + ending, True, len(prompt), ends, ending)
            recast = self.settings.as_chat and not draft.step_ends
            if recast and (turns := chat.transcript_turns(prompt + response)):
                return self._render_chat(DraftText(turns[:-1], turns[-1:]), template_arguments)
            if not prompt and not draft.step_ends and (done := self._complete_chat(response)):
                return done
            if draft.whole or not prompt or not self.settings.as_chat:
                return self._render_plain(prompt, response, draft.step_ends)
        return self._render_chat(draft, template_arguments)

    def _render_plain(self, prompt: str, response: str, step_ends: Sequence[int] = ()) -> Rendered:
        if self.settings.steps_apart and step_ends and prompt and not prompt.endswith("\n"):
            prompt += "\n"
        body = prompt + response
        before = "" if body.startswith(self.settings.prefix) else self.settings.prefix
        after = "" if body.endswith(self.terminator) else self.terminator
        start = len(before) + len(prompt)
        ends = [start + end for end in step_ends]
        return Rendered(before + body + after, False, start if prompt else 0, ends, self.terminator)

    def _render_chat(self, draft: DraftText, arguments: dict[str, Any]) -> Rendered:
        prompt = chat.as_turns(draft.prompt, "user") if draft.prompt else []
        turns = prompt + chat.as_turns(draft.response, "assistant")
        text = self._apply(turns, arguments)
        omissions = self._template.omissions(turns, arguments, text, draft.response != [])
        start = 0
        if prompt and draft.response != []:
            asked = self._apply(prompt, arguments | _OPEN_REPLY)
            start = len(asked if text.startswith(asked) else common_start(asked, text))
        ending = self.marks.ending if text.endswith(self.marks.ending) else ""
        return Rendered(text, True, start, _step_ends_in_chat(draft, text), ending, omissions)

    def _apply(self, turns: chat.Messages, arguments: dict[str, Any] | None = None) -> str:
        return self._template.render(turns, arguments or {})

    @functools.cached_property
    def marks(self) -> TurnMarks:
        return TurnMarks.of(self._apply, self.tokenizer)

    def tokenize(self, rendered: Sequence[Rendered]) -> list[Tokenized]:
        """Tokenizes many texts at once, on every core."""
        apart = self.settings.steps_apart
        tokenized = {i: self._apart(r) for i, r in enumerate(rendered) if apart and r.step_ends}
        whole = [i for i in range(len(rendered)) if i not in tokenized]
        for templated in (False, True):
            chosen = [i for i in whole if rendered[i].templated == templated]
            texts = [rendered[i].text for i in chosen]
            encodings = _encodings(self.tokenizer, texts, add_special_tokens=not templated)
            for i, encoding in zip(chosen, encodings, strict=True):
                tokenized[i] = self.locate(rendered[i], encoding)
        return [tokenized[i] for i in range(len(rendered))]

    def locate(self, rendered: Rendered, encoding: Any) -> Tokenized:
        ids = np.array(encoding.ids, np.int32)
        first = 0 if rendered.templated else len(self._opening)
        stop = len(ids) - (0 if rendered.templated else len(self._closing))
        spans = _Spans(rendered.text, encoding, first, stop)
        start = spans.token_from(rendered.response_start) if rendered.response_start else 0
        last_tokens = {end: spans.last_token(end) for end in set(rendered.step_ends)}
        ends = [last_tokens[end] for end in rendered.step_ends]
        ending = spans.token_from(len(rendered.text) - len(rendered.ending))
        closing = len(ids) - (ending if rendered.ending else stop)
        if rendered.unfinished:
            ids, closing = ids[:stop], 0
        has_bos = bool(self._bos) and rendered.text.startswith(self._bos)
        if has_bos and not rendered.templated:  # The text brought its own.
            ids, start, ends = ids[1:], max(start - 1, 0), [end - 1 for end in ends]
        return Tokenized(ids, start, ends, max(first, int(has_bos)), closing)

    def _apart(self, rendered: Rendered) -> Tokenized:
        """In one piece, a full stop and the line break after it could be one token."""
        text, separator, ends = rendered.text, self.settings.step_separator, rendered.step_ends
        start, ending = rendered.response_start, max(len(text) - len(rendered.ending), *ends)
        separators = (end - len(separator) for end in ends if text.endswith(separator, 0, end))
        cuts = sorted({0, start, *separators, *ends, ending, len(text)})
        parts = [text[a:b] for a, b in itertools.pairwise(cuts)]
        pieces = [e.ids for e in _encodings(self.tokenizer, parts, add_special_tokens=False)]
        has_bos = text.startswith(self.tokenizer.bos_token or "\0")
        opening = [] if rendered.templated or has_bos else self._opening
        closing = [] if rendered.templated or rendered.unfinished else self._closing
        counts = itertools.accumulate(map(len, pieces), initial=len(opening))
        before = dict(zip(cuts, counts, strict=True))
        ids = np.array([*opening, *itertools.chain(*pieces), *closing], np.int32)
        return Tokenized(
            ids,
            before[start] if start else 0,
            [max(before[end] - 1, 0) for end in ends],
            max(len(opening), has_bos),
            len(ids) - before[ending],
        )

    def encode_documents(self, passages: Sequence[str]) -> list[Ints]:
        """Passages in the document tokenizer's ids, cut to length with their ending kept."""
        if not passages:
            return []
        closing = _added_ids(self.document_tokenizer)[1]
        limit = self.settings.max_document_length
        encodings = _encodings(self.document_tokenizer, passages, add_special_tokens=True)
        return [
            np.array(ids if len(ids) <= limit else ids[: limit - len(closing)] + closing, np.int32)
            for ids in (encoding.ids for encoding in encodings)
        ]

    def encode_rendered(self, text: str) -> Text:
        """Encodes a text that a client may have rendered already, adding only what it lacks."""
        with _refusing("text"):
            rendered = self._complete_chat(record.text(text)) or self._render_plain("", text)
        uncut = self.tokenize([rendered])
        (cut,) = truncate(uncut, self.settings.max_length, self.settings.truncate, True)
        if not len(cut.ids):
            raise UserError("An empty text cannot be scored.")
        return Text(cut.ids)

    def unended_chat(self, text: str) -> str | None:
        """A chat that the template rendered, without its ending; None for any other text."""
        bos, eos = self.tokenizer.bos_token, self.tokenizer.eos_token
        return self.marks.unended(text, bos or "", eos or "")

    def _complete_chat(self, text: str) -> Rendered | None:
        body, ending = self.unended_chat(text), self.marks.ending
        return None if body is None else Rendered(body + ending, True, ending=ending)

    def prompt_omissions(self, turns: chat.Messages, arguments: dict[str, Any]) -> Sequence[str]:
        return self._template.omissions(turns, arguments, "", has_reply=False)

    def encode_prompt(self, prompt: chat.Content, arguments: dict[str, Any] | None = None) -> Ints:
        return self.encode_open([self.render_prompt(prompt, arguments or {})])[0]

    def render_prompt(self, prompt: chat.Content, arguments: dict[str, Any]) -> Rendered:
        """The whole of a prompt, left open for a model to continue."""
        with _refusing("prompt"):
            if isinstance(prompt, str) and not self.settings.as_chat:
                prefix = self.settings.prefix
                return Rendered(prefix + record.text(prompt).removeprefix(prefix), False)
            turns = chat.messages(chat.as_turns(prompt, "user"))
            opening = {"add_generation_prompt": not arguments.get("continue_final_message")}
            return Rendered(self._apply(turns, arguments | opening), True)

    def encode_open(self, texts: Sequence[Rendered]) -> list[Ints]:
        """Without what the tokenizer puts after every text."""
        return [uncut.ids[: len(uncut.ids) - uncut.closing] for uncut in self.tokenize(texts)]


@contextlib.contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except record.BadValue as error:
        raise UserError(f"The {what} {error}.") from None
    except chat.TemplateRefusal as error:
        raise UserError(f"Cannot render the {what}: {error}.") from None


class _Spans:
    """Finds tokens by character, among those from `first` to `stop` that stand for text."""

    def __init__(self, text: str, encoding: Any, first: int, stop: int) -> None:
        self._text, self._span, self._first, self._stop = text, encoding.token_to_chars, first, stop

    def token_from(self, character: int) -> int:
        """The token that holds this character, or else the next one."""
        tokens = range(self._stop)
        return bisect.bisect_right(tokens, character, self._first, key=lambda i: self._span(i)[1])

    def last_token(self, character: int) -> int:
        """The last token of the text before this character.

        A token that only borrows its leading space from that text belongs to what follows.
        """
        tokens = range(self._stop)
        after = bisect.bisect_left(tokens, character, self._first, key=lambda i: self._start(i))
        if after <= self._first:
            return 0
        start, end = self._span(after - 1)
        borrows = end > character and not self._text[start:character].strip()
        return max(after - 1 - borrows, 0)

    def _start(self, token: int) -> int:
        start, end = self._span(token)
        return min(start, end - 1)  # Some tokenizers trim a token of spaces to an empty span.


def _step_ends_in_chat(draft: DraftText, text: str) -> list[int]:
    if not draft.step_ends:
        return []
    reply = chat.as_turns(draft.response, "assistant")[-1]["content"]
    body = reply.strip()  # Templates may trim a reply.
    if (found := text.rfind(body)) < 0:
        raise chat.TemplateRefusal("the chat template rewrites the reply, so its steps are lost")
    origin = found - (len(reply) - len(reply.lstrip()))
    kept = len(common_start(reply[found - origin :], text[found:]))
    return [min(origin + end, found + kept) for end in draft.step_ends]


def _encodings(tokenizer: Any, texts: Sequence[str], *, add_special_tokens: bool) -> list[Any]:
    if not texts:
        return []
    return tokenizer(
        list(texts),
        add_special_tokens=add_special_tokens,
        return_attention_mask=False,
        return_token_type_ids=False,
        verbose=False,
    ).encodings


def _added_ids(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after every text."""
    (encoding,) = _encodings(tokenizer, ["a"], add_special_tokens=True)
    own = [i for i, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    if not own:
        return encoding.ids, []
    return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]


def _describe(tokenizer: Any) -> dict[str, Any]:
    _added_ids(tokenizer)  # A plain call clears the padding and truncation that the last one set.
    return {
        "backend": hashlib.sha256(tokenizer.backend_tokenizer.to_str().encode()).hexdigest(),
        "template": tokenizer.chat_template,
        "special": tokenizer.special_tokens_map,
        "split_special": tokenizer.split_special_tokens,
    }
