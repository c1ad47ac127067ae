"""This script is a worker process for checks, so that one can hang or crash alone.

It does not import jaxrm. It is sent lists of a check's arguments, and replies True, False, or a
string that says what went wrong. Its first reply is True if the checker has loaded.
"""

import contextlib
import dataclasses
import importlib.util
import logging
import math
import os
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any


def verdict(check: Callable[..., Any], arguments: list[Any]) -> bool | str:
    """Call `check`, and return its result, or a string that says why there is none."""
    try:
        result = check(*arguments)
        if result is not None and result in (0, 1):
            return bool(result)
        return f"it returned {result!r:.60}, not True or False"
    except (Exception, SystemExit) as error:
        return f"it raised {type(error).__name__}: {error!s:.200}"


def _from_file(name: str) -> Callable[..., Any]:
    """Load FILE.py:FUNCTION as a module, so that `multiprocessing` finds its functions."""
    file, _, function = name.rpartition(":")
    path = Path(file).absolute()
    sys.path.insert(0, str(path.parent))
    is_taken = path.stem in sys.modules or "." in path.stem
    spec = importlib.util.spec_from_file_location("_checker" if is_taken else path.stem, path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))  # Leaves no __pycache__.
    if not callable(check := getattr(module, function, None)):
        raise LookupError(f"it has no function {function}")
    return check


def _from_math_verify() -> Callable[..., Any]:
    """Return math-verify's comparison, without its time limits, which turn a hang into False."""
    import math_verify
    import sympy

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    # Units are gone already, and the library would take the m of 2m for one.
    usual = math_verify.LatexExtractionConfig().normalization_config
    latex = math_verify.LatexExtractionConfig(
        normalization_config=dataclasses.replace(usual, units=False)
    )

    def parse(formula: str) -> list[Any]:
        return math_verify.parse(f"\\boxed{{{formula}}}", [latex], parsing_timeout=None)

    def leading_zeros(parsed: Any) -> int:
        """Return how many zeros follow the decimal point of the smallest number in a formula."""
        parts = sympy.preorder_traversal(sympy.sympify(parsed, strict=True))
        sizes = [abs(part.evalf()) for part in parts if getattr(part, "is_number", False)]
        small = [size for size in sizes if size.is_Float and 0 < size < 1]
        return math.floor(-sympy.log(min(small), 10)) if small else 0

    def same(truth: str, answer: str) -> bool:
        gold, given = parse(truth), parse(answer)
        if not gold:
            raise ValueError(f"math-verify can't read {truth!r}")
        if not math_verify.verify(gold, given, timeout_seconds=None):
            return False
        # It rounds to six decimals, which makes all tiny numbers equal.
        zeros = [leading_zeros(parsed) for parsed in gold + given if not isinstance(parsed, str)]
        more = max(zeros, default=0) - 2
        return more <= 0 or math_verify.verify(
            gold, given, 6 + more, 15 + more, timeout_seconds=None
        )

    return same


def _end_with_jaxrm() -> None:
    """Kill this process group when standard input closes, as it does even if jaxrm is killed."""
    group = os.getpid()
    if not os.fork():
        os.read(0, 1)
        os.killpg(group, signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def _serve(name: str, connection: Connection) -> None:
    # No child may hold the connection, or this process's death would go unnoticed.
    os.set_inheritable(connection.fileno(), False)
    os.register_at_fork(after_in_child=connection.close)
    _end_with_jaxrm()
    try:
        check = _from_math_verify() if name == "math" else _from_file(name)
    except (Exception, SystemExit) as error:
        connection.send(f"{type(error).__name__}: {error}")
        return
    with contextlib.suppress(EOFError, ConnectionError):
        connection.send(True)
        while True:
            connection.send(verdict(check, connection.recv()))


if __name__ == "__main__":
    _serve(sys.argv[1], Connection(int(sys.argv[2])))
