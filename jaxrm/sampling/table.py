"""A table on the devices, whose slots keep parts of a cache from one program to the next."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jaxrm.models.forward import ROWS, ShardedForward
from jaxrm.sampling.programs import PER_DEVICE


class Table:
    """A tree of [layers, slots, ...]. Each data shard reads and writes only its own slots."""

    def __init__(self, forward: ShardedForward, like: Any, leading_axes: int) -> None:
        """The arrays of `like` have so many axes in place of the slots."""
        sharding = NamedSharding(forward.mesh, PER_DEVICE)

        def empty(a: Any) -> jax.Array:
            return jnp.zeros((a.shape[0], 1, *a.shape[1 + leading_axes :]), a.dtype)

        def grow(arrays: Any, more: int) -> Any:
            padding = [(0, 0), (0, more)]
            return jax.tree.map(lambda a: jnp.pad(a, padding + [(0, 0)] * (a.ndim - 2)), arrays)

        def read(arrays: Any, slots: jax.Array) -> Any:
            return jax.tree.map(lambda a: a.at[:, slots].get(mode="fill", fill_value=0), arrays)

        def write(arrays: Any, slots: jax.Array, new: Any) -> Any:
            return jax.tree.map(lambda a, b: a.at[:, slots].set(b, mode="drop"), arrays, new)

        self._arrays = jax.jit(lambda: jax.tree.map(empty, like), out_shardings=sharding)()
        self._grow = jax.jit(grow, static_argnums=1, out_shardings=sharding)
        self._read = forward.compile(read, (PER_DEVICE, ROWS), PER_DEVICE)
        inputs = (PER_DEVICE, ROWS, PER_DEVICE)
        self._write = forward.compile(write, inputs, PER_DEVICE, donate_argnums=0)
        self.size = 1
        self.slot_bytes = sum(a.nbytes for a in jax.tree.leaves(self._arrays)) // forward.mesh.size

    def reserve(self, least: int, wanted: int, budget: int) -> None:
        """Grow to `wanted` slots if `budget` bytes allow it. Powers of two seldom compile anew."""
        affordable = 1 << max(budget // max(self.slot_bytes, 1), 1).bit_length() - 1
        size = max(least, min(1 << (wanted - 1).bit_length(), affordable))
        if size > self.size:
            self._arrays, self.size = self._grow(self._arrays, size - self.size), size

    def read(self, slots: jax.Array) -> Any:
        return self._read(self._arrays, slots) if self.slot_bytes else {}

    def write(self, slots: jax.Array, new: Any) -> None:
        if self.slot_bytes:
            self._arrays = self._write(self._arrays, slots, new)
