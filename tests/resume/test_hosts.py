"""Runs of several local processes, which stop together and fail together."""

import json
import shutil
from functools import partial
from pathlib import Path
from signal import SIGKILL, SIGTERM

import numpy as np
import pytest
from local_runs.faults import RecordOrder, Signal
from local_runs.processes import Children, Topology, free_port, train, train_commands

import jaxrm
from jaxrm.checkpoints.checkpoint import saved_steps
from jaxrm.checkpoints.run_folder import RunFolder
from tests import runs
from tests.resume import hooks, states

SPLIT = Topology("fsdp=2", 2, processes=2)
SPLIT_ROWS = Topology("cp=2", 2, processes=2)
SLURM = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_NODELIST": "127.0.0.1",
    "SLURM_STEP_NUM_NODES": "1",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_NTASKS": "2",
    "SLURM_PROCID": "{index}",
    "SLURM_LOCALID": "{index}",
}
OPEN_MPI = {
    "OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1",
    "OMPI_COMM_WORLD_SIZE": "2",
    "OMPI_COMM_WORLD_RANK": "{index}",
    "OMPI_COMM_WORLD_LOCAL_RANK": "{index}",
}


def launch(variables, settings, *faults):
    """Two processes with no `--hosts` flag, and the variables that a launcher would set."""
    port = str(free_port())
    local = {"JAX_COORDINATOR_PORT": port, "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    command = ["train", *states.flags(settings), f"--mesh={SPLIT.mesh}", "--cpu-devices=1"]
    environment = partial(hooks.environment, variables | local)
    with Children([command] * 2, Path(f"{settings['output']}-logs"), [environment, *faults]) as two:
        return two.wait()


@pytest.mark.slow
def test_sigterm_to_one_stops_both_and_any_number_continues(
    settings, config, run, order, unbroken, tmp_path
):
    primary, other = train(settings, SPLIT, order, Signal(SIGTERM, "compile", process=1))
    assert (primary.status, other.status, json.loads(primary.out)["step"]) == (143, 143, 0)
    assert saved_steps(run.checkpoints) == []

    lives = [
        (partial(launch, SLURM, settings), Signal(SIGTERM, "validation", process=1), {4}),
        (partial(launch, OPEN_MPI, settings), Signal(SIGTERM, "step", process=0), {6}),
        (partial(train, settings, SPLIT_ROWS), Signal(SIGTERM, "save", process=1), {9, 10, 11}),
    ]
    for start, signal, steps in lives:
        order.path.write_text("")
        primary, other = start(order, signal)
        assert (primary.status, other.status) == (143, 143), (primary, other)
        assert other.out == "" and "step" not in other.err
        step = json.loads(primary.out)["step"]
        assert step in steps and step == saved_steps(run.checkpoints)[-1]
        taken = [json.loads(line)[0] for line in order.path.read_text().splitlines()]
        assert (max(taken), taken.count(step)) == (step, 2)
        assert order.read() <= RecordOrder(unbroken.path.with_suffix(".order")).read()

    alone = RunFolder(shutil.copytree(run.path, tmp_path / "alone"))
    jaxrm.train(config.override({"output": str(alone.path)}))
    states.assert_same_end(alone, unbroken)

    reads = tmp_path / "reads"
    endings = train(
        settings, Topology("fsdp=2,tp=2", 4, 4), order, partial(hooks.record_reads, reads)
    )
    assert [ending.status for ending in endings] == [0] * 4, endings
    assert order.read() <= RecordOrder(unbroken.path.with_suffix(".order")).read()
    states.assert_same_end(run, unbroken)
    assert (run.export / "model.safetensors").exists()

    name = "decoder.layers.mlp.down.kernel"
    shape = states.latest(run.path).param_specs[name].shape
    times_read = np.zeros((4, *shape), int)
    for process, array, box in map(json.loads, reads.read_text().splitlines()):
        if array == f"optimizer/{name}.0.mu":
            times_read[(process, *(slice(*ends) for ends in box))] += 1
    assert (times_read.sum(0) == 1).all() and (times_read.reshape(4, -1).mean(1) == 0.25).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [partial(hooks.full_disk, 9, 1), partial(hooks.failed_commit, 9)],
    ids=["write", "commit"],
)
def test_a_save_that_fails_in_one_ends_both_and_commits_nothing(fault, stopped, settings):
    """The first checkpoint is due by the clock, which the processes must agree on too."""
    settings |= {"checkpoint.every_minutes": 1e-9, "checkpoint.keep": 1}
    endings = train(settings, SPLIT, fault)
    for ending in endings:
        assert ending.status == 1 and "No space left" in ending.err, ending
        assert "step 8 is whole" in ending.err and "Traceback" not in ending.err
    assert saved_steps(stopped.checkpoints)[-1] == 8
    assert states.arrays(states.latest(stopped.path))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "status"),
    [(partial(hooks.crash, 2, 1), 1), (Signal(SIGKILL, "step", 2, process=1), -SIGKILL)],
    ids=["an exception", "a kill"],
)
def test_a_failure_in_one_leaves_none_waiting(fault, status, settings, run):
    with Children(train_commands(settings, SPLIT), run.path.parent, [fault]) as children:
        primary, other = children.wait(90)
    assert (primary.status, other.status) == (1, status), (primary, other)
    assert "Contact with another process was lost" in primary.err
    assert not run.summary.exists()


@pytest.mark.slow
def test_a_failed_read_in_one_ends_both_before_they_quantize_together(settings):
    in_fp8 = settings | {"model.tune": "lora", "model.matmul": "fp8"}
    primary, other = train(in_fp8, SPLIT, partial(hooks.unreadable, "mlp.up.kernel", 1))
    assert primary.status == other.status != 0, (primary, other)
    assert "In process 1" in primary.err and "Input/output error" in primary.err


@pytest.mark.slow
def test_damage_that_one_process_finds_sends_both_back(stopped, settings):
    """Only the last of the embedding's columns are damaged, and only process 1 reads them."""
    (stopped.checkpoints / "7/optimizer/decoder.embed.0.mu/0.3").write_bytes(b"")
    primary, other = train(settings, SPLIT, Signal(SIGTERM, "load"))
    assert (primary.status, other.status) == (143, 143), (primary, other)
    assert "In process 1" in primary.err and json.loads(primary.out)["resumed_from"] == 6


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--data.train={tmp}/fewer.jsonl", "differ in the contents of --data.train"),
        ("--data.valid={tmp}/missing.jsonl", "missing.jsonl"),
        ("--train.seed=1", "differ in --train.seed"),
        ("--output={tmp}/elsewhere", "shared file system"),
    ],
)
def test_hosts_that_differ_are_refused_by_both(flag, words, settings, tmp_path):
    records = map(json.loads, Path(settings["data.train"]).read_text().splitlines())
    runs.write_jsonl(tmp_path / "fewer.jsonl", list(records)[:-4])
    first, second = train_commands(settings, SPLIT)
    with Children([first, [*second, flag.format(tmp=tmp_path)]], tmp_path) as children:
        for ending in children.wait(90):
            assert ending.status == 2 and words in ending.err, ending
