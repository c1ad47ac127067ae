"""This module chooses a source's layout, and has its records read and tokenized in one pass."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tqdm import tqdm

from jaxrm.data import layouts, sources, tasks
from jaxrm.data.config import DataConfig, Replies
from jaxrm.data.draft import Draft
from jaxrm.data.example import Example, Kind
from jaxrm.data.forms import Chat, Templated
from jaxrm.data.layouts import asking, context, saved_runs, unused
from jaxrm.data.layouts.base import BuiltinLayout, ReadOptions, task_of
from jaxrm.data.layouts.texts import TURNS
from jaxrm.data.record import BadRecord, Record, as_json, is_blank
from jaxrm.data.store import Summary
from jaxrm.data.tokenization.examples import ExampleBuilder, Pending
from jaxrm.data.tokenization.template import TemplateRefusal
from jaxrm.data.tokenization.texts import Tokenization
from jaxrm.data.user_layout import ConvertedSource
from jaxrm.errors import UserError

logger = logging.getLogger(__name__)

Batches = Iterator[list[Example]]

PASSED_THROUGH = ("id", "task", "subset")
"""Fields of a record that its score's line repeats."""

_SAMPLE_RECORDS = 100


@dataclasses.dataclass(frozen=True)
class SourceReader:
    """A reader turns one source into batches of examples."""

    source: sources.Source
    tokenization: Tokenization
    config: DataConfig
    kinds: tuple[Kind, ...]
    scoring: bool

    @property
    def is_list(self) -> bool:
        """Return whether the source is a Python list, whose records don't affect each other."""
        source = self.source.original if isinstance(self.source, ConvertedSource) else self.source
        return isinstance(source, sources.Objects)

    def records(self) -> Iterator[Record]:
        options = ReadOptions.of(self.config, self.tokenization, self.scoring)
        records = self.source.records(lambda names: layouts.header_score(names, options))
        if isinstance(self.source, ConvertedSource):
            return (saved_runs.renamed(record, options.renames) for record in records)
        return saved_runs.runs(records, options.renames)

    def read(self, records: Iterator[Record]) -> tuple[Batches, Summary]:
        """Return batches of examples, and a summary that is complete once they are consumed."""
        config = self.config
        name = self.source.name
        tokenization = self.tokenization
        sample = list(itertools.islice(records, _SAMPLE_RECORDS))
        options = ReadOptions.of(config, tokenization, self.scoring).for_sample(sample)
        judged = sample[:1] if self.is_list and self.scoring and not options.renames else sample
        assert isinstance(config.layout, str)  # A user's layout has converted the source already.
        layout = layouts.recognise(name, judged, options, config.layout, self.kinds)
        unread = layouts.unused_columns(name, sample, layout, options)
        labels = layout.label_names(options)
        summary = Summary(name, layout.name, layout.kind, layout.nested, labels, unread)
        if tokenization.mode.is_training and tokenization.settings.replies == "auto":
            tokenization = tokenization.but(replies=_replies(layout, sample, tokenization))
        if layout is TURNS and not self.scoring:  # Its labels are at turns, whatever the model.
            mode = tokenization.mode
            purpose = "score_text" if mode.purpose == "score_steps" else mode.purpose
            tokenization = tokenization.but(dataclasses.replace(mode, purpose=purpose, turns="own"))
        summary.replies = tokenization.settings.replies
        join_blocks = config.join_blocks and layout.kind == "text" and not self.scoring
        if join_blocks and tokenization.mode.turns != "none":
            raise UserError(
                "--objective.assistant_only needs each chat by itself, and --data.join_blocks "
                "joins them. Pass --data.join_blocks false."
            )
        options = dataclasses.replace(options, tokenization=tokenization)
        work = Pass(layout, options, summary, config.skip_bad_records, join_blocks)
        everything: Iterable[Record] = itertools.chain(sample, records)
        if tokenization.mode.is_training:
            everything = _with_checksum(everything, self.source, summary)
        if len(sample) == _SAMPLE_RECORDS:
            label = f"Tokenizing {name}"
            everything = tqdm(
                everything, label, unit=" records", delay=1, leave=False, disable=None
            )
        if not self.is_list or config.layout or join_blocks:
            return work.batches(everything), summary
        return _each_alone(work, everything, self.kinds), summary


def _with_checksum(
    records: Iterable[Record], source: sources.Source, summary: Summary
) -> Iterator[Record]:
    """Pass the records on, and give `summary` a checksum that no layout or template changes.

    Files have been hashed for the cache already. Any other source is hashed by all its values.
    """
    if isinstance(source, sources.Files) and source.checksum:
        summary.checksum = source.checksum
        yield from records
        return
    digest = hashlib.sha256()
    for record in records:
        if isinstance(source, ConvertedSource):
            digest.update(f"{record.number} {source.layout.output_layout}".encode())
        for position, key in enumerate(record.keys):
            # No layout can read a value that Arrow can't give, or that JSON can't spell.
            with contextlib.suppress(UserError, ValueError, RecursionError):
                field = [key, record.values[position]]
                digest.update(json.dumps(field, skipkeys=True, default=_spelling).encode())
        digest.update(b"\n")
        yield record
    summary.checksum = digest.hexdigest()


