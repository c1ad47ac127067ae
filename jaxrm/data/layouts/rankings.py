"""These are the layouts of a prompt with several responses."""

from jaxrm.data import chat
from jaxrm.data.draft import Draft
from jaxrm.data.forms import Chat, Plain
from jaxrm.data.layouts.base import (
    PROMPTS_OR_CHATS,
    BuiltinLayout,
    ReadOptions,
    chat_prompt_of,
    each,
    has_prompt,
    one_each,
    prompt_of,
    ranked,
    replies,
)
from jaxrm.data.layouts.texts import outcome
from jaxrm.data.message import Content
from jaxrm.data.record import Record, list_of, number, text, unpacked

# A prompt with a list of responses: ranked, scored, labelled, or only to be scored.


def _texts(record: Record) -> list[Plain | Chat]:
    def response(value: object) -> Content:
        return chat.messages(value) if isinstance(value, list | dict) else text(value)

    return replies(prompt_of(record), record.get("responses", list_of(response)))


def _read_ranking(record: Record, options: ReadOptions) -> list[Draft]:
    texts = _texts(record)
    if len(texts) < 2 and not options.scoring:
        raise record.field_error("responses", "needs two or more items to rank")
    has_scores = record.has("scores") and not record.has("ranks")
    name = "scores" if has_scores else "ranks"
    sign = 1 if has_scores else -1
    values = options.label(record, name, list_of(number)) or [0.0] * len(texts)
    one_each(record, name, values, len(texts), "responses")
    return [ranked(texts, [sign * value for value in values])]


def _read_labelled(record: Record, options: ReadOptions) -> list[Draft]:
    texts = _texts(record)
    labels = options.label(record, "labels", list_of(outcome))
    if labels is not None:
        one_each(record, "labels", labels, len(texts), "responses")
    for i, draft in enumerate(texts):
        draft.labels = [None if labels is None else labels[i]]
    return [Draft([draft]) for draft in texts]


def _read_unlabelled(record: Record, options: ReadOptions) -> list[Draft]:
    return [Draft([draft]) for draft in _texts(record)]


def _lists_texts(record: Record) -> bool:
    responses = unpacked(record.raw("responses"))
    return isinstance(responses, list) and all(isinstance(item, str) for item in responses)


RANKING = BuiltinLayout(
    "ranking",
    "preference",
    each(PROMPTS_OR_CHATS, "responses", ["ranks", "scores"]),
    _read_ranking,
    fits=has_prompt,
)
LABELLED = BuiltinLayout(
    "labelled_responses",
    "labelled",
    each(PROMPTS_OR_CHATS, "responses", "labels"),
    _read_labelled,
    holds_samples=_lists_texts,
    fits=has_prompt,
    nested=True,
)
RESPONSES = BuiltinLayout(
    "responses",
    "text",
    each(PROMPTS_OR_CHATS, "responses"),
    _read_unlabelled,
    fits=has_prompt,
    nested=True,
)


# UltraFeedback as released: `completions` with scores, read as chats. Its pairs are `pairs`.

# The first is the mean of the four aspect ratings; the second comes from a separate critique.
_SCORES = ("fine_grained_score", "overall_score")


def _read_ultrafeedback(record: Record, options: ReadOptions) -> list[Draft]:
    if unpacked(record.raw("completions")) == [] and not options.scoring:
        return []
    completions = record.children("completions")
    responses = [completion.get("response", text) for completion in completions]
    name = completions[0].first_of(_SCORES) or _SCORES[0]
    scores = [options.label(completion, name, number) or 0.0 for completion in completions]
    if len(completions) < 2 and not options.scoring:
        return []
    return [ranked(replies(chat_prompt_of(record), responses), scores)]


def has_rated_completions(record: Record) -> bool:
    completions = unpacked(record.raw("completions"))
    return isinstance(completions, list) and any(isinstance(item, dict) for item in completions)


ULTRAFEEDBACK = BuiltinLayout(
    "ultrafeedback",
    "preference",
    [("instruction", "completions")],
    _read_ultrafeedback,
    fits=has_rated_completions,
)


# NeMo RL: a `context` of messages, and `completions` that each have a `rank`. Low is best.


def _read_nemo(record: Record, options: ReadOptions) -> list[Draft]:
    completions = record.children("completions")
    if len(completions) < 2 and not options.scoring:
        raise record.field_error("completions", "needs two or more items to rank")
    responses = [chat.content(item, "completion") for item in completions]
    merits = [-(options.label(item, "rank", number) or 0.0) for item in completions]
    return [ranked(replies(chat_prompt_of(record, ["context"]), responses), merits)]


NEMO = BuiltinLayout(
    "nemo",
    "preference",
    [("context", "completions")],
    _read_nemo,
    fits=lambda record: has_rated_completions(record) and not record.has("instruction"),
)
