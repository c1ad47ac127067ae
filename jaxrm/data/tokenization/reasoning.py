"""The marks around a model's reasoning, for all that reads a reply: chats, stops and checkers."""

import re
from typing import NamedTuple


class Reasoning(NamedTuple):
    opens: tuple[str, ...]
    closes: tuple[str, ...]

    def of(self, template: str) -> "Reasoning":
        """Those that this chat template spells, and the tags that any model may be asked for."""
        known = template + THINK
        pairs = [pair for pair in zip(*self, strict=True) if any(mark in known for mark in pair)]
        return Reasoning(*zip(*pairs, strict=True))


THINK, THOUGHT = "<think>", "</think>"
REASONING = Reasoning(  # Most models', gpt-oss's and Gemma 4's.
    opens=(THINK, "<|channel|>analysis<|message|>", "<|channel>thought"),
    closes=(THOUGHT, "<|channel|>final<|message|>", "<channel|>"),
)


def with_think_tags(text: str) -> str:
    """With `<think>` and `</think>` in the place of other models' marks."""
    for opening, closing in zip(*REASONING, strict=True):
        text = text.replace(opening, THINK).replace(closing, THOUGHT)
    return text


def opens_reasoning(prompt: str) -> bool:
    """Whether it ends inside the reasoning. A `<think>` within a sentence is only a mention."""
    return bool(re.search(rf"{THINK}[^\S\n]*(\n|\Z)", _after_reasoning(prompt)))


def is_reasoning(reply: str) -> bool:
    """Whether it has begun to reason, and not yet ended."""
    return THINK in _after_reasoning(reply)


def reply_of(text: str, opened: bool) -> str:
    """What follows the reasoning, which the prompt may have `opened`. Empty if that goes on."""
    _, closed, reply = with_think_tags(text).rpartition(THOUGHT)
    return "" if opened and not closed else reply.partition(THINK)[0]


def _after_reasoning(text: str) -> str:
    return with_think_tags(text).rpartition(THOUGHT)[2]
