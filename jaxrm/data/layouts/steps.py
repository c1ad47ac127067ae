"""These are the layouts of solutions in steps."""

import contextlib
import re
from typing import Any

from jaxrm.data.draft import Draft
from jaxrm.data.forms import Label
from jaxrm.data.layouts.base import (
    PROMPTS_OR_CHATS,
    BuiltinLayout,
    ReadOptions,
    always,
    each,
    has_prompt,
    one_each,
    prompt_of,
    stepped,
)
from jaxrm.data.layouts.context import PROMPTS
from jaxrm.data.layouts.rankings import has_rated_completions
from jaxrm.data.record import (
    BadRecord,
    BadValue,
    Record,
    integer,
    list_of,
    or_none,
    probability,
    text,
    unpacked,
)

# A prompt and a list of steps: with a label for each (TRL), or with none, to be scored.

_STEPS = ("completions", "steps")
_LABELS = ("labels", "step_labels")


def _read_stepwise(record: Record, options: ReadOptions) -> list[Draft]:
    steps = record.get(record.first_of(_STEPS) or _STEPS[0], list_of(text))
    name = record.first_of(_LABELS) or _LABELS[0]
    unknown: list[Label] = [None] * len(steps)
    labels = options.label(record, name, list_of(or_none(probability))) or unknown
    if options.scoring and len(labels) != len(steps):
        labels = unknown
    one_each(record, name, labels, len(steps), "steps")
    solution = stepped(prompt_of(record), steps, labels, options)
    with contextlib.suppress(BadRecord):  # Other data has words under this name.
        solution.labels = [record.get("outcome", probability)]
    return [Draft([solution])]


def _is_stepwise(record: Record) -> bool:
    is_processbench = record.has("label") and not record.first_of(_LABELS)
    if not has_prompt(record):
        return False
    return not (has_rated_completions(record) or (is_processbench and record.has("steps")))


STEPWISE = BuiltinLayout(
    "stepwise",
    "steps",
    each(PROMPTS_OR_CHATS, _STEPS),
    _read_stepwise,
    fits=_is_stepwise,
    holds_samples=always,
)


# ProcessBench: `steps`, and in `label` the first wrong one from 0, or -1 if all are right.


def _read_processbench(record: Record, options: ReadOptions) -> list[Draft]:
    steps = record.get("steps", list_of(text))
    count = len(steps)

    def step_labels(value: object) -> list[Label]:
        if isinstance(value, bool) or not -1 <= (wrong := integer(value)) < count:
            raise BadValue(f"the first wrong step, from 0 to {count - 1}, or -1", value)
        if wrong == -1:
            return [1.0] * count
        return [*[1.0] * wrong, 0.0, *[None] * (count - wrong - 1)]  # Nobody judged the rest.

    labels = options.label(record, "label", step_labels) or [None] * count
    return [Draft([stepped(prompt_of(record), steps, labels, options)])]


PROCESSBENCH = BuiltinLayout(
    "processbench",
    "steps",
    each(PROMPTS_OR_CHATS, "steps", "label"),
    _read_processbench,
    fits=lambda record: has_prompt(record) and not record.first_of(["labels", "step_labels"]),
    holds_samples=always,
)


# A solution so far, with `responses` that could each be its next step.

_JUDGEMENTS = ("labels", "step_labels", "ranks", "scores")


def _read_next_steps(record: Record, options: ReadOptions) -> list[Draft]:
    prompt = prompt_of(record)
    name = record.first_of(("steps", "completions")) or "steps"
    steps = [] if unpacked(record.raw(name)) in ([], None) else record.get(name, list_of(text))
    return [
        Draft([stepped(prompt, [*steps, candidate], [None] * (len(steps) + 1), options)])
        for candidate in record.get("responses", list_of(text))
    ]


NEXT_STEPS = BuiltinLayout(
    "next_steps",
    "steps",
    each(PROMPTS, ("steps", "completions"), "responses"),
    _read_next_steps,
    nested=True,
    fits=lambda record: not record.first_of(_JUDGEMENTS),
    holds_samples=always,
)


# PRM800K: at each step, rated alternatives and the one that the solution went on with.

Step = tuple[str, Label]


def _rating(value: Any) -> float:
    """Read a step's rating. A neutral step (0) has no mistake in it, so it counts as right."""
    if (rating := integer(value)) not in (-1, 0, 1):
        raise BadValue("-1, 0 or 1", value)
    return float(rating >= 0)


