"""This package holds the built-in layouts, and chooses among them by a source's columns."""

import contextlib
import difflib
import functools
import importlib
import itertools
import pkgutil
from collections.abc import Sequence
from typing import NamedTuple

from jaxrm.data.columns import column_name
from jaxrm.data.example import Kind
from jaxrm.data.forms import Chat
from jaxrm.data.layouts import questions
from jaxrm.data.layouts.asking import asked_columns
from jaxrm.data.layouts.base import BuiltinLayout, ReadOptions
from jaxrm.data.layouts.context import CHATS
from jaxrm.data.record import BadRecord, Record, brief
from jaxrm.errors import UserError

KIND_NAMES: dict[Kind, str] = {
    "preference": "pairs or rankings",
    "steps": "solutions with steps",
    "labelled": "labelled texts",
    "document": "questions with documents",
    "rollouts": "an RL trainer's rollouts",
    "text": "unlabelled texts",
    "questions": "labelled questions or criteria",
}
_TYPICAL_COLUMNS: dict[Kind, str] = {
    "preference": "chosen and rejected",
    "steps": "prompt, completions and labels",
    "labelled": "text and label",
    "document": "question, answer and document",
    "rollouts": "prompt_ids, response_ids and returns",
    "text": "text",
    "questions": "text and questions, or a rubric whose criteria have a label",
}
_RENAME = (
    "If yours have other names, map them, as in --data.columns {}=YOUR_COLUMN, or =COLUMN.FIELD."
)


class _Match(NamedTuple):
    """A match says which columns of a layout were found, and in how many records."""

    columns: set[str]
    records: int


@functools.cache
def layouts() -> dict[str, BuiltinLayout]:
    """Return every `BuiltinLayout` that a module of this package defines, by name."""
    modules = [
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    ]
    defined = [
        value for m in modules for value in vars(m).values() if isinstance(value, BuiltinLayout)
    ]
    return {layout.name: layout for layout in sorted(defined, key=lambda layout: layout.name)}


def header_score(names: Sequence[str], options: ReadOptions) -> int:
    """Return the most columns that any layout finds among these names."""
    record = Record("", tuple(names), names).rename(options.renames)
    sets = (
        columns
        for layout in layouts().values()
        for columns in layout.column_sets(options.attributes)
    )
    return max((len(columns) for columns in sets if all(map(record.has, columns))), default=0)


def recognise(
    source: str, sample: Sequence[Record], options: ReadOptions, name: str, kinds: Sequence[Kind]
) -> BuiltinLayout:
    """Return the layout called `name`, or else the one that a source's first records have.

    `kinds` are the ones wanted, best first. Scoring takes any other kind too.
    """
    if not sample:
        raise UserError(f"{source} has no records.")
    readable = [record for record in sample if not record.problem]
    if not readable:
        raise sample[0].error(sample[0].problem)
    _check_columns(source, readable, options)
    has_questions = any(asked_columns(record, options.tokenization.mode) for record in readable)
    if has_questions and not options.scoring:
        if "questions" in kinds[:1] or any(map(questions.has_labels, readable)):
            layout = _by_name(name, ()) if name else _best(source, readable, options, ())
            return _with_questions(layout.name)
        # Without labels of its own, a rubric gives the score that the record's labels judge.
        kinds = sorted((kind for kind in kinds if kind != "steps"), key=lambda kind: kind == "text")
    if name:
        return _by_name(name, () if options.scoring else kinds)
    return _best(source, readable, options, kinds)


def of_its_own(
    record: Record, options: ReadOptions, usual: BuiltinLayout, kinds: Sequence[Kind]
) -> BuiltinLayout:
    """Return the layout that a list's record would have alone. In training, `usual` limits it."""
    try:
        if usual.kind == "questions":
            return _with_questions(_best("this record", [record], options, ()).name)
        alone = _best("this record", [record], options, kinds if options.scoring else [usual.kind])
    except UserError as error:
        if options.scoring and _matches([record], options):
            raise UserError(f"{record.where}: {error}") from None
        return usual
    is_alike = alone.label_names(options) == usual.label_names(options)
    return alone if options.scoring or is_alike else usual


@functools.cache
def _with_questions(name: str) -> BuiltinLayout:
    return layouts()[name].with_questions()


def _best(
    source: str, readable: Sequence[Record], options: ReadOptions, kinds: Sequence[Kind]
) -> BuiltinLayout:
    """Return the layout that the records have, preferring the first of `kinds`."""
    matches = _matches(readable, options)
    for kind in kinds:
        if fitting := {n: match for n, match in matches.items() if layouts()[n].kind == kind}:
            return _most_specific(source, fitting)
    if not matches or (kinds and not options.scoring):
        raise _unrecognised(source, readable, matches, kinds)
    labelled = {n: match for n, match in matches.items() if layouts()[n].kind != "text"}
    return _most_specific(source, labelled or matches)


