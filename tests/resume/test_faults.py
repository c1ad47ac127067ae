"""Damaged checkpoints, failed saves, rival runs, divergence and a lack of memory."""

import json
import re
import shutil
import time
from functools import partial
from signal import SIGKILL, SIGTERM, raise_signal
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from local_runs.faults import Signal
from local_runs.processes import Children, Topology, train, train_commands
from safetensors.numpy import load_file, save_file

import jaxrm
from jaxrm.checkpoints import arrays, checkpoint, saver
from jaxrm.checkpoints.checkpoint import Checkpoint, saved_steps
from jaxrm.checkpoints.run_folder import RunFolder
from jaxrm.json_files import DamagedFile
from jaxrm.parallel import runtime, signals
from jaxrm.parallel.sharding import ParamSpec
from jaxrm.training.step import Stepper
from tests import runs
from tests.resume import hooks, states

ALONE = Topology("fsdp=1", 1)
CHUNK = "optimizer/decoder.embed.0.nu/1.0"


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip_a_bit(path):
    path.write_bytes(bytes([path.read_bytes()[0] ^ 1]) + path.read_bytes()[1:])


def swap_chunks(array):
    first, second = (array / "0.0").read_bytes(), (array / "0.1").read_bytes()
    (array / "0.0").write_bytes(second)
    (array / "0.1").write_bytes(first)


def read_by_columns(array):
    metadata = json.loads((array / ".zarray").read_text())
    (array / ".zarray").write_text(json.dumps(metadata | {"order": "F"}))


