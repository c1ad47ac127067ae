"""Turn SIGTERM and Ctrl-C into a request that the loop honours at the end of a step."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from jaxrm.errors import RunError


@dataclasses.dataclass
class StopRequest:
    """This holds the number of the signal that asked for a stop, or 0."""

    signal: int = 0


_process_request = StopRequest()
"""SIGTERM is meant for the whole process, while Ctrl-C stops only what is running."""


def refuse_after_sigterm() -> None:
    """Raise a `RunError` if this process has received SIGTERM during an earlier run."""
    if _process_request.signal:
        raise RunError(
            "This process has been asked to end, by SIGTERM, so it starts no further run. Start "
            "the program again: its runs then resume."
        )


@contextlib.contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Catch SIGTERM and Ctrl-C inside the block, and note them in the request that it yields.

    A second Ctrl-C interrupts at once. Only the main thread can receive signals.
    """
    request = StopRequest()

    def handle(number: int, frame: FrameType | None) -> None:
        if request.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal = number
        if number == signal.SIGTERM:
            _process_request.signal = number

    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if is_main else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
