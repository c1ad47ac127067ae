"""A judge answers with one token, which is the label of an option. This module finds those."""

import functools
import itertools
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrm.data.example import Ints
from jaxrm.data.question import USUAL_WORDS, Question
from jaxrm.data.tokenization.template import TemplateRefusal
from jaxrm.errors import UserError

_OTHER_WORDS = (("no", "yes"), ("N", "Y"))


class OptionLabels:
    """This labels options for one tokenizer: with two words, with letters, or with digits.

    Args:
        tokenizer: A tokenizer of `transformers`.
        words: The words for no and yes. By default they are the first usual ones that are tokens.
    """

    def __init__(self, tokenizer: Any, words: Sequence[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._words = tuple(words)
        self.ids = functools.cache(self._ids)
        """Return the ids of some labels, at a line's start or, if `spaced`, after a word."""
        self.join_a_space = functools.cache(functools.partial(joins_space, tokenizer))

    @functools.cached_property
    def words(self) -> tuple[str, ...]:
        usable = (pair for pair in (USUAL_WORDS, *_OTHER_WORDS) if all(map(self._is_token, pair)))
        return self._words or next(usable, USUAL_WORDS)

    def of(self, question: Question) -> tuple[str, ...]:
        """Return a label for each of a question's options, or raise `TemplateRefusal`."""
        count = question.option_count
        if question.type == "score":
            return tuple(string.digits[:count])
        if question.type not in ("choice", "pair"):
            return self.words
        labels = string.ascii_uppercase if count <= 26 else self._pairs_of_letters
        if count > len(labels):
            raise TemplateRefusal(
                f"the question {question.name!r:.60} has {count} options, and this model's "
                f"tokenizer has labels for {max(len(labels), 26)}"
            )
        return tuple(labels[:count])

    @functools.cached_property
    def _pairs_of_letters(self) -> list[str]:
        pairs = map("".join, itertools.product(string.ascii_uppercase, repeat=2))
        return list(filter(self._is_token, pairs))

    def _is_token(self, word: str) -> bool:
        return len(_in_place(self._tokenizer, word, spaced=False)) == 1

    def _ids(self, labels: tuple[str, ...], spaced: bool) -> Ints:
        return np.array(label_ids(self._tokenizer, labels, "A judge's labels", spaced), np.int32)


def verdict_ids(tokenizer: Any, words: Sequence[str], flag: str) -> list[int]:
    """Return the ids of the two words that the user has given with `flag`."""
    if isinstance(words, str) or len(words) != 2:
        raise UserError(f"{flag} takes two words, such as No Yes, not {words!r}.")
    return label_ids(tokenizer, words, flag, spaced=False)


def needs_own_space(tokenizer: Any, words: Sequence[str], flag: str) -> bool:
    """Check a verdict's words, if there are any, and return whether no space can join them."""
    words = words or OptionLabels(tokenizer).words
    verdict_ids(tokenizer, words, flag)
    return not joins_space(tokenizer, words)


def label_ids(tokenizer: Any, words: Sequence[str], title: str, spaced: bool) -> list[int]:
    """Return each word's one id, at a line's start or, if `spaced`, after a word."""
    spaced = spaced and joins_space(tokenizer, words)
    word_of: dict[int, str] = {}
    for word in words:
        ids = _in_place(tokenizer, word, spaced)
        if len(ids) != 1:  # It may be a token only with a space, or only without.
            ids = tokenizer.encode(word, add_special_tokens=False)
        if len(ids) != 1 or (ids == [tokenizer.unk_token_id] and word != tokenizer.unk_token):
            pieces = [tokenizer.decode([token]) for token in ids]
            raise UserError(f"{title}: {word!r} should be one token, and is {pieces}.")
        if ids[0] in word_of:
            raise UserError(f"{title}: {word_of[ids[0]]!r} and {word!r} are the same token.")
        word_of[ids[0]] = word
    return list(word_of)


def joins_space(tokenizer: Any, words: Sequence[str]) -> bool:
    """Return whether each word is one token together with a space before it."""
    return all(len(_in_place(tokenizer, word, True)) == 1 for word in words)


def _in_place(tokenizer: Any, word: str, spaced: bool) -> list[int]:
    """Tokenize a word after other text, since some tokenizers put a space before a first word."""
    if spaced or word.startswith(" "):
        context, word = "a", f" {word.lstrip(' ')}"
    else:
        context = "a\n"
    context_ids = tokenizer.encode(context, add_special_tokens=False)
    ids = tokenizer.encode(context + word, add_special_tokens=False)
    return ids[len(context_ids) :] if ids[: len(context_ids)] == context_ids else []
