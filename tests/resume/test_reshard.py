"""`jaxrm reshard`, and the chunks that it and a save cut arrays into."""

import dataclasses
import math
import random
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from local_runs.processes import Children

import jaxrm
from jaxrm.checkpoints import arrays, checkpoint, reshard
from jaxrm.checkpoints.checkpoint import Checkpoint, saved_steps
from jaxrm.checkpoints.run_folder import RunFolder
from jaxrm.parallel import placement, runtime
from jaxrm.parallel.sharding import MeshShape, ParamSpec
from tests import runs
from tests.resume import hooks, states

FLOAT32 = np.dtype("float32")


@pytest.fixture
def copy(tmp_path):
    return RunFolder(tmp_path / "copy")


@pytest.fixture
def rewrite(stopped, copy, capsys):
    def rewrite(flags="", source=stopped.path):
        argv = [source, "--mesh", "fsdp=2,tp=2", "--output", copy.path, *flags.split()]
        before = states.contents(stopped.path)
        result = runs.command(capsys, "reshard", *argv)
        assert states.contents(stopped.path) == before
        return result

    return rewrite


@pytest.mark.slow
def test_a_run_is_rewritten_whole_and_resumes(rewrite, stopped, copy, config, unbroken):
    assert rewrite()[:2] == (0, f"{copy.path}\n")
    assert saved_steps(copy.checkpoints) == saved_steps(stopped.checkpoints)
    old, new = (states.latest(run.path) for run in (stopped, copy))
    states.assert_same_arrays(states.arrays(new), states.arrays(old))
    assert (new.progress, new.config.mesh) == (old.progress, "dp=1,fsdp=2,tp=2")
    config = config.override(runs.on_mesh("fsdp=2,tp=2") | {"output": str(copy.path)})
    assert jaxrm.train(config)["resumed_from"] == 7
    states.assert_same_end(copy, unbroken)


@pytest.mark.slow
def test_each_file_is_one_shard_of_the_new_mesh(rewrite, copy):
    """The table is 31 by 16. The files are read here without TensorStore."""
    assert rewrite("--mesh fsdp=-1,tp=4 --cpu-devices 8")[0] == 0
    table = np.pad(
        states.arrays(states.latest(copy.path))["weights/decoder.embed"], ((0, 1), (0, 0))
    )
    for row, column in np.ndindex(4, 2):
        file = copy.checkpoints / "7" / "weights" / "decoder.embed" / f"{row}.{column}"
        shard = table[8 * row : 8 * row + 8, 8 * column : 8 * column + 8]
        assert file.read_bytes() == shard.astype("<f4").tobytes()


def test_it_starts_no_device_and_needs_no_model(stopped, copy, tmp_path):
    for path in stopped.checkpoints.glob("*/state.json"):
        states.rewrite_as_format_3(path, lambda s: s["config"]["model"].update(name="/gone"))
    command = ["reshard", str(stopped.path), "--mesh", "fsdp=64", "--output", str(copy.path)]
    with Children([command], tmp_path, [hooks.no_devices]) as children:
        (ending,) = children.wait()
    assert ending.status == 0, ending.err


def test_one_checkpoint_brings_its_metrics_and_forgets_a_best_that_it_lacks(rewrite, stopped, copy):
    assert rewrite(source=stopped.checkpoints / "6")[0] == 0
    assert saved_steps(copy.checkpoints) == [6]
    assert runs.metrics(copy.path) == runs.metrics(stopped.path)[:6]
    assert states.latest(copy.path).progress.best_step is None


def test_weights_only_resumes_with_new_moments(rewrite, stopped, copy, config, caplog):
    assert rewrite("--weights-only")[0] == 0
    assert not list(copy.checkpoints.glob("*/optimizer"))
    _, state, _ = runs.start(config.override({"output": str(copy.path)}))
    assert "optimizer starts anew" in caplog.text and state.counters.updates == 0
    for name, saved in states.arrays(states.latest(stopped.path)).items():
        np.testing.assert_array_equal(states.held(state)[name], saved * name.startswith("weights/"))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_another_dtype_is_stored_and_trains_in_float32(
    dtype, rewrite, stopped, copy, config, caplog
):
    assert rewrite(f"--dtype {dtype}")[0] == 0
    assert (copy.checkpoints / "7/weights/decoder.embed/0.0").stat().st_size == 16 * 8 * 2
    found = states.held(runs.start(config.override({"output": str(copy.path)}))[1])
    assert f"rounded to {dtype}" in caplog.text
    for name, saved in states.arrays(states.latest(stopped.path)).items():
        rounded = saved.astype(jnp.dtype(dtype if name.startswith("weights/") else "bfloat16"))
        np.testing.assert_array_equal(found[name], rounded.astype(saved.dtype), strict=True)


