"""Stop a run in this process, and compare what two runs have left."""

import json
import signal
from pathlib import Path

import numpy as np

import jaxrm
from jaxrm.checkpoints.checkpoint import Checkpoint, saved_steps
from jaxrm.parallel.placement import whole
from jaxrm.storage.paths import locate


def train_until(config, step):
    """Presses Ctrl-C once `step` is logged. The run stops a step or two later."""

    def watcher(line, steps):
        if line["step"] == step and "loss" in line:
            signal.raise_signal(signal.SIGINT)

    summary = jaxrm.train(config, watcher)
    assert not summary["finished"]
    return summary["step"]


def latest(run):
    folder = locate(run) / "checkpoints"
    return Checkpoint.open(folder / str(saved_steps(folder)[-1]))


def arrays(checkpoint):
    return {
        f"{group}/{name}": read(whole(checkpoint.groups[group][name].shape))
        for group in checkpoint.groups
        for name, read in checkpoint.readers(group).items()
    }


def assert_same_arrays(found, expected, atol=0.0):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, rtol=0, atol=atol, err_msg=name)


def assert_same_end(run, unbroken, atol=1e-5):
    """Line for line, and in every weight and moment."""
    found, expected = run.read_metrics(), unbroken.read_metrics()
    assert [(line["step"], *line) for line in found] == [(e["step"], *e) for e in expected]
    for key in ("loss", "loss_average", "lr", "valid/loss"):
        values = ([line[key] for line in log if key in line] for log in (found, expected))
        np.testing.assert_allclose(*values, rtol=0, atol=atol, err_msg=key)
    ends = [latest(folder.path) for folder in (run, unbroken)]
    assert ends[0].progress.best_step == ends[1].progress.best_step
    assert_same_arrays(*map(arrays, ends), atol=atol)


def held(state):
    """What the devices hold, padding included, by the names that `arrays` gives."""
    trees = {group: getattr(state, group) for group in ("weights", "optimizer")}
    return {f"{g}/{name}": np.asarray(a) for g, tree in trees.items() for name, a in tree.items()}


def assert_restored(state, checkpoint):
    found = held(state)
    for name, saved in arrays(checkpoint).items():
        padding = [(0, n - m) for n, m in zip(found[name].shape, saved.shape, strict=True)]
        np.testing.assert_array_equal(found[name], np.pad(saved, padding or 0), name, strict=True)


def flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def rewrite_as_format_3(path, change):
    """Change a `state.json`, in the last format that had no checksum of its own."""
    state = json.loads(path.read_text()) | {"format_version": 3}
    state.pop("sha256", None)
    change(state)
    path.write_text(json.dumps(state))
