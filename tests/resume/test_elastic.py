"""The same command continues a run, wherever it stopped and on any mesh."""

import json
from signal import SIGINT, SIGKILL, SIGTERM

import pytest
import soak
from local_runs.faults import RecordOrder, Signal
from local_runs.processes import Topology, train

import jaxrm
from jaxrm.checkpoints.checkpoint import saved_steps
from tests import runs
from tests.resume import states

ALONE = Topology("fsdp=1", 1)


@pytest.mark.slow
def test_stops_within_epochs_and_between_them_change_nothing(settings, run, order, unbroken):
    """Epochs have 5 steps, and the loader runs 4 ahead."""
    reached = 0
    for number, step in ((SIGTERM, 2), (SIGINT, 5), (SIGTERM, 7)):
        (ending,) = train(settings, ALONE, order, Signal(number, "step", step - reached))
        summary = json.loads(ending.out)
        assert (ending.status, summary["finished"]) == (128 + number, False)
        assert (summary["resumed_from"], summary["step"]) == (reached or None, step)
        assert not run.export.exists() and "Traceback" not in ending.err
        reached = step
    (ending,) = train(settings, ALONE, order)
    assert ending.status == 0 and json.loads(run.summary.read_text())["resumed_from"] == 7
    expected = RecordOrder(unbroken.path.with_suffix(".order"))
    assert order.path.read_text() == expected.path.read_text()
    assert len({digest for _, digest in order.read()}) == 12
    states.assert_same_end(run, unbroken, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["fsdp=1", "tp=2", "fsdp=2,tp=2"])
def test_what_8_devices_saved_continues_on(mesh, stopped, config, unbroken):
    config = config.override(runs.on_mesh(mesh))
    states.assert_restored(runs.start(config)[1], states.latest(stopped.path))
    assert jaxrm.train(config)["resumed_from"] == 7
    states.assert_same_end(stopped, unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["fsdp=3", "fsdp=7", "tp=4", "dp=2,fsdp=3"])
def test_a_mesh_that_divides_nothing_restores_with_zeros_as_padding(mesh, stopped, config):
    _, state, _ = runs.start(config.override(runs.on_mesh(mesh)))
    saved = states.latest(stopped.path)
    assert any(
        state.weights[name].shape != param_spec.shape
        for name, param_spec in saved.param_specs.items()
    )
    states.assert_restored(state, saved)


def test_a_signal_while_weights_load_stops_before_the_first_step(settings, run, config):
    (ending,) = train(settings, ALONE, Signal(SIGTERM, "load"))
    assert (ending.status, json.loads(ending.out)["step"]) == (143, 0)
    assert not saved_steps(run.checkpoints)
    assert runs.start(config)[1].counters.updates == 0


@pytest.mark.slow
def test_a_kill_during_the_export_costs_no_step(stopped, settings, config, unbroken):
    (ending,) = train(settings, ALONE, Signal(SIGKILL, "export"))
    assert ending.status == -SIGKILL and not stopped.export.exists()
    assert jaxrm.train(config)["resumed_from"] == 12
    assert (stopped.export / "model.safetensors").exists()
    states.assert_same_end(stopped, unbroken)


@pytest.mark.slow
def test_a_short_soak(tmp_path):
    topologies = (ALONE, Topology("fsdp=3", 3), Topology("dp=2,fsdp=3", 6, processes=2))
    report = soak.soak(tmp_path, kills=4, seed=10, topologies=topologies)
    assert soak.failures(report) == [], report
    assert all(report["kinds"].get(kind) for kind in ("SIGKILL", "in save", "2 processes"))
