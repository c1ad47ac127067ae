"""Which checkpoints a run keeps, and the removal of only those files that it has written."""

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
"""Old checkpoints move here first, so that a half-deleted folder never passes for a whole one."""
_ORBAX_DRAFT = re.compile(r"\d+\.orbax-checkpoint-tmp(-\d+)?")
_OWN_FILE = re.compile(
    r"""state\.json | _CHECKPOINT_METADATA | commit_success\.txt
    | (weights | optimizer | mean | mean_square) /
      (_METADATA | commit_success\.txt | [^/]+ / (\.zarray | zarr\.json | c?[\d.]+))""",
    re.VERBOSE,
)


def steps_to_remove(newest: Checkpoint, keep: int) -> set[int]:
    """All but the `keep` latest, the best that each of them names, and any with a user's file."""
    folder, step = newest.folder.parent, newest.progress.step
    steps = sorted({*saved_steps(folder), step})
    kept = {*steps[-keep:], step, newest.progress.best_step}
    for earlier in steps[-keep:-1]:
        with contextlib.suppress(DamagedFile):
            kept.add(Checkpoint.open(folder / str(earlier)).progress.best_step)
    return {n for n in steps if n not in kept and _are_ours(files.names(folder / str(n)))}


def _are_ours(names: Iterable[str]) -> bool:
    return all(map(_OWN_FILE.fullmatch, names))


def remove_from_bucket(checkpoint: Path) -> None:
    """Its commit goes first, so that what a kill leaves never passes for a checkpoint."""
    buckets.delete(checkpoint / STATE_FILE)
    buckets.each(lambda name: buckets.delete(checkpoint / name), buckets.listing(checkpoint))


def set_aside(checkpoint: Path) -> None:
    """Give a damaged one a name that is free."""
    places = (checkpoint.with_suffix(f".damaged{n or ''}") for n in itertools.count())
    aside = next(place for place in places if not files.exists(place))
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
        drafts = [folder / step for step in uncommitted if _are_ours(files.names(folder / step))]
    else:
        if (folder / PRUNED).exists():
            shutil.rmtree(folder / PRUNED)
        drafts = [path for path in folder.iterdir() if _ORBAX_DRAFT.fullmatch(path.name)]
    remove = remove_from_bucket if has_scheme(folder) else shutil.rmtree
    for draft in drafts:
        logger.warning("The checkpoint %s was left half written, and is removed.", draft)
        remove(draft)


def missing_space(
    folder: Path, checkpoint_bytes: int, writes: int, kept: int, export_bytes: int
) -> str:
    """Say why `folder` has no room for so many `writes` and then an export, or nothing if it has.

    Old checkpoints are removed down to `kept`, but only once a new one is whole.
    """
    room = kept - len(saved_steps(folder))
    at_most, at_the_end = min(writes, max(room, 0) + 1), min(writes, max(room, 0))
    need = max(at_most * checkpoint_bytes, at_the_end * checkpoint_bytes + export_bytes)
    free = shutil.disk_usage(folder).free
    if need <= free:
        return ""
    return (
        f"{folder} has {_size(free)} free, and this run needs {_size(need)}: it holds up to "
        f"{at_most} more checkpoint{'s' * (at_most != 1)} of {_size(checkpoint_bytes)} at once, "
        f"and ends with an export of {_size(export_bytes)}. Free some space, lower "
        "--checkpoint.keep, or choose another --output."
    )


def _size(count: int) -> str:
    power = min(max((count.bit_length() - 1) // 10, 1), 3)
    return f"{count / 1024**power:.1f} {'KMG'[power - 1]}iB"
