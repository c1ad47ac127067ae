"""The one way from text to tokens and spans, for training, scoring, sampling and search."""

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

from jaxrm.data.example import NO_INTS, Ints, Turn
from jaxrm.data.forms import Chat, Form, Ids, Plain, Templated, Words
from jaxrm.data.message import Message
from jaxrm.data.tokenization import mode as modes
from jaxrm.data.tokenization.branches import sharing_limbs, turn_tokens
from jaxrm.data.tokenization.chats import Chats
from jaxrm.data.tokenization.clipping import clip
from jaxrm.data.tokenization.control_tokens import ControlTokens
from jaxrm.data.tokenization.endings import at_answer, at_eos
from jaxrm.data.tokenization.mode import SPACED_ANSWERS, Noticed, TokenizationMode
from jaxrm.data.tokenization.rendered import Rendered, Tokenized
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
"""For a trained model. A tokenizer takes hundreds of bytes for each token, and a process that
serves keeps them."""
_TRAINING = TokenizationMode()


class Tokenization:
    """Renders a text, tokenizes it in one piece, and finds its spans by character offsets."""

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
        self.tokenizer, self.document_tokenizer = tokenizer, document_tokenizer
        self.settings, self.mode = settings, mode
        self._opening, self._closing = _added_ids(tokenizer)
        self._bos = tokenizer.bos_token if tokenizer.bos_token_id in self._opening else ""
        self.terminator = self._terminator()
        """The text that is appended to a plain text."""
        adapts = not settings.is_first_revision
        template = Template(tokenizer, self.fallback_template, settings.date, adapts)
        question = mode.question if mode.ending == "reply_start" else None
        self.chats = Chats(template, settings.replies, question)
        self._control_tokens: dict[str, ControlTokens] = {}

    def but(self, mode: TokenizationMode | None = None, **changes: Any) -> "Tokenization":
        settings = dataclasses.replace(self.settings, **changes)
        other = Tokenization(self.tokenizer, settings, self.document_tokenizer, mode or self.mode)
        if settings.revision == self.settings.revision:
            other._control_tokens = self._control_tokens  # Each holds a copy of the tokenizer.
        return other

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
        return PLAIN_TEMPLATE.replace("add_bos", "true" if self._bos else "false")

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with anything that can change the tokens."""
        tokenizers = [self.tokenizer, self.document_tokenizer]
        parts = [dataclasses.asdict(self.settings), dataclasses.asdict(self.mode)]
        parts += [_describe(tokenizer) for tokenizer in tokenizers if tokenizer is not None]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    @property
    def marks(self) -> TurnMarks:
        return self.chats.template.marks

    @property
    def control_tokens(self) -> ControlTokens:
        if (separator := self.settings.step_separator) not in self._control_tokens:
            tokens = ControlTokens(self.tokenizer, self.chats.template, separator)
            self._control_tokens[separator] = tokens
        return self._control_tokens[separator]

    def render(self, text: Form, noticed: Noticed | None = None) -> Rendered:
        """Raises `TemplateRefusal`. What a record's remarks should say is counted in `noticed`."""
        if isinstance(text, Ids):
            return Rendered("", True, given=_as_given(text))
        mode, noticed = self.mode, Noticed() if noticed is None else noticed
        if isinstance(text, Chat) and mode.ending == "last_turn":
            text = _through_last_reply(text)
        if not mode.is_training and mode.read_at != "response":
            text = modes.parted(text, self.marks)
            if isinstance(text, Plain) and text.prompt and self.marks.before_reply:
                # Training takes such a prompt as plain text, and the model may have learnt so.
                noticed["rendered_prompts"] += bool(self.marks.unended(text.prompt + text.response))
        noticed["plain_texts"] += mode.expects_chats and isinstance(text, Plain)
        text, is_disguised = self._without_forgeries(text, noticed)
        if mode.read_at == "steps" and not text.step_ends:
            text = modes.in_steps(text, self.settings, mode, self.terminator, noticed)
        rendered = self._render(text)
        noticed[SPACED_ANSWERS] += rendered.answer_has_space
        omissions = [*rendered.omissions, *(modes.unheeded(text, mode) if mode.is_training else ())]
        if not (omissions or is_disguised):
            return rendered
        self.check_omissions(omissions)
        return dataclasses.replace(rendered, disguised=is_disguised, omissions=omissions)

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

    def _without_forgeries(self, text: Words, noticed: Noticed) -> tuple[Words, bool]:
        """Return the text with the control tokens disguised that must stay text, and if any are."""
        mode, ending = self.settings.special_tokens, self.terminator or self.marks.eos
        # A client that renders a chat itself may have its tools' turns in the response.
        is_parsed = self.settings.is_first_revision or not isinstance(text, Chat)
        is_parsed = mode == "parse" or (mode == "auto" and is_parsed)
        if not self.mode.is_training:
            _, spelt = modes.disguised(text, self.control_tokens, "text", ending)
            noticed["control_tokens"] += spelt
            if not spelt:
                return text, False
        elif is_parsed:
            return text, False
        disguised, count = modes.disguised(text, self.control_tokens, mode, ending)
        noticed["forged_turns"] += is_parsed and bool(count)
        return (text, False) if is_parsed else (disguised, bool(count))

    def _render(self, text: Words) -> Rendered:
        if self.mode.ending == "reply_start":
            asked, keeps_space = self._asking(text), self.settings.space_before_answer
            return asked if self.settings.is_first_revision else at_answer(asked, keeps_space)
        rendered = self._as_written(text)
        return at_eos(rendered, self.tokenizer.eos_token) if self.mode.ending == "eos" else rendered

    def _asking(self, text: Words) -> Rendered:
        """With the question for its ending, which truncation then keeps."""
        if isinstance(text, Plain) and self.settings.as_chat and not text.prompt:
            text = Chat([Message("user", text.response)], [])
        if isinstance(text, Chat):
            return self._as_written(dataclasses.replace(text, step_ends=(), finished=True))
        rendered = self._as_written(dataclasses.replace(text, step_ends=(), finished=False))
        body, ending = rendered.text, self.mode.question
        if isinstance(text, Templated):
            body, ending = self.chats.verdicts.after(text, body)
        elif ending[:1].strip() and body[-1:].strip():
            ending = "\n" + ending
        return dataclasses.replace(rendered, text=body + ending, ending=ending)

    def _as_written(self, text: Words) -> Rendered:
        if isinstance(text, Chat):
            has_spans = self.mode.turns != "none" and text.finished
            first = self.mode.first_turn(text) if has_spans else None
            return self.chats.render(text, first, masks=self.mode.turns != "all")
        prompt, before = text.prompt, ""
        if isinstance(text, Templated):
            ending = after = self.marks.ending
        else:
            is_apart = self.settings.steps_apart and text.step_ends
            if is_apart and self.settings.prompt_ends_line and prompt[-1:] not in "\n":
                prompt += "\n"
            body, ending = prompt + text.response, self.terminator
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

    def clip(self, texts: Sequence[Rendered], keeps_responses: bool) -> list[Rendered]:
        """An example's texts, without what truncation is sure to cut from very long ones."""

        def count(text: Rendered, start: int, stop: int) -> int:
            part = Rendered(text.text[start:stop], True, disguised=text.disguised)
            return len(self.tokenize([part])[0].ids)

        return clip(texts, self.settings.max_length, self.settings.truncate, count, keeps_responses)

    def tokenize(self, texts: Sequence[Rendered]) -> list[Tokenized]:
        """Many at once, on every core."""
        found: dict[int, Tokenized] = {}
        together: dict[tuple[bool, bool, int], list[int]] = {}
        characters = 0
        for number, text in enumerate(texts):
            if text.given:
                found[number] = text.given
            elif self.settings.steps_apart and text.step_ends:
                found[number] = self._apart(text)
            else:
                characters += 0 if self.mode.is_training else len(text.text)
                alike = text.templated, text.disguised, characters // _CHARACTERS_AT_ONCE
                together.setdefault(alike, []).append(number)
        for (templated, disguised, _), numbers in together.items():
            encoded = self._encode([texts[n].text for n in numbers], not templated, disguised)
            for number, (ids, encoding) in zip(numbers, encoded, strict=True):
                found[number] = self._locate(texts[number], ids, encoding)
        return [found[number] for number in range(len(texts))]

    def encode_open(self, texts: Sequence[Rendered]) -> list[Ints]:
        """The ids of unfinished texts, for a model to continue."""
        return [found.ids for found in self.tokenize(texts)]

    def token_ends(self, text: Rendered, places: Sequence[int]) -> list[int]:
        """Each place, moved on to the end of the token that holds the character before it."""
        ((ids, encoding),) = self._encode([text.text], False, text.disguised)
        offsets = _Offsets(text.text, encoding, 0, len(ids))
        return [offsets.end(min(offsets.token_from(place - 1), len(ids) - 1)) for place in places]

    def _encode(
        self, texts: Sequence[str], add_special_tokens: bool, disguised: bool
    ) -> list[tuple[Ints, Any]]:
        if disguised:
            return [self.control_tokens.encode(text, add_special_tokens) for text in texts]
        encodings = _encodings(self.tokenizer, texts, add_special_tokens=add_special_tokens)
        return [(np.array(encoding.ids, np.int32), encoding) for encoding in encodings]

    def _locate(self, rendered: Rendered, ids: Ints, encoding: Any) -> Tokenized:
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
            ids, start, ends = ids[1:], max(start - 1, 0), [end - 1 for end in ends]
        turns = self._turns(rendered, ids, encoding) if rendered.turns else ()
        opening = max(first, int(has_bos))
        return Tokenized(ids, start, ends, opening, closing, turns, greetings=rendered.greetings)

    def _turns(self, rendered: Rendered, ids: Ints, encoding: Any) -> list[Turn]:
        def encode(text: str) -> tuple[Ints, Any]:
            return self._encode([text], False, rendered.disguised)[0]

        turns = turn_tokens(rendered, ids, encoding, encode)
        return list(turns) if self._trains_as_stored else sharing_limbs(turns)

    def length(self, text: Tokenized) -> int:
        """Return the length that decides a cut. Branches don't, so `--turns` changes no score."""
        return text.longest if self._trains_as_stored else len(text.ids)

    @property
    def _trains_as_stored(self) -> bool:
        """A run of revision 1 knows its data by a hash of the tables, so those must not change."""
        return self.settings.is_first_revision and self.mode.is_training

    def _apart(self, rendered: Rendered) -> Tokenized:
        """In one piece, a full stop and the line break after it could be one token."""
        text, separator, ends = rendered.text, self.settings.step_separator, rendered.step_ends
        start, ending = rendered.response_start, max(len(text) - len(rendered.ending), *ends)
        separators = (end - len(separator) for end in ends if text.endswith(separator, 0, end))
        cuts = sorted({0, start, *separators, *ends, ending, len(text)})
        parts = [text[a:b] for a, b in itertools.pairwise(cuts)]
        pieces = [ids for ids, _ in self._encode(parts, False, rendered.disguised)]
        has_bos = text.startswith(self.tokenizer.bos_token or "\0")
        opening = [] if rendered.templated or has_bos else self._opening
        closing = [] if rendered.templated or not rendered.finished else self._closing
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


