"""An output file that a command resumes, and the hidden journal beside it.

The journal's first line has the settings. Each later one belongs to a problem, and is written
before that problem's lines. So whatever a kill leaves in the output, the journal accounts for it.
"""

import contextlib
import fcntl
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import xxhash

from jaxrm.errors import UserError
from jaxrm.json_files import finite_or_null
from jaxrm.solving.problems import Problem

FORMAT_VERSION = 1
_ADVICE = "Choose another --output, or remove this one."


class Done(NamedTuple):
    """A problem's lines, and what the summary and the report need besides."""

    lines: list[dict[str, Any]]
    notes: dict[str, Any]

    def text(self) -> str:
        return "".join(json.dumps(finite_or_null(line)) + "\n" for line in self.lines)


class Journal:
    def __init__(self, path: Path, output: IO[bytes], entries: IO[bytes]) -> None:
        self._path, self._output, self._entries = path, output, entries

    def resume(self, settings: dict[str, Any], problems: Sequence[Problem]) -> Iterator[Done]:
        """What is done already. Once that is spent, a part that was cut short is taken away."""
        head = json.loads(json.dumps({"format_version": FORMAT_VERSION} | settings))
        size = self._output.seek(0, 2)
        self._output.seek(0)
        self._entries.seek(0)
        if not size:
            self._entries.truncate(0)
            self._append(self._entries, json.dumps(head) + "\n")
            return
        self._compare(self._entry(), head)
        for number in range(len(problems) + 1):
            places = self._output.tell(), self._entries.tell()
            entry = self._entry()
            content = self._output.read(entry["bytes"] if entry else 1)
            if (not entry and not content) or (entry and len(content) < entry["bytes"]):
                break
            if not entry or xxhash.xxh64_hexdigest(content) != entry["lines"]:
                raise UserError(f"{self._path} was changed after jaxrm wrote it. {_ADVICE}")
            if number == len(problems) or entry["problem"] != _digest(problems[number]):
                raise UserError(
                    f"{self._path} was made from other records: record {number + 1} differs. "
                    + _ADVICE
                )
            yield Done([json.loads(line) for line in content.splitlines()], entry["notes"])
        self._output.truncate(places[0])
        self._entries.truncate(places[1])

    def add(self, problem: Problem, done: Done) -> None:
        text = done.text()
        entry = {"problem": _digest(problem), "bytes": len(text), "notes": done.notes}
        entry["lines"] = xxhash.xxh64_hexdigest(text.encode())
        self._append(self._entries, json.dumps(entry) + "\n")
        self._append(self._output, text)

    def _append(self, file: IO[bytes], text: str) -> None:
        file.write(text.encode())
        file.flush()

    def _entry(self) -> dict[str, Any]:
        """Empty at the end, and for a line that a kill cut short."""
        line = self._entries.readline()
        with contextlib.suppress(ValueError):
            return json.loads(line) if line.endswith(b"\n") else {}
        return {}

    def _compare(self, before: dict[str, Any], now: dict[str, Any]) -> None:
        if not before:
            raise UserError(f"{self._path} exists, and this command did not write it. {_ADVICE}")
        for name in (name for name in now if before.get(name) != now[name]):
            raise UserError(
                f"{self._path} was begun with another {name.replace('_', ' ')}: "
                f"{before.get(name)!r}, not {now[name]!r}. {_ADVICE}"
            )


@contextlib.contextmanager
def open_journal(name: str) -> Iterator[Journal]:
    if "://" in name:
        raise UserError(f"--output {name} must be on a disk, since lines are added to it.")
    path = Path(name).expanduser()
    hidden = path.with_name(f".{path.name}.journal")
    if path.exists() and not (path.is_file() and (hidden.exists() or not path.stat().st_size)):
        raise UserError(f"{path} exists, and this command did not write it. {_ADVICE}")
    with contextlib.ExitStack() as stack:
        try:
            output, entries = (stack.enter_context(file.open("a+b")) for file in (path, hidden))
            fcntl.flock(entries, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another command is writing {path}.") from None
        except OSError as error:
            raise UserError(f"Can't write --output {path}: {error.strerror}.") from None
        yield Journal(path, output, entries)


def _digest(problem: Problem) -> str:
    return xxhash.xxh64_hexdigest(json.dumps(problem.record, sort_keys=True).encode())
