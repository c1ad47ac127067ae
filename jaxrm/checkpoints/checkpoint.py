"""One checkpoint: where a run stood, and its arrays."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.sharding import Mesh

from jaxrm.checkpoints.arrays import STATE_FILE, VERSION, array_reader, mixed_bits, require_sum
from jaxrm.config.run import Config
from jaxrm.json_files import DamagedFile, read_with_version, write_stamped
from jaxrm.parallel import hosts
from jaxrm.parallel.placement import Reader, extent, place_all
from jaxrm.parallel.programs import compiler_options
from jaxrm.parallel.sharding import ParamSpec
from jaxrm.storage import buckets
from jaxrm.storage.paths import has_scheme, locate

_FORMAT_ONE_FOLDERS = {"mu": "mean", "nu": "mean_square"}
_DIGEST = "sha256"
"""The key of the state's own checksum, since format 4."""
_FINGERPRINTS = {"data.train", "data.valid", "model.name", "origin"}
_COUNTERS = {"updates", "loss_scale", "finite_streak"}


@dataclasses.dataclass
class Progress:
    """With the arrays and the config, all that the rest of a run depends on."""

    step: int
    schedule_steps: int
    fingerprints: dict[str, str]
    """Of each data set, of the frozen weights, and of the model that the run started from."""
    output_names: list[str]
    compute_type: str
    counters: dict[str, float] = dataclasses.field(default_factory=dict)
    best_step: int | None = None
    best_metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    since_best: int = 0
    """Validations since the last new best."""
    bad_steps: int = 0
    loss_average: float | None = None
    score: dict[str, Any] | None = None
    """The model's `ScoreSpec`. Older checkpoints have none."""
    tokenization: dict[str, Any] | None = None
    """Its `TokenizationSettings`. Those of older checkpoints follow from the config."""
    objective: dict[str, Any] | None = None
    """What `objectives.stored.describe` says of its loss. Without it, the config says enough."""
    held_out: dict[str, str] = dataclasses.field(default_factory=dict)
    """The records that are split off for validation. Formats before 4 don't say."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    folder: epath.Path
    config: Config
    progress: Progress
    groups: dict[str, dict[str, ParamSpec]]
    """The arrays of `weights`, which are those that train, and of `optimizer` if it is kept."""
    tp_sizes: list[int]
    """Those that the model allows. With `groups`, resharding needs nothing else of the model."""
    dtype: str = "float32"
    """Of the stored weights."""
    checksums: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)
    version: int = VERSION
    """Of its format. Format 1 has a CRC-32C after each chunk, in place of `checksums`."""

    @classmethod
    def open(cls, path: epath.PathLike) -> "Checkpoint":
        folder = epath.Path(path)
        state, version = read_with_version(folder / STATE_FILE)
        # Both signs count, so that damage to the version or to the key can't turn the check off.
        if (version >= 4 or _DIGEST in state) and state.pop(_DIGEST, "") != _digest(state, version):
            raise DamagedFile(f"{folder / STATE_FILE} is damaged: it fails its checksum.")
        try:
            state = _from_format_one(state) if version == 1 else state
            groups = {
                group: {
                    name: ParamSpec(tuple(shape), tuple(axes), jnp.dtype(dtype), over_dp=over_dp)
                    for name, (shape, axes, dtype, over_dp) in arrays.items()
                }
                for group, arrays in state["groups"].items()
            }
            config = Config.from_json(state["config"], version)
            progress = Progress(**state["progress"])
            lost = _FINGERPRINTS - progress.fingerprints.keys() | _COUNTERS - {*progress.counters}
            for group in groups if version > 1 else ():
                lost |= groups[group].keys() ^ state["checksums"][group].keys()
            if lost or "weights" not in groups or state["checksums"].keys() - groups.keys():
                raise KeyError(min(lost, default="groups"))
            rest = state["tp_sizes"], state["dtype"], state["checksums"], version
            return cls(folder, config, progress, groups, *rest)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DamagedFile(f"{folder / STATE_FILE} is damaged: {error!r}.") from None

    def write_state(self, folder: epath.Path, checksums: dict[str, dict[str, Any]]) -> None:
        state = {
            "config": self.config.to_json(),
            "progress": dataclasses.asdict(self.progress),
            "groups": jax.tree.map(
                lambda s: (s.shape, s.axes, s.dtype.name, s.over_dp), self.groups
            ),
            "tp_sizes": self.tp_sizes,
            "dtype": self.dtype,
            "checksums": jax.tree.map(int, checksums),
        }
        write_stamped(folder / STATE_FILE, state | {_DIGEST: _digest(state, VERSION)})

    @property
    def param_specs(self) -> dict[str, ParamSpec]:
        return self.groups["weights"]

    def readers(self, group: str = "weights", checked: bool = True) -> dict[str, Reader]:
        """They give each slot's own type, also of a checkpoint that was rounded."""
        param_specs = self.groups[group].items()
        if self.version == 1 and group == "optimizer":
            return {
                name: self._format_one_reader(name, param_spec) for name, param_spec in param_specs
            }
        sums = self.checksums[group] if checked and self.version > 1 else {}
        folder = self.folder / group
        return {
            n: array_reader(folder / n, param_spec, self.version, sums.get(n))
            for n, param_spec in param_specs
        }

    def _format_one_reader(self, name: str, param_spec: ParamSpec) -> Reader:
        weight, _, field = name.rpartition(".0.")
        if field != "count":
            return array_reader(self.folder / _FORMAT_ONE_FOLDERS[field] / weight, param_spec, 1)
        return lambda index: np.full(
            extent(index), self.progress.counters["updates"], param_spec.dtype
        )

    def place(
        self, group: str, param_specs: Mapping[str, ParamSpec], mesh: Mesh
    ) -> dict[str, jax.Array]:
        """Each process reads its own slices, and the devices check the whole. All must call it."""
        arrays = hosts.together(
            lambda: place_all(param_specs, self.readers(group, checked=False), mesh)
        )
        if self.version > 1:
            sums = jax.device_get(device_checksums(arrays, param_specs, self.version))
            for name, found in sums.items():
                require_sum(self.folder / group / name, int(found), self.checksums[group][name])
        return arrays


