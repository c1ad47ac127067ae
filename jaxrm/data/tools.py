"""Reads tool calls and tools' schemas, in the formats of other programs."""

from collections.abc import Mapping
from typing import Any

from jaxrm.data.message import Call
from jaxrm.data.record import BadValue, list_of, unpacked

_NAMES = ("name", "function_name", "tool_name", "function")
_ARGUMENTS = ("arguments", "args", "input", "parameters")
_IDS = ("call_id", "tool_call_id", "id")
_ABOUT_A_CALL = (
    "function",
    "custom",
    "extra",
    "extras",
    "view",
    "cache_control",
    "caller",
    "metadata",
    "provider_specific_fields",
)
"""These may hold objects that are not its arguments."""
_SCHEMAS = ("parameters", "input_schema", "inputSchema")


def calls(value: Any) -> list[Call]:
    """Read one call or a list of them, as values or as JSON."""
    value = unpacked(value)
    return [] if value == [] else list_of(call)([value] if isinstance(value, Mapping) else value)


def call(value: Any) -> Call:
    """Read a call. OpenAI's chat API wraps its name and arguments in `function` or `custom`."""
    if not isinstance(outer := unpacked(value), Mapping):
        raise BadValue("a tool call with a name and arguments", value)
    wrapped = (outer.get(key) for key in ("function", "custom"))
    inner = next((item for item in wrapped if isinstance(item, Mapping)), {})
    fields = {key: item for key, item in (*outer.items(), *inner.items()) if item is not None}
    name_key = next((key for key in _NAMES if isinstance(fields.get(key), str)), None)
    if name_key is None:
        raise BadValue("a tool call with a name and arguments", value)
    given = [key for key in _ARGUMENTS if key in fields]
    others = (key for key in fields if key not in _ABOUT_A_CALL)
    strange = [key for key in others if isinstance(data := unpacked(fields[key]), Mapping) and data]
    if strange and not given:
        raise BadValue(f"a call with its arguments in `arguments`, not {strange[0]!r}", value)
    key = next((key for key in given if fields[key]), None)
    arguments = unpacked(fields[key]) if key else {}
    if key == "input" and isinstance(arguments, str):  # A custom tool takes free text.
        arguments = {key: arguments}
    order = list(fields)
    name_is_last = "arguments" in fields and order.index("arguments") < order.index(name_key)
    identity = next((str(fields[key]) for key in _IDS if key in fields), "")
    return Call(fields[name_key], arguments, identity, name_is_last)


def schemas(value: Any) -> list[Any]:
    """Read a list of tools' schemas, in the form that `transformers` takes."""
    if not isinstance(listed := unpacked(value), list):
        raise BadValue("a JSON list", value)
    return [_schema(unpacked(item)) for item in listed]


def _schema(tool: Any) -> Any:
    """Wrap a function as `transformers` does. Anthropic and MCP have other names for its schema."""
    if not isinstance(tool, Mapping) or "name" not in tool or tool.keys().isdisjoint(_SCHEMAS):
        return tool
    function = {"parameters" if k in _SCHEMAS else k: v for k, v in tool.items() if k != "type"}
    return {"type": "function", "function": function}
