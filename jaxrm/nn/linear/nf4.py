"""Hold a frozen kernel in four bits, with the code books and the blocks of bitsandbytes."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxrm.errors import UserError
from jaxrm.nn.weight import FLOAT32, WeightFactory
from jaxrm.parallel.sharding import HEAD_AXES

BLOCK = 64
"""The number of consecutive entries of a flattened kernel that share a scale."""

CODE_BOOKS = {
    "nf4": np.array(
        [
            -1.0,
            -0.6961928009986877,
            -0.5250730514526367,
            -0.39491748809814453,
            -0.28444138169288635,
            -0.18477343022823334,
            -0.09105003625154495,
            0.0,
            0.07958029955625534,
            0.16093020141124725,
            0.24611230194568634,
            0.33791524171829224,
            0.44070982933044434,
            0.5626170039176941,
            0.7229568362236023,
            1.0,
        ],
        FLOAT32,
    ),
    # FP4 is only read, from checkpoints that bitsandbytes saved.
    "fp4": (np.outer([1, -1], [0, 1 / 16, 8, 12, 4, 6, 2, 3]).ravel() / 12).astype(FLOAT32),
}


def run_length(inputs: int) -> int:
    """Return how many consecutive entries of a row always lie in one block, and share a scale.

    This is less than `BLOCK` where blocks span rows.
    """
    return math.gcd(inputs, BLOCK)


class FourBitKernel(nnx.Module):
    """In this kernel, `codes` holds two entries a byte, and `scales` has one for each run.

    A run is `run_length` entries of a row. Entries are paired along the axis that is gathered, so
    that no byte spans two devices of `tp`. For the same reason, the scales are never split by
    inputs over `tp`.
    """

    def __init__(
        self, make: WeightFactory, shape: tuple[int, int], axes: tuple[str | None, str | None]
    ) -> None:
        self.quant_type = make.quant_type
        self.run = run_length(shape[1])
        self.packed_axis = axes.index("embed")
        if shape[self.packed_axis] % 2:
            raise UserError(f"A model of odd width ({shape[self.packed_axis]}) can't be quantized.")
        halved = tuple(size // 2 if i == self.packed_axis else size for i, size in enumerate(shape))
        self.codes = dataclasses.replace(make, frozen_type=np.dtype("uint8")).matrix(halved, axes)
        self.scales = dataclasses.replace(make, frozen_type=FLOAT32).matrix(
            (shape[0], shape[1] // self.run), axes if self.packed_axis == 1 else ("embed", None)
        )

    def gathered(self, dtype: DTypeLike) -> Float[Array, "outputs inputs"]:
        """Gather the kernel in four bits, as `Weight.gathered` would, and dequantize it."""
        packed, scales = self.codes.gathered(jnp.uint8), self.scales.gathered(jnp.float32)
        codes = jnp.stack([packed >> 4, packed & 15], self.packed_axis + 1)
        outputs = len(scales)
        codes = codes.reshape(outputs, -1)
        if self.packed_axis == 0:
            scales = self._local_scales(scales, codes.shape[1])
        values = jnp.asarray(CODE_BOOKS[self.quant_type]).at[codes].get(mode="promise_in_bounds")
        values = values.reshape(*scales.shape, -1) * scales[..., None]
        return values.reshape(outputs, -1).astype(dtype)

    def _local_scales(self, scales: Array, inputs: int) -> Array:
        """Return the scales of this device's inputs, which may begin inside a run.

        Padding gets zeros.
        """
        run = math.gcd(self.run, inputs)
        scales = jnp.repeat(scales, self.run // run, axis=1)
        count = inputs // run
        scales = jnp.pad(scales, ((0, 0), (0, count * lax.axis_size(HEAD_AXES) - scales.shape[1])))
        return lax.dynamic_slice_in_dim(scales, lax.axis_index(HEAD_AXES) * count, count, axis=1)
