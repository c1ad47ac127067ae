"""Define the mesh, and how a weight is sharded over it.

Every computation runs inside one `shard_map` over the whole mesh, so the collectives in the
compiled program are the ones written in `jaxrm.nn` and their transposes, and no others.
"""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxrm.errors import UserError

Axes = tuple[str, ...]

AXES: Axes = ("dp", "fsdp", "cp", "tp")
"""The mesh axes, slowest-varying first. Other modules name an axis only by a role, below."""
BATCH_AXES: Axes = ("dp", "fsdp")
"""The axes that split the rows of a micro-batch."""
TOKEN_AXES: Axes = ("cp",)
"""The axes that split the tokens of a row."""
WEIGHT_AXES: Axes = ("fsdp", "cp")
"""The axes that split a weight while it is stored. It is gathered along them to be used."""
HEAD_AXES: Axes = ("tp",)
"""The axes that split the heads, an MLP's width and the vocabulary, also while they are used."""

AUTO = "auto"
"""The mesh of a command that names none."""

RULES = {"embed": WEIGHT_AXES, "heads": HEAD_AXES, "mlp": HEAD_AXES, "vocab": HEAD_AXES}
"""The mesh axes for each logical axis of a weight. Any other logical axis is replicated."""


@dataclasses.dataclass(frozen=True)
class MeshShape:
    """A mesh shape gives the sizes of data, fully sharded, tensor and context parallelism."""

    dp: int = 1
    fsdp: int = 1
    tp: int = 1
    cp: int = 1

    @classmethod
    def parse(cls, text: str, devices: int | None) -> "MeshShape":
        """Read a mesh such as `dp=2,fsdp=-1`, in which -1 stands for all remaining `devices`.

        With `devices` None, any size will do and -1 is refused. As no hosts or model are known
        here, `auto` puts every device on `fsdp`.
        """
        sizes = _read_sizes("fsdp=-1" if text == AUTO else text)
        fixed = math.prod(size for size in sizes.values() if size > 0)
        free = [axis for axis, size in sizes.items() if size < 0]
        if len(free) > 1:
            raise UserError(f"--mesh {text}: only one axis may be -1.")
        if devices is None:
            if free:
                raise UserError(f"--mesh {text}: give {free[0]} a size, or a device count.")
            return cls(**sizes)
        if devices % fixed or (not free and fixed != devices):
            needed = f"a multiple of {fixed}" if free else fixed
            available = "is 1" if devices == 1 else f"are {devices}"
            raise UserError(
                f"--mesh {text} needs {needed} devices, but there {available}. Change the mesh "
                f"(one axis may be -1), or emulate devices with --cpu-devices {fixed}."
            )
        return cls(**sizes | dict.fromkeys(free, devices // fixed))

    @classmethod
    def of(cls, mesh: Mesh | AbstractMesh) -> "MeshShape":
        return cls(**mesh.shape)

    @classmethod
    def spreading(cls, devices: int, least: int = 1, cp: int = 1) -> list["MeshShape"]:
        """List the meshes without `tp` whose `weight_shards` are a multiple of `least`.

        Those with the fewest weight shards come first.
        """
        step = math.lcm(least, cp)
        sizes = [size for size in range(step, devices + 1, step) if devices % size == 0]
        return [cls(devices // size, size // cp, cp=cp) for size in sizes or [devices]]

    @property
    def devices(self) -> int:
        return self.size(*AXES)

    @property
    def data_shards(self) -> int:
        """Return the number of parts into which a micro-batch's rows are split."""
        return self.size(*BATCH_AXES)

    @property
    def shard_devices(self) -> int:
        """Return how many devices compute one data shard. Each takes an equal share of its loss."""
        return self.size(*TOKEN_AXES, *HEAD_AXES)

    @property
    def weight_shards(self) -> int:
        """Return the number of parts into which a stored weight's hidden axis is split."""
        return self.size(*WEIGHT_AXES)

    def size(self, *axes: str) -> int:
        return math.prod(getattr(self, axis) for axis in axes)

    def check_cp(self, tp_sizes: Sequence[int]) -> None:
        """Raise a `UserError` unless `cp` can split the heads of a model with these `tp_sizes`."""
        sizes = cp_sizes(tp_sizes, self.tp)
        if self.cp not in sizes:
            beside = f" beside tp={self.tp}" if self.tp > 1 else ""
            raise UserError(
                f"cp={self.cp} can't split this model's heads{beside}. Valid sizes for cp: "
                f"{', '.join(map(str, sizes))}. Put the other devices on fsdp or dp."
            )

    def build(self, devices: Sequence[Any]) -> Mesh:
        return Mesh(self.arrange(devices), AXES)

    def arrange(self, devices: Sequence[Any]) -> np.ndarray:
        """Arrange devices so that `tp` varies fastest, and the busiest axes stay inside a host.

        A TPU's fast links join neighbouring chips, whatever their hosts, so JAX places those.
        """
        sizes = tuple(map(self.size, AXES))
        if devices[0].platform != "tpu":
            return np.reshape(sorted(devices, key=lambda d: (d.process_index, d.id)), sizes)
        chips = sorted(devices, key=lambda chip: chip.id)
        slices = len({getattr(chip, "slice_index", 0) for chip in chips})
        if slices == 1:
            return mesh_utils.create_device_mesh(sizes, chips, allow_split_physical_axes=True)
        across: list[int] = []
        for size in sizes:
            across.append(math.gcd(size, slices // math.prod(across)))
        within = [size // count for size, count in zip(sizes, across, strict=True)]
        return mesh_utils.create_hybrid_device_mesh(
            within, across, chips, allow_split_physical_axes=True
        )

    def __str__(self) -> str:
        shown = (axis for axis in AXES if axis != "cp" or self.cp > 1)
        return ",".join(f"{axis}={self.size(axis)}" for axis in shown)


def cp_sizes(tp_sizes: Sequence[int], tp: int) -> list[int]:
    """Return the valid sizes of `cp`, which splits the heads that `tp` leaves to a device.

    The largest of `tp_sizes` divides the heads of every layer.
    """
    most = max(tp_sizes)
    return [cp for cp in range(1, most + 1) if cp == 1 or most % (tp * cp) == 0]


def _read_sizes(text: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for part in text.split(","):
        axis, _, size = (word.strip() for word in part.lower().partition("="))
        if axis not in AXES:
            raise UserError(
                f"--mesh {text}: unknown axis {axis!r}; the axes are dp, fsdp, cp and tp."
            )
        if axis in sizes:
            raise UserError(f"--mesh {text}: {axis} is given twice.")
        if size != "-1" and not (size.isdecimal() and int(size) > 0):
            raise UserError(f"--mesh {text}: {axis} needs a positive size or -1, as in {axis}=2.")
        sizes[axis] = int(size)
    return sizes


@dataclasses.dataclass(frozen=True)
class ParamSpec:
    """This describes one weight of a model: its shape, logical axes, type and role in training.

    `shape` is the same on every mesh, and is what files hold. On the devices, an axis that the mesh
    does not divide is padded with zeros, which get no gradient and so stay zero.
    """

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    """The logical name of each axis, which `RULES` maps to mesh axes."""
    dtype: np.dtype
    trainable: bool = False
    decays: bool = False
    """Whether weight decay applies."""
    layers: range | None = None
    """The layers that are stacked along the first axis."""
    group: str = ""
    """The name of a group of weights that may have a learning rate of their own."""
    over_dp: bool = False
    """Whether `dp` splits it too, as it does an optimizer's copy of a matrix."""

    @property
    def stacked(self) -> int:
        """Return how many leading axes run over layers and experts, and so over whole tensors."""
        return ("layers" in self.axes) + ("experts" in self.axes)

    @property
    def splits(self) -> list[Axes]:
        """Return the mesh axes that split each axis, including `dp` if `over_dp` is set."""
        splits = list(self.mesh_axes)
        matrix_axes = range(self.stacked, len(self.shape))
        if self.over_dp and len(matrix_axes) > 1:
            # The hidden axis is preferred, and then the longest.
            axis = max(matrix_axes, key=lambda i: (self.axes[i] == "embed", self.shape[i]))
            splits[axis] += ("dp",)
        return splits

    @property
    def mesh_axes(self) -> tuple[Axes, ...]:
        """Return the mesh axes that split each axis in the model, or `()` if none does."""
        return tuple(RULES.get(axis or "", ()) for axis in self.axes)

    @property
    def replica_axes(self) -> Axes:
        """Return the mesh axes along which devices hold the same shard."""
        return tuple(axis for axis in AXES if not any(axis in split for split in self.splits))

    @property
    def partition_spec(self) -> P:
        return P(*self.splits)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def shard_shape(self, mesh: MeshShape) -> tuple[int, ...]:
        pairs = zip(self.shape, self.splits, strict=True)
        return tuple(-(-size // mesh.size(*axes)) for size, axes in pairs)

    def padded_shape(self, mesh: MeshShape) -> tuple[int, ...]:
        pairs = zip(self.shard_shape(mesh), self.splits, strict=True)
        return tuple(size * mesh.size(*axes) for size, axes in pairs)

    def abstract(self, mesh: Mesh) -> jax.ShapeDtypeStruct:
        """Return the padded shape, type and sharding that the array has on `mesh`."""
        shape = self.padded_shape(MeshShape.of(mesh))
        return jax.ShapeDtypeStruct(
            shape, self.dtype, sharding=NamedSharding(mesh, self.partition_spec)
        )


def devices_in_host(devices: Sequence[Any]) -> int:
    """Return the number of devices in a host. If hosts differ, it is the GCD of their numbers."""

    def host(device: Any) -> int:
        # A host may run a process for each of its GPUs, and JAX then knows them for one slice.
        shared = getattr(device, "slice_index", None) if device.platform == "gpu" else None
        return device.process_index if shared is None else shared

    return math.gcd(*collections.Counter(map(host, devices)).values())


def own_data_shards(mesh: Mesh) -> list[int]:
    """Return the data shards that have a device in this process."""
    by_shard = mesh.devices.reshape(MeshShape.of(mesh).data_shards, -1)
    process = jax.process_index()
    return [i for i, group in enumerate(by_shard) if any(d.process_index == process for d in group)]
