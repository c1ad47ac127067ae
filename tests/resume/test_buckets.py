"""Runs, exports and data in buckets: on a real S3 server, and on an emulator of GCS."""

import dataclasses
import itertools
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from signal import SIGKILL

import fsspec.config
import numpy as np
import orbax.checkpoint as ocp
import pytest
from local_runs import servers
from local_runs.faults import Signal
from local_runs.processes import Children, Topology, train_commands

import jaxrm
from jaxrm.checkpoints.checkpoint import saved_steps
from jaxrm.checkpoints.opening import find_checkpoint
from jaxrm.checkpoints.run_folder import RunFolder
from jaxrm.data import sources
from jaxrm.hf.writing.export import export
from jaxrm.loading.opening import open_trained
from jaxrm.storage import buckets, lease
from jaxrm.storage.copies import copy_of
from jaxrm.storage.paths import locate
from tests import runs
from tests.resume import states

_NUMBERS = itertools.count()


@dataclasses.dataclass(frozen=True)
class Pointed:
    """Points this process's clients, or a child's, at a server, and shortens the lease."""

    environment: dict

    def __call__(self, index):
        os.environ.update(self.environment)
        fsspec.config.set_conf_env(fsspec.config.conf)
        lease.RENEW_SECONDS, lease.EXPIRY_SECONDS = 0.5, 3


