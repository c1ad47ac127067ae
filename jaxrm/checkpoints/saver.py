"""Save in the background, and stop all processes if one fails.

On a disk, Orbax's `CheckpointManager` does it. Orbax can't write arrays to S3, and its manager
needs a folder that every host sees. So in a bucket each process uploads its own chunks, as Orbax
would write them, and `state.json` commits them all.
"""

import collections
import contextlib
import functools
import itertools
import logging
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, cast

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax.sharding import NamedSharding

from jaxrm.checkpoints import upkeep
from jaxrm.checkpoints.arrays import (
    CHUNK_BYTES,
    brief,
    chunk_shape,
    open_array,
    write_names,
    write_part,
)
from jaxrm.checkpoints.checkpoint import Checkpoint, device_checksums, saved_steps
from jaxrm.checkpoints.run_folder import RunFolder
from jaxrm.errors import RunError
from jaxrm.parallel import hosts
from jaxrm.parallel.placement import STAGING_BYTES, Index, clip, extent, whole
from jaxrm.parallel.sharding import MeshShape, ParamSpec
from jaxrm.storage import buckets

GroupedArrays = dict[str, dict[str, jax.Array]]

TIMEOUT_SECONDS = 3600
FINALIZING_THREAD = "save_finalize"
"""Orbax's name for it, which is no public interface."""
_UPLOADS = itertools.count()
"""Each barrier needs a name of its own, which is the same in every process."""


class Saver:
    """Every process calls `save` and `wait`, at the same steps."""

    def __init__(self, run: RunFolder, keep: int) -> None:
        self.run, self.folder, self.keep = run, epath.Path(run.checkpoints), keep
        self._thread = futures.ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: futures.Future | None = None

    @staticmethod
    def of(run: RunFolder, keep: int) -> "Saver":
        return _BucketSaver(run, keep) if run.in_bucket else _DiskSaver(run, keep)

    def save(self, checkpoint: Checkpoint, arrays: GroupedArrays) -> None:
        """Return once the arrays are on the host and summed, so they can be donated at once."""
        self.wait()
        self._checkpoint = checkpoint
        self._checksums: futures.Future = futures.Future()
        try:
            with self._explaining():
                commit = self._begin(arrays)
            self._pending = self._thread.submit(commit)
            # Only the commit needs them, so they are compiled and summed during the writes.
            self._checksums.set_result(jax.device_get(device_checksums(arrays, checkpoint.groups)))
        finally:
            self._checksums.cancel()  # If there are none, the commit fails instead of waiting.

    def _begin(self, arrays: GroupedArrays) -> Callable[[], None]:
        """Copy the arrays. The save counts as done, or as failed, when the result has run."""
        raise NotImplementedError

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


class _ArrayHandler(ocp.type_handlers.ArrayHandler):
    def typestr(self) -> str:
        return "np.ndarray"  # What Orbax restores when it is given no sharding.


class _DiskSaver(Saver):
    def __init__(self, run: RunFolder, keep: int) -> None:
        super().__init__(run, keep)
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
            todelete_subdir=upkeep.PRUNED,
            async_options=ocp.AsyncOptions(TIMEOUT_SECONDS, _barrier, self._complete, False),
        )
        handlers = dict.fromkeys(("weights", "optimizer"), handler)
        self._manager = ocp.CheckpointManager(self.folder, options=options, item_handlers=handlers)
        self._unmute = _mute_orbax_threads()

    def close(self) -> None:
        super().close()
        self._unmute()

    def _begin(self, arrays: GroupedArrays) -> Callable[[], None]:
        self._padded = jax.tree.map(lambda array: array.shape, arrays)
        items = {
            group: ocp.args.PyTreeSave(tree, jax.tree.map(_chunking, tree))
            for group, tree in arrays.items()
            if tree
        }
        step = self._checkpoint.progress.step
        self._manager.save(step, args=ocp.args.Composite(**items), force=True)
        return self._commit

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        """Orbax's `PreservationPolicy`. Only process 0 deletes."""
        old = upkeep.steps_to_remove(self._checkpoint, self.keep) if hosts.is_primary() else ()
        return [checkpoint.step not in old for checkpoint in checkpoints]

    def _complete(self) -> None:
        """Orbax calls this in process 0, after every process's writes and before its commit."""
        final = self._checkpoint.folder
        drafts = ocp.path.atomicity_defaults.get_default_temporary_path_class(final)
        draft = drafts.from_final(final).get()
        for group, param_specs in self._checkpoint.groups.items():
            for name, param_spec in param_specs.items():
                # On the devices, a cut array could not be split as it is, and might not fit.
                if self._padded[group][name] != param_spec.shape:
                    open_array(draft / group / name).resize(None, param_spec.shape).result()
        self._checkpoint.write_state(draft, self._checksums.result())

    def _commit(self) -> None:
        self._manager.wait_until_finished()
        if hosts.is_primary():
            (self.folder / upkeep.PRUNED).rmtree(missing_ok=True)


