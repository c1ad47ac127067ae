"""Rewrite checkpoints for another mesh, a block at a time, with no device and no model."""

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
    brief,
    checksum,
    chunk_shape,
    write_names,
    write_part,
)
from jaxrm.checkpoints.checkpoint import Checkpoint, saved_steps
from jaxrm.checkpoints.run_folder import RunFolder
from jaxrm.errors import RunError, UserError
from jaxrm.json_files import DamagedFile, write_stamped
from jaxrm.parallel.sharding import MeshShape
from jaxrm.storage import buckets, files
from jaxrm.storage.files import drafting
from jaxrm.storage.paths import absolute, has_scheme

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Target:
    mesh: MeshShape
    weights_only: bool = False
    dtype: str | None = None
    """By default, the source's."""


def reshard(source: Path, output: Path, target: Target) -> None:
    """Make `output` a run folder with the checkpoint `source`, or with all those of that run."""
    source, output = absolute(source), absolute(output)
    paths, run = _checkpoints_of(source)
    if output.is_relative_to(run.path if run else source):
        raise UserError(f"--output {output} is inside the source, which is never changed.")
    _refuse_occupied(output)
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
            if files.exists(run.reference):
                draft.reference.write_bytes(files.read(run.reference))


def _checkpoints_of(source: Path) -> tuple[list[Path], RunFolder | None]:
    """Oldest first; and the run that they belong to, unless a checkpoint was moved out of it."""
    if files.exists(source / STATE_FILE):
        run = RunFolder(source.parent.parent)
        return [source], run if run.checkpoints == source.parent else None
    run = RunFolder(source)
    if steps := saved_steps(run.checkpoints):
        return [run.checkpoints / str(step) for step in steps], run
    raise UserError(f"{source} is neither a checkpoint nor a run that has one.")


@contextlib.contextmanager
def _drafting(output: Path) -> Iterator[RunFolder]:
    """A folder that gets the name `output` once it is whole."""
    with contextlib.ExitStack() as stack:
        try:
            place = buckets.staging() if has_scheme(output) else drafting(output)
            draft = stack.enter_context(place)
        except OSError as error:
            raise UserError(f"Can't write to --output {output}: {error.strerror}.") from None
        _refuse_occupied(output)  # Another process may have got there while this one waited.
        try:
            yield RunFolder(draft)
            _upload(draft, output) if has_scheme(output) else draft.rename(output)
        except (OSError, ValueError) as error:
            raise RunError(f"Writing {output} failed: {brief(error)}.") from None


def _refuse_occupied(output: Path) -> None:
    if files.is_occupied(output):
        raise UserError(f"--output {output} is not empty. Choose another folder.")


def _upload(draft: Path, output: Path) -> None:
    """Each checkpoint's commit follows its arrays."""
    run, names = RunFolder(output), buckets.local_names(draft)
    commits = [name for name in names if name.endswith(STATE_FILE)]
    with run.locked():
        for part in (set(names) - {*commits, run.config.name}, commits, [run.config.name]):
            buckets.upload(draft, output, part)


def _rewrite(
    old: Checkpoint, draft: RunFolder, output: Path, target: Target, earlier: list[Checkpoint]
) -> Checkpoint:
    if target.mesh.tp not in old.tp_sizes:
        sizes = ", ".join(map(str, old.tp_sizes))
        raise UserError(
            f"tp={target.mesh.tp} can't split this model's heads. Valid sizes: {sizes}."
        )
    target.mesh.check_cp(old.tp_sizes)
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
        groups={"weights": old.param_specs} if target.weights_only else old.groups,
        dtype=target.dtype or old.dtype,
    )
    try:
        checksums = {group: _copy_group(old, new, group, target.mesh) for group in new.groups}
    except DamagedFile:
        new.folder.rmtree(missing_ok=True)
        raise
    write_names(new.folder, new.groups)
    new.write_state(new.folder, checksums)
    logger.info("Step %d is rewritten for %s.", progress.step, target.mesh)
    return new


def _copy_group(old: Checkpoint, new: Checkpoint, group: str, mesh: MeshShape) -> dict[str, int]:
    """Returns the checksums. Orbax would need devices and whole arrays."""
    sums = dict.fromkeys(new.groups[group], 0)
    for name, read in old.readers(group).items():
        param_spec = new.groups[group][name]
        dtype = jnp.dtype(new.dtype if group == "weights" else param_spec.dtype)
        if param_spec.over_dp and dtype == "float32" and new.dtype != "float32":
            dtype = jnp.dtype("bfloat16")  # Squares of gradients would vanish in float16.
        chunk = chunk_shape(param_spec, mesh)
        for index in blocks(param_spec.shape, chunk):
            try:
                with np.errstate(over="raise"):
                    block = read(index).astype(dtype, copy=False)
            except FloatingPointError:
                raise UserError(f"{name} overflows {dtype.name}. Use --dtype bfloat16.") from None
            write_part(new.folder / group / name, param_spec, chunk, index, block)
            share = checksum(block, [part.start for part in index], param_spec.shape)
            sums[name] = (sums[name] + share) % 2**32
    return sums
