"""Compile programs in the background, while the calling thread does something else."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures

import jax

from jaxrm.errors import UserError

THREADS_VARIABLE = "JAXRM_COMPILE_THREADS"
MOST_THREADS = 3
"""A limit that is enough for a step's shapes. Ten threads compiling at once have hung on a GPU."""


class BackgroundCompiler:
    """This compiles lowered programs, which later calls of their jitted functions then reuse.

    One thread at a time takes the next program, so tracing is serial and every process starts its
    programs in the same order. Only XLA's part, which needs no GIL, runs in parallel. No program is
    run.
    """

    def __init__(self) -> None:
        self._count = _thread_count()
        self._threads = futures.ThreadPoolExecutor(self._count or 1, thread_name_prefix="compile")
        self._programs: Iterator[jax.stages.Lowered] = iter(())
        self._tracing = threading.Lock()
        self._workers: list[futures.Future] = []

    def start(self, programs: Iterable[jax.stages.Lowered]) -> None:
        """Begin on `programs`, in the place of any earlier ones that are still waiting.

        Pass a generator, so that they are traced in the background too.
        """
        self._programs = iter(programs)
        self._workers += [self._threads.submit(self._work) for _ in range(self._count)]

    def wait(self, give_up: Callable[[], object] = bool) -> None:
        """Return when all are compiled, or soon after `give_up()` is true. Raise any errors."""
        while not give_up():
            done, running = futures.wait(self._workers, 0.1, futures.FIRST_EXCEPTION)
            for worker in done:
                worker.result()
            if not running and not self._compile_next():  # Without threads, the caller compiles.
                return

    def close(self) -> None:
        """Start no further program. One that is being compiled can't be interrupted."""
        self._programs = iter(())
        self._threads.shutdown(wait=False)

    def _work(self) -> None:
        while self._compile_next():
            pass

    def _compile_next(self) -> bool:
        """Compile the next program, and return whether there was one."""
        with self._tracing:
            program = next(self._programs, None)
        if program is not None:
            program.compile()
        return program is not None


def _thread_count() -> int:
    setting = os.environ.get(THREADS_VARIABLE, "")
    if setting and not setting.isdecimal():
        raise UserError(f"{THREADS_VARIABLE} must be a whole number, not {setting!r}.")
    if setting:
        return int(setting)
    # The CPU's compiler uses every core itself, and two compiles at once take longer than in turn.
    return 1 if jax.default_backend() == "cpu" else min(os.cpu_count() or 1, MOST_THREADS)
