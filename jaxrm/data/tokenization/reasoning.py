"""This module knows the marks around a model's reasoning, for chats, stops and checkers alike."""

import re
from typing import NamedTuple


class Reasoning(NamedTuple):
    """This lists the marks that open reasoning, and the mark that closes each."""

    opens: tuple[str, ...]
    closes: tuple[str, ...]

    def of(self, source: str) -> "Reasoning":
        """Keep the marks that are in `source`, such as a template, and the `<think>` tags."""
        known = source + THINK
        pairs = [pair for pair in zip(*self, strict=True) if any(mark in known for mark in pair)]
        return Reasoning(*zip(*pairs, strict=True))


THINK = "<think>"
THOUGHT = "</think>"
MISTRAL_MARKS = "[THINK]", "[/THINK]"
_IN_CHATS = Reasoning(  # Most models', gpt-oss's and Gemma 4's.
    opens=(THINK, "<|channel|>analysis<|message|>", "<|channel>thought"),
    closes=(THOUGHT, "<|channel|>final<|message|>", "<channel|>"),
)
"""The marks that decide how a reply is rendered. Adding one would change stored models' tokens."""
REASONING = Reasoning((*_IN_CHATS.opens, MISTRAL_MARKS[0]), (*_IN_CHATS.closes, MISTRAL_MARKS[1]))
"""The marks that stop conditions and answer checkers look for."""
CHANNELS = re.compile(
    r"(?s)(?:<\|channel\|>analysis<\|message\|>(?P<thought>.*)<\|end\|><\|start\|>assistant)?"
    r"<\|channel\|>final<\|message\|>(?P<answer>.*?)(?:<\|return\|>)?"
)
"""A whole reply of gpt-oss, as it was sampled."""
_OPENS, _CLOSES = ("|".join(map(re.escape, marks)) for marks in REASONING)
_EMPTY_THOUGHT = re.compile(rf"(?:(?:{_OPENS})\s*(?:{_CLOSES})?|(?:{_CLOSES}))\s*\Z")


def with_think_tags(text: str, marks: Reasoning = _IN_CHATS) -> str:
    """Return `text` with `<think>` and `</think>` in place of other models' marks."""
    for opening, closing in zip(*marks, strict=True):
        text = text.replace(opening, THINK).replace(closing, THOUGHT)
    return text


def last_thought(prompt: str) -> str:
    """Return the empty thought that a generation prompt ends with, or the opening of one."""
    match = _EMPTY_THOUGHT.search(prompt, max(len(prompt) - 64, 0))
    return match[0] if match else ""


def lacks_a_part(text: str, reply: str) -> bool:
    """Return whether a rendered `text` lacks the reasoning or the answer that `reply` spells."""
    pieces = re.split(f"{THINK}|{THOUGHT}", with_think_tags(reply))
    return len(pieces) > 1 and not all(piece.strip() in text for piece in pieces)


def opens_reasoning(prompt: str) -> bool:
    """Return whether a prompt ends inside reasoning. A `<think>` in mid-sentence doesn't count."""
    return bool(re.search(rf"{THINK}[^\S\n]*(\n|\Z)", _after_reasoning(prompt)))


def is_reasoning(reply: str) -> bool:
    """Return whether a reply has begun to reason, and not yet ended."""
    return THINK in _after_reasoning(reply)


def reply_of(text: str, opened: bool) -> str:
    """Return what follows the reasoning, which the prompt may have `opened`, or "" before that."""
    _, closed, reply = with_think_tags(text, REASONING).rpartition(THOUGHT)
    return "" if opened and not closed else reply.partition(THINK)[0]


def _after_reasoning(text: str) -> str:
    return with_think_tags(text, REASONING).rpartition(THOUGHT)[2]
