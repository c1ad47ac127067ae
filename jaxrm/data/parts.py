"""Reads the typed parts of a message's content: text, reasoning, tool calls and their results."""

from collections.abc import Iterator, Mapping
from typing import Any

from jaxrm.data import tools
from jaxrm.data.message import Call, Message, Messages
from jaxrm.data.record import BadValue, text

Fields = dict[str, Any]

CALL_IDS = (
    "tool_call_id",
    "toolcallid",
    "tool_use_id",
    "call_id",
    "source_call_id",
    "tool_call_ids",
    "id",
)
RESULTS = ("content", "output", "outputs", "response", "result", "results", "observation")
_IN_REASONING = ("thinking", "reasoning", "text", "value", "content", "summary")
_TEXTS = ("text", "input_text", "output_text", "refusal")
_REASONING = ("reasoning", "thinking", "redacted_thinking")
_MEDIA = ("image", "image_url", "input_image", "audio", "input_audio", "video", "document")
_MEDIA_PAYLOADS = (*_MEDIA, "source", "data", "base64", "file_id")
_GEMINIS_KINDS = {"functionCall": "function_call", "functionResponse": "function_response"}
_BUILT_IN_ARGUMENTS = ("action", "operation", "code", "queries")


def read_parts(role: str, parts: list[Any]) -> Messages:
    """Join a message's parts. A result among them ends it, and what follows starts another."""
    messages: Messages = []
    for piece in (piece for part in parts for piece in _pieces(role, part)):
        if messages and piece.role == messages[-1].role == role and isinstance(piece.content, str):
            messages[-1] = messages[-1].joined(piece)
        else:
            messages.append(piece)
    return messages


def read_thought(value: Any) -> str:
    """Return the text of reasoning, or else its summary. Encrypted reasoning has neither."""
    if isinstance(value, list):
        return "\n\n".join(filter(None, map(read_thought, value)))
    if isinstance(value, Mapping):
        keys = ("summary",) if value.get("redacted") else _IN_REASONING
        return next(filter(None, (read_thought(value.get(key)) for key in keys)), "")
    return text(value) if isinstance(value, str) else ""


def read_result(fields: Fields) -> Message:
    """Take a tool's result out of `fields`, with the id and the name of its call."""
    body = take(fields, RESULTS)
    if isinstance(error := fields.get("error"), Mapping) and error.get("message"):
        body = f"Error: {fields.pop('error')['message']}"  # This is what Inspect shows a model.
    elif isinstance(error, str) and not body:
        body = fields.pop("error")
    if isinstance(body, list) and body and all(map(_is_text_or_media, body)):
        body = "".join(message.content for message in read_parts("tool", body))
    elif not isinstance(body, list | Mapping):
        body = "" if body is None else text(body)
    identity = take(fields, CALL_IDS)
    name = take(fields, ("name", "function", "tool_name"))
    identity = identity[0] if isinstance(identity, list) and identity else identity
    return Message("tool", body, call_id=str(identity or ""), name=str(name or ""))


def take(fields: Fields, keys: tuple[str, ...]) -> Any:
    """Pop the first of `keys` that is not empty, or else the first present, or return None."""
    given = [key for key in keys if fields.get(key) is not None]
    filled = (key for key in given if fields[key] not in ("", [], {}))
    return fields.pop(next(filled, given[0])) if given else None


def _is_text_or_media(part: Any) -> bool:
    """Return whether an item of a tool's result is a typed part, and not data of the tool's own."""
    if not isinstance(part, Mapping):
        return False
    is_media = part.get("type") in _MEDIA and not part.keys().isdisjoint(_MEDIA_PAYLOADS)
    return is_media or part.get("type") in _TEXTS or part == {"type": "image"}


def _pieces(role: str, part: Any) -> Iterator[Message]:
    """Yield the messages that one part of a message's content holds."""
    if not isinstance(part, Mapping):
        yield Message(role, text(part))
        return
    fields = {key: item for key, item in part.items() if item is not None}
    kind = str(fields.get("type", ""))
    if not kind:  # Gemini's part has one key, which says what it is.
        key = next((key for key in fields if "thought" not in str(key)), "")
        fields = dict(fields[key]) if isinstance(fields.get(key), Mapping) else fields
        kind = "thinking" if part.get("thought") else _GEMINIS_KINDS.get(key, str(key))
    if kind in _TEXTS:
        yield Message(role, text(take(fields, ("text", "value", kind))))
    elif kind in _REASONING:
        yield Message(role, reasoning=read_thought(fields))
    elif kind.endswith(("tool_result", "_call_output", "_response")):
        yield read_result(fields)
    elif kind.endswith(("tool_use", "_call")):
        returned = {key: fields.pop(key) for key in RESULTS if key in fields}
        yield Message(role, calls=tuple(_calls_in(kind, fields)))
        if returned:  # The provider ran the tool itself.
            yield read_result(fields | returned)
    elif kind in _MEDIA:
        raise BadValue("text, without images or sound", part)
    else:
        raise BadValue("text, reasoning, a tool call or a result", part)


def _calls_in(kind: str, fields: Fields) -> list[Call]:
    if "name" in fields or "function" in fields:
        return [tools.call(fields)]
    if as_json := fields.get("text", fields.get("value")):  # LLaMA-Factory's is JSON in a string.
        return tools.calls(as_json)
    # A tool that is built into the Responses API is named by its item's type.
    given = {key: fields[key] for key in _BUILT_IN_ARGUMENTS if key in fields}
    named = {"name": kind.removesuffix("_call")} | ({"args": given} if given else {})
    return [tools.call(named | fields)]
