"""This module defines a built-in layout, and the helpers that those layouts share."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jaxrm.data import chat
from jaxrm.data.columns import column_name
from jaxrm.data.config import DataConfig
from jaxrm.data.draft import Draft
from jaxrm.data.example import Kind
from jaxrm.data.forms import Chat, Form, Label, Plain, joined, raw_text
from jaxrm.data.layouts import context
from jaxrm.data.layouts.asking import Asker
from jaxrm.data.layouts.context import PROMPTS, ChatContext
from jaxrm.data.message import Content, Messages, as_turns, comparison_keys
from jaxrm.data.record import (
    BadRecord,
    BadValue,
    Record,
    Renames,
    is_blank,
    number,
    text,
)
from jaxrm.data.tokenization.texts import Tokenization
from jaxrm.errors import UserError

T = TypeVar("T")

PROMPTS_OR_CHATS = (*PROMPTS, *context.CHATS)
RESPONSES = ("response", "completion", "output", "answer")
_TASKS = ("task_id", "instance_id")


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """These options say how a layout reads records. `tokenization` says how they become tokens."""

    tokenization: Tokenization
    scoring: bool
    renames: Renames
    attributes: tuple[str, ...]
    form: str
    prompted: bool = False
    """Whether most of the source's records have a prompt column."""

    @classmethod
    def of(cls, config: DataConfig, tokenization: Tokenization, scoring: bool) -> "ReadOptions":
        names = [name for item in config.attributes for name in item.split(",") if name.strip()]
        attributes = tuple(map(column_name, names))
        return cls(tokenization, scoring, parse_renames(config.columns), attributes, config.form)

    def for_sample(self, sample: Sequence[Record]) -> "ReadOptions":
        """Return these options with what a source's first records show."""
        with_prompt = sum(record.first_of(PROMPTS) is not None for record in sample)
        return dataclasses.replace(self, prompted=2 * with_prompt >= len(sample))

    def label(self, record: Record, name: str, read: Callable[[Any], T]) -> T | None:
        """Read a field that training needs and scoring can do without."""
        if not self.scoring:
            return record.get(name, read)
        return self.extra(record, name, read)

    def extra(self, record: Record, name: str, read: Callable[[Any], T]) -> T | None:
        """Read an optional field that only training uses, so that it never stops scoring."""
        try:
            return record.optional(name, read)
        except BadRecord:
            if self.scoring:
                return None
            raise


def parse_renames(columns: str) -> Renames:
    """Parse the value of `--data.columns`."""
    pairs = [item.partition("=")[::2] for item in columns.split(",") if item.strip()]
    if columns.count("=") != len(pairs) or not all(standard.strip() for standard, _ in pairs):
        raise UserError(f"--data.columns should look like chosen=good,rejected=bad: {columns!r}")
    return tuple((column_name(standard), column_name(given)) for standard, given in pairs)


