"""This module writes a report's page, and never replaces a file that is no earlier report."""

from pathlib import Path

from jaxrm.errors import UserError
from jaxrm.storage import files
from jaxrm.storage.copies import copy_of
from jaxrm.storage.paths import has_scheme, locate


def checked(name: str | Path, flag: str) -> Path:
    """Return the path that the option `flag` names, and refuse one that can't be written."""
    path = locate(name)
    if not has_scheme(path) and (path.is_dir() or not path.parent.is_dir()):
        raise UserError(f"{flag} {path} should be a file in a folder that exists.")
    if files.is_file(path) and not _is_replaceable(copy_of(path)):
        raise UserError(f"{path} exists and is not a report of jaxrm's. Choose another {flag}.")
    return path


def write(path: Path, page: str) -> None:
    content = page.encode(errors="replace")
    try:
        if has_scheme(path):
            files.replace(path, content)
        else:
            path.write_bytes(content)
    except OSError as error:
        raise UserError(f"Can't write {path}: {error.strerror}.") from None


def _is_replaceable(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(1024).lstrip()
    return not head or (head.startswith(b"<!doctype html>") and b"\n<title>jaxrm: " in head)
