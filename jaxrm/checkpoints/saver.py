"""Save checkpoints asynchronously, and stop all processes if a save fails in one of them.

On a disk, Orbax's `CheckpointManager` saves them. Orbax can't write arrays to S3, and its manager
needs a folder that every host sees. So in a bucket each process uploads its own chunks in Orbax's
format, and writing `state.json` commits the checkpoint.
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

from jaxrm.checkpoints import retention
from jaxrm.checkpoints.arrays import (
    CHUNK_BYTES,
    chunk_shape,
    open_array,
    short_message,
    write_chunks,
    write_tree_metadata,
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
"""The name of the thread in which Orbax commits a save. It is not part of Orbax's public API."""
_UPLOADS = itertools.count()
"""A counter that gives each upload's barrier a unique name, which is the same in every process."""


class Saver:
    """A saver writes a run's checkpoints in the background, and deletes old ones.

    Every process must call `save` and `wait` at the same steps.
    """

    def __init__(self, run: RunFolder, keep: int) -> None:
        self.run = run
        self.folder = epath.Path(run.checkpoints)
        self.keep = keep
        self._thread = futures.ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: futures.Future | None = None

    @staticmethod
    def of(run: RunFolder, keep: int) -> "Saver":
        """Return the saver for `run`, which keeps its latest `keep` checkpoints and its best."""
        return _BucketSaver(run, keep) if run.in_bucket else _DiskSaver(run, keep)

    def save(self, checkpoint: Checkpoint, arrays: GroupedArrays) -> None:
        """Start a save. The arrays may be donated as soon as this returns."""
        self.wait()
        self._checkpoint = checkpoint
        self._checksums: futures.Future = futures.Future()
        try:
            with self._explain_errors():
                commit = self._begin(arrays)
            self._pending = self._thread.submit(commit)
            # Only the commit needs the checksums, so they are computed during the writes.
            self._checksums.set_result(jax.device_get(device_checksums(arrays, checkpoint.groups)))
        finally:
            self._checksums.cancel()  # After an error, the commit must fail and not wait.

    def _begin(self, arrays: GroupedArrays) -> Callable[[], None]:
        """Copy the arrays to the host, and return the function that completes the save."""
        raise NotImplementedError

    def has_failed(self) -> bool:
        return bool(self._pending and self._pending.done() and self._pending.exception())

    def wait(self) -> None:
        """Wait until the pending save is committed. Raise if it has failed in any process."""
        pending, self._pending = self._pending, None
        if pending is None:
            return

        def is_running() -> list[int]:
            with self._explain_errors():
                if futures.wait([pending], timeout=0.1).not_done:
                    return [True]
                pending.result()  # This raises the save's error, if it had one.
                return [False]

        # Poll, since Orbax holds the others at a barrier that a failed process never reaches.
        while any(hosts.poll(lambda: hosts.together(is_running))()):
            pass

    def close(self) -> None:
        """Let a pending save finish or fail. This is no collective, so one process may call it."""
        self._thread.shutdown(wait=bool(self._pending))

    @contextlib.contextmanager
    def _explain_errors(self) -> Iterator[None]:
        """Turn an I/O error into a `RunError` that names the last complete checkpoint."""
        try:
            yield
        except (OSError, ValueError) as error:
            older = saved_steps(self.folder)
            kept = f"The checkpoint of step {older[-1]} is whole, and the" if older else "The"
            raise RunError(
                f"Saving {self._checkpoint.folder} failed: {short_message(error)}. {kept} same "
                "command continues once the cause is fixed."
            ) from None


class _ArrayHandler(ocp.type_handlers.ArrayHandler):
    """This handler marks arrays so that Orbax can restore them without being given a sharding."""

    def typestr(self) -> str:
        return "np.ndarray"


