"""Renders a chat as a string, with the spans of the model's turns and steps."""

import bisect
import dataclasses

from jaxrm.data.forms import Chat
from jaxrm.data.message import Messages
from jaxrm.data.tokenization.omissions import OmissionFinder
from jaxrm.data.tokenization.rendered import Rendered, RenderedTurn
from jaxrm.data.tokenization.replies import ANY_QUESTION, ReplyRenderer
from jaxrm.data.tokenization.template import Template, TemplateRefusal
from jaxrm.data.tokenization.turns import NO_TURN, ChatSoFar, TurnRenderer
from jaxrm.data.tokenization.verdicts import VerdictRenderer


class Chats:
    """This renders chats with one template. Any `question`, even "", asks for a verdict.

    A chat may bring its own wording of that question.
    """

    def __init__(self, template: Template, question: str | None = None) -> None:
        self.template = template
        self._replies = ReplyRenderer(template, template.settings.replies)
        self.verdicts = VerdictRenderer(self._replies)
        self._question = question
        self._omissions = OmissionFinder(lambda text: self._render(self._prepared(text)).text)

    def _render(self, text: Chat, wording: str = "") -> Rendered:
        if self._question is None:
            return self._replies.render(text)
        return self.verdicts.render(text, wording or self._question)

    def render(
        self, text: Chat, first_turn: int | None = None, masks: bool = False, wording: str = ""
    ) -> Rendered:
        """Render a chat, with spans for the assistant's turns from message `first_turn` on.

        With `masks`, a turn whose weight is 0 gets an empty span, as does a chat without any turn.
        A lone reply needs no span but the response's.
        """
        prepared = self._prepared(text)
        messages = text.messages
        rendered = self._render(prepared, wording)
        omissions = self._omissions.of(text, rendered.text)
        if first_turn is None:
            return dataclasses.replace(rendered, omissions=omissions) if omissions else rendered
        numbers = [n for n in range(first_turn, len(messages)) if messages[n].role == "assistant"]
        masked = {n for n in numbers if masks and messages[n].weight == 0}
        if numbers == [len(text.prompt)] == [len(messages) - 1] and text.prompt and not masked:
            return dataclasses.replace(rendered, omissions=omissions)

        def checked(number: int, chat: ChatSoFar) -> ChatSoFar:
            if number in masked or not chat[0]:
                return NO_TURN
            alone = Chat([ANY_QUESTION], [messages[number]], arguments=text.arguments)
            omissions.extend(self._omissions.of(alone, chat[0][chat[1] :], needs_reply=False))
            return chat

        renderer = self._turn_renderer(prepared, rendered.text, wording)
        turns = renderer.turns(numbers, checked) or [RenderedTurn()]
        greetings = bisect.bisect_left(numbers, text.task)
        return dataclasses.replace(rendered, turns=turns, greetings=greetings, omissions=omissions)

    def _prepared(self, text: Chat) -> Chat:
        """Return the chat with its messages ready for the template, and its steps moved too."""
        messages = text.messages
        if (prepared := self.template.prepared(messages)) is messages:
            return text
        added = len(prepared[-1].content) - len(messages[-1].content)  # Reasoning, put inline.
        step_ends = [end + added for end in text.step_ends]
        return dataclasses.replace(text.with_messages(prepared), step_ends=step_ends)

    def _turn_renderer(self, text: Chat, whole: str, wording: str) -> TurnRenderer:
        messages = text.messages

        def so_far(before: Messages, number: int) -> ChatSoFar:
            is_response = number == len(text.prompt) == len(messages) - 1
            reply = text.response if is_response else [messages[number]]
            try:
                rendered = self._render(Chat(before, reply, arguments=text.arguments), wording)
                if not before:
                    start = self._replies.greeting_start(messages[0], text.arguments, rendered.text)
                    return rendered.text, start
            except TemplateRefusal:
                if any(message.role == "user" for message in before):
                    raise
                return NO_TURN  # A greeting, which the template prints only with what follows it.
            return rendered.text, rendered.response_start

        return TurnRenderer(messages, whole, so_far)