def retype(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


DAMAGES = {
    "a changed digit": lambda c: retype(c / "state.json", '"updates": 7', '"updates": 1'),
    "swapped chunks": lambda c: swap_chunks(c / "weights/decoder.embed"),
    "another order": lambda c: read_by_columns(c / "weights/decoder.embed"),
    "a short chunk": lambda c: cut_short(c / CHUNK),
    "a changed bit": lambda c: flip_a_bit(c / CHUNK),
    "a missing chunk": lambda c: (c / CHUNK).unlink(),
    "a missing group": lambda c: shutil.rmtree(c / "optimizer"),
    "short metadata": lambda c: cut_short(c / "weights/decoder.embed/.zarray"),
    "a short state": lambda c: cut_short(c / "state.json"),
    "a hollow state": lambda c: (c / "state.json").write_text('{"format_version": 3}'),
    "another step's state": lambda c: shutil.copy(c.parent / "6" / "state.json", c),
    "an empty folder": lambda c: (shutil.rmtree(c), c.mkdir()),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, stopped, config, caplog):
    DAMAGES[damage](stopped.checkpoints / "7")
    _, state, _ = runs.start(config)
    assert "step 7 can't be used" in caplog.text and "Resuming from step 6" in caplog.text
    assert max(map(len, caplog.messages)) < 700
    states.assert_restored(state, Checkpoint.open(stopped.checkpoints / "6"))
    assert (stopped.checkpoints / "7.damaged").is_dir()


def test_no_changed_key_or_digit_of_the_state_passes(stopped):
    path = stopped.checkpoints / "7/state.json"
    text = path.read_text()
    places = [found.end() - 3 for found in re.finditer(r'\w":', text)]
    places += [found.start(1) for found in re.finditer(r': "?(\d)', text)]
    assert len(places) > 200 and '"sha256":' in text
    for place in places:
        path.write_text(text[:place] + "32"[text[place] == "3"] + text[place + 1 :])
        with pytest.raises(DamagedFile):
            Checkpoint.open(path.parent)
    path.write_text(json.dumps(json.loads(text)))
    assert Checkpoint.open(path.parent).progress.step == 7


@pytest.mark.parametrize("key", ["updates", "data.train", "decoder.embed", "optimizer"])
def test_a_changed_key_is_noticed_in_a_format_without_that_checksum(key, stopped):
    states.rewrite_as_format_3(path := stopped.checkpoints / "7/state.json", lambda state: None)
    assert Checkpoint.open(path.parent).version == 3
    retype(path, f'"{key}":', f'"{key}x":')
    with pytest.raises(DamagedFile):
        Checkpoint.open(path.parent)


@pytest.mark.parametrize(("section", "name"), [("optim", "name"), ("model", "tune")])
def test_a_saved_choice_that_is_unknown_is_refused(section, name, stopped):
    path = stopped.checkpoints / "7/state.json"
    states.rewrite_as_format_3(path, lambda state: state["config"][section].update({name: "new"}))
    with pytest.raises(jaxrm.UserError, match=f"'{name}' is 'new', which is not one of"):
        Checkpoint.open(path.parent)
    retype(path, '"format_version": 3', '"format_version": 2')
    assert Checkpoint.open(path.parent).config.flatten()[f"{section}.{name}"] in ("adamw", "head")


@pytest.mark.parametrize("damage", [lambda a: flip_a_bit(a / "1.0"), swap_chunks, read_by_columns])
def test_a_damaged_weight_is_not_exported(damage, stopped, capsys):
    damage(stopped.checkpoints / "7/weights/decoder.embed")
    status, _, err = runs.command(capsys, "export", stopped.path, "--step", 7)
    assert status == 2 and "decoder.embed is damaged" in err and not stopped.export.exists()


def test_the_checksum_sees_swaps_of_rounded_weights_at_round_distances():
    """Such weights have 16 bits of zeros, which a sum that is weighted by place would lose."""
    rng = np.random.default_rng(0)
    table = rng.normal(size=(64, 4096)).astype(jnp.bfloat16)
    orders = [np.arange(64), *(np.arange(64) ^ (1 << power) for power in range(6))]
    sums = {int(arrays.checksum(table[order], (0, 0), table.shape)) for order in orders}
    assert len(sums) == len(orders)


def test_the_devices_checksum_of_a_padded_stack_is_the_hosts_in_tiles():
    stacks = [np.random.default_rng(0).random((3, rows, 600), "float32") for rows in (5, 500)]
    param_specs = [ParamSpec(stack.shape, ("layers", None, None), stack.dtype) for stack in stacks]
    assert stacks[0].size < arrays._TILE_VALUES < stacks[1][0].size
    padded = [np.pad(stack, [(0, 0), (0, 1), (0, 2)]) for stack in stacks]
    expected = [arrays.checksum(stack, (0, 0, 0), stack.shape) for stack in stacks]
    padded = jax.device_put(padded, NamedSharding(runtime.start("fsdp=1", 1), PartitionSpec()))
    assert list(map(int, checkpoint.device_checksums(padded, param_specs))) == expected
    program = checkpoint._checksum.lower(padded[1], param_specs[1].shape, arrays.VERSION).compile()
    assert program.memory_analysis().temp_size_in_bytes < param_specs[1].nbytes / 100


def test_a_save_whose_checksums_fail_is_not_committed(config, run, monkeypatch):
    def fail(*args):
        raise MemoryError

    monkeypatch.setattr(saver, "device_checksums", fail)
    with pytest.raises(MemoryError):
        jaxrm.train(config.override({"train.max_steps": 1}))
    assert saved_steps(run.checkpoints) == []


def test_after_sigterm_a_run_returns_and_the_next_does_not_start(config, tmp_path, monkeypatch):
    monkeypatch.setattr(signals, "_process_request", signals.StopRequest())
    summary = jaxrm.train(config, lambda line, steps: raise_signal(SIGTERM))
    assert (summary["finished"], summary["signal"]) == (False, SIGTERM)
    with pytest.raises(jaxrm.RunError, match="asked to end"):
        jaxrm.train(config.override({"output": str(tmp_path / "next")}))
    assert not (tmp_path / "next").exists()


@pytest.mark.slow
def test_after_a_kill_in_a_save_and_damage_the_same_steps_are_saved_again(
    stopped, settings, unbroken
):
    settings |= {"checkpoint.every": 1, "checkpoint.keep": 9}
    (ending,) = train(settings, ALONE, Signal(SIGKILL, "commit"))
    assert ending.status == -SIGKILL and any(stopped.checkpoints.glob("8.*/*/*/0.0"))
    cut_short(stopped.checkpoints / "7" / CHUNK)
    with stopped.metrics.open("a") as file:
        file.write('{"step": 9, "lo')

    (ending,) = train(settings, ALONE)
    assert ending.status == 0 and json.loads(ending.out)["resumed_from"] == 6
    assert "left half written" in ending.err and "step 7 can't be used" in ending.err
    assert saved_steps(stopped.checkpoints)[-6:] == [7, 8, 9, 10, 11, 12]
    assert states.arrays(Checkpoint.open(stopped.checkpoints / "7"))
    states.assert_same_end(stopped, unbroken)


def test_a_run_with_no_sound_checkpoint_does_not_start_again(stopped, config):
    for state in stopped.checkpoints.glob("*/state.json"):
        cut_short(state)
    before = states.contents(stopped.path)
    with pytest.raises(jaxrm.UserError, match="no sound checkpoint"):
        jaxrm.train(config)
    assert states.contents(stopped.path) == before


@pytest.mark.parametrize("file", ["checkpoints/7/state.json", "config.json"])
def test_a_newer_format_is_refused_and_left_alone(file, stopped, config):
    path = stopped.path / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 5}))
    with pytest.raises(jaxrm.UserError, match=r"format version 5.*Upgrade jaxrm"):
        jaxrm.train(config)
    assert saved_steps(stopped.checkpoints)[-1] == 7


