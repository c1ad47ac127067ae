"""What a layout declares, and the pieces that layouts have in common."""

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
from jaxrm.data.layouts.context import PROMPTS, ChatContext
from jaxrm.data.message import Content, Messages, as_turns, gists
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
        with_prompt = sum(record.first_of(PROMPTS) is not None for record in sample)
        return dataclasses.replace(self, prompted=2 * with_prompt >= len(sample))

    def label(self, record: Record, name: str, read: Callable[[Any], T]) -> T | None:
        """A field that training needs and scoring can do without."""
        if not self.scoring:
            return record.get(name, read)
        return self.extra(record, name, read)

    def extra(self, record: Record, name: str, read: Callable[[Any], T]) -> T | None:
        """An optional field that only training uses, so that it never stops scoring."""
        try:
            return record.optional(name, read)
        except BadRecord:
            if self.scoring:
                return None
            raise


def parse_renames(columns: str) -> Renames:
    pairs = [item.partition("=")[::2] for item in columns.split(",") if item.strip()]
    if columns.count("=") != len(pairs) or not all(ours.strip() for ours, _ in pairs):
        raise UserError(f"--data.columns should look like chosen=good,rejected=bad: {columns!r}")
    return tuple((column_name(ours), column_name(theirs)) for ours, theirs in pairs)


@dataclasses.dataclass(frozen=True)
class BuiltinLayout:
    """One way of writing records down."""

    name: str
    kind: Kind
    columns: Sequence[tuple[str, ...]]
    """Sets of columns, any one of which marks the layout."""
    read: Callable[[Record, ReadOptions], list[Draft]]
    """Gives no draft for a sound record that has nothing to learn from."""
    nested: bool = False
    fits: Callable[[Record], bool] = lambda record: True
    """A look at the values, where the columns alone do not tell."""
    labels: tuple[str, ...] = ("label",)
    takes_attributes: bool = False
    """Whether `data.attributes` can stand in for `labels`."""
    holds_samples: Callable[[Record], bool] = lambda record: False
    """Whether a record's replies are what a policy wrote, which a template must not change."""

    def label_names(self, options: ReadOptions) -> tuple[str, ...]:
        return options.attributes if self.takes_attributes and options.attributes else self.labels

    def column_sets(self, attributes: tuple[str, ...]) -> list[tuple[str, ...]]:
        if not (attributes and self.kind == "labelled"):
            return list(self.columns)
        if not self.takes_attributes:
            return []
        texts = [tuple(c for c in columns if c not in self.labels) for columns in self.columns]
        return [(*columns, name) for columns in texts for name in attributes]

    def drafts(self, record: Record, options: ReadOptions) -> list[Draft]:
        """Reads a record, with the optional columns that every layout has."""
        if record.problem:
            raise record.error(record.problem)
        record.asked.clear()
        drafts = self.read(record, options)
        weight = options.extra(record, "weight", read_weight)
        subset = options.extra(record, "subset", text) or ""
        # A `prompt` runs straight into its response, as in TRL. A `question` must not.
        ends_line = self.kind == "steps" or not record.has("prompt")
        chat_context = ChatContext(record, options.tokenization, ends_line)
        task = task_of(record)
        for draft in drafts:
            draft.weight = 1.0 if weight is None else weight
            draft.subset = draft.subset or subset
            draft.task = "" if task is None else str(task).strip()
            if self.kind == "preference":
                draft.margin = options.extra(record, "margin", number) or 0.0
                if not options.scoring:  # Scores are printed in the record's own order.
                    draft.texts.sort(key=lambda text: text.rank)
            draft.texts = [self._in_context(text, chat_context, options) for text in draft.texts]
        return drafts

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
    """A column named `task` is as often a category, so it counts only if the user maps it."""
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
    """Every set of columns that takes one name from each choice."""
    return list(itertools.product(*([c] if isinstance(c, str) else c for c in choices)))


