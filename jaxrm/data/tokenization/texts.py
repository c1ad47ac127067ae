"""`Tokenization` turns texts into tokens and spans, for training, scoring, sampling and search."""

import bisect
import copy
import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrm.data import verdict_prompt
from jaxrm.data.config import REVISION
from jaxrm.data.example import NO_INTS, Ints, Text, Turn
from jaxrm.data.forms import Chat, Form, Ids, Plain, Templated, TextForm
from jaxrm.data.message import Message
from jaxrm.data.tokenization.branches import share_branch_prefixes, turn_tokens
from jaxrm.data.tokenization.chats import Chats
from jaxrm.data.tokenization.control_tokens import ControlTokens
from jaxrm.data.tokenization.endings import at_answer, at_eos
from jaxrm.data.tokenization.labels import OptionLabels
from jaxrm.data.tokenization.mode import QUESTION_MARKER, Counts, TokenizationMode
from jaxrm.data.tokenization.omissions import ignored_masks
from jaxrm.data.tokenization.rendered import Rendered
from jaxrm.data.tokenization.rewrites import rewritten
from jaxrm.data.tokenization.settings import TokenizationSettings
from jaxrm.data.tokenization.template import (
    PLAIN_TEMPLATE,
    Template,
    TemplateRefusal,
    TurnMarks,
    prints_date,
    today,
)
from jaxrm.errors import UserError

__all__ = ["Rendered", "Tokenization", "TokenizationSettings"]

_CHARACTERS_AT_ONCE = 100_000
"""The most characters in one call of a trained model's tokenizer. That takes hundreds of bytes for
each token, and a server's process never gives them back."""
_TRAINING = TokenizationMode()


