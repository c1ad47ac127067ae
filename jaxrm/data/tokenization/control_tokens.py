"""Control tokens mark turns. This module keeps them text where a message or a response has one.

Such a token is escaped before the template sees it, as private-use characters of the same length,
so that no offset moves. The rendered text then goes to a copy of the tokenizer that knows control
tokens only by their escapes, with the two forms exchanged.
"""

import functools
import json
import random
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tokenizers

from jaxrm.data.example import Ints
from jaxrm.data.message import Call, Message
from jaxrm.data.tokenization.template import Template

_PRIVATE_CHARACTERS = range(0xF0000, 0xFFFFE)


class ControlTokens:
    """These are the special tokens, and any other added token that the template puts around turns.

    Those in the `separator` end steps, so a response may hold them.
    """

    def __init__(self, tokenizer: Any, template: Template, separator: str) -> None:
        self._tokenizer = tokenizer
        marks = template.marks
        around = marks.around
        self._tokens = {
            number: token
            for number, token in tokenizer.added_tokens_decoder.items()
            if token.special or (token.content.strip() and token.content in around)
        }
        names = [token.content for token in self._tokens.values()]
        draw = random.SystemRandom()  # A policy must not be able to learn an escape.
        self._escapes = {
            name: "".join(map(chr, draw.choices(_PRIVATE_CHARACTERS, k=len(name))))
            for name in names
        }
        names = [name for name in names if name not in separator]
        turn_marks = around + marks.bos + marks.eos
        self.every = _any_of(names)
        self.of_template = _any_of(n for n in names if n in turn_marks or n in template.source)
        """The tokens that could pass for the template's own markup."""
        ends_turn = _any_of(n for n in names if n in turn_marks and n not in marks.channel).pattern
        next_channel = re.escape(marks.before_reply) if marks.channel else "(?!)"
        self.ending_a_reply = re.compile(rf"{next_channel}|(?:{ends_turn})(?!\s*\Z)")
        """The tokens by which a reply could start another's turn. A model writes the other marks
        itself, such as those of reasoning, of its next channel, and of the reply's end."""

    def escape(self, value: Any, tokens: re.Pattern[str], found: list[str]) -> Any:
        """Return a text, a message or data with `tokens` escaped, and add those to `found`."""

        def replace(match: re.Match[str]) -> str:
            if match[0] not in self._escapes:
                return match[0]
            found.append(match[0])
            return self._escapes[match[0]]

        def escaped(value: Any) -> Any:
            if isinstance(value, str):
                return tokens.sub(replace, value)
            if isinstance(value, Message):
                parts = ("role", "content", "reasoning", "calls", "call_id", "name", "others")
                return value.but(**{part: escaped(getattr(value, part)) for part in parts})
            if isinstance(value, Call):
                name, arguments, identity = escaped([value.name, value.arguments, value.id])
                return Call(name, arguments, identity, value.name_is_last)
            if isinstance(value, Mapping):
                return {escaped(key): escaped(item) for key, item in value.items()}
            return type(value)(map(escaped, value)) if type(value) in (list, tuple) else value

        if isinstance(value, Message) and not (value.calls or value.others):  # Most have no token.
            content = f"{value.role} {value.content} {value.reasoning} {value.call_id} {value.name}"
            if not tokens.search(content):
                return value
        return escaped(value)

    def unescape(self, text: str) -> str:
        """Return a text without its escapes, which differ from process to process."""
        names = {escape: name for name, escape in self._escapes.items()}
        return _any_of(names).sub(lambda match: names[match[0]], text)

    def encode(self, text: str, add_special_tokens: bool) -> tuple[Ints, tokenizers.Encoding]:
        """Return the ids of a text with escapes, and an encoding that has their offsets."""
        other, either = self._exchange
        text = either.sub(lambda match: other[match[0]], text)
        (encoding,) = self._copy.encode_batch([text], add_special_tokens=add_special_tokens)
        return self._original_ids[encoding.ids], encoding

    @functools.cached_property
    def _exchange(self) -> tuple[dict[str, str], re.Pattern[str]]:
        """Return a map between tokens and their escapes, both ways, and a pattern for either."""
        other = self._escapes | {escape: name for name, escape in self._escapes.items()}
        return other, _any_of(other)

    @functools.cached_property
    def _copy(self) -> tokenizers.Tokenizer:
        """Return a tokenizer that reads control tokens as text, and their escapes as tokens."""
        described = json.loads(self._tokenizer.backend_tokenizer.to_str())
        for token in described["added_tokens"]:
            token["special"] = token["id"] in self._tokens
        described |= {"padding": None, "truncation": None}
        copy = tokenizers.Tokenizer.from_str(json.dumps(described))
        copy.encode_special_tokens = True
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        copy.add_tokens(
            [
                tokenizers.AddedToken(
                    self._escapes[token.content], **{flag: getattr(token, flag) for flag in flags}
                )
                for token in self._tokens.values()
            ]
        )
        return copy

    @functools.cached_property
    def _original_ids(self) -> Ints:
        """Return the original tokenizer's id for each id of the copy."""
        ids = np.arange(max(self._copy.get_vocab().values()) + 1, dtype=np.int32)
        for number, token in self._tokens.items():
            ids[self._copy.token_to_id(self._escapes[token.content])] = number
        return ids


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
