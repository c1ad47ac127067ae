"""UltraFeedback as released: `completions` with scores, read as chats. Its pairs are `pairs`."""

from jaxrm.data.draft import Draft
from jaxrm.data.layouts.base import Layout, Reading, chat_prompt_of, ranked, replies
from jaxrm.data.record import Record, number, text, unpacked

# The first is the mean of the four aspect ratings; the second comes from a separate critique.
_SCORES = ("fine_grained_score", "overall_score")


def _read(record: Record, reading: Reading) -> list[Draft]:
    if unpacked(record.raw("completions")) == [] and not reading.scoring:
        return []
    completions = record.children("completions")
    responses = [completion.get("response", text) for completion in completions]
    name = completions[0].first_of(_SCORES) or _SCORES[0]
    scores = [reading.label(completion, name, number) or 0.0 for completion in completions]
    if len(completions) < 2 and not reading.scoring:
        return []
    return [ranked(replies(chat_prompt_of(record), responses), scores)]


def has_rated_completions(record: Record) -> bool:
    completions = unpacked(record.raw("completions"))
    return isinstance(completions, list) and any(isinstance(item, dict) for item in completions)


ULTRAFEEDBACK = Layout(
    "ultrafeedback",
    "preference",
    [("instruction", "completions")],
    _read,
    fits=has_rated_completions,
)
