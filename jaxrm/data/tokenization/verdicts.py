"""Puts a verdict's question to a chat, and ends the text where the answer would start."""

import itertools

from jaxrm.data.forms import Chat, Templated
from jaxrm.data.message import Call, Message, Messages
from jaxrm.data.prefixes import common_end, common_start
from jaxrm.data.tokenization.reasoning import (
    REASONING,
    THINK,
    THOUGHT,
    last_thought,
    with_think_tags,
)
from jaxrm.data.tokenization.rendered import Rendered
from jaxrm.data.tokenization.replies import ANY_QUESTION, CONTINUE, ReplyRenderer
from jaxrm.data.tokenization.template import OPEN_REPLY, STAND_IN, Arguments, TemplateRefusal

_WITHOUT_THINKING = {"enable_thinking": False, "thinking": False}
_END_OF_THOUGHT = f"\n{THOUGHT}\n\n"


class VerdictRenderer:
    """This ends a chat with a question, if any, as a user's turn, and then a generation prompt."""

    def __init__(self, replies: ReplyRenderer) -> None:
        self._replies = replies
        self._template = replies.template
        self._openings: dict[str, tuple[str, str]] = {}

    def render(self, text: Chat, question: str) -> Rendered:
        """Render a chat. Its ending is all that follows the text of the chat's own last turn."""
        *before, last = messages = text.messages
        framed = [*before, _with_stand_in(last)]
        whole = self._with_question(messages, text.arguments, question)
        ending = common_end(whole, self._with_question(framed, text.arguments, question))
        keeps_reasoning = question and not self._template.settings.is_first_revision
        if keeps_reasoning and (count := _through_reasoning(messages)):
            # A later user's turn makes templates drop the reasoning that it may ask about.
            through_reply = messages[:count]
            other = [*through_reply[:-1], _with_stand_in(through_reply[-1])]
            written = self._alone(through_reply, text.arguments)
            body_with_reasoning = written.removesuffix(
                common_end(written, self._alone(other, text.arguments))
            )
            later = self._with_question(other + messages[count:], text.arguments, question)
            whole = body_with_reasoning + common_end(whole, later)
        start = 0
        if text.prompt and text.response != []:
            start = len(common_start(self._replies.prompt(text), whole))
        body = whole.removesuffix(ending)
        if not text.arguments.get(CONTINUE):
            ending = self._up_to_answer(ending, text.arguments)
        return Rendered(body + ending, True, start, ending=ending)

    def after(self, text: Templated, body: str, question: str) -> tuple[str, str]:
        """Return the `body` of a chat that a client has rendered, and what asks the question."""
        stops_in_turn = text.is_open and not self._template.settings.is_first_revision
        is_open = not text.response or stops_in_turn
        if is_open and not question:
            return self._up_to_answer(body, {}), ""
        reply = [Message("assistant", "A")] if text.prompt else []
        return body, self.render(Chat([Message("user", "Q")], reply), question).ending

    def answer_opening(self, arguments: Arguments) -> tuple[str, str]:
        """Return the generation prompt, and the same as it is just before an answer's first word.

        Both start at the end of the question. The second has an empty thought or a channel's name.
        """
        arguments = {key: value for key, value in arguments.items() if key != "tools"}
        if (key := repr(arguments)) not in self._openings:
            self._openings = {key: self._find_opening(arguments)}
        return self._openings[key]

    def _find_opening(self, arguments: Arguments) -> tuple[str, str]:
        def after_question(replies: Messages, more: Arguments) -> str:
            text = self._template.render([ANY_QUESTION, *replies], arguments | more)
            return text.rpartition(ANY_QUESTION.content)[2].partition(STAND_IN)[0]

        prompt = after_question([], OPEN_REPLY)
        if self._template.settings.is_first_revision:
            return prompt, prompt
        answered = after_question([Message("assistant", STAND_IN)], {})
        for opening in (prompt, after_question([], OPEN_REPLY | _WITHOUT_THINKING), answered):
            if THOUGHT in with_think_tags(last_thought(opening)):
                return prompt, opening
        if last_thought(prompt).startswith(THINK):
            return prompt, prompt + _END_OF_THOUGHT
        marks = [pair for pair in zip(*REASONING, strict=True) if pair[0] in self._template.source]
        if marks and arguments.get("enable_thinking") and not self._template.marks.channel:
            return prompt, prompt + "\n".join(marks[0])  # The model would open the thought itself.
        return prompt, answered if answered.startswith(prompt) else prompt

    def _up_to_answer(self, text: str, arguments: Arguments) -> str:
        """Return `text` with its generation prompt changed to end just before the answer."""
        if self._template.settings.is_first_revision:
            return text
        prompt, opening = self.answer_opening(arguments)
        shared = common_start(prompt, opening)
        # What ends the question's turn may differ, so only the prompt's last mark is compared.
        if text.endswith(prompt[max(shared.rfind("<"), 0) :]):
            text = text.removesuffix(prompt.removeprefix(shared)) + opening.removeprefix(shared)
        elif last_thought(text).rstrip() == THINK:
            text += _END_OF_THOUGHT
        return text

    def _alone(self, turns: Messages, arguments: Arguments) -> str:
        replies = ReplyRenderer(self._template, "templated")
        return replies.render(Chat(turns[:-1], turns[-1:], arguments=arguments)).text

    def _with_question(self, messages: Messages, arguments: Arguments, question: str) -> str:
        if not question:
            return self._replies.left_open(messages, arguments)
        try:
            return self._replies.left_open([*messages, Message("user", question)], arguments)
        except TemplateRefusal:  # Some templates take no two turns of the user in a row.
            *before, last = messages
            if last.role != "user":
                raise
            joined = last.but(content=f"{last.content}\n{question}")
            return self._replies.left_open([*before, joined], arguments)


def _with_stand_in(turn: Message) -> Message:
    """Change the last thing that a template prints of a turn."""
    if not turn.calls:
        return turn.but(content=STAND_IN)
    *calls, last = turn.calls
    return turn.but(calls=(*calls, Call(last.name, {STAND_IN: STAND_IN}, last.id)))


def _through_reasoning(turns: Messages) -> int:
    """Return how many turns end with the assistant's last, or 0 if it has not reasoned for that."""
    count = max((n + 1 for n, turn in enumerate(turns) if turn.role == "assistant"), default=0)
    since_asked = itertools.takewhile(lambda turn: turn.role != "user", reversed(turns[:count]))
    replies = (turn for turn in since_asked if turn.role == "assistant")
    has_reasoned = any(t.reasoning or THOUGHT in with_think_tags(t.content) for t in replies)
    return count if has_reasoned else 0
