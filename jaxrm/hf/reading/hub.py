"""Find a model's files, in a folder, in a bucket or on the hub."""

import glob
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from jaxrm.errors import UserError
from jaxrm.json_files import read_json
from jaxrm.storage.copies import copy_of_folder
from jaxrm.storage.paths import has_scheme

NOTES_FILE = "jaxrm.json"


class Place(NamedTuple):
    name: str
    """A folder, or a repository on the hub."""
    revision: str | None = None
    subfolder: str = ""

    def __str__(self) -> str:
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"{self.name}{revision}{'/' * bool(self.subfolder)}{self.subfolder}"


def locate(name: str) -> Place:
    """Read `owner/model@revision/subfolder`, of which the last two parts are optional."""
    plain = "@" not in name and name.count("/") < 2
    if plain or has_scheme(name) or name.startswith(("/", ".", "~")) or Path(name).exists():
        return Place(name)
    if "/" not in name:  # An id from before models had owners, such as gpt2.
        repository, _, revision = name.partition("@")
        return Place(repository, unquote(revision) or None)
    import huggingface_hub

    try:
        uri = huggingface_hub.parse_hf_uri(f"hf://models/{name}")
    except ValueError as error:
        raise UserError(
            f"The model {name!r} is neither a folder nor of the form "
            f"owner/model@revision/subfolder. The hub client said: {error}"
        ) from None
    return Place(uri.id, uri.revision, uri.path_in_repo)


def fetch(name: str, patterns: Sequence[str]) -> Path:
    """The folder `name`, or the hub's cached folder with the files that match downloaded."""
    if has_scheme(name):
        return _from_bucket(name, patterns)
    if Path(name).is_dir():
        return Path(name)
    if not name:
        raise UserError("No model is named. Give --model.name a hub id or a folder.")
    if Path(name).is_file():
        raise UserError(
            f"{name} is a file, and a model or an adapter is a folder or a hub id. To train from "
            "a state dict, pass it as --model.warm_start."
        )
    import huggingface_hub.utils

    class LateBar(huggingface_hub.utils.tqdm):
        """Files that are cached already get no progress bar."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2})

    repository, revision, subfolder = locate(name)
    # The client warns if nothing matches, and a model or an adapter has one of these.
    patterns = [*patterns, "config.json", "adapter_config.json"]
    wanted = [f"{glob.escape(subfolder)}/{pattern}".lstrip("/") for pattern in patterns]
    try:
        snapshot = huggingface_hub.snapshot_download(
            repository, revision=revision, allow_patterns=wanted, tqdm_class=LateBar
        )
        return Path(snapshot, subfolder)
    except Exception as error:  # Its HTTP client, its cache and its validators each have types.
        reason = str(error).strip().splitlines()[0]
        raise UserError(
            f"The model {name!r} is not a folder, and the Hugging Face hub did not serve it. "
            f"A gated model needs `hf auth login`. The hub client said: {reason}"
        ) from None


def _from_bucket(name: str, patterns: Sequence[str]) -> Path:
    folder = copy_of_folder(name, [*patterns, NOTES_FILE])
    if not folder.is_dir():
        raise UserError(f"There is no folder {name}.")
    if (folder / NOTES_FILE).exists() and read_json(folder / NOTES_FILE).get("incomplete"):
        raise UserError(f"{name} is being written, or its upload was cut short. Export it again.")
    return folder
