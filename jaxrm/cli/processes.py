"""Let a command print and exit cleanly when it is one of several processes."""

import contextlib
import os
import threading
from collections.abc import Iterator

import jax

from jaxrm.errors import UserError

EXIT_SECONDS = 5


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[int]:
    """Send stdout to stderr, since Gloo logs there. Yield the real stdout, for the result."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield stdout
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


@contextlib.contextmanager
def leaving_on_failure() -> Iterator[None]:
    """After a failure, exit within seconds.

    A normal exit waits for the other processes, which may be waiting for this one in a step.
    Process 0 goes last, because JAX aborts the others when it loses its coordinator.
    """
    try:
        yield
    except BaseException as error:
        if jax.distributed.is_initialized():
            seconds = 2 * EXIT_SECONDS if jax.process_index() == 0 else EXIT_SECONDS
            timer = threading.Timer(seconds, os._exit, [_status(error)])
            timer.daemon = True
            timer.start()
        raise


def _status(error: BaseException) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return error.code
    statuses = {UserError: 2, KeyboardInterrupt: 130}
    return next((n for kind, n in statuses.items() if isinstance(error, kind)), 1)
