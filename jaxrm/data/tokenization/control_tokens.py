"""Tokens that mark turns, and a way to keep them text where a message or a response spells one.

Such a spelling is disguised before the template sees it, as private characters of the same length,
so that no offset moves. The rendered text then goes to a copy of the tokenizer that knows control
tokens only by their disguises, with the two forms exchanged.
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

_PRIVATE_CHARACTERS = range(0xF0000, 0xFFFFE)


class ControlTokens:
    """The special tokens, and any other added token that the template puts `around` turns.

    Those in the `separator` end steps, so a response may spell them.
    """

    def __init__(self, tokenizer: Any, around: str, separator: str) -> None:
        self._tokenizer = tokenizer
        self._tokens = {
            number: token
            for number, token in tokenizer.added_tokens_decoder.items()
            if token.special or (token.content.strip() and token.content in around)
        }
        names = [token.content for token in self._tokens.values()]
        draw = random.SystemRandom()  # A policy must not be able to learn a disguise.
        self._disguises = {
            name: "".join(map(chr, draw.choices(_PRIVATE_CHARACTERS, k=len(name))))
            for name in names
        }
        self._spelling = _any_of(name for name in names if name not in separator)

    def disguise(self, value: Any) -> tuple[Any, int]:
        """Text or messages with their control tokens disguised, and how many those were."""
        if isinstance(value, str):
            return self._spelling.subn(lambda found: self._disguises[found[0]], value)
        if isinstance(value, Mapping):
            values, count = self.disguise(list(value.values()))
            return dict(zip(value, values, strict=True)), count
        if isinstance(value, list):
            each = [self.disguise(item) for item in value]
            return [item for item, _ in each], sum(count for _, count in each)
        return value, 0

    def encode(self, text: str, add_special_tokens: bool) -> tuple[Ints, tokenizers.Encoding]:
        """The ids of a text with disguises, and an encoding that has their offsets."""
        other, either = self._exchange
        text = either.sub(lambda found: other[found[0]], text)
        (encoding,) = self._copy.encode_batch([text], add_special_tokens=add_special_tokens)
        return self._original_ids[encoding.ids], encoding

    @functools.cached_property
    def _exchange(self) -> tuple[dict[str, str], re.Pattern[str]]:
        other = self._disguises | {disguise: name for name, disguise in self._disguises.items()}
        return other, _any_of(other)

    @functools.cached_property
    def _copy(self) -> tokenizers.Tokenizer:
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
                    self._disguises[token.content], **{flag: getattr(token, flag) for flag in flags}
                )
                for token in self._tokens.values()
            ]
        )
        return copy

    @functools.cached_property
    def _original_ids(self) -> Ints:
        ids = np.arange(max(self._copy.get_vocab().values()) + 1, dtype=np.int32)
        for number, token in self._tokens.items():
            ids[self._copy.token_to_id(self._disguises[token.content])] = number
        return ids


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
