"""HelpSteer: a response rated on five attributes, or two responses and a graded preference."""

from jaxrm.data import chat
from jaxrm.data.draft import Draft
from jaxrm.data.layouts.base import Layout, Reading, chat_prompt_of, ranked, replies
from jaxrm.data.layouts.value import with_attributes
from jaxrm.data.record import Record, number

ATTRIBUTES = ("helpfulness", "correctness", "coherence", "complexity", "verbosity")

_PAIRS = (
    ("context", "response1", "response2", "overall_preference"),  # HelpSteer3
    ("prompt", "response_1", "response_2", "preference_strength"),  # HelpSteer2
)


def _read_ratings(record: Record, reading: Reading) -> list[Draft]:
    return with_attributes(record, reading, ATTRIBUTES)


def _read_pair(record: Record, reading: Reading) -> list[Draft]:
    prompt, *responses, grade = _PAIRS[0] if record.has("context") else _PAIRS[1]
    texts = replies(chat_prompt_of(record, [prompt]), [chat.content(record, r) for r in responses])
    # A grade above zero favours the second response.
    return [ranked(texts, [0, reading.label(record, grade, number) or 0])]


RATINGS = Layout(
    "helpsteer",
    "labelled",
    [("prompt", "response", name) for name in ATTRIBUTES],
    _read_ratings,
    labels=ATTRIBUTES,
)
PAIRS = Layout("helpsteer_pairs", "preference", _PAIRS, _read_pair)
