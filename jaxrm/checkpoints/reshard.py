"""Rewrite checkpoints for another mesh, block by block, without devices or the model's files."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from etils import epath

from jaxrm.checkpoints.arrays import (
    STATE_FILE,
    blocks,
    checksum,
    chunk_shape,
    short_message,
    write_chunks,
    write_tree_metadata,
)
from jaxrm.checkpoints.checkpoint import Checkpoint, saved_steps
from jaxrm.checkpoints.run_folder import RunFolder
from jaxrm.errors import RunError, UserError
from jaxrm.json_files import DamagedFile, write_versioned
from jaxrm.parallel.sharding import MeshShape
from jaxrm.storage import buckets, files
from jaxrm.storage.files import temporary_sibling
from jaxrm.storage.paths import absolute, has_scheme

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Target:
    """A target is the mesh, the content and the dtype that a resharded checkpoint should have."""

    mesh: MeshShape
    weights_only: bool = False
    dtype: str | None = None
    """The dtype in which to store the weights. None keeps that of the source."""


def reshard(source: Path, output: Path, target: Target) -> None:
    """Write a run folder at `output` from `source`, which is one checkpoint or a whole run."""
    source, output = absolute(source), absolute(output)
    paths, run = _checkpoints_of(source)
    if output.is_relative_to(run.path if run else source):
        raise UserError(f"--output {output} is inside the source, which is never changed.")
    _refuse_occupied(output)
    with _staged_run(output) as staged:
        written: list[Checkpoint] = []
        for path in paths:
            try:
                checkpoint = Checkpoint.open(path)
                written.append(_rewrite(checkpoint, staged, output, target, written))
            except DamagedFile as error:
                if path == paths[-1] and not written:
                    raise
                logger.warning("The checkpoint %s is left out. %s", path, error)
        write_versioned(staged.config, written[-1].config.to_json())
        if run:
            staged.rewrite_metrics(run.metrics_until(written[-1].progress.step))
            if files.exists(run.reference):
                staged.reference.write_bytes(files.read(run.reference))


def _checkpoints_of(source: Path) -> tuple[list[Path], RunFolder | None]:
    """Return the checkpoints that `source` names, oldest first, and the run that holds them.

    The run is None for a checkpoint that was moved out of its run's folder.
    """
    if files.exists(source / STATE_FILE):
        run = RunFolder(source.parent.parent)
        return [source], run if run.checkpoints == source.parent else None
    run = RunFolder(source)
    if steps := saved_steps(run.checkpoints):
        return [run.checkpoints / str(step) for step in steps], run
    raise UserError(f"{source} is neither a checkpoint nor a run that has one.")


@contextlib.contextmanager
def _staged_run(output: Path) -> Iterator[RunFolder]:
    """Yield a temporary run folder, and move or upload it to `output` once it is complete."""
    with contextlib.ExitStack() as stack:
        try:
            staging = buckets.staging() if has_scheme(output) else temporary_sibling(output)
            folder = stack.enter_context(staging)
        except OSError as error:
            raise UserError(f"Can't write to --output {output}: {error.strerror}.") from None
        _refuse_occupied(output)  # Another process may have written it while this one waited.
        try:
            yield RunFolder(folder)
            if has_scheme(output):
                _upload(folder, output)
            else:
                folder.rename(output)
        except (OSError, ValueError) as error:
            raise RunError(f"Writing {output} failed: {short_message(error)}.") from None


def _refuse_occupied(output: Path) -> None:
    if files.is_occupied(output):
        raise UserError(f"--output {output} is not empty. Choose another folder.")


def _upload(local: Path, output: Path) -> None:
    """Upload a run folder. Each `state.json` commits a checkpoint, so it follows the arrays."""
    run = RunFolder(output)
    names = buckets.local_names(local)
    states = [name for name in names if name.endswith(STATE_FILE)]
    others = set(names) - {*states, run.config.name}
    with run.locked():
        for stage in (others, states, [run.config.name]):
            buckets.upload(local, output, stage)


def _rewrite(
    old: Checkpoint, staged: RunFolder, output: Path, target: Target, earlier: list[Checkpoint]
) -> Checkpoint:
    """Write `old` into `staged` for the target mesh. `earlier` has those already written."""
    if target.mesh.tp not in old.tp_sizes:
        sizes = ", ".join(map(str, old.tp_sizes))
        raise UserError(
            f"tp={target.mesh.tp} can't split this model's heads. Valid sizes: {sizes}."
        )
    target.mesh.check_cp(old.tp_sizes)
    progress = old.progress
    earlier_steps = [checkpoint.progress.step for checkpoint in earlier]
    if progress.best_step not in (None, progress.step, *earlier_steps):
        logger.info("Step %d is copied without its best model, which is forgotten.", progress.step)
        progress = dataclasses.replace(progress, best_step=None, best_metrics={})
    settings = {"mesh": str(target.mesh), "cpu_devices": None, "output": str(output)}
    new = dataclasses.replace(
        old,
        folder=epath.Path(staged.checkpoints) / str(progress.step),
        config=old.config.override(settings),
        progress=progress,
        groups={"weights": old.param_specs} if target.weights_only else old.groups,
        dtype=target.dtype or old.dtype,
    )
    try:
        checksums = {group: _copy_group(old, new, group, target.mesh) for group in new.groups}
    except DamagedFile:
        new.folder.rmtree(missing_ok=True)
        raise
    write_tree_metadata(new.folder, new.groups)
    new.write_state(new.folder, checksums)
    logger.info("Step %d is rewritten for %s.", progress.step, target.mesh)
    return new


def _copy_group(old: Checkpoint, new: Checkpoint, group: str, mesh: MeshShape) -> dict[str, int]:
    """Copy a group's arrays with the chunks of `mesh`, and return their checksums.

    This avoids Orbax, which would need devices and whole arrays.
    """
    sums = dict.fromkeys(new.groups[group], 0)
    for name, read in old.readers(group).items():
        spec = new.groups[group][name]
        dtype = jnp.dtype(new.dtype if group == "weights" else spec.dtype)
        if spec.over_dp and dtype == "float32" and new.dtype != "float32":
            dtype = jnp.dtype("bfloat16")  # Squares of gradients would vanish in float16.
        chunk = chunk_shape(spec, mesh)
        for index in blocks(spec.shape, chunk):
            try:
                with np.errstate(over="raise"):
                    block = read(index).astype(dtype, copy=False)
            except FloatingPointError:
                raise UserError(f"{name} overflows {dtype.name}. Use --dtype bfloat16.") from None
            write_chunks(new.folder / group / name, spec, chunk, index, block)
            block_sum = checksum(block, [part.start for part in index], spec.shape)
            sums[name] = (sums[name] + block_sum) % 2**32
    return sums
