"""Renders a chat that ends with a reply, and finds where the reply and its steps are."""

from jaxrm.data.config import Replies
from jaxrm.data.forms import Chat
from jaxrm.data.message import Message, Messages, as_turns
from jaxrm.data.prefixes import common_end, common_start
from jaxrm.data.tokenization import reasoning
from jaxrm.data.tokenization.reasoning import THINK, THOUGHT, last_thought, with_think_tags
from jaxrm.data.tokenization.rendered import Rendered
from jaxrm.data.tokenization.template import (
    OPEN_REPLY,
    STAND_IN,
    Arguments,
    Template,
    TemplateRefusal,
)

CONTINUE = "continue_final_message"
ANY_QUESTION = Message("user", "MarkQuestionkraM")


class ReplyRenderer:
    """This renders a chat's last reply in one of three ways.

    A sampled one is the generation prompt and then its own text. A policy's is the generation
    prompt and then what the template prints for that message alone. Either is what its writer saw.
    A templated one is in the whole chat as the template prints that, which may differ before it.
    """

    def __init__(self, template: Template, replies: Replies) -> None:
        self.template = template
        self.replies = replies
        self._last_prompt: tuple[object, str] = None, ""

    def render(self, text: Chat) -> Rendered:
        if self._is_sampled(text):
            return self._sampled(text)
        messages = text.messages
        whole = self.template.render(messages, text.arguments)
        is_only_text = _is_only_text(text)
        can_keep = is_only_text and not self.template.settings.is_first_revision
        if can_keep and reasoning.lacks_a_part(whole, messages[-1].content):  # As on DeepSeek-R1.
            return self._sampled(text)
        if text.finished and not text.step_ends:
            return self._finished(text, whole)
        if (ends := self._step_ends(text, whole)) is None:
            if not is_only_text:
                raise TemplateRefusal("the chat template rewrites the reply, so its steps are lost")
            return self._sampled(text)
        start = self.response_start(text, whole)
        if text.finished:
            return Rendered(whole, True, start, ends[:-1], self._ending(whole))
        return Rendered(whole[: ends[-1]], True, start, ends[:-1], finished=False)

    def left_open(self, messages: Messages, arguments: Arguments) -> str:
        """Return the chat, left open for a model to continue."""
        opening = {} if arguments.get(CONTINUE) else OPEN_REPLY
        return self.template.render(messages, arguments | opening)

    def response_start(self, text: Chat, whole: str) -> int:
        """Return where the response starts in `whole`, which is a rendering of the chat.

        Where a later turn changes how the prompt is printed, the response is found from the end.
        """
        if not text.prompt or text.response == []:
            return 0
        prompt = self.prompt(text)
        if whole.startswith(prompt):
            return len(prompt)
        try:
            _, output = self._output(as_turns(text.response, "assistant"), text.arguments)
        except TemplateRefusal:  # It starts with the result of a call in the prompt.
            output = ""
        suffix = common_end(whole, output)
        return max(len(common_start(prompt, whole)), len(whole) - len(suffix) if suffix else 0)

    def greeting_start(self, reply: Message, arguments: Arguments, whole: str) -> int:
        """Return where a turn that opens a chat starts. No generation prompt comes before it."""
        suffix = common_end(whole, self._output([reply], arguments)[1])
        # The two may also share the end of an empty thought and of the turn's header.
        first = self.template.render([Message("assistant", STAND_IN)], arguments).find(STAND_IN)
        start = max(len(whole) - len(suffix), first if not (reply.reasoning or reply.calls) else 0)
        return min(start, len(whole) - 1)

    def prompt(self, text: Chat) -> str:
        """Return the prompt with the generation prompt. A pair's second text finds it rendered."""
        key = [(turn, turn.name, turn.others) for turn in text.prompt], repr(text.arguments)
        last_key, prompt = self._last_prompt
        if key != last_key or any(turn.calls or turn.role == "tool" for turn in text.prompt):
            prompt = self.template.render(text.prompt, text.arguments | OPEN_REPLY)
            self._last_prompt = key, prompt
        return prompt

    def _finished(self, text: Chat, whole: str) -> Rendered:
        *before, reply = text.messages
        is_own = before and reply.role == "assistant" and not _is_left_open(text)
        as_written = is_own and self.replies in ("policy", "sampled")
        if self.template.settings.is_first_revision or not as_written:
            start = self.response_start(text, whole)
        else:
            whole, start = self._as_written(before, reply, text.arguments, whole)
            if len(before) != len(text.prompt):
                start = self.response_start(text, whole)
        return Rendered(whole, True, start, ending=self._ending(whole))

    def _as_written(
        self, before: Messages, reply: Message, arguments: Arguments, whole: str
    ) -> tuple[str, int]:
        """Return the generation prompt and then the reply, and where that starts."""
        prompt = self.template.render(before, arguments | OPEN_REPLY)
        if whole.startswith(prompt):
            return whole, len(prompt)
        thought = last_thought(prompt)
        unused, output = self._output([reply], arguments)
        bare = prompt.removesuffix(thought).removesuffix(unused)
        if output.startswith(thought):
            return bare + output, len(bare + thought)
        has_own_thought = with_think_tags(output).lstrip().startswith((THINK, THOUGHT))
        if THOUGHT in with_think_tags(thought) and not has_own_thought:
            return prompt + output, len(prompt)
        return bare + output, len(bare)

    def _output(self, turns: Messages, arguments: Arguments) -> tuple[str, str]:
        """Return what the template prints for `turns` in reply to a question of our own.

        So no other message can be in it. Before it comes any end of the generation prompt that
        the template does not print for a finished reply, leaving aside an empty thought.
        """
        prompt, whole = (
            self.template.render(chat, arguments | more).rpartition(ANY_QUESTION.content)[2]
            for chat, more in (([ANY_QUESTION], OPEN_REPLY), ([ANY_QUESTION, *turns], {}))
        )
        bare = prompt.removesuffix(last_thought(prompt))
        shared = len(common_start(bare, whole))
        return bare[shared:], whole[shared:]

    def _ending(self, whole: str) -> str:
        return self.template.marks.ending if whole.endswith(self.template.marks.ending) else ""

    def _is_sampled(self, text: Chat) -> bool:
        """Return whether the reply must follow the generation prompt exactly as it was written."""
        if not _is_only_text(text):
            return False
        is_auto = self.replies in ("auto", "policy")
        if self.replies == "sampled" or (is_auto and text.step_ends):
            return True
        if not isinstance(text.response, str):
            return False
        reply = with_think_tags(text.response)
        if THINK in reply and THOUGHT not in reply:
            return True
        if not text.finished and (self.template.marks.thinking or not reply):
            return True
        return is_auto and THOUGHT in reply

    def _sampled(self, text: Chat) -> Rendered:
        """Render the generation prompt, and then the reply's own text."""
        *before, reply = text.messages
        content = reply.content
        marks = self.template.marks
        prompt = self.left_open(before, text.arguments)
        if content.lstrip().startswith(THINK) and prompt.rstrip().endswith(THINK):
            prompt = prompt.rstrip().removesuffix(THINK)  # The reply was saved with its opening.
        between = marks.gap if text.arguments.get(CONTINUE) else marks.before_words(content)
        opened = prompt + between if content else prompt
        ending = marks.ending if text.finished else ""
        whole = opened + content + ending
        start = len(prompt) if len(before) == len(text.prompt) else self.response_start(text, whole)
        ends = [len(opened) + end for end in text.step_ends]
        return Rendered(whole, True, start, ends, ending, text.finished)

    def _step_ends(self, text: Chat, whole: str) -> list[int] | None:
        """Return where the steps and the reply end, or None if the template rewrites the reply."""
        *before, reply = text.messages
        content = reply.content
        framed = self.template.render([*before, reply.but(content=STAND_IN)], text.arguments)
        opening, found, _ = framed.partition(STAND_IN)
        for kept in (content, content.lstrip("\n"), content.lstrip()):
            if found and whole.startswith(opening + kept.rstrip()):
                origin = len(opening) - (len(content) - len(kept))
                stop = len(common_start(opening + kept, whole))
                return [min(origin + end, stop) for end in (*text.step_ends, len(content))]
        return None


def _is_left_open(text: Chat) -> bool:
    return any(text.arguments.get(name) for name in (CONTINUE, *OPEN_REPLY))


def _is_only_text(text: Chat) -> bool:
    """Return whether a chat ends with a reply to something, and that reply is only text."""
    if isinstance(text.response, str):
        return bool(text.prompt)
    if not text.response or len(text.prompt) + len(text.response) < 2:
        return False
    reply = text.response[-1]
    return reply.role == "assistant" and not (reply.calls or reply.reasoning or _is_left_open(text))
