"""These are the layouts of benchmarks and rated data sets, as their authors publish them."""

import re
from typing import Any

from jaxrm.data import chat
from jaxrm.data.columns import column_name
from jaxrm.data.draft import Draft
from jaxrm.data.forms import Chat, Plain
from jaxrm.data.layouts.base import (
    BuiltinLayout,
    ReadOptions,
    chat_prompt_of,
    each,
    one_each,
    ranked,
    replies,
)
from jaxrm.data.layouts.context import PROMPTS
from jaxrm.data.layouts.pairs import SIDES
from jaxrm.data.layouts.texts import with_attributes
from jaxrm.data.message import Message, Messages
from jaxrm.data.record import (
    BadValue,
    Record,
    integer,
    list_of,
    number,
    text,
    unpacked,
)

# Chatbot Arena: sides A and B, read as chats, and a winner or a tie.

_CONVERSATIONS = ("conversation_a", "conversation_b")
_RESPONSES = ("response_a", "response_b")
_FLAGS = ("winner_model_a", "winner_model_b")
_MERITS = {
    **dict.fromkeys(["model_a", "response_a", "a", "a>b", "a>>b"], (1.0, 0.0)),
    **dict.fromkeys(["model_b", "response_b", "b", "b>a", "b>>a"], (0.0, 1.0)),
    **dict.fromkeys(["tie", "tie_(bothbad)", "both_bad", "a=b"], (0.0, 0.0)),
}


def _arena_winner(value: Any) -> tuple[float, float]:
    if (merits := _MERITS.get(re.sub(r"_?([>=])_?", r"\1", column_name(value)))) is None:
        raise BadValue("model_a, model_b or tie, or as A>B", value)
    return merits


def _read_arena(record: Record, options: ReadOptions) -> list[Draft]:
    if record.first_of(_FLAGS):
        merits = [options.label(record, flag, number) or 0.0 for flag in _FLAGS]
    else:
        name = record.first_of(("winner", "label")) or "winner"  # JudgeBench has the second.
        merits = list(options.label(record, name, _arena_winner) or (0.0, 0.0))
    return [ranked(_sides(record), merits)]


def _sides(record: Record) -> list[Plain | Chat]:
    if record.first_of(_CONVERSATIONS):
        return replies("", [record.get(name, chat.messages) for name in _CONVERSATIONS])
    if record.first_of(_FLAGS) and isinstance(unpacked(record.raw("prompt")), list):
        return replies("", [_rounds(record, name) for name in _RESPONSES])
    return replies(chat_prompt_of(record), [chat.content(record, name) for name in _RESPONSES])


def _rounds(record: Record, name: str) -> Messages:
    """Read one side of the Kaggle release, which lists each round. A null reply is an empty one."""
    prompts = record.get("prompt", list_of(text))
    answers = record.get(name, list_of(lambda value: "" if value is None else text(value)))
    one_each(record, name, answers, len(prompts), "prompts")
    return [
        message
        for asked, answered in zip(prompts, answers, strict=True)
        for message in (Message("user", asked), Message("assistant", answered))
    ]


ARENA = BuiltinLayout(
    "arena", "preference", [_CONVERSATIONS, *each(PROMPTS, *_RESPONSES)], _read_arena
)


# LLMBar: `output_1` and `output_2`, read as chats, and in `label` the better one's number.

_OUTPUTS = ("output_1", "output_2")


def _better_output(value: Any) -> int:
    if isinstance(value, bool) or (winner := integer(value)) not in (0, 1, 2):
        raise BadValue("1 or 2, the number of the better output, or 0 for a tie", value)
    return winner


def _read_llmbar(record: Record, options: ReadOptions) -> list[Draft]:
    name = record.first_of(["label", "preference"]) or "label"  # AlpacaFarm has the second.
    winner = options.label(record, name, _better_output)
    texts = replies(chat_prompt_of(record), [chat.content(record, side) for side in _OUTPUTS])
    return [ranked(texts, [winner == 1, winner == 2])]


