"""Show a run's progress: a bar on a terminal, and a line now and then in a log file."""

import collections
import contextlib
import datetime
import logging
import statistics
import time
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10


class ProgressDisplay:
    """A run's watcher, which shows its loss, its speed and the time that is left."""

    def __init__(self, bar: Progress) -> None:
        self._bar, self._task = bar, bar.add_task("")
        self._recent: collections.deque[dict[str, Any]] = collections.deque(maxlen=20)
        self._logged_at = float("-inf")
        self._first: tuple[int, float] | None = None

    def __call__(self, line: dict[str, Any], steps: int) -> None:
        if "loss" not in line:
            numbers = (f"{k} {v:.4g}" for k, v in line.items() if isinstance(v, float))
            logger.info("step %d: %s", line["step"], ", ".join(numbers))
            return
        self._recent.append(line)
        # Medians, which a step that compiles does not move.
        rate = statistics.median(recent["tokens_per_second"] for recent in self._recent)
        seconds = statistics.median(recent["seconds"] for recent in self._recent)
        left = datetime.timedelta(seconds=round(seconds * (steps - line["step"])))
        text = (
            f"step {line['step']}/{steps}  loss {line['loss']:.4f} "
            f"(average {line['loss_average'] or 0:.4f})  {rate:,.0f} tokens/s  {left} left"
        )
        self._show(text, line["step"], steps)

    def problems(self, done: int, total: int) -> None:
        """Show the progress of `label` or `search`."""
        self._first = first, since = self._first or (done, time.monotonic())
        text = f"{done:,}/{total:,} problems"
        if first < done < total:
            seconds = (time.monotonic() - since) / (done - first) * (total - done)
            text += f"  {datetime.timedelta(seconds=round(seconds))} left"
        self._show(text, done, total)

    def _show(self, text: str, done: int, total: int) -> None:
        if self._bar.console.is_terminal:
            self._bar.start()
            self._bar.update(self._task, description=text, completed=done, total=total)
        elif done == total or time.monotonic() - self._logged_at > SECONDS_BETWEEN_LINES:
            logger.info("%s", text)
            self._logged_at = time.monotonic()


@contextlib.contextmanager
def progress_display() -> Iterator[ProgressDisplay]:
    columns = BarColumn(bar_width=None), TextColumn("{task.description}")
    bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    try:
        yield ProgressDisplay(bar)
    finally:
        if bar.live.is_started:
            bar.stop()
