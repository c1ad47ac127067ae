"""Keeps tokenized sources on disk, under a key made of everything that affects them."""

import functools
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

from jaxrm.data.store import Store, Summary
from jaxrm.errors import UserError

logger = logging.getLogger(__name__)

Tokenize = Callable[[], tuple[Any, Summary]]


def cached_store(cache_dir: str, key: Any, tokenize: Tokenize) -> Store:
    """Opens the store for this key, after filling it from `tokenize` if there is none."""
    digest = hashlib.sha256(json.dumps([_code_version(), key]).encode()).hexdigest()
    folder = _root(cache_dir) / digest[:32]
    if (store := _open(folder)) is not None:
        return store
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_suffix(".lock")):
            if _open(folder) is None:  # Another process may have held the lock to build it.
                _build(folder, tokenize)
        return Store.open(folder)
    except OSError as error:
        raise UserError(
            f"Cannot write tokenized data to {folder.parent}: {error.strerror or error}. "
            "Choose another folder with --data.cache_dir."
        ) from None


def _root(cache_dir: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jaxrm"
    return Path(cache_dir or default).expanduser().absolute() / "examples"


def _open(folder: Path) -> Store | None:
    try:
        return Store.open(folder)
    except (OSError, EOFError, ValueError):
        return None


def _build(folder: Path, tokenize: Tokenize) -> None:
    """The folder gets its name only once it is complete and on disk."""
    partial = folder.with_suffix(".partial")
    if folder.exists():
        logger.warning("The tokenized data in %s is damaged; building it again.", folder)
    for stale in (folder, partial):
        shutil.rmtree(stale, ignore_errors=True)
    partial.mkdir()
    try:
        Store.write(*tokenize(), partial)
        for path in partial.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@functools.cache
def _code_version() -> str:
    """A hash of this package's source, so that no change to it can meet a stale cache."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
