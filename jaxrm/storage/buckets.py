"""Read and write whole objects in S3 or GCS buckets, with retries during an outage."""

import contextlib
import logging
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import fsspec

from jaxrm.errors import RunError, UserError

logger = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_SECONDS = 600
TRANSFERS = 8
"""The number of concurrent transfers in each process."""
_answered: set[str] = set()
"""The buckets that have replied to this process at least once."""


def call(path: Path, action: Callable[[Any, str], T]) -> T:
    """Return `action(file_system, url)`, retrying for up to `RETRY_SECONDS` during an outage.

    A bucket that has never replied is not retried, as its name or the credentials are more likely
    wrong.
    """
    url = str(path)
    bucket = "/".join(url.split("/")[:3])
    deadline = time.monotonic() + RETRY_SECONDS
    warned = False
    while True:
        try:
            result = action(fsspec.filesystem(url.partition(":")[0]), url)
        except (FileNotFoundError, FileExistsError):
            _answered.add(bucket)
            raise
        except Exception as error:  # Each client and HTTP library raises its own types.
            cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            if bucket not in _answered or isinstance(error, PermissionError):
                raise UserError(f"Can't use {url}: {cause}.") from None
            if time.monotonic() > deadline:
                raise RunError(f"Gave up on {url} after {RETRY_SECONDS} s: {cause}.") from None
            if not warned:
                logger.warning("%s does not answer (%s). Trying again.", bucket, cause)
            warned = True
            time.sleep(2)
        else:
            _answered.add(bucket)
            return result


def read(path: Path) -> bytes | None:
    """Return an object's content, or None if it does not exist."""
    with contextlib.suppress(FileNotFoundError):
        return call(path, lambda fs, url: fs.cat_file(url))
    return None


def write(path: Path, content: bytes, exclusive: bool = False) -> None:
    """Write an object. With `exclusive`, raise `FileExistsError` if it already exists."""

    def put(fs: Any, url: str) -> None:
        try:
            fs.pipe_file(url, content, mode="create" if exclusive else "overwrite")
        except OSError as error:  # s3fs recognises this failure only by AWS's own message.
            response = getattr(error.__cause__, "response", None)
            if isinstance(response, dict) and response["Error"]["Code"] == "PreconditionFailed":
                raise FileExistsError(url) from None
            raise

    try:
        call(path, put)
    except FileNotFoundError:
        raise UserError(f"Can't write {path}: its bucket does not exist.") from None


def delete(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        call(path, lambda fs, url: fs.rm_file(url))


def listing(folder: Path) -> dict[str, dict[str, Any]]:
    """Return the metadata of each object under `folder`, keyed by its relative path."""
    prefix = str(folder).partition("://")[2].rstrip("/") + "/"
    objects = {}
    with contextlib.suppress(FileNotFoundError):
        objects = call(folder, lambda fs, url: fs.find(url, detail=True))
    keys = (key for key in sorted(objects) if key.startswith(prefix) and not key.endswith("/"))
    return {key.removeprefix(prefix): objects[key] for key in keys if ".." not in key.split("/")}


def info(path: Path) -> dict[str, Any]:
    """Return the metadata of an object or a folder, or an empty dict if it does not exist."""
    with contextlib.suppress(FileNotFoundError):
        return call(path, lambda fs, url: fs.info(url))
    return {}


def each(action: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """Apply `action` to each item in a thread pool, and return the results in order."""
    with ThreadPoolExecutor(TRANSFERS) as threads:
        return list(threads.map(action, items))


def download(path: Path, local: Path) -> None:
    local.parent.mkdir(parents=True, exist_ok=True)
    call(path, lambda fs, url: fs.get_file(url, str(local)))


def upload(local: Path, folder: Path, names: Iterable[str]) -> None:
    """Upload the files `names` from the local folder `local` to `folder` in a bucket."""

    def send(name: str) -> None:
        call(folder / name, lambda fs, url: fs.put_file(str(local / name), url))

    each(send, names)


def local_names(folder: Path) -> list[str]:
    """Return the sorted relative paths of all files under a local folder."""
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@contextlib.contextmanager
def staging() -> Iterator[Path]:
    """Yield a temporary local folder in which to prepare an upload."""
    with tempfile.TemporaryDirectory(prefix="jaxrm-", ignore_cleanup_errors=True) as folder:
        yield Path(folder).resolve()
