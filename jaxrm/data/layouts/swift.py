"""ms-swift: a chat, and in `rejected_response` or `rejected_messages` a worse one."""

from jaxrm.data import chat
from jaxrm.data.draft import Draft
from jaxrm.data.layouts.base import RESPONSES, Layout, Reading, each
from jaxrm.data.layouts.context import CHATS, PROMPTS
from jaxrm.data.layouts.pairs import judged_pair
from jaxrm.data.layouts.text import single_text
from jaxrm.data.record import Record

_REJECTED = ("rejected_response", "rejected_messages")


def _read(record: Record, reading: Reading) -> list[Draft]:
    text = single_text(record)
    chosen = [*chat.as_turns(text.prompt, "user"), *chat.as_turns(text.response, "assistant")]
    rejected = chat.content(record, record.first_of(_REJECTED) or _REJECTED[0])
    if not text.response and chosen[-1]["role"] != "assistant":
        raise record.error("the chat should end with the better reply")
    return judged_pair(record, reading, "", chosen, rejected)


SWIFT = Layout(
    "swift",
    "preference",
    [*each(CHATS, _REJECTED), *each(PROMPTS, RESPONSES, _REJECTED)],
    _read,
    fits=lambda record: not record.first_of(["chosen", "chosen_messages", "chosen_response"]),
)
