"""The mesh, and how a weight is laid over it.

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
"""From the slowest to vary to the fastest. Other modules name an axis only by a role, below."""
BATCH_AXES: Axes = ("dp", "fsdp")
"""Split the rows of a micro-batch."""
TOKEN_AXES: Axes = ("cp",)
"""Split the tokens of a row."""
WEIGHT_AXES: Axes = ("fsdp", "cp")
"""Split a weight while it is stored. It is gathered along these to be used."""
HEAD_AXES: Axes = ("tp",)
"""Split the heads, the inside of an MLP and the vocabulary, also while they are used."""

AUTO = "auto"
"""The mesh of a command that names none."""

RULES = {"embed": WEIGHT_AXES, "heads": HEAD_AXES, "mlp": HEAD_AXES, "vocab": HEAD_AXES}
"""From a weight's logical axes to mesh axes. Any other logical axis is replicated."""


@dataclasses.dataclass(frozen=True)
class MeshShape:
    dp: int = 1
    fsdp: int = 1
    tp: int = 1
    cp: int = 1

    @classmethod
    def parse(cls, text: str, devices: int | None) -> "MeshShape":
        """Read `dp=2,fsdp=-1`. With `devices` None, any size will do and -1 is refused.

        For want of hosts and a model to go by, `auto` puts every device on `fsdp`.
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
            raise UserError(
                f"--mesh {text} needs {'a multiple of ' if free else ''}{fixed} devices, but there "
                f"{'is 1' if devices == 1 else f'are {devices}'}. Change the mesh (one axis may be "
                f"-1), or emulate devices with --cpu-devices {fixed}."
            )
        return cls(**sizes | dict.fromkeys(free, devices // fixed))

    @classmethod
    def of(cls, mesh: Mesh | AbstractMesh) -> "MeshShape":
        return cls(**mesh.shape)

    @classmethod
    def spreading(cls, devices: int, least: int = 1, cp: int = 1) -> list["MeshShape"]:
        """The meshes without `tp` whose `weight_shards` are a multiple of `least`, fewest first."""
        step = math.lcm(least, cp)
        sizes = [size for size in range(step, devices + 1, step) if devices % size == 0]
        return [cls(devices // size, size // cp, cp=cp) for size in sizes or [devices]]

    @property
    def devices(self) -> int:
        return self.size(*AXES)

    @property
    def data_shards(self) -> int:
        return self.size(*BATCH_AXES)

    @property
    def shard_devices(self) -> int:
        """The devices that compute one data shard together. Each takes that share of its loss."""
        return self.size(*TOKEN_AXES, *HEAD_AXES)

    @property
    def weight_shards(self) -> int:
        return self.size(*WEIGHT_AXES)

    def size(self, *axes: str) -> int:
        return math.prod(getattr(self, axis) for axis in axes)

    def check_cp(self, tp_sizes: Sequence[int]) -> None:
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
        """`tp` varies fastest and `dp` slowest, so the busiest axes stay inside a host.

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
    """`cp` splits the heads that `tp` leaves a device. The largest `tp` divides every layer's."""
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
    """The place of one array of a model.

    `shape` is the same on every mesh, and is what files hold. On the devices, an axis that the
    mesh does not divide is padded with zeros, which get no gradient and so stay zero.
    """

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    dtype: np.dtype
    trainable: bool = False
    decays: bool = False
    """Whether weight decay applies."""
    layers: range | None = None
    """The layers that are stacked along the first axis."""
    group: str = ""
    """Names weights that may have a learning rate of their own."""
    over_dp: bool = False
    """Whether `dp` splits it too, as it does an optimizer's copy of a matrix."""

    @property
    def stacked(self) -> int:
        """How many leading axes run over layers and experts, and so over separate tensors."""
        return ("layers" in self.axes) + ("experts" in self.axes)

    @property
    def splits(self) -> list[Axes]:
        """For each axis, the mesh axes that split it."""
        splits = list(self.mesh_axes)
        if self.over_dp and len(own := range(self.stacked, len(self.shape))) > 1:
            splits[max(own, key=lambda i: (self.axes[i] == "embed", self.shape[i]))] += ("dp",)
        return splits

    @property
    def mesh_axes(self) -> tuple[Axes, ...]:
        """For each axis, the role that splits it in the model, or `()`."""
        return tuple(RULES.get(axis or "", ()) for axis in self.axes)

    @property
    def replica_axes(self) -> Axes:
        """The mesh axes along which devices hold the same piece."""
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
        shape = self.padded_shape(MeshShape.of(mesh))
        return jax.ShapeDtypeStruct(
            shape, self.dtype, sharding=NamedSharding(mesh, self.partition_spec)
        )


def devices_in_host(devices: Sequence[Any]) -> int:
    """If the hosts have unequal numbers, the greatest that divides them all."""

    def host(device: Any) -> int:
        # A host may run a process for each of its GPUs, and JAX then knows them for one slice.
        shared = getattr(device, "slice_index", None) if device.platform == "gpu" else None
        return device.process_index if shared is None else shared

    return math.gcd(*collections.Counter(map(host, devices)).values())


def own_data_shards(mesh: Mesh) -> list[int]:
    """The data shards that have a device in this process."""
    by_shard = mesh.devices.reshape(MeshShape.of(mesh).data_shards, -1)
    me = jax.process_index()
    return [i for i, group in enumerate(by_shard) if any(d.process_index == me for d in group)]