def test_an_export_of_a_newer_format_is_refused(unbroken, tmp_path):
    notes = shutil.copytree(unbroken.export, tmp_path / "export") / "jaxrm.json"
    assert json.loads(notes.read_text())["format_version"] == 1
    notes.write_text(json.dumps(json.loads(notes.read_text()) | {"format_version": 2}))
    with pytest.raises(jaxrm.UserError, match="format version 2"):
        jaxrm.Scorer(notes.parent, cpu_devices=1)


def test_a_checkpoint_holds_its_own_step_though_later_ones_took_its_buffers(
    settings, run, unbroken
):
    settings |= {"eval.every": 12, "checkpoint.every": 6}
    (ending,) = train(settings, ALONE, partial(hooks.write_after, 9), Signal(SIGTERM, "step", 10))
    assert ending.status == 143, ending.err
    saved = (states.arrays(Checkpoint.open(r.checkpoints / "6")) for r in (run, unbroken))
    states.assert_same_arrays(*saved)


def test_a_failure_of_the_last_save_fails_the_run(stopped, settings):
    (ending,) = train(settings, ALONE, partial(hooks.tiny_files, 12))
    assert (ending.status, ending.out) == (1, "")
    message = ending.err.splitlines()[-1]
    assert "File too large" in message and "step 9 is whole" in message and len(message) < 900
    assert "Traceback" not in ending.err and not stopped.summary.exists()


def test_a_full_disk_ends_the_run_and_spares_the_only_checkpoint(settings, run, config, unbroken):
    settings |= {"checkpoint.keep": 1, "eval.every": 12}
    (ending,) = train(settings, ALONE, partial(hooks.full_disk, 6, 0))
    assert ending.status == 1 and "No space left" in ending.err and "Traceback" not in ending.err
    assert saved_steps(run.checkpoints) == [3]
    states.assert_restored(runs.start(config)[1], Checkpoint.open(unbroken.checkpoints / "3"))


def test_too_little_space_is_refused_before_the_first_step(config, run, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=50_000))
    with pytest.raises(
        jaxrm.UserError, match=r"has 48.8 KiB free.*4 more checkpoints of 28\.\d KiB"
    ):
        jaxrm.train(config)
    assert run.read_metrics() == []


@pytest.mark.slow
@pytest.mark.parametrize(("room", "saved"), [(1, [12]), (2, [1, 12]), (3, [11, 12])])
def test_saves_on_the_clock_take_only_the_room_that_is_spare(
    room, saved, config, run, monkeypatch, caplog
):
    """The disk has room for so many checkpoints and the export. The clock asks for every step."""

    def disk_usage(path):
        return SimpleNamespace(free=(room - len(saved_steps(run.checkpoints))) * 29_700 + 15_000)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    changes = {"checkpoint.every": None, "checkpoint.every_minutes": 1e-9, "eval.every": 12}
    config = config.override(changes | {"checkpoint.blocking": True})
    assert jaxrm.train(config)["finished"] and saved_steps(run.checkpoints) == saved
    assert ("is skipped" in caplog.text) == (room < 3)
    assert jaxrm.train(config)["finished"]  # It writes no checkpoint, so it needs room for none.


def test_a_second_run_is_refused_until_the_first_is_gone(settings, config, tmp_path):
    marker = tmp_path / "holding"
    with Children(train_commands(settings, ALONE), tmp_path, [partial(hooks.pause, marker)]):
        deadline = time.monotonic() + 120
        while not marker.exists():
            assert time.monotonic() < deadline
            time.sleep(0.05)
        with pytest.raises(jaxrm.UserError, match="Another run is using"):
            jaxrm.train(config)
    with RunFolder(config.output).locked():
        pass


def test_repeated_non_finite_steps_stop_with_a_diagnosis(config, run, tmp_path):
    model = shutil.copytree(config.model.name, tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    tensors["model.norm.weight"][0] = np.inf
    save_file(tensors, model / "model.safetensors")
    config = config.override({"model.name": str(model), "train.max_bad_steps": 4})
    with pytest.raises(jaxrm.RunError, match=r"4 steps in a row, up to step 4.*forward pass"):
        jaxrm.train(config)
    assert runs.metrics(run.path, "skipped") == [True] * 4
    saved = states.latest(run.path)
    assert (saved.progress.step, saved.progress.bad_steps) == (3, 3)
    assert not states.arrays(saved)["optimizer/decoder.embed.0.mu"].any()


def test_out_of_memory_gives_advice(settings, monkeypatch, capsys):
    """The error is XLA's own, for an array larger than any address space."""
    monkeypatch.setattr(Stepper, "step", lambda *args: np.asarray(jnp.zeros((1 << 28, 1 << 28))))
    status, _, err = runs.command(capsys, "train", *states.flags(settings), "--cpu-devices=1")
    assert status == 1 and "--train.micro_batch_tokens (now 64)" in err and "jaxrm plan" in err
    assert "Traceback" not in err
