"""Write checkpoints in the background, and prune older ones once a new one is committed.

Orbax runs the save: the draft folder, the hosts' barriers and the commit. Its own array handler
is not used, because it would store the padding that a mesh adds, and because it can neither
detect a changed byte nor copy an array that is larger than memory.
"""

import contextlib
import dataclasses
import logging
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from jaxrm.checkpoints.arrays import STATE_FILE, Outgoing, brief, write_array
from jaxrm.checkpoints.checkpoint import Checkpoint, saved_steps
from jaxrm.errors import RunError, UserError
from jaxrm.json_files import DamagedFile, write_stamped
from jaxrm.parallel import hosts

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 3600

# Orbax's threads would print the traceback of a failure that `Saver.wait` explains.
logging.getLogger("absl").addFilter(
    lambda record: not str(record.threadName).startswith(("async_save", "metadata_store"))
)


class _Handler(ocp.AsyncCheckpointHandler):
    """Hands Orbax's draft folder to `Saver`, and its write back to Orbax."""

    async def async_save(self, directory: Any, args: "_Write") -> list[Any]:
        return [args.start(Path(directory))]

    def save(self, directory: Any, args: "_Write") -> None:
        args.start(Path(directory)).result()

    def restore(self, directory: Any) -> Checkpoint:
        return Checkpoint.open(Path(directory))


@ocp.args.register_with_handler(_Handler, for_save=True, for_restore=True)
@dataclasses.dataclass
class _Write(ocp.args.CheckpointArgs):
    start: Callable[[Path], Future]


class Saver:
    """Every process calls `save` and `wait`, at the same steps."""

    def __init__(self, folder: Path, keep: int) -> None:
        self.folder, self.keep = folder, keep
        options = ocp.options.AsyncOptions(TIMEOUT_SECONDS, create_directories_asynchronously=False)
        self._orbax = ocp.AsyncCheckpointer(_Handler(), async_options=options)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._target: Path | None = None
        self._stages: list[Future] = []
        """Of the save in progress: this process's write, and then the commit."""

    def save(self, checkpoint: Checkpoint, arrays: dict[str, Outgoing]) -> None:
        def start(draft: Path) -> Future:
            self._stages = [self._thread.submit(_write, draft, checkpoint, arrays)]
            return self._stages[0]

        self.wait()
        self._target = checkpoint.folder
        with self._explaining():
            self._orbax.save(checkpoint.folder, args=_Write(start))
        self._stages.append(self._thread.submit(self._commit_and_prune))

    def has_failed(self) -> bool:
        return any(stage.done() and stage.exception() for stage in self._stages)

    def wait(self) -> None:
        """Until the save in progress is committed. Raises if it has failed in any process."""
        if self._stages:
            (written, committed), self._stages = self._stages, []
            # Together, or the others would wait at Orbax's barrier for a process that has failed.
            hosts.together(lambda: self._result(written))
            self._result(committed)

    def close(self) -> None:
        """Let a save in progress end, whatever comes of it. A failing process can call it alone."""
        self._thread.shutdown(wait=bool(self._stages))

    def _result(self, stage: Future) -> None:
        with self._explaining():
            stage.result()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            older = saved_steps(self.folder)
            kept = f"The checkpoint of step {older[-1]} is whole, and the" if older else "The"
            raise RunError(
                f"Saving {self._target} failed: {brief(error)}. {kept} same command continues "
                "once the cause is mended."
            ) from None

    def _commit_and_prune(self) -> None:
        self._orbax.wait_until_finished()
        if not hosts.is_primary():
            return
        steps = saved_steps(self.folder)
        kept: set[int | None] = set(steps[-self.keep :])
        for step in steps[-self.keep :]:
            with contextlib.suppress(DamagedFile):
                kept.add(Checkpoint.open(self.folder / str(step)).progress.best_step)
        for step in set(steps) - kept:
            # Renamed first, so that a half-deleted folder never passes for a checkpoint.
            shutil.rmtree((self.folder / str(step)).rename(self.folder / f"{step}.pruned"))


def _write(draft: Path, checkpoint: Checkpoint, arrays: dict[str, Outgoing]) -> None:
    while arrays:  # Popped, so that each copy is freed once it is on disk.
        name, array = arrays.popitem()
        write_array(draft / name, array, describe=hosts.is_primary())
    if hosts.is_primary():
        write_stamped(draft / STATE_FILE, checkpoint.to_json())


def clear_leftovers(folder: Path) -> None:
    """Remove what a killed run left half written or half deleted."""
    for path in folder.glob("*.orbax-checkpoint-tmp*"):
        logger.warning("The checkpoint %s was left half written, and is removed.", path)
        shutil.rmtree(path)
    for path in folder.glob("*.pruned"):
        shutil.rmtree(path)


def check_space(folder: Path, checkpoint_bytes: int, at_once: int, export_bytes: int) -> None:
    """Refuse a run that could not hold `at_once` checkpoints and its export."""
    more = max(at_once - len(saved_steps(folder)), 1)
    need, free = more * checkpoint_bytes + export_bytes, shutil.disk_usage(folder).free
    if need > free:
        raise UserError(
            f"{folder} has {_size(free)} free, and this run needs {_size(need)}: {more} more "
            f"checkpoints of {_size(checkpoint_bytes)} and an export of {_size(export_bytes)}. "
            "Free some space, lower --checkpoint.keep, or choose another --output."
        )


def _size(count: int) -> str:
    power = min(max((count.bit_length() - 1) // 10, 1), 3)
    return f"{count / 1024**power:.1f} {'KMG'[power - 1]}iB"
