"""Find a model's files, in a folder, in a bucket or on the hub."""

import fnmatch
import glob
import posixpath
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from jaxrm.errors import UserError
from jaxrm.json_files import read_json
from jaxrm.storage.copies import copy_of_folder
from jaxrm.storage.paths import has_scheme

NOTES_FILE = "jaxrm.json"
_DOWNLOADS_AT_ONCE = 8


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


def fetch(name: str, files: Sequence[str]) -> Path:
    """The folder `name`, or a cached copy with those of `files` that exist. They may hold a `*`."""
    if has_scheme(name):
        return _from_bucket(name, files)
    if Path(name).is_dir():
        return Path(name)
    if not name:
        raise UserError("No model is named. Give --model.name a hub id or a folder.")
    if Path(name).is_file():
        raise UserError(
            f"{name} is a file, and a model or an adapter is a folder or a hub id. To train from "
            "a state dict, pass it as --model.warm_start."
        )
    try:
        return _from_hub(locate(name), files)
    except UserError:
        raise
    except Exception as error:  # Its HTTP client, its cache and its validators each have types.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"The model {name!r} is not a folder, and the Hugging Face hub did not serve it. "
            f"{_advice(error)}The hub client said: {reason}"
        ) from None


def _from_hub(place: Place, files: Sequence[str]) -> Path:
    """Files are asked for by name, all at one commit: some mirrors can't list a commit's tree."""
    import huggingface_hub as hub
    from huggingface_hub.file_download import repo_folder_name

    class LateBar(hub.utils.tqdm):
        """Small files get no progress bar."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2})

    repository, revision, subfolder = place
    cache = Path(
        hub.constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model")
    )
    try:
        listed = hub.model_info(repository, revision=revision).siblings or []
    except Exception as refusal:
        # Without the hub, a model is what the cache holds of it, as in `transformers`.
        try:
            cached = hub.resolve_revision(repository, revision=revision, local_files_only=True)
        except hub.errors.RevisionResolutionError:
            raise refusal from None
        if not (cache / "snapshots" / cached.resolved).is_dir():
            raise
        return cache / "snapshots" / cached.resolved / subfolder
    commit = hub.resolve_revision(repository, revision=revision).resolved

    def download(path: str) -> None:
        if hub.try_to_load_from_cache(repository, path, revision=commit) is not None:
            return  # It is there, or is known not to exist.
        try:
            hub.hf_hub_download(repository, path, revision=commit, tqdm_class=LateBar)
        except hub.errors.EntryNotFoundError as error:
            # Only "not found" means absent. A model that lost its template would score wrongly.
            if _status(error) != HTTPStatus.NOT_FOUND:
                raise

    paths = []
    for file in files:
        if "*" in file:
            pattern = posixpath.join(glob.escape(subfolder), file)
            paths += fnmatch.filter((entry.rfilename for entry in listed), pattern)
        else:
            paths.append(posixpath.join(subfolder, file))
    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        list(pool.map(download, paths))
    return cache / "snapshots" / commit / subfolder


def _status(error: BaseException) -> int | None:
    """Of the reply behind an error. The client wraps those that lack the hub's own headers."""
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    return None if response is None else response.status_code


def _advice(error: Exception) -> str:
    from huggingface_hub.errors import GatedRepoError

    if _status(error) == HTTPStatus.UNAUTHORIZED:
        # The hub says the same of a name that doesn't exist, so as not to reveal private ones.
        return "If its name is right, it is gated or private, and needs `hf auth login`. "
    if isinstance(error, GatedRepoError):
        return "It is gated, and your account must ask for access on its page. "
    return ""


def _from_bucket(name: str, patterns: Sequence[str]) -> Path:
    folder = copy_of_folder(name, [*patterns, NOTES_FILE])
    if not folder.is_dir():
        raise UserError(f"There is no folder {name}.")
    if (folder / NOTES_FILE).exists() and read_json(folder / NOTES_FILE).get("incomplete"):
        raise UserError(f"{name} is being written, or its upload was cut short. Export it again.")
    return folder
