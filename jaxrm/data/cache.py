"""Keeps tokenized sources on disk, under a key made of everything that affects them."""

import contextlib
import fcntl
import functools
import hashlib
import json
import logging
import os
import re
import shutil
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import xxhash

from jaxrm.data.store import Store, Summary
from jaxrm.errors import UserError
from jaxrm.storage.paths import cache_folder, on_disk

logger = logging.getLogger(__name__)

Tokenize = Callable[[], tuple[Any, Summary]]

MAX_BYTES = 20 << 30
"""The cache's size limit. Past it, idle stores are removed, least recently used first."""

_CHECKSUM = "checksum"
_OURS = re.compile(r"[0-9a-f]{32}(\.partial)?")


def cached_store(cache_dir: str, key: Any, tokenize: Tokenize) -> Store:
    """Open the store for `key`, after filling it from `tokenize` if there is none."""
    digest = hashlib.sha256(json.dumps([_code_version(), key]).encode()).hexdigest()
    folder = _root(cache_dir) / digest[:32]
    if (store := _open(folder)) is not None:
        return store
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_suffix(".lock")):
            if (store := _open(folder)) is None:  # Another process may just have built it.
                _build(folder, tokenize)
                store = _open_and_lock(folder)
        _trim(folder.parent)
        return store
    except OSError as error:
        raise UserError(
            f"Cannot write tokenized data to {folder.parent}: {error.strerror or error}. "
            "Choose another folder with --data.cache_dir."
        ) from None


def _root(cache_dir: str) -> Path:
    root = on_disk(cache_dir, "--data.cache_dir") if cache_dir else cache_folder()
    return root.absolute() / "examples"


def _open(folder: Path) -> Store | None:
    """Return the store in `folder`, or None if it is missing or damaged."""
    try:
        return (
            _open_and_lock(folder)
            if (folder / _CHECKSUM).read_bytes() == _checksum(folder)
            else None
        )
    except (OSError, EOFError, ValueError):
        return None


def _open_and_lock(folder: Path) -> Store:
    """Open a store and lock it while it lives, as over NFS a removed file's mapping goes bad."""
    store = Store.open(folder)
    descriptor = os.open(folder / _CHECKSUM, os.O_RDONLY)
    weakref.finalize(store, os.close, descriptor)
    with contextlib.suppress(OSError):  # The cache may be read-only.
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        os.utime(folder)
    return store


def _checksum(folder: Path) -> bytes:
    """Return a hash of every file. Each start reads them all, so the hash is a fast one."""
    digest: Any = xxhash.xxh3_128()
    for path in sorted(folder.iterdir()):
        if path.name != _CHECKSUM and not path.name.startswith("."):
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
    return digest.digest()


def _trim(root: Path) -> None:
    """Remove the least recently used stores until the cache fits in `MAX_BYTES`."""
    stores = []
    for folder in filter(lambda path: _OURS.fullmatch(path.name), root.iterdir()):
        with contextlib.suppress(OSError):  # Another process may be trimming too.
            size = sum(file.stat().st_size for file in folder.iterdir())
            stores.append((folder.stat().st_mtime_ns, size, folder))
    excess = sum(size for _, size, _ in stores) - MAX_BYTES
    for _, size, folder in sorted(stores):
        if excess > 0 and _remove_if_idle(folder):
            excess -= size


def _remove_if_idle(folder: Path) -> bool:
    """Remove a store unless it is open or being built, and return whether it was removed."""
    try:
        with (
            filelock.FileLock(folder.with_suffix(".lock"), timeout=0),
            (folder / _CHECKSUM).open("ab") as file,
        ):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder, ignore_errors=True)
    except OSError:
        return False
    return True


def _build(folder: Path, tokenize: Tokenize) -> None:
    """Write a store. Its folder gets its name only once it is complete and on disk."""
    partial = folder.with_suffix(".partial")
    if folder.exists():
        logger.warning("The tokenized data in %s is damaged; building it again.", folder)
    for stale in (folder, partial):
        shutil.rmtree(stale, ignore_errors=True)
    partial.mkdir()
    try:
        Store.write(*tokenize(), partial)
        (partial / _CHECKSUM).write_bytes(_checksum(partial))
        for path in partial.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@functools.cache
def _code_version() -> str:
    """Return a hash of this package's source, so that no change to it meets a stale cache."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
