"""A folder of the doctor's own that every host sees. Nothing beside it is touched."""

import contextlib
import itertools
import secrets
import shutil
from pathlib import Path

import jax

from jaxrm.doctor.result import Finding
from jaxrm.errors import RunError
from jaxrm.parallel import hosts
from jaxrm.storage.locks import require_locks


class Scratch:
    def __init__(self) -> None:
        self.path: Path | None = None
        """Set once every process has read there what the others wrote."""
        self._own: list[Path] = []
        self._new_parents: list[Path] = []

    def open_in(self, parent: str | Path) -> Finding:
        token = hosts.gather_later([secrets.randbits(32)])()[0, 0]
        path = Path(parent).absolute() / f".jaxrm-doctor-{token:08x}"
        hosts.on_primary(lambda: self._make(path))
        path = path.resolve()  # Not before it exists: NFS remembers "not found".
        hosts.together(lambda: _sign(path))
        hosts.together(lambda: _read_signatures(path))
        hosts.together(lambda: require_locks(path.parent))
        self.path, free = path, shutil.disk_usage(path).free
        who = "writable" if jax.process_count() == 1 else "shared by all processes"
        summary = f"{parent} is {who}, with {free / 2**30:.1f} GiB free"
        return Finding(summary, {"path": str(path.parent), "free_bytes": free})

    def remove(self) -> None:
        """Also the folders that were made to hold it, unless they hold something else by now."""
        for path in self._own:
            shutil.rmtree(path, ignore_errors=True)
        for parent in self._new_parents:
            with contextlib.suppress(OSError):
                parent.rmdir()

    def _make(self, path: Path) -> None:
        try:
            self._new_parents += itertools.takewhile(lambda p: not p.exists(), path.parents)
            path.mkdir(parents=True)
        except OSError as error:
            raise RunError(f"Can't write to {path.parent}: {error.strerror}.") from None
        self._own.append(path)


def _sign(path: Path) -> None:
    if not path.is_dir():
        raise RunError(
            f"{path.parent} is not the folder that process 0 writes to. Every host must see the "
            "same --output, on a shared file system."
        )
    (path / f"process-{jax.process_index()}").write_text(path.name)


def _read_signatures(path: Path) -> None:
    for process in range(jax.process_count()):
        file = path / f"process-{process}"
        if not file.exists() or file.read_text() != path.name:
            raise RunError(f"What process {process} wrote to {path.parent} can't be read back.")
