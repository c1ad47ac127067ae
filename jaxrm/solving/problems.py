"""From records to problems: a prompt as training renders it, its right answer, its solutions."""

import dataclasses
import itertools
import re
from typing import Any, NamedTuple

from jaxrm.data import chat
from jaxrm.data.draft import DraftText
from jaxrm.data.forms import Words, steps_of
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
    number: int
    where: str
    record: dict[str, Any]
    """The user's own fields, for a checker."""
    identity: dict[str, Any]
    asked: dict[str, Any]
    """The fields that give training and a verifier this prompt."""
    opening: OpenPrompt
    truth: Any
    separator: str
    solutions: list[list[str]]
    """Those that the record brings, in steps that keep their separators."""

    def continued(self, response: str) -> Rendered:
        return self.opening.continued(response)

    def prefixes(self, steps: list[str]) -> list[str]:
        """The solution up to each step, and on to the end of the policy's token, such as `.\\n\\n`.

        Without its tokenizer, line breaks in a row are taken for one token.
        """
        whole, ends = "".join(steps), list(itertools.accumulate(map(len, steps[:-1])))
        if ends and (tokenization := self.opening.tokenization):
            rendered = self.continued(whole)
            origin = len(rendered.text) - len(whole)
            places = tokenization.token_ends(rendered, [origin + end for end in ends])
            ends = [max(place - origin, end) for place, end in zip(places, ends, strict=True)]
        elif ends:
            ends = [found.end() for end in ends if (found := _LINE_BREAKS.match(whole, end))]
        return [*(whole[:end] for end in ends), whole]

    def form(self, response: str, finished: bool, rules: context.FormRules) -> Words:
        """The text that `asked` and this response would give a model with these rules."""
        is_prompt, step_ends = "prompt" in self.asked, () if finished else [len(response)]
        prompt = self.asked["prompt" if is_prompt else "question"]
        around = context.Surroundings(Record.of(self.where, self.asked), ends_line=not is_prompt)
        return around.form(DraftText(prompt, response, (), step_ends, finished=finished), rules)


@dataclasses.dataclass(frozen=True)
class ProblemReader:
    tokenization: Tokenization | None
    separator: str
    stepwise: bool = False
    """That layout starts a line after any plain prompt. The others do after a `question`."""
    takes_solutions: bool = False

    def read(self, source: Any, columns: str) -> list[Problem]:
        prompts, renames = PromptReader(self.tokenization, False), parse_renames(columns)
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
        around = {key: record.raw(key) for key in context.COLUMNS}
        spelt = prompt if isinstance(prompt, str) else list(map(Spelling().of, prompt))
        asked = {column: spelt} | {k: v for k, v in around.items() if not is_blank(v)}
        truth = next((value for value in map(record.raw, TRUTHS) if not is_blank(value)), None)
        return Problem(
            number,
            record.where,
            as_json(dict(zip(map(str, record.keys), record.values, strict=True))),
            identity(record),
            as_json(asked),
            prompts.read(record, name, prompt, ends_line=self.stepwise or column == "question"),
            as_json(truth),
            self.separator,
            self._solutions(record) if self.takes_solutions else [],
        )

    def _solutions(self, record: Record) -> list[list[str]]:
        def present(*names: str) -> str | None:
            values = ((name, unpacked(record.raw(name))) for name in names)
            return next((name for name, v in values if not (is_blank(v) or v == [])), None)

        if name := present(*_STEPS):
            *steps, last = record.get(name, list_of(text))
            return [[*(step.removesuffix(self.separator) + self.separator for step in steps), last]]
        if present("outputs"):
            found = [output.get("response", text) for output in record.children("outputs")]
        elif present("responses"):
            found = record.get("responses", list_of(text))
        elif name := present(*_RESPONSES):
            reply = chat.content(record, name)
            found = [reply if isinstance(reply, str) else reply[-1].content]
        else:
            found = []
        return [steps_of(response, self.separator) for response in found]
