"""Each attention path on this device, against the portable path in float32."""

import json
import os
import subprocess
import sys
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxrm.doctor import Finding
from jaxrm.nn.attention import AttentionPath, Needs
from jaxrm.nn.attention.backends import BACKENDS
from jaxrm.nn.attention.check import compare_with_portable
from jaxrm.parallel.runtime import Hardware

CASES: dict[str, Any] = {
    "heads of 128 with a window": {"head_dim": 128, "group": 4},
    "heads of 256 with a soft cap": {"head_dim": 256, "group": 2, "soft_cap": 5.0},
    "heads of 64": {"head_dim": 64, "group": 1, "windowed": False},
}


def check(mesh: Mesh, path: AttentionPath, seconds: float) -> Finding:
    """Mosaic waits on barriers, where a fault hangs. So it gets a process, for `seconds`."""
    hardware, device = Hardware.of(mesh), mesh.local_devices[0]
    # In float32 the portable path would be compared with itself.
    dtype = jnp.dtype(jnp.bfloat16) if path == "portable" else hardware.compute_type("auto")
    obstacles = {
        name: BACKENDS[path].obstacle(hardware, dtype, Needs(case["head_dim"], "soft_cap" in case))
        for name, case in CASES.items()
    }
    names = [name for name in CASES if not obstacles[name]]
    if not names:
        return Finding("skipped", next(iter(obstacles.values())))
    if path == "portable" or hardware.platform == "cpu":  # One program serves every head size.
        names = names[:1]
    if path != "mosaic":
        return compare(device, path, dtype.name, *names)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # This process has most of the card.
    environment["JAX_PLATFORMS"] = "cpu" if hardware.platform == "cpu" else "cuda,cpu"
    command = [
        sys.executable,
        "-m",
        __name__,
        str(device.local_hardware_id),
        path,
        dtype.name,
        *names,
    ]
    try:
        child = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=seconds, check=False
        )
    except subprocess.TimeoutExpired:
        return Finding("failed", f"no answer in {seconds:g} s, so its process was stopped")
    if child.returncode:
        return Finding("failed", f"its process failed: {child.stderr[-300:] or child.returncode}")
    return Finding(*json.loads(child.stdout.splitlines()[-1]))


def compare(device: jax.Device, path: Any, dtype: str, *names: str) -> Finding:
    found = {name: compare_with_portable(path, device, dtype, **CASES[name]) for name in names}
    errors = {name: comparison.errors for name, comparison in found.items()}
    figures = {"dtype": dtype, "tolerance": found[names[0]].tolerance, "errors": errors}
    faults = [f"{name}: {comparison}" for name, comparison in found.items() if not comparison.ok]
    if faults:
        return Finding("failed", "; ".join(faults), figures)
    values = max(case["values"] for case in errors.values())
    gradients = max(case[name] for case in errors.values() for name in ("dq", "dk", "dv"))
    how = ", interpreted" if path != "portable" and device.platform == "cpu" else ""
    summary = f"values are off by {values:.1e} and gradients by {gradients:.1e} in {dtype}{how}"
    return Finding("passed", summary, figures)


if __name__ == "__main__":
    jax.config.update("jax_cuda_visible_devices", sys.argv[1])
    print(json.dumps(compare(jax.devices()[0], *sys.argv[2:])))
