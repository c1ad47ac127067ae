"""What is installed, against what this release was tested with."""

import importlib.metadata
import platform
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

from jaxrm.doctor.result import Finding

_HEADLINE = ("python", "jax", "flax", "transformers")
_BACKENDS = ("jaxlib", "jax-cuda", "libtpu", "nvidia-cudnn-cu", "nvidia-nccl")


def check() -> Finding:
    versions = installed()
    faults = [
        f"{needed.name} is {versions.get(needed.name, 'missing')}, and jaxrm needs {needed}"
        for needed in requirements()
        if needed.name not in versions
        or not needed.specifier.contains(versions[needed.name], prereleases=True)
    ]
    if faults:
        return Finding("; ".join(faults), versions, "failed")
    return Finding(", ".join(f"{name} {versions[name]}" for name in _HEADLINE), versions)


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
    return [needed for needed in map(Requirement, lines) if needed.marker is None]
