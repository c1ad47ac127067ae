"""Check a device's FP8 GEMMs, on operands that FP8 holds exactly."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxrm.nn.check import Comparison, Results, compare
from jaxrm.nn.linear.fp8 import project_in_fp8
from jaxrm.nn.linear.lora import project_with_factors
from jaxrm.nn.weight import FLOAT32
from jaxrm.parallel.programs import program
from jaxrm.parallel.sharding import MeshShape

_TOKENS, _INPUTS, _OUTPUTS, _RANK = 520, 4096, 1000, 8


@functools.cache
def compare_with_float32(device: jax.Device, dtype: np.dtype) -> Comparison:
    """Compare both passes of a projection in FP8, with LoRA, to the same in float32."""
    rng = np.random.default_rng(0)

    def random(rows: int, columns: int, unit: float) -> np.ndarray:
        """Draw integers of three bits, times a power of two for each row."""
        units = unit * 2.0 ** rng.integers(-2, 3, (rows, 1))
        return (rng.integers(-7, 8, (rows, columns)) * units).astype(FLOAT32)

    x, dy = random(_TOKENS, _INPUTS, 1 / 4), random(_TOKENS, _OUTPUTS, 1 / 64)
    kernel = random(_OUTPUTS, _INPUTS, 1 / 256)
    factors = random(_RANK, _INPUTS, 1 / 256), random(_OUTPUTS, _RANK, 1 / 16)
    inputs = jax.device_put((x, kernel, factors, dy), device)

    def runner(project: Callable[..., jax.Array], dtype: np.dtype) -> Callable[[], Results]:
        def both_passes(*arrays: jax.Array) -> Results:
            *operands, dy = jax.tree.map(lambda array: array.astype(dtype), arrays)
            y, backward = jax.vjp(project, *operands)
            dx, d_kernel, (da, db) = backward(dy)
            return {"values": y, "dx": dx, "dkernel": d_kernel, "da": da, "db": db}

        compiled = program(both_passes, MeshShape().build([device]), P(), P(), dtype)
        return functools.partial(compiled, *inputs)

    expected = runner(project_with_factors, FLOAT32)()
    # Whatever the compute type, the GEMM's own sums are about as exact as bfloat16.
    return compare(runner(project_in_fp8, dtype), expected, np.dtype(jnp.bfloat16))
