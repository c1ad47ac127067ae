"""Each attention path on this device, against the portable path in float32."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrm.doctor.result import Finding, skipped
from jaxrm.nn.attention import AttentionPath, Needs
from jaxrm.nn.attention.backends import BACKENDS
from jaxrm.nn.attention.check import compare_with_portable
from jaxrm.parallel.runtime import Hardware

CASES: dict[str, Any] = {
    "heads of 128 with a window": {"head_dim": 128, "group": 4},
    "heads of 256 with a soft cap": {"head_dim": 256, "group": 2, "soft_cap": 5.0},
    "heads of 64": {"head_dim": 64, "group": 1, "windowed": False},
}


def check(mesh: Mesh, path: AttentionPath) -> Finding:
    hardware = Hardware.of(mesh)
    # In float32 the portable path would be compared with itself.
    dtype = jnp.dtype(jnp.bfloat16) if path == "portable" else hardware.compute_type("auto")
    reasons = {name: _why_not(path, hardware, dtype, case) for name, case in CASES.items()}
    names = [name for name, reason in reasons.items() if not reason]
    if not names:
        return skipped(str(next(iter(reasons.values()))))
    if path == "portable" or hardware.platform == "cpu":  # One program serves every head size.
        names = names[:1]
    device = mesh.local_devices[0]
    found = {n: compare_with_portable(path, device, dtype, **CASES[n]) for n in names}
    tolerance = found[names[0]].tolerance
    errors = {name: comparison.errors for name, comparison in found.items()}
    figures = {"dtype": dtype.name, "tolerance": tolerance, "errors": errors}
    if faults := [f"{name}: {one}" for name, one in found.items() if not one.ok]:
        return Finding("; ".join(faults), figures, "failed")
    values = max(case["values"] for case in errors.values())
    gradients = max(case[name] for case in errors.values() for name in ("dq", "dk", "dv"))
    how = ", interpreted" if path == "pallas" and hardware.platform == "cpu" else ""
    summary = f"values are off by {values:.1e} and gradients by {gradients:.1e} in {dtype.name}"
    return Finding(summary + how, figures)


def _why_not(path: AttentionPath, hardware: Hardware, dtype: np.dtype, case: Any) -> str:
    return BACKENDS[path].obstacle(hardware, dtype, Needs(case["head_dim"], "soft_cap" in case))
