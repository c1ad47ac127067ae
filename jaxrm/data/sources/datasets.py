"""Reads what the `datasets` library holds: hub data sets, saved folders and its own objects."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from jaxrm.data.record import Record
from jaxrm.data.sources.columnar import BATCH_ROWS, read_batches
from jaxrm.data.sources.source import HeaderScore
from jaxrm.errors import UserError

Role = Literal["train", "valid", "test", "any"]

_SPLITS = {"train": ["train"], "valid": ["validation", "valid", "dev", "test"]}
_NOT_FOUND = "There is no such file or folder, and the hub gave no data set for"


def is_dataset(value: Any) -> bool:
    datasets = sys.modules.get("datasets")  # Whoever holds one has imported the library.
    return datasets is not None and isinstance(value, datasets.Dataset | datasets.DatasetDict)


def is_saved(folder: Path) -> bool:
    """Return whether `save_to_disk` wrote this folder."""
    one_split = all((folder / name).is_file() for name in ("state.json", "dataset_info.json"))
    return one_split or (folder / "dataset_dict.json").is_file()


@dataclasses.dataclass(frozen=True)
class DatasetSource:
    """This source is one split of a `datasets` data set."""

    name: str
    dataset: Any

    @classmethod
    def of(cls, name: str, loaded: Any, role: Role, split: str = "") -> "DatasetSource":
        """Take the named split, or else the one for this role, or else the only one."""
        if not isinstance(loaded, Mapping):
            if split:
                raise UserError(f"{name} names a split, but that folder holds a single data set.")
            return cls(name, loaded)
        only = list(loaded) if len(loaded) == 1 else []
        if only == ["train"] and role in ("valid", "test"):
            only = []  # Judging a model on its training data has to be asked for.
        wanted = [split] if split else _SPLITS.get(role, ["test"]) + only
        if found := next((key for key in wanted if key in loaded), None):
            return cls(name, loaded[found])
        raise UserError(
            f"There is no split {wanted[0]!r} in {name}. "
            f"Name one of {', '.join(map(repr, loaded))} after a colon."
        )

    def identity(self) -> str:
        # The fingerprint follows `map` and `select`, but not a change to the files beneath.
        files = [Path(file["filename"]) for file in self.dataset.cache_files]
        stamps = [(file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.exists()]
        return f"{self.dataset._fingerprint} {stamps}"

    def records(self, header_score: HeaderScore) -> Iterator[Record]:
        return read_batches(self.name, self.dataset.with_format("arrow").iter(BATCH_ROWS))


def load_dataset(
    name: str, location: Path | str, selectors: Sequence[str], role: Role
) -> DatasetSource:
    """Open a saved folder or a hub id. `selectors` holds `SPLIT` or `CONFIG:SPLIT`, if any."""
    import datasets

    config, split = _config_and_split("".join(selectors))
    try:
        if isinstance(location, Path):
            loaded = datasets.load_from_disk(str(location))
        else:
            loaded = datasets.load_dataset(location, config or None, split=split or None)
            split = ""
    except Exception as error:  # The library has no common base class for its errors.
        what = "Cannot read the folder" if isinstance(location, Path) else _NOT_FOUND
        raise UserError(f"{what} {name}: {str(error)[:400]!r}") from None
    return DatasetSource.of(name, loaded, role, split)


def _config_and_split(selector: str) -> tuple[str, str]:
    """Split `CONFIG:SPLIT`. A colon inside a slice, as in `train[:100]`, separates nothing."""
    config, colon, split = selector.partition(":")
    return (config, split) if colon and "[" not in config else ("", selector)
