"""Start JAX: devices, other hosts, the compilation cache and the compute type."""

import contextlib
import ctypes
import dataclasses
import functools
import importlib.util
import logging
import math
import os
import platform
import subprocess
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from jaxrm.errors import UserError
from jaxrm.parallel.sharding import AUTO, MeshShape, devices_in_host
from jaxrm.storage.paths import cache_folder

logger = logging.getLogger(__name__)

JAX_SHARE = 0.75
"""The share of a GPU's memory that JAX takes by default."""
TRAINING_SHARE = 0.9
"""The share for training. The rest is for the driver and NCCL, which allocate outside JAX."""
_SHARE_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_ASSUMED_MEMORY = 16 << 30
PROGRAM_CACHE_BYTES = 1 << 30


def start(mesh: str, cpu_devices: int | None) -> Mesh:
    """Start JAX, and return a mesh of all devices, or of `cpu_devices` emulated ones per process.

    The mesh `auto` has `fsdp` within a host and `dp` across hosts.
    """
    emulate(cpu_devices)
    if _only_cpu() and platform.libc_ver()[0] == "glibc":
        _keep_freed_memory()
    devices = jax.devices()
    _choose_compilation_cache()
    if cpu_devices is not None:
        devices = [
            device
            for process in range(jax.process_count())
            for device in jax.local_devices(process_index=process, backend="cpu")[:cpu_devices]
        ]
    if mesh == AUTO:
        return MeshShape.spreading(len(devices), devices_in_host(devices))[0].build(devices)
    return MeshShape.parse(mesh, len(devices)).build(devices)


def memory_share(default: float) -> float:
    """Return the share of a GPU's memory that the user has told JAX to take, or else `default`."""
    for name in filter(os.getenv, _SHARE_VARIABLES):
        with contextlib.suppress(ValueError):
            share = float(os.environ[name])
            if 0 < share < math.inf:
                return share
        raise UserError(f"{name} must be a share such as 0.9, not {os.environ[name]!r}.")
    return default


@contextlib.contextmanager
def taking_most_memory() -> Iterator[None]:
    """Have JAX take `TRAINING_SHARE` of a GPU if it starts inside, unless the user set a share.

    The variable is removed afterwards, as JAX refuses to start in a child that has both spellings.
    """
    if memory_share(default=0):
        yield
        return
    os.environ[_SHARE_VARIABLES[0]] = str(TRAINING_SHARE)
    try:
        yield
    finally:
        del os.environ[_SHARE_VARIABLES[0]]


def emulate(cpu_devices: int | None) -> None:
    """Have JAX use so many emulated CPU devices, unless that is None."""
    if cpu_devices is None:
        return
    if cpu_devices < 1:
        raise UserError(f"--cpu-devices must be at least 1, not {cpu_devices}.")
    try:
        jax.config.update("jax_num_cpu_devices", cpu_devices)
        jax.config.update("jax_platforms", "cpu")
    except RuntimeError:  # JAX has started already, and its devices are fixed.
        available = jax.local_device_count("cpu")
        if available < cpu_devices:
            raise UserError(
                f"cpu_devices is {cpu_devices}, but JAX has already started with {available}. "
                f"Set the environment variable JAX_NUM_CPU_DEVICES={cpu_devices} before Python "
                "starts."
            ) from None


def _only_cpu() -> bool:
    """Return whether JAX will have only CPUs, without starting it.

    Its threads pick their allocator's arenas as they start, so `_keep_freed_memory` comes first.
    """
    plugins = map(importlib.util.find_spec, ("jax_plugins", "libtpu"))
    return jax.config.values["jax_platforms"] == "cpu" or not any(plugins)


def _keep_freed_memory() -> None:
    """Have glibc keep the memory that XLA frees after each program.

    Mapping it anew can take a third of a step.
    """
    trim_threshold, mmap_max, arena_max = -1, -4, -8  # From malloc.h.
    for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
        ctypes.CDLL(None).mallopt(option, value)


def _choose_compilation_cache() -> None:
    """Turn on JAX's persistent compilation cache, with a cap, for a process that is alone.

    Several processes keep none by default, so that they all compile each program. Only process 0
    writes to a cache. On GPUs, XLA shares a program's autotuning out among the processes, and one
    that compiles waits a day for one that had a hit. A shared folder doesn't rule that out: another
    run may add the program between two processes' look-ups.
    """
    folder = jax.config.values["jax_compilation_cache_dir"]
    if jax.process_count() > 1:
        if folder and jax.default_backend() == "gpu":
            if jax.process_index() == 0 and jax.config.values["jax_enable_compilation_cache"]:
                logger.warning("Several processes on GPUs can't use the compile cache %s.", folder)
            jax.config.update("jax_enable_compilation_cache", False)
            compilation_cache.reset_cache()  # JAX reads that setting once.
    elif folder is None:
        # JAX 0.10 saves nothing under a cap in a folder that was ever filled without one.
        folder = cache_folder() / "programs"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        if "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ:
            jax.config.update("jax_compilation_cache_max_size", PROGRAM_CACHE_BYTES)


@dataclasses.dataclass(frozen=True)
class Hardware:
    """This describes one device, for the choices of compute type, backends and micro-batch."""

    platform: str
    memory: int
    """The number of bytes that one device may use."""
    capability: float = 0.0
    """An NVIDIA GPU's compute capability."""

    @classmethod
    def of(cls, mesh: Mesh) -> "Hardware":
        """Describe the mesh's devices.

        Every process must get the same answer, which is why a CPU's free memory is not used.
        """
        device = mesh.local_devices[0]
        if device.platform == "cpu":
            total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
            return cls("cpu", total // len(mesh.local_devices))
        is_nvidia = "cuda" in device.client.platform_version.lower()
        capability = float(device.compute_capability) if is_nvidia else 0.0
        limit = (device.memory_stats() or {}).get("bytes_limit")
        return cls(device.platform, limit or _unreported_memory(), capability)

    @property
    def has_fp8(self) -> bool:
        """Whether it has FP8 GEMMs, as NVIDIA's cards do from Ada on."""
        return self.capability >= 8.9

    def compute_type(self, name: str) -> np.dtype:
        """Return the type called `name`. `auto` is bfloat16 where an accelerator supports it."""
        if name == "auto":
            has_bfloat16 = self.platform != "cpu" and not 0 < self.capability < 8
            name = "bfloat16" if has_bfloat16 else "float32"
        return jnp.dtype(name)


@functools.cache
def _unreported_memory() -> int:
    """Estimate a GPU's usable memory, where the allocator reports no limit.

    That is so with `XLA_PYTHON_CLIENT_ALLOCATOR=platform`.
    """
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
        card = min(map(int, answer.stdout.split())) << 20
    except (OSError, ValueError, subprocess.SubprocessError):
        card = _ASSUMED_MEMORY
        logger.warning(
            "The device does not say how much memory it has, so %d GiB is assumed. "
            "--train.micro_batch_tokens and --train.remat override what follows from that.",
            card >> 30,
        )
    return int(card * memory_share(JAX_SHARE))
