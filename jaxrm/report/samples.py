"""The records that a report spells out, as the model saw them."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxrm.data.example import Text
from jaxrm.inference.evaluation.assessment import Assessment, Scored
from jaxrm.inference.evaluation.judgements import judge

SHOWN = 10
_TEXTS_SHOWN = 8

Decode = Callable[[list[int]], str]


class Piece(NamedTuple):
    text: str
    score: float | None = None
    """Of a step."""
    label: float | None = None


class Reply(NamedTuple):
    heading: str
    pieces: list[Piece]


class ShownRecord(NamedTuple):
    heading: str
    prompt: str
    replies: list[Reply]


def choose(assessment: Assessment, decode: Decode) -> tuple[list[ShownRecord], list[ShownRecord]]:
    """The surest mistakes; and of steps or turns also the first solutions, right or wrong."""
    scored, rows = assessment.scored, judge(assessment)
    errors = np.abs(rows.predicted - rows.observed)
    if assessment.is_graded and scored:  # Its labels may have any scale.
        errors = np.abs([item.scores[0] for item in scored] - rows.observed)
    order = np.argsort(-errors, kind="stable")
    worst = list(dict.fromkeys(rows.example[order][rows.hit[order] == 0].tolist()))[:SHOWN]
    others = (i for i, item in enumerate(scored) if (item.steps or item.turns) and i not in worst)
    return (
        [_sample(scored[i], decode) for i in worst],
        [_sample(scored[i], decode) for i in itertools.islice(others, SHOWN)],
    )


def of_both(a: Scored, b: Scored, decode: Decode) -> ShownRecord:
    """As the first model saw it, with the second's scores added."""
    sample, replies = _sample(a, decode), []
    for index, reply in enumerate(sample.replies):
        heading = f"{reply.heading} by A, {b.scores[index]:.3f} by B"
        if b.steps:
            heading += f", whose steps are {', '.join(f'{p:.2f}' for p in b.steps[index])}"
        replies.append(reply._replace(heading=heading))
    return sample._replace(replies=replies)


def _sample(item: Scored, decode: Decode) -> ShownRecord:
    texts = item.example.texts[:_TEXTS_SHOWN]
    start = min(text.response_start for text in texts)
    start = min([start, *(turn.start for text in texts for turn in text.turns if turn.stop)])
    replies = []
    for index, text in enumerate(texts):
        heading = f"score {item.scores[index]:.3f}"
        if item.turns and len(texts) == 1:
            heading = f"{_verdict(item, text)}, {heading}" if len(text.labels) else heading
            replies.append(Reply(heading, list(_turns(text, item.turns[index], start, decode))))
        elif item.steps:
            replies.append(Reply(heading, _steps(text, item.steps[index], start, decode)))
        else:
            whole = Piece(decode(text.ids[start:].tolist()))
            replies.append(Reply(f"{_verdict(item, text)}, {heading}", [whole]))
    heading = ", ".join(filter(None, (f"Record {item.example.record + 1}", item.subset)))
    return ShownRecord(heading, decode(texts[0].ids[:start].tolist()), replies)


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
    """Each of the model's turns, after what the others said since the last."""
    for turn, score in zip(text.written(), scores, strict=True):
        if turn.stop:
            chat = np.concatenate([text.ids[: turn.shared], turn.own]).tolist()
            if heard := chat[start : turn.start]:
                yield Piece(decode(heard))
            label = None if np.isnan(turn.label) else turn.label
            yield Piece(decode(chat[turn.start :]), float(score), label)
            start = turn.shared
