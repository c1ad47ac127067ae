"""One small run of 12 steps, which most tests here interrupt in some way."""

import shutil
from signal import SIGTERM

import pytest
from local_runs.faults import RecordOrder, Signal
from local_runs.inputs import small_run
from local_runs.processes import Topology, train

import jaxrm
from jaxrm.checkpoints.run_folder import RunFolder


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return small_run(tmp_path_factory.mktemp("inputs")) | {"train.max_steps": 12}


@pytest.fixture
def run(tmp_path):
    return RunFolder(tmp_path / "run")


@pytest.fixture
def settings(small, run):
    return small | {"output": str(run.path)}


@pytest.fixture
def config(settings):
    return jaxrm.Config().override(settings | {"cpu_devices": 1})


@pytest.fixture
def order(run):
    return RecordOrder(run.path.with_suffix(".order"))


@pytest.fixture(scope="session")
def unbroken(small, tmp_path_factory):
    """It keeps every checkpoint."""
    run = RunFolder(tmp_path_factory.mktemp("unbroken") / "run")
    settings = small | {"output": run.path, "checkpoint.keep": 12, "checkpoint.blocking": True}
    (ending,) = train(settings, Topology("fsdp=1", 1), RecordOrder(run.path.with_suffix(".order")))
    assert ending.status == 0, ending.err
    return run


@pytest.fixture(scope="session")
def stopped_on_eight(small, tmp_path_factory):
    output = tmp_path_factory.mktemp("stopped") / "run"
    settings = small | {"output": output, "checkpoint.keep": 3}
    (ending,) = train(settings, Topology("dp=2,fsdp=2,tp=2", 8), Signal(SIGTERM, "step", 7))
    assert ending.status == 143, ending.err
    return output


@pytest.fixture
def stopped(stopped_on_eight, run):
    """`run`, as 8 devices left it at step 7: with the checkpoints 4 (the best), 6 and 7."""
    shutil.copytree(stopped_on_eight, run.path)
    return run
