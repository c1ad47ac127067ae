"""A process that checks, and that can hang or crash alone. Run as a script; it needs no jaxrm.

It is sent lists of a check's arguments. It replies True, False, or a string that says what went
wrong. Its first reply is True if the checker has loaded.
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
    try:
        result = check(*arguments)
        if result is not None and result in (0, 1):
            return bool(result)
        return f"it returned {result!r:.60}, not True or False"
    except (Exception, SystemExit) as error:
        return f"it raised {type(error).__name__}: {error!s:.200}"


def _from_file(name: str) -> Callable[..., Any]:
    """The file becomes a module that can be imported, so `multiprocessing` finds its functions."""
    file, _, function = name.rpartition(":")
    path = Path(file).absolute()
    sys.path.insert(0, str(path.parent))
    is_taken = path.stem in sys.modules or "." in path.stem
    spec = importlib.util.spec_from_file_location("_checker" if is_taken else path.stem, path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))  # Leaves no __pycache__.
    if not callable(found := getattr(module, function, None)):
        raise LookupError(f"it has no function {function}")
    return found


def _from_math_verify() -> Callable[..., Any]:
    """The library's own time limits are off, since they would turn a hang into False."""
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
        """Of the smallest number in it."""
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
        zeros = [leading_zeros(found) for found in gold + given if not isinstance(found, str)]
        more = max(zeros, default=0) - 2
        return more <= 0 or math_verify.verify(
            gold, given, 6 + more, 15 + more, timeout_seconds=None
        )

    return same


def _end_with_jaxrm() -> None:
    """Standard input closes when jaxrm ends, even if it is killed. The whole group then goes."""
    group = os.getpid()
    if not os.fork():
        os.read(0, 1)
        os.killpg(group, signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def _serve(name: str, jaxrm: Connection) -> None:
    # No child may hold the connection, or this process's death would go unnoticed.
    os.set_inheritable(jaxrm.fileno(), False)
    os.register_at_fork(after_in_child=jaxrm.close)
    _end_with_jaxrm()
    try:
        check = _from_math_verify() if name == "math" else _from_file(name)
    except (Exception, SystemExit) as error:
        jaxrm.send(f"{type(error).__name__}: {error}")
        return
    with contextlib.suppress(EOFError, ConnectionError):
        jaxrm.send(True)
        while True:
            jaxrm.send(verdict(check, jaxrm.recv()))


if __name__ == "__main__":
    _serve(sys.argv[1], Connection(int(sys.argv[2])))
