"""Finds the runs in the files of agent frameworks, and their parts under the layouts' own names."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from jaxrm.data import chat
from jaxrm.data.columns import column_name
from jaxrm.data.layouts.context import CHATS, PROMPTS
from jaxrm.data.record import Record, Renames, unpacked
from jaxrm.data.sources.json_text import LISTS_OF_RUNS

_TEXTS = frozenset((*CHATS, *PROMPTS, "text", "chosen", "response", "label"))
_CHAT_IDS = [
    f"{kind}{end}"
    for kind in ("conversation", "chat", "session", "thread")
    for end in ("_id", "id")
]
_MESSAGES = ({"role", "content"}, {"role", "tool_calls"}, {"type", "call_id"}, {"type", "summary"})


class _RunFormat(NamedTuple):
    """This describes one program's format for a saved run."""

    columns: set[str]
    renames: dict[str, str]
    """Our names for its columns. A name that the record has already, or lacks, is left out."""
    fits: Callable[[Record], bool] = lambda record: True


def _is_the_chat(name: str) -> Callable[[Record], bool]:
    return lambda record: (
        _TEXTS.isdisjoint(record.names()) and chat.spells_messages(record.at(name))
    )


def _lists_samples(record: Record) -> bool:
    samples = record.at("response")
    is_list = isinstance(samples, list) and bool(samples) and isinstance(samples[0], str)
    return is_list and not record.has("responses")


def _lists_items(record: Record) -> bool:
    items = record.at("output")
    return isinstance(items, list) and any(isinstance(i, Mapping) and "type" in i for i in items)


_RESPONSES_API = {"prompt": "input", "completion": "output", "system": "instructions"}
_NEMO_GYM = {
    "prompt": "responses_create_params.input",
    "system": "responses_create_params.instructions",
    "tools": "responses_create_params.tools",
    "completion": "response.output",
    "response": "",
    "task": "_ng_task_index",
}
_FORMATS = (
    _RunFormat({"reward_info"}, {"reward": "reward_info.reward"}),  # tau2-bench
    _RunFormat({"messages", "info"}, {"resolved": "info.resolved"}),  # mini-swe-agent
    _RunFormat({"history"}, {"messages": "history"}, _is_the_chat("history")),  # SWE-agent
    _RunFormat({"trajectory"}, {"messages": "trajectory"}, _is_the_chat("trajectory")),
    _RunFormat({"steps"}, {"messages": "steps"}, _is_the_chat("steps")),  # ATIF
    _RunFormat({"steps", "agent"}, {"tools": "agent.tool_definitions"}),
    _RunFormat({"contents"}, {"messages": "contents"}, _is_the_chat("contents")),  # Gemini
    _RunFormat({"contents", "system_instruction"}, {"system": "system_instruction"}),
    _RunFormat({"contents", "systeminstruction"}, {"system": "systeminstruction"}),
    _RunFormat({"input", "output"}, _RESPONSES_API, _lists_items),
    _RunFormat({"responses_create_params", "response"}, _NEMO_GYM),
    _RunFormat({"example_id", "completion", "reward"}, {"task": "example_id"}),  # verifiers
    _RunFormat({"completion", "oai_tools"}, {"tools": "oai_tools"}),
    _RunFormat({"completion", "tool_defs"}, {"tools": "tool_defs"}),
    _RunFormat(
        {"messages", "epoch", "target"}, {"task": "id", "input": "", "output": ""}
    ),  # Inspect
    _RunFormat(
        {"response"}, {"responses": "response", "labels": "score"}, _lists_samples
    ),  # Qwen's
)


def runs(records: Iterable[Record], renames: Renames) -> Iterator[Record]:
    """Yield a source's records with the user's `renames`, and with those of their own program."""
    is_mapped = any(standard in _TEXTS and given for standard, given in renames)
    for record in records if is_mapped else _with_messages_joined(records):
        for run in _listed_in(record):
            yield renamed(run, renames)


def renamed(record: Record, renames: Renames) -> Record:
    """Give a record the user's `renames`, and those that its own program's format needs."""
    return record.rename(_usual_names(record, renames) + renames)


def _with_messages_joined(records: Iterable[Record]) -> Iterator[Record]:
    """Join records that are single messages into chats, by their file, array and chat id."""

    def chat_of(record: Record) -> tuple[str, int, str] | None:
        names = record.names()
        is_message = any(names >= keys for keys in _MESSAGES) and _TEXTS.isdisjoint(names)
        if not is_message or record.cells or not (record.file or record.array):
            return None
        return record.file, record.array, repr([record.at(name) for name in _CHAT_IDS])

    for place, group in itertools.groupby(records, chat_of):
        if place is None:
            yield from group
            continue
        items = list(group)
        turns = [dict(zip(item.keys, item.values, strict=True)) for item in items]
        joined = Record.of(items[0].where, turns)
        joined.file = items[0].file
        yield joined


def _listed_in(record: Record) -> list[Record]:
    """Return the runs that a whole file of results lists, or else the record itself."""
    for name in LISTS_OF_RUNS:
        listed = record.at(name) if record.has(name) else None
        if isinstance(listed, list) and listed and _is_run(listed[0]):
            listed_runs = [
                Record.of(f"{record.where}, in {name}[{i}]", r) for i, r in enumerate(listed)
            ]
            for run in listed_runs:
                run.file = record.file
            return listed_runs
    return [record]


def _is_run(value: Any) -> bool:
    return isinstance(value, Mapping) and "messages" in value


def _usual_names(record: Record, given: Renames) -> Renames:
    """Return the renames that a record's format needs, unless they clash with the `given` ones."""
    renames: dict[str, str] = {}
    for run_format in _formats_with(record.keys):
        if run_format.fits(record):
            renames = {
                o: t for o, t in run_format.renames.items() if _is_free(record, o, t)
            } | renames
    if record.has("epoch"):
        renames |= {name: path for name, path in _in_inspect(record) if not record.has(name)}
    taken = {name for pair in given for name in pair if name}
    return tuple(pair for pair in renames.items() if taken.isdisjoint(pair))


def _in_inspect(record: Record) -> Iterator[tuple[str, str]]:
    """Yield where Inspect has its only scorer's value, and the tools of a call to the model."""
    if isinstance(scores := unpacked(record.at("scores")), Mapping) and len(scores) == 1:
        yield "reward", f"scores.{column_name(*scores)}.value"
    events = record.at("events")
    for number, event in enumerate(events if isinstance(events, list) else ()):
        if isinstance(event, Mapping) and event.get("tools"):
            yield "tools", f"events.{number}.tools"
            return


def _is_free(record: Record, standard: str, column: str) -> bool:
    return not column or (record.at(column) is not None and not record.has(standard))


@functools.lru_cache(maxsize=64)
def _formats_with(keys: tuple[Any, ...]) -> list[_RunFormat]:
    names = set(map(column_name, keys))
    return [run_format for run_format in _FORMATS if run_format.columns <= names]
