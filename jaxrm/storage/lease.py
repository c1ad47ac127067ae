"""A bucket has no lock, so a writer holds a lease: an object that it keeps rewriting."""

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
from jaxrm.storage.locks import Taken

logger = logging.getLogger(__name__)

RENEW_SECONDS = 5.0
EXPIRY_SECONDS = 30.0
_RELEASED = b"released"


class Lease:
    """Holders are numbered, and each creates the object of its number with a conditional write.

    A lease has expired if its object stays the same while we watch, so no clocks are compared.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self._token, self._number = folder, secrets.token_hex(8).encode(), 0

    @contextlib.contextmanager
    def held(self, wait: bool = False) -> Iterator[None]:
        while not self._take():
            if not wait:
                raise Taken(f"Another process holds {self.folder}.")
        ended = threading.Event()
        renewer = threading.Thread(target=self._renew, args=[ended], daemon=True)
        renewer.start()
        try:
            yield
        finally:
            ended.set()
            renewer.join(2 * RENEW_SECONDS)  # If the server is gone, the lease expires instead.

    def check(self) -> None:
        """Call this before a write that counts: a holder that stalled may have been replaced."""
        if buckets.read(self.folder / str(self._number + 1)) is not None:
            raise RunError(f"Another process has taken over {self.folder.parent}. This one stops.")

    def _take(self) -> bool:
        last = max(map(int, filter(str.isdecimal, buckets.listing(self.folder))), default=0)
        if last and not self._ends(self.folder / str(last)):
            return False
        self._number = last + 1
        path = self.folder / str(self._number)
        with contextlib.suppress(FileExistsError):  # Also if our own first try did arrive.
            buckets.write(path, self._token, exclusive=True)
        return buckets.read(path) == self._token

    def _ends(self, path: Path) -> bool:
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
        path = self.folder / str(self._number)
        for count in itertools.count():
            last = ended.wait(RENEW_SECONDS)
            with contextlib.suppress(UserError, RunError):  # The run's own writes will say why.
                buckets.write(path, _RELEASED if last else b"%s %d" % (self._token, count))
            if last:
                return
