"""A journal is a hidden file beside an output, by which `label` and `search` resume.

The journal's first line has the settings. Each later line belongs to a problem, and is written
before that problem's output. So the journal accounts for whatever a kill leaves in the output.
Format 1 has fewer settings, and no digest of each output line.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from jaxrm import migrations
from jaxrm.errors import UserError
from jaxrm.json_files import finite_or_null
from jaxrm.solving.problems import Problem
from jaxrm.storage.locks import LockHeld, locked

FORMAT_VERSION = 2
_ADVICE = "Choose another --output, or remove this one."

Entry = dict[str, Any]
LeadingFields = Callable[[Problem], dict[str, Any]]
"""A function that returns the fields with which each of a problem's lines starts."""


class ProblemResult(NamedTuple):
    """This is a problem's output lines, with the metadata that the summary and the report need."""

    lines: list[dict[str, Any]]
    metadata: dict[str, Any]

    def text(self) -> str:
        """Return the lines as JSONL."""
        return "".join(json.dumps(finite_or_null(line)) + "\n" for line in self.lines)


class Journal:
    """This appends problems' results to an output file, and keeps its journal in step."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._entries = journal_of(path)
        self._target = path.resolve()
        self._output_draft = self._target.with_name(f".{self._target.name}.draft")
        self._entries_draft = Path(f"{self._entries}.draft")
        self._header = b""
        self.is_old = False

    def resume(
        self, settings: dict[str, Any], problems: Sequence[Problem], leading_fields: LeadingFields
    ) -> list[dict[str, Any]]:
        """Check the stored problems, drop one that a kill cut short, and return their metadata."""
        self._header = _line({"format_version": FORMAT_VERSION} | settings)
        self._finish_replacing()
        if not self._path.stat().st_size:
            self._entries.write_bytes(self._header)
            return []
        with self._entries.open("rb") as entries:
            header = entries.readline()
        self._compare(_parsed(header), json.loads(self._header))
        metadata = []
        size, entries_size = 0, len(header)
        for number, (entry, content) in enumerate(self._stored()):
            is_whole = xxhash.xxh64_hexdigest(content) == entry.get("lines")
            if not (is_whole or content):
                break
            if entry and (number == len(problems) or entry["problem"] != _digest(problems[number])):
                raise UserError(
                    f"{self._path} was made from other records: record {number + 1} differs. "
                    + _ADVICE
                )
            if not is_whole:
                if entry and _was_cut_short(content, entry, leading_fields(problems[number])):
                    break
                raise UserError(f"{self._path} was changed after jaxrm wrote it. {_ADVICE}")
            metadata.append(entry["notes"])
            size += len(content)
            entries_size += len(_line(entry))
        os.truncate(self._path, size)
        os.truncate(self._entries, entries_size)
        return metadata

    def read(self) -> Iterator[ProblemResult]:
        """Yield the result of each stored problem."""
        for entry, content in self._stored():
            if entry:
                yield ProblemResult(
                    [json.loads(line) for line in content.splitlines()], entry["notes"]
                )

    def add(self, problem: Problem, result: ProblemResult) -> None:
        """Append a problem's result. A journal of an older format is first rewritten."""
        if self.is_old:
            self.replace({})
        entry, content = _entry_and_content(_digest(problem), result)
        _append(self._entries, _line(entry))
        _append(self._path, content)

    def replace(self, results: Mapping[int, ProblemResult]) -> None:
        """Replace the results of some problems, by number. Renaming the output's draft commits."""
        self.is_old = False
        with self._output_draft.open("wb") as output, self._entries_draft.open("wb") as entries:
            entries.write(self._header)
            for number, (entry, content) in enumerate(self._stored()):
                if number in results:
                    entry, content = _entry_and_content(entry["problem"], results[number])
                entries.write(_line(entry) if entry else b"")
                output.write(content)
        shutil.copymode(self._target, self._output_draft)
        self._output_draft.replace(self._target)
        self._finish_replacing()

    def _finish_replacing(self) -> None:
        """Finish or undo a `replace`. The journal's draft counts once the output's is renamed."""
        if self._entries_draft.exists() and not self._output_draft.exists():
            self._entries_draft.replace(self._entries)
        self._entries_draft.unlink(missing_ok=True)
        self._output_draft.unlink(missing_ok=True)

    def _stored(self) -> Iterator[tuple[Entry, bytes]]:
        """Yield each entry with its bytes of the output, and last {} with any surplus byte."""
        with self._entries.open("rb") as entries, self._path.open("rb") as output:
            entries.readline()
            while entry := _parsed(entries.readline()):
                yield entry, output.read(entry["bytes"])
            yield {}, output.read(1)

    def _compare(self, stored: dict[str, Any], current: dict[str, Any]) -> None:
        """Refuse settings that differ from the stored ones, as far as those were recorded."""
        if "format_version" not in stored:
            raise UserError(f"{self._path} exists, and this command did not write it. {_ADVICE}")
        version = stored["format_version"]
        if version > FORMAT_VERSION:
            raise UserError(f"{self._path} was begun by a later jaxrm. Upgrade jaxrm.")
        self.is_old = version < FORMAT_VERSION
        stored = migrations.journal_header(stored) | {"format_version": FORMAT_VERSION}
        for name, value in current.items():
            if stored.get(name, value) != value:
                raise UserError(
                    f"{self._path} was begun with another {name.replace('_', ' ')}: "
                    f"{stored[name]!r}, not {value!r}. {_ADVICE}"
                )


