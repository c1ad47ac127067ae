"""Run jobs in threads on the host, a bounded way ahead of the caller that takes their results."""

import collections
from collections.abc import Callable, Generator, Iterable
from concurrent import futures
from typing import TypeVar

T = TypeVar("T")


def run_ahead(
    jobs: Iterable[tuple[Callable[[], T], int]], threads: int, most_bytes: int
) -> Generator[T, None, None]:
    """Yield the results in order. Each job comes with the bytes that it holds.

    At most two jobs for each thread, and `most_bytes`, are held at once. A larger job runs alone.
    Closing the generator waits for the jobs that have started, and drops the others.
    """
    pending: collections.deque[tuple[futures.Future[T], int]] = collections.deque()
    pool = futures.ThreadPoolExecutor(threads, thread_name_prefix="weights")
    try:
        for job, size in jobs:
            while pending and (
                len(pending) >= 2 * threads or size + sum(held for _, held in pending) > most_bytes
            ):
                yield pending.popleft()[0].result()
            pending.append((pool.submit(job), size))
        while pending:
            yield pending.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)
