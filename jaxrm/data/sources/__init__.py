"""Finds the records that a string or a Python object names."""

import glob
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxrm.data.sources.datasets import DatasetSource, Role, is_dataset, is_saved, load_dataset
from jaxrm.data.sources.files import SUFFIXES, Files, StandardInput, suffix
from jaxrm.data.sources.source import Frame, Objects, Source, is_frame
from jaxrm.errors import UserError
from jaxrm.storage.copies import copies_matching
from jaxrm.storage.paths import has_scheme

MAX_WEIGHT = 1000

_ITEM = re.compile(r"(?:(?P<name>[\w-]+)=)?(?P<place>.+?)(?:@(?P<weight>[-+]?[\d.]+))?", re.DOTALL)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_NOT_RECORDS = {"dataset_info.json", "dataset_infos.json", "state.json", "dataset_dict.json"}


class Item(NamedTuple):
    """An item is one entry in a list of sources: `[name=]source[@weight]`."""

    source: Source
    name: str = ""
    weight: float = 1.0


def find(source: Any, role: Role) -> list[Item]:
    """Return the sources that a value names. `role` picks the split where none is named."""
    if is_dataset(source):
        return [Item(DatasetSource.of("the data set", source, role))]
    if is_frame(source):
        return [Item(Frame(source))]
    if not isinstance(source, str | os.PathLike):
        if isinstance(source, Mapping) or not isinstance(source, Iterable):
            raise UserError(f"Records should come as a list of dicts, not {type(source).__name__}.")
        return [Item(Objects(source))]
    if _paths(spelling := os.fspath(source)):  # A real name may hold a comma, = or @.
        return [Item(_source(spelling, role))]
    return [_item(piece.strip(), role) for piece in spelling.split(",")]


def _item(spelling: str, role: Role) -> Item:
    if _paths(spelling):
        return Item(_source(spelling, role))
    if not (match := _ITEM.fullmatch(spelling)):
        raise UserError("The name of a data source is empty.")
    try:
        weight = float(match["weight"] or 1)
    except ValueError:
        weight = 0
    if not 0 < weight <= MAX_WEIGHT:
        raise UserError(f"The weight in {spelling} should be above 0 and at most {MAX_WEIGHT}.")
    return Item(_source(match["place"], role), match["name"] or "", weight)


def _source(place: str, role: Role) -> Source:
    if place == "-":
        return StandardInput()
    location, *selectors = re.split(":(?!//)", place, maxsplit=1)
    copies = _paths(location) if has_scheme(location) else []
    if is_saved(folder := copies[0] if copies else Path(location).expanduser()):
        return load_dataset(place, folder, selectors, role)
    if paths := _paths(place):
        return Files(place, list(dict.fromkeys(file for path in paths for file in _files(path))))
    is_misspelt_path = suffix(folder) in SUFFIXES or folder.parent.is_dir()
    if _HUB_ID.fullmatch(location) and not is_misspelt_path:
        return load_dataset(place, location, selectors, role)
    raise UserError(f"There is no file or folder {place}.")


def _paths(place: str) -> list[Path]:
    if has_scheme(place):
        return copies_matching(place)
    place = os.path.expanduser(place)
    if os.path.exists(place):
        return [Path(place)]
    return [Path(match) for match in sorted(glob.glob(place, recursive=True))]


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = [
        file
        for file in sorted(path.rglob("*"))
        if suffix(file) in SUFFIXES
        and file.is_file()
        and file.name not in _NOT_RECORDS
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    if not files:
        raise UserError(f"The folder {path} has no file that ends in {', '.join(SUFFIXES)}.")
    _refuse_mixed_splits(path, files)
    return files


def _refuse_mixed_splits(folder: Path, files: list[Path]) -> None:
    """Refuse a folder with both training and test files, which would be read as one set."""
    words = set(re.findall("[a-z]+", " ".join(str(f.relative_to(folder)) for f in files).lower()))
    held_out = sorted(words & {"test", "valid", "validation", "val", "dev", "eval"})
    if "train" in words and held_out:
        raise UserError(
            f"The folder {folder} has both train and {held_out[0]} files. "
            f"Name the ones to read, as in '{folder}/**/*train*'."
        )
