"""Tool calls and tools' schemas, from other programs' spellings into that of `transformers`."""

import json
from collections.abc import Mapping
from typing import Any

from jaxrm.data.record import BadValue, list_of, unpacked

Call = dict[str, Any]


def calls(value: Any) -> list[Call]:
    """One call or a list of them, as values or as JSON."""
    value = unpacked(value)
    return [] if value == [] else list_of(_call)([value] if isinstance(value, Mapping) else value)


def _call(value: Any) -> Call:
    call = unpacked(value)
    if isinstance(call, Mapping) and "function" not in call and "name" in call:
        named = {key: item for key, item in call.items() if key not in ("id", "type")}
        call = ({"id": call["id"]} if "id" in call else {}) | {"function": named}
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BadValue("a tool call with a name and arguments", value)
    function = dict(function)
    if "arguments" not in function and "parameters" in function:  # Llama 3's word.
        function["arguments"] = function.pop("parameters")
    # Arguments that are not JSON stay text: a malformed call is a reply to be judged.
    function["arguments"] = unpacked(function.get("arguments") or {})
    return {"type": "function", **call, "function": function}


def schemas(value: Any) -> list[Any]:
    if not isinstance(listed := unpacked(value), list):
        raise BadValue("a JSON list", value)
    return [_schema(unpacked(item)) for item in listed]


def _schema(tool: Any) -> Any:
    """LLaMA-Factory and two of OpenAI's APIs list functions without their wrapper."""
    if not isinstance(tool, Mapping) or not {"name", "parameters"} <= set(tool):
        return tool
    return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}


def spelt_out(message: dict[str, Any]) -> dict[str, Any]:
    """With arguments and results as JSON text, for a template that can only join strings."""

    def spelt(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    listed = [
        call | {"function": call["function"] | {"arguments": spelt(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    changes = {"content": spelt(message["content"])}
    return message | changes | ({"tool_calls": listed} if listed else {})
