"""This check compares each attention backend on this device with the portable one in float32."""

from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh

from jaxrm.doctor import CheckResult
from jaxrm.nn.attention import BackendName, Requirements
from jaxrm.nn.attention.backends import BACKENDS
from jaxrm.nn.attention.check import compare_with_portable
from jaxrm.parallel.runtime import Hardware

CASES: dict[str, Any] = {
    "heads of 128 with a window": {"head_dim": 128, "group": 4},
    "heads of 256 with a soft cap": {"head_dim": 256, "group": 2, "soft_cap": 5.0},
    "heads of 64": {"head_dim": 64, "group": 1, "windowed": False},
}


def check(mesh: Mesh, backend: BackendName) -> CheckResult:
    """Check a backend's values and gradients, or skip it if this device can't run it."""
    hardware, device = Hardware.of(mesh), mesh.local_devices[0]
    # In float32 the portable backend would be compared with itself.
    dtype = jnp.dtype(jnp.bfloat16) if backend == "portable" else hardware.compute_type("auto")
    reasons = {
        name: BACKENDS[backend].unsupported_reason(
            hardware, dtype, Requirements(case["head_dim"], "soft_cap" in case)
        )
        for name, case in CASES.items()
    }
    names = [name for name in CASES if not reasons[name]]
    if not names:
        return CheckResult("skipped", next(iter(reasons.values())))
    if backend == "portable" or hardware.platform == "cpu":  # One program serves every head size.
        names = names[:1]
    comparisons = {
        name: compare_with_portable(backend, device, dtype, **CASES[name]) for name in names
    }
    errors = {name: comparison.errors for name, comparison in comparisons.items()}
    metrics = {"dtype": dtype.name, "tolerance": comparisons[names[0]].tolerance, "errors": errors}
    faults = [
        f"{name}: {comparison}" for name, comparison in comparisons.items() if not comparison.ok
    ]
    if faults:
        return CheckResult("failed", "; ".join(faults), metrics)
    values = max(case["values"] for case in errors.values())
    gradients = max(case[name] for case in errors.values() for name in ("dq", "dk", "dv"))
    how = ", interpreted" if backend != "portable" and device.platform == "cpu" else ""
    summary = f"values are off by {values:.1e} and gradients by {gradients:.1e} in {dtype}{how}"
    return CheckResult("passed", summary, metrics)
