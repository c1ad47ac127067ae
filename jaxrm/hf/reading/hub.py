"""Find a model's files, in a folder, in a bucket or on the hub."""

import contextlib
import fnmatch
import glob
import posixpath
import re
import time
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from jaxrm.errors import UserError
from jaxrm.hf.reading.hub_cache import Snapshot
from jaxrm.json_files import read_json
from jaxrm.storage.copies import copy_of_folder
from jaxrm.storage.paths import has_scheme

METADATA_FILE = "jaxrm.json"
"""The file with an export's metadata: its tokenization, its score and a list of its files."""
VALUE_HEAD_FILES = ("value_head.safetensors", "value_head.bin")
_DOWNLOADS_AT_ONCE = 8
_PAUSES = (1, 2, 4)
"""The seconds to wait before each retry while the hub's API is busy."""
_BUSY = (429, 500, 502, 503, 504)


class ModelLocation(NamedTuple):
    """This holds the arguments by which `from_pretrained` finds a model."""

    name: str
    """A folder, or a repository on the hub."""
    revision: str | None = None
    subfolder: str = ""

    def __str__(self) -> str:
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        subfolder = f"/{self.subfolder}" if self.subfolder else ""
        return f"{self.name}{revision}{subfolder}"


def parse_model_name(name: str) -> ModelLocation:
    """Parse `owner/model@revision/subfolder`, of which the last two parts are optional."""
    is_simple = "@" not in name and name.count("/") < 2
    if is_simple or has_scheme(name) or name.startswith(("/", ".", "~")) or Path(name).exists():
        return ModelLocation(name)
    if "/" not in name:  # An id from before models had owners, such as gpt2.
        repository, _, revision = name.partition("@")
        return ModelLocation(repository, unquote(revision) or None)
    import huggingface_hub

    try:
        uri = huggingface_hub.parse_hf_uri(f"hf://models/{name}")
    except ValueError as error:
        raise UserError(
            f"The model {name!r} is neither a folder nor of the form "
            f"owner/model@revision/subfolder. The hub client said: {error}"
        ) from None
    return ModelLocation(uri.id, uri.revision, uri.path_in_repo)


def fetch(name: str, files: Sequence[str]) -> Path:
    """Return a local folder for the model `name`, with those of `files` that it has.

    A model on the hub or in a bucket is downloaded to a cache. `files` may be glob patterns.
    """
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
        return _from_hub(parse_model_name(name), files)
    except UserError:
        raise
    except Exception as error:  # The hub client raises many unrelated types.
        raise UserError(
            f"The model {name!r} is not a folder, and the Hugging Face hub did not serve it. "
            f"{_advice(error)}The hub client said: {_reason(error)}"
        ) from None


def _from_hub(location: ModelLocation, files: Sequence[str]) -> Path:
    """Download `files` from one commit, or fall back on the cache if the hub does not answer.

    Files are requested by name, since some mirrors can't list a commit's tree.
    """
    cached = Snapshot.cached(*location)
    names = [file for file in files if "*" not in file]
    try:
        info = _model_info(location, retry=not cached or bool(cached.unknown(names)))
    except Exception as error:
        if cached is None:
            raise
        if _status(error) == HTTPStatus.TOO_MANY_REQUESTS:  # Downloads have their own quota.
            with contextlib.suppress(Exception):
                _download(cached, names)
        _require_known(location, cached, names, error)
        return cached.folder
    if not re.fullmatch("[0-9a-f]{40}", info.sha or ""):
        raise ValueError(f"{info.sha!r} is no commit's hash.")
    snapshot = Snapshot(location.name, info.sha, location.subfolder)
    listed = [entry.rfilename for entry in info.siblings or ()]
    for pattern in (file for file in files if "*" in file):
        paths = fnmatch.filter(listed, posixpath.join(glob.escape(location.subfolder), pattern))
        names += [path.removeprefix(location.subfolder).lstrip("/") for path in paths]
    _download(snapshot, names)
    snapshot.record_as(location.revision)
    return snapshot.folder


