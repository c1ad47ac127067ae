"""`chosen` and `rejected`, as text or messages: TRL's preference types, and hh-rlhf."""

from jaxrm.data import chat
from jaxrm.data.draft import Draft, DraftText
from jaxrm.data.layouts.base import PROMPTS, Layout, Reading, prompt_of, ranked, replies
from jaxrm.data.prefixes import common_start
from jaxrm.data.record import Record, number, probability

SIDES = ("chosen", "rejected")

_REPLY_MARK = "\n\nAssistant:"


def pair(record: Record, reading: Reading, prompt: chat.Content) -> list[Draft]:
    """The two sides after this prompt, with the optional `tie` and `preference`."""
    chosen, rejected = (chat.content(record, side) for side in SIDES)
    if isinstance(chosen, str) != isinstance(rejected, str):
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
    is_plain = isinstance(record.raw("chosen"), str)
    if record.first_of(PROMPTS) or (reading.prompted and is_plain and not reading.scoring):
        return pair(record, reading, prompt_of(record))
    return pair(record, reading, "")


PAIRS = Layout("pairs", "preference", [SIDES], _read)
