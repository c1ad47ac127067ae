"""Remember that a kernel passed its check, so that later runs need not repeat it."""

import contextlib
import functools
import importlib.metadata
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import xxhash

import jaxrm
from jaxrm.nn.check import Comparison
from jaxrm.storage.paths import cache_folder


def failure_of(check: Callable[..., Comparison], device: jax.Device, **case: Any) -> str:
    """Return how `check(device=device, **case)` fails, or nothing if it passes or once passed.

    A pass holds for one kind of card, and for the same code, libraries and flags of XLA. A failure
    is never remembered, since its cause may be a passing one, such as a card that is in use.
    """
    card = device.device_kind, device.client.platform_version, os.environ.get("XLA_FLAGS")
    key = repr((check.__name__, sorted(case.items()), card, _software()))
    mark = cache_folder() / "checked" / xxhash.xxh3_128_hexdigest(key.encode())
    if os.path.exists(mark):
        return ""
    comparison = check(device=device, **case)
    if not comparison.ok:
        return str(comparison)
    with contextlib.suppress(OSError):  # A home folder may be read-only.
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
    return ""


@functools.cache
def _software() -> tuple[list[str], str]:
    """Return the versions of JAX's and NVIDIA's packages, and a hash of the code under check."""
    packages = ((one.name or "", one) for one in importlib.metadata.distributions())
    versions = [f"{n} {one.version}" for n, one in packages if n.startswith(("jax", "nvidia"))]
    root = Path(jaxrm.__file__).parent
    files = (path for part in ("nn", "models", "parallel") for path in (root / part).rglob("*.py"))
    source = b"".join(path.read_bytes() for path in sorted(files))
    return sorted(versions), xxhash.xxh3_128_hexdigest(source)
