"""These are the layouts of sampled solutions, each with an outcome or a value."""

import itertools
from collections.abc import Iterator

from jaxrm.data.draft import Draft
from jaxrm.data.forms import Label, Plain, raw_text
from jaxrm.data.layouts.base import BuiltinLayout, ReadOptions, always, each, one_each, prompt_of
from jaxrm.data.layouts.context import ChatContext
from jaxrm.data.layouts.texts import outcome
from jaxrm.data.message import Content
from jaxrm.data.record import (
    MAX_RENDERED_CHARACTERS,
    Record,
    list_of,
    or_none,
    probability,
    text,
    unpacked,
)

# OVM: a question with sampled solutions and their outcomes, nested or one to a record.

QUESTIONS = ("input", "question", "prompt", "problem")


def _solution(prompt: Content, record: Record, name: str, options: ReadOptions) -> Draft:
    response = record.get(name, text)
    draft = raw_text(prompt, response, labels=[options.label(record, "label", outcome)])
    if unpacked(record.raw("step_labels")) != []:
        labels = options.extra(record, "step_labels", list_of(or_none(outcome)))
        if labels and not options.scoring:
            draft.step_ends = _line_ends(record, response, labels)
            draft.step_labels = labels
    return Draft([draft])


def _line_ends(record: Record, response: str, labels: list[Label]) -> list[int]:
    """Return the end of each line. Blank lines count only if there are labels for them."""
    lines = response.split("\n")
    ends = [min(end, len(response)) for end in itertools.accumulate(len(x) + 1 for x in lines)]
    if len(labels) != len(lines):
        ends = [end for end, line in zip(ends, lines, strict=True) if line.strip()]
    one_each(record, "step_labels", labels, len(ends), "lines")
    return ends


def _read_ovm(record: Record, options: ReadOptions) -> list[Draft]:
    prompt = prompt_of(record, QUESTIONS)
    return [_solution(prompt, output, "response", options) for output in record.children("outputs")]


def _read_ovm_flat(record: Record, options: ReadOptions) -> list[Draft]:
    return [_solution(prompt_of(record, QUESTIONS), record, "candidate", options)]


OVM = BuiltinLayout(
    "ovm", "labelled", each(QUESTIONS, "outputs"), _read_ovm, nested=True, holds_samples=always
)
OVM_FLAT = BuiltinLayout(
    "ovm_flat", "labelled", each(QUESTIONS, "candidate"), _read_ovm_flat, holds_samples=always
)


# OpenR: starts of solutions, each with the share of rollouts from it that ended right.
#
# `reasoning_steps` lists them, or is a tree in which each node adds its `text` to its parent's.

_OPENR_QUESTIONS = ("question", "problem", "prompt")
_PREFIXES = ("solution_prefix", "partial_answer")
_VALUES = ("mc_value", "mc_score")
_BETWEEN_STEPS = "\n\n"


def _question(record: Record) -> str:
    return record.get(record.first_of(_OPENR_QUESTIONS) or _OPENR_QUESTIONS[0], text)


def _valued_prefix(
    question: str, prefix: str, node: Record, options: ReadOptions, is_chat: bool
) -> Draft:
    """Return a partial solution's draft. Plain text keeps the white space after its question."""
    value = options.label(node, node.first_of(_VALUES) or _VALUES[0], probability)
    if question and prefix.startswith(question.strip()):
        solution = prefix.removeprefix(question.strip()).lstrip()
        question = question if is_chat else prefix[: len(prefix) - len(solution)]
        prefix = solution
    return Draft([Plain(question, prefix, labels=[value])])


def _prefix(node: Record) -> str:
    return node.get(node.first_of(_PREFIXES) or _PREFIXES[0], text)


def _tree(root: Record) -> Iterator[tuple[str, Record]]:
    """Yield each node of a tree, depth first, with the solution up to it."""
    waiting = [("", root)]
    while waiting:
        before, node = waiting.pop()
        prefix = _BETWEEN_STEPS.join(filter(None, [before, node.get("text", text)]))
        yield prefix, node
        if unpacked(node.raw("children")):
            waiting += [(prefix, child) for child in reversed(node.children("children"))]


def _read_openr(record: Record, options: ReadOptions) -> list[Draft]:
    question = _question(record)
    is_chat = ChatContext(record, options.tokenization).makes_chats
    steps = unpacked(record.raw("reasoning_steps"))
    if steps in ([], {}) and not options.scoring:
        return []
    if isinstance(steps, dict):
        nodes = _tree(record.child("reasoning_steps"))
    else:
        nodes = ((_prefix(node), node) for node in record.children("reasoning_steps"))
    drafts, size = [], 0
    for prefix, node in nodes:
        size += len(prefix)
        if size > MAX_RENDERED_CHARACTERS:
            raise record.too_much_text()
        if options.scoring or node.first_of(_VALUES):
            drafts.append(_valued_prefix(question, prefix, node, options, is_chat))
    return drafts


def _read_openr_flat(record: Record, options: ReadOptions) -> list[Draft]:
    question = _question(record) if record.first_of(_OPENR_QUESTIONS) else ""
    is_chat = bool(question) and ChatContext(record, options.tokenization).makes_chats
    return [_valued_prefix(question, _prefix(record), record, options, is_chat)]


def _has_nodes(record: Record) -> bool:
    steps = unpacked(record.raw("reasoning_steps"))
    first = steps[0] if isinstance(steps, list) and steps else steps
    return isinstance(first, dict) and any(name in first for name in (*_VALUES, "solution_prefix"))


OPENR = BuiltinLayout(
    "openr",
    "labelled",
    each(_OPENR_QUESTIONS, "reasoning_steps"),
    _read_openr,
    nested=True,
    fits=_has_nodes,
    holds_samples=always,
)
OPENR_FLAT = BuiltinLayout(
    "openr_flat",
    "labelled",
    [("solution_prefix",), *each(_OPENR_QUESTIONS, _PREFIXES)],
    _read_openr_flat,
    fits=lambda record: not record.has("label"),
    holds_samples=always,
)
