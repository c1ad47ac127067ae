"""Put a new export in the place of an old one, whole or not at all, and keep the user's part."""

import contextlib
import hashlib
import itertools
import logging
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxrm.errors import UserError
from jaxrm.hf.adapters import peft
from jaxrm.hf.reading.folder import NOTES_FILE
from jaxrm.hf.reading.heads import VERIFIER_FILE
from jaxrm.hf.tokenizer import TOKENIZER_FILES
from jaxrm.json_files import DamagedFile, read_stamped, write_stamped
from jaxrm.storage.drafts import beside, drafting

logger = logging.getLogger(__name__)

CARD_FILE, SPARE_CARD_FILE = "README.md", "README.jaxrm.md"
_WEIGHTS = (
    *("model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json"),
    *("adapter_model.safetensors", "documents.safetensors", VERIFIER_FILE),
)
_SETTINGS = ("config.json", "generation_config.json", peft.CONFIG_FILE, *TOKENIZER_FILES)


def refuse_occupied(folder: Path) -> None:
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        try:
            read_stamped(folder / NOTES_FILE)
        except DamagedFile:
            raise UserError(
                f"{folder} exists and is not an export of jaxrm's: it has no sound {NOTES_FILE}. "
                "Move it away, or choose another --output."
            ) from None


@contextlib.contextmanager
def replacing(folder: Path, notes: dict[str, Any]) -> Iterator[Path]:
    """A draft that takes the place of `folder`, with `notes` and a list of its files."""
    folder = folder.resolve()
    old = beside(folder, "old")
    with drafting(folder) as draft:
        if old.exists():  # A kill cut the last replacement short.
            _salvage(old, folder) if folder.exists() else old.rename(folder)
        refuse_occupied(folder)
        yield draft
        files = {name: _digest(draft, name) for name in _names(draft)}
        write_stamped(draft / NOTES_FILE, notes | {"files": files})
        if folder.exists():
            folder.rename(old)
        draft.rename(folder)
        if old.exists():
            _salvage(old, folder)


def _salvage(old: Path, folder: Path) -> None:
    """Move what the user added to `old` or edited there into `folder`, and remove the rest."""
    listed = read_stamped(old / NOTES_FILE).get("files") if (old / NOTES_FILE).exists() else {}
    written = _guess_written(old) if listed is None else listed
    for name in _own_entries(old, written):
        source, target = old / name, folder / name
        if name in written and _digest(old, name) in (written[name], _digest(folder, name)):
            source.unlink()
            continue
        if name == CARD_FILE and listed and target.exists():
            spare = target.replace(folder / SPARE_CARD_FILE)
            _list_spare_card(folder)
            logger.warning("Your edited %s is kept. The new card is %s.", target, spare.name)
        elif name in written or target.exists():
            endings = (f".before{n or ''}" for n in itertools.count())
            target = next(p for end in endings if not (p := folder / (name + end)).exists())
            logger.warning("%s may hold your edits, and is kept as %s.", name, target)
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)
    shutil.rmtree(old)


def _list_spare_card(folder: Path) -> None:
    notes = read_stamped(folder / NOTES_FILE)
    notes["files"][SPARE_CARD_FILE] = notes["files"][CARD_FILE]
    write_stamped(folder / NOTES_FILE, notes)


def _own_entries(old: Path, written: Mapping[str, str], prefix: str = "") -> Iterator[str]:
    """Files, and as a whole each folder in which the export wrote nothing."""
    for name in sorted(prefix + path.name for path in (old / prefix).iterdir()):
        if (old / name).is_dir() and any(other.startswith(f"{name}/") for other in written):
            yield from _own_entries(old, written, f"{name}/")
        elif name != NOTES_FILE:
            yield name


def _guess_written(old: Path) -> dict[str, str]:
    """For an export that lists no files. Any of them but the weights may have been edited."""
    patterns = (*_WEIGHTS, *_SETTINGS, CARD_FILE, "encoder/*")
    return {str(path.relative_to(old)): "" for pattern in patterns for path in old.glob(pattern)}


def _names(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def _digest(folder: Path, name: str) -> str | None:
    """Empty for weights, which are large and are there to be replaced."""
    if any(map(Path(name).match, _WEIGHTS)):
        return ""
    path = folder / name
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16] if path.is_file() else None
