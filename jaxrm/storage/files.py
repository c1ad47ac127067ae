"""Files on a disk and in a bucket alike, and drafts that no reader sees in part."""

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
    """Readers see the old file or the new one, never a part."""
    if has_scheme(path):
        return buckets.write(path, content)
    with open(draft := beside(path, "draft"), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    os.replace(draft, path)


def write_through(file: BinaryIO, content: memoryview) -> None:
    """Write, and have the disk start on it now, which leaves `flush` little to wait for."""
    start = file.tell()
    file.write(content)
    if hasattr(os, "posix_fadvise"):  # Linux starts to write the dirty pages, and keeps them.
        os.posix_fadvise(file.fileno(), start, content.nbytes, os.POSIX_FADV_DONTNEED)


def flush(path: Path) -> None:
    """Wait until a local file is on its disk."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def remove(path: Path) -> None:
    buckets.delete(path) if has_scheme(path) else path.unlink(missing_ok=True)


def exists(path: Path) -> bool:
    return bool(buckets.info(path)) if has_scheme(path) else path.exists()


def is_file(path: Path) -> bool:
    return buckets.info(path).get("type") == "file" if has_scheme(path) else Path(path).is_file()


def is_occupied(path: Path) -> bool:
    """Whether it is a file, or a folder that holds anything."""
    inside = buckets.listing(path) if has_scheme(path) else any(path.glob("*"))
    return bool(inside) or is_file(path)


def names(folder: Path) -> list[str]:
    """Of all the files under `folder`, from there."""
    return (
        list(buckets.listing(folder)) if has_scheme(folder) else buckets.local_names(Path(folder))
    )


def beside(path: Path, purpose: str) -> Path:
    """A name that no file of the user's has."""
    return path.with_name(f".{path.name}.jaxrm-{purpose}")


@contextlib.contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """An empty folder to rename to `folder`. Waits for any other process that drafts the same."""
    draft = beside(folder, "draft")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with locked(beside(folder, "lock"), wait=True):
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)