class Tokenization:
    """This is the one object that says how a model's texts become tokens.

    It renders a text, tokenizes it in one piece, and finds its spans by character offsets.

    Args:
        tokenizer: A fast tokenizer of `transformers`.
        settings: What is saved with the model.
        document_tokenizer: The tokenizer of the document encoder, if the model has one.
        mode: What the tokens are for. By default, they are for training.
    """

    def __init__(
        self,
        tokenizer: Any,
        settings: TokenizationSettings,
        document_tokenizer: Any = None,
        mode: TokenizationMode = _TRAINING,
    ) -> None:
        if not tokenizer.is_fast:
            raise UserError(
                f"The tokenizer of {tokenizer.name_or_path} gives no character offsets. "
                "Use a model that has a tokenizer.json."
            )
        if settings.is_first_revision and getattr(tokenizer, "has_processors_template", False):
            tokenizer = copy.copy(tokenizer)
            tokenizer.chat_template = None
        if prints_date(tokenizer) and not settings.date:
            settings = dataclasses.replace(settings, date=today())
        self.tokenizer = tokenizer
        self.document_tokenizer = document_tokenizer
        self.settings = settings
        self.mode = mode
        self._opening, self._closing = _added_ids(tokenizer)
        self._bos = tokenizer.bos_token if tokenizer.bos_token_id in self._opening else ""
        self.terminator = self._terminator()
        """The text that is appended to a plain text."""
        template = Template(tokenizer, self.fallback_template, settings)
        question = mode.question if mode.ending == "reply_start" else None
        self.chats = Chats(template, question)
        self.labels = OptionLabels(tokenizer, mode.words)
        self._control_tokens: dict[str, ControlTokens] = {}
        self._shorter: dict[int, Tokenization] = {}

    def but(self, mode: TokenizationMode | None = None, **changes: Any) -> "Tokenization":
        """Return a copy with another `mode`, or with these changes to its settings."""
        settings = dataclasses.replace(self.settings, **changes)
        other = Tokenization(self.tokenizer, settings, self.document_tokenizer, mode or self.mode)
        if settings.revision == self.settings.revision:
            other._control_tokens = self._control_tokens  # Each holds a copy of the tokenizer.
        return other

    @functools.cached_property
    def for_questions(self) -> "Tokenization":
        """Return the tokenization for the texts that a judge is asked a record's questions about.

        They are chats, and end with a marker as their question. A causal LM that has not trained
        as a judge gets the settings of one.
        """
        mode = TokenizationMode(
            purpose="train" if self.mode.is_training else "score_text",
            ending="reply_start",
            question=QUESTION_MARKER,
            is_judge=True,
            words=self.mode.words,
        )
        changes: dict[str, Any] = {"as_chat": True, "space_before_answer": False}
        if self.mode.ending != "reply_start":
            changes["revision"] = REVISION
            changes |= {"truncate": "middle"} if self.mode.keeps_responses else {}
        return self.but(mode, **changes, keep_ending=True)

    def shorter_by(self, tokens: int) -> "Tokenization":
        """Return a copy whose `max_length` leaves room for so many more tokens."""
        if tokens not in self._shorter:
            self._shorter[tokens] = self.but(max_length=self.settings.max_length - tokens)
        return self._shorter[tokens]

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
        """Return the template that chats get if the tokenizer has none, and otherwise None."""
        if self.tokenizer.chat_template:
            return None
        return PLAIN_TEMPLATE.replace("add_bos", "true" if self._bos else "false")

    @functools.cached_property
    def fingerprint(self) -> str:
        """Return a hash that changes with anything that can change the tokens."""
        tokenizers = [self.tokenizer, self.document_tokenizer]
        parts = [dataclasses.asdict(self.settings), dataclasses.asdict(self.mode)]
        parts += [_describe(tokenizer) for tokenizer in tokenizers if tokenizer is not None]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    @property
    def marks(self) -> TurnMarks:
        return self.chats.template.marks

    @property
    def takes_rendered_prompts(self) -> bool:
        """Return whether a prompt that the chat template has rendered is taken for a chat.

        Without `as_chat`, a model that trained here may have learnt such prompts as plain text.
        """
        has_foreign_head = self.mode.from_elsewhere and self.mode.purpose != "predict_tokens"
        return self.settings.as_chat or has_foreign_head

    @property
    def control_tokens(self) -> ControlTokens:
        if (separator := self.settings.step_separator) not in self._control_tokens:
            tokens = ControlTokens(self.tokenizer, self.chats.template, separator)
            self._control_tokens[separator] = tokens
        return self._control_tokens[separator]

    def render(self, text: Form, counts: Counts | None = None) -> Rendered:
        """Return the string for a text, with its spans, or raise `TemplateRefusal`.

        What the example's metadata should say about the text is added to `counts`.
        """
        if isinstance(text, Ids):
            return Rendered("", True, given=_as_given(text))
        counts = Counts() if counts is None else counts
        question, has_escapes = self._question_for(text)
        text, is_escaped = rewritten(self, text, counts)
        is_escaped |= has_escapes
        rendered = self._render(text, question)
        omissions = list(rendered.omissions)
        if self.mode.is_training:
            omissions += ignored_masks(text, self.mode)
        if not (omissions or is_escaped):
            return rendered
        self.check_omissions(omissions)
        return dataclasses.replace(rendered, escaped=is_escaped, omissions=omissions)

    def check_omissions(self, omissions: Sequence[str]) -> None:
        """Raise `TemplateRefusal` for the first of these, unless the settings allow them."""
        if omissions and not self.settings.allow_omissions:
            flag = "--data.allow_omissions" if self.mode.is_training else "--allow-omissions"
            first = omissions[0][0].lower() + omissions[0][1:]
            if self.settings.is_first_revision and self.mode.is_training:
                first += (
                    ". --data.revision 2 adapts a chat to its template, which the model is new to"
                )
            raise TemplateRefusal(f"{first}. To go on all the same, pass {flag}")

    def _question_for(self, text: TextForm) -> tuple[str, bool]:
        """Return the verdict's question with a text's columns, and whether any has an escape."""
        if not (question := self.mode.question):
            return "", False
        found: list[str] = []
        columns = {}
        for name in verdict_prompt.columns_of(question):
            if not text.columns:
                raise TemplateRefusal(
                    f"the verdict's prompt names the column {name!r}, and this text has no record"
                )
            tokens = self.control_tokens
            columns[name] = tokens.escape(text.columns[name], tokens.every, found)
        return verdict_prompt.filled(question, columns), bool(found)

    def _render(self, text: TextForm, question: str) -> Rendered:
        if self.mode.ending == "reply_start":
            with_question = self._asking(text, question)
            keeps_space = self.settings.space_before_answer
            return (
                with_question
                if self.settings.is_first_revision
                else at_answer(with_question, keeps_space)
            )
        rendered = self._as_written(text)
        return at_eos(rendered, self.tokenizer.eos_token) if self.mode.ending == "eos" else rendered

    def _asking(self, text: TextForm, question: str) -> Rendered:
        """Render a text with the verdict's question as its ending, which truncation then keeps."""
        if isinstance(text, Plain) and self.settings.as_chat and not text.prompt:
            text = Chat([Message("user", text.response)], [])
        if isinstance(text, Chat):
            return self._as_written(
                dataclasses.replace(text, step_ends=(), finished=True), question
            )
        rendered = self._as_written(dataclasses.replace(text, step_ends=(), finished=False))
        body = rendered.text
        ending = question
        if isinstance(text, Templated):
            body, ending = self.chats.verdicts.after(text, body, question)
        elif ending[:1].strip() and body[-1:].strip():
            ending = "\n" + ending
        return dataclasses.replace(rendered, text=body + ending, ending=ending)

    def _as_written(self, text: TextForm, question: str = "") -> Rendered:
        """Render a text with its own ending. For a verdict's chat, that asks `question`."""
        if isinstance(text, Chat):
            has_spans = self.mode.turns != "none" and text.finished
            first = self.mode.first_turn(text) if has_spans else None
            return self.chats.render(text, first, self.mode.turns != "all", question)
        prompt = text.prompt
        before = ""
        if isinstance(text, Templated):
            ending = after = self.marks.ending
        else:
            is_apart = self.settings.steps_apart and text.step_ends
            if is_apart and self.settings.prompt_ends_line and prompt[-1:] not in "\n":
                prompt += "\n"
            body = prompt + text.response
            ending = self.terminator
            before = "" if body.startswith(self.settings.prefix) else self.settings.prefix
            after = "" if body.endswith(ending) else ending
        if not text.finished:
            ending = after = ""
        start = len(before + prompt)
        return Rendered(
            before + prompt + text.response + after,
            isinstance(text, Templated),
            start if prompt else 0,
            [start + end for end in text.step_ends],
            ending,
            text.finished,
        )

    def tokenize(self, texts: Sequence[Rendered]) -> list[Text]:
        """Tokenize many texts at once, on every core. The results have spans, but no labels yet."""
        results: dict[int, Text] = {}
        groups: dict[tuple[bool, bool, int], list[int]] = {}
        characters = 0
        for number, text in enumerate(texts):
            if text.given:
                results[number] = text.given
            elif self.settings.steps_apart and text.step_ends:
                results[number] = self._apart(text)
            else:
                characters += 0 if self.mode.is_training else len(text.text)
                group = text.templated, text.escaped, characters // _CHARACTERS_AT_ONCE
                groups.setdefault(group, []).append(number)
        for (templated, escaped, _), numbers in groups.items():
            encoded = self._encode([texts[n].text for n in numbers], not templated, escaped)
            for number, (ids, encoding) in zip(numbers, encoded, strict=True):
                results[number] = self._locate(texts[number], ids, encoding)
        return [results[number] for number in range(len(texts))]

    def encode_open(self, texts: Sequence[Rendered]) -> list[Ints]:
        """Return the ids of unfinished texts, for a model to continue."""
        return [text.ids for text in self.tokenize(texts)]

    def token_ends(self, text: Rendered, places: Sequence[int]) -> list[int]:
        """Move each offset on to the end of the token that holds the character before it."""
        ((ids, encoding),) = self._encode([text.text], False, text.escaped)
        offsets = _Offsets(text.text, encoding, 0, len(ids))
        return [offsets.end(min(offsets.token_from(place - 1), len(ids) - 1)) for place in places]

    def _encode(
        self, texts: Sequence[str], add_special_tokens: bool, escaped: bool
    ) -> list[tuple[Ints, Any]]:
        if escaped:
            return [self.control_tokens.encode(text, add_special_tokens) for text in texts]
        encodings = _encodings(self.tokenizer, texts, add_special_tokens=add_special_tokens)
        return [(np.array(encoding.ids, np.int32), encoding) for encoding in encodings]

    def _locate(self, rendered: Rendered, ids: Ints, encoding: Any) -> Text:
        """Return the `Text` for `ids`, with the spans of `rendered` converted to tokens."""
        first = 0 if rendered.templated else len(self._opening)
        stop = len(ids) - (0 if rendered.templated else len(self._closing))
        offsets = _Offsets(rendered.text, encoding, first, stop)
        start = offsets.token_from(rendered.response_start) if rendered.response_start else 0
        last_tokens = {end: offsets.last_token(end) for end in set(rendered.step_ends)}
        ends = [last_tokens[end] for end in rendered.step_ends]
        ending = offsets.token_from(len(rendered.text) - len(rendered.ending))
        closing = len(ids) - (ending if rendered.ending else stop)
        if not rendered.finished:
            ids, closing = ids[:stop], closing - (len(ids) - stop)
        has_bos = bool(self._bos) and rendered.text.startswith(self._bos)
        if has_bos and not rendered.templated:  # The text brought its own.
            ids = ids[1:]
            start = max(start - 1, 0)
            ends = [end - 1 for end in ends]
        turns = self._turns(rendered, ids, encoding) if rendered.turns else ()
        return Text(
            ids,
            start,
            step_ends=_ints(ends),
            turns=tuple(turns),
            leading=max(first, int(has_bos)),
            trailing=closing,
            greetings=rendered.greetings,
        )

    def _turns(self, rendered: Rendered, ids: Ints, encoding: Any) -> list[Turn]:
        def encode(text: str) -> tuple[Ints, Any]:
            return self._encode([text], False, rendered.escaped)[0]

        turns = turn_tokens(rendered, ids, encoding, encode)
        return list(turns) if self._trains_as_stored else share_branch_prefixes(turns)

    def length(self, text: Text) -> int:
        """Return the length that decides a cut. Branches don't, so `--turns` changes no score."""
        return text.longest_branch if self._trains_as_stored else len(text.ids)

    @property
    def _trains_as_stored(self) -> bool:
        """Return whether the tables must stay as stored runs of revision 1 have hashed them."""
        return self.settings.is_first_revision and self.mode.is_training

    def _apart(self, rendered: Rendered) -> Text:
        """Tokenize each step and separator separately, so that no token spans two of them."""
        text = rendered.text
        separator = self.settings.step_separator
        ends = rendered.step_ends
        start = rendered.response_start
        ending = max(len(text) - len(rendered.ending), *ends)
        separators = (end - len(separator) for end in ends if text.endswith(separator, 0, end))
        cuts = sorted({0, start, *separators, *ends, ending, len(text)})
        parts = [text[a:b] for a, b in itertools.pairwise(cuts)]
        pieces = [ids for ids, _ in self._encode(parts, False, rendered.escaped)]
        has_bos = text.startswith(self.tokenizer.bos_token or "\0")
        opening = [] if rendered.templated or has_bos else self._opening
        closing = [] if rendered.templated or not rendered.finished else self._closing
        counts = itertools.accumulate(map(len, pieces), initial=len(opening))
        before = dict(zip(cuts, counts, strict=True))
        ids = np.array([*opening, *itertools.chain(*pieces), *closing], np.int32)
        return Text(
            ids,
            before[start] if start else 0,
            step_ends=_ints([max(before[end] - 1, 0) for end in ends]),
            leading=max(len(opening), has_bos),
            trailing=len(ids) - before[ending],
        )

    def encode_documents(self, passages: Sequence[str]) -> list[Ints]:
        """Return passages in the document tokenizer's ids, cut to length with their ending kept."""
        if not passages:
            return []
        closing = _added_ids(self.document_tokenizer)[1]
        limit = self.settings.max_document_length
        encodings = _encodings(self.document_tokenizer, passages, add_special_tokens=True)
        return [
            np.array(ids if len(ids) <= limit else ids[: limit - len(closing)] + closing, np.int32)
            for ids in (encoding.ids for encoding in encodings)
        ]


