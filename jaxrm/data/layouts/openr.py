"""OpenR: starts of solutions, each with the share of rollouts from it that ended right.

`reasoning_steps` lists them, or is a tree in which each node adds its `text` to its parent's.
"""

from collections.abc import Iterator

from jaxrm.data.draft import Draft, DraftText
from jaxrm.data.layouts.base import Layout, Reading, each
from jaxrm.data.layouts.context import Context
from jaxrm.data.record import MAX_RENDERED_CHARACTERS, Record, probability, text, unpacked

_QUESTIONS = ("question", "problem", "prompt")
_PREFIXES = ("solution_prefix", "partial_answer")
_VALUES = ("mc_value", "mc_score")
_BETWEEN_STEPS = "\n\n"


def _question(record: Record) -> str:
    return record.get(record.first_of(_QUESTIONS) or _QUESTIONS[0], text)


def _draft(question: str, prefix: str, node: Record, reading: Reading, is_chat: bool) -> Draft:
    """A prefix that starts with its question keeps the white space after that, unless in a chat."""
    value = reading.label(node, node.first_of(_VALUES) or _VALUES[0], probability)
    if question and prefix.startswith(question.strip()):
        solution = prefix.removeprefix(question.strip()).lstrip()
        question = question if is_chat else prefix[: len(prefix) - len(solution)]
        prefix = solution
    return Draft([DraftText(question, prefix, labels=[value])])


def _prefix(node: Record) -> str:
    return node.get(node.first_of(_PREFIXES) or _PREFIXES[0], text)


def _tree(root: Record) -> Iterator[tuple[str, Record]]:
    waiting = [("", root)]
    while waiting:
        before, node = waiting.pop()
        prefix = _BETWEEN_STEPS.join(filter(None, [before, node.get("text", text)]))
        yield prefix, node
        if unpacked(node.raw("children")):
            waiting += [(prefix, child) for child in reversed(node.children("children"))]


def _read_nested(record: Record, reading: Reading) -> list[Draft]:
    question, is_chat = _question(record), reading.makes_chats or bool(Context(record))
    steps = unpacked(record.raw("reasoning_steps"))
    if steps in ([], {}) and not reading.scoring:
        return []
    if isinstance(steps, dict):
        nodes = _tree(record.child("reasoning_steps"))
    else:
        nodes = ((_prefix(node), node) for node in record.children("reasoning_steps"))
    drafts, size = [], 0
    for prefix, node in nodes:
        if (size := size + len(prefix)) > MAX_RENDERED_CHARACTERS:
            raise record.too_much_text()
        if reading.scoring or node.first_of(_VALUES):
            drafts.append(_draft(question, prefix, node, reading, is_chat))
    return drafts


def _read_flat(record: Record, reading: Reading) -> list[Draft]:
    question = _question(record) if record.first_of(_QUESTIONS) else ""
    is_chat = reading.makes_chats or bool(question and Context(record))
    return [_draft(question, _prefix(record), record, reading, is_chat)]


def _has_nodes(record: Record) -> bool:
    steps = unpacked(record.raw("reasoning_steps"))
    first = steps[0] if isinstance(steps, list) and steps else steps
    return isinstance(first, dict) and any(name in first for name in (*_VALUES, "solution_prefix"))


NESTED = Layout(
    "openr",
    "labelled",
    each(_QUESTIONS, "reasoning_steps"),
    _read_nested,
    nested=True,
    fits=_has_nodes,
)
FLAT = Layout(
    "openr_flat",
    "labelled",
    [("solution_prefix",), *each(_QUESTIONS, _PREFIXES)],
    _read_flat,
    fits=lambda record: not record.has("label"),
)
