"""The lock for a place among the user's files on a disk. In a bucket, a `Lease` stands for it."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jaxrm.errors import UserError
from jaxrm.storage.paths import has_scheme


class Taken(UserError):
    """Another process holds the lock or the lease, and is alive."""


@contextlib.contextmanager
def locked(path: Path, wait: bool = False) -> Iterator[None]:
    """It ends with its process, and unlike `filelock`'s it leaves no file behind."""
    while True:
        with path.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Taken(f"Another process holds {path}.") from None
            except OSError:
                pass  # A file system without locks can still be written.
            if not path.exists() or not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                continue  # The holder before has removed this one.
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
            return


def require_locks(output: str | Path) -> None:
    """Tries `locked`'s kind, and TensorStore's, where `output` is or will be."""
    if has_scheme(output):
        return
    path = Path(output).absolute()
    try:
        folder = next(place for place in (path, *path.parents) if place.is_dir())
        probe = tempfile.NamedTemporaryFile(dir=folder, prefix=".lock-")  # noqa: SIM115
    except OSError as error:
        raise UserError(f"Can't write to --output {path}: {error.strerror}.") from None
    with probe:
        try:
            for lock in (fcntl.lockf, fcntl.flock):
                lock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
                lock(probe, fcntl.LOCK_UN)  # On NFS, one kind would block the other.
        except OSError as error:
            raise UserError(
                f"The file system of --output {path} can't lock files ({error.strerror}), which "
                "a run needs. Choose another --output, or mount it with locks: Lustre needs the "
                "option flock, and NFS 3 its lock service."
            ) from None
