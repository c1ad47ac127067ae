"""The few operations on one file that are the same to a caller on a disk and in a bucket."""

import os
from pathlib import Path

from jaxrm.storage import buckets
from jaxrm.storage.drafts import beside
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