def _digest(state: Mapping[str, Any], version: int) -> str:
    """Return a hash of what a `state.json` says, however the file is indented."""
    return hashlib.sha256(json.dumps([version, state], sort_keys=True).encode()).hexdigest()


def device_checksums(arrays: Any, param_specs: Any, version: int = VERSION) -> Any:
    """Of a tree of arrays, without their padding."""
    leaves, structure = jax.tree.flatten(arrays)
    sums = _summing(leaves[0].sharding.mesh)(leaves, tuple(jax.tree.leaves(param_specs)), version)
    return jax.tree.unflatten(structure, sums)


def lower_checksums(param_specs: Any, mesh: Mesh) -> jax.stages.Lowered:
    """Lower the program that `device_checksums` runs for arrays with this tree of slots."""
    leaves = tuple(jax.tree.leaves(param_specs))
    return _summing(mesh).lower(
        [param_spec.abstract(mesh) for param_spec in leaves], leaves, VERSION
    )


@functools.cache
def _summing(mesh: Mesh) -> Any:
    """It compiles while weights load, so it must not autotune on the same devices."""
    return jax.jit(_checksums, static_argnums=(1, 2), compiler_options=compiler_options(mesh))


def _checksums(
    arrays: list[jax.Array], param_specs: tuple[ParamSpec, ...], version: int
) -> list[jax.Array]:
    return [
        _checksum(a, param_spec.shape, version)
        for a, param_spec in zip(arrays, param_specs, strict=True)
    ]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _checksum(array: jax.Array, shape: tuple[int, ...], version: int) -> jax.Array:
    """Sum an array in one pass. It is jitted apart, so a weight and its moments are traced once."""
    bits = mixed_bits(jnp, array, (0,) * array.ndim, shape, version)
    for axis, size in enumerate(shape):
        if size < array.shape[axis]:  # Cutting the padding off would move values between devices.
            bits = jnp.where(jax.lax.broadcasted_iota("int32", bits.shape, axis) < size, bits, 0)
    # On a CPU, XLA stores all the terms of a plain sum first, but not those of two joint sums.
    halves, zero = (bits & 0xFFFF, bits >> 16), np.uint32(0)
    low, high = jax.lax.reduce(
        halves, (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), range(bits.ndim)
    )
    return low + (high << 16)


def _from_format_one(state: dict[str, Any]) -> dict[str, Any]:
    """Its `state.json`, with the names that Optax's AdamW gives its state."""
    weights, optimizer = {}, {}
    for name, array in state["arrays"].items():
        shape, axes = array["shape"], array["axes"]
        layers = axes.count("layers")
        weights[name] = shape, axes, "float32", False
        optimizer[f"{name}.0.count"] = shape[:layers], axes[:layers], "int32", False
        for moment in _FORMAT_ONE_FOLDERS:
            optimizer[f"{name}.0.{moment}"] = shape, axes, "float32", True
    groups = {"weights": weights} | ({"optimizer": optimizer} if "mean" in state["groups"] else {})
    return state | {"groups": groups, "checksums": {}}


def saved_steps(folder: epath.PathLike) -> list[int]:
    """The committed checkpoints in a run's `checkpoints/`, oldest first."""
    if has_scheme(folder):
        entries = (name.partition("/") for name in buckets.listing(locate(folder)))
        names = [step for step, _, rest in entries if rest == STATE_FILE]
    else:
        names = [path.name for path in epath.Path(folder).glob("*")]
    return sorted(int(name) for name in names if name.isdecimal())
