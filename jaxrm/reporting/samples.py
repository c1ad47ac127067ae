"""This module chooses the records that a report shows in full, as the model saw them."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxrm.data.example import Text
from jaxrm.data.prefixes import common_length, common_start
from jaxrm.inference.evaluation.assessment import Assessment, Scored
from jaxrm.inference.evaluation.judgements import judge
from jaxrm.inference.evaluation.questions import Graded
from jaxrm.inference.evaluation.summary import text_labels

SHOWN = 10
_TEXTS_SHOWN = 8
_SHORTEST_COPY = 8
"""The fewest characters that count as a repeat of text that the page has shown."""
_WORTH_FOLDING = 400
"""A common start with fewer characters stays in view."""

Decode = Callable[[list[int]], str]


class Piece(NamedTuple):
    """A piece is a stretch of a text, which may be a step or a turn with a score."""

    text: str
    score: float | None = None
    """The score, if the piece is a step or a turn."""
    label: float | None = None


class Reply(NamedTuple):
    """This is one of a record's texts, as the page shows it."""

    heading: str
    pieces: list[Piece]


class ShownRecord(NamedTuple):
    """This is a record, as the page shows it."""

    heading: str
    preamble: list[Piece]
    """The start that other tasks have too, such as a system prompt. It is folded away."""
    prompt: str
    shared: list[Piece]
    """What the replies have in common after the prompt. It is folded away."""
    replies: list[Reply]


class Samples:
    """This chooses among a model's scored records, and decodes them for the page."""

    def __init__(self, assessment: Assessment, decode: Decode) -> None:
        self._assessment = assessment
        self._scored = assessment.scored
        self._decode = decode

    def choose(self) -> tuple[list[ShownRecord], list[ShownRecord]]:
        """Return the surest mistakes, and the first other records that have steps or turns."""
        scored, rows = self._scored, judge(self._assessment)
        errors = np.abs(rows.predicted - rows.observed)
        if self._assessment.is_graded and scored:  # Its labels may have any scale.
            errors = np.abs([item.scores[0] for item in scored] - rows.observed)
        order = np.argsort(-errors, kind="stable")
        worst = list(dict.fromkeys(rows.example[order][rows.hit[order] == 0].tolist()))[:SHOWN]
        others = (x for i, x in enumerate(scored) if (x.steps or x.turns) and i not in worst)
        return (
            [self._mistake(scored[i]) for i in worst],
            [self._shown(item, self._replies(item)) for item in itertools.islice(others, SHOWN)],
        )

    def of_both(self, a: Scored, b: Scored) -> ShownRecord:
        """Return a record as the first model saw it, with the second's scores added."""
        replies = []
        for index, reply in zip(self._shown_texts(a), self._replies(a), strict=True):
            heading = f"{reply.heading} by A, {b.scores[index]:.3f} by B"
            if b.steps:
                heading += f", whose steps are {', '.join(f'{p:.2f}' for p in b.steps[index])}"
            replies.append(reply._replace(heading=heading))
        return self._shown(a, replies)

    def _mistake(self, item: Scored) -> ShownRecord:
        """Return a record to show. An agent's run is shown beside another trial of its task."""
        replies = self._replies(item)
        if rival := self._rival(item):
            (reply,) = self._replies(rival)
            heading = f"Another trial, record {rival.example.record + 1}: {reply.heading}"
            replies.append(reply._replace(heading=heading))
        return self._shown(item, replies)

    def _rival(self, item: Scored) -> Scored | None:
        """Return the trial with another outcome against which the model does worst."""
        examples = self._assessment.examples
        if item.answers or len(item.scores) > 1 or not (examples.has_runs or examples.has_tasks):
            return None
        key, label = item.example.prompt_key, text_labels(item)[0]
        trials = (x for x in self._scored if x.example.prompt_key == key and len(x.scores) == 1)
        sides = [(np.sign(label - text_labels(trial)[0]), trial) for trial in trials]
        rivals = [(side * trial.scores[0], trial) for side, trial in sides if abs(side) == 1]
        return max(rivals, key=lambda rival: rival[0])[1] if rivals else None

    def _shown_texts(self, item: Scored) -> Sequence[int]:
        """Return the indices of the first texts, or of the questions that were answered worst."""
        if self._assessment.examples.kind != "questions":
            return range(min(len(item.example.texts), _TEXTS_SHOWN))
        errors = [-Graded.of(answer, 1).brier for answer in item.answers]
        return np.argsort(errors, kind="stable")[:_TEXTS_SHOWN].tolist()

    def _replies(self, item: Scored) -> list[Reply]:
        """Return each text whole. Its first piece is its prompt, which may be empty."""
        indices, every = self._shown_texts(item), item.example.texts
        if has_questions := self._assessment.examples.kind == "questions":
            every = tuple(one for text in every for one in text.with_each_question())
        texts = [every[index] for index in indices]
        decode = self._decode
        replies = []
        start = min(text.response_start for text in texts)
        start = min([start, *(turn.start for text in texts for turn in text.turns if turn.stop)])
        for index, text in zip(indices, texts, strict=True):
            heading = f"score {item.scores[index]:.3f}"
            if item.turns and len(texts) == 1:
                heading = f"{_verdict(item, text)}, {heading}" if len(text.labels) else heading
                pieces = list(_turns(text, item.turns[index], start, decode))
            elif item.steps:
                pieces = _steps(text, item.steps[index], start, decode)
            else:
                label = _level(text) if has_questions else _verdict(item, text)
                heading = f"{label}, {heading}"
                pieces = [Piece(decode(text.ids[start:].tolist()))]
            replies.append(Reply(heading, [Piece(decode(text.ids[:start].tolist())), *pieces]))
        return replies

    def _shown(self, item: Scored, replies: list[Reply]) -> ShownRecord:
        """Return the record with its task in view, and its replies from where they differ."""
        task = (item.example.metadata or {}).get("task")
        names = f"Record {item.example.record + 1}", "" if task is None else f"task {task}"
        heading = ", ".join(filter(None, (*names, item.subset)))
        texts = [reply.pieces for reply in replies]
        preamble_length = _common_part([*texts, [Piece(self._preamble(item))]])
        preamble, texts = _split_at(
            texts, preamble_length if preamble_length >= _WORTH_FOLDING else 0
        )
        prompt = ""
        shared: list[Piece] = []
        if len({pieces[0] for pieces in texts}) == 1 and texts[0][0].score is None:
            prompt, texts = texts[0][0].text, [pieces[1:] for pieces in texts]
        common = _common_part(texts) if len(texts) > 1 else 0
        if common >= _WORTH_FOLDING:
            shared, texts = _split_at(texts, common)
            if not prompt:  # Or the task would be out of view.
                prompt = shared.pop(0).text
        replies = [reply._replace(pieces=rest) for reply, rest in zip(replies, texts, strict=True)]
        return ShownRecord(heading, preamble, prompt, shared, replies)

    def _preamble(self, item: Scored) -> str:
        """Return the longest start that the record's prompt has in common with another task's."""
        text, key = item.example.texts[0], item.example.prompt_key
        others = (x.example.texts[0].ids for x in self._scored if x.example.prompt_key != key)
        start = min([text.response_start, *(turn.start for turn in text.turns if turn.stop)])
        prompt = text.ids[:start] if start else text.ids
        length = max((common_length(prompt, ids) for ids in others), default=0)
        return self._decode(prompt[: min(length, len(prompt) - 1)].tolist())


