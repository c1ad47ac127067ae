"""Runs a checking function many times, and outlives its hangs and crashes."""

import concurrent.futures
import contextlib
import copy
import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from jaxrm.errors import UserError
from jaxrm.solving import check_worker

Verdict = bool | str
"""A string says why there is none."""
MOST_WORKERS = 16


class Processes:
    def __init__(self, name: str, timeout: float) -> None:
        self._name, self._timeout = name, timeout
        self._idle: queue.SimpleQueue[subprocess.Popen[str]] = queue.SimpleQueue()
        self._started: list[subprocess.Popen[str]] = []
        self._threads = concurrent.futures.ThreadPoolExecutor(
            min(os.cpu_count() or 1, MOST_WORKERS)
        )
        self._idle.put(self._start())

    def map(self, calls: Sequence[list[Any]]) -> list[Verdict]:
        return list(self._threads.map(self._call, calls))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in list(self._started):
            self._end(worker)

    def _start(self) -> subprocess.Popen[str]:
        command = [sys.executable, "-P", check_worker.__file__, self._name, str(self._timeout)]
        pipe = subprocess.PIPE
        # In a session of its own, it does not print a traceback when the user interrupts jaxrm.
        worker = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, text=True, start_new_session=True
        )
        self._started.append(worker)
        assert worker.stdout
        if (loaded := json.loads(worker.stdout.readline() or '"it crashed"')) is not True:
            self._end(worker)
            raise UserError(f"Can't load --check {self._name}: {loaded}.")
        return worker

    def _end(self, worker: subprocess.Popen[str]) -> None:
        with contextlib.suppress(OSError, ValueError), worker:
            worker.kill()
            self._started.remove(worker)

    def _call(self, arguments: list[Any]) -> Verdict:
        try:
            worker = self._idle.get_nowait()
        except queue.Empty:
            worker = self._start()
        assert worker.stdin and worker.stdout
        start, reply = time.monotonic(), ""
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(arguments), file=worker.stdin, flush=True)
            reply = worker.stdout.readline()
        if reply:
            self._idle.put(worker)
            return json.loads(reply)
        self._end(worker)
        is_late = time.monotonic() - start >= self._timeout
        return _late(self._timeout) if is_late else "its process died"


class Threads:
    """For a function from Python. One that hangs is left behind, since no thread can be killed."""

    def __init__(self, check: Callable[..., Any], timeout: float) -> None:
        self._check, self._timeout = check, timeout

    def map(self, calls: Sequence[list[Any]]) -> list[Verdict]:
        return [self._call(copy.deepcopy(arguments)) for arguments in calls]

    def close(self) -> None:
        pass

    def _call(self, arguments: list[Any]) -> Verdict:
        found = [_late(self._timeout)]

        def call() -> None:
            found.append(check_worker.verdict(self._check, arguments))

        thread = threading.Thread(target=call, daemon=True)
        thread.start()
        thread.join(self._timeout)
        return found[-1]


def _late(timeout: float) -> Verdict:
    return f"it timed out after {timeout:g} s (--check-timeout)"
