"""Print logs and errors to stderr. Whatever text they quote stays text."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Iterator

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    """Return `text` with the characters that a terminal would act on escaped."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)


def print_error(message: str) -> None:
    print(f"jaxrm: error: {plain(message)}", file=sys.stderr)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time: while a progress bar shows, it stands in for stderr.
        print(label + plain(record.getMessage()), file=sys.stderr, flush=True)


@contextlib.contextmanager
def logging_to_stderr() -> Iterator[None]:
    # Without torch, transformers announces that it has no models. jaxrm needs none of them.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logger, handler = logging.getLogger("jaxrm"), _Handler()
    before = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]
