"""Cut an array on the host into blocks, and join a block from the parts that it overlaps."""

import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jaxrm.parallel.placement import Index, Reader, clip, extent, whole


def cells(index: Index, cell: Sequence[int], shape: Sequence[int]) -> Iterator[Index]:
    """Cut an array into a grid of blocks of the shape `cell`, and yield those that `index` meets.

    They come in row-major order.
    """
    starts = (
        range(part.start // size * size, part.stop, size)
        for part, size in zip(index, cell, strict=True)
    )
    for corner in itertools.product(*starts):
        block = tuple(slice(start, start + size) for start, size in zip(corner, cell, strict=True))
        yield clip(block, tuple(shape))


def tiles(shape: Sequence[int], values: int, grain: Sequence[int] = ()) -> Iterator[Index]:
    """Cover an array with blocks of up to `values` values, or else of one `grain`.

    Without a grain, the blocks are consecutive runs of the array in row-major order.
    """
    block = list(grain or [1] * len(shape))
    for axis in reversed(range(len(shape))):
        room = min(values // math.prod(block), math.ceil(shape[axis] / block[axis]))
        block[axis] *= max(room, 1)
    return cells(whole(tuple(shape)), block, shape)


def copy_overlap(source: np.ndarray, held: Index, target: np.ndarray, wanted: Index) -> None:
    """Copy the part that two blocks of one array share.

    `source` holds the block at the index `held`, and `target` the one at `wanted`.
    """
    target[_inside(wanted, held)] = source[_inside(held, wanted)]


def _inside(block: Index, other: Index) -> Index:
    """Return the index, counted from the corner of `block`, of what `other` covers of it."""
    pairs = zip(block, other, strict=True)
    return tuple(slice(max(b.start - a.start, 0), max(b.stop - a.start, 0)) for a, b in pairs)


def shard_reader(array: jax.Array) -> Reader:
    """Return a reader of an array that this process holds whole. It runs no device program.

    JAX copies a shard to the host once, and keeps that copy for as long as the array.
    """
    shards = [shard for shard in array.addressable_shards if not shard.replica_id]

    def read(index: Index) -> np.ndarray:
        if len(shards) == 1:
            return np.asarray(shards[0].data)[index]
        block = np.empty(extent(index), array.dtype)
        for shard in shards:
            copy_overlap(np.asarray(shard.data), clip(shard.index, array.shape), block, index)
        return block

    return read
