"""Cache a bucket's models and data on the local disk, and download them again if they change."""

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
    """Return an up-to-date local copy of a file or a folder. A local path is returned as it is."""
    path = locate(name)
    if not has_scheme(path):
        return path
    info = buckets.info(path)
    if info.get("type") == "file":
        return _refresh(path, info)
    return copy_of_folder(path, ["*"])


def copy_of_folder(name: str | os.PathLike, patterns: Sequence[str]) -> Path:
    """Return a local copy of a bucket's folder that has the files matching `patterns`.

    Cached files that the bucket no longer has are deleted.
    """
    folder = locate(name)
    local = cache_path_of(folder)
    objects = buckets.listing(folder)
    for deleted in set(buckets.local_names(local)) - objects.keys():
        (local / deleted).unlink(missing_ok=True)
    wanted = [name for name in objects if any(map(Path(name).match, patterns))]
    buckets.each(lambda name: _refresh(folder / name, objects[name]), wanted)
    if objects:
        local.mkdir(parents=True, exist_ok=True)
    return local


def copies_matching(pattern: str) -> list[Path]:
    """Return local copies of a file, of a folder, or of everything that a glob matches."""
    path = locate(pattern)
    if buckets.info(path):
        return [copy_of(path)]
    if not glob.has_magic(pattern):
        return []
    keys = buckets.call(path, lambda fs, url: fs.glob(url))
    return [copy_of(f"{pattern.partition(':')[0]}://{key}") for key in sorted(keys)]


def cache_path_of(path: Path, kind: str = "buckets") -> Path:
    """Return the path in the local cache that corresponds to a path in a bucket."""
    parts = (part for part in str(path).replace(":", "", 1).split("/") if part != "..")
    return cache_folder().joinpath(kind, *parts)


def _refresh(path: Path, info: dict[str, Any]) -> Path:
    """Download an object unless the cache has the version in `info`, and return the copy."""
    local = cache_path_of(path)
    version_file = cache_path_of(path, "bucket-versions")
    version = repr([info.get(key) for key in ("ETag", "generation", "md5Hash", "size")])
    version_file.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(beside(version_file, "lock")):
        if not (local.exists() and version_file.exists() and version_file.read_text() == version):
            temporary = beside(version_file, "draft")
            buckets.download(path, temporary)
            local.parent.mkdir(parents=True, exist_ok=True)
            temporary.replace(local)
            version_file.write_text(version)
    return local