def unused_columns(
    source: str, sample: Sequence[Record], layout: BuiltinLayout, options: ReadOptions
) -> list[str]:
    """Return the columns that the layout never looks at, and then the other keys of messages.

    None of the columns may be one that the user mapped.
    """
    used = set()
    asked = set()
    message_keys = dict[str, None]()
    for record in sample:
        with contextlib.suppress(BadRecord):
            texts = (text for draft in layout.drafts(record, options) for text in draft.texts)
            turns = (turn for text in texts if isinstance(text, Chat) for turn in text.messages)
            message_keys |= dict.fromkeys(key for turn in turns for key in turn.others)
            used |= record.used_keys()
            asked |= record.asked
    keys = dict.fromkeys(key for record in sample for key in record.keys)
    used |= {str(key).partition(".")[0] for key in used}
    unused = [str(key) for key in keys if used and key not in used]
    for standard, given in options.renames:
        if given in map(column_name, unused) and given and not options.scoring:
            raise UserError(
                f"--data.columns maps {standard!r}, but {source} is in the layout {layout.name}, "
                f"which reads only {', '.join(sorted(asked))}."
            )
    return unused + [f"{key} (in messages)" for key in itertools.islice(message_keys, 50)]


def _matches(records: Sequence[Record], options: ReadOptions) -> dict[str, _Match]:
    """Return a match for each layout that some of the records have, by the layout's name."""
    names = {name for record in records for name in record.names()}
    matches = {}
    for layout, possible in _possible(frozenset(names), options.attributes):
        by_record = [[c for c in possible if all(map(record.has, c))] for record in records]
        by_record = [
            sets for sets, r in zip(by_record, records, strict=True) if sets and layout.fits(r)
        ]
        if by_record:
            columns = {name for sets in by_record for columns in sets for name in columns}
            matches[layout.name] = _Match(columns, len(by_record))
    return matches


@functools.lru_cache(maxsize=64)
def _possible(
    names: frozenset[str], attributes: tuple[str, ...]
) -> list[tuple[BuiltinLayout, list[tuple[str, ...]]]]:
    """Return the layouts that these columns allow, each with its column sets that they cover."""
    sets = ((layout, layout.column_sets(attributes)) for layout in layouts().values())
    covered = ((layout, list(filter(names.issuperset, columns))) for layout, columns in sets)
    return [(layout, columns) for layout, columns in covered if columns]


def _most_specific(source: str, matches: dict[str, _Match]) -> BuiltinLayout:
    """Return the layout whose columns include the others'. A few stray records don't count."""
    most = max(match.records for match in matches.values())
    usual = {name: m.columns for name, m in matches.items() if 2 * m.records >= most}
    best = [name for name, columns in usual.items() if not any(columns < m for m in usual.values())]
    if len(best) > 1:
        candidates = " or ".join(f"{name} ({', '.join(sorted(usual[name]))})" for name in best)
        raise UserError(f"The layout of {source} could be {candidates}. Choose with --data.layout.")
    return layouts()[best[0]]


def _by_name(name: str, kinds: Sequence[Kind]) -> BuiltinLayout:
    if (layout := layouts().get(column_name(name))) is None:
        close = difflib.get_close_matches(name, layouts(), n=1)
        hint = f"Did you mean {close[0]}? " if close else ""
        raise UserError(f"There is no layout {name!r}. {hint}There are: {', '.join(layouts())}.")
    if kinds and layout.kind not in kinds:
        raise UserError(
            f"The layout {name} holds {KIND_NAMES[layout.kind]}, but this needs {_wanted(kinds)}."
        )
    return layout


def _check_columns(source: str, records: Sequence[Record], options: ReadOptions) -> None:
    """Refuse a mapped column that no record has, or a typo would pass for an absent option."""
    names = {column_name(key) for record in records for key in record.keys}
    for standard, given in options.renames:
        if given and not {standard, given} & names:
            raise UserError(
                f"--data.columns names {given!r}, but {source} has {_columns(records)}."
            )


def _unrecognised(
    source: str, records: Sequence[Record], matches: dict[str, _Match], kinds: Sequence[Kind]
) -> UserError:
    held = [kind for kind in KIND_NAMES if any(layouts()[name].kind == kind for name in matches)]
    what = f"holds {KIND_NAMES[held[0]]}" if held else "is in no known layout"
    wanted = kinds or ("preference", "labelled", "text")
    example = _TYPICAL_COLUMNS[wanted[0]].split()[0].rstrip(",")
    if held and wanted[0] == "labelled":
        example = "reward" if records[0].first_of(CHATS) else "label"
    return UserError(
        f"{source} {what}: it has {_columns(records)} ({records[0].where}). "
        f"This needs {_wanted(wanted)}. {_RENAME.format(example)}"
    )


def _wanted(kinds: Sequence[Kind]) -> str:
    return ", or ".join(f"{KIND_NAMES[k]} (such as {_TYPICAL_COLUMNS[k]})" for k in kinds)


def _columns(records: Sequence[Record]) -> str:
    keys = list(dict.fromkeys(key for record in records for key in record.keys))
    listed = ", ".join(map(brief, keys[:20])) + (", ..." if len(keys) > 20 else "")
    return f"the columns {listed}" if keys else "no columns"
