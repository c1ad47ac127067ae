"""This module loads the sets of examples that a data config names."""

import dataclasses
import hashlib
import itertools
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from jaxrm.data import held_out, layouts, sources, tasks
from jaxrm.data.cache import cached_store
from jaxrm.data.config import DataConfig, Records
from jaxrm.data.example import Kind
from jaxrm.data.example_set import ExampleSet, Part
from jaxrm.data.reader import SourceReader, log_warnings
from jaxrm.data.record import Record
from jaxrm.data.store import Store, Summary
from jaxrm.data.tokenization.texts import Tokenization
from jaxrm.data.user_layout import ConvertedSource, is_user_layout, load_layout
from jaxrm.errors import UserError

logger = logging.getLogger(__name__)

READING_FIELDS = ("layout", "columns", "attributes", "form", "skip_bad_records", "join_blocks")


@dataclasses.dataclass(frozen=True)
class Splits:
    """This holds the training, validation and test sets of a run."""

    train: ExampleSet
    valid: dict[str, ExampleSet]
    """The validation sets. The first picks the best model, and an unnamed one is called "valid"."""
    test: ExampleSet | None
    tokenization: Tokenization
    """The tokenization, with the settings that the training data has decided."""
    checksums: dict[str, str]
    """For the training set under "", and each validation set, a hash of what the user gave."""
    held: held_out.HeldOut
    """The records that are split off for validation."""


@dataclasses.dataclass(frozen=True)
class Found:
    """This holds sources that have been found already, such as those of one of a run's sets."""

    items: Sequence[sources.Item]


def load_splits(
    config: DataConfig,
    tokenization: Tokenization,
    *,
    kinds: Collection[Kind],
    seed: int,
    held: held_out.HeldOut | None = None,
    fixes_chats: bool = False,
) -> Splits:
    """Read all the data of a run.

    `kinds` is what its objective takes, best first. `held` is what the run has held out so far.
    """
    if not _is_given(config.train):
        raise UserError("There is no training data: name it with --data.train.")
    loader = _Loader(tokenization, config, tuple(kinds), scoring=False)
    # Find every source first: a misspelt test file must not wait for an hour's tokenizing.
    mixture = sources.find(config.train, "train")
    valid_sources = validation_sources(config.valid) if _is_given(config.valid) else {}
    test_sources = sources.find(config.test, "test") if _is_given(config.test) else []

    first = loader.store(mixture[0].source)
    tokenization = tokenization.but(replies=first.summary.replies)
    loader = dataclasses.replace(loader, tokenization=tokenization)
    parts = [Part.whole(first), *(Part.whole(loader.store(item.source)) for item in mixture[1:])]
    if not (fixes_chats or any(map(_has_plain_texts, parts))):
        tokenization = tokenization.but(as_chat=True)  # A plain prompt would be new to the model.
        loader = dataclasses.replace(loader, tokenization=tokenization)
    valid = {name: loader.examples(items) for name, items in valid_sources.items()}
    weights = [item.weight for item in mixture]
    by_id = parts
    parts = tasks.by_file(parts)
    if config.holds_out:
        # Equal ids stay on one side: a simulated user opens one task in other words in each file.
        sides = held_out.choose(by_id, config.valid_fraction, config.split_seed or 0, held or {})
        held = held_out.packed(parts, sides)
        split_parts = list(zip(parts, sides, strict=True))
        parts = [Part(part.store, part.chosen[~is_held]) for part, is_held in split_parts]
        valid = {
            "valid": ExampleSet([Part(p.store, p.chosen[is_held]) for p, is_held in split_parts])
        }
        valid["valid"].dropped, valid["valid"].skipped = {}, []  # The training set lists them.
    checksums = {name: _checksum(e.summaries, config.holds_out) for name, e in valid.items()}
    checksums[""] = _checksum([part.store.summary for part in parts], config.holds_out, weights)
    train = _mix(parts, weights, seed)
    _check_attributes(train, config)
    test = loader.examples(test_sources) if test_sources else None
    sets = [examples for examples in (train, *valid.values(), test) if examples is not None]
    _check_alike([summary for examples in sets for summary in examples.summaries])
    return Splits(train, valid, test, tokenization, checksums, held or {})


def _checksum(summaries: Sequence[Summary], is_split: bool, weights: Sequence[float] = ()) -> str:
    given = [summary.checksum for summary in summaries], is_split, list(map(float, weights))
    return hashlib.sha256(repr(given).encode()).hexdigest()


def load_examples(
    source: Records | Found,
    tokenization: Tokenization,
    *,
    config: DataConfig,
    kinds: Collection[Kind] | None = None,
    scoring: bool = False,
) -> ExampleSet:
    """Read one source. With `scoring`, labels are optional and every record gives an example."""
    loader = _Loader(tokenization, config, tuple(kinds or ()), scoring)
    items = source.items if isinstance(source, Found) else sources.find(source, "any")
    if scoring and len(items) > 1:
        raise UserError(f"Score one source at a time, not {source!r}. A glob can name many files.")
    return loader.examples(items)