def _spelling(value: Any) -> Any:
    """Return what stands for a value that JSON lacks. An image's bytes count only by number."""
    if isinstance(value, bytes):
        return len(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _replies(
    layout: BuiltinLayout, sample: Sequence[Record], tokenization: Tokenization
) -> Replies:
    """Return the value of `replies` for a model that trains on these records."""
    if layout.kind == "preference":
        return "templated"
    readable = (record for record in sample if not record.problem)
    if any(map(layout.holds_samples, readable)):
        return "sampled"
    learns_turns = tokenization.mode.turns == "own" and not tokenization.settings.is_first_revision
    return "policy" if learns_turns else "auto"


@dataclasses.dataclass(frozen=True)
class Pass:
    """A pass turns records of one layout into examples, and counts what it meets in `summary`."""

    layout: BuiltinLayout
    options: ReadOptions
    summary: Summary
    skip_bad_records: bool = False
    join_blocks: bool = False
    parts_so_far: dict[int, int] = dataclasses.field(default_factory=dict)
    """The count of the last record's examples, by its number. A user's layout may give it more."""

    def batches(self, records: Iterable[Record]) -> Batches:
        builder = ExampleBuilder(
            self.options.tokenization,
            self.layout.kind,
            self.options.scoring,
            self.join_blocks,
            self.summary.dropped,
        )
        return builder.batches(self._pending(builder, records))

    def _pending(self, builder: ExampleBuilder, records: Iterable[Record]) -> Iterator[Pending]:
        summary = self.summary
        for record in records:
            number = summary.records if record.number is None else record.number
            summary.records += 1
            summary.lists_results |= record.is_listed
            if self.layout.name != summary.layout:
                summary.own_layouts[number] = self.layout.name
            try:
                yield from self._render(builder, record, number)
            except BadRecord as error:
                if self.options.scoring:
                    raise
                if not self.skip_bad_records:
                    raise UserError(
                        f"{error} --data.skip_bad_records skips such records."
                    ) from None
                summary.skipped.append(str(error))

    def _render(self, builder: ExampleBuilder, record: Record, number: int) -> list[Pending]:
        summary = self.summary
        tokenization = self.options.tokenization
        drafts = self.layout.drafts(record, self.options)
        if record.is_total and not (self.options.scoring or all(d.is_blank for d in drafts)):
            raise record.error(record.total_row_problem)
        lost, unread = unused.omissions(record, drafts)
        try:
            tokenization.check_omissions(lost)
        except TemplateRefusal as error:
            raise record.error(str(error)) from None
        form = context.chosen_form(record, drafts)
        self._add_metadata(record, number, drafts)
        self._summarize(record, number, drafts)
        pending = builder.render(record, drafts)
        summary.spaced_answers += any(item.rendered[0].answer_has_space for item in pending)
        omissions = (m for item in pending for text in item.rendered for m in text.omissions)
        passed_over = asking.warnings(record, drafts, tokenization.mode)
        summary.warn([*lost, *unread, *omissions, *passed_over], record.where)
        if form and not tokenization.settings.as_chat:
            summary.forms[form] = summary.forms.get(form, 0) + 1
        if not pending:
            builder.drop("no label")
        return pending

    def _add_metadata(self, record: Record, number: int, drafts: Sequence[Draft]) -> None:
        """Give each draft its place, and the fields that the line of its score repeats."""
        passed = {}
        if self.options.scoring or not self.options.tokenization.mode.is_training:
            values = {name: record.raw(name) for name in PASSED_THROUGH}
            values["task"] = task_of(record)
            passed = as_json({name: v for name, v in values.items() if not is_blank(v)})
        first_part = self.parts_so_far.get(number, 0)
        self.parts_so_far.clear()
        self.parts_so_far[number] = first_part + len(drafts)
        for part, draft in enumerate(drafts, first_part):
            draft.record = number
            draft.metadata = passed | {"place": (record.where, part)}

    def _summarize(self, record: Record, number: int, drafts: Sequence[Draft]) -> None:
        summary = self.summary
        if drafts and drafts[0].task and not self.options.scoring:
            trials = summary.trials.setdefault(record.file or summary.source, {})
            trials.setdefault(tasks.opening(drafts[0].texts[0]), []).append(number)
        for draft in drafts:
            summary.has_tasks |= bool(draft.task)
            summary.has_plain_texts |= not all(isinstance(t, Chat | Templated) for t in draft.texts)
            summary.has_runs |= tasks.is_run(draft.texts[0])


def _each_alone(usual: Pass, records: Iterable[Record], kinds: Sequence[Kind]) -> Batches:
    """Read each record of a list in the layout that it would have by itself."""

    def own_layout(record: Record) -> BuiltinLayout:
        return layouts.of_its_own(record, usual.options, usual.layout, kinds)

    for layout, group in itertools.groupby(records, own_layout):
        yield from dataclasses.replace(usual, layout=layout).batches(group)


def log_warnings(summary: Summary, scoring: bool, made_chats: bool) -> None:
    """Log the warnings in a source's summary, which may have come from the cache."""
    for message, (count, first) in summary.warnings.items():
        others = f" and {count - 1:,} more" if count > 1 else ""
        logger.warning("%s%s: %s.", first, others, message)
    if made_chats:
        source = summary.source
        logger.info(
            "Some prompts of %s are chats, so its plain ones are read as chats too.", source
        )
    elif len(summary.forms) > 1 and not scoring:
        logger.warning(
            "%s has %d chats and %d plain prompts, which are rendered differently. "
            "--data.as_chat makes every prompt a chat, and is saved with the model.",
            summary.source.capitalize(),
            summary.forms["chat"],
            summary.forms["plain"],
        )
