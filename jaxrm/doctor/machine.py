"""The checks that need no model: packages, devices, their speed, and the output folder."""

import contextlib
import importlib.metadata
import itertools
import platform
import secrets
import shutil
import statistics
import timeit
import tomllib
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from packaging.requirements import Requirement

from jaxrm.doctor import Finding
from jaxrm.errors import RunError
from jaxrm.parallel import hosts
from jaxrm.parallel.programs import program
from jaxrm.parallel.runtime import Hardware
from jaxrm.parallel.sharding import AXES, MeshShape
from jaxrm.storage.locks import require_locks
from jaxrm.storage.paths import locate

DEVICE_FILES = Path("/dev")
PRODUCT_TOLERANCE = 1e-2
"""Rounding to bfloat16 gives 0.002."""
_BACKENDS = ("jaxlib", "jax-cuda", "libtpu", "nvidia-cudnn-cu", "nvidia-nccl")


def versions() -> Finding:
    found, faults = installed(), []
    for needed in requirements():
        version = found.get(needed.name)
        if not version or not needed.specifier.contains(version, prereleases=True):
            faults.append(f"{needed.name} is {version or 'missing'}, and jaxrm needs {needed}")
    if faults:
        return Finding("failed", "; ".join(faults), found)
    headline = (f"{name} {found[name]}" for name in ("python", "jax", "flax", "transformers"))
    return Finding("passed", ", ".join(headline), found)


def installed() -> dict[str, str]:
    """Read without importing, so that a package that can't be imported is listed too."""
    wanted = {"jaxrm", *(needed.name for needed in requirements())}
    found: dict[str, str] = {}
    for package in importlib.metadata.distributions():
        name = (package.name or "").lower().replace("_", "-")
        if name in wanted or name.startswith(_BACKENDS):
            found.setdefault(name, package.version)  # The first on the path is the one imported.
    return {"python": platform.python_version()} | dict(sorted(found.items()))


def requirements() -> list[Requirement]:
    """A checkout's own list, which may be newer than its install's, or else the install's."""
    file = Path(__file__).parents[2] / "pyproject.toml"
    project = tomllib.loads(file.read_text()).get("project", {}) if file.exists() else {}
    is_ours = project.get("name") == "jaxrm"
    lines = project["dependencies"] if is_ours else importlib.metadata.requires("jaxrm") or []
    requirements = map(Requirement, lines)
    return [one for one in requirements if one.marker is None or one.marker.evaluate({"extra": ""})]


def devices(mesh: Mesh) -> Finding:
    hardware, kind = hosts.together(lambda: Hardware.of(mesh)), mesh.local_devices[0].device_kind
    shape, own = str(MeshShape.of(mesh)), (kind, len(mesh.local_devices))
    facts = {"--mesh": shape, "their devices": own, "their versions": installed()}
    hosts.require_same(facts, "Every host needs the same command, packages and devices.")
    figures = {
        "platform": hardware.platform,
        "kind": kind,
        "devices": mesh.size,
        "processes": jax.process_count(),
        "mesh": shape,
        "usable_bytes": hardware.memory,
        "compute_capability": hardware.capability or None,
        "compute_type": hardware.compute_type("auto").name,
    }
    asked_for_cpu = jax.config.values["jax_platforms"] == "cpu"
    if hardware.platform == "cpu" and not asked_for_cpu and any(DEVICE_FILES.glob("nvidia[0-9]*")):
        advice = "Install the extra `cuda12` or `cuda13`, or set JAX_PLATFORMS=cpu."
        return Finding("failed", f"There is an NVIDIA GPU, but JAX uses the CPU. {advice}", figures)
    processes = "1 process" if jax.process_count() == 1 else f"{jax.process_count()} processes"
    memory = f"each may use {hardware.memory / 2**30:.1f} GiB"
    return Finding("passed", f"{mesh.size} x {kind} in {processes}, as {shape}; {memory}", figures)


