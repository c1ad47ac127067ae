"""Rewrite checkpoints for another mesh, a block at a time, with no device and no model."""

import contextlib
import dataclasses
import logging
import math
import shutil
from collections.abc import Iterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from etils import epath

from jaxrm.checkpoints.arrays import CHUNK_BYTES, STATE_FILE, blocks, brief, checksum, open_array
from jaxrm.checkpoints.checkpoint import Checkpoint, saved_steps
from jaxrm.checkpoints.run_folder import RunFolder
from jaxrm.errors import RunError, UserError
from jaxrm.json_files import DamagedFile, write_json, write_stamped
from jaxrm.parallel.placement import STAGING_BYTES
from jaxrm.parallel.sharding import MeshShape, Slot

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Target:
    mesh: MeshShape
    weights_only: bool = False
    dtype: str | None = None
    """By default, the source's."""


def reshard(source: Path, output: Path, target: Target) -> None:
    """Make `output` a run folder with the checkpoint `source`, or with all those of that run."""
    source, output = source.resolve(), output.resolve()
    paths, run = _checkpoints_of(source)
    if output.is_relative_to(run.path if run else source):
        raise UserError(f"--output {output} is inside the source, which is never changed.")
    if output.is_file() or (output.is_dir() and any(output.iterdir())):
        raise UserError(f"--output {output} is not empty. Choose another folder.")
    with _drafting(output) as draft:
        written: list[Checkpoint] = []
        for path in paths:
            try:
                written.append(_rewrite(Checkpoint.open(path), draft, output, target, written))
            except DamagedFile as error:
                if path == paths[-1] and not written:
                    raise
                logger.warning("The checkpoint %s is left out. %s", path, error)
        write_stamped(draft.config, written[-1].config.to_json())
        if run:
            draft.rewrite_metrics(run.metrics_until(written[-1].progress.step))
            if run.reference.exists():
                draft.reference.write_bytes(run.reference.read_bytes())


def _checkpoints_of(source: Path) -> tuple[list[Path], RunFolder | None]:
    """Oldest first; and the run that they belong to, unless a checkpoint was moved out of it."""
    if (source / STATE_FILE).exists():
        run = RunFolder(source.parent.parent)
        return [source], run if run.checkpoints == source.parent else None
    run = RunFolder(source)
    if steps := saved_steps(run.checkpoints):
        return [run.checkpoints / str(step) for step in steps], run
    raise UserError(f"{source} is neither a checkpoint nor a run that has one.")


@contextlib.contextmanager
def _drafting(output: Path) -> Iterator[RunFolder]:
    """A folder that gets the name `output` once it is whole."""
    draft = output.with_name(f".{output.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(parents=True)
    except OSError as error:
        raise UserError(f"Can't write to --output {output}: {error.strerror}.") from None
    try:
        yield RunFolder(draft)
        draft.rename(output)
    except (OSError, ValueError) as error:
        raise RunError(f"Writing {output} failed: {brief(error)}.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _rewrite(
    old: Checkpoint, draft: RunFolder, output: Path, target: Target, earlier: list[Checkpoint]
) -> Checkpoint:
    if target.mesh.tp not in old.tp_sizes:
        sizes = ", ".join(map(str, old.tp_sizes))
        raise UserError(
            f"tp={target.mesh.tp} can't split this model's heads. Valid sizes: {sizes}."
        )
    progress = old.progress
    if progress.best_step not in (None, progress.step, *(c.progress.step for c in earlier)):
        logger.info("Step %d is copied without its best model, which is forgotten.", progress.step)
        progress = dataclasses.replace(progress, best_step=None, best_metrics={})
    settings = {"mesh": str(target.mesh), "cpu_devices": None, "output": str(output)}
    new = dataclasses.replace(
        old,
        folder=epath.Path(draft.checkpoints) / str(progress.step),
        config=old.config.override(settings),
        progress=progress,
        groups={"weights": old.slots} if target.weights_only else old.groups,
        dtype=target.dtype or old.dtype,
    )
    try:
        checksums = {group: _copy_group(old, new, group, target.mesh) for group in new.groups}
    except DamagedFile:
        new.folder.rmtree(missing_ok=True)
        raise
    new.write_state(new.folder, checksums)
    logger.info("Step %d is rewritten for %s.", progress.step, target.mesh)
    return new


def _copy_group(old: Checkpoint, new: Checkpoint, group: str, mesh: MeshShape) -> dict[str, int]:
    """Write what Orbax would, which needs devices and whole arrays. Returns the checksums."""
    sums, tree = dict.fromkeys(new.groups[group], 0), {}
    for name, read in old.readers(group).items():
        slot = new.groups[group][name]
        dtype = jnp.dtype(new.dtype if group == "weights" else slot.dtype)
        if slot.over_dp and dtype == "float32" and new.dtype != "float32":
            dtype = jnp.dtype("bfloat16")  # Squares of gradients would vanish in float16.
        chunk = chunk_shape(slot, mesh)
        spec = {"metadata": {"shape": slot.shape, "chunks": chunk, "compressor": None}}
        store = open_array(new.folder / group / name, spec, dtype=dtype, create=True)
        for index in blocks(slot.shape, chunk):
            try:
                with np.errstate(over="raise"):
                    block = read(index).astype(dtype, copy=False)
            except FloatingPointError:
                raise UserError(f"{name} overflows {dtype.name}. Use --dtype bfloat16.") from None
            store[index].write(block, can_reference_source_data_indefinitely=True).result()
            sums[name] = (sums[name] + int(checksum(block))) % 2**32
        tree[str((name,))] = {
            "key_metadata": [{"key": name, "key_type": 2}],
            "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
        }
    if tree:
        listing = {"tree_metadata": tree, "use_ocdbt": False, "use_zarr3": False}
        write_json(new.folder / group / "_METADATA", listing)
    return sums


def chunk_shape(slot: Slot, mesh: MeshShape) -> list[int]:
    """Chunks that lie within shards, so that no process reads another's bytes."""
    chunk = list(slot.shard_shape(mesh))
    if len(chunk) > 2 and slot.nbytes > STAGING_BYTES:
        chunk[0] = 1
    for axis, size in enumerate(chunk):
        parts = math.ceil(4 * math.prod(chunk) / CHUNK_BYTES)
        if size < slot.shape[axis]:
            # Only a divisor will do. Where none is near, the next axis takes the rest of the cut.
            near = (*range(parts, 4 * parts), *range(parts, 0, -1))
            parts = next(n for n in near if size % n == 0)
        chunk[axis] = math.ceil(size / parts)
    return chunk
