"""What a program would cost on one H100, from the text of its scheduled HLO.

A kernel costs the largest of its FLOPs' time, its bytes' time and a launch. Kernels run one after
another, and traffic between devices is taken to be hidden. The rates are assumptions.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

BYTES_A_SECOND = 0.88 * 3.35e12
FLOPS_A_SECOND = {"16 bits": 650e12, "tf32": 300e12, "float32": 45e12, "attention": 350e12}
LAUNCH = 3e-6
HOST = 20e-6
"""Seconds for which the device waits while the host reads a condition."""

_ARRAY = re.compile(r"\b(pred|bf16|[suf]\d+)\[([\d,]*)\]")
_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.\-]+) [^\n]*\{\n(.*?)^\}", re.S | re.M)
_INSTRUCTION = re.compile(r"^\s*(ROOT )?%?([\w.\-]+) = (.*?) ([a-z][a-z\-]*)\((.*)$", re.M)
_TRAFFIC = ("all-gather", "all-reduce", "all-to-all", "reduce-scatter", "collective-permute")
_NO_KERNEL = (
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "partition-id"),
    *("replica-id", "after-all", "opt-barrier", "add-dependency"),
)


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> float:
        bits = 8 if self.dtype == "pred" else int(self.dtype.lstrip("bsuf"))
        return math.prod(self.shape) * bits / 8


@dataclasses.dataclass
class Instruction:
    name: str
    op: str
    results: list[Array]
    operands: list["Instruction"] = dataclasses.field(default_factory=list, repr=False)
    text: str = ""
    """All that follows the name of the operation."""

    @property
    def nbytes(self) -> float:
        return sum(array.nbytes for array in self.results)

    def find(self, pattern: str) -> str:
        match = re.search(pattern, self.text)
        return match[1] if match else ""


class Computation(NamedTuple):
    instructions: list[Instruction]
    root: Instruction


class Charge(NamedTuple):
    kind: str
    """products, memory, attention or host."""
    source: str
    """The scopes and the JAX operation that it came from."""
    runs: float
    seconds: float
    """Of all its runs."""


class Program:
    def __init__(self, text: str, turns: int, attention_flops: float) -> None:
        """A loop whose length is data takes `turns`. The FLOPs are of one layer's forward pass."""
        self._turns, self._attention_flops = turns, attention_flops
        self._computations: dict[str, Computation] = {}
        for is_entry, name, body in _COMPUTATION.findall(text):
            self._computations[name] = _parse(body)
            if is_entry:
                self._entry = self._computations[name]

    def whole(self) -> list[Charge]:
        return list(self._charges(self._entry, 1))

    def one_turn(self) -> list[Charge]:
        """Of its outermost loop of unknown length, as that over a sample's tokens."""
        (loop,) = (i for i in self._entry.instructions if i.op == "while" and not _known_turns(i))
        return [Charge("host", _source(loop), 1, HOST), *self._charges(self._callee(loop), 1)]

    def _callee(self, instruction: Instruction) -> Computation:
        return self._computations[instruction.find(r"(?:body|calls|to_apply)=%?([\w.\-]+)")]

    def _charges(self, computation: Computation, runs: float) -> Iterator[Charge]:
        for one in computation.instructions:
            if one.op == "async-start":
                one = self._callee(one).root
            elif one.op == "fusion-start":
                one = dataclasses.replace(one, op="fusion")
            if one.op in _NO_KERNEL or one.op.endswith("-done") or one.op.startswith(_TRAFFIC):
                continue
            if one.op == "while":
                if not _known_turns(one):
                    waits = runs * (self._turns + 1)
                    yield Charge("host", _source(one), waits, waits * HOST)
                turns = _known_turns(one) or self._turns
                yield from self._charges(self._callee(one), runs * turns)
            elif one.op == "call":
                yield from self._charges(self._callee(one), runs)
            elif one.op == "conditional":
                raise NotImplementedError(f"Which branch of {one.name} runs is not known.")
            else:
                yield self._kernel(one, runs)

    def _kernel(self, kernel: Instruction, runs: float) -> Charge:
        computing = self._product_seconds(kernel)
        kind = "products" if computing else "memory"
        if kernel.op == "custom-call" and "tree_attention" in kernel.text:
            kind = "attention"
            computing = self._attention_flops * _attention_passes(kernel) / FLOPS_A_SECOND[kind]
        seconds = max(computing, self._bytes_moved(kernel) / BYTES_A_SECOND, LAUNCH)
        return Charge(kind, _source(kernel), runs, runs * seconds)

    def _product_seconds(self, one: Instruction) -> float:
        if one.op == "fusion":
            return sum(map(self._product_seconds, self._callee(one).instructions))
        if one.op not in ("dot", "custom-call") or not one.operands:
            return 0
        left, result = one.operands[0].results[0], one.results[0]
        if one.op == "dot" or "cublas" in one.text:
            axes = re.findall(r"\d+", one.find(r'lhs_contracting_dim\w+"?[=:][{\[](.*?)[}\]]'))
            flops = 2 * math.prod(result.shape) * math.prod(left.shape[int(a)] for a in axes)
        elif "ragged_contracting_dim_dot" in one.text:  # Each row adds to one group's matrix.
            left = one.operands[2].results[0]
            flops = 2 * math.prod(left.shape) * result.shape[-1]
        elif "ragged_dot" in one.text:  # Each row meets one group's matrix.
            flops = 2 * math.prod(left.shape) * result.shape[-1]
        else:
            return 0
        if left.dtype in ("bf16", "f16"):
            return flops / FLOPS_A_SECOND["16 bits"]
        return flops / FLOPS_A_SECOND["float32" if "highest" in one.text.lower() else "tf32"]

    def _bytes_moved(self, kernel: Instruction) -> float:
        if kernel.op == "dynamic-update-slice":
            return 2 * kernel.operands[1].nbytes
        if kernel.op in ("dynamic-slice", "slice"):
            return 2 * kernel.nbytes
        if kernel.op != "fusion":
            return kernel.nbytes + sum(operand.nbytes for operand in kernel.operands)
        fused = self._callee(kernel)
        uses = collections.defaultdict(list)
        for user in fused.instructions:
            for place, operand in enumerate(user.operands):
                uses[operand.name].append((user, place))
        inputs = [one for one in fused.instructions if one.op == "parameter"]
        return sum(_bytes_read(one, uses) for one in inputs) + _bytes_written(fused.root)


