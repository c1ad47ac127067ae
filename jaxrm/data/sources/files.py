"""Opens files and standard input, and hands each to the reader for its type."""

import contextlib
import dataclasses
import functools
import gzip
import hashlib
import io
import sys
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from jaxrm.data.record import Record
from jaxrm.data.sources.columnar import read_arrow, read_parquet
from jaxrm.data.sources.delimited import read_delimited
from jaxrm.data.sources.json_text import read_json
from jaxrm.data.sources.source import HeaderScore
from jaxrm.errors import UserError

_JSON = (".jsonl", ".json", ".ndjson", ".traj")
_DELIMITED = (".csv", ".tsv")
_COLUMNAR = {".parquet": read_parquet, ".arrow": read_arrow, ".feather": read_arrow}
SUFFIXES = (*_JSON, *_DELIMITED, *_COLUMNAR)


def suffix(path: Path) -> str:
    """Return the file's type, which is `.csv` for `Train.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@dataclasses.dataclass(frozen=True)
class Files:
    """This source is one or more files, which are read in order."""

    name: str
    paths: Sequence[Path]

    def identity(self) -> str | None:
        return self.checksum and f"{self.checksum} {list(map(str, self.paths))}"

    @functools.cached_property
    def checksum(self) -> str | None:
        """Return a hash of the files' bytes, wherever they lie, or None if one is a pipe."""
        if not all(path.is_file() for path in self.paths):
            return None  # A pipe can be read only once.
        digest = hashlib.sha256()
        for path in self.paths:
            with _reading(str(path)), path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def records(self, header_score: HeaderScore) -> Iterator[Record]:
        for path in self.paths:
            opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
            with _reading(name := str(path)), opener(path, "rb") as file:
                if read := _COLUMNAR.get(suffix(path)):
                    records = read(name, file)
                else:
                    records = _read_text(name, file, suffix(path), header_score)
                for record in records:
                    record.file = name
                    yield record


class StandardInput:
    """This source reads standard input, which is never cached."""

    name = "standard input"

    def identity(self) -> None:
        return None

    def records(self, header_score: HeaderScore) -> Iterator[Record]:
        with _reading(self.name):
            yield from _read_text(self.name, sys.stdin.buffer, "", header_score)


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or ascii(str(error))[1:-1]
        raise UserError(f"Cannot read {name}: {cause}.") from None


def _read_text(
    name: str, file: IO[bytes], file_type: str, header_score: HeaderScore
) -> Iterator[Record]:
    buffered = io.BufferedReader(file)  # type: ignore[type-var]
    start = buffered.peek(64)[:64]
    if file_type == ".eval":
        raise UserError(f"{name} is Inspect's archive. Run `inspect log convert --to json` on it.")
    if b"\0" in start[:8]:  # UTF-16, or a workbook.
        raise UserError(f"{name} is not UTF-8 text. Save it as CSV or JSON Lines in UTF-8.")
    # Bytes that are not UTF-8 are reported with their line and field, if that field is used.
    text = io.TextIOWrapper(buffered, encoding="utf-8-sig", errors="surrogateescape")
    opens_like_json = start.lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in (b"{", b"[", b"")
    if file_type in _JSON or (file_type not in _DELIMITED and opens_like_json):
        return read_json(name, text)
    return read_delimited(name, text, header_score)
