"""Lock files in the user's output folders on a disk. A bucket uses a `Lease` instead."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jaxrm.errors import UserError
from jaxrm.storage.paths import has_scheme


class LockHeld(UserError):
    """Another live process holds the lock or the lease."""


@contextlib.contextmanager
def locked(path: Path, wait: bool = False) -> Iterator[None]:
    """Hold an exclusive lock on `path`. Unless `wait`, raise `LockHeld` if it is held.

    The lock is released if the process dies. Unlike `filelock`, this leaves no file behind.
    """
    while True:
        with path.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise LockHeld(f"Another process holds {path}.") from None
            except OSError:
                pass  # A file system without locks can still be written.
            if not path.exists() or not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                continue  # The previous holder has deleted the file that was opened.
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
            return


def require_locks(output: str | Path) -> None:
    """Raise a `UserError` unless the file system of `output` supports file locks.

    It tries both `flock`, which `locked` uses, and `lockf`, which TensorStore uses.
    """
    if has_scheme(output):
        return
    path = Path(output).absolute()
    try:
        folder = next(parent for parent in (path, *path.parents) if parent.is_dir())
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
