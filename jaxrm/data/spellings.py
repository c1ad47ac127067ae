"""Reads one item of a list of messages, in the format of any of the common programs.

These are OpenAI's chat and Responses APIs, Anthropic's blocks, Gemini's parts, LangChain, LiteLLM,
Inspect, ATIF, SWE-agent, tau2-bench, Gemma's own form, ShareGPT, LLaMA-Factory and ms-swift.
"""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrm.data import tools
from jaxrm.data.message import Call, Message, Messages
from jaxrm.data.parts import CALL_IDS, RESULTS, Fields, read_parts, read_result, read_thought, take
from jaxrm.data.record import BadValue, number, text, unpacked

CALLS_ONLY = "tool_call"
"""The role of an item that is nothing but calls, until it has joined the assistant's turn."""
UNSEEN = "exit"
"""The role of an item that no model was shown, such as mini-swe-agent's note of how it ended."""

_ROLES = {
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "bot", "model", "ai", "agent"], "assistant"),
    **dict.fromkeys(["observation", "tool_response", "function", "function_response"], "tool"),
    "ipython": "tool",
    "function_call": CALLS_ONLY,
}
_LANGCHAIN_TYPES = ("human", "ai", "system", "tool", "function")
_BODIES = ("content", "value", "message", "text", "parts", "system_prompt", "refusal")
_REASONING = (
    "reasoning_content",
    "reasoning",
    "thinking",
    "thinking_blocks",
    "reasoning_items",
    "reasoning_details",
    "tool_plan",
)
_PROVIDER_FIELDS = ("additional_kwargs", "provider_specific_fields")
_WEIGHTS = (
    "weight",
    "loss_weight",
    "loss_scale",
    "loss",
    "loss_mask",
    "step_loss_mask",
    "mask",
    "train",
    "training",
    "trainable",
)
_NOT_TRAINED = ("masked", "is_demo", "is_copied_context")
_PARTLY_TRAINED = ("train_detail", "training_detail")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos", "is_audio")
_CALLS = ("tool_calls", "toolcalls", "tool_call", "function_call")


def read_item(value: Any) -> Messages:
    """Return the messages that one item of a chat holds, in the order in which they were said."""
    if not isinstance(value, Mapping):
        raise BadValue("a message with a role and content", value)
    fields = {str(key).lower(): item for key, item in value.items() if item is not None}
    if (inner := _wrapped(fields)) is not None:
        messages = [message for item in inner for message in read_item(item)]
        weight = _weight(fields)
        return messages if weight is None else [message.but(weight=weight) for message in messages]
    if role := _role(fields):
        return _spoken(role, fields, value)
    if fields.keys() == {"human", "assistant"}:  # One of ms-swift's rounds.
        return [
            Message("user", text(fields["human"])),
            Message("assistant", text(fields["assistant"])),
        ]
    if "type" not in fields:
        raise BadValue("a message with a role and content", value)
    # OpenAI's Responses API lists reasoning, calls and their results among the messages.
    first, *results = read_parts("assistant", [fields])
    if first == Message("assistant"):  # Its reasoning is encrypted.
        return []
    first.weight = _weight(fields)
    return [first.but(role=CALLS_ONLY) if first.calls else first, *results]


def _wrapped(fields: Fields) -> list[Any] | None:
    """Return the items inside one that only wraps them."""
    if isinstance(fields.get("tool_messages"), list):  # tau2-bench
        return fields["tool_messages"]
    if "role" in fields:
        return None
    if fields.get("object") == "response" and isinstance(fields.get("output"), list):
        return fields["output"]
    if isinstance(fields.get("message"), Mapping):
        return [fields["message"]]
    if isinstance(fields.get("data"), Mapping) and "type" in fields:  # LangChain has two ways.
        return [{**fields["data"], "type": fields["type"]}]
    if "lc" in fields and isinstance(fields.get("kwargs"), Mapping) and fields.get("id"):
        return [{**fields["kwargs"], "type": str(fields["id"][-1])}]
    return None


def _role(fields: Fields) -> str:
    """Take the role out of the fields. It is empty for an item that has none."""
    key = next((key for key in ("role", "from") if key in fields), "source")
    if key == "source" and "message" not in fields:  # Only ATIF means the speaker by that.
        kind = str(fields.get("type")).lower().removesuffix("chunk").removesuffix("message")
        if kind not in _LANGCHAIN_TYPES or "content" not in fields:
            return ""
        key = "type"
        fields[key] = kind
    if not isinstance(role := fields.pop(key), str):
        return ""
    role = text(role).strip().lower()
    return _ROLES.get(role, role)