def _ints(values: Sequence[int]) -> Ints:
    return np.array(values, np.int32) if values else NO_INTS


def _as_given(text: Ids) -> Text:
    """Return the `Text` for given ids, with a turn for each run of tokens that the model wrote."""
    ids = np.concatenate([text.prompt, text.response], dtype=np.int32)
    result = Text(ids, len(text.prompt), step_ends=_ints(text.step_ends))
    if text.written is not None and not text.written.all():
        changes = np.flatnonzero(np.diff(text.written, prepend=False, append=False))
        spans = (result.response_start + changes).reshape(-1, 2).tolist()
        result.turns = tuple(Turn(start, stop) for start, stop in spans) or (Turn(),)
    return result


class _Offsets:
    """This finds tokens by character, among those from `first` to `stop` that stand for text."""

    def __init__(self, text: str, encoding: Any, first: int, stop: int) -> None:
        self._text = text
        self._span = encoding.token_to_chars
        self._first = first
        self._stop = stop

    def token_from(self, character: int) -> int:
        """Return the token that holds this character, or else the next one."""
        tokens = range(self._stop)
        return bisect.bisect_right(tokens, character, self._first, key=lambda i: self._span(i)[1])

    def last_token(self, character: int) -> int:
        """Return the last token of the text before this character.

        A word that only borrows its leading space from that text belongs to what follows.
        """
        tokens = range(self._stop)
        after = bisect.bisect_left(tokens, character, self._first, key=lambda i: self.start(i))
        if after <= self._first:
            return 0
        start, end = self._span(after - 1)
        borrows = self._text[start:character].isspace() and bool(self._text[character:end].strip())
        return max(after - 1 - borrows, 0)

    def end(self, token: int) -> int:
        return self._span(token)[1]

    def start(self, token: int) -> int:
        start, end = self._span(token)
        return min(start, end - 1)  # Some tokenizers trim a token of spaces to an empty span.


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
    """Return the ids that the tokenizer puts before every text, and those that it puts after."""
    (encoding,) = _encodings(tokenizer, ["a"], add_special_tokens=True)
    of_text = [i for i, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    if not of_text:
        return encoding.ids, []
    return encoding.ids[: of_text[0]], encoding.ids[of_text[-1] + 1 :]


def _describe(tokenizer: Any) -> dict[str, Any]:
    _added_ids(tokenizer)  # A plain call clears the padding and truncation that the last one set.
    return {
        "backend": hashlib.sha256(tokenizer.backend_tokenizer.to_str().encode()).hexdigest(),
        "template": tokenizer.chat_template,
        "special": tokenizer.special_tokens_map,
        "split_special": tokenizer.split_special_tokens,
    }
