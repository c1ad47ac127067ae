"""Decide which checkpoints a run keeps, and delete the others without touching a user's files."""

import contextlib
import itertools
import logging
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from jaxrm.checkpoints.arrays import STATE_FILE
from jaxrm.checkpoints.checkpoint import Checkpoint, saved_steps
from jaxrm.json_files import DamagedFile
from jaxrm.storage import buckets, files
from jaxrm.storage.paths import has_scheme

logger = logging.getLogger(__name__)

PRUNED = ".jaxrm-pruned"
"""The folder to which old checkpoints move first, so that a half-deleted one is never loaded."""
_ORBAX_TEMPORARY = re.compile(r"\d+\.orbax-checkpoint-tmp(-\d+)?")
_CHECKPOINT_FILE = re.compile(
    r"""state\.json | _CHECKPOINT_METADATA | commit_success\.txt
    | (weights | optimizer | mean | mean_square) /
      (_METADATA | commit_success\.txt | [^/]+ / (\.zarray | zarr\.json | c?[\d.]+))""",
    re.VERBOSE,
)


def steps_to_remove(newest: Checkpoint, keep: int) -> set[int]:
    """Return the steps whose checkpoints can be deleted once `newest` is saved.

    The latest `keep` checkpoints stay. So do the best checkpoint that each of them names, and any
    checkpoint that holds a user's file.
    """
    folder = newest.folder.parent
    step = newest.progress.step
    steps = sorted({*saved_steps(folder), step})
    kept = {*steps[-keep:], step, newest.progress.best_step}
    for earlier in steps[-keep:-1]:
        with contextlib.suppress(DamagedFile):
            kept.add(Checkpoint.open(folder / str(earlier)).progress.best_step)
    return {
        n for n in steps if n not in kept and _only_checkpoint_files(files.names(folder / str(n)))
    }


def _only_checkpoint_files(names: Iterable[str]) -> bool:
    return all(map(_CHECKPOINT_FILE.fullmatch, names))


def remove_from_bucket(checkpoint: Path) -> None:
    """Delete a checkpoint, `state.json` first, so that a half-deleted one is never loaded."""
    buckets.delete(checkpoint / STATE_FILE)
    buckets.each(lambda name: buckets.delete(checkpoint / name), buckets.listing(checkpoint))


def set_aside(checkpoint: Path) -> None:
    """Rename a damaged checkpoint to `STEP.damaged`, with a number if that name is taken."""
    candidates = (checkpoint.with_suffix(f".damaged{n or ''}") for n in itertools.count())
    aside = next(path for path in candidates if not files.exists(path))
    if not has_scheme(checkpoint):
        checkpoint.rename(aside)
        return

    def copy(name: str) -> None:
        buckets.call(checkpoint / name, lambda fs, url: fs.cp_file(url, str(aside / name)))

    buckets.each(copy, buckets.listing(checkpoint))
    remove_from_bucket(checkpoint)


def clear_leftovers(folder: Path) -> None:
    """Remove what a killed run left half written or half deleted."""
    if has_scheme(folder):
        steps = {name.partition("/")[0] for name in buckets.listing(folder)}
        uncommitted = set(filter(str.isdecimal, steps)) - set(map(str, saved_steps(folder)))
        leftovers = [
            folder / step
            for step in uncommitted
            if _only_checkpoint_files(files.names(folder / step))
        ]
    else:
        if (folder / PRUNED).exists():
            shutil.rmtree(folder / PRUNED)
        leftovers = [path for path in folder.iterdir() if _ORBAX_TEMPORARY.fullmatch(path.name)]
    remove = remove_from_bucket if has_scheme(folder) else shutil.rmtree
    for leftover in leftovers:
        logger.warning("The checkpoint %s was left half written, and is removed.", leftover)
        remove(leftover)


def missing_space(
    folder: Path, checkpoint_bytes: int, writes: int, kept: int, export_bytes: int
) -> str:
    """Return a message if `folder` lacks room for `writes` checkpoints and an export, else "".

    Old checkpoints are deleted down to `kept`, but only after a new one is complete.
    """
    growth = max(kept - len(saved_steps(folder)), 0)
    peak_count = min(writes, growth + 1)
    final_count = min(writes, growth)
    needed = max(peak_count * checkpoint_bytes, final_count * checkpoint_bytes + export_bytes)
    free = shutil.disk_usage(folder).free
    if needed <= free:
        return ""
    noun = "checkpoint" if peak_count == 1 else "checkpoints"
    return (
        f"{folder} has {_size(free)} free, and this run needs {_size(needed)}: it holds up to "
        f"{peak_count} more {noun} of {_size(checkpoint_bytes)} at once, "
        f"and ends with an export of {_size(export_bytes)}. Free some space, lower "
        "--checkpoint.keep, or choose another --output."
    )


def _size(count: int) -> str:
    """Format a number of bytes in KiB, MiB or GiB."""
    power = min(max((count.bit_length() - 1) // 10, 1), 3)
    return f"{count / 1024**power:.1f} {'KMG'[power - 1]}iB"
