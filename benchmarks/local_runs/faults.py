"""These hooks watch a child's run, or send it a signal at a chosen point."""

import dataclasses
import itertools
import json
import os
import pkgutil
import threading
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

POINTS = {
    "load": "jaxrm.parallel.placement:_place",
    "compile": "jaxrm.training.step:Stepper._loss",
    "step": "jaxrm.training.loop:Loop._take_step",
    "validation": "jaxrm.training.job:TrainingJob.evaluate",
    "save": "orbax.checkpoint._src.serialization.serialization:async_serialize_from_host",
    "commit": "jaxrm.checkpoints.checkpoint:Checkpoint.write_state",
    "prune": "shutil:rmtree",
    "export": "jaxrm.hf.writing.export:write_shards",
}
"""The function that marks each point. Those of `load` and `save` run for every array."""


def before(point: str, action: Callable[..., object]) -> None:
    """Have `action` called with the same arguments before each call at `point`."""
    module, _, path = POINTS.get(point, point).partition(":")
    parent, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{parent}")
    original = getattr(owner, name)

    def wrapper(*args: Any, **options: Any) -> Any:
        action(*args, **options)
        return original(*args, **options)

    setattr(owner, name, wrapper)


@dataclasses.dataclass(frozen=True)
class Signal:
    """This hook makes a process signal itself, `delay` seconds after a given call at `point`."""

    number: int
    point: str
    call: int = 1
    process: int = 0
    delay: float = 0

    def __call__(self, index: int) -> None:
        calls = itertools.count(1)

        def send() -> None:
            os.kill(os.getpid(), self.number)

        def count(*args: Any, **options: Any) -> None:
            if next(calls) == self.call:
                threading.Timer(self.delay, send).start() if self.delay else send()

        if index == self.process:
            before(self.point, count)


@dataclasses.dataclass(frozen=True)
class RecordOrder:
    """This hook makes each process log a hash of each step's texts, in their order."""

    path: Path
    pause: float = 0
    """Seconds added to a step, so that a delay spans a similar number on any machine."""

    def __call__(self, index: int) -> None:
        def record(loop: Any, step: int, batch: Any) -> None:
            texts = [
                text.ids.tolist() for item in batch.packing.items for text in item.example.texts
            ]
            with self.path.open("a") as file:
                file.write(json.dumps([step + 1, zlib.crc32(repr(texts).encode())]) + "\n")
            time.sleep(self.pause)

        before("step", record)

    def read(self) -> set[tuple[int, int]]:
        return {tuple(json.loads(line)) for line in self.path.read_text().splitlines()}