LLMBAR = BuiltinLayout(
    "llmbar",
    "preference",
    each(PROMPTS, *_OUTPUTS),
    _read_llmbar,
    fits=lambda r: not r.has("chosen"),
)


# HelpSteer: a response rated on five attributes, or two responses and a graded preference.

ATTRIBUTES = ("helpfulness", "correctness", "coherence", "complexity", "verbosity")

_PAIRS = (
    ("context", "response1", "response2", "overall_preference"),  # HelpSteer3
    ("prompt", "response_1", "response_2", "preference_strength"),  # HelpSteer2
)


def _read_ratings(record: Record, options: ReadOptions) -> list[Draft]:
    return with_attributes(record, options, ATTRIBUTES)


def _read_graded_pair(record: Record, options: ReadOptions) -> list[Draft]:
    prompt, *responses, grade = _PAIRS[0] if record.has("context") else _PAIRS[1]
    texts = replies(chat_prompt_of(record, [prompt]), [chat.content(record, r) for r in responses])
    # A grade above zero favours the second response.
    return [ranked(texts, [0, options.label(record, grade, number) or 0])]


HELPSTEER = BuiltinLayout(
    "helpsteer",
    "labelled",
    [("prompt", "response", name) for name in ATTRIBUTES],
    _read_ratings,
    labels=ATTRIBUTES,
)
HELPSTEER_PAIRS = BuiltinLayout("helpsteer_pairs", "preference", _PAIRS, _read_graded_pair)


# RM-Bench: a right and a wrong reply, each concise, detailed, and detailed in Markdown.

STYLES = 3


def _has_styles(record: Record) -> bool:
    """Return whether a record is RM-Bench's, and not from RewardBench 2's subset Ties."""
    sides = (unpacked(record.raw(side)) if record.cells else record.raw(side) for side in SIDES)
    if not all(isinstance(s, list) and len(s) == STYLES and isinstance(s[0], str) for s in sides):
        return False
    return not record.has("num_correct") and str(record.raw("subset")).lower() != "ties"


def _read_rm_bench(record: Record, options: ReadOptions) -> list[Draft]:
    chosen, rejected = (
        one_each(record, side, record.get(side, list_of(text)), STYLES, "styles") for side in SIDES
    )
    draft = ranked(replies(chat_prompt_of(record), chosen + rejected), [1] * STYLES + [0] * STYLES)
    if not options.scoring:  # The benchmark averages over its domains.
        draft.subset = record.optional("domain", text) or ""
    return [draft]


RM_BENCH = BuiltinLayout(
    "rm_bench", "preference", [("prompt", *SIDES)], _read_rm_bench, fits=_has_styles
)


# RewardBench: right and wrong replies to a prompt, read as a chat. Version 2 has lists of each.


def _is_version_2(record: Record) -> bool:
    chosen = record.raw("chosen")
    if record.cells and record.has("num_correct"):
        chosen = unpacked(chosen)
    return isinstance(chosen, list) and bool(chosen) and isinstance(chosen[0], str)


def _read_rewardbench(record: Record, options: ReadOptions) -> list[Draft]:
    if _is_version_2(record):
        chosen, rejected = (record.get(side, list_of(text)) for side in SIDES)
    else:
        chosen, rejected = ([record.get(side, text)] for side in SIDES)
    texts = replies(chat_prompt_of(record), chosen + rejected)
    return [ranked(texts, [1] * len(chosen) + [0] * len(rejected))]


def _is_rewardbench(record: Record) -> bool:
    is_version_1 = record.has("subset") and record.has("chosen_model")
    if _has_styles(record):
        return False
    return _is_version_2(record) or (is_version_1 and isinstance(record.raw("chosen"), str))


REWARDBENCH = BuiltinLayout(
    "rewardbench", "preference", [("prompt", *SIDES)], _read_rewardbench, fits=_is_rewardbench
)
