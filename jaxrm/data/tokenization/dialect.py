"""Adapts messages to what one chat template can take, which is found by trying it."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

from jaxrm.data.message import Call, Message, Messages
from jaxrm.data.tokenization.reasoning import CHANNELS, THINK, THOUGHT

MessageDicts = list[dict[str, Any]]
"""Messages as `transformers` takes them."""

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "tool_plan")
_A, _B, _C, _D = (f"Probe{letter}eborP" for letter in "ABCD")
_SYSTEM = Message("system", "S")
_ASK = Message("user", "Q")
_REPLY = Message("assistant", "A")
_CALL = Call(_A, {"key": _B}, "call00000")
_OTHER_CALL = Call(_C, {}, "call00001")
_CALLING = Message("assistant", calls=(_CALL,))
_END_OF_WORDS = "MarkEndOfWordskraM"


def _answer(call: Call, content: Any = "R") -> Message:
    return Message("tool", content, call_id=call.id, name=call.name)


@dataclasses.dataclass(frozen=True)
class Spelling:
    """This says in which format a template wants the fields of a message."""

    reasoning_key: str = _REASONING_KEYS[0]
    arguments_as_json: bool = False
    results_as_json: bool = False
    no_words: str | None = ""
    """The content of a turn that only calls tools."""
    in_parts: bool = False
    """Whether a text is a list of typed parts, as for the templates of some vision models."""

    def of(self, message: Message) -> dict[str, Any]:
        """Return a message as a dictionary, which is also how an output file has it."""
        content = _json(message.content) if self.results_as_json else message.content
        content = self.no_words if message.calls and not content else content
        content = [{"type": "text", "text": _json(content)}] if self.in_parts else content
        optional = {
            self.reasoning_key: message.reasoning,
            "tool_calls": [self._call(call) for call in message.calls],
            "tool_call_id": message.call_id,
            "name": message.name,
        }
        filled = {key: value for key, value in optional.items() if value}
        return {**message.others, "role": message.role, "content": content, **filled}

    def _call(self, call: Call) -> dict[str, Any]:
        arguments = _json(call.arguments) if self.arguments_as_json else call.arguments
        fields = [("name", call.name), ("arguments", arguments)]
        function = dict(reversed(fields) if call.name_is_last else fields)
        return {"type": "function", **({"id": call.id} if call.id else {}), "function": function}


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


class Dialect:
    """A dialect changes a message only where the template would refuse it, or lose or move a part.

    It probes the template with a tiny chat when a real chat first needs the answer. `render`
    returns "" for messages that the template refuses.
    """

    def __init__(self, render: Callable[[MessageDicts], str], source: str) -> None:
        self._render = render
        self._source = source

    def spelling(self, turns: Messages) -> Spelling:
        """Return the format for these messages. A chat of plain text needs few probes."""
        if any(turn.calls or turn.reasoning or turn.role == "tool" for turn in turns):
            return self._spelling
        return self._plain

    def adapted(self, turns: Messages, awaits_reply: bool) -> Messages:
        """Return `turns`, whose results are linked to their calls, as the template takes them."""
        turns = self._alternating(self._with_known_roles(turns))
        if awaits_reply and turns and not self._may_reply_to(turns[-1].role):
            turns.append(Message("user"))
        turns = [self._with_channels_read(turn) for turn in turns]
        if not any(turn.calls for turn in turns) or not self._takes_calls:
            return turns
        is_parallel = any(len(turn.calls) > 1 for turn in turns)
        turns = _with_results_in_order(turns, is_parallel and not self._takes_parallel_calls)
        is_reply = (turn.role == "assistant" and not turn.calls for turn in turns)
        last_reply = max(itertools.compress(itertools.count(), is_reply), default=0)
        return [
            piece
            for number, turn in enumerate(turns)
            for piece in self._with_words_kept(self._with_usable_calls(turn), number < last_reply)
        ]

    @property
    def changes_to_calls(self) -> set[str]:
        """Return the ways in which `adapted` may change a turn with calls, for a model card."""
        ways = {
            "in sequence": not self._takes_parallel_calls,
            "words apart": not self._takes_words_with_calls,
            "words as reasoning": self._takes_words_for_reasoning,
            "mended": not self._takes_words_with_calls and bool(self._stray_ending),
        }
        return {way for way, applies in ways.items() if applies and self._takes_calls}

    def as_dicts(self, turns: Messages, spelling: Spelling, inline_objects: bool) -> MessageDicts:
        """Return messages as dictionaries. Gemma takes an object only inside the calling turn."""
        messages: MessageDicts = []
        for are_results, group in itertools.groupby(turns, lambda turn: turn.role == "tool"):
            run = list(group)
            last = messages[-1] if messages else {}
            if are_results:
                is_inline = any(
                    t.is_inline or (inline_objects and type(t.content) is not str) for t in run
                )
                if is_inline and last.get("tool_calls") and self._takes_inline:
                    results = [{"name": t.name or "unknown", "response": t.content} for t in run]
                    last["tool_responses"], run = results, []
            elif run[0].is_inline and "tool_responses" in last and not run[0].calls:
                last["content"] = run.pop(0).content
            messages += map(spelling.of, run)
        return messages

    def mended(self, text: str) -> str:
        """Return a rendering without any end of a turn between words and their own call."""
        if _END_OF_WORDS not in text:
            return text
        return text.replace(_END_OF_WORDS + self._stray_ending, "").replace(_END_OF_WORDS, "")

    @functools.cached_property
    def wants_reasoning_inline(self) -> bool:
        """Return whether the template takes reasoning only as `<think>` tags in a reply."""
        return (THINK in self._source or THOUGHT in self._source) and not self._reasoning_key

    def _with_known_roles(self, turns: Messages) -> Iterator[Message]:
        """Yield the turns, with each role that the template can't take replaced by one it can."""
        is_opening = True
        for turn in turns:
            role = turn.role
            if role == "developer" and not (is_opening and self._takes_developer):
                role = "system"
            is_opening &= role in ("system", "developer")
            if role == "system" and not (self._takes_system if is_opening else self._late_system):
                role = "user"
            is_answer = role == "tool" and turn.call_id and self._takes_calls
            if role == "tool" and not (is_answer or self._takes_lone_results):
                yield Message("user", _json(turn.content))
            else:
                yield turn if role == turn.role else turn.but(role=role)

    def _alternating(self, turns: Iterator[Message]) -> Messages:
        """Join turns of one speaker, or put an empty user's turn before a reply to nothing."""
        result: Messages = []
        for turn in turns:
            last = result[-1].role if result else ""
            if self._must_join(last, turn.role):
                turn = result[-1].but(content=f"{result.pop().content}\n\n{turn.content}")
            elif turn.role == "assistant" and not self._may_reply_to(last):
                result.append(Message("user"))
            result.append(turn)
        return result

    def _must_join(self, last: str, role: str) -> bool:
        if last == role == "user":
            return not self._takes_two_questions
        return {last, role} <= {"system", "developer"} and not self._takes_two_systems

    def _may_reply_to(self, last: str) -> bool:
        if last == "assistant":
            return self._takes_two_replies
        return last not in ("", "system", "developer") or self._takes_greeting

    def _with_usable_calls(self, turn: Message) -> Message:
        def usable(call: Call) -> Call:
            if not isinstance(call.arguments, dict) and not self._takes_malformed_calls:
                call = dataclasses.replace(call, arguments={"arguments": call.arguments})
            return dataclasses.replace(call, id=self._usable_id(call.id))

        if not (turn.calls or turn.call_id):
            return turn
        return turn.but(calls=tuple(map(usable, turn.calls)), call_id=self._usable_id(turn.call_id))

    def _usable_id(self, identity: str) -> str:
        """Return a call's id as the template takes it. Mistral's first need nine characters."""
        if not identity or len(identity) == 9 or self._takes_any_id:
            return identity
        return identity[-9:].rjust(9, "0")

    def _with_words_kept(self, turn: Message, is_answered: bool) -> Messages:
        """Give the words before a call a turn of their own, where they would be lost or moved.

        gpt-oss takes them for reasoning, which it keeps until the loop `is_answered` by a reply.
        """
        if not (turn.calls and turn.content) or self._takes_words_with_calls:
            return [turn]
        if not is_answered and self._takes_words_for_reasoning:
            thought = "\n\n".join(filter(None, (turn.reasoning, turn.content)))
            return [turn.but(content="", reasoning=thought)]
        words = turn.content.rstrip() + _END_OF_WORDS if self._stray_ending else turn.content
        if turn.reasoning and not self._takes_reasoning_before_words:
            return [turn.but(content=words, calls=(), reasoning=""), turn.but(content="")]
        return [turn.but(content=words, calls=()), turn.but(content="", reasoning="")]

    def _with_channels_read(self, turn: Message) -> Message:
        """Take a reply's reasoning out of its text, if the template refuses the marks there."""
        match = (
            turn.role == "assistant" and "<|" in turn.content and CHANNELS.fullmatch(turn.content)
        )
        if not match or self._shows([_ASK, _REPLY.but(content=turn.content)]):
            return turn
        return turn.but(reasoning=match["thought"] or turn.reasoning, content=match["answer"])

    def _text(self, turns: Messages, spelling: Spelling | None = None) -> str:
        return self._render(list(map((spelling or self.spelling(turns)).of, turns)))

    def _shows(self, turns: Messages, *words: str, spelling: Spelling | None = None) -> bool:
        """Return whether the template takes `turns`, and first prints `words` in this order."""
        text = self._text(turns, spelling)
        places = [text.find(word) for word in words]
        return bool(text) and -1 not in places and places == sorted(places)

    @functools.cached_property
    def _plain(self) -> Spelling:
        turns = [_ASK.but(content=_A), _REPLY]
        spellings = (Spelling(), Spelling(in_parts=True))
        return next((s for s in spellings if self._shows(turns, _A, spelling=s)), spellings[0])

    @functools.cached_property
    def _call_spelling(self) -> Spelling | None:
        for as_json, no_words in itertools.product((False, True), ("", None)):
            spelling = dataclasses.replace(
                self._plain, arguments_as_json=as_json, no_words=no_words
            )
            if self._shows([_ASK, _CALLING], _A, _B, spelling=spelling):
                return spelling
        return None

    @functools.cached_property
    def _reasoning_key(self) -> str:
        for reply, key in itertools.product((_REPLY, _CALLING), _REASONING_KEYS):
            spelling = dataclasses.replace(self._call_spelling or self._plain, reasoning_key=key)
            if self._shows([_ASK, reply.but(reasoning=_D)], _D, spelling=spelling):
                return key
        return ""

    @functools.cached_property
    def _spelling(self) -> Spelling:
        spelling = self._call_spelling or self._plain
        if not self._shows([_ASK, _CALLING], spelling=spelling):  # It takes no empty turn.
            spelling = dataclasses.replace(spelling, no_words=" ")
        turns = [_ASK, _CALLING if self._takes_calls else _REPLY, _answer(_CALL, {"key": _D})]
        return dataclasses.replace(
            spelling,
            reasoning_key=self._reasoning_key or spelling.reasoning_key,
            results_as_json=not self._shows(turns, _D, spelling=spelling),
        )

    @property
    def _takes_calls(self) -> bool:
        return self._call_spelling is not None

    @functools.cached_property
    def _takes_developer(self) -> bool:
        return self._shows([Message("developer", _A), _ASK, _REPLY], _A)

    @functools.cached_property
    def _takes_system(self) -> bool:
        return self._shows([Message("system", _A), _ASK, _REPLY], _A)

    @functools.cached_property
    def _takes_two_systems(self) -> bool:
        seconds = ["system", "developer"] if self._takes_developer else ["system"]
        chats = ([Message("system", _A), Message(role, _B), _ASK, _REPLY] for role in seconds)
        return all(self._shows(turns, _A, _B) for turns in chats)

    @functools.cached_property
    def _late_system(self) -> bool:
        turns = [_SYSTEM.but(content=_A), _ASK, _REPLY.but(content=_B), _SYSTEM.but(content=_C)]
        return self._shows([*turns, _ASK, _REPLY], _A, _B, _C)

    @functools.cached_property
    def _takes_two_questions(self) -> bool:
        return self._shows([Message("user", _A), Message("user", _B), _REPLY], _A, _B)

    @functools.cached_property
    def _takes_two_replies(self) -> bool:
        return self._shows([_ASK, _REPLY.but(content=_A), _REPLY.but(content=_B)], _A, _B)

    @functools.cached_property
    def _takes_greeting(self) -> bool:
        greeting = [_REPLY.but(content=_A)]
        chats = [greeting, [*greeting, _ASK, _REPLY], [_SYSTEM, *greeting, _ASK, _REPLY]]
        tried = chats if self._takes_system else chats[:2]
        if not all(self._shows(turns, _A) for turns in tried):
            return False
        # Llama 3.1's template prints the first turn as a user's, to put the tools there.
        return self._text(chats[1]) != self._text([_ASK.but(content=_A), _ASK, _REPLY])

    @functools.cached_property
    def _takes_lone_results(self) -> bool:
        return self._shows([_ASK, _REPLY, Message("tool", _A), _REPLY, _ASK, _REPLY], _A)

    @functools.cached_property
    def _takes_any_id(self) -> bool:
        call = dataclasses.replace(_CALL, id="1")
        return self._shows([_ASK, _CALLING.but(calls=(call,)), _answer(call), _REPLY])

    @functools.cached_property
    def _takes_malformed_calls(self) -> bool:
        return self._shows([_ASK, _CALLING.but(calls=(Call(_A, _B, _CALL.id),))], _B)

    @functools.cached_property
    def _takes_parallel_calls(self) -> bool:
        both = _CALLING.but(calls=(_CALL, _OTHER_CALL))
        answers = [_answer(_CALL), _answer(_OTHER_CALL, _D)]
        return self._shows([_ASK, both, *answers, _REPLY], _A, _C, _D)

    @functools.cached_property
    def _takes_words_with_calls(self) -> bool:
        turns = [_ASK, _CALLING.but(content=_D), _answer(_CALL), _REPLY, _ASK, _REPLY]
        return self._shows(turns, _D, _A)

    @functools.cached_property
    def _takes_words_for_reasoning(self) -> bool:
        as_words = self._text([_ASK, _CALLING.but(content=_D)])
        return _D in as_words and as_words == self._text([_ASK, _CALLING.but(reasoning=_D)])

    @functools.cached_property
    def _stray_ending(self) -> str:
        """Return what ends a turn of text, if a call in the next turn then gets no header."""
        words = [_ASK, _REPLY.but(content=_D)]
        ending, both = (self._text(t).partition(_D)[2] for t in (words, [*words, _CALLING]))
        call = both.removeprefix(ending)
        header = self._text([_ASK.but(content=_C), words[1]]).partition(_C)[2].partition(_D)[0]
        alone = self._text([_ASK.but(content=_C), _CALLING]).partition(_C)[2]
        return ending if call != both and alone == header + call else ""

    @functools.cached_property
    def _takes_inline(self) -> bool:
        inline = {"tool_responses": [{"name": _A, "response": {"key": _D}}]}
        return self._shows([_ASK, _CALLING.but(others=inline)], _D, spelling=self._call_spelling)

    @functools.cached_property
    def _takes_reasoning_before_words(self) -> bool:
        return self._shows([_ASK, _REPLY.but(reasoning=_D), _CALLING], _D)


def _with_results_in_order(turns: Messages, one_by_one: bool) -> Messages:
    """Put results straight after their calls' turn, in the calls' order, as many print no ids.

    With `one_by_one`, each call gets a turn of its own.
    """
    ordered: Messages = []
    number = 0
    while number < len(turns):
        start = number
        for role in ("assistant", "tool"):
            while number < len(turns) and turns[number].role == role:
                number += 1
        number = max(number, start + 1)
        results = {turn.call_id: turn for turn in turns[start:number] if turn.call_id}
        lone = []
        for turn in (turn for turn in turns[start:number] if not turn.call_id):
            if turn.role == "tool":
                lone.append(turn)
                continue
            pieces = [turn]
            if one_by_one and len(turn.calls) > 1:
                later = (Message("assistant", calls=(call,)) for call in turn.calls[1:])
                pieces = [turn.but(calls=turn.calls[:1]), *later]
            for piece in pieces:
                ordered += [piece, *(results.pop(c.id) for c in piece.calls if c.id in results)]
        ordered += [*results.values(), *lone]
    return ordered
