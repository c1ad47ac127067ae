"""The command `jaxrm reshard`."""

import dataclasses
from typing import Literal

import tyro

from jaxrm.checkpoints.reshard import Target, reshard
from jaxrm.cli.arguments import call_with_flags
from jaxrm.cli.console import plain
from jaxrm.parallel.sharding import MeshShape
from jaxrm.sections import Count, checked_argument
from jaxrm.storage.paths import locate


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Rewrite a run or a checkpoint for another mesh, as a run folder that training resumes from.

    It needs no accelerator and little memory, and never changes its source.
    """

    source: tyro.conf.Positional[str]
    """A run folder, for all of its checkpoints, or one checkpoint."""
    mesh: str
    """Sizes of dp, fsdp, cp and tp, as in fsdp=2,tp=2."""
    output: str
    """The new run folder."""
    cpu_devices: Count | None = None
    """The number of devices, if an axis of the mesh is -1."""
    weights_only: bool = False
    """Leave the optimizer's state out: with AdamW, two thirds of the size. It starts anew."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """The stored type; by default, the source's. With a 16-bit one, moments are bfloat16."""


def main(argv: list[str]) -> None:
    options = call_with_flags(Options, argv, "jaxrm reshard")
    devices = checked_argument("--cpu-devices", options.cpu_devices, Count | None)
    mesh = MeshShape.parse(options.mesh, devices)
    source, output = locate(options.source), locate(options.output)
    reshard(source, output, Target(mesh, options.weights_only, options.dtype))
    print(plain(str(output)))
