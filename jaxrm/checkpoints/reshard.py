"""Rewrite checkpoints for another mesh, a block at a time, with no device and no model."""

import contextlib
import dataclasses
import itertools
import logging
import math
import shutil
from collections.abc import Iterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jaxrm.checkpoints.arrays import STATE_FILE, Outgoing, Shape, brief, chunk_shape, write_array
from jaxrm.checkpoints.checkpoint import Checkpoint, saved_steps
from jaxrm.checkpoints.run_folder import RunFolder
from jaxrm.errors import RunError, UserError
from jaxrm.json_files import DamagedFile, write_stamped
from jaxrm.parallel.placement import Index, Reader, clip
from jaxrm.parallel.sharding import MeshShape, Slot

logger = logging.getLogger(__name__)

BLOCK_BYTES = 32 << 20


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
        folder=draft.checkpoints / str(progress.step),
        config=old.config.override(settings),
        progress=progress,
        groups=old.groups[:1] if target.weights_only else old.groups,
        dtype=target.dtype or old.dtype,
    )
    try:
        for group in new.groups:
            # Squares of gradients would vanish in float16.
            narrow_moment = group != "weights" and new.dtype == "float16"
            dtype = jnp.dtype("bfloat16" if narrow_moment else new.dtype)
            for name, read in old.readers(group).items():
                array = _outgoing(name, old.slots[name], read, target.mesh, dtype)
                write_array(new.folder / group / name, array)
    except DamagedFile:
        shutil.rmtree(new.folder, ignore_errors=True)
        raise
    write_stamped(new.folder / STATE_FILE, new.to_json())
    logger.info("Step %d is rewritten for %s.", progress.step, target.mesh)
    return new


def _outgoing(name: str, slot: Slot, read: Reader, mesh: MeshShape, dtype: np.dtype) -> Outgoing:
    def convert(index: Index) -> tuple[Index, np.ndarray]:
        try:
            with np.errstate(over="raise"):
                return index, read(index).astype(dtype, copy=False)
        except FloatingPointError:
            raise UserError(f"{name} overflows {dtype.name}. Use --dtype bfloat16.") from None

    chunk = chunk_shape(slot.shape, slot.shard_shape(mesh), dtype)
    return Outgoing(slot.shape, dtype, chunk, map(convert, _blocks(slot.shape, chunk)))


def _blocks(shape: Shape, chunk: Shape) -> Iterator[Index]:
    """Cover an array with groups of chunks: the fewer, the less often the source's are read."""
    block = list(chunk)
    for axis in reversed(range(len(shape))):
        room = max(BLOCK_BYTES // (4 * math.prod(block)), 1)
        block[axis] *= min(room, math.ceil(shape[axis] / chunk[axis]))
    for corner in itertools.product(*map(range, itertools.repeat(0), shape, block)):
        yield clip(tuple(slice(at, at + n) for at, n in zip(corner, block, strict=True)), shape)