@dataclasses.dataclass(frozen=True)
class BuiltinLayout:
    """A built-in layout is a format of records that jaxrm recognises by its columns."""

    name: str
    kind: Kind
    columns: Sequence[tuple[str, ...]]
    """Sets of columns, any one of which marks the layout."""
    read: Callable[[Record, ReadOptions], list[Draft]]
    """The function that reads a record. It gives no draft if there is nothing to learn from."""
    nested: bool = False
    """Whether a record gives a list of examples."""
    fits: Callable[[Record], bool] = lambda record: True
    """A test of a record's values, for when the columns alone do not tell."""
    labels: tuple[str, ...] = ("label",)
    takes_attributes: bool = False
    """Whether `data.attributes` can stand in for `labels`."""
    holds_samples: Callable[[Record], bool] = lambda record: False
    """Whether a record's replies are what a policy wrote, which a template must not change."""

    def label_names(self, options: ReadOptions) -> tuple[str, ...]:
        return options.attributes if self.takes_attributes and options.attributes else self.labels

    def column_sets(self, attributes: tuple[str, ...]) -> list[tuple[str, ...]]:
        """Return the sets of columns that mark the layout, given `data.attributes`."""
        if not (attributes and self.kind == "labelled"):
            return list(self.columns)
        if not self.takes_attributes:
            return []
        texts = [tuple(c for c in columns if c not in self.labels) for columns in self.columns]
        return [(*columns, name) for columns in texts for name in attributes]

    def drafts(self, record: Record, options: ReadOptions) -> list[Draft]:
        """Read a record, with the optional columns that every layout has."""
        if record.problem:
            raise record.error(record.problem)
        record.asked.clear()
        drafts = self.read(record, options)
        weight = options.extra(record, "weight", read_weight)
        subset = options.extra(record, "subset", text) or ""
        # A `prompt` runs straight into its response, as in TRL. A `question` must not.
        ends_line = self.kind == "steps" or not record.has("prompt")
        asker = Asker(record, options.tokenization, self.kind, options.scoring)
        chat_context = ChatContext(record, asker.tokenization, ends_line)
        task = task_of(record)
        for draft in drafts:
            draft.weight = 1.0 if weight is None else weight
            draft.subset = draft.subset or subset
            draft.task = "" if task is None else str(task).strip()
            if self.kind == "preference":
                draft.margin = options.extra(record, "margin", number) or 0.0
            texts = map(asker.before_context, draft.texts)
            draft.texts = [self._in_context(text, chat_context, options) for text in texts]
        drafts = asker.apply(drafts)
        if self.kind == "preference" and not options.scoring:  # Scores keep the record's order.
            for draft in drafts:
                draft.texts.sort(key=lambda text: text.rank)
        return drafts

    def with_questions(self) -> "BuiltinLayout":
        """Return the layout that learns from the labels of its records' questions instead."""
        return dataclasses.replace(
            self, kind="questions", labels=("label",), takes_attributes=False
        )

    def _in_context(self, text: Form, chat_context: ChatContext, options: ReadOptions) -> Form:
        if not isinstance(text, Plain | Chat):
            return text
        if self.kind == "labelled" and options.tokenization.mode.purpose == "score_steps":
            text.step_ends = text.step_labels = ()  # The model splits the response itself.
        result = chat_context.apply(text)
        if isinstance(result, Chat) and text.in_one_piece and self.kind != "preference":
            # The model wrote all of such a chat, except for a history from another column.
            own_turns = text.messages if isinstance(text, Chat) else result.messages
            result.first_own = len(result.messages) - len(own_turns)
        return result


def task_of(record: Record) -> Any:
    """Return a record's task id. A column `task`, often a category, counts only if mapped."""
    if record.names().isdisjoint(("task", *_TASKS)):
        return None
    name = record.first_of(("task",) if record.is_mapped("task") else _TASKS)
    value = record.raw(name) if name else None
    if isinstance(value, float) and value.is_integer():  # As pandas writes a column with gaps.
        value = int(value)
    return None if is_blank(value) else value


def read_weight(value: Any) -> float:
    if (weight := number(value)) < 0:
        raise BadValue("0 or more", value)
    return weight


def each(*choices: str | Sequence[str]) -> list[tuple[str, ...]]:
    """Return every set of columns that takes one name from each choice."""
    return list(itertools.product(*([c] if isinstance(c, str) else c for c in choices)))


def prompt_of(record: Record, names: Sequence[str] = PROMPTS_OR_CHATS) -> Content:
    """Read the prompt from the first of these columns that the record has."""
    name = record.first_of(names) or names[0]
    if not isinstance(prompt := chat.content(record, name), str):
        return prompt
    if name == "instruction" and (detail := record.optional("input", text)):
        prompt = f"{prompt}\n{detail}"  # Alpaca's two halves of one request.
    if not prompt and not is_blank(record.raw("system")):
        return as_turns(prompt, "user")
    return chat.steer_turns(prompt) or prompt


