"""Run the HTTP server, which listens while the model loads and serves until it is stopped."""

import concurrent.futures
import contextlib
import gc
import ipaddress
import logging
import resource
import socket

import uvicorn

from jaxrm.errors import UserError
from jaxrm.inference.engine import InferenceEngine
from jaxrm.server.app import Service
from jaxrm.server.config import ServerConfig

logger = logging.getLogger(__name__)

_BACKLOG = 16_384
"""The most connections that wait to be accepted, if the system allows as many. An RL trainer opens
one for each rollout, all at once."""


class Server:
    """Serves a model with uvicorn.

    The constructor binds the port, so that a port in use is reported before any weights load.
    """

    def __init__(self, engine: InferenceEngine, config: ServerConfig) -> None:
        self.service = Service(engine, config)
        _allow_connections(config.max_queue)
        family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        try:
            self._socket = socket.create_server((config.host, config.port), family=family)
        except OSError as error:
            raise UserError(f"Can't listen on {config.host}: {error.strerror}.") from None
        # A reply's headers and body are two writes, and the second must not wait for an ACK.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        host, port = self._socket.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        if not config.api_key and not ipaddress.ip_address(host).is_loopback:
            logger.warning(
                "Anyone who can reach %s can use it. --api-key asks for a key.", self.url
            )
        # uvicorn's own log config would close every handler that the process has.
        self._http = uvicorn.Server(
            uvicorn.Config(
                self.service.app, log_config=None, timeout_keep_alive=75, backlog=_BACKLOG
            )
        )

    def run(self) -> None:
        """Serve until `stop`, SIGTERM or Ctrl-C, and then answer the requests that are open."""
        batcher = self.service.batcher
        logger.info("Listening on %s. Loading the model and compiling its shapes.", self.url)
        with self._socket, concurrent.futures.ThreadPoolExecutor(1, "model") as thread:
            batching = thread.submit(batcher.run, self._when_ready)
            batching.add_done_callback(lambda _: self.stop())
            try:
                self._http.run([self._socket])
            finally:
                batcher.close()
                gc.unfreeze()
            batching.result()

    def _when_ready(self) -> None:
        # A full garbage collection would stop every thread to walk all of JAX and `transformers`.
        gc.freeze()
        logger.info("Ready on %s", self.url)

    def stop(self) -> None:
        """Make `run` stop listening and return. Any thread may call this."""
        self._http.should_exit = True


def _allow_connections(count: int) -> None:
    """Raise the limit of open files, which is usually 1,024, to fit `count` connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + 1024 if hard == resource.RLIM_INFINITY else min(count + 1024, hard)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS has a lower limit than it says.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
