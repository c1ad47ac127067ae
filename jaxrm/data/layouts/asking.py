"""Gives a record's texts what a judge is asked about them: questions, a pair, or a verdict."""

import re
from collections.abc import Sequence
from typing import Any

from jaxrm.data import verdict_prompt
from jaxrm.data.columns import RUBRICS, VERDICT_COLUMNS
from jaxrm.data.draft import Draft
from jaxrm.data.example import Kind
from jaxrm.data.forms import Chat, Form, Ids, Plain
from jaxrm.data.layouts import questions
from jaxrm.data.message import Message, Messages
from jaxrm.data.question import (
    CRITERION,
    JUDGED_PART,
    MAX_ANSWERS,
    MAX_QUESTIONS,
    Question,
    as_text,
)
from jaxrm.data.record import MAX_RENDERED_CHARACTERS, BadValue, Record, as_json, is_blank, text
from jaxrm.data.tokenization.mode import TokenizationMode
from jaxrm.data.tokenization.texts import Tokenization

_PAIR = "Response A:\n{}\n\nResponse B:\n{}\n\n{}\nAnswer A or B."
_WHICH_IS_BETTER = "Which of these two responses to the conversation above is better?"
_NO_PROMPT = "Compare two texts."
_REPLIES = ("response", "completion")


def asked_columns(record: Record, mode: TokenizationMode) -> list[str]:
    """Return the record's columns of questions that the model answers."""
    if not mode.is_judge or mode.pairwise:
        return []
    in_prompt = verdict_prompt.columns_of(mode.question)
    return [name for name in questions.given_columns(record) if name not in in_prompt]


def warnings(record: Record, drafts: Sequence[Draft], mode: TokenizationMode) -> list[str]:
    """Return a sentence for each column of questions, or prompt, that is passed over."""
    if not (drafts and (given := questions.given_columns(record))):
        return []
    named = verdict_prompt.columns_of(mode.question)
    if mode.pairwise or not drafts[0].has_questions:
        reason = "--pairwise asks its own question" if mode.pairwise else "it has no labels"
        reason = reason if mode.is_judge else "the model is no judge"
        return [f"The column {n!r} is passed over, as {reason}" for n in given if n not in named]
    if mode.question and verdict_prompt.CRITERION_FIELD not in named:
        return ["The record has questions of its own, so the verdict's prompt is not asked"]
    return []


