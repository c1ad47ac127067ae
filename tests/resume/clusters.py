"""What a cluster does to a process, imitated. Each hook is called in a child with its index."""

import errno
import fcntl
import os
import time

import jax
import numpy as np
from local_runs.faults import before

from jaxrm.parallel.sharding import MeshShape
from jaxrm.training import job


def own_home(folder, index):
    """No cache is named, and each look-up in one leaves a file."""
    os.environ["XDG_CACHE_HOME"] = str(folder / f"home-{index}")
    jax.config.update("jax_compilation_cache_dir", None)

    def note(event, **_):
        if event.endswith(("/cache_hits", "/cache_misses")):
            (folder / f"cache-used-{index}").touch()

    jax.monitoring.register_event_listener(note)


def nfs(output, index):
    """Process 0 is slow to make `output`, and the others remember what they did not find."""
    if index == 0:
        before("jaxrm.checkpoints.run_folder:RunFolder.locked", lambda *_: time.sleep(1))
        return
    missing = set()

    def remembering(call):
        def look(path=".", *args, **options):
            if any(f"{path}/".startswith(f"{absent}/") for absent in missing):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            try:
                return call(path, *args, **options)
            except FileNotFoundError:
                if str(path) == str(output):
                    missing.add(path)
                raise

        return look

    for name in ("stat", "lstat", "listdir", "scandir"):
        setattr(os, name, remembering(getattr(os, name)))


def dated_template(index):
    """With one, a run looks in its folder for the date that it began with."""
    job.prints_date = lambda tokenizer: True


def ring_of_chips(index):
    """As on a TPU, a host's devices are not next to each other in the mesh."""
    arrange = MeshShape.arrange

    def ring(shape, devices):
        placed = arrange(shape, devices)
        return np.roll(placed.ravel(), 1).reshape(placed.shape)

    MeshShape.arrange = ring


def no_record_locks(process, index):
    def refuse(*args):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    if index == process:
        fcntl.lockf = refuse
