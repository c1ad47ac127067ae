"""One pass over a source: chooses its layout, and renders the rows of that layout in one way."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence

from tqdm import tqdm

from jaxrm.data import layouts, sources
from jaxrm.data.config import DataConfig
from jaxrm.data.example import Example, Kind
from jaxrm.data.layouts.base import Layout, Reading
from jaxrm.data.record import Record
from jaxrm.data.store import Summary
from jaxrm.data.tokenization.examples import Tokenizing
from jaxrm.data.tokenization.preparing import Preparing
from jaxrm.data.tokenization.texts import Tokenization

logger = logging.getLogger(__name__)

Batches = Iterator[list[Example]]

_SAMPLE_RECORDS = 100
_SAVE_IT = "--data.as_chat makes every prompt a chat, and is saved with the model"


class MixedForms(Exception):
    """Some rows are chats and some are plain, so the source must be read again, all as chats."""


@dataclasses.dataclass(frozen=True)
class Reader:
    source: sources.Source
    tokenization: Tokenization
    config: DataConfig
    kinds: tuple[Kind, ...]
    scoring: bool
    preparing: Preparing | None = None

    @property
    def is_list(self) -> bool:
        """The records of a list from Python do not affect each other."""
        return isinstance(self.source, sources.Objects)

    def records(self) -> Iterator[Record]:
        reading = self._reading()
        records = self.source.records(lambda names: layouts.header_score(names, reading))
        return (record.rename(reading.renames) for record in records)

    def read(self, records: Iterator[Record], all_chats: bool) -> tuple[Batches, Summary]:
        """The summary is complete once the batches are spent. They may raise `MixedForms`."""
        config, name = self.config, self.source.name
        sample = list(itertools.islice(records, _SAMPLE_RECORDS))
        reading = dataclasses.replace(self._reading(), all_chats=all_chats).for_sample(sample)
        judged = sample[:1] if self.is_list and self.scoring and not reading.renames else sample
        layout = layouts.recognise(name, judged, reading, config.layout, self.kinds)
        unused = layouts.unused_columns(name, sample, layout, reading)
        labels = layout.label_names(reading)
        summary = Summary(name, layout.name, layout.kind, layout.nested, labels, unused)
        summary.all_chats = all_chats
        join_blocks = config.join_blocks and layout.kind == "text" and not self.scoring
        work = Tokenizing(
            layout,
            reading,
            self.tokenization,
            summary,
            config.skip_bad_records,
            join_blocks,
            self.preparing,
        )
        everything: Iterable[Record] = itertools.chain(sample, records)
        if len(sample) == _SAMPLE_RECORDS:
            label = f"Tokenizing {name}"
            everything = tqdm(
                everything, label, unit=" records", delay=1, leave=False, disable=None
            )
        if not self.is_list:
            return _in_one_form(work, everything), summary
        if config.layout or join_blocks:
            return work.batches(everything), summary
        return _each_alone(work, everything, self.kinds), summary

    def _reading(self) -> Reading:
        return Reading.from_config(self.config, self.tokenization.settings, self.scoring)


def _in_one_form(work: Tokenizing, records: Iterable[Record]) -> Batches:
    for batch in work.batches(records):
        if len(work.summary.forms) > 1 and not work.reading.all_chats:
            raise MixedForms
        yield batch


def _each_alone(work: Tokenizing, records: Iterable[Record], kinds: Sequence[Kind]) -> Batches:
    def own(record: Record) -> Layout:
        return layouts.of_its_own(record, work.reading, work.layout, kinds)

    for layout, run in itertools.groupby(records, own):
        first = work.summary.records
        yield from dataclasses.replace(work, layout=layout).batches(run)
        if layout is not work.layout:
            numbers = range(first, work.summary.records)
            work.summary.own_layouts |= dict.fromkeys(numbers, layout.name)


def log_warnings(summary: Summary, scoring: bool) -> None:
    """Also of a source that came from the cache."""
    for message, (count, first) in summary.warnings.items():
        others = f" and {count - 1:,} more" if count > 1 else ""
        logger.warning("%s%s: %s.", first, others, message)
    if summary.all_chats:
        logger.warning(
            "Some prompts of %s are chats, so its plain ones are read as chats too. %s.",
            *(summary.source, _SAVE_IT),
        )
    elif len(summary.forms) > 1 and not scoring:
        logger.warning(
            "%s has %d chats and %d plain prompts, which are rendered differently. %s.",
            *(summary.source.capitalize(), summary.forms["chat"], summary.forms["plain"], _SAVE_IT),
        )