class _DiskSaver(Saver):
    """This saver writes to a disk through Orbax's `CheckpointManager`."""

    def __init__(self, run: RunFolder, keep: int) -> None:
        super().__init__(run, keep)
        # Each array is written by one replica. Slicing it among replicas would copy it on device.
        array_handler = _ArrayHandler(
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
                (jax.Array, array_handler)
            ),
        )
        options = ocp.CheckpointManagerOptions(
            create=False,
            save_root_metadata=False,
            lightweight_initialize=True,
            preservation_policy=self,
            todelete_subdir=retention.PRUNED,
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
        """Implement Orbax's `PreservationPolicy`. Only process 0 deletes checkpoints."""
        old = retention.steps_to_remove(self._checkpoint, self.keep) if hosts.is_primary() else ()
        return [checkpoint.step not in old for checkpoint in checkpoints]

    def _complete(self) -> None:
        """Trim the arrays' padding, and write `state.json` into Orbax's temporary folder.

        Orbax calls this in process 0, after every process has written and before it commits.
        """
        final = self._checkpoint.folder
        path_class = ocp.path.atomicity_defaults.get_default_temporary_path_class(final)
        temporary = path_class.from_final(final).get()
        for group, param_specs in self._checkpoint.groups.items():
            for name, spec in param_specs.items():
                # Trimmed on the devices, it could not keep its sharding, and might not fit.
                if self._padded[group][name] != spec.shape:
                    open_array(temporary / group / name).resize(None, spec.shape).result()
        self._checkpoint.write_state(temporary, self._checksums.result())

    def _commit(self) -> None:
        self._manager.wait_until_finished()
        if hosts.is_primary():
            (self.folder / retention.PRUNED).rmtree(missing_ok=True)


def _barrier(*, key: str, timeout_ms: int) -> None:
    """Wait at Orbax's barrier, unless this save has failed and would wait there before raising."""
    if not (sys.exception() and threading.current_thread().name == FINALIZING_THREAD):
        ocp.multihost.get_barrier_sync_fn()(key=key, timeout_ms=timeout_ms)


def _chunking(array: jax.Array) -> ocp.SaveArgs:
    """Choose an array's chunks. Chunks are read whole, so a large stack is chunked by layer."""
    sides = array.sharding.shard_shape(array.shape)[-2:]
    matrix_bytes = 4 * math.prod(sides)
    # Orbax splits an axis by its divisors. Below this size, it would write a file for each row.
    min_bytes = max((matrix_bytes // side * _largest_prime(side) for side in sides), default=0)
    by_layer = array.ndim > 2 and 4 * array.size > STAGING_BYTES
    return ocp.SaveArgs(
        chunk_byte_size=max(CHUNK_BYTES, min_bytes), shard_axes=(0,) if by_layer else ()
    )


def _largest_prime(n: int) -> int:
    """Return the largest prime factor of `n`, or 1 for 1."""
    for divisor in range(2, math.isqrt(n) + 1):
        if n % divisor == 0:
            return _largest_prime(n // divisor)
    return n


def _mute_orbax_threads() -> Callable[[], None]:
    """Silence the logs of Orbax's threads, and return a function that undoes this.

    On every save, they warn that there are no OCDBT files to merge.
    """

    def passes(record: logging.LogRecord) -> bool:
        return record.threadName == "MainThread" or "orbax" not in record.pathname

    logging.getLogger("absl").addFilter(passes)
    return functools.partial(logging.getLogger("absl").removeFilter, passes)


@contextlib.contextmanager
def without_orbax_tracebacks() -> Iterator[None]:
    """Hide Orbax's tracebacks, since `Saver.wait` explains a failed save in one message.

    This changes global hooks, so only the command line uses it. After an error it stays in force,
    since other writes keep failing until the process ends.
    """

    def unless_a_late_write(error: Any) -> None:
        if error.object is not None or str(error.exc_value) != "Event loop is closed":
            previous_hook(error)

    previous_hook = sys.unraisablehook
    sys.unraisablehook = unless_a_late_write
    unmute = _mute_orbax_threads()
    yield
    unmute()
    sys.unraisablehook = previous_hook


class _BucketSaver(Saver):
    """This saver has each process upload its own shards, and process 0 commit them."""

    def _begin(self, arrays: GroupedArrays) -> Callable[[], None]:
        keys = [(group, name) for group in sorted(arrays) for name in sorted(arrays[group])]
        parts = []
        for number, (group, name) in enumerate(keys):
            array = arrays[group][name]
            spec = self._checkpoint.groups[group][name]
            chunk = chunk_shape(spec, MeshShape.of(cast(NamedSharding, array.sharding).mesh))
            path = self._checkpoint.folder / group / name
            for index, values in _shards_to_upload(array, spec, number):
                parts.append((path, spec, chunk, index, values))
        # All processes learn the result, so none uploads if process 0 has lost the lease.
        hosts.on_primary(self.run.lease.check)
        return functools.partial(self._upload, parts)

    def _upload(self, parts: list[Any]) -> None:
        """Upload this process's shards. Once all have, process 0 commits and deletes old steps."""
        checkpoint = self._checkpoint
        buckets.each(lambda part: write_chunks(*part), parts)
        parts.clear()
        if jax.process_count() > 1:
            _barrier(key=f"jaxrm-upload-{next(_UPLOADS)}", timeout_ms=1000 * TIMEOUT_SECONDS)
        if not hosts.is_primary():
            return
        write_tree_metadata(checkpoint.folder, checkpoint.groups)
        checksums = self._checksums.result()
        self.run.lease.check()
        checkpoint.write_state(checkpoint.folder, checksums)
        for step in retention.steps_to_remove(checkpoint, self.keep):
            retention.remove_from_bucket(self.folder / str(step))


def _shards_to_upload(
    array: jax.Array, param_spec: ParamSpec, number: int
) -> Iterator[tuple[Index, np.ndarray]]:
    """Yield host copies, without padding, of the shards that this process uploads.

    The array's `number` picks the replica that uploads it, which spreads the work.
    """
    indices = array.sharding.devices_indices_map(array.shape).values()
    replicas = max(collections.Counter(map(repr, indices)).values())
    for shard in array.addressable_shards:
        index = clip(shard.index, param_spec.shape)
        if shard.replica_id == number % replicas and all(extent(index)):
            yield index, np.array(np.asarray(shard.data)[whole(extent(index))])
