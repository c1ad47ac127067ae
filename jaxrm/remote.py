"""Ask a server over HTTP, and ask again while it is busy or away. This imports nothing heavy."""

import dataclasses
import http.client
import json
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Collection, Sequence
from typing import Any

from jaxrm.errors import RunError, UserError

_RECORDS_AT_ONCE = 256


def is_url(name: object) -> bool:
    return str(name).lower().startswith(("http://", "https://"))


class TooLarge(UserError):
    """The server answered 413."""


@dataclasses.dataclass(frozen=True)
class Remote:
    url: str
    api_key: str
    timeout: float
    """Seconds for which a request is tried, and that one try may take."""
    gives: str
    """What a message says that it did not give."""
    retried: Collection[int] = (429, 503)

    def ask(self, path: str, body: Any = None, read: Callable[[Any], Any] = json.load) -> Any:
        """A GET without a body. If `read` raises an `OSError`, the request is tried again."""
        content = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url.rstrip("/") + path, content, headers)
        if self.api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self.api_key}")
        deadline, pause = time.monotonic() + self.timeout, 0.05
        while True:
            try:
                with urllib.request.urlopen(request, timeout=self.timeout) as response:
                    return read(response)
            except urllib.error.HTTPError as error:
                with error:
                    cause = f"{error.code} {error.read(1000).decode(errors='replace')}"
                if error.code not in self.retried:
                    fault = UserError if error.code < 500 else RunError
                    fault = TooLarge if error.code == 413 else fault
                    raise fault(f"{self.url} answered {cause}") from None
            except http.client.InvalidURL as error:
                raise UserError(f"{self.url} is no URL: {error}.") from None
            except (OSError, http.client.HTTPException) as error:
                cause = str(error)
            except (ValueError, LookupError, TypeError) as error:
                raise RunError(
                    f"{self.url} answered {path} in an unknown form: {error!r}"
                ) from None
            if time.monotonic() + pause > deadline:
                raise RunError(f"{self.url} gave no {self.gives} in {self.timeout:g} s: {cause}")
            time.sleep(pause)
            pause = min(2 * pause, 2)

    def score(self, records: Sequence[Any], options: dict[str, Any]) -> list[dict[str, Any]]:
        """The lines that a `jaxrm serve` gives, in requests as large as it takes."""
        if not records:
            return []
        if len(records) <= _RECORDS_AT_ONCE:
            try:
                return self.ask("/score", {"records": records, **options})["results"]
            except TooLarge:
                if len(records) == 1:
                    raise
        half = len(records) // 2
        return self.score(records[:half], options) + self.score(records[half:], options)
