"""Local copies of a bucket's models and data, which are fetched again when they change."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import filelock

from jaxrm.storage import buckets
from jaxrm.storage.files import beside
from jaxrm.storage.paths import cache_folder, has_scheme, locate


def copy_of(name: str | os.PathLike) -> Path:
    """Of a file or a whole folder. A local name stands for itself."""
    path = locate(name)
    if not has_scheme(path):
        return path
    if (found := buckets.info(path)).get("type") == "file":
        return _refresh(path, found)
    return copy_of_folder(path, ["*"])


def copy_of_folder(name: str | os.PathLike, patterns: Sequence[str]) -> Path:
    """With the files that match, and without any that the bucket no longer has."""
    folder = locate(name)
    local, found = place_of(folder), buckets.listing(folder)
    for gone in set(buckets.local_names(local)) - found.keys():
        (local / gone).unlink(missing_ok=True)
    wanted = [name for name in found if any(map(Path(name).match, patterns))]
    buckets.each(lambda name: _refresh(folder / name, found[name]), wanted)
    if found:
        local.mkdir(parents=True, exist_ok=True)
    return local


def copies_matching(pattern: str) -> list[Path]:
    """Of a file, a folder, or all that a glob matches."""
    path = locate(pattern)
    if buckets.info(path):
        return [copy_of(path)]
    if not glob.has_magic(pattern):
        return []
    keys = buckets.call(path, lambda fs, url: fs.glob(url))
    return [copy_of(f"{pattern.partition(':')[0]}://{key}") for key in sorted(keys)]


def place_of(path: Path, kind: str = "buckets") -> Path:
    parts = (part for part in str(path).replace(":", "", 1).split("/") if part != "..")
    return cache_folder().joinpath(kind, *parts)


def _refresh(path: Path, found: dict[str, Any]) -> Path:
    local, stamp = place_of(path), place_of(path, "bucket-versions")
    version = repr([found.get(key) for key in ("ETag", "generation", "md5Hash", "size")])
    stamp.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(beside(stamp, "lock")):
        if not (local.exists() and stamp.exists() and stamp.read_text() == version):
            buckets.download(path, draft := beside(stamp, "draft"))
            local.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(local)
            stamp.write_text(version)
    return local
