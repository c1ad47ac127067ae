"""A checkpoint holds a run's config, its progress, its weights and its optimizer state."""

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

from jaxrm import migrations
from jaxrm.checkpoints.arrays import (
    STATE_FILE,
    VERSION,
    array_reader,
    checksum_terms,
    verify_checksum,
)
from jaxrm.config.run import Config
from jaxrm.json_files import DamagedFile, read_with_version, write_versioned
from jaxrm.parallel import hosts
from jaxrm.parallel.placement import Reader, extent, place_all
from jaxrm.parallel.programs import compiler_options
from jaxrm.parallel.sharding import ParamSpec
from jaxrm.storage import buckets
from jaxrm.storage.paths import has_scheme, locate

_DIGEST = "sha256"
"""The key under which `state.json` holds its own checksum, since format 4."""
_FINGERPRINTS = {"data.train", "data.valid", "model.name", "origin"}
_COUNTERS = {"updates", "loss_scale", "finite_streak"}


@dataclasses.dataclass
class Progress:
    """This is the state of a run, apart from its arrays and config, that resuming needs."""

    step: int
    schedule_steps: int
    fingerprints: dict[str, str]
    """The hashes of each data set, of the frozen weights, and of the model that the run began from.
    """
    output_names: list[str]
    compute_type: str
    counters: dict[str, float] = dataclasses.field(default_factory=dict)
    best_step: int | None = None
    best_metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    since_best: int = 0
    """The number of validations since the best one."""
    bad_steps: int = 0
    loss_average: float | None = None
    score: dict[str, Any] | None = None
    """The model's `ScoreSpec`. Older checkpoints have none."""
    tokenization: dict[str, Any] | None = None
    """The model's `TokenizationSettings`. Older checkpoints have none, and use the config's."""
    objective: dict[str, Any] | None = None
    """What `objectives.stored.describe` says of its loss. Without it, the config says enough."""
    held_out: dict[str, str] = dataclasses.field(default_factory=dict)
    """The records that are split off for validation. Formats before 4 don't record them."""

    @property
    def temperature(self) -> float:
        """A judge's temperature, as its last validation has fitted it."""
        return (self.score or {}).get("temperature", 1.0)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """This is a checkpoint's `state.json`, from which its arrays can be read on demand."""

    folder: epath.Path
    config: Config
    progress: Progress
    groups: dict[str, dict[str, ParamSpec]]
    """The arrays in the groups `weights` (the trainable ones) and, if it is saved, `optimizer`."""
    tp_sizes: list[int]
    """The tensor-parallel sizes that the model allows, so that resharding needs no model."""
    dtype: str = "float32"
    """The dtype of the stored weights."""
    checksums: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)
    version: int = VERSION
    """The format version. Format 1 has a CRC-32C after each chunk, in place of `checksums`."""

    @classmethod
    def open(cls, path: epath.PathLike) -> "Checkpoint":
        """Read a checkpoint's `state.json`. Raise `DamagedFile` if it is invalid."""
        folder = epath.Path(path)
        state, version = read_with_version(folder / STATE_FILE)
        # Either sign is enough, so that damage to the version or the key can't turn the check off.
        has_digest = version >= 4 or _DIGEST in state
        if has_digest and state.pop(_DIGEST, "") != _digest(state, version):
            raise DamagedFile(f"{folder / STATE_FILE} is damaged: it fails its checksum.")
        try:
            state = migrations.checkpoint_state(state, version)
            groups = {
                group: {
                    name: ParamSpec(tuple(shape), tuple(axes), jnp.dtype(dtype), over_dp=over_dp)
                    for name, (shape, axes, dtype, over_dp) in arrays.items()
                }
                for group, arrays in state["groups"].items()
            }
            config = Config.from_json(state["config"], version)
            progress = Progress(**state["progress"])
            checksums = state["checksums"]
            missing = _FINGERPRINTS - progress.fingerprints.keys()
            missing |= _COUNTERS - set(progress.counters)
            if version > 1:
                for group, specs in groups.items():
                    missing |= specs.keys() ^ checksums[group].keys()
            if missing or "weights" not in groups or checksums.keys() - groups.keys():
                raise KeyError(min(missing, default="groups"))
            return cls(
                folder=folder,
                config=config,
                progress=progress,
                groups=groups,
                tp_sizes=state["tp_sizes"],
                dtype=state["dtype"],
                checksums=checksums,
                version=version,
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DamagedFile(f"{folder / STATE_FILE} is damaged: {error!r}.") from None

    def write_state(self, folder: epath.Path, checksums: dict[str, dict[str, Any]]) -> None:
        """Write `state.json` into `folder`, with the arrays' `checksums`."""
        state = {
            "config": self.config.to_json(),
            "progress": dataclasses.asdict(self.progress),
            "groups": jax.tree.map(
                lambda spec: (spec.shape, spec.axes, spec.dtype.name, spec.over_dp), self.groups
            ),
            "tp_sizes": self.tp_sizes,
            "dtype": self.dtype,
            "checksums": jax.tree.map(int, checksums),
        }
        write_versioned(folder / STATE_FILE, state | {_DIGEST: _digest(state, VERSION)})

    @property
    def param_specs(self) -> dict[str, ParamSpec]:
        return self.groups["weights"]

    def readers(self, group: str = "weights", checked: bool = True) -> dict[str, Reader]:
        """Return a reader for each array of `group`, which verifies its checksum if `checked`.

        A reader gives the dtype of its `ParamSpec`, even if the array is stored in 16 bits.
        """
        specs = self.groups[group]
        if self.version == 1 and group == "optimizer":
            return {name: self._format_one_reader(name, spec) for name, spec in specs.items()}
        checksums = self.checksums[group] if checked and self.version > 1 else {}
        return {
            name: array_reader(self.folder / group / name, spec, self.version, checksums.get(name))
            for name, spec in specs.items()
        }

    def _format_one_reader(self, name: str, param_spec: ParamSpec) -> Reader:
        """Return a reader for Optax's AdamW state from the folders that format 1 used."""
        weight, _, field = name.rpartition(".0.")
        if field != "count":
            moment = migrations.ADAM_FOLDERS_OF_FORMAT_1[field]
            return array_reader(self.folder / moment / weight, param_spec, 1)
        return lambda index: np.full(
            extent(index), self.progress.counters["updates"], param_spec.dtype
        )

    def place(
        self, group: str, param_specs: Mapping[str, ParamSpec], mesh: Mesh
    ) -> dict[str, jax.Array]:
        """Load a group's arrays onto `mesh`, and verify their checksums on the devices.

        Every process must call this. Each reads only its own shards.
        """
        arrays = hosts.together(
            lambda: place_all(param_specs, self.readers(group, checked=False), mesh)
        )
        if self.version > 1 and arrays:  # Plain SGD has no state.
            sums = jax.device_get(device_checksums(arrays, param_specs, self.version))
            for name, actual in sums.items():
                verify_checksum(
                    self.folder / group / name, int(actual), self.checksums[group][name]
                )
        return arrays


def _digest(state: Mapping[str, Any], version: int) -> str:
    """Return a hash of the content of a `state.json`, which ignores the file's formatting."""
    return hashlib.sha256(json.dumps([version, state], sort_keys=True).encode()).hexdigest()


def device_checksums(arrays: Any, param_specs: Any, version: int = VERSION) -> Any:
    """Return the checksum of each array in a pytree, computed on the devices without padding."""
    leaves, structure = jax.tree.flatten(arrays)
    sums = _summing(leaves[0].sharding.mesh)(leaves, tuple(jax.tree.leaves(param_specs)), version)
    return jax.tree.unflatten(structure, sums)


def lower_checksums(param_specs: Any, mesh: Mesh) -> jax.stages.Lowered:
    """Lower the program that `device_checksums` runs for this pytree of `ParamSpec`s."""
    leaves = tuple(jax.tree.leaves(param_specs))
    return _summing(mesh).lower([spec.abstract(mesh) for spec in leaves], leaves, VERSION)


@functools.cache
def _summing(mesh: Mesh) -> Any:
    """Return `_checksums` jitted without autotuning, as it compiles while the weights load."""
    return jax.jit(_checksums, static_argnums=(1, 2), compiler_options=compiler_options(mesh))


def _checksums(
    arrays: list[jax.Array], param_specs: tuple[ParamSpec, ...], version: int
) -> list[jax.Array]:
    return [
        _checksum(array, spec.shape, version)
        for array, spec in zip(arrays, param_specs, strict=True)
    ]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _checksum(array: jax.Array, shape: tuple[int, ...], version: int) -> jax.Array:
    """Checksum an array. It has its own jit, so that a weight and its moments are traced once."""
    bits = checksum_terms(jnp, array, (0,) * array.ndim, shape, version)
    for axis, size in enumerate(shape):
        if size < array.shape[axis]:  # Cutting the padding off would move values between devices.
            bits = jnp.where(jax.lax.broadcasted_iota("int32", bits.shape, axis) < size, bits, 0)
    # On a CPU, XLA stores all the terms of a plain sum first, but not those of two joint sums.
    halves = (bits & 0xFFFF, bits >> 16)
    zero = np.uint32(0)
    low, high = jax.lax.reduce(
        halves, (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), range(bits.ndim)
    )
    return low + (high << 16)


def saved_steps(folder: epath.PathLike) -> list[int]:
    """Return the steps of the committed checkpoints in a run's `checkpoints/`, oldest first."""
    if has_scheme(folder):
        entries = (name.partition("/") for name in buckets.listing(locate(folder)))
        names = [step for step, _, rest in entries if rest == STATE_FILE]
    else:
        names = [path.name for path in epath.Path(folder).glob("*")]
    return sorted(int(name) for name in names if name.isdecimal())