def _model_info(location: ModelLocation, retry: bool) -> Any:
    """Ask the hub's API for a model's commit and files. With `retry`, wait while it is busy."""
    import huggingface_hub as hub

    pauses = list(_PAUSES) if retry else []
    while True:
        try:
            timeout = hub.constants.HF_HUB_ETAG_TIMEOUT
            return hub.model_info(location.name, revision=location.revision, timeout=timeout)
        except hub.errors.HfHubHTTPError as error:
            if not pauses or _status(error) not in _BUSY:
                raise
        time.sleep(pauses.pop(0))


def _download(snapshot: Snapshot, files: Sequence[str]) -> None:
    """Put those of `files` that exist into the cache."""
    import huggingface_hub as hub

    class LateBar(hub.utils.tqdm):
        """This progress bar appears after two seconds, so small files get none."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2})

    def download(file: str) -> None:
        path, commit = snapshot.path_of(file), snapshot.commit
        try:
            hub.hf_hub_download(snapshot.repository, path, revision=commit, tqdm_class=LateBar)
        except hub.errors.EntryNotFoundError as error:
            # Only "not found" means absent. A model that lost its template would score wrongly.
            if _status(error) != HTTPStatus.NOT_FOUND:
                raise
            snapshot.record_absent(file)

    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        list(pool.map(download, snapshot.unknown(files)))


def _require_known(
    location: ModelLocation, cached: Snapshot, files: Sequence[str], error: Exception
) -> None:
    """Refuse a cached model if it may lack a file that `transformers` never downloads.

    jaxrm's exports have a `jaxrm.json`, and LLaMA-Factory's reward models have a value head.
    """
    possible = [] if cached.is_not_jaxrm_export else ["config.json", METADATA_FILE]
    if cached.may_have_value_head:
        possible += VALUE_HEAD_FILES
    if unknown := cached.unknown(file for file in possible if file in files):
        raise UserError(
            f"The hub did not serve {location}, and the cache can't tell whether it has a "
            f"{' or a '.join(unknown)}, on which its scores depend. Load it with jaxrm once while "
            f"the hub answers. If it has none, name the cached folder instead: {cached.folder} . "
            f"{_advice(error)}The hub client said: {_reason(error)}"
        )


def remote_tensor_names(name: str, file: str) -> Collection[str] | None:
    """Return the names in the header of a safetensors file on the hub, without downloading it.

    Return None if `name` is no model on the hub, or the hub does not serve that header.
    """
    if has_scheme(name) or Path(name).exists():
        return None
    import huggingface_hub as hub

    location = parse_model_name(name)
    path = posixpath.join(location.subfolder, file)
    try:
        header = hub.parse_safetensors_file_metadata(
            location.name, path, revision=location.revision
        )
    except Exception:  # The download that follows says what is wrong, if anything is.
        return None
    return header.tensors


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _status(error: BaseException) -> int | None:
    """Return an error's HTTP status. The client wraps replies that lack the hub's headers."""
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    return None if response is None else response.status_code


def _advice(error: Exception) -> str:
    """Return a sentence on how to get access if the model is gated or private, or else ""."""
    from huggingface_hub.errors import GatedRepoError

    if _status(error) == HTTPStatus.UNAUTHORIZED:
        # The hub says the same of a name that doesn't exist, so as not to reveal private ones.
        return "If its name is right, it is gated or private, and needs `hf auth login`. "
    if isinstance(error, GatedRepoError):
        return "It is gated, and your account must ask for access on its page. "
    return ""


def _from_bucket(name: str, patterns: Sequence[str]) -> Path:
    folder = copy_of_folder(name, [*patterns, METADATA_FILE])
    if not folder.is_dir():
        raise UserError(f"There is no folder {name}.")
    if (folder / METADATA_FILE).exists() and read_json(folder / METADATA_FILE).get("incomplete"):
        raise UserError(f"{name} is being written, or its upload was cut short. Export it again.")
    return folder
