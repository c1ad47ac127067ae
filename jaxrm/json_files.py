"""The JSON files that jaxrm keeps, and the format version that each is stamped with."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxrm.errors import UserError
from jaxrm.storage import files

FORMAT_VERSION = 1
"""Of run folders and exports. Raising it needs a migration in `read_stamped`."""
LATER_VERSIONS = {"state.json": 4}
"""Of the files whose format has changed since, by name: a checkpoint's."""


class DamagedFile(UserError):
    """A file that is missing, cut short or not what its name says."""


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(files.read(path))
    except (OSError, ValueError) as error:
        raise DamagedFile(f"Can't read {path}: {error}") from None
    if not isinstance(content, dict):
        raise DamagedFile(f"{path} should hold a JSON object.")
    return content


def replace_text(path: Path, text: str) -> None:
    """Readers see the old file or the new one, never a part."""
    files.replace(path, text.encode())


def write_json(path: Path, content: Any) -> None:
    replace_text(path, json.dumps(content, indent=2) + "\n")


def write_stamped(path: Path, content: dict[str, Any]) -> None:
    write_json(path, {"format_version": LATER_VERSIONS.get(path.name, FORMAT_VERSION)} | content)


def read_stamped(path: Path) -> dict[str, Any]:
    return read_with_version(path)[0]


def read_with_version(path: Path) -> tuple[dict[str, Any], int]:
    content = read_json(path)
    version = content.pop("format_version", None)
    if not isinstance(version, int):
        raise DamagedFile(f"{path} was not written by jaxrm: it has no format_version.")
    if version > (newest := LATER_VERSIONS.get(path.name, FORMAT_VERSION)):
        raise UserError(
            f"{path} has format version {version}, and this jaxrm reads up to version "
            f"{newest}. Upgrade jaxrm."
        )
    return content, version


def finite_or_null(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, Mapping):
        return {key: finite_or_null(item) for key, item in value.items()}
    if isinstance(value, list):
        return [finite_or_null(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