def serving(server):
    before = dict(os.environ)
    Pointed(server.environment)(0)
    yield server
    server.kill()
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed`, which conda-forge has as seaweedfs")
    store, gateway = servers.seaweed(tmp_path_factory.mktemp("seaweed"))
    yield from serving(gateway)
    store.kill()


@pytest.fixture(scope="module")
def gs(tmp_path_factory):
    pytest.importorskip("gcp_storage_emulator")
    yield from serving(servers.gcs_emulator(tmp_path_factory.mktemp("gcs")))


@pytest.fixture(params=["s3", "gs"])
def place(request):
    request.getfixturevalue(request.param)
    return locate(f"{request.param}://bucket/{next(_NUMBERS)}")


only_s3 = pytest.mark.parametrize("place", ["s3"], indirect=True)


def upload(folder, place):
    buckets.upload(folder, place, buckets.local_names(folder))
    return place


@pytest.mark.parametrize("flag", ["output", "model.name", "data.train", "data.cache_dir"])
def test_an_unknown_scheme_is_refused(flag, config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(jaxrm.UserError, match=r"scheme ftp://|must be on a disk"):
        jaxrm.train(config.override({flag: "ftp://bucket/x"}))
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_run_lives_in_a_bucket(place, small, config, unbroken, tmp_path, capsys):
    inputs = upload(locate(small["model.name"]).parent, place / "inputs")
    names = {"model.name": "model", "data.train": "tr*.jsonl", "data.valid": "valid.jsonl"}
    run = RunFolder(place / "run")
    config = config.override({k: str(inputs / v) for k, v in names.items()})
    config = config.override({"output": str(run.path), "checkpoint.every": None})
    stopped = states.train_until(config, 5)
    buckets.write(mine := run.checkpoints / "1/model.pt", b"mine")
    assert jaxrm.train(config)["resumed_from"] == stopped
    assert buckets.read(mine) == b"mine"
    states.assert_same_end(run, unbroken)
    assert len(saved_steps(run.checkpoints)) <= 3

    expected = states.arrays(find_checkpoint(run.path))
    best = run.checkpoints / str(run.exported_step())
    stock = ocp.StandardCheckpointer().restore(copy_of(best / "weights"))
    np.testing.assert_array_equal(stock["decoder.embed"], expected["weights/decoder.embed"])
    for argv in (
        ("export", run.path, "--output", place / "other"),
        ("reshard", best, "--mesh", "fsdp=2", "--output", place / "two"),
        ("report", run.path, "--max-examples", 0),
    ):
        status, out, err = runs.command(capsys, *argv)
        assert status == 0 and out.startswith(str(place)), err
    for name in (run.path, run.export, best, place / "other", place / "two"):
        found = open_trained(str(name)).read("head.kernel")
        np.testing.assert_array_equal(found, expected["weights/head.kernel"])


@pytest.mark.slow
@only_s3
def test_a_kill_in_a_save_of_two_processes_resumes_on_one(
    place, s3, small, config, unbroken, tmp_path, caplog
):
    run = RunFolder(place)
    commands = train_commands(small | {"output": place}, Topology("dp=2,fsdp=2", 4, 2))
    hooks = Pointed(s3.environment), Signal(SIGKILL, "commit", 3)
    with Children(commands, tmp_path, hooks) as children:
        assert children.wait(like_slurm=True)[0].status == -SIGKILL
    assert saved_steps(run.checkpoints) == [3, 4] and buckets.listing(run.checkpoints / "6")

    chunk = next(n for n in buckets.listing(run.checkpoints / "4") if n.endswith("embed/0.0"))
    buckets.delete(run.checkpoints / "4" / chunk)
    assert jaxrm.train(config.override({"output": str(place)}))["resumed_from"] == 3
    assert "left half written" in caplog.text and buckets.listing(run.checkpoints / "4.damaged")
    states.assert_same_end(run, unbroken)


@pytest.mark.slow
@only_s3
def test_a_run_outlasts_a_server_that_is_gone_for_a_while(place, s3, config, unbroken, caplog):
    def watcher(line, steps):
        if line["step"] == 5:
            s3.kill()
            threading.Timer(20, s3.start).start()

    assert jaxrm.train(config.override({"output": str(place)}), watcher)["finished"]
    states.assert_same_end(RunFolder(place), unbroken)


@pytest.mark.slow
@only_s3
def test_dpo_on_experts_keeps_its_reference_and_lists_its_records_in_a_bucket(
    place, tiny, tmp_path, caplog, capsys
):
    base, pairs = (
        tiny("mixtral", num_hidden_layers=1),
        runs.write_jsonl(tmp_path / "a.jsonl", runs.pairs(7)),
    )
    changes = {"objective.name": "dpo", "optim.schedule": "constant", "train.max_steps": 1}
    changes |= {"model.tune": "lora", "model.lora_targets": ("q_proj",)}
    config = runs.config(base, pairs, place / "run", changes)
    jaxrm.train(config)
    with caplog.at_level("INFO", "jaxrm"):
        caplog.clear()
        assert jaxrm.train(config.override({"train.max_steps": 2}))["resumed_from"] == 1
    assert "reference's" not in caplog.text
    first, second = runs.metrics(place / "run")
    assert first == pytest.approx(np.log(2), abs=1e-5) and second < first

    argv = "eval", place / "run/checkpoints/2", pairs, "--reference", base, "--cpu-devices", 1
    buckets.write(listing := place / "worst.jsonl", b'{"mine": 1}')
    status, _, err = runs.command(capsys, *argv, "--records", listing)
    assert status == 2 and "is not a list as --records writes it" in err
    buckets.write(listing, b'{"place": "a", "record": 1, "loss": 1}')
    status, _, err = runs.command(capsys, *argv, "--records", listing)
    assert status == 0, err
    losses = [json.loads(line)["loss"] for line in buckets.read(listing).splitlines()]
    assert len(losses) == 7 and np.mean(losses) < second


def test_a_second_run_is_refused_and_so_are_a_users_objects(place, config):
    config = config.override({"output": str(place)})
    with RunFolder(place).locked(), pytest.raises(jaxrm.UserError, match="Another run is using"):
        jaxrm.train(config)
    buckets.write(place / "metrics.jsonl", b"mine")
    with pytest.raises(jaxrm.UserError, match="not a run's"):
        jaxrm.train(config)


@only_s3
def test_of_many_that_race_for_an_expired_lease_one_wins(place):
    stalled = lease.Lease(place)
    assert stalled._take()
    stalled.check()
    with ThreadPoolExecutor(6) as threads:
        assert sum(threads.map(lambda _: lease.Lease(place)._take(), range(6))) == 1
    with pytest.raises(jaxrm.RunError, match="taken over"):
        stalled.check()
    with pytest.raises(FileExistsError):
        buckets.write(place / "1", b"", exclusive=True)


def test_an_export_keeps_edits_and_is_never_read_in_part(place, unbroken, monkeypatch):
    first, second = (open_trained(unbroken.checkpoints / step) for step in ("3", "12"))
    export(first, place)
    assert open_trained(place).step == 3
    buckets.write(place / "README.md", b"Mine.")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(buckets, "upload", lambda *_: 1 / 0)
        export(second, place)
    with pytest.raises(jaxrm.UserError, match="cut short"):
        open_trained(place)
    export(second, place)
    assert buckets.read(place / "README.md") == b"Mine."
    found = open_trained(place).read("head.kernel")
    np.testing.assert_array_equal(found, second.read("head.kernel"))


def test_data_is_fetched_again_when_it_changes(place):
    def contents():
        (item,) = sources.find(f"mine={place}@2", "train")
        return [path.read_bytes() for path in item.source.paths]

    for name in ("a.jsonl", "b.jsonl"):
        buckets.write(place / name, b"1")
    assert contents() == [b"1", b"1"]
    buckets.write(place / "a.jsonl", b"2")
    buckets.delete(place / "b.jsonl")
    assert contents() == [b"2"]
    with pytest.raises(jaxrm.UserError, match="There is no file"):
        sources.find(str(place / "b.jsonl"), "train")
