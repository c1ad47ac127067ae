"""These pools call a checking function many times, and survive its hangs and crashes."""

import concurrent.futures
import contextlib
import copy
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from jaxrm.errors import UserError
from jaxrm.solving import check_worker

Verdict = bool | str
"""True or False, or a string that says why the check failed."""
MAX_WORKERS = 16


class _Worker:
    """A worker process leads its own process group, which holds all that a checker starts.

    Ctrl-C does not reach the group. Libraries' pools end only the worker at a timeout, or have no
    timeout for one call.
    """

    def __init__(self, name: str) -> None:
        self.connection, child_end = multiprocessing.Pipe()
        with child_end:
            self._process = subprocess.Popen(
                [sys.executable, "-Pu", check_worker.__file__, name, str(child_end.fileno())],
                stdin=subprocess.PIPE,
                stdout=2,  # What a checker prints is no result.
                pass_fds=[child_end.fileno()],
                start_new_session=True,
            )

    def end(self) -> None:
        if self._process.returncode is None:
            with self._process, contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)


class ProcessPool:
    """This runs the checker `name` in worker processes, and replaces any that hang or die."""

    def __init__(self, name: str, timeout: float) -> None:
        self._name, self._timeout = name, timeout
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        self._running: set[_Worker] = set()
        self._threads = concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_WORKERS))
        self._idle.put(self._start())

    def map(self, calls: Sequence[list[Any]]) -> list[Verdict]:
        return list(self._threads.map(self._call, calls))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in list(self._running):
            self._end(worker)

    def _start(self) -> _Worker:
        worker = _Worker(self._name)
        self._running.add(worker)
        try:
            loaded = worker.connection.recv()
        except EOFError:
            loaded = "it crashed"
        if loaded is not True:
            self._end(worker)
            raise UserError(f"Can't load --check {self._name}: {loaded}.")
        return worker

    def _end(self, worker: _Worker) -> None:
        worker.end()
        self._running.discard(worker)

    def _call(self, arguments: list[Any]) -> Verdict:
        try:
            worker = self._idle.get_nowait()
        except queue.Empty:
            worker = self._start()
        try:
            worker.connection.send(arguments)
            if worker.connection.poll(self._timeout):
                verdict = worker.connection.recv()
                self._idle.put(worker)
                return verdict
            failure = _timeout_message(self._timeout)
        except (EOFError, ConnectionError):
            failure = "its process died"
        self._end(worker)
        return failure


class ThreadRunner:
    """This runs a Python function in a thread, which is left behind if it hangs."""

    def __init__(self, check: Callable[..., Any], timeout: float) -> None:
        self._check, self._timeout = check, timeout

    def map(self, calls: Sequence[list[Any]]) -> list[Verdict]:
        return [self._call(copy.deepcopy(arguments)) for arguments in calls]

    def close(self) -> None:
        pass

    def _call(self, arguments: list[Any]) -> Verdict:
        verdicts = [_timeout_message(self._timeout)]

        def call() -> None:
            verdicts.append(check_worker.verdict(self._check, arguments))

        thread = threading.Thread(target=call, daemon=True)
        thread.start()
        thread.join(self._timeout)
        return verdicts[-1]


def _timeout_message(timeout: float) -> Verdict:
    return f"it timed out after {timeout:g} s (--check-timeout)"
