"""The devices that JAX finds, and whether all hosts are alike."""

from pathlib import Path

import jax
from jax.sharding import Mesh

from jaxrm.doctor import versions
from jaxrm.doctor.result import Finding
from jaxrm.parallel import hosts
from jaxrm.parallel.runtime import Hardware
from jaxrm.parallel.sharding import MeshShape

DEVICE_FILES = Path("/dev")


def check(mesh: Mesh) -> Finding:
    hardware, kind = hosts.together(lambda: Hardware.of(mesh)), mesh.local_devices[0].device_kind
    facts = {
        "--mesh": str(MeshShape.of(mesh)),
        "their devices": (kind, len(mesh.local_devices)),
        "their versions": versions.installed(),
    }
    hosts.require_same(facts, "Every host needs the same command, packages and devices.")
    figures = {
        "platform": hardware.platform,
        "kind": kind,
        "devices": mesh.size,
        "processes": jax.process_count(),
        "mesh": facts["--mesh"],
        "usable_bytes": hardware.memory,
        "compute_capability": hardware.capability or None,
        "compute_type": hardware.compute_type("auto").name,
    }
    asked_for_cpu = jax.config.values["jax_platforms"] == "cpu"
    if hardware.platform == "cpu" and not asked_for_cpu and any(DEVICE_FILES.glob("nvidia[0-9]*")):
        advice = "Install the extra `cuda12` or `cuda13`, or set JAX_PLATFORMS=cpu."
        return Finding(f"There is an NVIDIA GPU, but JAX uses the CPU. {advice}", figures, "failed")
    processes = "1 process" if jax.process_count() == 1 else f"{jax.process_count()} processes"
    return Finding(
        f"{mesh.size} x {kind} in {processes}, as {figures['mesh']}; "
        f"each may use {hardware.memory / 2**30:.1f} GiB",
        figures,
    )
