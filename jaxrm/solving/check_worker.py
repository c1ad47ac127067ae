"""A process that checks, and that can hang or crash alone. Run as a script; it needs no jaxrm.

Each line of its input is a JSON list of a check's arguments. Each line of its output is true,
false, or a string that says what went wrong. The first is true if the checker has loaded.
"""

import faulthandler
import json
import logging
import os
import runpy
import sys
from collections.abc import Callable
from typing import Any


def verdict(check: Callable[..., Any], arguments: list[Any]) -> bool | str:
    try:
        result = check(*arguments)
        if result is not None and result in (0, 1):
            return bool(result)
        return f"it returned {result!r:.60}, not True or False"
    except (Exception, SystemExit) as error:
        return f"it raised {type(error).__name__}: {error!s:.200}"


def _load(name: str) -> Callable[..., Any]:
    if name != "math":
        file, _, function = name.rpartition(":")
        sys.path.insert(0, os.path.dirname(os.path.abspath(file)))
        if not callable(found := runpy.run_path(file).get(function)):
            raise LookupError(f"it has no function {function}")
        return found
    import math_verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)

    def same(truth: str, answer: str) -> bool:
        # The library's own time limits would turn a hang into False.
        boxes = (f"\\boxed{{{text.strip('$')}}}" for text in (truth, answer))
        gold, given = (math_verify.parse(box, parsing_timeout=None) for box in boxes)
        if not gold:
            raise ValueError(f"math-verify can't read {truth!r}")
        return math_verify.verify(gold, given, timeout_seconds=None)

    return same


def _serve(name: str, timeout: float) -> None:
    replies, nowhere = os.fdopen(os.dup(1), "w", buffering=1), os.open(os.devnull, os.O_RDWR)
    requests = os.fdopen(os.dup(0))
    os.dup2(2, 1)  # A checker may print, or read.
    os.dup2(nowhere, 0)
    try:
        check = _load(name)
    except (Exception, SystemExit) as error:
        print(json.dumps(f"{type(error).__name__}: {error}"), file=replies)
        return
    print("true", file=replies)
    for line in requests:
        # This watchdog needs no GIL, and ends a hang even if jaxrm itself has been killed.
        faulthandler.dump_traceback_later(timeout, exit=True, file=nowhere)
        print(json.dumps(verdict(check, json.loads(line))), file=replies)
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    _serve(sys.argv[1], float(sys.argv[2]))
