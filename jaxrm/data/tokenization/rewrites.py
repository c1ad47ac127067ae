"""Rewrites a text before it is rendered, as its tokenization asks."""

import dataclasses
from typing import TYPE_CHECKING

from jaxrm.data import forms
from jaxrm.data.forms import Chat, Plain, Templated, TextForm
from jaxrm.data.tokenization.mode import Counts
from jaxrm.data.tokenization.template import TurnMarks

if TYPE_CHECKING:
    from jaxrm.data.tokenization.texts import Tokenization


def rewritten(
    tokenization: "Tokenization", text: TextForm, counts: Counts
) -> tuple[TextForm, bool]:
    """Return `text` ready to be rendered, and whether it now holds escaped control tokens.

    What the example's metadata should say about the text is added to `counts`.
    """
    mode = tokenization.mode
    if isinstance(text, Chat) and mode.ending == "last_turn":
        text = _through_last_reply(text)
    if mode.purpose in ("score_text", "score_steps"):
        marks = tokenization.marks
        text = _with_last_reply_as_response(text, marks)
        if isinstance(text, Plain) and text.prompt and marks.before_reply:
            # Training takes such a prompt as plain text, and the model may have learnt so.
            counts["rendered_prompts"] += bool(marks.unended(text.prompt + text.response))
    counts["plain_texts"] += mode.expects_chats and isinstance(text, Plain)
    text, is_escaped = _without_forged_turns(tokenization, text, counts)
    if mode.purpose == "score_steps" and not text.step_ends:
        text = _in_steps(tokenization, text, counts)
    return text, is_escaped


def _through_last_reply(text: Chat) -> Chat:
    """Return a chat without the turns of users and tools that follow the assistant's last."""
    messages = text.messages
    replies = [index for index, turn in enumerate(messages) if turn.role == "assistant"]
    if not replies or replies[-1] == len(messages) - 1:
        return text
    start = min(len(text.prompt), replies[-1])
    return dataclasses.replace(
        text,
        prompt=messages[:start],
        response=messages[start : replies[-1] + 1],
        first_own=len(text.prompt) if text.first_own is None else text.first_own,
    )


def _with_last_reply_as_response(text: TextForm, marks: TurnMarks) -> TextForm:
    """Split a chat that a client has rendered as one string before its last reply."""
    if not isinstance(text, Templated) or text.prompt or not marks.before_reply:
        return text
    earlier, mark, reply = text.response.rpartition(marks.before_reply)
    opened = marks.thinking if reply.startswith(marks.thinking) else ""
    return Templated(earlier + mark + opened, reply.removeprefix(opened), is_open=text.is_open)


def _without_forged_turns(
    tokenization: "Tokenization", text: TextForm, counts: Counts
) -> tuple[TextForm, bool]:
    """Escape the control tokens that must stay text. Return the text, and whether it had any."""
    settings = tokenization.settings
    if settings.special_tokens == "auto":
        # A client that renders a chat itself may have its tools' turns in the response.
        is_parsed = settings.is_first_revision or not isinstance(text, Chat)
    else:
        is_parsed = settings.special_tokens == "parse"
    if not tokenization.mode.is_training:
        _, total = _escaped(tokenization, text, every_token=True)
        counts["control_tokens"] += total
        if not total:
            return text, False
    elif is_parsed:
        return text, False
    escaped, count = _escaped(tokenization, text, every_token=settings.special_tokens == "text")
    if is_parsed:
        counts["forged_turns"] += bool(count)
        return text, False
    return escaped, bool(count)


def _escaped(
    tokenization: "Tokenization", text: TextForm, every_token: bool
) -> tuple[TextForm, int]:
    """Return `text` with its control tokens escaped, and their count.

    Without `every_token`, only those that could forge a turn are escaped. A plain prompt is the
    user's own markup and stays as it is, and so does a text that has no prompt.
    """
    tokens = tokenization.control_tokens
    in_replies = tokens.every if every_token else tokens.ending_a_reply
    elsewhere = tokens.every if every_token else tokens.of_template
    names: list[str] = []
    if isinstance(text, Chat):
        turns = [
            tokens.escape(turn, in_replies if turn.role == "assistant" else elsewhere, names)
            for turn in text.messages
        ]
        schemas = tokens.escape(text.arguments.get("tools"), elsewhere, names)
        if names:
            text = text.with_messages(turns)
            text.arguments = text.arguments | ({"tools": schemas} if schemas else {})
    elif text.prompt:
        body = text.response
        if isinstance(text, Plain):
            body = body.removesuffix(tokenization.terminator or tokenization.marks.eos)
        escaped = tokens.escape(body, in_replies, names)
        if names:
            text = dataclasses.replace(text, response=escaped + text.response[len(body) :])
    return text, len(names)


def _in_steps(tokenization: "Tokenization", text: TextForm, counts: Counts) -> TextForm:
    """Return the text that its record would give if it listed its response's parts as `steps`."""
    settings = tokenization.settings
    if not isinstance(text, Chat) and not text.prompt:
        counts["unmarked_responses"] += 1
        if "\n" in text.response.rstrip():
            first_line, rest = text.response.split("\n", 1)
            text = dataclasses.replace(text, prompt=first_line + "\n", response=rest)
        elif tokenization.mode.from_elsewhere:
            return text
    if isinstance(text, Chat) and text.response == []:
        counts["unmarked_responses"] += 1
        return text
    reply = text.response if isinstance(text.response, str) else text.response[-1].content
    if isinstance(text, Plain):
        reply = reply.removesuffix(tokenization.terminator)
        if settings.prompt_ends_line:
            text = dataclasses.replace(text, prompt=forms.ending_its_line(text.prompt))
    reply, ends = forms.joined(_split_steps(tokenization, reply), settings.step_separator)
    if isinstance(text.response, str):
        return dataclasses.replace(text, response=reply, step_ends=ends)
    assert isinstance(text, Chat)
    response = [*text.response[:-1], text.response[-1].but(content=reply)]
    return dataclasses.replace(text, response=response, step_ends=ends)


def _split_steps(tokenization: "Tokenization", reply: str) -> list[str]:
    settings = tokenization.settings
    separator = settings.step_separator
    if settings.step_break and not (separator and separator in reply):
        parts = reply.split(settings.step_break)
        return [part for part in parts if settings.blank_steps or part.strip()] or [""]
    if settings.blank_steps and separator:
        return reply.split(separator)
    return forms.steps_of(reply, separator)
