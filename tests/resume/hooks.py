"""Faults and probes for child processes. Each is called there with the process's index."""

import errno
import json
import os
import resource
import threading
import time

import jax
from local_runs.faults import before

from jaxrm.checkpoints import checkpoint


def environment(variables, index):
    os.environ.update({name: value.format(index=index) for name, value in variables.items()})


def full_disk(step, process, index):
    """The fifth array of that step's checkpoint finds no room."""
    written = []

    def write(array, spec, **options):
        if _is_of(step, spec):
            written.append(spec)
        if len(written) == 5 and index == process:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before("save", write)


def _is_of(step, spec):
    return f"/checkpoints/{step}." in spec["kvstore"]["path"]


def failed_commit(step, index):
    def complete(saved, *args):
        if saved.progress.step == step:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before("commit", complete)


def tiny_files(step, index):
    """The system itself refuses the writes of that step's checkpoint, inside TensorStore."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit(array, spec, **options):
        if _is_of(step, spec):
            resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))

    before("save", limit)
    before(
        "jaxrm.checkpoints.saver:short_message",
        lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, limits),
    )


def write_after(step, index):
    """No array is written until that step has been taken."""
    taken = threading.Event()
    before("step", lambda loop, count, batch: count == step and taken.set())

    def wait(*args, **options):
        assert taken.wait(60), "The loop waited for the save."

    before("save", wait)


def crash(step, process, index):
    def take(loop, count, batch):
        if (count + 1, index) == (step, process):
            raise MemoryError("made to fail")

    before("step", take)


def unreadable(weight, process, index):
    def place(piece, mesh):
        if weight in piece.name and index == process:
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    before("load", place)


def pause(marker, index):
    """Makes `marker` while the run holds its folder, and goes no further."""
    before("load", lambda *args: (marker.touch(), time.sleep(300)))


def record_reads(log, index):
    make_reader = checkpoint.array_reader

    def recording(path, *args):
        def read(slices):
            with log.open("a") as file:
                box = [(part.start, part.stop) for part in slices]
                file.write(json.dumps([index, f"{path.parent.name}/{path.name}", box]) + "\n")
            return make_reader(path, *args)(slices)

        return read if path.parent.name != "weights" else make_reader(path, *args)

    checkpoint.array_reader = recording


def record_writes(log, index):
    def record(slices, spec, **options):
        group = spec["kvstore"]["path"].split("/")[-2].partition(".")[0]
        with log.open("a") as file:
            file.write(json.dumps([index, group, int(slices.nbytes)]) + "\n")

    before("save", record)


def no_devices(index):
    """JAX raises as soon as anything asks it for a device."""
    jax.config.update("jax_platforms", "nonesuch")
