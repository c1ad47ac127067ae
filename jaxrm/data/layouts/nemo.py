"""NeMo RL: a `context` of messages, and `completions` that each have a `rank`. Low is best."""

from jaxrm.data import chat
from jaxrm.data.draft import Draft
from jaxrm.data.layouts.base import Layout, Reading, chat_prompt_of, ranked, replies
from jaxrm.data.layouts.ultrafeedback import has_rated_completions
from jaxrm.data.record import Record, number


def _read(record: Record, reading: Reading) -> list[Draft]:
    completions = record.children("completions")
    if len(completions) < 2 and not reading.scoring:
        raise record.field_error("completions", "needs two or more items to rank")
    responses = [chat.content(item, "completion") for item in completions]
    merits = [-(reading.label(item, "rank", number) or 0.0) for item in completions]
    return [ranked(replies(chat_prompt_of(record, ["context"]), responses), merits)]


NEMO = Layout(
    "nemo",
    "preference",
    [("context", "completions")],
    _read,
    fits=lambda record: has_rated_completions(record) and not record.has("instruction"),
)