def has_prompt(record: Record) -> bool:
    """Return whether the record has a prompt. A chat is one only if it awaits a reply."""
    if record.first_of(PROMPTS):
        return True
    try:
        turns = record.get(record.first_of(context.CHATS) or "", chat.messages)
    except BadRecord:
        return False
    return turns[-1].role != "assistant"


def chat_prompt_of(record: Record, names: Sequence[str] = PROMPTS) -> Messages:
    """Read the prompt of a layout in which plain text is always a user's turn."""
    return as_turns(prompt_of(record, names), "user")


def replies(prompt: Content, responses: Sequence[Content]) -> list[Plain | Chat]:
    """Return one text for each response.

    Responses that are whole conversations bring their prompt. A bare reply beside them takes the
    place of the first one's last reply.
    """
    whole_chats = [_whole(r, prompt) if isinstance(r, list) else None for r in responses]
    if not (first := next(filter(None, whole_chats), None)):
        if isinstance(prompt, str) and any(isinstance(r, list) for r in responses):
            prompt = as_turns(prompt, "user") if prompt else []
        return [raw_text(prompt, response) for response in responses]
    reply_start = max(
        (i + 1 for i, turn in enumerate(first) if turn.role != "assistant"), default=0
    )
    before = prompt if isinstance(prompt, list) and prompt else first[:reply_start]
    chats = [
        whole or [*before, *as_turns(response, "assistant")]
        for whole, response in zip(whole_chats, responses, strict=True)
    ]
    most = min(map(len, chats)) - (len(chats) > 1 or chats[0][-1].role == "assistant")
    differing = (i for i in range(most) if any(turns[i] != chats[0][i] for turns in chats))
    shared = next(differing, most)
    return [Chat(turns[:shared], turns[shared:], in_one_piece=True) for turns in chats]


def _whole(turns: Messages, prompt: Content) -> Messages | None:
    """Return a response as a whole chat if it repeats the prompt's end, and otherwise None."""
    is_reply = turns[0].role in ("assistant", "tool")
    if isinstance(prompt, str):
        is_greeting = not prompt and any(turn.role == "user" for turn in turns)
        return None if is_reply and not is_greeting else turns
    if is_reply and prompt and prompt[0].role != turns[0].role:
        return None
    response_keys = comparison_keys(turns)
    prompt_keys = comparison_keys(prompt)
    if response_keys[: len(prompt_keys)] == prompt_keys:
        return turns
    if is_reply or prompt_keys[-1] not in response_keys:
        return None
    if response_keys[0] == prompt_keys[-1]:
        return [*prompt, *turns[1:]]
    present = set(response_keys)
    lacking = (turn for turn, key in zip(prompt, prompt_keys, strict=True) if key not in present)
    system = turns[:1] if turns[0].role == "system" else []
    return [*system, *lacking, *turns[len(system) :]]


def ranked(texts: Sequence[Form], merits: Sequence[float]) -> Draft:
    """Return a draft that ranks texts by merit: more is better, and equal is a tie."""
    places = {merit: place for place, merit in enumerate(sorted(set(merits), reverse=True))}
    for form, merit in zip(texts, merits, strict=True):
        form.rank = places[merit]
    return Draft(list(texts))


def stepped(
    prompt: Content, steps: Sequence[str], labels: Sequence[Label], options: ReadOptions
) -> Plain | Chat:
    """Return the text of a solution, with the separator after each step."""
    solution, ends = joined(steps, options.tokenization.settings.step_separator)
    return raw_text(prompt, solution, step_ends=ends, step_labels=labels)


def always(record: Record) -> bool:
    return True


def one_each(record: Record, name: str, values: list[T], count: int, of: str) -> list[T]:
    """Return a field's `values`, after checking that there is one for each of `count` things."""
    if len(values) != count:
        raise record.field_error(name, f"has {len(values)} items for {count} {of}")
    return values
