"""Read a program that was compiled for a GPU: its collectives, and what runs beside each.

The compiler's text lists instructions in the order in which they start. It shows no time.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from typing import Literal

Place = Literal["forward", "backward", "outside"]
"""In the loop of a pass over the layers, or outside every loop."""

_KINDS = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute")
_PRODUCT_CALLS = re.compile(r'custom_call_target="[^"]*(cublas|fmha|triton|mosaic)')
_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.\-]+) [^\n]*\{\n(.*?)^\}", re.DOTALL | re.MULTILINE)
_INSTRUCTION = re.compile(
    r"^\s*(?:ROOT )?%?([\w.\-]+) = (.*?) ([a-z][a-z\-]*)\((.*)$", re.MULTILINE
)
_CALLED = re.compile(r"\b(?:calls|body|to_apply|\w+_computations?)=(\{[^}]*\}|%?[\w.\-]+)")


@dataclasses.dataclass(frozen=True)
class Collective:
    kind: str
    place: Place
    bytes: int
    """Of its result, on one device."""
    runs: int
    """How often it runs in a micro-batch."""
    overlapped: bool
    """Whether a matrix product starts between its start and its end."""


@dataclasses.dataclass(frozen=True)
class _Instruction:
    name: str
    shape: str
    operation: str
    rest: str

    @property
    def first_operand(self) -> str:
        return re.findall(r"%([\w.\-]+)", self.rest)[0]

    @property
    def called(self) -> list[str]:
        return re.findall(r"[\w.\-]+", " ".join(_CALLED.findall(self.rest)))


def collectives(text: str) -> list[Collective]:
    """Those of `compiled.as_text()`, in the order in which they end."""
    found = _COMPUTATION.findall(text)
    bodies = {name: [_Instruction(*i) for i in _INSTRUCTION.findall(b)] for _, name, b in found}

    @functools.cache
    def multiplies(one: _Instruction) -> bool:
        if one.operation == "dot" or _PRODUCT_CALLS.search(one.rest):
            return True
        return any(multiplies(inner) for name in one.called for inner in bodies[name])

    def kind_of(one: _Instruction) -> str | None:
        if one.operation == "async-start":  # It wraps what it starts.
            return next(filter(None, map(kind_of, bodies[one.called[0]])), None)
        kind = one.operation.removesuffix("-start")
        return kind if kind in _KINDS else None

    def walk(name: str, place: Place, runs: int) -> Iterator[Collective]:
        started: dict[str, tuple[str, int]] = {}
        products = 0
        for one in bodies[name]:
            kind = kind_of(one)
            if kind and one.operation.endswith("-start"):
                started[one.name] = kind, products
            elif kind:
                yield Collective(kind, place, _bytes(one.shape), runs, overlapped=False)
            elif one.operation.endswith("-done") and one.first_operand in started:
                kind, before = started.pop(one.first_operand)
                yield Collective(kind, place, _bytes(one.shape), runs, products > before)
            elif one.operation == "while":
                turns = re.search(r'"known_trip_count":\{"n":"(\d+)"', one.rest)
                body = one.called[0]
                transposed = any("transpose(jvp" in inner.rest for inner in bodies[body])
                inside: Place = "backward" if transposed else "forward"
                yield from walk(body, inside, runs * int(turns[1] if turns else 1))
            elif one.operation in ("call", "conditional"):
                for called in one.called:
                    yield from walk(called, place, runs)
            products += multiplies(one)

    return list(walk(next(name for entry, name, _ in found if entry), "outside", 1))


def _bytes(shape: str) -> int:
    """Of a shape such as `(bf16[8,128]{1,0}, pred[])`."""
    return sum(
        math.prod(map(int, re.findall(r"\d+", sizes))) * int(bits or 8) // 8
        for bits, sizes in re.findall(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]", shape)
    )
