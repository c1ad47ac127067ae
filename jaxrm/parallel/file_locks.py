"""Find out at the start whether a file system can lock files."""

import fcntl
import tempfile
from pathlib import Path

from jaxrm.errors import UserError


def require_locks(output: str | Path) -> None:
    """Tries both kinds where `output` is, or will be. A bucket needs neither.

    TensorStore takes a record lock on each file that it writes. The run's own lock is a `flock`,
    without which `filelock` falls back on a marker file that a kill leaves behind.
    """
    if "://" in str(output):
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
