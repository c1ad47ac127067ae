"""Read and write JSON files, including those in which jaxrm records a format version."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxrm.errors import UserError
from jaxrm.storage import files

FORMAT_VERSION = 1
"""The format version of run folders and exports. A new one needs a step in `migrations.py`."""
LATER_VERSIONS = {"state.json": 4}
"""The current version of each file whose format has changed since version 1, by file name."""


class DamagedFile(UserError):
    """A file is missing, is truncated, or does not hold what it should."""


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or raise `DamagedFile`."""
    try:
        content = json.loads(files.read(path))
    except (OSError, ValueError) as error:
        raise DamagedFile(f"Can't read {path}: {error}") from None
    if not isinstance(content, dict):
        raise DamagedFile(f"{path} should hold a JSON object.")
    return content


def replace_text(path: Path, text: str) -> None:
    """Write a text file atomically."""
    files.replace(path, text.encode())


def write_json(path: Path, content: Any) -> None:
    replace_text(path, json.dumps(content, indent=2) + "\n")


def write_versioned(path: Path, content: dict[str, Any]) -> None:
    """Write `content` as JSON, with the current `format_version` of this kind of file."""
    write_json(path, {"format_version": LATER_VERSIONS.get(path.name, FORMAT_VERSION)} | content)


def read_versioned(path: Path) -> dict[str, Any]:
    """Return the content of a file that `write_versioned` wrote, without its `format_version`."""
    return read_with_version(path)[0]


def read_with_version(path: Path) -> tuple[dict[str, Any], int]:
    """Return a file's content and its format version. Refuse a version that is too new."""
    content = read_json(path)
    version = content.pop("format_version", None)
    if not isinstance(version, int):
        raise DamagedFile(f"{path} was not written by jaxrm: it has no format_version.")
    newest = LATER_VERSIONS.get(path.name, FORMAT_VERSION)
    if version > newest:
        raise UserError(
            f"{path} has format version {version}, and this jaxrm reads up to version "
            f"{newest}. Upgrade jaxrm."
        )
    return content, version


def finite_or_null(value: Any) -> Any:
    """Return `value` with every NaN and infinity replaced by None, as JSON has neither."""
    if isinstance(value, Mapping):
        return {key: finite_or_null(item) for key, item in value.items()}
    if isinstance(value, list):
        return [finite_or_null(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