def journal_of(output: Path) -> Path:
    return output.with_name(f".{output.name}.journal")


@contextlib.contextmanager
def open_journal(name: str) -> Iterator[Journal]:
    """Lock the output file `name`, and yield its journal."""
    if "://" in name:
        raise UserError(f"--output {name} must be on a disk, since lines are added to it.")
    path = Path(name).expanduser()
    if path.exists():
        is_ours = path.is_file() and (journal_of(path).exists() or not path.stat().st_size)
        if not is_ours:
            raise UserError(f"{path} exists, and this command did not write it. {_ADVICE}")
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(path.with_name(f".{path.name}.lock")))
            _append(path, b"")
        except LockHeld:
            raise UserError(f"Another command is writing {path}.") from None
        except OSError as error:
            raise UserError(f"Can't write --output {path}: {error.strerror}.") from None
        yield Journal(path)


def _entry_and_content(problem: str, result: ProblemResult) -> tuple[Entry, bytes]:
    content = result.text().encode()
    entry = {"problem": problem, "bytes": len(content), "notes": result.metadata}
    digests = {"lines": xxhash.xxh64_hexdigest(content), "each": _line_digests(content)}
    return entry | digests, content


def _line_digests(content: bytes) -> list[str]:
    return [xxhash.xxh32_hexdigest(line) for line in content.split(b"\n")[:-1]]


def _was_cut_short(content: bytes, entry: Entry, leading_fields: dict[str, Any]) -> bool:
    """Return whether `content` is the start of the entry's lines, and no text of the user's."""
    start = json.dumps(finite_or_null(leading_fields)).encode().removesuffix(b"}")
    *whole, torn = content.split(b"\n")
    missing = entry["bytes"] - len(content)
    digests = _line_digests(content)
    if digests != entry.get("each", digests)[: len(digests)]:
        return False
    if missing <= 0 or not all(line.startswith(start) for line in whole):
        return False
    if not torn:
        return missing > len(start)
    try:
        json.loads(torn)
    except ValueError:
        return torn.startswith(start[: len(torn)])
    ended = content + b"\n"
    if missing == 1:
        return xxhash.xxh64_hexdigest(ended) == entry["lines"]
    return _was_cut_short(ended, entry, leading_fields)


def _line(value: dict[str, Any]) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _parsed(line: bytes) -> Entry:
    """Parse a journal's line. Return {} at the end of the file, or if a kill cut the line short."""
    with contextlib.suppress(ValueError):
        return json.loads(line) if line.endswith(b"\n") else {}
    return {}


def _append(path: Path, content: bytes) -> None:
    with path.open("ab") as file:
        file.write(content)


def _digest(problem: Problem) -> str:
    return xxhash.xxh64_hexdigest(json.dumps(problem.record, sort_keys=True).encode())
