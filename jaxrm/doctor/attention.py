"""Each attention path on this device, against the portable path in float32."""

from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh

from jaxrm.doctor import Finding
from jaxrm.nn.attention import BackendName, Requirements
from jaxrm.nn.attention.backends import BACKENDS
from jaxrm.nn.attention.check import compare_with_portable
from jaxrm.parallel.runtime import Hardware

CASES: dict[str, Any] = {
    "heads of 128 with a window": {"head_dim": 128, "group": 4},
    "heads of 256 with a soft cap": {"head_dim": 256, "group": 2, "soft_cap": 5.0},
    "heads of 64": {"head_dim": 64, "group": 1, "windowed": False},
}


def check(mesh: Mesh, path: BackendName) -> Finding:
    hardware, device = Hardware.of(mesh), mesh.local_devices[0]
    # In float32 the portable path would be compared with itself.
    dtype = jnp.dtype(jnp.bfloat16) if path == "portable" else hardware.compute_type("auto")
    obstacles = {
        name: BACKENDS[path].unsupported_reason(
            hardware, dtype, Requirements(case["head_dim"], "soft_cap" in case)
        )
        for name, case in CASES.items()
    }
    names = [name for name in CASES if not obstacles[name]]
    if not names:
        return Finding("skipped", next(iter(obstacles.values())))
    if path == "portable" or hardware.platform == "cpu":  # One program serves every head size.
        names = names[:1]
    found = {name: compare_with_portable(path, device, dtype, **CASES[name]) for name in names}
    errors = {name: comparison.errors for name, comparison in found.items()}
    figures = {"dtype": dtype.name, "tolerance": found[names[0]].tolerance, "errors": errors}
    faults = [f"{name}: {comparison}" for name, comparison in found.items() if not comparison.ok]
    if faults:
        return Finding("failed", "; ".join(faults), figures)
    values = max(case["values"] for case in errors.values())
    gradients = max(case[name] for case in errors.values() for name in ("dq", "dk", "dv"))
    how = ", interpreted" if path != "portable" and device.platform == "cpu" else ""
    summary = f"values are off by {values:.1e} and gradients by {gradients:.1e} in {dtype}{how}"
    return Finding("passed", summary, figures)
