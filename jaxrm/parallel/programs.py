"""The one `shard_map` in which a model runs, and the compiler's options for it."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrm.parallel.sharding import WEIGHT_AXES

_GPU_OPTIONS: dict[str, Any] = {
    # What autotuning picks depends on timings, so two runs would round differently. It also
    # takes most of the compile time, and cuBLAS's own choices were 1 to 6% slower on an H100.
    # `xla_gpu_deterministic_ops` is not set, as it slowed a step by a third.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    # In a scan, this fusion runs a kernel twice if its result is both stacked and used.
    "xla_gpu_enable_dynamic_slice_fusion": False,
}
IN_PLACE: dict[str, Any] = {"xla_gpu_enable_dynamic_slice_fusion": True}
"""The option with which cuBLAS reads a layer's weights from their stack, and not from a copy. It
suits only a program whose loops stack no GEMM's result."""


def program(
    body: Callable[..., Any],
    mesh: Mesh,
    inputs: Any,
    outputs: Any,
    dtype: np.dtype,
    forward_only: bool = False,
    gpu_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Return `on_each_device(body, ...)` as a jitted function, with jaxrm's compiler options."""
    if forward_only and not _gathers(mesh):
        # A pass over few tokens takes as long as reading the weights, and a copy would triple that.
        # The dot merger would make one too, of the weights of Q, K and V side by side.
        gpu_options = IN_PLACE | {"xla_gpu_dot_merger_threshold_mb": 0}
    spread = on_each_device(body, mesh, inputs, outputs, dtype)
    return jax.jit(spread, compiler_options=compiler_options(mesh, gpu_options), **options)


def on_each_device(
    body: Callable[..., Any], mesh: Mesh, inputs: Any, outputs: Any, dtype: np.dtype
) -> Any:
    """Return a function that runs `body` on each device of the mesh, with that device's shards."""

    @functools.wraps(body)
    def precise(*args: Any) -> Any:
        # Left alone, accelerators round the inputs of float32 matmuls to fewer bits.
        with jax.default_matmul_precision("highest" if dtype == np.float32 else "default"):
            return body(*args)

    return jax.shard_map(precise, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def compiler_options(mesh: Mesh, gpu_options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return XLA's options for the programs that run a model.

    On a GPU, `gpu_options` replace the usual ones, and the user's `XLA_FLAGS` replace both.
    """
    kind = mesh.devices.flat[0].platform
    if kind == "cpu":
        # Emulated devices take turns on a few cores, so a long wait at a collective is no fault.
        return {
            "xla_cpu_collective_call_warn_stuck_seconds": 600,
            "xla_cpu_collective_call_terminate_timeout_seconds": 1800,
        }
    if kind != "gpu":
        return {}
    options = _GPU_OPTIONS | (_overlap_options() if _gathers(mesh) else {})
    options.update(gpu_options or {})
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in options.items() if f"--{name}" not in flags}


def _gathers(mesh: Mesh) -> bool:
    return any(mesh.shape.get(axis, 1) > 1 for axis in WEIGHT_AXES)


def _overlap_options() -> dict[str, Any]:
    """Gather a layer's weights, all at once, while the layer before it computes.

    The optimization level moves each gather one iteration ahead in the loop over layers. Unless the
    gathers are combined, they queue at its end, and the last finds no matmul to run beside.
    With only one collective in flight, it would also wait for the reduce-scatters.
    """
    options: dict[str, Any] = {
        "xla_gpu_all_gather_combine_threshold_bytes": 1 << 30,
        "xla_gpu_enable_all_gather_combine_by_dim": False,
        "xla_gpu_experimental_parallel_collective_overlap_limit": 8,
    }
    if jax.config.values["jax_optimization_level"] == "UNKNOWN":
        levels = getattr(jax, "CompilerEffortLevel", None)  # JAX 0.10 takes XLA's number for O1.
        options["optimization_level"] = levels.O1 if levels else 19
    return options
