"""Conversations: read in their common spellings, and rendered by a chat template."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrm.data import tools
from jaxrm.data.record import BadValue, Record, brief, list_of, text, unpacked

Message = dict[str, Any]
Messages = list[Message]
Content = str | Messages

PLAIN_TEMPLATE = (
    "{{ bos_token if add_bos else '' }}"
    "{{ 'Tools: ' ~ tools | tojson ~ '\\n\\n' if tools else '' }}"
    "{% for message in messages %}{{ '' if loop.first else '\\n\\n' }}"
    "{{ message.role | capitalize }}: {{ message.content }}"
    "{% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
    "{{ '\\n\\nAssistant:' if add_generation_prompt else eos_token or '' }}"
)
"""For tokenizers that have no chat template."""

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

_CALL = "tool_call"
"""The role of a turn that is nothing but calls, until it has joined the assistant's turn."""
_ROLES = {
    "human": "user",
    "prompter": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": _CALL,
    **dict.fromkeys(["observation", "tool_response", "function", "function_response"], "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_STEER_TURN = re.compile(r"\n?<extra_id_1>(User|Assistant)\n")
_MESSAGES_START = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']\s*:""")
_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def as_turns(content: Content, role: str) -> Messages:
    """Messages as they are; plain text as one turn of this role."""
    return [turn(role, content)] if isinstance(content, str) else content


def gists(turns: Messages) -> list[str]:
    """What each turn says, without keys such as `loss_weight` that only one copy of it may have."""
    return [repr((turn["role"], turn["content"], turn.get("tool_calls"))) for turn in turns]


def messages(value: Any) -> Messages:
    """A list of messages, or a single one, in the form that `transformers` takes."""
    value, turns = unpacked(value), Messages()
    for found in list_of(_messages)([value] if isinstance(value, Mapping) else value):
        for message in found:
            if message["role"] != _CALL:
                turns.append(message)
            elif "tool_calls" in message and turns and turns[-1]["role"] == "assistant":
                turns[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
            else:
                turns.append(message | {"role": "assistant"})
    return turns


def content(record: Record, name: str) -> Content:
    """A field that holds plain text or messages."""
    value = record.raw(name)
    if isinstance(value, list | Mapping) or (record.cells and _spells_messages(value or "")):
        return record.get(name, messages)
    return record.get(name, text)


def _spells_messages(cell: str) -> bool:
    """Whether a CSV cell holds messages. A reply that is some other JSON stays text."""
    value = unpacked(cell)
    if isinstance(value, str):  # Messages that do not parse must be reported, not learnt.
        return bool(_MESSAGES_START.match(cell))
    first = value[0] if isinstance(value, list) and value else value
    marks = ("role content", "role tool_calls", "from value", "human assistant")
    return isinstance(first, Mapping) and any({*keys.split()} <= set(first) for keys in marks)


def _messages(value: Any) -> Messages:
    if not isinstance(value, Mapping):
        raise BadValue("a message with a role and content", value)
    fields = {str(key).lower(): item for key, item in value.items() if item is not None}
    if "role" in fields or "from" in fields:
        return [_message(fields, value)]
    if fields.keys() == {"human", "assistant"}:  # One of ms-swift's rounds.
        return [turn("user", text(fields["human"])), turn("assistant", text(fields["assistant"]))]
    # OpenAI's Responses API lists calls and their results among the messages.
    ours = {"id": fields["call_id"]} if "call_id" in fields else {}
    if fields.get("type") == "function_call":
        call = ours | {key: fields.get(key) for key in ("name", "arguments")}
        return [turn(_CALL, "") | {"tool_calls": tools.calls(call)}]
    if fields.get("type") == "function_call_output" and ours and "output" in fields:
        result = {"role": "tool", "tool_call_id": ours["id"], "content": fields["output"]}
        return [_message(result, value)]
    raise BadValue("a message with a role and content", value)


def _message(fields: dict[str, Any], value: Any) -> Message:
    role = fields.pop("role", None) or fields.pop("from", None)
    may_be_empty = "tool_calls" in fields or "function_call" in fields
    calls = tools.calls(fields.pop("tool_calls", None) or fields.pop("function_call", None) or [])
    body = fields.pop("content", fields.pop("value", fields.get("refusal")))
    if not isinstance(role, str) or (body is None and not may_be_empty):
        raise BadValue("a message with a role and content", value)
    role = text(role).strip().lower()
    role = _ROLES.get(role, role)
    if role == _CALL:
        with contextlib.suppress(BadValue):  # A malformed call is a reply to be judged.
            calls, body = calls + tools.calls(body), None
    if role == "tool" and isinstance(body, list | Mapping) and not _are_parts(body):
        return fields | {"role": role, "content": body}
    if isinstance(body, list):
        said, reasoning = _words(body, _TEXT_PARTS), _words(body, ["reasoning"])
        calls += [c for part in body if part["type"] == _CALL for c in tools.calls(_held(part))]
        fields |= {"reasoning_content": reasoning} if reasoning else {}
    else:
        said = "" if body is None else text(body)
    return fields | turn(role, said) | ({"tool_calls": calls} if calls else {})


def _are_parts(body: Any) -> bool:
    """Whether a tool's result is in a message's typed parts, and is not data of its own."""
    types = (*_TEXT_PARTS, "image", "image_url", "input_image")
    return bool(body) and all(isinstance(p, Mapping) and p.get("type") in types for p in body)


def _words(parts: list[Any], types: Sequence[str]) -> str:
    known = (*_TEXT_PARTS, "reasoning", _CALL)
    if not all(isinstance(part, Mapping) and part.get("type") in known for part in parts):
        raise BadValue("text, without images or sound", parts)
    return "".join(text(_held(part)) for part in parts if part["type"] in types)


def _held(part: Mapping[str, Any]) -> Any:
    """LLaMA-Factory's parts have a `value`."""
    return part.get("value") if part.get("text") is None else part["text"]


def steer_turns(prompt: str) -> Messages:
    """The turns of a HelpSteer2 prompt that has several; none if the text is something else."""
    first, *parts = _STEER_TURN.split(prompt)
    if not parts or not first or "<extra_id_" in first or parts[-2] != "User":
        return []
    later = zip(parts[::2], parts[1::2], strict=True)
    return [turn("user", first), *(turn(speaker.lower(), said) for speaker, said in later)]


def transcript_turns(transcript: str) -> Messages:
    """The turns of an hh-rlhf transcript; none if the text is something else."""
    before, *parts = _TRANSCRIPT_TURN.split(transcript)
    if before:
        return []
    roles = ("user" if speaker == "Human" else "assistant" for speaker in parts[::2])
    return [turn(role, said) for role, said in zip(roles, parts[1::2], strict=True)]


class TemplateRefusal(ValueError):
    """The chat template cannot render a conversation."""


def render(tokenizer: Any, template: str | None, turns: Messages, arguments: dict[str, Any]) -> str:
    try:
        rendered = tokenizer.apply_chat_template(
            turns, chat_template=template, tokenize=False, **arguments
        )
        rendered.encode()
    except Exception as error:  # A template is a program, and may raise anything.
        roles = brief([message["role"] for message in turns])
        cause = repr(str(error)[:200])
        raise TemplateRefusal(f"the chat template refuses the roles {roles}: {cause}") from None
    return rendered
