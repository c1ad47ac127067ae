"""Turns a text's questions into branches, so that the text is rendered and tokenized only once.

The text is rendered with a marker as its question. Each question then takes the marker's place in
the ending, and only that ending is tokenized again.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxrm.data.example import Ints, QuestionBranch, Text
from jaxrm.data.prefixes import common_length
from jaxrm.data.question import Question
from jaxrm.data.record import brief
from jaxrm.data.tokenization.mode import QUESTION_MARKER
from jaxrm.data.tokenization.rendered import Rendered
from jaxrm.data.tokenization.template import TemplateRefusal
from jaxrm.data.tokenization.texts import Tokenization

_USUAL_ROOM = 256
_LEAST_TEXT = 16


class QuestionTooLong(TemplateRefusal):
    """A question leaves no room for the text that it is about."""


class Ending(NamedTuple):
    """This holds the tokens in which a question's ending differs from the marker's."""

    question: Question
    marker: Ints
    own: Ints
    options: Ints


class QuestionEndings:
    """This tokenizes the endings for the questions of one record, each distinct one once."""

    def __init__(self, tokenization: Tokenization) -> None:
        self._tokenization = tokenization
        self._ids: dict[str, Ints] = {}

    def of(self, text: Rendered, questions: Sequence[Question]) -> list[Ending]:
        """Return the endings of a text that ends with the marker, or raise `TemplateRefusal`."""
        before, found, after = text.ending.partition(QUESTION_MARKER)
        if not found:
            raise TemplateRefusal("the chat template does not print a question as it is written")
        labels, control_tokens = self._tokenization.labels, self._tokenization.control_tokens
        endings, options = [Rendered(text.ending, True)], []
        for question in questions:
            own_labels = labels.of(question)
            escaped: list[str] = []
            wording = question.wording([label.strip() for label in own_labels])
            wording = control_tokens.escape(wording, control_tokens.every, escaped)
            is_spaced = text.answer_has_space and labels.join_a_space(own_labels)
            space = " " if text.answer_has_space and not is_spaced else ""
            endings.append(Rendered(before + wording + after + space, True, escaped=bool(escaped)))
            options.append(labels.ids(own_labels, is_spaced))
        new = [ending for ending in endings if ending.text not in self._ids]
        for ending, tokenized in zip(new, self._tokenization.tokenize(new), strict=True):
            self._ids[ending.text] = tokenized.ids
        marker, *others = (self._ids[ending.text] for ending in endings)
        results = []
        for question, ids, own_options in zip(questions, others, options, strict=True):
            shared = common_length(marker, ids)
            results.append(Ending(question, marker[shared:], ids[shared:], own_options))
        return results


def with_questions(
    uncut: Sequence[Text],
    endings: Sequence[Sequence[Ending]],
    limit: int,
    cut_for: Callable[[int], list[Text]],
) -> tuple[list[Text], list[Text]]:
    """Return an example's texts as they are cut most, and the texts with their branches.

    Args:
        uncut: The texts, which end with the marker.
        endings: The endings of each text's questions.
        limit: The most tokens of a text together with one question.
        cut_for: A function that cuts the texts to leave room for so many tokens.
    """
    versions = functools.cache(cut_for)
    branched, most = [], 0
    for number, (text, own) in enumerate(zip(uncut, endings, strict=True)):
        rooms = [_room_for(ending, text, limit) for ending in own]
        cut = [versions(room)[number].ids for room in rooms]
        branched.append(_with_branches(versions(max(rooms))[number], own, cut))
        most = max(most, *rooms)
    return versions(most), branched


def _room_for(ending: Ending, text: Text, limit: int) -> int:
    """Return how far below `limit` a text must be cut for a question. It is 0 if the two fit.

    Rooms come in a few sizes, so that a question's text does not depend on the other questions,
    and most questions still share it.
    """
    needed = len(ending.own)
    if len(text.ids) - len(ending.marker) + needed <= limit:
        return 0
    rounded = max(1 << (needed - 1).bit_length(), min(_USUAL_ROOM, limit // 4))
    room = rounded if 2 * rounded <= limit else needed
    require_room(brief(ending.question.name), room + text.trailing, limit)
    return room


def require_room(name: str, tokens: int, limit: int) -> None:
    """Refuse a question of so many `tokens`, if a text that is cut for it keeps next to nothing."""
    if tokens + _LEAST_TEXT > limit:
        raise QuestionTooLong(
            f"{name} takes about {tokens:,} tokens to ask, and leaves no room for the text. Raise "
            f"--max-length from {limit:,}"
        )


def _with_branches(text: Text, endings: Sequence[Ending], versions: Sequence[Ints]) -> Text:
    """Give `text` a branch for each ending. `versions` has the text's ids as cut for each."""
    trunk = text.ids[: len(text.ids) - len(endings[0].marker)]
    branches = []
    for ending, ids in zip(endings, versions, strict=True):
        stop = len(ids) - len(ending.marker)
        if ids[stop:].tobytes() != ending.marker.tobytes():
            raise TemplateRefusal("the tokenizer joins a question to the text before it")
        shared = min(stop, len(trunk)) if ids is text.ids else common_length(trunk, ids[:stop])
        own = ending.own if shared == stop else np.concatenate([ids[shared:stop], ending.own])
        branches.append(QuestionBranch(ending.question, shared, own, ending.options))
    start = min(text.response_start, len(trunk) - 1)
    return dataclasses.replace(text, ids=trunk, response_start=start, questions=tuple(branches))