def _parse(body: str) -> Computation:
    by_name: dict[str, Instruction] = {}

    def operand(name: str) -> Instruction:
        """`name#2` is an element of a tuple."""
        whole, *places = name.split("#")
        if not places:
            return by_name[whole]
        results = by_name[whole].results
        element = results[min(int(places[-1]), len(results) - 1)]
        return Instruction(name, "get-tuple-element", [element])

    for is_root, name, shapes, op, text in _INSTRUCTION.findall(body):
        results = [
            Array(dtype, tuple(int(size) for size in sizes.split(",") if size))
            for dtype, sizes in _ARRAY.findall(shapes)
        ]
        names = re.findall(r"%([\w.\-#]+)", text.partition(")")[0])
        by_name[name] = Instruction(name, op, results, list(map(operand, names)), text)
        if is_root:
            root = by_name[name]
    return Computation(list(by_name.values()), root)


def _known_turns(loop: Instruction) -> int:
    return int(loop.find(r'"known_trip_count":\{"n":"(\d+)"') or 0)


def _source(instruction: Instruction) -> str:
    return instruction.find(r'op_name="(.*?)"') or instruction.name


def _attention_passes(kernel: Instruction) -> float:
    """Its products, over those of the forward kernel."""
    name = kernel.find(r"(tree_attention\w+)")
    return 1 if "forward" in name else 1.5 if "d_queries" in name else 2


def _bytes_read(value: Instruction, uses: dict[str, list[tuple[Instruction, int]]]) -> float:
    """Of a value inside a fusion. A slice reads only itself, and an update works in place."""
    total = 0.0
    for user, place in uses[value.name]:
        if user.op in ("bitcast", "reshape", "transpose", "copy") and uses[user.name]:
            total += _bytes_read(user, uses)
        elif place == 0 and user.op in ("dynamic-slice", "slice", "gather"):
            total += user.nbytes
        elif place == 0 and user.op == "scatter":
            total += user.operands[2].nbytes
        elif place != 0 or user.op != "dynamic-update-slice":
            total += value.nbytes
    return min(total, value.nbytes)


def _bytes_written(root: Instruction) -> float:
    if root.op in ("tuple", "bitcast"):
        return sum(map(_bytes_written, root.operands))
    update = {"dynamic-update-slice": 1, "scatter": 2}.get(root.op)
    return (root.operands[update] if update else root).nbytes