def test_a_damaged_checkpoint_is_left_out_or_refused(rewrite, stopped, copy):
    shutil.rmtree(stopped.checkpoints / "7" / "optimizer")
    status, _, err = rewrite(source=stopped.checkpoints / "7")
    assert status == 2 and "damaged" in err and not list(copy.path.parent.glob("*copy*"))
    status, _, err = rewrite()
    assert status == 0 and "left out" in err
    assert (saved_steps(copy.checkpoints)[-1], runs.metrics(copy.path, "step")[-1]) == (6, 6)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--mesh tp=3", "Valid sizes: 1, 2, 4"),
        ("--mesh cp=4,tp=2", "Valid sizes for cp: 1, 2."),
        ("--mesh fsdp=-1", "give fsdp a size"),
        ("--output {run}", "inside the source"),
        ("--output {run}/checkpoints/new", "inside the source"),
        ("--output {run}/..", "not empty"),
        ("--output {run}/../file/new", "Can't write"),
    ],
)
def test_a_mistake_writes_nothing(flags, words, rewrite, stopped, tmp_path):
    (tmp_path / "file").touch()
    status, out, err = rewrite(flags.format(run=stopped.path))
    assert (status, out) == (2, "") and words in err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "run"]


def test_large_arrays_pass_through_the_host_in_small_blocks(stopped, copy, monkeypatch):
    """With limits of 64 KiB, for a stack of 4 MiB."""
    limits = {arrays: ["CHUNK_BYTES", "STAGING_BYTES", "BLOCK_BYTES"], placement: ["STAGING_BYTES"]}
    for module, names in limits.items():
        for name in names:
            monkeypatch.setattr(module, name, 64 << 10)
    param_spec = ParamSpec((8, 509, 256), (None, "mlp", "embed"), FLOAT32, layers=range(8))
    stack = np.random.default_rng(0).random(param_spec.shape, np.float32)
    old = dataclasses.replace(
        states.latest(stopped.path), groups={"weights": {"stack": param_spec}}
    )
    old.write_state(
        old.folder, {"weights": {"stack": arrays.checksum(stack, (0, 0, 0), param_spec.shape)}}
    )
    path = old.folder / "weights/stack"
    arrays.open_array(path, shape=param_spec.shape, dtype=FLOAT32, create=True).write(
        stack
    ).result()

    sizes, make_reader = [], checkpoint.array_reader

    def measuring(*args):
        inner = make_reader(*args)

        def read(index):
            sizes.append(4 * math.prod(placement.extent(index)))
            return inner(index)

        return read

    monkeypatch.setattr(checkpoint, "array_reader", measuring)
    reshard.reshard(old.folder, copy.path, reshard.Target(MeshShape(fsdp=3, tp=2)))
    assert max(sizes) <= 64 << 10 and sum(sizes) == stack.nbytes

    sizes.clear()
    readers = Checkpoint.open(copy.checkpoints / "7").readers()
    placed = placement.place_all({"stack": param_spec}, readers, runtime.start("dp=2,fsdp=2", 4))[
        "stack"
    ]
    assert max(sizes) == stack[0].nbytes // 2 and sum(sizes) == stack.nbytes
    np.testing.assert_array_equal(placed, stack)


def test_chunks_never_cross_shards_and_are_neither_huge_nor_tiny():
    rng = random.Random(0)
    vocabularies = [32000, 32001, 50257, 128256, 151936]
    for _ in range(2000):
        mesh = MeshShape(1, rng.choice([1, 2, 3, 6, 8, 64]), rng.choice([1, 2, 4, 8]))
        hidden = 128 * rng.randint(1, 64)
        table = ParamSpec((rng.choice(vocabularies), hidden), ("vocab", "embed"), FLOAT32)
        stack = ParamSpec(
            (rng.randint(1, 80), hidden, 64 * rng.randint(1, 500)), (None, "embed", "mlp"), FLOAT32
        )
        for param_spec in (table, stack):
            shard = param_spec.shard_shape(mesh)
            chunk = arrays.chunk_shape(param_spec, mesh)
            for size, held, cut in zip(param_spec.shape, shard, chunk, strict=True):
                assert held == size or held % cut == 0
            smallest = min(math.prod(shard[-2:]), arrays.CHUNK_BYTES // 4) / 8
            assert math.prod(chunk) >= smallest, (param_spec, mesh)
            if hidden % mesh.fsdp == 0:  # Else both sides of a shard may be prime.
                assert 4 * math.prod(chunk) <= 1.01 * arrays.CHUNK_BYTES, (param_spec, mesh)
