"""Buckets have no locks, so a writer holds a lease: an object that it rewrites regularly."""

import contextlib
import itertools
import logging
import secrets
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from jaxrm.errors import RunError, UserError
from jaxrm.storage import buckets
from jaxrm.storage.locks import LockHeld

logger = logging.getLogger(__name__)

RENEW_SECONDS = 5.0
EXPIRY_SECONDS = 30.0
_RELEASED = b"released"


class Lease:
    """A lease gives one process at a time the right to write to a folder in a bucket.

    Each new holder takes the next number, and creates the object of that name with a conditional
    write. A lease has expired if its object does not change for `EXPIRY_SECONDS`, so the clocks of
    different hosts are never compared.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._token = secrets.token_hex(8).encode()
        self._number = 0

    @contextlib.contextmanager
    def held(self, wait: bool = False) -> Iterator[None]:
        """Acquire the lease and keep renewing it. Unless `wait`, raise `LockHeld` if it is held."""
        while not self._take():
            if not wait:
                raise LockHeld(f"Another process holds {self.folder}.")
        ended = threading.Event()
        renewer = threading.Thread(target=self._renew, args=[ended], daemon=True)
        renewer.start()
        try:
            yield
        finally:
            ended.set()
            renewer.join(2 * RENEW_SECONDS)  # If the server is gone, the lease expires instead.

    def check(self) -> None:
        """Raise if another process has taken over, as it may while this one is stalled.

        Call this before any write that commits something.
        """
        if buckets.read(self.folder / str(self._number + 1)) is not None:
            raise RunError(f"Another process has taken over {self.folder.parent}. This one stops.")

    def _take(self) -> bool:
        """Try to acquire the lease, and return whether that succeeded."""
        last = max(map(int, filter(str.isdecimal, buckets.listing(self.folder))), default=0)
        if last and not self._ends(self.folder / str(last)):
            return False
        self._number = last + 1
        path = self.folder / str(self._number)
        with contextlib.suppress(FileExistsError):  # A retry may find this process's write.
            buckets.write(path, self._token, exclusive=True)
        return buckets.read(path) == self._token

    def _ends(self, path: Path) -> bool:
        """Watch the lease at `path`, and return whether it is released or expires."""
        first = now = buckets.read(path)
        if first != _RELEASED:
            logger.info("Waiting up to %d s to see if %s is in use.", EXPIRY_SECONDS, path.parent)
        for _ in range(round(5 * EXPIRY_SECONDS / RENEW_SECONDS)):
            if now != first or now == _RELEASED:
                break
            time.sleep(RENEW_SECONDS / 5)
            now = buckets.read(path)
        return now in (first, _RELEASED)

    def _renew(self, ended: threading.Event) -> None:
        """Rewrite the lease's object until `ended` is set, and then mark it as released."""
        path = self.folder / str(self._number)
        for count in itertools.count():
            is_last = ended.wait(RENEW_SECONDS)
            with contextlib.suppress(UserError, RunError):  # The run's own writes will say why.
                buckets.write(path, _RELEASED if is_last else b"%s %d" % (self._token, count))
            if is_last:
                return
