"""Start `jaxrm` as one or more local processes.

They are forked from a server that has done the imports, which take longer than a small run. The
server never starts JAX, so each child has devices of its own.
"""

import dataclasses
import gc
import itertools
import multiprocessing
import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

Hook = Callable[[int], None]
"""A picklable function that each child calls with its index, before the command."""

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("jaxrm.cli.main", "jaxrm.cli.train", "jaxrm.cli.reshard", "jaxrm.training.run"),
        *(
            "transformers.models.auto.tokenization_auto",
            "transformers.tokenization_utils_tokenizers",
        ),
        "transformers.models.llama.configuration_llama",
    ]
)


class Topology(NamedTuple):
    mesh: str
    devices: int
    """The number of devices over all processes."""
    processes: int = 1


@dataclasses.dataclass(frozen=True)
class Ending:
    status: int
    """The exit status, which is negative if a signal killed the process."""
    out: str
    err: str


class Children:
    """This context manager starts the processes, and kills any that still run when it exits."""

    _serial = itertools.count()

    def __init__(
        self, commands: Sequence[Sequence[str]], logs: Path, hooks: Sequence[Hook] = ()
    ) -> None:
        logs.mkdir(parents=True, exist_ok=True)
        self._logs = [logs / str(next(self._serial)) for _ in commands]
        self._processes = [
            _CONTEXT.Process(target=_child, args=(command, log, hooks, index))
            for index, (command, log) in enumerate(zip(commands, self._logs, strict=True))
        ]
        for log, process in zip(self._logs, self._processes, strict=True):
            for suffix in (".out", ".err"):
                log.with_suffix(suffix).write_text("")
            process.start()

    def __enter__(self) -> "Children":
        return self

    def __exit__(self, *error: object) -> None:
        self.kill()

    def kill(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()

    def wait(self, seconds: float = 300, like_slurm: bool = False) -> list[Ending]:
        """Wait for all processes. With `like_slurm`, kill the rest once a signal has killed one."""
        deadline = time.monotonic() + seconds
        while running := [p.sentinel for p in self._processes if p.is_alive()]:
            if like_slurm and any((p.exitcode or 0) < 0 for p in self._processes):
                self.kill()
            elif not wait(running, max(deadline - time.monotonic(), 0)):
                self.kill()
                raise TimeoutError(f"Still running after {seconds} s: {self.wait()}")
        return [
            Ending(process.exitcode, *(log.with_suffix(s).read_text() for s in (".out", ".err")))
            for log, process in zip(self._logs, self._processes, strict=True)
        ]


def train_commands(settings: Mapping[str, object], topology: Topology) -> list[list[str]]:
    mesh, devices, processes = topology
    flags = {**settings, "mesh": mesh, "cpu_devices": devices // processes}
    if processes > 1:
        flags |= {"hosts.coordinator": f"127.0.0.1:{free_port()}", "hosts.count": processes}
    command = ["train", *(f"--{name}={value}" for name, value in flags.items())]
    return [command + [f"--hosts.index={i}"] * (processes > 1) for i in range(processes)]


def train(
    settings: Mapping[str, object], topology: Topology, *hooks: Hook, like_slurm: bool = False
) -> list[Ending]:
    logs = Path(f"{settings['output']}-logs")
    with Children(train_commands(settings, topology), logs, hooks) as children:
        return children.wait(like_slurm=like_slurm)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _child(command: Sequence[str], log: Path, hooks: Sequence[Hook], index: int) -> None:
    gc.freeze()  # Or a collection would copy each of the server's pages.
    gc.set_threshold(100_000, 20, 100)  # Tracing makes many small objects.
    for descriptor, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(log.with_suffix(suffix), os.O_WRONLY | os.O_APPEND), descriptor)
    import jax

    from jaxrm.cli.main import main

    for hook in hooks:
        hook(index)
    try:
        main(command)
    finally:
        jax.distributed.shutdown()  # As on a normal exit, which `multiprocessing` leaves out.