def matmul(mesh: Mesh) -> Finding:
    """Every device is timed, since the slowest sets the pace of a step."""
    hardware = Hardware.of(mesh)
    dtype, size = hardware.compute_type("auto"), 1024 if hardware.platform == "cpu" else 8192
    square = np.random.default_rng(0).standard_normal((size, size), np.float32).astype(dtype)
    expected = square[:8].astype(np.float32) @ square.astype(np.float32)

    def megaflops(device: jax.Device) -> int:
        placed = jax.device_put(square, device)
        seconds, product = _timed(lambda: jnp.matmul(placed, placed, precision="highest"))
        error = np.linalg.norm(np.asarray(product[:8], np.float32) - expected)
        if not error <= PRODUCT_TOLERANCE * np.linalg.norm(expected):
            raise RunError(f"{device} multiplies wrongly: its product is not the host's.")
        return round(2 * size**3 / seconds / 1e6)

    own = hosts.together(lambda: [megaflops(device) for device in mesh.local_devices])
    rates = hosts.gather_later(own)() / 1e6
    process, device = np.unravel_index(rates.argmin(), rates.shape)
    summary = f"{np.median(rates):.3g} TFLOP/s a device in {dtype.name}"
    if mesh.size > 1:
        summary += f"; the slowest, device {device} of process {process}, has {rates.min():.3g}"
    return Finding("passed", summary, {"tflops": rates.tolist(), "dtype": dtype.name, "size": size})


def bandwidth(mesh: Mesh, axis: str) -> Finding:
    """An all-gather along `axis`, in all of its groups at once, as a step does it."""
    size = mesh.shape[axis]
    if size == 1:
        return Finding("skipped", "the axis has one device")
    gathered_bytes = 2**22 if mesh.local_devices[0].platform == "cpu" else 2**28
    words = gathered_bytes // 4 // size

    def sharded(body: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        return program(body, mesh, P(AXES), P(AXES), np.dtype(np.int32))

    def count_wrong(gathered: jax.Array) -> jax.Array:
        return jax.lax.psum((gathered != jnp.arange(size * words)).sum(keepdims=True), AXES)

    pieces = sharded(lambda: jax.lax.axis_index(axis) * words + jnp.arange(words))()
    gather = sharded(lambda piece: jax.lax.all_gather(piece, axis, tiled=True))
    seconds, gathered = _timed(lambda: gather(pieces))
    if wrong := sharded(count_wrong)(gathered).addressable_data(0).item():
        raise RunError(f"{wrong} of the words that were sent along {axis} arrived changed.")
    received = 4 * words * (size - 1)
    rate = received / seconds / 1e9
    figures = {"gb_per_second": rate, "devices": size, "bytes": received}
    return Finding("passed", f"{rate:.3g} GB/s into each of {size} devices", figures)


def _timed(action: Callable[[], jax.Array]) -> tuple[float, jax.Array]:
    """The median of five runs after the one that compiles, and its result."""
    result = action().block_until_ready()
    times = timeit.repeat(lambda: action().block_until_ready(), number=1, repeat=5)
    return statistics.median(times), result


def shared_folder(parent: str | Path, tidying: contextlib.ExitStack) -> Path:
    """A new folder in which every process has read what the others wrote.

    `tidying` removes it, and those that were made to hold it, unless they hold more by then.
    """
    parent = locate(parent).absolute()
    path = parent / f".jaxrm-doctor-{hosts.gather_later([secrets.randbits(32)])()[0, 0]:08x}"

    def make() -> None:
        for new in reversed(list(itertools.takewhile(lambda p: not p.exists(), path.parents))):
            tidying.callback(_remove_if_empty, new)
        tidying.callback(shutil.rmtree, path, ignore_errors=True)
        try:
            path.mkdir(parents=True)
        except OSError as error:
            raise RunError(f"Can't write to {parent}: {error.strerror}.") from None

    def sign() -> None:
        if not path.is_dir():
            raise RunError(
                f"{parent} is not the folder that process 0 writes to. Every host must see the "
                "same --output, on a shared file system."
            )
        (path / f"process-{jax.process_index()}").write_text(path.name)

    def read_signatures() -> None:
        for process in range(jax.process_count()):
            file = path / f"process-{process}"
            if not file.exists() or file.read_text() != path.name:
                raise RunError(f"What process {process} wrote to {parent} can't be read back.")

    hosts.on_primary(make)
    for step in (sign, read_signatures, lambda: require_locks(parent)):
        hosts.together(step)
    return path.resolve()  # Not before it exists: NFS remembers "not found".


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
