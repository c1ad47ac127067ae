"""This module reads problems: each has a prompt, a right answer and perhaps solutions."""

import dataclasses
import itertools
import re
from typing import Any, NamedTuple

from jaxrm.data import chat
from jaxrm.data.forms import TextForm, raw_text, steps_of
from jaxrm.data.layouts import context
from jaxrm.data.layouts.base import PROMPTS_OR_CHATS, parse_renames, prompt_of
from jaxrm.data.layouts.solutions import QUESTIONS
from jaxrm.data.record import Record, as_json, is_blank, list_of, text, unpacked
from jaxrm.data.tokenization.dialect import Spelling
from jaxrm.data.tokenization.texts import Rendered, Tokenization
from jaxrm.errors import UserError
from jaxrm.sampling.prompts import OpenPrompt, PromptReader, identity, records_of

TRUTHS = ("ground_truth", "answer")
_LINE_BREAKS = re.compile(r"(?<=\n)[\r\n]*|")
_STEPS = ("completions", "steps")
_RESPONSES = ("response", "completion", "candidate")


class Problem(NamedTuple):
    """A problem is one record of `label` or `search`, with its prompt rendered."""

    number: int
    where: str
    record: dict[str, Any]
    """The record's own fields, which a user's checker gets."""
    identity: dict[str, Any]
    prompt_fields: dict[str, Any]
    """The fields from which training and a verifier get this same prompt."""
    open_prompt: OpenPrompt
    truth: Any
    separator: str
    solutions: list[list[str]]
    """The solutions that the record brings, as steps that keep their separators."""

    def continued(self, response: str) -> Rendered:
        return self.open_prompt.continued(response)

    def prefixes(self, steps: list[str]) -> list[str]:
        r"""Return the solution up to each step's end, extended to the end of the policy's token.

        Such a token may be `.\n\n`. Without the tokenizer, consecutive line breaks are taken for
        one token.
        """
        whole = "".join(steps)
        ends = list(itertools.accumulate(map(len, steps[:-1])))
        tokenization = self.open_prompt.tokenization
        if ends and tokenization:
            rendered = self.continued(whole)
            origin = len(rendered.text) - len(whole)
            token_ends = tokenization.token_ends(rendered, [origin + end for end in ends])
            ends = [max(place - origin, end) for place, end in zip(token_ends, ends, strict=True)]
        elif ends:
            ends = [match.end() for end in ends if (match := _LINE_BREAKS.match(whole, end))]
        return [*(whole[:end] for end in ends), whole]

    def form(self, response: str, finished: bool, tokenization: Tokenization) -> TextForm:
        """Return the text that a model with `tokenization` gets from this prompt and `response`."""
        is_prompt = "prompt" in self.prompt_fields
        step_ends = () if finished else [len(response)]
        prompt = self.prompt_fields["prompt" if is_prompt else "question"]
        prompt = prompt if isinstance(prompt, str) else chat.messages(prompt)
        chat_context = context.ChatContext(
            Record.of(self.where, self.prompt_fields), tokenization, ends_line=not is_prompt
        )
        return chat_context.apply(
            raw_text(prompt, response, step_ends=step_ends, finished=finished)
        )


@dataclasses.dataclass(frozen=True)
class ProblemReader:
    """This reads a source's records as problems."""

    tokenization: Tokenization | None
    separator: str
    stepwise: bool = False
    """Whether a line break follows any plain prompt, as in the stepwise layout. Otherwise one
    follows only a `question`."""
    takes_solutions: bool = False
    """Whether to read the solutions that a record brings."""

    def read(self, source: Any, columns: str) -> list[Problem]:
        prompts = PromptReader(self.tokenization, continue_final_message=False)
        renames = parse_renames(columns)
        records = records_of(source, (*PROMPTS_OR_CHATS, *TRUTHS), renames)
        problems = [self._problem(n, record, prompts) for n, record in enumerate(records)]
        if not problems:
            raise UserError("There is no problem to solve.")
        return problems

    def _problem(self, number: int, record: Record, prompts: PromptReader) -> Problem:
        names = (*(QUESTIONS if record.has("outputs") else ()), *PROMPTS_OR_CHATS)
        if not (name := record.first_of(names)):
            raise record.error("there is no prompt: expected prompt, question, problem or messages")
        prompt = prompt_of(record, names)
        if isinstance(prompt, list) and prompt[-1].role == "assistant":
            raise record.field_error(name, "ends with an assistant's turn, so it asks nothing")
        column = "prompt" if name == "prompt" or isinstance(prompt, list) else "question"
        chat_context = {key: record.raw(key) for key in context.COLUMNS}
        prompt_json = prompt if isinstance(prompt, str) else list(map(Spelling().of, prompt))
        prompt_fields = {column: prompt_json} | {
            k: v for k, v in chat_context.items() if not is_blank(v)
        }
        truth = next((value for value in map(record.raw, TRUTHS) if not is_blank(value)), None)
        return Problem(
            number,
            record.where,
            as_json(dict(zip(map(str, record.keys), record.values, strict=True))),
            identity(record),
            as_json(prompt_fields),
            prompts.read(record, name, prompt, ends_line=self.stepwise or column == "question"),
            as_json(truth),
            self.separator,
            self._solutions(record) if self.takes_solutions else [],
        )

    def _solutions(self, record: Record) -> list[list[str]]:
        """Return the solutions that the record brings, each as a list of steps."""

        def present(*names: str) -> str | None:
            values = ((name, unpacked(record.raw(name))) for name in names)
            return next((name for name, v in values if not (is_blank(v) or v == [])), None)

        if name := present(*_STEPS):
            *steps, last = record.get(name, list_of(text))
            return [[*(step.removesuffix(self.separator) + self.separator for step in steps), last]]
        if present("outputs"):
            responses = [output.get("response", text) for output in record.children("outputs")]
        elif present("responses"):
            responses = record.get("responses", list_of(text))
        elif name := present(*_RESPONSES):
            reply = chat.content(record, name)
            responses = [reply if isinstance(reply, str) else reply[-1].content]
        else:
            responses = []
        return [steps_of(response, self.separator) for response in responses]
