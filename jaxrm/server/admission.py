"""Let a request in, or turn it away: the key, the size of its body, and room in the queue."""

import asyncio
import contextlib
import hmac
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

from fastapi import Request

from jaxrm.server.config import Refusal, ServerConfig
from jaxrm.server.monitor import Monitor

BODY_SECONDS = 60
"""A client that stalls must not keep its place, or hold up a shutdown, for ever."""
_DISCARDED_BYTES = 64_000_000

T = TypeVar("T")
Hold = Callable[[int], None]
"""Counts so many more bytes against the queue, until the request is answered."""


class Admission:
    """It lives in the event loop's thread, so it needs no lock."""

    def __init__(self, config: ServerConfig, monitor: Monitor) -> None:
        self._config, self._requests, self._bytes = config, 0, 0
        monitor.open_requests.set_function(lambda: self._requests)
        monitor.open_bytes.set_function(lambda: self._bytes)

    def check_key(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        wanted = self._config.api_key.encode()
        is_right = scheme.lower() == "bearer" and hmac.compare_digest(key.encode("latin-1"), wanted)
        if wanted and not is_right:
            raise Refusal(401, "This server needs the header `Authorization: Bearer KEY`.")

    @contextlib.contextmanager
    def place(self) -> Iterator[Hold]:
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            # A request that is alone always fits, or no retry could ever succeed.
            if self._bytes > held and self._bytes + size > self._config.max_queue_bytes:
                raise Refusal(429, "The queue holds as many bytes as it may. Try again shortly.")
            held += size
            self._bytes += size

        if self._requests >= self._config.max_queue:
            raise Refusal(429, f"{self._requests:,} requests are open. Try again shortly.")
        self._requests += 1
        try:
            yield hold
        finally:
            self._requests -= 1
            self._bytes -= held

    async def body(self, request: Request, hold: Hold) -> bytearray:
        limit, body = self._config.max_request_bytes, bytearray()
        too_large = Refusal(413, f"The body is larger than the limit of {limit:,} bytes.")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while (chunk := await _next_chunk(request)) is not None:
                    if len(body) + len(chunk) > limit:
                        raise too_large
                    hold(len(chunk))
                    body += chunk
        except TimeoutError:
            raise Refusal(408, f"The body did not arrive in {BODY_SECONDS} seconds.") from None
        return body


async def while_connected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Cancels the work if the client leaves first. The body must have been read."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise Refusal(499, "The client closed the connection.")
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


async def discard_body(request: Request) -> None:
    """Most clients read no reply until they have sent all, and would see a broken pipe instead."""
    left = _DISCARDED_BYTES
    if "expect" in request.headers or int(request.headers.get("content-length", 0)) > left:
        return
    with contextlib.suppress(TimeoutError, Refusal):
        async with asyncio.timeout(1):
            while left > 0 and (chunk := await _next_chunk(request)) is not None:
                left -= len(chunk)


async def _next_chunk(request: Request) -> bytes | None:
    """Unlike `Request.stream`, this can be taken up again after a refusal."""
    if getattr(request.state, "body_ended", False):
        return None
    message = await request.receive()
    request.state.body_ended = not message.get("more_body", False)
    if message["type"] == "http.disconnect":
        raise Refusal(400, "The connection closed before the body ended.")
    return message.get("body", b"")
