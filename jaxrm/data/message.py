"""A chat's messages have one typed form here, whatever program saved them."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any


@dataclasses.dataclass(slots=True)
class Call:
    """This is one call of a tool."""

    name: str
    arguments: Any
    """An object, or the text of a malformed call, which is kept so that it can be judged."""
    id: str = dataclasses.field(default="", compare=False)
    name_is_last: bool = dataclasses.field(default=False, compare=False)
    """Whether the record has the name after the arguments. Some templates print that order."""


@dataclasses.dataclass(slots=True)
class Message:
    """A message is one turn. It never changes once read, and two are equal if they say the same."""

    role: str
    content: Any = ""
    """Its text. Only a tool's result may be an object or a list instead."""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = dataclasses.field(default="", compare=False)
    """For a result, the call that it answers."""
    name: str = dataclasses.field(default="", compare=False)
    """The speaker's name, or for a result that of the tool."""
    weight: float | None = dataclasses.field(default=None, compare=False)
    """Its weight in the loss, if the record has a mask or a weight. 0 turns training off."""
    places: tuple[int, ...] = dataclasses.field(default=(), compare=False)
    """The indices of its items in the record's list. One item may hold several messages."""
    is_inline: bool = dataclasses.field(default=False, compare=False)
    """Whether the record had it inside the turn before, as Gemma's `tool_responses` are."""
    others: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    """Its other keys, such as times and costs. They reach only a template that asks for them."""

    def but(self, **changes: Any) -> "Message":
        """Return a copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    def joined(self, rest: "Message") -> "Message":
        """Return this turn with its `rest`. If only a part of it is trained, its weight is NaN."""
        weights = {turn.weight for turn in (self, rest) if turn.weight is not None}
        return self.but(
            content=self.content + rest.content,
            reasoning="\n\n".join(filter(None, (self.reasoning, rest.reasoning))),
            calls=self.calls + rest.calls,
            weight=math.nan if len(weights) > 1 else next(iter(weights), None),
            places=self.places + rest.places,
            others={**self.others, **rest.others},
        )


Messages = list[Message]
Content = str | Messages


def as_turns(content: Content, role: str) -> Messages:
    """Return messages as they are, and plain text as one turn of this role."""
    return [Message(role, content)] if isinstance(content, str) else content


def comparison_keys(turns: Sequence[Message]) -> list[str]:
    """Return a key to compare each turn by. It leaves out reasoning, which one copy may lack."""
    return [repr((t.role, t.content, [(c.name, c.arguments) for c in t.calls])) for t in turns]


def first_of(turns: Sequence[Message], role: str) -> int:
    """Return the index of the first turn with this role, or the number of turns if none has it."""
    return next((number for number, turn in enumerate(turns) if turn.role == role), len(turns))


def linked(turns: Messages) -> Messages:
    """Give each call an id, and each result the id and the name of its call.

    A result finds its call among those of the assistant's last turns: by its id, or else by its
    name, or else in order. One that finds none, or that names an earlier call, gets no id.
    """
    if not any(turn.calls or turn.call_id for turn in turns):
        return turns
    result: Messages = []
    waiting: list[Call] = []
    known: set[str] = set()
    new_ids = (f"call{number:05}" for number in itertools.count())  # Mistral's have 9 characters.
    for turn in turns:
        if turn.role == "tool":
            call = _take_answered(waiting, turn, known)
            turn = turn.but(call_id=call.id, name=call.name) if call else turn.but(call_id="")
        elif turn.role == "assistant":
            waiting = waiting if result and result[-1].role == "assistant" else []
            for call in turn.calls:
                is_usable = call.id and all(call.id != other.id for other in waiting)
                waiting.append(call if is_usable else dataclasses.replace(call, id=next(new_ids)))
                known.add(waiting[-1].id)
            turn = turn.but(calls=tuple(waiting[len(waiting) - len(turn.calls) :]))
        result.append(turn)
    return result


def _take_answered(waiting: list[Call], result: Message, known: set[str]) -> Call | None:
    by_id = [i for i, call in enumerate(waiting) if call.id == result.call_id]
    by_name = [i for i, call in enumerate(waiting) if call.name == result.name]
    if not waiting or (result.call_id in known and not by_id):
        return None
    return waiting.pop((by_id or by_name or [0])[0])