def _alternatives(step: Record) -> tuple[Step | None, list[Step]]:
    """Return the step that was taken, if any, and the others."""
    completions = step.children("completions") if step.raw("completions") else []
    candidates = [
        (item.get("text", text), item.optional("rating", _rating)) for item in completions
    ]
    if (chosen := step.optional("chosen_completion", integer)) is not None:
        if not 0 <= chosen < len(candidates):
            raise step.field_error(
                "chosen_completion", f"is {chosen}, of {len(candidates)} completions"
            )
        return candidates.pop(chosen), candidates
    if not step.has("human_completion"):
        return None, candidates
    if isinstance(step.raw("human_completion"), str):
        return (step.get("human_completion", text), 1.0), candidates
    return (step.child("human_completion").get("text", text), 1.0), candidates


def _read_prm800k(record: Record, options: ReadOptions) -> list[Draft]:
    """Read a solution as the first text, and a further text for each other rated step."""
    problem = record.child("question").get("problem", text)
    label = record.child("label")
    path: list[Step] = []
    branches: list[list[Step]] = []
    for step in label.children("steps") if label.raw("steps") != [] else []:
        taken, others = _alternatives(step)
        before: list[Step] = [(content, None) for content, _ in path]
        ends_here = taken is None
        if taken is None and others:
            taken = others.pop(0)  # The solution's own step is listed first.
        branches += [[*before, other] for other in others if other[1] is not None]
        if taken:
            path.append(taken)
        if ends_here:
            break
    texts = [
        stepped(
            problem, [content for content, _ in steps], [rating for _, rating in steps], options
        )
        for steps in (path, *branches)
    ]
    return [Draft(list(texts))]


PRM800K = BuiltinLayout(
    "prm800k",
    "steps",
    [("question", "label")],
    _read_prm800k,
    fits=lambda record: isinstance(unpacked(record.raw("question")), dict),
    holds_samples=always,
)


# Math-Shepherd: `input` has a tag after each step, and `label` is that text with + or - for it.
#
# OpenRLHF's copy lists the signs alone, in `value`.

_TAG = "\N{CYRILLIC SMALL LETTER KA}\N{CYRILLIC SMALL LETTER I}"
_TAG_ALONE = re.compile(rf"(?<![^\W\d_]){_TAG}(?=[ \t]*(?:\r?\n|\Z|Step \d))|(?<!\S){_TAG}(?!\S)")
"""The tag as a word of its own. Its letters also start, fill and end Russian words."""
_SIGNS = {"+": 1.0, "-": 0.0}


def _sign(value: object) -> Label:
    return _SIGNS[value] if isinstance(value, str) and value in _SIGNS else probability(value)


def _read_math_shepherd(record: Record, options: ReadOptions) -> list[Draft]:
    *pieces, rest = _TAG_ALONE.split(record.get("input", text))
    if not pieces or rest.strip():
        raise record.field_error("input", f"should end with the step tag {_TAG}")

    def signs(value: object) -> list[Label]:
        if isinstance(unpacked(value), list):
            return list_of(_sign)(value)
        labelled = text(value)
        at = 0
        labels: list[Label] = []
        for piece in pieces:
            sign = labelled[at + len(piece) : at + len(piece) + 1]
            if not labelled.startswith(piece, at) or sign not in _SIGNS:
                raise BadValue(f"the input with + or - for each {_TAG}", labelled[at:])
            labels.append(_SIGNS[sign])
            at += len(piece) + 1
        return labels

    name = record.first_of(["label", "value", "labels"]) or "label"
    unknown: list[Label] = [None] * len(pieces)
    labels = options.label(record, name, signs) or unknown
    if options.scoring and len(labels) != len(pieces):
        labels = unknown
    one_each(record, name, labels, len(pieces), "steps")
    start = max(pieces[0].find("Step 1:"), 0)
    steps = [piece.strip() for piece in (pieces[0][start:], *pieces[1:])]
    return [Draft([stepped(pieces[0][:start].rstrip(), steps, labels, options)])]


def _is_tagged(record: Record) -> bool:
    tagged = record.raw("input")
    return isinstance(tagged, str) and tagged.rstrip().endswith((f" {_TAG}", f"\n{_TAG}"))


MATH_SHEPHERD = BuiltinLayout(
    "math_shepherd",
    "steps",
    [("input",)],
    _read_math_shepherd,
    fits=_is_tagged,
    holds_samples=always,
)