def prompt_of(record: Record, names: Sequence[str] = PROMPTS_OR_CHATS) -> Content:
    name = record.first_of(names) or names[0]
    if not isinstance(prompt := chat.content(record, name), str):
        return prompt
    if name == "instruction" and (detail := record.optional("input", text)):
        prompt = f"{prompt}\n{detail}"  # Alpaca's two halves of one request.
    if not prompt and not is_blank(record.raw("system")):
        return as_turns(prompt, "user")
    return chat.steer_turns(prompt) or prompt


def has_prompt(record: Record) -> bool:
    """A chat is one only if it awaits a reply."""
    if record.first_of(PROMPTS):
        return True
    try:
        turns = record.get(record.first_of(context.CHATS) or "", chat.messages)
    except BadRecord:
        return False
    return turns[-1].role != "assistant"


def chat_prompt_of(record: Record, names: Sequence[str] = PROMPTS) -> Messages:
    """The prompt of a layout in which plain text is always a user's turn."""
    return as_turns(prompt_of(record, names), "user")


def replies(prompt: Content, responses: Sequence[Content]) -> list[Plain | Chat]:
    """One text for each response.

    Responses that are whole conversations bring their prompt. A bare reply beside them takes the
    place of the first one's last reply.
    """
    wholes = [_whole(r, prompt) if isinstance(r, list) else None for r in responses]
    if not (first := next(filter(None, wholes), None)):
        if isinstance(prompt, str) and any(isinstance(r, list) for r in responses):
            prompt = as_turns(prompt, "user") if prompt else []
        return [raw_text(prompt, response) for response in responses]
    asked = max((i + 1 for i, turn in enumerate(first) if turn.role != "assistant"), default=0)
    before = prompt if isinstance(prompt, list) and prompt else first[:asked]
    chats = [
        whole or [*before, *as_turns(response, "assistant")]
        for whole, response in zip(wholes, responses, strict=True)
    ]
    most = min(map(len, chats)) - (len(chats) > 1 or chats[0][-1].role == "assistant")
    differing = (i for i in range(most) if any(turns[i] != chats[0][i] for turns in chats))
    shared = next(differing, most)
    return [Chat(turns[:shared], turns[shared:], in_one_piece=True) for turns in chats]


def _whole(turns: Messages, prompt: Content) -> Messages | None:
    """Turns that hold the end of the prompt, with the rest of it put in. None for a reply."""
    is_reply = turns[0].role in ("assistant", "tool")
    if isinstance(prompt, str):
        is_greeting = not prompt and any(turn.role == "user" for turn in turns)
        return None if is_reply and not is_greeting else turns
    if is_reply and prompt and prompt[0].role != turns[0].role:
        return None
    ours, asked = gists(turns), gists(prompt)
    if ours[: len(asked)] == asked:
        return turns
    if is_reply or asked[-1] not in ours:
        return None
    if ours[0] == asked[-1]:
        return [*prompt, *turns[1:]]
    held = set(ours)
    lacking = (turn for turn, gist in zip(prompt, asked, strict=True) if gist not in held)
    system = turns[:1] if turns[0].role == "system" else []
    return [*system, *lacking, *turns[len(system) :]]


def ranked(texts: Sequence[Form], merits: Sequence[float]) -> Draft:
    """Ranks texts by merit: more is better, equal is a tie."""
    places = {merit: place for place, merit in enumerate(sorted(set(merits), reverse=True))}
    for text_form, merit in zip(texts, merits, strict=True):
        text_form.rank = places[merit]
    return Draft(list(texts))


def stepped(
    prompt: Content, steps: Sequence[str], labels: Sequence[Label], options: ReadOptions
) -> Plain | Chat:
    """A solution with the separator after each step."""
    solution, ends = joined(steps, options.tokenization.settings.step_separator)
    return raw_text(prompt, solution, step_ends=ends, step_labels=labels)


def always(record: Record) -> bool:
    return True


def one_each(record: Record, name: str, values: list[T], count: int, of: str) -> list[T]:
    """Checks that a list has one item for each of `count` things."""
    if len(values) != count:
        raise record.field_error(name, f"has {len(values)} items for {count} {of}")
    return values
