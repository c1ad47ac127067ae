"""These file operations work alike on a disk and in a bucket. Writes are atomic."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jaxrm.storage import buckets
from jaxrm.storage.locks import locked
from jaxrm.storage.paths import has_scheme


def read(path: Path) -> bytes:
    if not has_scheme(path):
        return path.read_bytes()
    if (content := buckets.read(path)) is None:
        raise FileNotFoundError(f"No such object: {path}")
    return content


def replace(path: Path, content: bytes) -> None:
    """Write a file atomically, so that a reader sees either the old content or the new."""
    if has_scheme(path):
        return buckets.write(path, content)
    temporary = beside(path, "draft")
    with open(temporary, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    os.replace(temporary, path)


def write_and_start_flush(file: BinaryIO, content: memoryview) -> None:
    """Write to `file` and start the write-back to disk, so that a later `flush` is quick."""
    start = file.tell()
    file.write(content)
    if hasattr(os, "posix_fadvise"):  # Linux starts to write the dirty pages, and keeps them.
        os.posix_fadvise(file.fileno(), start, content.nbytes, os.POSIX_FADV_DONTNEED)


def flush(path: Path) -> None:
    """Wait until a local file is on its disk."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def remove(path: Path) -> None:
    if has_scheme(path):
        buckets.delete(path)
    else:
        path.unlink(missing_ok=True)


def exists(path: Path) -> bool:
    return bool(buckets.info(path)) if has_scheme(path) else path.exists()


def is_file(path: Path) -> bool:
    return buckets.info(path).get("type") == "file" if has_scheme(path) else Path(path).is_file()


def is_occupied(path: Path) -> bool:
    """Return whether `path` is a file or a folder that is not empty."""
    contents = buckets.listing(path) if has_scheme(path) else any(path.glob("*"))
    return bool(contents) or is_file(path)


def names(folder: Path) -> list[str]:
    """Return the relative paths of all files under `folder`."""
    if has_scheme(folder):
        return list(buckets.listing(folder))
    return buckets.local_names(Path(folder))


def beside(path: Path, purpose: str) -> Path:
    """Return a hidden path next to `path`, with a name that no user's file would have."""
    return path.with_name(f".{path.name}.jaxrm-{purpose}")


@contextlib.contextmanager
def temporary_sibling(folder: Path) -> Iterator[Path]:
    """Yield an empty folder next to `folder`, for the caller to fill and rename to `folder`.

    It waits for any other process that is writing `folder`. If it is not renamed, it is deleted.
    """
    temporary = beside(folder, "draft")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with locked(beside(folder, "lock"), wait=True):
        shutil.rmtree(temporary, ignore_errors=True)
        temporary.mkdir()
        try:
            yield temporary
        finally:
            shutil.rmtree(temporary, ignore_errors=True)
