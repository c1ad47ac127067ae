"""Save to a bucket: each process uploads its own chunks, and `state.json` commits them all.

Orbax can't write arrays to S3, and its manager needs a folder that every host sees. The objects
are those that Orbax would write, so a downloaded copy is an ordinary Orbax checkpoint.
"""

import collections
import itertools
import logging
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from jax.sharding import NamedSharding

from jaxrm.checkpoints.arrays import (
    STATE_FILE,
    array_metadata,
    blocks,
    chunk_shape,
    open_array,
    tree_metadata,
)
from jaxrm.checkpoints.checkpoint import Checkpoint, device_checksums, saved_steps
from jaxrm.checkpoints.saver import TIMEOUT_SECONDS, Saver, steps_to_keep
from jaxrm.json_files import write_json
from jaxrm.parallel import hosts
from jaxrm.parallel.placement import Index, clip, extent, whole
from jaxrm.parallel.sharding import MeshShape, Slot
from jaxrm.storage import buckets

logger = logging.getLogger(__name__)

_SAVES = itertools.count()
"""Each barrier needs a name of its own, which is the same in every process."""


class _Piece(NamedTuple):
    """A shard without its padding. It is a whole number of chunks."""

    path: Path
    slot: Slot
    chunk: list[int]
    place: Index
    values: np.ndarray


class BucketSaver(Saver):
    def __init__(self, folder: Path, keep: int, check_lease: Callable[[], None]) -> None:
        self.folder, self.keep, self._check_lease = folder, keep, check_lease
        self._thread = futures.ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending = None

    def save(self, checkpoint: Checkpoint, arrays: dict[str, dict[str, jax.Array]]) -> None:
        self.wait()
        self._checkpoint = checkpoint
        self._checksums = jax.device_get(device_checksums(arrays, checkpoint.groups))
        named = [(group, name) for group in sorted(arrays) for name in sorted(arrays[group])]
        pieces = []
        for turn, (group, name) in enumerate(named):
            array, slot = arrays[group][name], checkpoint.groups[group][name]
            chunk = chunk_shape(slot, MeshShape.of(cast(NamedSharding, array.sharding).mesh))
            for index, values in _own_shards(array, slot, turn):
                pieces.append(_Piece(checkpoint.folder / group / name, slot, chunk, index, values))
        # The exchange also keeps the others from uploading for a process 0 that was replaced.
        hosts.on_primary(self._check_lease)
        self._pending = self._thread.submit(self._upload, pieces)

    def _upload(self, pieces: list[_Piece]) -> None:
        checkpoint = self._checkpoint
        buckets.each(_upload_piece, pieces)
        pieces.clear()
        if jax.process_count() > 1:
            key = f"jaxrm-upload-{next(_SAVES)}"
            ocp.multihost.get_barrier_sync_fn()(key=key, timeout_ms=1000 * TIMEOUT_SECONDS)
        if not hosts.is_primary():
            return
        for group, slots in checkpoint.groups.items():
            if slots:
                write_json(checkpoint.folder / group / "_METADATA", tree_metadata(slots))
        self._check_lease()
        checkpoint.write_state(checkpoint.folder, self._checksums)
        steps = saved_steps(self.folder)
        for step in set(steps) - steps_to_keep(checkpoint, steps[-self.keep :]):
            remove_checkpoint(self.folder / str(step))


def _own_shards(array: jax.Array, slot: Slot, turn: int) -> Iterator[tuple[Index, np.ndarray]]:
    """Copies on the host, so that the array can be donated. Replicas take turns by array."""
    places = array.sharding.devices_indices_map(array.shape).values()
    replicas = max(collections.Counter(map(repr, places)).values())
    for shard in array.addressable_shards:
        index = clip(shard.index, slot.shape)
        if shard.replica_id == turn % replicas and all(extent(index)):
            yield index, np.array(np.asarray(shard.data)[whole(extent(index))])


def _upload_piece(piece: _Piece) -> None:
    """TensorStore encodes a block at a time into memory, from where its chunks are sent."""
    first = not any(part.start for part in piece.place)
    for block in blocks(piece.values.shape, piece.chunk):
        memory = ts.KvStore.open("memory://").result()
        spec = array_metadata(piece.slot, piece.chunk)
        store = open_array(memory, spec, dtype=piece.values.dtype, create=True)
        place: Any = tuple(
            slice(shard.start + part.start, shard.start + part.stop)
            for shard, part in zip(piece.place, block, strict=True)
        )
        store[place].write(piece.values[block]).result()
        for key in memory.list().result():
            if key != b".zarray" or first:
                buckets.write(piece.path / key.decode(), memory[key])
        first = False


def remove_checkpoint(folder: Path) -> None:
    """Its commit goes first, so that what a kill leaves never passes for a checkpoint."""
    buckets.delete(folder / STATE_FILE)
    buckets.remove_tree(folder)


def set_aside(folder: Path, aside: Path) -> None:
    def copy(name: str) -> None:
        buckets.call(folder / name, lambda fs, url: fs.cp_file(url, str(aside / name)))

    buckets.remove_tree(aside)
    buckets.each(copy, buckets.listing(folder))
    remove_checkpoint(folder)


def clear_uncommitted(folder: Path) -> None:
    names = buckets.listing(folder)
    for step in sorted({name.partition("/")[0] for name in names}):
        if step.isdecimal() and f"{step}/{STATE_FILE}" not in names:
            path = folder / step
            logger.warning("The checkpoint %s was left half written, and is removed.", path)
            buckets.remove_tree(path)
