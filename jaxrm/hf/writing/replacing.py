"""Replace an export atomically, keeping the files that the user has added or edited."""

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
from jaxrm.hf.reading.folder import METADATA_FILE
from jaxrm.hf.reading.heads import VERIFIER_FILE
from jaxrm.hf.tokenizer import TOKENIZER_FILES
from jaxrm.json_files import DamagedFile, read_versioned, write_versioned
from jaxrm.storage import buckets, files
from jaxrm.storage.files import beside, temporary_sibling
from jaxrm.storage.lease import Lease
from jaxrm.storage.paths import absolute, has_scheme

logger = logging.getLogger(__name__)

CARD_FILE = "README.md"
SPARE_CARD_FILE = "README.jaxrm.md"
"""The name of a new model card if the user has edited the old one."""
_WEIGHTS = (
    "model.safetensors",
    "model-?????-of-?????.safetensors",
    "model.safetensors.index.json",
    "adapter_model.safetensors",
    "documents.safetensors",
    VERIFIER_FILE,
)
_SMALL_BYTES = 64 << 20
_SETTINGS = ("config.json", "generation_config.json", peft.CONFIG_FILE, *TOKENIZER_FILES)


def refuse_occupied(folder: Path) -> None:
    """Raise a `UserError` unless `folder` is missing, is empty, or is a jaxrm export."""
    if files.is_occupied(folder):
        try:
            read_versioned(folder / METADATA_FILE)
        except DamagedFile:
            raise UserError(
                f"{folder} exists and is not an export of jaxrm's: it has no valid "
                f"{METADATA_FILE}. Move it away, or choose another --output."
            ) from None


@contextlib.contextmanager
def replacing(folder: Path, metadata: dict[str, Any]) -> Iterator[Path]:
    """Yield an empty folder to write an export into, which replaces `folder` on success.

    Its `jaxrm.json` gets `metadata`, and a hash of each file by which later edits are detected.
    """
    replace = _in_bucket if has_scheme(folder) else _on_disk
    with replace(absolute(folder), metadata) as staging:
        yield staging


@contextlib.contextmanager
def _in_bucket(folder: Path, metadata: dict[str, Any]) -> Iterator[Path]:
    """Replace a local copy of the old export's small files, and upload what has changed.

    A bucket can't swap several objects at once, so `jaxrm.json` says `incomplete` until all are
    there.
    """
    if len(folder.parts) < 4:
        raise UserError(f"{folder} is a whole bucket. Name a folder in it.")
    lease = Lease(beside(folder, "lease"))
    with lease.held(wait=True), buckets.staging() as staging:
        refuse_occupied(folder)
        local = staging / "export"
        objects = buckets.listing(folder)
        old_files = read_versioned(folder / METADATA_FILE).get("files") if objects else {}
        weights = {n for n in objects if _is_weights(n) and (old_files is None or n in old_files)}
        small = {n for n in objects.keys() - weights if objects[n]["size"] < _SMALL_BYTES}
        buckets.each(lambda name: buckets.download(folder / name, local / name), small)
        old_hashes = {name: _digest(local, name) for name in small}
        with _on_disk(local, metadata) as new_export:
            yield new_export
        new_metadata = read_versioned(local / METADATA_FILE)
        names = set(buckets.local_names(local))
        changed = {n for n in names - {METADATA_FILE} if old_hashes.get(n) != _digest(local, n)}
        backups = changed - objects.keys() - new_metadata["files"].keys()
        lease.check()
        listed = new_metadata["files"] | (old_files or {})
        write_versioned(folder / METADATA_FILE, {"incomplete": True, "files": listed})
        for stage in (backups, changed - backups):  # Backups go before what they back up.
            buckets.upload(local, folder, stage)
        buckets.each(lambda name: buckets.delete(folder / name), (weights | small) - names)
        write_versioned(folder / METADATA_FILE, new_metadata)


@contextlib.contextmanager
def _on_disk(folder: Path, metadata: dict[str, Any]) -> Iterator[Path]:
    """Yield a temporary folder, and swap it with `folder` by renaming both."""
    old = beside(folder, "old")
    with temporary_sibling(folder) as staging:
        if old.exists():  # The last replacement was interrupted.
            if folder.exists():
                _salvage(old, folder)
            else:
                old.rename(folder)
        refuse_occupied(folder)
        yield staging
        hashes = {name: _digest(staging, name) for name in buckets.local_names(staging)}
        for name in hashes:  # Otherwise a power cut could leave neither export complete.
            files.flush(staging / name)
        write_versioned(staging / METADATA_FILE, metadata | {"files": hashes})
        if folder.exists():
            folder.rename(old)
        staging.rename(folder)
        if old.exists():
            _salvage(old, folder)


def _salvage(old: Path, folder: Path) -> None:
    """Move what the user added to `old` or edited there into `folder`, and remove the rest."""
    listed = (
        read_versioned(old / METADATA_FILE).get("files") if (old / METADATA_FILE).exists() else {}
    )
    written = _guess_written(old) if listed is None else listed
    for name in _entries(old, written):
        source, target = old / name, folder / name
        if name in written and _digest(old, name) in (written[name], _digest(folder, name)):
            source.unlink()
            continue
        if name == CARD_FILE and listed and target.exists():
            spare = target.replace(folder / SPARE_CARD_FILE)
            _list_spare_card(folder)
            logger.warning("Your edited %s is kept. The new card is %s.", target, spare.name)
        elif name in written or target.exists():
            backups = (folder / f"{name}.before{n or ''}" for n in itertools.count())
            target = next(path for path in backups if not path.exists())
            logger.warning("%s may hold your edits, and is kept as %s.", name, target)
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)
    shutil.rmtree(old)


def _list_spare_card(folder: Path) -> None:
    """Add the spare card to the files in `jaxrm.json`, so that the next export replaces it."""
    metadata = read_versioned(folder / METADATA_FILE)
    metadata["files"][SPARE_CARD_FILE] = metadata["files"][CARD_FILE]
    write_versioned(folder / METADATA_FILE, metadata)


def _entries(old: Path, written: Mapping[str, str], prefix: str = "") -> Iterator[str]:
    """Yield the paths in `old`. A subfolder in which the export wrote nothing is one entry."""
    for name in sorted(prefix + path.name for path in (old / prefix).iterdir()):
        if (old / name).is_dir() and any(other.startswith(f"{name}/") for other in written):
            yield from _entries(old, written, f"{name}/")
        elif name != METADATA_FILE:
            yield name


def _guess_written(old: Path) -> dict[str, str]:
    """Guess the files of an old export that lists none. All but the weights count as edited."""
    patterns = (*_WEIGHTS, *_SETTINGS, CARD_FILE, "encoder/*")
    return {str(path.relative_to(old)): "" for pattern in patterns for path in old.glob(pattern)}


def _is_weights(name: str) -> bool:
    return any(map(Path(name).match, _WEIGHTS))


def _digest(folder: Path, name: str) -> str | None:
    """Return a file's hash, or None if it is missing. Weights are always replaced, and get ""."""
    if _is_weights(name):
        return ""
    path = folder / name
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16] if path.is_file() else None
