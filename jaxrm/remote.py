"""Send HTTP requests to a server, and retry them while it is busy or down.

`jaxrm.rewards` uses this module, so it imports only the standard library.
"""

import dataclasses
import http.client
import json
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from jaxrm.errors import RunError, UserError

_MAX_RECORDS_PER_REQUEST = 256


def is_url(name: object) -> bool:
    return str(name).lower().startswith(("http://", "https://"))


class Refused(UserError):
    """Reports that the server rejected a request, with the 4xx code in `status`."""

    status = 400


class ServerFault(RunError):
    """Reports a 5xx status or a malformed reply, which a retry would not mend."""


class Reply:
    """Reads the body of a response, as JSON or as server-sent events.

    Reading fails once `timeout` seconds have passed since `note_progress` was last called, even if
    the server still sends bytes to keep the connection alive.
    """

    def __init__(self, timeout: float, cancelled: threading.Event) -> None:
        self._timeout = timeout
        self._cancelled = cancelled
        self.response: Any = None
        self.note_progress()

    def note_progress(self) -> None:
        """Start the timeout again."""
        self.deadline = time.monotonic() + self._timeout

    @property
    def is_stream(self) -> bool:
        return self.response.headers.get_content_type() == "text/event-stream"

    def json(self) -> Any:
        """Return the whole body, parsed as JSON."""
        content = b"".join(self._chunks())
        if self.response.length:  # The bytes that Content-Length promised and that did not come.
            raise http.client.IncompleteRead(content, self.response.length)
        return json.loads(content)

    def events(self) -> Iterator[Any]:
        """Yield the JSON of each server-sent event, until OpenAI's `[DONE]`."""
        rest = b""
        for chunk in self._chunks():
            *lines, rest = (rest + chunk).split(b"\n")
            for line in lines:
                field, _, data = line.strip().partition(b":")
                if field == b"data" and data.strip() == b"[DONE]":
                    return
                if field == b"data" and data.lstrip().startswith(b"{"):
                    yield json.loads(data)

    def _chunks(self) -> Iterator[bytes]:
        while chunk := self.response.read1():
            yield chunk
            if time.monotonic() > self.deadline or self._cancelled.is_set():
                raise TimeoutError("it kept the connection open, and made no progress")


@dataclasses.dataclass(frozen=True)
class HttpClient:
    """Sends JSON requests to one server, and retries them with exponential backoff."""

    url: str
    api_key: str
    timeout: float
    """The seconds for which a request is retried, and for which an attempt may make no progress."""
    gives: str
    """What an error message calls the result that did not come, such as "reward"."""
    retried: Collection[int] = (429, 503)
    """The HTTP statuses after which a request is retried."""

    def ask(
        self,
        path: str,
        body: Any = None,
        read: Callable[[Reply], Any] = Reply.json,
        cancelled: threading.Event | None = None,
    ) -> Any:
        """Send a request, and return what `read` makes of the reply.

        Args:
            path: The route, which is appended to the server's URL.
            body: The JSON to POST. Without it the request is a GET.
            read: A function of the reply. If it raises an `OSError`, the request is retried.
            cancelled: An event that another thread may set, to stop the reading and the retries.
        """
        content = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url.rstrip("/") + path, content, headers)
        if self.api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self.api_key}")
        cancelled = cancelled or threading.Event()
        deadline = None
        pause = 0.05
        while True:
            reply = Reply(self.timeout, cancelled)
            try:
                return self._attempt(request, reply, read)
            except http.client.InvalidURL as error:
                raise UserError(f"{self.url} is no URL: {error}.") from None
            except (OSError, http.client.HTTPException) as error:
                cause = str(error)
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                message = f"{self.url} answered {path} in an unknown form: {error!r}"
                raise ServerFault(message) from None
            # The first attempt sets the deadline, or a reply that always breaks off after some
            # progress would be retried for ever.
            deadline = deadline or reply.deadline
            if time.monotonic() + pause > deadline or cancelled.wait(pause):
                raise RunError(f"{self.url} gave no {self.gives} in {self.timeout:g} s: {cause}")
            pause = min(2 * pause, 2)

    def _attempt(
        self, request: urllib.request.Request, reply: Reply, read: Callable[[Reply], Any]
    ) -> Any:
        try:
            with urllib.request.urlopen(request, timeout=self.timeout) as reply.response:
                return read(reply)
        except urllib.error.HTTPError as error:
            with error:
                raise self.fault(error.code, error.read(1000).decode(errors="replace")) from None

    def fault(self, status: int, message: str) -> Exception:
        """Return the exception for an error status, from a response or from inside a stream."""
        if status in self.retried:
            return ConnectionError(f"{status} {message}")
        if status >= 500:
            return ServerFault(f"{self.url} answered {status} {message}")
        refusal = Refused(f"{self.url} answered {status} {message}")
        refusal.status = status
        return refusal

    def score(self, records: Sequence[Any], options: dict[str, Any]) -> list[dict[str, Any]]:
        """Return each record's result from a `jaxrm serve`, halving a request that is too large."""
        if not records:
            return []
        if len(records) <= _MAX_RECORDS_PER_REQUEST:
            try:
                return self.ask("/score", {"records": records, **options})["results"]
            except Refused as refusal:
                if refusal.status != http.HTTPStatus.REQUEST_ENTITY_TOO_LARGE or len(records) == 1:
                    raise
        half = len(records) // 2
        return self.score(records[:half], options) + self.score(records[half:], options)