class Asker:
    """This reads what a model asks about the texts of one record.

    Args:
        record: The record.
        tokenization: The model's tokenization.
        kind: What the record's examples are taken for.
        scoring: Whether the record is only scored, so that its labels are not read.
    """

    def __init__(
        self, record: Record, tokenization: Tokenization, kind: Kind, scoring: bool
    ) -> None:
        self._record, self._kind, self._scoring = record, kind, scoring
        self._mode = mode = tokenization.mode
        self._columns = asked_columns(record, mode)
        self._in_text = set(record.asked)
        """The columns that the layout has read."""
        self._unread = record.first_of([name for name in _REPLIES if name not in record.asked])
        if not (scoring or kind == "questions"):
            if self._columns and mode.is_training:
                raise record.error(
                    f"it has {self._columns[0]!r}, and the first records have no rubric or "
                    "questions. A run trains either on those or on a verdict"
                )
            # A record's own labels judge a score, which only a rubric gives.
            self._columns = [name for name in self._columns if name in RUBRICS and kind != "text"]
        self.asks = bool(self._columns or mode.pairwise)
        """Whether the texts get questions as branches, for which they must be chats."""
        self._wordings: dict[tuple[str, str], str] = {}
        self.tokenization = tokenization.for_questions if self.asks else tokenization

    def before_context(self, form: Form) -> Form:
        """Return a `state` as a user's turn, so that it is never taken for a rendered chat."""
        return _as_chat(form) if self.asks and "state" in self._record.asked else form

    def apply(self, drafts: list[Draft]) -> list[Draft]:
        """Return the drafts with their questions. Their texts must be in the record's order."""
        forms = [form for draft in drafts for form in draft.texts]
        if not self.asks:
            return self._without_questions(drafts, forms)
        if any(isinstance(form, Ids) for form in forms):
            raise self._record.error("a judge needs the text itself, and not its token ids")
        if self._mode.turns == "all":
            raise self._record.error("--turns gives verdicts, and takes no rubric or questions")
        if self._mode.pairwise:
            return drafts and [self._pair(drafts[0], forms)]
        by_question = self._questions(len(forms))
        for_each = iter(zip(*by_question, strict=True))
        for draft in drafts:
            draft.texts = [self._with(_as_chat(form), next(for_each)) for form in draft.texts]
        return drafts

    def _without_questions(self, drafts: list[Draft], forms: Sequence[Form]) -> list[Draft]:
        if self._kind == "questions":
            return []
        if self._mode.needs_questions:
            raise self._record.error(self._mode.needs_questions)
        if self._mode.question and (columns := self._prompts_columns()):
            for form in forms:
                form.columns = columns
        return drafts

    def _prompts_columns(self, but: str = "") -> dict[str, str]:
        """Return the text of each column that the verdict's prompt names."""
        record, columns = self._record, {}
        apart = record.child(VERDICT_COLUMNS) if record.has(VERDICT_COLUMNS) else record
        for name in verdict_prompt.columns_of(self._mode.question):
            if name == but:
                continue
            source = apart if apart.has(name) else record
            if source is record and name in self._in_text and self._unread:
                raise record.error(
                    f"the verdict's prompt names the column {name!r}, which is also judged, in the "
                    f"place of {self._unread!r}. Move it into `{VERDICT_COLUMNS}`"
                )
            if name == verdict_prompt.CRITERION_FIELD and not source.has(name):
                raise record.error("the verdict's prompt has {criterion}, and there is no `rubric`")
            if is_blank(source.raw(name)):
                raise record.error(
                    f"the verdict's prompt names the column {name!r}, which is missing or blank. "
                    "For a brace that names no column, write {{"
                )
            columns[name] = source.get(name, column_text)
        return columns

    def _questions(self, count: int) -> list[list[Question]]:
        """Return each criterion and then each question, once for each of `count` texts."""
        record = self._record
        rubrics = [name for name in self._columns if name in RUBRICS]
        if len(rubrics) > 1:
            raise record.error("it has both `rubric` and `rubrics`. Keep one")
        read = questions.read_rubric(record, rubrics[0]) if rubrics else []
        if "questions" in self._columns:
            read += questions.read_questions(record)
        if len(read) > MAX_QUESTIONS:
            raise record.error(f"it has {len(read):,} questions. The limit is {MAX_QUESTIONS:,}")
        if count * len(read) > MAX_ANSWERS:
            raise record.error(
                f"its {count:,} texts and {len(read):,} questions ask for more than the limit of "
                f"{MAX_ANSWERS:,} answers"
            )
        has_labels = self._kind == "questions" and not self._scoring
        return [questions.for_each_text(q, own if has_labels else None, count) for q, own in read]

    def _with(self, form: Form, asked: Sequence[Question]) -> Form:
        """Return `form` with these questions, of which the criteria are now worded."""
        field, prompt = verdict_prompt.CRITERION_FIELD, self._mode.question
        is_own = field in verdict_prompt.columns_of(prompt) and asked[0].type == "criterion"
        columns = self._prompts_columns(but=field) if is_own else {}
        if len(asked) * sum(map(len, columns.values())) > MAX_RENDERED_CHARACTERS:
            raise self._record.too_much_text("with the columns of each criterion's prompt")
        no, yes = (word.strip() for word in self.tokenization.labels.words)
        what = JUDGED_PART[not isinstance(form, Chat) or form.messages[-1].role == "assistant"]

        def worded(criterion: str) -> str:
            if (key := (what, criterion)) not in self._wordings:
                self._wordings[key] = (
                    verdict_prompt.filled(prompt, columns | {field: criterion})
                    if is_own
                    else CRITERION.format(what=what, yes=yes, no=no, criterion=criterion)
                )
            return self._wordings[key]

        form.questions = [
            q._replace(instructions=worded(q.name)) if q.type == "criterion" else q for q in asked
        ]
        return form

    def _pair(self, draft: Draft, forms: Sequence[Form]) -> Draft:
        """Return two copies of the prompt. Each asks about the pair with its own response first."""
        if len(forms) != 2:
            raise self._record.error(f"--pairwise needs two responses, and there are {len(forms)}")
        if not all(isinstance(form, Plain | Chat) for form in forms):
            raise self._record.error("--pairwise needs messages, and not a chat that is rendered")
        chats: list[Any] = list(map(_as_chat, forms))
        first, second = (chat.messages for chat in chats)
        most = min(len(first), len(second)) - 1
        shared = next((n for n in range(most) if first[n] != second[n]), most)
        shown = [_quoted(_transcript(turns[shared:])) for turns in (first, second)]
        question = verdict_prompt.filled(self._mode.question, self._prompts_columns())
        prompt = first[:shared] or [Message("user", _NO_PROMPT)]
        draft.texts = []
        for chat, order in zip(chats, (shown, shown[::-1]), strict=True):
            wording = _PAIR.format(*order, question or _WHICH_IS_BETTER)
            asked = [Question("pair", "pair", wording)]
            form = Chat(prompt, [], arguments=chat.arguments, rank=chat.rank, questions=asked)
            draft.texts.append(form)
        return draft


def column_text(value: Any) -> str:
    """Read any column as text. A list or an object becomes JSON."""
    try:
        return text(value)
    except BadValue:
        if isinstance(value, str):
            raise
        return text(as_text(as_json(value)))


def _as_chat(form: Form) -> Form:
    """Return a plain text that has no turns of its own as a user's turn."""
    if not isinstance(form, Plain):
        return form
    return Chat([Message("user", form.prompt + form.response)], [], **form.annotations)


def _transcript(turns: Messages) -> str:
    """Return a response as text. One that is more than a reply's words says who said what."""
    if len(turns) == 1 and not (turns[0].calls or turns[0].reasoning):
        return as_text(turns[0].content)
    lines = []
    for turn in turns:
        lines += [f"{turn.role} thinks: {turn.reasoning}"] if turn.reasoning else []
        lines += [f"{turn.role}: {as_text(turn.content)}"] if turn.content else []
        lines += [f"{turn.role} calls {c.name}: {as_text(c.arguments)}" for c in turn.calls]
    return "\n".join(lines)


def _quoted(response: str) -> str:
    """Return a response in a Markdown fence that nothing in it can close."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", response)), default=0))
    return f"{fence}\n{response}\n{fence}"
