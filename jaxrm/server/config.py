"""Where the server listens, and how much it takes on."""

import dataclasses
from typing import Literal

from jaxrm.errors import UserError
from jaxrm.inference.lines import Reduce


class Refusal(Exception):
    """A request that gets this HTTP status and one message, and harms no other."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerConfig:
    host: str = "127.0.0.1"
    """The address to listen on. 0.0.0.0 lets other machines in."""
    port: int = 8000
    """0 takes a free one, which the log names."""
    api_key: str = ""
    """Ask for `Authorization: Bearer KEY` on all routes but /health. By default $JAXRM_API_KEY."""
    max_request_bytes: int = 4_000_000
    """The largest body, and the most characters in its texts with their prompts. Past it: 413."""
    max_texts: int = 1024
    """The most texts in a request, and the most steps or messages in a text. Past it: 413."""
    max_queue: int = 65_536
    """The most requests that are open at once. Past it: 429."""
    max_queue_bytes: int = 1_000_000_000
    """The most that open requests may hold, in bodies and tokens. Past it: 429."""
    wait_ms: float = 0.0
    """How long a request to an idle server waits for others to share its batch."""
    row_tokens: int = 3072
    """The least tokens in a device's longest row. A group too large for that repeats its prompt."""
    reduce: Reduce | None = None
    """How step scores become one, unless a request says. By default `min` for a process model."""
    pooling_task: Literal["token_classify", "classify", "auto"] = "token_classify"
    """What /pooling does without a `task`. `auto` is vLLM's rule: `classify`, unless the model is
    a token classifier."""

    def __post_init__(self) -> None:
        for name in ("max_request_bytes", "max_texts", "max_queue", "row_tokens"):
            if (value := getattr(self, name)) < 1:
                raise UserError(f"--{name.replace('_', '-')} must be at least 1, not {value}.")
        if self.max_queue_bytes < self.max_request_bytes:
            raise UserError("--max-queue-bytes must be at least --max-request-bytes.")
        if not 0 <= self.wait_ms <= 60_000:
            raise UserError(f"--wait-ms must be from 0 to 60000, not {self.wait_ms}.")
        if not 0 <= self.port < 2**16:
            raise UserError(f"--port must be from 0 to 65535, not {self.port}.")
