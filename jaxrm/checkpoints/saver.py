"""Save in the background with Orbax's `CheckpointManager`, and stop all processes if one fails."""

import contextlib
import logging
import math
import shutil
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from jaxrm.checkpoints.arrays import CHUNK_BYTES, brief, open_array
from jaxrm.checkpoints.checkpoint import Checkpoint, device_checksums, saved_steps
from jaxrm.errors import RunError, UserError
from jaxrm.json_files import DamagedFile
from jaxrm.parallel import hosts
from jaxrm.parallel.placement import STAGING_BYTES

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 3600
PRUNED = "pruned"
"""Old checkpoints move here first, so that a half-deleted folder never passes for a whole one."""

# Orbax's threads would print the traceback of a failure that `Saver.wait` explains.
logging.getLogger("absl").addFilter(
    lambda record: record.threadName == "MainThread" or "orbax" not in record.pathname
)


class _ArrayHandler(ocp.type_handlers.ArrayHandler):
    def typestr(self) -> str:
        return "np.ndarray"  # What Orbax restores when it is given no sharding.


class Saver:
    """Every process calls `save` and `wait`, at the same steps."""

    def __init__(self, folder: epath.PathLike, keep: int) -> None:
        self.folder, self.keep = epath.Path(folder), keep
        # Replicas take turns by array. Slices of every array would be copies on the devices.
        arrays = _ArrayHandler(
            use_replica_parallel=False,
            balance_arrays_across_replicas=True,
            enable_write_sharding_file=False,
        )
        # Without OCDBT, each process writes files of its own, and none has to merge them.
        handler = ocp.PyTreeCheckpointHandler(
            use_ocdbt=False,
            use_compression=False,
            enable_pinned_host_transfer=False,
            type_handler_registry=ocp.type_handlers.create_type_handler_registry(
                (jax.Array, arrays)
            ),
        )
        options = ocp.CheckpointManagerOptions(
            create=False,
            save_root_metadata=False,
            lightweight_initialize=True,
            preservation_policy=self,
            todelete_subdir=PRUNED,
            async_options=ocp.AsyncOptions(TIMEOUT_SECONDS, _barrier, self._complete, False),
        )
        handlers = dict.fromkeys(("weights", "optimizer"), handler)
        self._manager = ocp.CheckpointManager(self.folder, options=options, item_handlers=handlers)
        self._thread = futures.ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: futures.Future | None = None

    def save(self, checkpoint: Checkpoint, arrays: dict[str, dict[str, jax.Array]]) -> None:
        """Returns once the arrays are on the host, so they can be donated at once."""
        self.wait()
        self._checkpoint, self._checksums = checkpoint, device_checksums(arrays, checkpoint.groups)
        self._padded = jax.tree.map(lambda array: array.shape, arrays)
        items = {
            group: ocp.args.PyTreeSave(tree, jax.tree.map(_chunking, tree))
            for group, tree in arrays.items()
            if tree
        }
        with self._explaining():
            self._manager.save(
                checkpoint.progress.step, args=ocp.args.Composite(**items), force=True
            )
        self._pending = self._thread.submit(self._commit)

    def has_failed(self) -> bool:
        return bool(self._pending and self._pending.done() and self._pending.exception())

    def wait(self) -> None:
        """Until the save in progress is committed. Raises if it has failed in any process."""

        def running() -> list[int]:
            with self._explaining():
                return [bool(futures.wait([pending], 0.1).not_done or pending.result())]

        pending: Any = self._pending
        self._pending = None
        # In turns, since Orbax keeps the others at a barrier that a failed process never reaches.
        while pending and any(hosts.poll(lambda: hosts.together(running))()):
            pass

    def close(self) -> None:
        """Let a save in progress end, whatever comes of it. A failing process can call it alone."""
        self._thread.shutdown(wait=bool(self._pending))

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        """Orbax's `PreservationPolicy`."""
        latest = [checkpoint.step for checkpoint in checkpoints[-self.keep :]]
        kept = steps_to_keep(self._checkpoint, latest)
        return [checkpoint.step in kept for checkpoint in checkpoints]

    def _complete(self) -> None:
        """Orbax calls this in process 0, after every process's writes and before its commit."""
        final = self.folder / str(self._checkpoint.progress.step)
        draft = ocp.path.atomicity_defaults.get_default_temporary_path_class(final).from_final(
            final
        )
        for group, slots in self._checkpoint.groups.items():
            for name, slot in slots.items():
                # On the devices, a cut array could not be split as it is, and might not fit.
                if self._padded[group][name] != slot.shape:
                    open_array(draft.get() / group / name).resize(None, slot.shape).result()
        self._checkpoint.write_state(draft.get(), self._checksums)

    def _commit(self) -> None:
        """In each process. The save counts as done, or as failed, when this ends."""
        self._manager.wait_until_finished()
        if hosts.is_primary():
            (self.folder / PRUNED).rmtree(missing_ok=True)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            older = saved_steps(self.folder)
            kept = f"The checkpoint of step {older[-1]} is whole, and the" if older else "The"
            raise RunError(
                f"Saving {self._checkpoint.folder} failed: {brief(error)}. {kept} same command "
                "continues once the cause is mended."
            ) from None


def steps_to_keep(newest: Checkpoint, latest: list[int]) -> set[int | None]:
    """The `latest`, and the best model that each of them names."""
    kept = {*latest, newest.progress.best_step}
    for step in latest[:-1]:
        with contextlib.suppress(DamagedFile):
            kept.add(Checkpoint.open(newest.folder.parent / str(step)).progress.best_step)
    return kept


def _unless_late_write(error: Any, hook: Any = sys.unraisablehook) -> None:
    """After one write has failed, each of the others would report that nothing awaits it."""
    if error.object is not None or str(error.exc_value) != "Event loop is closed":
        hook(error)


sys.unraisablehook = _unless_late_write


def _barrier(*, key: str, timeout_ms: int) -> None:
    """Orbax's own, but for the one at which a failed save would wait before it raises."""
    if not (sys.exception() and threading.current_thread().name == "save_finalize"):
        ocp.multihost.get_barrier_sync_fn()(key=key, timeout_ms=timeout_ms)


def _chunking(array: jax.Array) -> ocp.SaveArgs:
    """A chunk can't be read in part, and a large stack is read a layer at a time."""
    sides = array.sharding.shard_shape(array.shape)[-2:]
    # Orbax cuts a side by its divisors. Past a large prime, it would write a file for each row.
    least = max((4 * math.prod(sides) // n * _largest_prime(n) for n in sides), default=0)
    by_layer = array.ndim > 2 and 4 * array.size > STAGING_BYTES
    return ocp.SaveArgs(chunk_byte_size=max(CHUNK_BYTES, least), shard_axes=(0,) * by_layer)


def _largest_prime(n: int) -> int:
    return next((_largest_prime(n // d) for d in range(2, math.isqrt(n) + 1) if n % d == 0), n)


def clear_leftovers(folder: epath.PathLike) -> None:
    """Remove what a killed run left half written or half deleted."""
    for path in epath.Path(folder).glob("*.orbax-checkpoint-tmp*"):
        logger.warning("The checkpoint %s was left half written, and is removed.", path)
        path.rmtree()
    for path in epath.Path(folder).glob(f"*{PRUNED}"):
        path.rmtree()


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
