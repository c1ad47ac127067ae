"""Whole objects in a bucket, with patience for a server that is gone for a while."""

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

PATIENCE_SECONDS = 600
TRANSFERS = 8
"""At once, in each process."""
_answered: set[str] = set()


def call(path: Path, action: Callable[[Any, str], T]) -> T:
    """`action(file system, URL)`. A bucket that has never answered is a mistake, not an outage."""
    url, deadline = str(path), time.monotonic() + PATIENCE_SECONDS
    bucket, warned = "/".join(url.split("/")[:3]), False
    while True:
        try:
            result = action(fsspec.filesystem(url.partition(":")[0]), url)
        except (FileNotFoundError, FileExistsError):
            _answered.add(bucket)
            raise
        except Exception as error:  # Each client, and each client's HTTP library, has its types.
            cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            if bucket not in _answered or isinstance(error, PermissionError):
                raise UserError(f"Can't use {url}: {cause}.") from None
            if time.monotonic() > deadline:
                raise RunError(f"Gave up on {url} after {PATIENCE_SECONDS} s: {cause}.") from None
            if not warned:
                logger.warning("%s does not answer (%s). Trying again.", bucket, cause)
            warned = True
            time.sleep(2)
        else:
            _answered.add(bucket)
            return result


def read(path: Path) -> bytes | None:
    with contextlib.suppress(FileNotFoundError):
        return call(path, lambda fs, url: fs.cat_file(url))
    return None


def write(path: Path, content: bytes, exclusive: bool = False) -> None:
    """With `exclusive`, the server refuses if the object exists: `FileExistsError`."""

    def put(fs: Any, url: str) -> None:
        try:
            fs.pipe_file(url, content, mode="create" if exclusive else "overwrite")
        except OSError as error:  # s3fs knows this refusal only in the words of AWS's own server.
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
    """What the server knows of each object under `folder`, by its name from there."""
    prefix = str(folder).partition("://")[2].rstrip("/") + "/"
    found = {}
    with contextlib.suppress(FileNotFoundError):
        found = call(folder, lambda fs, url: fs.find(url, detail=True))
    files = (key for key in sorted(found) if key.startswith(prefix) and not key.endswith("/"))
    return {key.removeprefix(prefix): found[key] for key in files if ".." not in key.split("/")}


def info(path: Path) -> dict[str, Any]:
    """Empty if nothing is there."""
    with contextlib.suppress(FileNotFoundError):
        return call(path, lambda fs, url: fs.info(url))
    return {}


def each(action: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    with ThreadPoolExecutor(TRANSFERS) as threads:
        return list(threads.map(action, items))


def download(path: Path, local: Path) -> None:
    local.parent.mkdir(parents=True, exist_ok=True)
    call(path, lambda fs, url: fs.get_file(url, str(local)))


def upload(local: Path, folder: Path, names: Iterable[str]) -> None:
    def send(name: str) -> None:
        call(folder / name, lambda fs, url: fs.put_file(str(local / name), url))

    each(send, names)


def local_names(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@contextlib.contextmanager
def staging() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="jaxrm-", ignore_cleanup_errors=True) as folder:
        yield Path(folder).resolve()
