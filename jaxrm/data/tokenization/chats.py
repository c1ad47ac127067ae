"""From a chat to its string, with the places of the model's turns and steps."""

import contextlib
import dataclasses

from jaxrm.data import chat
from jaxrm.data.config import Replies
from jaxrm.data.forms import Chat, Templated
from jaxrm.data.prefixes import common_start
from jaxrm.data.tokenization.reasoning import THINK, THOUGHT, with_think_tags
from jaxrm.data.tokenization.rendered import Rendered, RenderedTurn
from jaxrm.data.tokenization.template import OPEN_REPLY, Template

CONTINUE = "continue_final_message"
FEW_TURNS = 32
"""Up to so many, each turn is rendered with all that came before it."""

_CHECKED_TURNS = 8
_STAND_IN = "MarkReplykraM"


@dataclasses.dataclass(frozen=True)
class Chats:
    """A last reply is rendered in one of two ways.

    A sampled one is the generation prompt and then its own text, which is what its writer saw. A
    templated one is what the template makes of it, which may trim it, or drop or add reasoning.
    """

    template: Template
    replies: Replies
    question: str | None = None
    """Unless None, a chat ends with this user's turn, if it has words, and a generation prompt."""

    def render(self, text: Chat) -> Rendered:
        rendered = self._ending_with_reply(text)
        messages, has_reply = text.messages, text.response != []
        if rendered is None:
            rendered, messages, has_reply = self._sampled(text), messages[:-1], False
        omissions = self.template.omissions(messages, text.arguments, rendered.text, has_reply)
        return dataclasses.replace(rendered, omissions=omissions)

    def turns(self, text: Chat, rendered: Rendered, first: int) -> list[RenderedTurn]:
        """The assistant's, from message `first` on. Each ends the chat as it was then.

        A lone reply needs no span but the response's. A chat without any gets an empty one.
        """
        messages, whole = text.messages, rendered.text
        numbers = [n for n in range(first, len(messages)) if messages[n]["role"] == "assistant"]
        if numbers == [len(text.prompt)] == [len(messages) - 1]:
            return []
        if len(numbers) > FEW_TURNS:
            with contextlib.suppress(chat.TemplateRefusal):
                found = self._abridged_turns(text, whole, numbers)
                # A template that counts turns, say, is not the same without those left out.
                checked = range(len(numbers))[:: -(len(numbers) // _CHECKED_TURNS)]
                if all(found[i] == self._turn(text, whole, numbers[i]) for i in checked):
                    return found
        return [self._turn(text, whole, number) for number in numbers] or [RenderedTurn()]

    def _turn(self, text: Chat, whole: str, number: int) -> RenderedTurn:
        before = text.messages[:number]
        try:
            own = self._so_far(text, before, number)
        except chat.TemplateRefusal:
            if any(message["role"] == "user" for message in before):
                raise
            return RenderedTurn()  # A greeting, which no model was asked for.
        return _placed(own, whole)

    def _abridged_turns(self, text: Chat, whole: str, numbers: list[int]) -> list[RenderedTurn]:
        """To render the chat so far for each turn would take the square of its length.

        So the messages between the task and a recent turn, the anchor, are left out. A turn
        becomes the anchor if, straight after the task, it is rendered as it is in its place.
        """
        messages, found = text.messages, []
        asking = (n for n, message in enumerate(messages) if message["role"] == "user")
        task = messages[: next(asking, len(messages)) + 1]
        anchor, opening, origin = 0, "", 0
        for number in numbers:
            own = self._so_far(text, task + messages[anchor:number], number) if anchor else None
            if own and own.text.startswith(opening):
                turn = _placed(own, whole, len(opening), origin)
            else:
                turn = self._turn(text, whole, number)
            found.append(turn)
            if number >= len(task):
                start = min(turn.start, turn.shared)
                said = whole[start : turn.shared] + turn.own
                alone = self._so_far(text, task, number).text
                if alone.endswith(said):
                    anchor, opening, origin = number, alone.removesuffix(said), start
        return found

    def _so_far(self, text: Chat, before: chat.Messages, number: int) -> Rendered:
        """Message `number`, as the reply to `before`."""
        is_response = number == len(text.prompt) == len(text.messages) - 1
        reply = text.response if is_response else [text.messages[number]]
        so_far = Chat(before, reply, arguments=text.arguments)
        return self._ending_with_reply(so_far) or self._sampled(so_far)

    def _ending_with_reply(self, text: Chat) -> Rendered | None:
        """By the template. None if the reply must follow the generation prompt instead."""
        if self.question is not None:
            return self._asking(text)
        if self._is_sampled(text):
            return None
        whole = self.template.render(text.messages, text.arguments)
        ending = self.template.marks.ending if whole.endswith(self.template.marks.ending) else ""
        rendered = Rendered(whole, True, self._response_start(text, whole), ending=ending)
        if text.finished and not text.step_ends:
            return rendered
        if (ends := self._step_ends(text, whole)) is None:
            if not _is_only_text(text):
                raise chat.TemplateRefusal(
                    "the chat template rewrites the reply, so its steps are lost"
                )
            return None
        if text.finished:
            return dataclasses.replace(rendered, step_ends=ends[:-1])
        return Rendered(whole[: ends[-1]], True, rendered.response_start, ends[:-1], finished=False)

    def after(self, text: Templated) -> str:
        """What puts the question to a chat that a client has rendered."""
        if not (self.question or text.response):
            return ""  # It ends with the generation prompt already.
        reply = [chat.turn("assistant", "A")] if text.prompt else []
        return self._asking(Chat([chat.turn("user", "Q")], reply)).ending

    def _asking(self, text: Chat) -> Rendered:
        """Its ending is all that follows the words of the chat's own last turn."""
        *before, last = text.messages
        whole = self._with_question([*before, last], text.arguments)
        framed = self._with_question([*before, last | {"content": _STAND_IN}], text.arguments)
        ending = common_start(whole[::-1], framed[::-1])[::-1]
        return Rendered(whole, True, self._response_start(text, whole), ending=ending)

    def _with_question(self, messages: chat.Messages, arguments: dict[str, object]) -> str:
        if not self.question:
            return self._asked(messages, arguments)
        try:
            return self._asked([*messages, chat.turn("user", self.question)], arguments)
        except chat.TemplateRefusal:  # Some templates take no two turns of the user in a row.
            *before, last = messages
            if last["role"] != "user":
                raise
            joined = last | {"content": f"{last['content']}\n{self.question}"}
            return self._asked([*before, joined], arguments)

    def _is_sampled(self, text: Chat) -> bool:
        if not _is_only_text(text):
            return False
        if self.replies == "sampled" or (self.replies == "auto" and text.step_ends):
            return True
        if not isinstance(text.response, str):
            return False
        reply = with_think_tags(text.response)
        if THINK in reply and THOUGHT not in reply:
            return True
        if not text.finished and (self.template.marks.thinking or not reply):
            return True
        return self.replies == "auto" and THOUGHT in reply

    def _asked(self, messages: chat.Messages, arguments: dict[str, object]) -> str:
        """Left open for a model to continue."""
        opening = {} if arguments.get(CONTINUE) else OPEN_REPLY
        return self.template.render(messages, arguments | opening)

    def _sampled(self, text: Chat) -> Rendered:
        *before, reply = text.messages
        said, marks = reply["content"], self.template.marks
        asked = self._asked(before, text.arguments)
        if said.lstrip().startswith(THINK) and asked.rstrip().endswith(THINK):
            asked = asked.rstrip().removesuffix(THINK)  # The reply was saved with its opening.
        opened = asked + marks.gap if said else asked
        start = len(asked) if before == text.prompt else self._response_start(text, opened)
        ending = marks.ending if text.finished else ""
        ends = [len(opened) + end for end in text.step_ends]
        return Rendered(opened + said + ending, True, start, ends, ending, text.finished)

    def _response_start(self, text: Chat, whole: str) -> int:
        if not text.prompt or text.response == []:
            return 0
        asked = self.template.render(text.prompt, text.arguments | OPEN_REPLY)
        return len(asked if whole.startswith(asked) else common_start(asked, whole))

    def _step_ends(self, text: Chat, whole: str) -> list[int] | None:
        """And the reply's end. None if the template does more to the reply than to trim it."""
        *before, reply = text.messages
        said = reply["content"]
        framed = self.template.render([*before, reply | {"content": _STAND_IN}], text.arguments)
        opening, found, _ = framed.partition(_STAND_IN)
        for kept in (said, said.lstrip("\n"), said.lstrip()):
            if found and whole.startswith(opening + kept.rstrip()):
                origin = len(opening) - (len(said) - len(kept))
                stop = len(common_start(opening + kept, whole))
                return [min(origin + end, stop) for end in (*text.step_ends, len(said))]
        return None


def _placed(own: Rendered, whole: str, skipped: int = 0, origin: int = 0) -> RenderedTurn:
    """A chat so far, whose first `skipped` characters stand for the first `origin` of the whole."""
    rest = own.text[skipped:]
    shared = len(rest)
    if not whole.startswith(rest, origin):
        shared = len(common_start(whole[origin : origin + len(rest)], rest))
    return RenderedTurn(origin + own.response_start - skipped, origin + shared, rest[shared:])


def _is_only_text(text: Chat) -> bool:
    """Whether it ends with a reply to something, of which the template would print only words."""
    if isinstance(text.response, str):
        return bool(text.prompt)
    if not text.response or len(text.messages) < 2:
        return False
    reply = text.response[-1]
    left_open = any(text.arguments.get(name) for name in (CONTINUE, *OPEN_REPLY))
    has_more = any(reply.get(key) for key in ("tool_calls", *chat.REASONING_KEYS))
    return reply["role"] == "assistant" and not (has_more or left_open)
