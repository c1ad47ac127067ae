"""Finds the parts of a chat that its rendering lacks. Templates skip what they do not know."""

import dataclasses
import re
from collections.abc import Callable, Hashable, Sequence

from jaxrm.data.forms import Chat, Templated, TextForm
from jaxrm.data.message import Call, Message
from jaxrm.data.tokenization.mode import TokenizationMode
from jaxrm.data.tokenization.reasoning import lacks_a_part
from jaxrm.data.tokenization.template import TemplateRefusal, sample_tools

_MARK = re.compile(r"Mark\d+[a-z]\d*kraM")
_ROLES = {"system": "a system turn", "user": "a user's turn", "tool": "a tool's result"}
_TOOLS = "Mark0tkraM"
_REASONING = "the reasoning of a reply"
_REMEMBERED_SHAPES = 256
_LOST = "the chat template leaves the reply out, so the model would not see it"
_NO_TURNS = (
    "A text in one piece does not say which words are the assistant's, so all would be trained. "
    "Give messages, or a prompt and a response"
)
_EVERY_TOKEN = (
    "A message has a mask or a weight, but every token would be trained. Pass "
    "--objective.assistant_only"
)
_FRACTION = "A message has a weight or a mask other than 0 or 1, but a turn is trained whole or not"
_NOT_OWN = "A message asks to be trained on, but only the assistant's turns are"


def ignored_masks(text: TextForm, mode: TokenizationMode) -> list[str]:
    """Return a sentence for each mask or weight in a text that training would ignore."""
    if not isinstance(text, Chat):
        is_whole = not text.prompt and (mode.is_language_model or isinstance(text, Templated))
        return [_NO_TURNS] if is_whole and mode.turns == "own" and not text.step_ends else []
    weighted = [turn for turn in text.messages if turn.weight is not None]
    if mode.turns == "none":
        has_mask = any(turn.weight != 1 for turn in weighted)
        return [_EVERY_TOKEN] if mode.is_language_model and has_mask else []
    problems = []
    if any(turn.role == "assistant" and turn.weight not in (0, 1) for turn in weighted):
        problems.append(_FRACTION)
    if any(turn.role != "assistant" and turn.weight != 0 for turn in weighted):
        problems.append(_NOT_OWN)
    return problems


class OmissionFinder:
    """This finds what a template leaves out, by rendering marker words in place of a chat's text.

    The reasoning of earlier turns is not missed, as templates drop it for the policy too.
    """

    def __init__(self, render: Callable[[Chat], str]) -> None:
        self._render = render
        self._by_shape: dict[Hashable, tuple[str, ...]] = {}

    def of(self, text: Chat, rendered: str, needs_reply: bool = True) -> list[str]:
        """Return a sentence for each thing that `rendered` lacks.

        With `needs_reply`, to lack all of the last reply is a refusal.
        """
        turns = text.messages
        options = {key: bool(v) if key == "tools" else v for key, v in text.arguments.items()}
        shape = hash((tuple(map(_shape, turns)), repr(options), text.response == []))
        if shape not in self._by_shape:
            if len(self._by_shape) >= _REMEMBERED_SHAPES:
                self._by_shape.clear()
            self._by_shape[shape] = self._probe(text)
        parts = self._by_shape[shape]
        ends_with_reply = text.response != [] and turns[-1].role == "assistant"
        if ends_with_reply and lacks_a_part(rendered, turns[-1].content):
            parts += (_REASONING,)
        if _LOST in parts and needs_reply:
            raise TemplateRefusal(_LOST)
        return [f"The chat template leaves out {part}" for part in parts if part != _LOST]

    def _probe(self, text: Chat) -> tuple[str, ...]:
        """Return the names of the parts whose markers the rendering lacks."""
        turns = [_marked(turn, number) for number, turn in enumerate(text.messages)]
        marked = dataclasses.replace(text.with_messages(turns), step_ends=())
        if has_tools := bool(text.arguments.get("tools")):
            marked.arguments = text.arguments | {"tools": sample_tools(_TOOLS)}
        try:
            seen = set(_MARK.findall(self._render(marked)))
        except TemplateRefusal:  # It looks at the words themselves.
            return ()
        missing = ["the tools"] if has_tools and _TOOLS not in seen else []
        for number, turn in enumerate(turns):
            is_reply = number == len(turns) - 1 and turn.role == "assistant" and text.response != []
            parts = _parts(turn, is_reply)
            lost = [part for part, marks in parts if not seen.issuperset(_MARK.findall(marks))]
            missing += lost
            if is_reply and lost and len(lost) == len(parts):
                missing.append(_LOST)
        return tuple(dict.fromkeys(missing))


def _shape(turn: Message) -> Hashable:
    """Return all that decides which parts of a turn a template prints."""
    calls = tuple(isinstance(call.arguments, dict) for call in turn.calls)
    content = bool(turn.content), isinstance(turn.content, str)
    return turn.role, content, bool(turn.reasoning), calls, bool(turn.call_id)


def _marked(turn: Message, number: int) -> Message:
    """Return a turn with a marker word in place of each of its parts."""

    def call(place: int, original: Call) -> Call:
        value = f"Mark{number}a{place}kraM"
        arguments = {"key": value} if isinstance(original.arguments, dict) else value
        return Call(f"Mark{number}f{place}kraM", arguments, original.id)

    words = f"Mark{number}ckraM"
    return turn.but(
        content=turn.content and (words if isinstance(turn.content, str) else {"key": words}),
        reasoning=turn.reasoning and f"Mark{number}rkraM",
        calls=tuple(call(place, original) for place, original in enumerate(turn.calls)),
    )


def _parts(turn: Message, with_reasoning: bool) -> Sequence[tuple[str, str]]:
    """Return the name and the marks of each part that a marked turn has."""
    words = _ROLES.get(turn.role, f"a turn with the role {turn.role[:40]!r}")
    parts = [
        ("the words of a reply" if turn.role == "assistant" else words, str(turn.content or "")),
        (_REASONING, turn.reasoning if with_reasoning else ""),
        *(("a tool call", f"{call.name} {call.arguments}") for call in turn.calls),
    ]
    return [(name, marks) for name, marks in parts if marks]
