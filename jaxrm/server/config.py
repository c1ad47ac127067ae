"""This module holds the server's options: its address, its limits and how it forms batches."""

import dataclasses
from typing import Annotated, Literal

from pydantic import Field

from jaxrm.errors import UserError
from jaxrm.inference.lines import Reduce
from jaxrm.sections import Count, checked


class HttpError(Exception):
    """Ends one request with an HTTP status and a message, and affects no other request."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """Holds the flags of `jaxrm serve`, apart from those that say how the model is loaded."""

    host: str = "127.0.0.1"
    """The address to listen on. 0.0.0.0 lets other machines in."""
    port: Annotated[int, Field(ge=0, le=65_535)] = 8000
    """The port to listen on. 0 takes a free one, which the log names."""
    api_key: str = ""
    """Ask for `Authorization: Bearer KEY` on all routes but /health. By default $JAXRM_API_KEY."""
    max_request_bytes: Count = 4_000_000
    """The most bytes in a body, and the most characters in its texts with their prompts. A larger
    request gets status 413."""
    max_texts: Count = 1024
    """The most texts in a request, and the most steps or messages in a text. A larger request gets
    status 413."""
    max_queue: Count = 65_536
    """The most requests that are open at once. Further ones get status 429."""
    max_queue_bytes: Count = 1_000_000_000
    """The most bytes that open requests hold in bodies and tokens. Further ones get status 429."""
    wait_ms: Annotated[float, Field(ge=0, le=60_000)] = 0.0
    """The milliseconds for which a request to an idle server waits for others to batch with."""
    row_tokens: Count | None = None
    """The least length of a device's longest packed row. A group of responses that does not fit
    one row computes its prompt again in the next. By default 3,072, or for a judge 8,192 more than
    --max-length."""
    reduce: Reduce | None = None
    """How step scores become one score, unless a request chooses. By default `min` for a process
    reward model."""
    pooling_task: Literal["token_classify", "classify", "auto"] = "token_classify"
    """What /pooling does without a `task`. `auto` is vLLM's rule: `classify`, unless the model is
    a token classifier."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(ServerConfig):
            try:
                checked(ServerConfig, field.name, getattr(self, field.name))
            except ValueError as error:
                raise UserError(f"--{field.name.replace('_', '-')} {error}.") from None
        if self.max_queue_bytes < self.max_request_bytes:
            raise UserError("--max-queue-bytes must be at least --max-request-bytes.")
