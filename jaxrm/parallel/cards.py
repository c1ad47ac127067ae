"""Describe NVIDIA's GPUs well enough that XLA can compile for them on a machine without one."""

import dataclasses
from typing import Any

import jax
from jax.experimental import topologies

from jaxrm.errors import UserError

HOST = 8
"""The number of GPUs in one host."""


@dataclasses.dataclass(frozen=True)
class Card:
    """This describes a GPU's SXM model, with the numbers in XLA's `target_config/specs`."""

    kind: str
    capability: int
    memory: int
    bandwidth: int
    """The memory bandwidth, in bytes a second."""
    cores: int
    """The number of SMs."""
    lanes: int
    """The number of float32 units in an SM."""
    gigahertz: float
    cache: int
    """The size of the L2 cache, in bytes."""
    shared_memory: int
    """An SM's shared memory, in bytes. A block may have all but 1 KiB of it."""
    links: int
    """The number of NVLink links."""

    def devices(self, count: int) -> list[Any]:
        """Return devices that a mesh can be built on and a program compiled for, but not run on.

        Where there is no GPU, JAX must be held to the CPU, or its CUDA plugin fails to start.
        """
        hosts = -(-count // HOST)
        topology = f"1x{hosts}x{min(count, HOST)}"
        jax.devices()  # JAX looks for its plugins as it starts.
        try:
            description = topologies.get_topology_desc(
                platform="cuda", topology=topology, target_config=self._description()
            )
        except NotImplementedError:
            raise UserError(
                f"Compiling for the {self.kind} needs JAX's CUDA plugin, though no GPU: "
                "pip install 'jaxrm[cuda12]'."
            ) from None
        return list(description.devices)[:count]

    def _description(self) -> str:
        """Return XLA's `GpuTargetConfigProto` for this GPU, as text."""
        features = "ACCELERATED_FEATURES" if self.capability >= 9 else "NONE"
        capability = f"{{major: {self.capability} feature_extension: {features}}}"
        device = {
            "cuda_compute_capability": capability,
            "device_memory_size": self.memory,
            "memory_bandwidth": self.bandwidth,
            "core_count": self.cores,
            "fpus_per_core": self.lanes,
            "clock_rate_ghz": self.gigahertz,
            "l2_cache_size": self.cache,
            "shared_memory_per_core": self.shared_memory,
            "shared_memory_per_block_optin": self.shared_memory - 1024,
            **_EVERY_CARD,
        }
        if jax.__version_info__ >= (0, 11):  # Before, the libraries were named only further down.
            device |= {
                "name": f'"{self.kind}"',
                "dnn_version": '"9.29.0"',
                "runtime_version": '"12.9.0"',
                "driver_version": '"13.0.0"',
                "device_interconnect_info": f"{{active_links: {self.links}}}",
            }
        fields = " ".join(f"{name}: {value}" for name, value in device.items())
        return (
            f'gpu_device_info {{{fields}}} platform_name: "CUDA" '
            f'device_description_str: "{self.kind}" '
            "dnn_version_info {major: 9 minor: 29} runtime_version {major: 12 minor: 9}"
        )


_EVERY_CARD = {
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 49_152,
    "registers_per_block_limit": 65_536,
    "registers_per_core_limit": 65_536,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65_535,
    "block_dim_limit_z": 65_535,
}

_H100 = Card(
    kind="NVIDIA H100 80GB HBM3",
    capability=9,
    memory=84_942_979_072,
    bandwidth=3_352_320_000_000,
    cores=132,
    lanes=128,
    gigahertz=1.98,
    cache=52_428_800,
    shared_memory=233_472,
    links=18,
)

CARDS = {
    "h100": _H100,
    "h200": dataclasses.replace(
        _H100, kind="NVIDIA H200", memory=151_397_597_184, bandwidth=4_800_000_000_000
    ),
    "a100": Card(
        kind="NVIDIA A100-SXM4-80GB",
        capability=8,
        memory=85_100_068_864,
        bandwidth=2_039_040_000_000,
        cores=108,
        lanes=64,
        gigahertz=1.41,
        cache=41_943_040,
        shared_memory=167_936,
        links=12,
    ),
    "b200": Card(
        kind="NVIDIA B200",
        capability=10,
        memory=191_514_411_008,
        bandwidth=7_672_320_000_000,
        cores=148,
        lanes=128,
        gigahertz=1.965,
        cache=132_644_864,
        shared_memory=233_472,
        links=18,
    ),
}
