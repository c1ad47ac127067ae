"""These checks need no model: packages, devices, their speed, and the output folder."""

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

from jaxrm.doctor import CheckResult
from jaxrm.errors import RunError
from jaxrm.parallel import hosts
from jaxrm.parallel.programs import program
from jaxrm.parallel.runtime import Hardware
from jaxrm.parallel.sharding import AXES, MeshShape
from jaxrm.storage.locks import require_locks
from jaxrm.storage.paths import locate

DEVICE_FILES = Path("/dev")
MATMUL_TOLERANCE = 1e-2
"""The largest relative error of a matmul. Rounding to bfloat16 gives 0.002."""
_DEVICE_PACKAGES = ("jaxlib", "jax-cuda", "libtpu", "nvidia-cudnn-cu", "nvidia-nccl")


def versions() -> CheckResult:
    """Check the installed packages against jaxrm's requirements."""
    packages = installed()
    faults = []
    for needed in requirements():
        version = packages.get(needed.name)
        if not version or not needed.specifier.contains(version, prereleases=True):
            faults.append(f"{needed.name} is {version or 'missing'}, and jaxrm needs {needed}")
    if faults:
        return CheckResult("failed", "; ".join(faults), packages)
    headline = (f"{name} {packages[name]}" for name in ("python", "jax", "flax", "transformers"))
    return CheckResult("passed", ", ".join(headline), packages)


def installed() -> dict[str, str]:
    """Return the versions of the packages that matter, without importing any that may be broken."""
    wanted = {"jaxrm", *(needed.name for needed in requirements())}
    packages: dict[str, str] = {}
    for package in importlib.metadata.distributions():
        name = (package.name or "").lower().replace("_", "-")
        if name in wanted or name.startswith(_DEVICE_PACKAGES):
            packages.setdefault(name, package.version)  # The first on the path is the one imported.
    return {"python": platform.python_version()} | dict(sorted(packages.items()))


def requirements() -> list[Requirement]:
    """Return jaxrm's requirements from its checkout, which may be newer, or else its install."""
    file = Path(__file__).parents[2] / "pyproject.toml"
    project = tomllib.loads(file.read_text()).get("project", {}) if file.exists() else {}
    is_ours = project.get("name") == "jaxrm"
    lines = project["dependencies"] if is_ours else importlib.metadata.requires("jaxrm") or []
    requirements = map(Requirement, lines)
    return [
        needed
        for needed in requirements
        if needed.marker is None or needed.marker.evaluate({"extra": ""})
    ]


def devices(mesh: Mesh) -> CheckResult:
    """Check that all hosts have the same devices and packages, and that no GPU is left unused."""
    hardware = hosts.together(lambda: Hardware.of(mesh))
    kind = mesh.local_devices[0].device_kind
    shape = str(MeshShape.of(mesh))
    local_devices = (kind, len(mesh.local_devices))
    facts = {"--mesh": shape, "their devices": local_devices, "their versions": installed()}
    hosts.require_same(facts, "Every host needs the same command, packages and devices.")
    metrics = {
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
        return CheckResult(
            "failed", f"There is an NVIDIA GPU, but JAX uses the CPU. {advice}", metrics
        )
    processes = "1 process" if jax.process_count() == 1 else f"{jax.process_count()} processes"
    memory = f"each may use {hardware.memory / 2**30:.1f} GiB"
    return CheckResult(
        "passed", f"{mesh.size} x {kind} in {processes}, as {shape}; {memory}", metrics
    )


def matmul(mesh: Mesh) -> CheckResult:
    """Check and time a matmul on every device, since the slowest sets the pace of a step."""
    hardware = Hardware.of(mesh)
    dtype = hardware.compute_type("auto")
    size = 1024 if hardware.platform == "cpu" else 8192
    square = np.random.default_rng(0).standard_normal((size, size), np.float32).astype(dtype)
    expected = square[:8].astype(np.float32) @ square.astype(np.float32)

    def megaflops(device: jax.Device) -> int:
        placed = jax.device_put(square, device)
        seconds, product = _timed(lambda: jnp.matmul(placed, placed, precision="highest"))
        error = np.linalg.norm(np.asarray(product[:8], np.float32) - expected)
        if not error <= MATMUL_TOLERANCE * np.linalg.norm(expected):
            raise RunError(f"{device} multiplies wrongly: its product is not the host's.")
        return round(2 * size**3 / seconds / 1e6)

    local_rates = hosts.together(lambda: [megaflops(device) for device in mesh.local_devices])
    rates = hosts.gather_later(local_rates)() / 1e6
    process, device = np.unravel_index(rates.argmin(), rates.shape)
    summary = f"{np.median(rates):.3g} TFLOP/s a device in {dtype.name}"
    if mesh.size > 1:
        summary += f"; the slowest, device {device} of process {process}, has {rates.min():.3g}"
    return CheckResult(
        "passed", summary, {"tflops": rates.tolist(), "dtype": dtype.name, "size": size}
    )


def bandwidth(mesh: Mesh, axis: str) -> CheckResult:
    """Check and time an all-gather along `axis`, in all its groups at once, as a step does it."""
    size = mesh.shape[axis]
    if size == 1:
        return CheckResult("skipped", "the axis has one device")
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
    metrics = {"gb_per_second": rate, "devices": size, "bytes": received}
    return CheckResult("passed", f"{rate:.3g} GB/s into each of {size} devices", metrics)


def _timed(action: Callable[[], jax.Array]) -> tuple[float, jax.Array]:
    """Return the median time of five runs after the one that compiles, and that run's result."""
    result = action().block_until_ready()
    times = timeit.repeat(lambda: action().block_until_ready(), number=1, repeat=5)
    return statistics.median(times), result


def shared_folder(parent: str | Path, cleanup: contextlib.ExitStack) -> Path:
    """Make a folder in `parent`, and check that every process reads what the others write there.

    `cleanup` removes it, and the folders that were made to hold it, unless they hold more by then.
    """
    parent = locate(parent).absolute()
    path = parent / f".jaxrm-doctor-{hosts.gather_later([secrets.randbits(32)])()[0, 0]:08x}"

    def make() -> None:
        for new in reversed(list(itertools.takewhile(lambda p: not p.exists(), path.parents))):
            cleanup.callback(_remove_if_empty, new)
        cleanup.callback(shutil.rmtree, path, ignore_errors=True)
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
