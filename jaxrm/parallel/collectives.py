"""Find the collectives in a compiled GPU program, and whether matmuls overlap with them.

The compiler's text lists instructions in the order in which they start. It shows no time.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from typing import Literal

Place = Literal["forward", "backward", "outside"]
"""Where a collective runs: in the loop of a pass over the layers, or outside every loop."""

_KINDS = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute")
_MATMUL_CALLS = re.compile(r'custom_call_target="[^"]*(cublas|fmha|triton|mosaic)')
_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.\-]+) [^\n]*\{\n(.*?)^\}", re.DOTALL | re.MULTILINE)
_INSTRUCTION = re.compile(
    r"^\s*(?:ROOT )?%?([\w.\-]+) = (.*?) ([a-z][a-z\-]*)\((.*)$", re.MULTILINE
)
_CALLED = re.compile(r"\b(?:calls|body|to_apply|\w+_computations?)=(\{[^}]*\}|%?[\w.\-]+)")


@dataclasses.dataclass(frozen=True)
class Collective:
    """This describes one collective of a compiled program."""

    kind: str
    place: Place
    bytes: int
    """The size of its result on one device."""
    runs: int
    """How often it runs in a micro-batch."""
    overlapped: bool
    """Whether a matmul starts between its start and its end."""


@dataclasses.dataclass(frozen=True)
class _Instruction:
    """This is one line of HLO text: `name = shape operation(rest`."""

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
    """Return the collectives in `compiled.as_text()`, in the order in which they end."""
    computations = _COMPUTATION.findall(text)
    bodies = {
        name: [_Instruction(*fields) for fields in _INSTRUCTION.findall(body)]
        for _, name, body in computations
    }

    @functools.cache
    def multiplies(instruction: _Instruction) -> bool:
        if instruction.operation == "dot" or _MATMUL_CALLS.search(instruction.rest):
            return True
        return any(multiplies(inner) for name in instruction.called for inner in bodies[name])

    def kind_of(instruction: _Instruction) -> str | None:
        if instruction.operation == "async-start":  # It wraps what it starts.
            return next(filter(None, map(kind_of, bodies[instruction.called[0]])), None)
        kind = instruction.operation.removesuffix("-start")
        return kind if kind in _KINDS else None

    def walk(name: str, place: Place, runs: int) -> Iterator[Collective]:
        started: dict[str, tuple[str, int]] = {}
        matmuls = 0
        for instruction in bodies[name]:
            kind = kind_of(instruction)
            if kind and instruction.operation.endswith("-start"):
                started[instruction.name] = kind, matmuls
            elif kind:
                yield Collective(kind, place, _bytes(instruction.shape), runs, overlapped=False)
            elif instruction.operation.endswith("-done") and instruction.first_operand in started:
                kind, before = started.pop(instruction.first_operand)
                yield Collective(kind, place, _bytes(instruction.shape), runs, matmuls > before)
            elif instruction.operation == "while":
                trip_count = re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.rest)
                body = instruction.called[0]
                transposed = any("transpose(jvp" in inner.rest for inner in bodies[body])
                inside: Place = "backward" if transposed else "forward"
                yield from walk(body, inside, runs * int(trip_count[1] if trip_count else 1))
            elif instruction.operation in ("call", "conditional"):
                for called in instruction.called:
                    yield from walk(called, place, runs)
            matmuls += multiplies(instruction)

    entry = next(name for is_entry, name, _ in computations if is_entry)
    return list(walk(entry, "outside", 1))


def _bytes(shape: str) -> int:
    """Return the size of an HLO shape such as `(bf16[8,128]{1,0}, pred[])`."""
    return sum(
        math.prod(map(int, re.findall(r"\d+", sizes))) * int(bits or 8) // 8
        for bits, sizes in re.findall(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]", shape)
    )
