"""A place to prepare a folder, which one process at a time may use."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """An empty folder to rename to `folder`. Waits for any other process that drafts the same."""
    draft = beside(folder, "draft")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _locked(beside(folder, "lock")):
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def beside(path: Path, purpose: str) -> Path:
    """A name that no file of the user's has."""
    return path.with_name(f".{path.name}.jaxrm-{purpose}")


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Unlike `filelock`'s, this lock leaves no file among the user's."""
    while True:
        with path.open("a") as file:
            with contextlib.suppress(OSError):  # A file system without locks can still be written.
                fcntl.flock(file, fcntl.LOCK_EX)
            if not path.exists() or not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                continue  # The holder before has removed this one.
            try:
                yield
            finally:
                path.unlink()
            return
