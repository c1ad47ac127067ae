"""Print logs and errors to stderr. Whatever text they quote stays text."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Iterator

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_TRAINING_FLAG = re.compile(r"--(?:data|model)\.(\w+)")

option_names: set[str] = set()
"""The options of the running command, if it has its own and not those of training."""


def respelt(message: str) -> str:
    """Return `message` with training's flags, which advice names, as this command spells them."""

    def own_flag(flag: re.Match[str]) -> str:
        return f"--{flag[1].replace('_', '-')}" if flag[1] in option_names else flag[0]

    return _TRAINING_FLAG.sub(own_flag, message)


def plain(text: str) -> str:
    """Return `text` with the characters that a terminal would act on escaped."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)


def print_error(message: str) -> None:
    print(f"jaxrm: error: {plain(respelt(message))}", file=sys.stderr)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time: while a progress bar shows, it stands in for stderr.
        print(label + plain(respelt(record.getMessage())), file=sys.stderr, flush=True)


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