@dataclasses.dataclass(frozen=True)
class _Loader:
    """A loader turns sources into stores, through the cache."""

    tokenization: Tokenization
    config: DataConfig
    kinds: tuple[Kind, ...]
    scoring: bool

    def examples(self, items: Sequence[sources.Item]) -> ExampleSet:
        if weighted := [item.source.name for item in items if item.weight != 1]:
            raise UserError(f"Only training data can have a weight, and {weighted[0]} has one.")
        examples = ExampleSet(tasks.by_file([Part.whole(self.store(i.source)) for i in items]))
        _check_alike(examples.summaries)
        return examples

    def store(self, source: sources.Source) -> Store:
        """Return a source's examples. If some rows of a file are chats, all become chats."""
        config = self.config
        if is_user_layout(config.layout):
            layout = load_layout(config.layout)
            source = ConvertedSource(
                source, layout, scoring=self.scoring, skip_bad_records=config.skip_bad_records
            )
            config = dataclasses.replace(config, layout=layout.output_layout)
        reader = SourceReader(source, self.tokenization, config, self.kinds, self.scoring)
        identity = source.identity()
        records = None
        again = None
        if identity is None:
            records, again = itertools.tee(reader.records())  # A pipe can be read only once.
        store = self._read(reader, identity, records)
        is_mixed = len(store.summary.forms) > 1 and not reader.is_list
        if is_mixed:
            as_chats = dataclasses.replace(reader, tokenization=self.tokenization.but(as_chat=True))
            store = self._read(as_chats, identity, again)
        log_warnings(store.summary, self.scoring, is_mixed)
        _report(store)
        return store

    def _read(
        self, reader: SourceReader, identity: object, records: Iterator[Record] | None
    ) -> Store:
        """Tokenize `records` in memory or, without them, the source through the cache."""
        if records is not None:
            return Store.in_memory(*reader.read(records))
        options = [getattr(reader.config, field) for field in READING_FIELDS]
        key = [reader.source.name, identity, reader.tokenization.fingerprint, options]
        key += [self.kinds, self.scoring]
        return cached_store(self.config.cache_dir, key, lambda: reader.read(reader.records()))


def _has_plain_texts(part: Part) -> bool:
    return part.store.summary.has_plain_texts


def _is_given(source: Records | None) -> bool:
    return source is not None and not (isinstance(source, str) and not source)


def validation_sources(source: Records | None) -> dict[str, list[sources.Item]]:
    """Return the sources of each validation set. Those without a name make up one set together."""
    assert source is not None
    if isinstance(source, Mapping) and not sources.is_dataset(source):
        return {name: sources.find(value, "valid") for name, value in source.items()}
    named: dict[str, list[sources.Item]] = {}
    for item in sources.find(source, "valid"):
        named.setdefault(item.name or "valid", []).append(item)
    return named


def _report(store: Store) -> None:
    """Warn about the records that a source lost, and refuse a source that has none left."""
    summary = store.summary
    losses = [f"{count:,} dropped ({reason})" for reason, count in summary.dropped.items()]
    if summary.skipped:
        losses.append(f"{len(summary.skipped):,} skipped as bad, the first at {summary.skipped[0]}")
    losses_text = f"of {summary.records:,} records: {'; '.join(losses).rstrip('.')}."
    if not len(store):
        raise UserError(f"{summary.source} has nothing left {losses_text}")
    if losses:
        logger.warning("%s has %s examples left %s", summary.source, f"{len(store):,}", losses_text)


def _check_alike(summaries: Sequence[Summary]) -> None:
    """Refuse sources that hold different kinds of data."""

    def describe(summary: Summary) -> str:
        labels = f" with {', '.join(summary.label_names)}" if summary.kind == "labelled" else ""
        return f"{layouts.KIND_NAMES[summary.kind]}{labels}"

    first = summaries[0]
    for other in summaries[1:]:
        if describe(other) != describe(first):
            raise UserError(
                f"{first.source} holds {describe(first)}, but {other.source} holds "
                f"{describe(other)}. One run needs one kind of data."
            )


def _check_attributes(train: ExampleSet, config: DataConfig) -> None:
    """Refuse an attribute that no record has. Any one record may lack it."""
    if not config.attributes or train.kind != "labelled":
        return
    if absent := list(itertools.compress(train.label_names, np.isnan(train.labels()).all(0))):
        raise UserError(f"--data.attributes names {absent[0]!r}, but no training record has it.")


def _mix(parts: Sequence[Part], weights: Sequence[float], seed: int) -> ExampleSet:
    """Mix sources by weight. A weight of 2.5 takes one twice, and then a seeded half of it."""
    mixed = []
    for number, (part, weight) in enumerate(zip(parts, weights, strict=True)):
        passes, rest = divmod(weight, 1)
        mixed += [part] * int(passes)
        if rest:
            count = max(round(rest * len(part.chosen)), 0 if passes else 1)
            drawn = np.random.default_rng([seed % 2**64, number]).permutation(part.chosen)[:count]
            mixed.append(Part(part.store, np.sort(drawn)))
    return ExampleSet(mixed)
