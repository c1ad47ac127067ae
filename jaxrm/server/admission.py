"""Admit or reject a request, by its API key, the size of its body and the room in the queue."""

import asyncio
import contextlib
import hmac
import sys
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

from fastapi import Request

from jaxrm.server.config import HttpError, ServerConfig
from jaxrm.server.metrics import Metrics

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BODY_SECONDS = 60
"""The timeout for a body, so that a stalled client can't stay in the queue or delay a shutdown."""
_MAX_DISCARDED_BYTES = 64_000_000

T = TypeVar("T")
Reserve = Callable[[int], None]
"""A function that counts more bytes against the queue's limit, until the request is answered."""


class Admission:
    """Enforces the API key, and the limits on open requests and their bytes.

    Only the event loop's thread uses it, so it needs no lock.
    """

    def __init__(self, config: ServerConfig, metrics: Metrics) -> None:
        self._config = config
        self._open_requests = 0
        self._open_bytes = 0
        metrics.open_requests.set_function(lambda: self._open_requests)
        metrics.open_bytes.set_function(lambda: self._open_bytes)

    def check_key(self, request: Request) -> None:
        """Raise a 401 error if the server has an API key and the request lacks it."""
        expected = self._config.api_key.encode()
        if not expected:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode("latin-1"), expected):
            raise HttpError(401, "This server needs the header `Authorization: Bearer KEY`.")

    @contextlib.contextmanager
    def admit(self) -> Iterator[Reserve]:
        """Count a request as open inside the block, or raise a 429 error if the queue is full."""
        reserved = 0

        def reserve(size: int) -> None:
            nonlocal reserved
            # A request that is alone always fits, or no retry could ever succeed.
            is_alone = self._open_bytes == reserved
            if not is_alone and self._open_bytes + size > self._config.max_queue_bytes:
                raise HttpError(429, "The queue holds as many bytes as it may. Try again shortly.")
            reserved += size
            self._open_bytes += size

        if self._open_requests >= self._config.max_queue:
            raise HttpError(429, f"{self._open_requests:,} requests are open. Try again shortly.")
        self._open_requests += 1
        try:
            yield reserve
        finally:
            self._open_requests -= 1
            self._open_bytes -= reserved

    async def read_body(self, request: Request, reserve: Reserve) -> bytearray:
        """Return a request's body, uncompressed, and reserve its bytes as they arrive."""
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise HttpError(415, "The body should be JSON. This server takes no images or files.")
        limit = self._config.max_request_bytes
        too_large = HttpError(413, f"The body is larger than the limit of {limit:,} bytes.")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while (chunk := await _next_chunk(request)) is not None:
                    if len(body) + len(chunk) > limit:
                        raise too_large
                    reserve(len(chunk))
                    body += chunk
        except TimeoutError:
            raise HttpError(408, f"The body did not arrive in {BODY_SECONDS} seconds.") from None
        if request.headers.get("content-encoding", "").lower() != "zstd":
            return body
        try:  # TypeSafe's SDK compresses a body wherever Python can.
            body = bytearray(zstd.ZstdDecompressor().decompress(body, limit + 1))
        except zstd.ZstdError as error:
            raise HttpError(400, f"The body is not in zstd's format: {error}.") from None
        if len(body) > limit:
            raise too_large
        reserve(len(body))
        return body


async def while_connected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Return the result of `work`, or cancel it if the client disconnects first.

    The request's body must have been read, so that its next message can only be a disconnect.
    """
    task = asyncio.ensure_future(work)
    disconnect = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((task, disconnect), return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise HttpError(499, "The client closed the connection.")
        return task.result()
    finally:
        task.cancel()
        disconnect.cancel()


async def discard_body(request: Request) -> None:
    """Read and drop the rest of a rejected request's body, for up to a second.

    Most clients read no reply until they have sent the whole body, so they would otherwise see a
    broken pipe instead of the error.
    """
    remaining = _MAX_DISCARDED_BYTES
    if "expect" in request.headers or int(request.headers.get("content-length", 0)) > remaining:
        return
    with contextlib.suppress(TimeoutError, HttpError):
        async with asyncio.timeout(1):
            while remaining > 0:
                chunk = await _next_chunk(request)
                if chunk is None:
                    return
                remaining -= len(chunk)


async def _next_chunk(request: Request) -> bytes | None:
    """Return the next chunk of a request's body, or None at its end.

    Unlike `Request.stream`, this can go on reading after an error has interrupted it.
    """
    if getattr(request.state, "body_ended", False):
        return None
    message = await request.receive()
    request.state.body_ended = not message.get("more_body", False)
    if message["type"] == "http.disconnect":
        raise HttpError(400, "The connection closed before the body ended.")
    return message.get("body", b"")
