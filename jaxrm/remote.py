"""Ask a server over HTTP, and ask again while it is busy or away. This imports nothing heavy."""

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

_RECORDS_AT_ONCE = 256


def is_url(name: object) -> bool:
    return str(name).lower().startswith(("http://", "https://"))


class Refused(UserError):
    """The server found fault with the request."""

    status = 400


class ServerFault(RunError):
    """The server answered, with a fault of its own that asking again won't mend."""


class Reply:
    """A body that fails after `timeout` seconds without progress, whatever else still arrives."""

    def __init__(self, timeout: float, cancelled: threading.Event) -> None:
        self._timeout, self._cancelled = timeout, cancelled
        self.response: Any = None
        self.note_progress()

    def note_progress(self) -> None:
        self.deadline = time.monotonic() + self._timeout

    @property
    def is_stream(self) -> bool:
        return self.response.headers.get_content_type() == "text/event-stream"

    def json(self) -> Any:
        content = b"".join(self._chunks())
        if self.response.length:
            raise http.client.IncompleteRead(content, self.response.length)
        return json.loads(content)

    def events(self) -> Iterator[Any]:
        """The data of server-sent events, up to OpenAI's mark of their end."""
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
class Remote:
    url: str
    api_key: str
    timeout: float
    """Seconds for which a request is tried again, and for which a try may make no progress."""
    gives: str
    """What a message says that it did not give."""
    retried: Collection[int] = (429, 503)

    def ask(
        self,
        path: str,
        body: Any = None,
        read: Callable[[Reply], Any] = Reply.json,
        cancelled: threading.Event | None = None,
    ) -> Any:
        """A GET without a body. If `read` raises an `OSError`, the request is tried again."""
        content = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url.rstrip("/") + path, content, headers)
        if self.api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self.api_key}")
        cancelled, deadline, pause = cancelled or threading.Event(), None, 0.05
        while True:
            reply = Reply(self.timeout, cancelled)
            try:
                return self._try(request, reply, read)
            except http.client.InvalidURL as error:
                raise UserError(f"{self.url} is no URL: {error}.") from None
            except (OSError, http.client.HTTPException) as error:
                cause = str(error)
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                message = f"{self.url} answered {path} in an unknown form: {error!r}"
                raise ServerFault(message) from None
            # Later tries don't put it off, or a reply that always breaks would be tried for ever.
            deadline = deadline or reply.deadline
            if time.monotonic() + pause > deadline or cancelled.wait(pause):
                raise RunError(f"{self.url} gave no {self.gives} in {self.timeout:g} s: {cause}")
            pause = min(2 * pause, 2)

    def _try(
        self, request: urllib.request.Request, reply: Reply, read: Callable[[Reply], Any]
    ) -> Any:
        try:
            with urllib.request.urlopen(request, timeout=self.timeout) as reply.response:
                return read(reply)
        except urllib.error.HTTPError as error:
            with error:
                raise self.fault(error.code, error.read(1000).decode(errors="replace")) from None

    def fault(self, status: int, message: str) -> Exception:
        """What to raise for a status, which may also have come within a stream."""
        if status in self.retried:
            return ConnectionError(f"{status} {message}")
        if status >= 500:
            return ServerFault(f"{self.url} answered {status} {message}")
        refusal = Refused(f"{self.url} answered {status} {message}")
        refusal.status = status
        return refusal

    def score(self, records: Sequence[Any], options: dict[str, Any]) -> list[dict[str, Any]]:
        """The lines that a `jaxrm serve` gives, in requests as large as it takes."""
        if not records:
            return []
        if len(records) <= _RECORDS_AT_ONCE:
            try:
                return self.ask("/score", {"records": records, **options})["results"]
            except Refused as refusal:
                if refusal.status != http.HTTPStatus.REQUEST_ENTITY_TOO_LARGE or len(records) == 1:
                    raise
        half = len(records) // 2
        return self.score(records[:half], options) + self.score(records[half:], options)
