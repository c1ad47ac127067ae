"""Checkpoints as Orbax itself reads and writes them."""

import collections
import json
import re
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from local_runs.processes import Topology, train

import jaxrm
from jaxrm.checkpoints import reshard, saver
from jaxrm.parallel import runtime
from jaxrm.parallel.sharding import MeshShape
from tests.resume import hooks, states

PAGE = Path(__file__).parents[2] / "docs" / "resuming.md"


def test_the_program_in_the_docs_opens_a_checkpoint_without_jaxrm(stopped, tmp_path):
    """Eight devices wrote it, with the table's 31 rows padded to 32. One reads it."""
    (program,) = re.findall(r"```python\n(import pathlib.*?)```", PAGE.read_text(), re.DOTALL)
    (tmp_path / "runs/vm/checkpoints").mkdir(parents=True)
    (stopped.checkpoints / "7").rename(tmp_path / "runs/vm/checkpoints/1200")
    program = f"import sys\nsys.modules['jaxrm'] = None\n{program}\nimport numpy\n"
    command = [sys.executable, "-c", f"{program}numpy.savez('found', **weights)"]
    subprocess.run(command, cwd=tmp_path, check=True, env={"JAX_PLATFORMS": "cpu"})
    found = {f"weights/{name}": array for name, array in np.load(tmp_path / "found.npz").items()}
    saved = states.arrays(states.latest(tmp_path / "runs/vm"))
    states.assert_same_arrays(found, {k: v for k, v in saved.items() if k.startswith("weights/")})
    assert found["weights/decoder.embed"].shape == (31, 16)


@pytest.mark.parametrize("rewritten", [False, True], ids=["saved", "resharded"])
def test_orbax_s_manager_restores_both_groups_and_pads(rewritten, stopped, tmp_path):
    run, saved = stopped.path, states.arrays(states.latest(stopped.path))
    if rewritten:
        reshard.reshard(stopped.path, run := tmp_path / "copy", reshard.Target(MeshShape(fsdp=3)))
    manager = ocp.CheckpointManager(run / "checkpoints")
    items = dict.fromkeys(("weights", "optimizer"), ocp.args.StandardRestore())
    found = manager.restore(manager.latest_step(), args=ocp.args.Composite(**items))
    flat = {f"{group}/{name}": array for group in items for name, array in found[group].items()}
    states.assert_same_arrays(flat, saved)

    split = NamedSharding(runtime.start("fsdp=3", 3), PartitionSpec("fsdp"))
    padding = ocp.ArrayRestoreArgs(sharding=split, global_shape=(33, 16), strict=False)
    wanted = dict.fromkeys(found["weights"], ocp.RestoreArgs()) | {"decoder.embed": padding}
    weights = ocp.PyTreeCheckpointer().restore(run / "checkpoints/7/weights", restore_args=wanted)
    table = np.pad(saved["weights/decoder.embed"], ((0, 2), (0, 0)))
    np.testing.assert_array_equal(weights["decoder.embed"], table)


def test_replicas_share_the_writes(stopped, settings, tmp_path):
    log = tmp_path / "writes"
    endings = train(
        settings | {"train.max_steps": 8}, Topology("dp=2", 2, 2), partial(hooks.record_writes, log)
    )
    assert [ending.status for ending in endings] == [0, 0], endings
    written = collections.Counter()
    for process, group, size in map(json.loads, log.read_text().splitlines()):
        written[process, group] += size
    for group, param_specs in states.latest(stopped.path).groups.items():
        total = sum(param_spec.nbytes for param_spec in param_specs.values())
        assert written[0, group] + written[1, group] == total
        assert 0.4 < written[0, group] / total < 0.6


@pytest.mark.parametrize("shape", [(32001, 4096), (16001, 4096), (32, 14336, 1366)])
def test_a_side_with_a_large_prime_factor_is_not_cut_into_rows(shape):
    from orbax.checkpoint._src.arrays.subchunking import choose_chunk_shape

    one = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    asked = saver._chunking(jax.ShapeDtypeStruct(shape, "float32", sharding=one))
    chunk = choose_chunk_shape(
        shape, shape, np.dtype("float32"), asked.chunk_byte_size, shard_axes=asked.shard_axes
    )
    assert np.prod(shape) / np.prod(chunk) < 200 and np.prod(chunk[:-2]) == 1


def test_orbax_still_ends_a_save_in_the_thread_that_the_barrier_knows(config, monkeypatch):
    threads = set()
    monkeypatch.setattr(saver, "_barrier", lambda **_: threads.add(threading.current_thread().name))
    jaxrm.train(config.override({"train.max_steps": 1}))
    assert saver.FINALIZING_THREAD in threads
