"""Listen, load the model meanwhile, and serve until told to stop."""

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
"""An RL trainer opens a connection for each rollout, all at once. The system may allow fewer."""


class Server:
    """Making one takes the port, so that a taken one is reported before any weights load."""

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
        """Until `stop`, SIGTERM or Ctrl-C, and then until every accepted request is answered."""
        batcher = self.service.batcher
        logger.info("Listening on %s. Loading the model and compiling its shapes.", self.url)
        with self._socket, concurrent.futures.ThreadPoolExecutor(1, "model") as thread:
            working = thread.submit(batcher.run, self._when_ready)
            working.add_done_callback(lambda _: self.stop())
            try:
                self._http.run([self._socket])
            finally:
                batcher.close()
                gc.unfreeze()
            working.result()

    def _when_ready(self) -> None:
        # A full collection would walk all of JAX and `transformers`, and stop every thread for it.
        gc.freeze()
        logger.info("Ready on %s", self.url)

    def stop(self) -> None:
        self._http.should_exit = True


def _allow_connections(count: int) -> None:
    """Each is an open file, and a shell usually allows 1,024 of those."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + 1024 if hard == resource.RLIM_INFINITY else min(count + 1024, hard)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS has a lower limit than it says.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
