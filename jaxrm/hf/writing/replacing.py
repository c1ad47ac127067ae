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
from jaxrm.storage import buckets, files
from jaxrm.storage.files import beside, drafting
from jaxrm.storage.lease import Lease
from jaxrm.storage.paths import absolute, has_scheme

logger = logging.getLogger(__name__)

CARD_FILE, SPARE_CARD_FILE = "README.md", "README.jaxrm.md"
_WEIGHTS = (
    *("model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json"),
    *("adapter_model.safetensors", "documents.safetensors", VERIFIER_FILE),
)
_SMALL_BYTES = 64 << 20
_SETTINGS = ("config.json", "generation_config.json", peft.CONFIG_FILE, *TOKENIZER_FILES)


def refuse_occupied(folder: Path) -> None:
    if files.is_occupied(folder):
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
    place = _in_bucket if has_scheme(folder) else _on_disk
    with place(absolute(folder), notes) as draft:
        yield draft


@contextlib.contextmanager
def _in_bucket(folder: Path, notes: dict[str, Any]) -> Iterator[Path]:
    """Replaces a copy of the old export's small files, and uploads what that has changed.

    Objects can't be swapped together, so the notes say `incomplete` until all are there.
    """
    if len(folder.parts) < 4:
        raise UserError(f"{folder} is a whole bucket. Name a folder in it.")
    lease = Lease(beside(folder, "lease"))
    with lease.held(wait=True), buckets.staging() as staging:
        refuse_occupied(folder)
        local, found = staging / "export", buckets.listing(folder)
        old = read_stamped(folder / NOTES_FILE).get("files") if found else {}
        weights = {n for n in found if _is_weights(n) and (old is None or n in old)}
        small = {n for n in found.keys() - weights if found[n]["size"] < _SMALL_BYTES}
        buckets.each(lambda name: buckets.download(folder / name, local / name), small)
        before = {name: _digest(local, name) for name in small}
        with _on_disk(local, notes) as draft:
            yield draft
        final, names = read_stamped(local / NOTES_FILE), set(buckets.local_names(local))
        changed = {n for n in names - {NOTES_FILE} if before.get(n) != _digest(local, n)}
        kept = changed - found.keys() - final["files"].keys()
        lease.check()
        listed = final["files"] | (old or {})
        write_stamped(folder / NOTES_FILE, {"incomplete": True, "files": listed})
        for part in (kept, changed - kept):  # The user's edits are safe before any is overwritten.
            buckets.upload(local, folder, part)
        buckets.each(lambda name: buckets.delete(folder / name), (weights | small) - names)
        write_stamped(folder / NOTES_FILE, final)


@contextlib.contextmanager
def _on_disk(folder: Path, notes: dict[str, Any]) -> Iterator[Path]:
    old = beside(folder, "old")
    with drafting(folder) as draft:
        if old.exists():  # A kill cut the last replacement short.
            _salvage(old, folder) if folder.exists() else old.rename(folder)
        refuse_occupied(folder)
        yield draft
        listed = {name: _digest(draft, name) for name in buckets.local_names(draft)}
        for name in listed:  # Or a power cut could leave neither export whole.
            files.flush(draft / name)
        write_stamped(draft / NOTES_FILE, notes | {"files": listed})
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


def _is_weights(name: str) -> bool:
    return any(map(Path(name).match, _WEIGHTS))


def _digest(folder: Path, name: str) -> str | None:
    """Empty for weights, which are large and are there to be replaced."""
    if _is_weights(name):
        return ""
    path = folder / name
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16] if path.is_file() else None
