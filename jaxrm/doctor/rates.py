"""How fast each device multiplies and each mesh axis carries, and whether the answers are right."""

import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxrm.doctor.result import Finding, skipped
from jaxrm.errors import RunError
from jaxrm.parallel import hosts, runtime
from jaxrm.parallel.programs import compiler_options
from jaxrm.parallel.sharding import AXES

REPEATS = 5
PRODUCT_TOLERANCE = 1e-2
"""Rounding to bfloat16 gives 0.002."""


def matmul(mesh: Mesh) -> Finding:
    """Every device is timed, since the slowest sets the pace of a step."""
    hardware = runtime.Hardware.of(mesh)
    dtype, size = hardware.compute_type("auto"), 1024 if hardware.platform == "cpu" else 8192
    square = np.random.default_rng(0).standard_normal((size, size), np.float32).astype(dtype)
    own = hosts.together(lambda: [_product_rate(square, device) for device in mesh.local_devices])
    rates = hosts.gather_later([round(rate / 1e6) for rate in own])() / 1e6
    process, device = np.unravel_index(rates.argmin(), rates.shape)
    summary = f"{np.median(rates):.3g} TFLOP/s a device in {dtype.name}"
    if mesh.size > 1:
        summary += f"; the slowest, device {device} of process {process}, has {rates.min():.3g}"
    return Finding(summary, {"tflops": rates.tolist(), "dtype": dtype.name, "size": size})


def _product_rate(square: np.ndarray, device: jax.Device) -> float:
    placed = jax.device_put(square, device)
    seconds, product = _timed(lambda: jnp.matmul(placed, placed, precision="highest"))
    expected = square[:8].astype(np.float32) @ square.astype(np.float32)
    error = np.linalg.norm(np.asarray(product[:8], np.float32) - expected)
    if not error <= PRODUCT_TOLERANCE * np.linalg.norm(expected):
        raise RunError(f"{device} multiplies wrongly: its product is not the host's.")
    return 2 * len(square) ** 3 / seconds


def bandwidth(mesh: Mesh, axis: str) -> Finding:
    """An all-gather along `axis`, in all of its groups at once, as a step does it."""
    size = mesh.shape[axis]
    if size == 1:
        return skipped("the axis has one device")
    gathered_bytes = 2**22 if mesh.local_devices[0].platform == "cpu" else 2**28
    words = gathered_bytes // 4 // size

    def sharded(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        mapped = jax.shard_map(function, mesh=mesh, in_specs=P(AXES), out_specs=P(AXES))
        return jax.jit(mapped, compiler_options=compiler_options(mesh))

    def count_wrong(gathered: jax.Array) -> jax.Array:
        return jax.lax.psum((gathered != jnp.arange(size * words)).sum(keepdims=True), AXES)

    pieces = sharded(lambda: jax.lax.axis_index(axis) * words + jnp.arange(words))()
    gather = sharded(lambda piece: jax.lax.all_gather(piece, axis, tiled=True))
    seconds, gathered = _timed(lambda: gather(pieces))
    if wrong := sharded(count_wrong)(gathered).addressable_data(0).item():
        raise RunError(f"{wrong} of the words that were sent along {axis} arrived changed.")
    received = 4 * words * (size - 1)
    return Finding(
        f"{received / seconds / 1e9:.3g} GB/s into each of {size} devices",
        {"gb_per_second": received / seconds / 1e9, "devices": size, "bytes": received},
    )


def _timed(action: Callable[[], jax.Array]) -> tuple[float, jax.Array]:
    """The median of several runs after the one that compiles, and the last result."""
    times = []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        result = action().block_until_ready()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]), result
