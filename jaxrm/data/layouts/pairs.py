"""`chosen` and `rejected`, as text or messages: TRL's, hh-rlhf's and LLaMA-Factory's pairs."""

from collections.abc import Sequence

from jaxrm.data import chat
from jaxrm.data.draft import Draft, DraftText
from jaxrm.data.layouts.base import Layout, Reading, prompt_of, ranked, replies
from jaxrm.data.layouts.context import PROMPTS
from jaxrm.data.prefixes import common_start
from jaxrm.data.record import Record, number, probability

SIDES = ("chosen", "rejected")

_SPELLINGS = [SIDES, *((f"chosen_{x}", f"rejected_{x}") for x in ("messages", "response"))]
_REPLY_MARK = "\n\nAssistant:"


def pair(
    record: Record, reading: Reading, prompt: chat.Content, sides: Sequence[str] = SIDES
) -> list[Draft]:
    return judged_pair(record, reading, prompt, *(chat.content(record, side) for side in sides))


def judged_pair(
    record: Record,
    reading: Reading,
    prompt: chat.Content,
    chosen: chat.Content,
    rejected: chat.Content,
) -> list[Draft]:
    """The two sides after this prompt, with the optional `tie` and `preference`."""
    chats = [side for side in (chosen, rejected) if isinstance(side, list)]
    if len(chats) == 1 and isinstance(prompt, str) and chats[0][0]["role"] == "assistant":
        raise record.error("chosen and rejected should both be text, or both be messages")
    if not prompt and isinstance(chosen, str) and isinstance(rejected, str):
        texts = _whole_texts(chosen, rejected)
    else:
        texts = replies(prompt, [chosen, rejected])
    draft = ranked(texts, [1, 1 if reading.extra(record, "tie", number) else 0])
    if (preference := reading.extra(record, "preference", probability)) is not None:
        draft.preference = preference
    return [draft]


def _whole_texts(chosen: str, rejected: str) -> list[DraftText]:
    """In a transcript, the prompt ends where the last reply that both texts reach begins."""
    before, mark, _ = common_start(chosen, rejected).rpartition(_REPLY_MARK)
    prompt = before + mark
    return [DraftText(prompt, side[len(prompt) :], whole=True) for side in (chosen, rejected)]


def _read(record: Record, reading: Reading) -> list[Draft]:
    sides = next((names for names in _SPELLINGS if record.first_of(names)), SIDES)
    is_plain = isinstance(record.raw(sides[0]), str)
    if record.first_of(PROMPTS) or (reading.prompted and is_plain and not reading.scoring):
        return pair(record, reading, prompt_of(record, PROMPTS), sides)
    return pair(record, reading, "", sides)


PAIRS = Layout("pairs", "preference", [SIDES], _read)
NAMED = Layout(
    "named_pairs", "preference", _SPELLINGS[1:], _read, fits=lambda r: not r.first_of(SIDES)
)