def _spoken(role: str, fields: Fields, value: Any) -> Messages:
    """Read a message with a role. What is left of `fields` at the end becomes its other keys."""
    body = take(fields, _BODIES)
    if not fields and isinstance(body, str) and role != CALLS_ONLY:
        return [Message(role, text(body))]
    if any(fields.get(key) for key in _MEDIA):
        raise BadValue("text, without images or sound", value)
    if role == "tool" and not fields.get("tool_responses"):
        return [_answer(fields, body, value)]
    calls = _calls(fields)
    reasoning = _reasoning(fields, body) if role != "user" else ""
    results = _results(fields)
    if body is None and not (calls or reasoning or results):
        raise BadValue("a message with a role and content", value)
    if role == CALLS_ONLY:
        with contextlib.suppress(BadValue):  # A malformed call is a reply to be judged.
            calls = calls + tools.calls(body)
            body = None
    parts = _as_parts(body)
    messages = read_parts(role, parts)
    if role not in ("assistant", CALLS_ONLY):
        # The assistant never saw a user's own calls, nor their results.
        unseen = [Message(UNSEEN, calls=tuple(calls))] if calls else []
        if not (messages or calls or results):
            messages = [Message(role)]
        messages += unseen + results
    elif messages and results and results[0].is_inline:  # Gemma's text comes after the results.
        calling = [Message(role)] if calls or reasoning else []
        after_results = [message.but(is_inline=True) for message in messages]
        messages = _with(calling + results + after_results, reasoning, calls)
    else:
        messages = _with(messages or [Message(role)], reasoning, calls) + results
    attributes = {
        "name": str(fields.pop("name", "")),
        "weight": _weight(fields, parts),
        "others": fields,
    }
    return [message.but(**attributes) if message.role == role else message for message in messages]


def _as_parts(body: Any) -> list[Any]:
    if isinstance(body, list):
        return body
    return [] if body in (None, "") else [body]


def _answer(fields: Fields, body: Any, value: Any) -> Message:
    """Read a message whose role is that of a tool."""
    fields["content"] = body
    is_empty = all(fields.get(key) is None for key in (*RESULTS, "error"))
    has_data = any(isinstance(item, list | Mapping) and item for item in fields.values())
    if is_empty and (has_data or "content" not in value or fields.keys().isdisjoint(CALL_IDS)):
        raise BadValue("a tool's result with its text in `content`", value)
    weight = _weight(fields)
    result = read_result(fields)
    fields.pop("content", None)
    is_hidden = fields.get("requestor") == "user"  # The user of tau2-bench has tools too.
    return result.but(role=UNSEEN if is_hidden else "tool", weight=weight, others=fields)


def _with(messages: Messages, reasoning: str, calls: list[Call]) -> Messages:
    """Add a message's fields to what its parts held. LangChain and LiteLLM save both."""
    first, *later = messages
    known = {call.id for message in messages for call in message.calls if call.id}
    listed = {call.id: call for call in calls if call.id}  # A streamed part has no arguments yet.
    in_parts = (call if call.arguments else listed.get(call.id, call) for call in first.calls)
    calls = [*in_parts, *(call for call in calls if call.id not in known)]
    return [first.but(reasoning=first.reasoning or reasoning, calls=tuple(calls)), *later]


def _calls(fields: Fields) -> list[Call]:
    """Take the tool calls out of the fields, malformed ones included."""
    listed = [fields.pop(key, None) for key in _CALLS]
    malformed = tools.calls(fields.pop("invalid_tool_calls", []))
    if not malformed:
        listed += _provider_values(fields, ("tool_calls", "function_call"))
    return tools.calls(next(filter(None, listed), [])) + malformed


def _reasoning(fields: Fields, body: Any) -> str:
    """Take the reasoning out of the fields. Where several keys have it, the longest is whole."""
    spellings = [fields.pop(key) for key in _REASONING if key in fields]
    spellings += _provider_values(fields, _REASONING)
    thought = fields.get("thought")
    are_texts = isinstance(thought, str) and isinstance(body, str | None)
    if are_texts and str(thought).strip() not in (body or ""):
        spellings.append(fields.pop("thought"))
    return max(map(read_thought, spellings), key=len, default="")


def _provider_values(fields: Fields, keys: tuple[str, ...]) -> list[Any]:
    """Return the values of `keys` that LangChain and LiteLLM keep apart for a provider."""
    holders = [fields[name] for name in _PROVIDER_FIELDS if isinstance(fields.get(name), Mapping)]
    return [holder[key] for holder in holders for key in keys if holder.get(key)]


def _weight(fields: Fields, parts: Sequence[Any] = ()) -> float | None:
    """Take the mask or the weight out of the fields. NaN stands for one that is not one number."""
    of_parts = {_weight(dict(part)) if isinstance(part, Mapping) else None for part in parts}
    weights = [w if len(of_parts) == 1 else math.nan for w in of_parts if w is not None and w != 1]
    for key in (key for key in _WEIGHTS if key in fields):
        try:
            weights.append(number(fields.pop(key)))
        except BadValue:
            weights.append(math.nan)
    weights += [math.nan for key in _PARTLY_TRAINED if fields.pop(key, None)]
    is_off = [fields.pop(key, None) for key in _NOT_TRAINED]
    # Inspect marks the turns that it was given, and ATIF the steps that no model took.
    is_off += [fields.get("source") == "input", fields.get("llm_call_count") == 0]
    if any(is_off) or 0 in weights:
        return 0.0
    return next((weight for weight in weights if weight != 1), weights[0] if weights else None)


def _results(fields: Fields) -> Messages:
    """Take out the results that Gemma's form and ATIF keep in the turn that called for them."""
    listed = unpacked(fields.pop("tool_responses", []))
    is_inline = bool(listed)
    if isinstance(fields.get("observation"), Mapping) and "results" in fields["observation"]:
        listed = fields.pop("observation")["results"] or []
    if not isinstance(listed, list) or not all(isinstance(item, Mapping) for item in listed):
        raise BadValue("a list of tools' results", listed)
    return [read_result(dict(item)).but(is_inline=is_inline) for item in listed]