def _as_given(text: Ids) -> Tokenized:
    ids, start = np.concatenate([text.prompt, text.response], dtype=np.int32), len(text.prompt)
    if text.written is None or text.written.all():
        return Tokenized(ids, start, text.step_ends)
    edges = start + np.flatnonzero(np.diff(text.written, prepend=False, append=False))
    turns = [Turn(first, stop, NO_INTS) for first, stop in edges.reshape(-1, 2).tolist()]
    return Tokenized(ids, start, text.step_ends, turns=turns or [Turn()])


def _through_last_reply(text: Chat) -> Chat:
    """Without the turns of users and tools that follow the assistant's last."""
    messages = text.messages
    replies = [number for number, turn in enumerate(messages) if turn.role == "assistant"]
    if not replies or replies[-1] == len(messages) - 1:
        return text
    start = min(len(text.prompt), replies[-1])
    own = len(text.prompt) if text.first_own is None else text.first_own
    response = messages[start : replies[-1] + 1]
    return dataclasses.replace(text, prompt=messages[:start], response=response, first_own=own)


class _Offsets:
    """Finds tokens by character, among those from `first` to `stop` that stand for text."""

    def __init__(self, text: str, encoding: Any, first: int, stop: int) -> None:
        self._text, self._span, self._first, self._stop = text, encoding.token_to_chars, first, stop

    def token_from(self, character: int) -> int:
        """The token that holds this character, or else the next one."""
        tokens = range(self._stop)
        return bisect.bisect_right(tokens, character, self._first, key=lambda i: self._span(i)[1])

    def last_token(self, character: int) -> int:
        """The last token of the text before this character.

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
