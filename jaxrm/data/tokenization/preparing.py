"""What a trained model's input gets and training data does not, and what is noticed on the way."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from jaxrm.data import chat
from jaxrm.data.draft import Draft, DraftText
from jaxrm.data.example import Kind
from jaxrm.data.record import Record, as_json, is_blank
from jaxrm.data.tokenization.clipping import clip
from jaxrm.data.tokenization.control_tokens import ControlTokens
from jaxrm.data.tokenization.texts import Rendered, Tokenization
from jaxrm.data.tokenization.truncation import Tokenized

SpecialTokens = Literal["parse", "text"]
PASSED_THROUGH = ("id", "subset")

_CHARACTERS_AT_ONCE = 100_000
"""A tokenizer takes hundreds of bytes for each token, and the process keeps them."""


@dataclasses.dataclass(frozen=True)
class Use:
    """How a model is read, so far as that changes its tokens."""

    read_at: Literal["response", "end", "steps"]
    """A language model is read over the response, and a head at the end or after each step."""
    special_tokens: SpecialTokens
    from_elsewhere: bool
    expects_chats: bool


@dataclasses.dataclass(frozen=True)
class Preparing:
    """Stands in for its `tokenization` where records are scored or evaluated."""

    tokenization: Tokenization
    control_tokens: ControlTokens
    use: Use

    def render(self, draft: Draft, record: Record, kind: Kind) -> Iterator[Rendered]:
        """Replaces the draft's texts with what is scored, and fills in its `remarks`."""
        noticed = collections.Counter[str]()
        for index, text in enumerate(draft.texts):
            if self.use.read_at != "response":
                text = self._as_rollout(text, noticed)
            disguised, spelt = self._disguised(text)
            noticed["control_tokens"] += spelt
            is_disguised = bool(spelt) and self.use.special_tokens == "text"
            text = disguised if is_disguised else text
            if self.use.read_at == "steps" and (not text.step_ends or kind == "labelled"):
                text = self._in_steps(text, noticed)
            draft.texts[index] = text
            rendered = self.tokenization.render(text, draft.template_arguments)
            noticed["plain_texts"] += self.use.expects_chats and not rendered.templated
            yield dataclasses.replace(rendered, disguised=True) if is_disguised else rendered
        draft.remarks = passed_through(record) | +noticed

    def _as_rollout(self, text: DraftText, noticed: collections.Counter[str]) -> DraftText:
        """A chat that the client has rendered, parted where its last reply starts."""
        prompt, response, tokenization = text.prompt, text.response, self.tokenization
        if text.step_ends or not (isinstance(prompt, str) and isinstance(response, str)):
            return text
        if (whole := tokenization.unended_chat(prompt + response)) is None:
            return text
        marks = tokenization.marks
        if prompt and not (text.whole or tokenization.settings.as_chat or self.use.from_elsewhere):
            # Training takes such a prompt as plain text, and this model may have learnt from that.
            noticed["rendered_prompts"] += bool(marks.before_reply)
            return text
        if prompt:
            start = len(marks.opening + prompt.removeprefix(tokenization.tokenizer.bos_token or ""))
        else:
            start = len("".join(whole.rpartition(marks.before_reply or marks.ending)[:2]))
            if not (start and marks.before_reply):
                return text
        return dataclasses.replace(text, prompt=whole[:start], response=whole[start:], opened=True)

    def _disguised(self, text: DraftText) -> tuple[DraftText, int]:
        """A whole text and a plain prompt are the user's own markup, and are left as they are."""
        prompt, response, disguise = text.prompt, text.response, self.control_tokens.disguise
        as_chat = self.tokenization.settings.as_chat and not text.opened
        if isinstance(prompt, str) and isinstance(response, str):
            is_turns = as_chat and (
                (prompt and not text.whole) or chat.transcript_turns(prompt + response)
            )
            if not is_turns:
                if not prompt:
                    return text, 0
                ending = "" if text.opened else self.tokenization.tokenizer.eos_token or ""
                said = response.removesuffix(self.tokenization.terminator or ending)
                body, count = disguise(said)
                return dataclasses.replace(text, response=body + response[len(said) :]), count
        (prompt, response), count = disguise([prompt, response])
        return dataclasses.replace(text, prompt=prompt, response=response), count

    def _in_steps(self, text: DraftText, noticed: collections.Counter[str]) -> DraftText:
        """The text that its record would give with the parts of its response as `steps`."""
        prompt, response, settings = text.prompt, text.response, self.tokenization.settings
        if isinstance(response, str) and not prompt:
            noticed["unmarked_responses"] += 1
            if "\n" in response.rstrip():
                prompt, response = response.split("\n", 1)
            elif self.use.from_elsewhere:
                return text
            text = dataclasses.replace(text, whole=True)
        if not isinstance(response, str) and not response:
            noticed["unmarked_responses"] += 1
            return text
        said = response if isinstance(response, str) else response[-1]["content"]
        is_plain = isinstance(prompt, str) and isinstance(response, str) and not text.opened
        if is_plain and (text.whole or not settings.as_chat):
            said = said.removesuffix(self.tokenization.terminator)
            prompt = f"{prompt}\n" if str(prompt)[-1:].strip() else prompt
        separator, steps = settings.step_separator, self._steps(said, bool(text.step_ends))
        ends = list(itertools.accumulate(len(step) + len(separator) for step in steps or [""]))
        said = separator.join(steps) + separator
        if not isinstance(response, str):
            response = [*response[:-1], response[-1] | {"content": said}]
        return dataclasses.replace(
            text,
            prompt=prompt,
            response=said if isinstance(response, str) else response,
            step_ends=ends,
            step_labels=[None] * len(ends),
        )

    def _steps(self, said: str, is_joined: bool) -> list[str]:
        """If it `is_joined` from steps, its last separator starts no further one."""
        settings = self.tokenization.settings
        mark = settings.step_separator
        if not (mark and mark in said):
            mark = settings.step_break
        steps = (said.removesuffix(mark) if is_joined else said).split(mark) if mark else [said]
        return [step for step in steps if settings.blank_steps or step.strip()]

    def clip(self, texts: Sequence[Rendered]) -> list[Rendered]:
        def count(text: Rendered, start: int, stop: int) -> int:
            part = Rendered(text.text[start:stop], True, disguised=text.disguised)
            return len(self.tokenize([part])[0].ids)

        settings = self.tokenization.settings
        return clip(texts, settings.max_length, settings.truncate, count)

    def tokenize(self, texts: Sequence[Rendered]) -> list[Tokenized]:
        ends = itertools.accumulate(len(text.text) for text in texts)
        runs = itertools.groupby(
            zip(texts, ends, strict=True),
            lambda pair: (pair[0].disguised, pair[1] // _CHARACTERS_AT_ONCE),
        )
        found: list[Tokenized] = []
        for (disguised, _), run in runs:
            some = [text for text, _ in run]
            found += map(self._undisguised, some) if disguised else self.tokenization.tokenize(some)
        return found

    def _undisguised(self, text: Rendered) -> Tokenized:
        encoding = self.control_tokens.encode(text.text, add_special_tokens=not text.templated)
        found = self.tokenization.locate(text, encoding)
        return found._replace(ids=self.control_tokens.restore(found.ids))


def passed_through(record: Record) -> dict[str, Any]:
    return as_json({name: v for name in PASSED_THROUGH if not is_blank(v := record.raw(name))})


def losses(draft: Draft, cut: Sequence[Tokenized], tokens_cut: int) -> dict[str, Any]:
    """The remarks on what truncation took."""
    if not tokens_cut:
        return {}
    both = list(zip(draft.texts, cut, strict=True))
    counts = collections.Counter(
        tokens_cut=tokens_cut,
        responses_lost=sum(bool(text.response) and not left.has_response for text, left in both),
        steps_lost=sum(len(text.step_ends) - len(left.step_ends) for text, left in both),
    )
    return dict(+counts)
