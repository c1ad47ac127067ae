"""Coordinate the processes of a run: exchange small messages, and fail together.

Every process calls these functions, in the same order.
"""

import dataclasses
import functools
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxrm.errors import RunError, UserError
from jaxrm.json_files import DamagedFile
from jaxrm.sections import Count, Section

T = TypeVar("T")

_FAILURES = (DamagedFile, UserError, RunError)
"""The kinds of failure, mildest first. If processes fail differently, the worst counts for all."""
_MESSAGE_WORDS = 256
"""Every exchange has this many 32-bit words, so that one program serves them all."""


@dataclasses.dataclass(frozen=True)
class HostsConfig(Section):
    coordinator: str | None = None
    """HOST:PORT of process 0. Slurm, torchrun, Open MPI 4 and TPU pods need no --hosts flag."""
    count: Count | None = None
    """The number of processes. With 1, a process trains alone under any launcher."""
    index: int | None = None
    """This process's number, from 0. A pod of a Kubernetes indexed job knows its own."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.coordinator is not None:
            match = re.fullmatch(r"\S+:(\d{1,5})", self.coordinator)
            if not match or not 0 < int(match[1]) < 1 << 16:
                raise UserError(f"--hosts.coordinator must be HOST:PORT, not {self.coordinator!r}.")
        if self.index is not None and not 0 <= self.index < (self.count or self.index + 1):
            raise UserError(f"--hosts.index counts from 0 to --hosts.count - 1, not {self.index}.")


def is_primary() -> bool:
    """Return whether this is process 0."""
    return jax.process_index() == 0


def gather_later(words: Sequence[int] | np.ndarray) -> Callable[[], np.ndarray]:
    """Queue an all-gather of `words` behind the devices' work, without waiting for it.

    The returned function waits, and gives a row for each process.
    """
    local = np.zeros((jax.local_device_count(), _MESSAGE_WORDS), np.uint32)
    local[:, : len(words)] = words
    rows, gather = _gatherer()
    gathered = gather(jax.make_array_from_process_local_data(rows, local))
    gathered.copy_to_host_async()
    first_devices = np.unique([d.process_index for d in rows.mesh.devices], return_index=True)[1]
    return lambda: np.asarray(gathered)[first_devices, : len(words)]


@functools.cache
def _gatherer() -> tuple[NamedSharding, Callable[[jax.Array], jax.Array]]:
    mesh = Mesh(np.array(sorted(jax.devices(), key=lambda d: (d.process_index, d.id))), "all")
    gather = jax.jit(lambda rows: rows, out_shardings=NamedSharding(mesh, P()))
    return NamedSharding(mesh, P("all")), gather


def poll(ask: Callable[[], Sequence[int]]) -> Callable[[], Sequence[int]]:
    """Call `ask` in every process now, and return a function that gives each answer's maximum.

    Only that function waits. A process that is alone calls `ask` only then, which is fresher.
    """
    if jax.process_count() == 1:
        return ask
    answers = gather_later(ask())
    return lambda: answers().max(0).tolist()


def together(action: Callable[[], T]) -> T:
    """Run `action` in every process. If it fails in one, raise in all, so that none hangs."""
    if jax.process_count() == 1:
        return action()
    try:
        result = action()
    except Exception as error:
        _raise_worst(error)
        raise
    _raise_worst(None)
    return result


def _raise_worst(error: Exception | None) -> None:
    """Share this process's `error`, if any, and raise another's if that is more severe."""
    severity = 0
    if error is not None:
        ranks = (rank for rank, kind in enumerate(_FAILURES, 1) if isinstance(error, kind))
        severity = next(ranks, len(_FAILURES))
    size = 4 * (_MESSAGE_WORDS - 1)
    text = str(error or "").encode(errors="replace")[:size].ljust(size)
    rows = gather_later([severity, *np.frombuffer(text, np.uint32)])()
    worst = int(rows[:, 0].argmax())
    if rows[worst, 0] > severity:
        message = rows[worst, 1:].tobytes().decode(errors="ignore").rstrip()
        raise _FAILURES[rows[worst, 0] - 1](f"In process {worst}: {message}")


def on_primary(action: Callable[[], T]) -> T | None:
    """Run `action` in process 0, while the others wait."""
    return together(lambda: action() if is_primary() else None)


def primary_says(ask: Callable[[], str]) -> str:
    """Return, in every process, the short text that `ask` gives in process 0."""
    text = (on_primary(ask) or "").encode().ljust(4 * _MESSAGE_WORDS)
    return gather_later(np.frombuffer(text, np.uint32))()[0].tobytes().decode().rstrip()


def primary_first(action: Callable[[], T]) -> T:
    """Run `action` in process 0 and then in the others, which find what it has cached."""
    together(lambda: None)  # The first exchange opens the connections, and would not wait long.
    first = on_primary(lambda: [action()])
    return together(lambda: first[0] if first else action())


def require_same(facts: Mapping[str, object], advice: str) -> None:
    """Raise a `UserError` with `advice` if the processes differ in any of `facts`.

    They would otherwise hang, or train on a mixture.
    """
    if jax.process_count() == 1:
        return
    rows = gather_later([zlib.crc32(repr(value).encode()) for value in facts.values()])()
    differences = np.argwhere(rows != rows[0])
    if len(differences):
        process, fact = differences[0]
        raise UserError(f"Processes 0 and {process} differ in {list(facts)[fact]}. {advice}")
