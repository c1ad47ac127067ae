"""These are the layouts of a chosen and a rejected text, as trainers save them."""

from collections.abc import Sequence

from jaxrm.data import chat
from jaxrm.data.draft import Draft
from jaxrm.data.forms import Chat, Plain
from jaxrm.data.layouts.base import (
    RESPONSES,
    BuiltinLayout,
    ReadOptions,
    chat_prompt_of,
    each,
    prompt_of,
    ranked,
    replies,
)
from jaxrm.data.layouts.context import CHATS, PROMPTS, two_texts
from jaxrm.data.layouts.texts import single_text
from jaxrm.data.message import Content, as_turns
from jaxrm.data.prefixes import common_start
from jaxrm.data.record import BadRecord, Record, number, probability

# `chosen` and `rejected`, as text or messages: TRL's, hh-rlhf's and LLaMA-Factory's pairs.

SIDES = ("chosen", "rejected")

_SPELLINGS = [SIDES, *((f"chosen_{x}", f"rejected_{x}") for x in ("messages", "response"))]
_REPLY_MARK = "\n\nAssistant:"


def pair(
    record: Record, options: ReadOptions, prompt: Content, sides: Sequence[str] = SIDES
) -> list[Draft]:
    return judged_pair(record, options, prompt, *(chat.content(record, side) for side in sides))


def judged_pair(
    record: Record,
    options: ReadOptions,
    prompt: Content,
    chosen: Content,
    rejected: Content,
) -> list[Draft]:
    """Return the draft of two sides after `prompt`, with the optional `tie` and `preference`."""
    chats = [side for side in (chosen, rejected) if isinstance(side, list)]
    if len(chats) == 1 and isinstance(prompt, str) and chats[0][0].role == "assistant":
        raise record.error("chosen and rejected should both be text, or both be messages")
    if not prompt and isinstance(chosen, str) and isinstance(rejected, str):
        texts = _whole_texts(chosen, rejected)
    else:
        texts = replies(prompt, [chosen, rejected])
    draft = ranked(texts, [1, 1 if options.extra(record, "tie", number) else 0])
    if (preference := options.extra(record, "preference", probability)) is not None:
        draft.preference = preference
    return [draft]


def _whole_texts(chosen: str, rejected: str) -> list[Plain | Chat]:
    """Split two whole texts. A transcript's prompt ends where the last shared reply begins."""
    before, mark, _ = common_start(chosen, rejected).rpartition(_REPLY_MARK)
    prompt = before + mark
    return [Plain(prompt, side[len(prompt) :], in_one_piece=True) for side in (chosen, rejected)]


def _read_pair(record: Record, options: ReadOptions) -> list[Draft]:
    sides = next((names for names in _SPELLINGS if record.first_of(names)), SIDES)
    is_plain = isinstance(record.raw(sides[0]), str)
    if record.first_of(PROMPTS) or (options.prompted and is_plain and not options.scoring):
        return pair(record, options, prompt_of(record, PROMPTS), sides)
    return pair(record, options, "", sides)


PAIRS = BuiltinLayout("pairs", "preference", [SIDES], _read_pair)
NAMED = BuiltinLayout(
    "named_pairs", "preference", _SPELLINGS[1:], _read_pair, fits=lambda r: not r.first_of(SIDES)
)


# ShareGPT pairs: a conversation, and two last turns for it.

_CHATS = ("conversations", "messages", "conversation", "context")


def _read_sharegpt(record: Record, options: ReadOptions) -> list[Draft]:
    prompt = chat_prompt_of(record, _CHATS)
    chosen = as_turns(chat.content(record, "chosen"), "assistant")
    ends_with_chosen = len(prompt) > len(chosen) and prompt[-len(chosen) :] == chosen
    return pair(record, options, prompt[: -len(chosen)] if ends_with_chosen else prompt)


def _holds_the_prompt(record: Record) -> bool:
    """Return whether the chat column is the prompt. UltraFeedback's repeats the chosen chat."""
    name = record.first_of(_CHATS) or ""
    try:
        turns = chat.content(record, name)
        chosen = chat.content(record, "chosen")
    except BadRecord:
        return name != "context" and not record.first_of(PROMPTS)
    if isinstance(turns, str):
        return name != "context" and not record.first_of(PROMPTS)
    if turns[-1].role != "assistant":
        return True
    return not (record.first_of(PROMPTS) or chosen[:1] == turns[:1])


SHAREGPT = BuiltinLayout(
    "sharegpt", "preference", each(_CHATS, *SIDES), _read_sharegpt, fits=_holds_the_prompt
)


# ms-swift: a chat, and in `rejected_response` or `rejected_messages` a worse one.

_REJECTED = ("rejected_response", "rejected_messages")


def _read_swift(record: Record, options: ReadOptions) -> list[Draft]:
    text = single_text(record)
    chosen = [*as_turns(text.prompt, "user"), *as_turns(text.response, "assistant")]
    rejected = chat.content(record, record.first_of(_REJECTED) or _REJECTED[0])
    if not text.response and chosen[-1].role != "assistant":
        raise record.error("the chat should end with the better reply")
    return judged_pair(record, options, "", chosen, rejected)


SWIFT = BuiltinLayout(
    "swift",
    "preference",
    [*each(CHATS, _REJECTED), *each(PROMPTS, RESPONSES, _REJECTED)],
    _read_swift,
    fits=lambda record: not record.first_of(["chosen", "chosen_messages", "chosen_response"]),
)


# Alpaca pairs: `instruction`, with optional `input`, `system` and `history`, read as a chat.


def _read_alpaca(record: Record, options: ReadOptions) -> list[Draft]:
    prompt = chat_prompt_of(record, ["instruction"])
    if record.has("chosen") or not record.has("output"):
        return pair(record, options, prompt)
    return [ranked(replies(prompt, record.get("output", two_texts)), [1, 0])]


def _has_two_sides(record: Record) -> bool:
    """Return whether a record is an Alpaca pair. The older form lists both sides in `output`."""
    has_two = record.has("chosen") or isinstance(record.raw("output"), list)
    return has_two and not record.has("prompt")


ALPACA = BuiltinLayout(
    "alpaca",
    "preference",
    [("instruction", *SIDES), ("instruction", "output")],
    _read_alpaca,
    fits=_has_two_sides,
)
