"""Put a new export in the place of an old one, whole or not at all."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from jaxrm.errors import UserError
from jaxrm.hf.reading.folder import NOTES_FILE
from jaxrm.hf.reading.heads import VERIFIER_FILE
from jaxrm.hf.tokenizer import TOKENIZER_FILES

_WRITTEN = (
    *("config.json", "generation_config.json", "model*.safetensors*", "adapter_*", VERIFIER_FILE),
    *(pattern.partition("/")[0] for pattern in TOKENIZER_FILES),
)
"""What an old export may hold that would be taken for a part of the new one."""


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """A draft folder that takes the place of `folder`. What a user added to that is kept."""
    folder = folder.resolve()
    occupied = folder.is_file() or (folder.is_dir() and any(folder.iterdir()))
    if occupied and not (folder / NOTES_FILE).exists():
        raise UserError(f"{folder} exists and is not an export of jaxrm's. Choose another folder.")
    draft, old = (folder.with_name(f".{folder.name}.{end}") for end in ("draft", "old"))
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        if folder.exists():
            shutil.rmtree(old, ignore_errors=True)
            folder.rename(old)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    if old.exists():
        for path in list(old.iterdir()):
            if not (folder / path.name).exists() and not any(map(path.match, _WRITTEN)):
                path.rename(folder / path.name)
        shutil.rmtree(old)