def _barrier(*, key: str, timeout_ms: int) -> None:
    """Orbax's own, but for the one at which a failed save would wait before it raises."""
    if not (sys.exception() and threading.current_thread().name == FINALIZING_THREAD):
        ocp.multihost.get_barrier_sync_fn()(key=key, timeout_ms=timeout_ms)


def _chunking(array: jax.Array) -> ocp.SaveArgs:
    """A chunk can't be read in part, and a large stack is read a layer at a time."""
    sides = array.sharding.shard_shape(array.shape)[-2:]
    # Orbax cuts a side by its divisors. Past a large prime, it would write a file for each row.
    least = max((4 * math.prod(sides) // n * _largest_prime(n) for n in sides), default=0)
    by_layer = array.ndim > 2 and 4 * array.size > STAGING_BYTES
    return ocp.SaveArgs(
        chunk_byte_size=max(CHUNK_BYTES, least), shard_axes=(0,) if by_layer else ()
    )


def _largest_prime(n: int) -> int:
    return next((_largest_prime(n // d) for d in range(2, math.isqrt(n) + 1) if n % d == 0), n)


def _mute_orbax_threads() -> Callable[[], None]:
    """They warn of each save that it has no OCDBT files to merge. The result ends the muting."""

    def passes(record: logging.LogRecord) -> bool:
        return record.threadName == "MainThread" or "orbax" not in record.pathname

    logging.getLogger("absl").addFilter(passes)
    return functools.partial(logging.getLogger("absl").removeFilter, passes)


@contextlib.contextmanager
def without_orbax_tracebacks() -> Iterator[None]:
    """For a command, which owns its process: `Saver.wait` explains a failed save in one message.

    After an error it stays in force, since other writes go on to fail until the process ends.
    """

    def unless_a_late_write(error: Any) -> None:
        if error.object is not None or str(error.exc_value) != "Event loop is closed":
            usual_hook(error)

    usual_hook, sys.unraisablehook = sys.unraisablehook, unless_a_late_write
    unmute = _mute_orbax_threads()
    yield
    unmute()
    sys.unraisablehook = usual_hook


class _BucketSaver(Saver):
    def _begin(self, arrays: GroupedArrays) -> Callable[[], None]:
        named = [(group, name) for group in sorted(arrays) for name in sorted(arrays[group])]
        parts = []
        for turn, (group, name) in enumerate(named):
            array, param_spec = arrays[group][name], self._checkpoint.groups[group][name]
            chunk = chunk_shape(param_spec, MeshShape.of(cast(NamedSharding, array.sharding).mesh))
            path = self._checkpoint.folder / group / name
            parts += [
                (path, param_spec, chunk, *shard) for shard in _own_shards(array, param_spec, turn)
            ]
        # The exchange also keeps the others from uploading for a process 0 that was replaced.
        hosts.on_primary(self.run.lease.check)
        return functools.partial(self._upload, parts)

    def _upload(self, parts: list[Any]) -> None:
        checkpoint = self._checkpoint
        buckets.each(lambda part: write_part(*part), parts)
        parts.clear()
        if jax.process_count() > 1:
            _barrier(key=f"jaxrm-upload-{next(_UPLOADS)}", timeout_ms=1000 * TIMEOUT_SECONDS)
        if not hosts.is_primary():
            return
        write_names(checkpoint.folder, checkpoint.groups)
        checksums = self._checksums.result()
        self.run.lease.check()
        checkpoint.write_state(checkpoint.folder, checksums)
        for step in upkeep.steps_to_remove(checkpoint, self.keep):
            upkeep.remove_from_bucket(self.folder / str(step))


def _own_shards(
    array: jax.Array, param_spec: ParamSpec, turn: int
) -> Iterator[tuple[Index, np.ndarray]]:
    """Copies on the host, without their padding. Replicas take turns by array."""
    places = array.sharding.devices_indices_map(array.shape).values()
    replicas = max(collections.Counter(map(repr, places)).values())
    for shard in array.addressable_shards:
        index = clip(shard.index, param_spec.shape)
        if shard.replica_id == turn % replicas and all(extent(index)):
            yield index, np.array(np.asarray(shard.data)[whole(extent(index))])
