"""RewardBench: right and wrong replies to a prompt, read as a chat. Version 2 has lists of each."""

from jaxrm.data.draft import Draft
from jaxrm.data.layouts.base import Layout, Reading, chat_prompt_of, ranked, replies
from jaxrm.data.layouts.pairs import SIDES
from jaxrm.data.layouts.rm_bench import has_styles
from jaxrm.data.record import Record, list_of, text, unpacked


def _is_version_2(record: Record) -> bool:
    chosen = record.raw("chosen")
    if record.cells and record.has("num_correct"):
        chosen = unpacked(chosen)
    return isinstance(chosen, list) and bool(chosen) and isinstance(chosen[0], str)


def _read(record: Record, reading: Reading) -> list[Draft]:
    if _is_version_2(record):
        chosen, rejected = (record.get(side, list_of(text)) for side in SIDES)
    else:
        chosen, rejected = ([record.get(side, text)] for side in SIDES)
    texts = replies(chat_prompt_of(record), chosen + rejected)
    return [ranked(texts, [1] * len(chosen) + [0] * len(rejected))]


def _fits(record: Record) -> bool:
    is_version_1 = record.has("subset") and record.has("chosen_model")
    if has_styles(record):
        return False
    return _is_version_2(record) or (is_version_1 and isinstance(record.raw("chosen"), str))


REWARDBENCH = Layout("rewardbench", "preference", [("prompt", *SIDES)], _read, fits=_fits)