def _common_part(texts: Sequence[Sequence[Piece]]) -> int:
    """Return how many characters the texts start with alike, in whole lines and scored pieces."""
    common = common_start(*("".join(piece.text for piece in pieces) for pieces in texts))
    length = 0
    for pieces in itertools.zip_longest(*texts, fillvalue=Piece("")):
        text = pieces[0].text
        if len({piece.text for piece in pieces}) > 1:
            is_scored = any(piece.score is not None for piece in pieces)
            return length + (0 if is_scored else common[length:][: len(text)].rfind("\n") + 1)
        length += len(text)
    return length


def _split_at(
    texts: Sequence[Sequence[Piece]], length: int
) -> tuple[list[Piece], list[list[Piece]]]:
    """Return the pieces of the texts' first `length` characters, and the rest of each."""

    def split(pieces: Sequence[Piece]) -> tuple[list[Piece], list[Piece]]:
        before, after = [], []
        left = length
        for piece in pieces:
            head, tail = piece.text[:left], piece.text[left:]
            if head:
                before.append(piece._replace(text=head))
            if tail or not head:
                after.append(piece._replace(text=tail))
            left -= len(head)
        return before, after

    parts = list(map(split, texts))
    return parts[0][0], [after for _, after in parts]


def _level(text: Text) -> str:
    """Return a question's label as its score is given: as the mean index of an option."""
    return f"label {text.labels @ np.arange(len(text.labels)):.3g}"


def _verdict(item: Scored, text: Text) -> str:
    example = item.example
    if len(example.texts) == 1:
        return f"label {text.labels[0]:.3g}"
    if len(example.texts) > 2:
        return f"rank {text.rank + 1}"
    side = "rejected" if text.rank else "chosen"
    return side if example.preference == 1 else f"{side} (preference {example.preference:.3g})"


def _steps(text: Text, scores: np.ndarray, start: int, decode: Decode) -> list[Piece]:
    spans = itertools.pairwise([start, *(text.step_ends + 1)])
    labels = np.ma.array(text.step_labels, mask=~text.step_labels_known).tolist()
    return [
        Piece(decode(text.ids[begin:end].tolist()), float(score), label)
        for (begin, end), score, label in zip(spans, scores, labels, strict=True)
    ]


def _turns(text: Text, scores: np.ndarray, start: int, decode: Decode) -> Iterator[Piece]:
    """Yield each of the model's turns, after the messages that came since its last turn."""
    before = text.ids[:start]
    for turn, score in zip(text.written(), scores, strict=True):
        if turn.stop:
            chat = np.concatenate([text.ids[: turn.shared], turn.own])
            start = common_length(before, chat[: turn.start])
            shown, between = (
                decode(ids.tolist()) for ids in (before[start:], chat[start : turn.start])
            )
            if between := _without_copy(between, shown):
                yield Piece(between)
            label = None if np.isnan(turn.label) else turn.label
            yield Piece(decode(chat[turn.start :].tolist()), float(score), label)
            before = chat


def _without_copy(between: str, shown: str) -> str:
    """Return `between` without its start that repeats `shown`, which the page has shown.

    A template may rewrite turns once they are in the past, as by dropping their reasoning.
    """
    least = 1
    while True:
        ends = range(1, min(len(between), len(shown)) + 1)
        length = bisect.bisect_left(ends, True, key=lambda end: between[:end] not in shown)
        if length < least:
            return between
        between, shown = between[length:], shown.partition(between[:length])[2]
        least = _SHORTEST_COPY
