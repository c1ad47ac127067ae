"""TensorBoard's event files, and the calls that a stand-in for Weights & Biases gets."""

import importlib.machinery
import struct
import sys
from unittest import mock

import pytest
from tensorboardX.proto.event_pb2 import Event, SessionLog

import jaxrm
from jaxrm.checkpoints.run_folder import RunFolder
from jaxrm.training import loggers
from tests import runs


def events(file):
    """Each is framed by its length, and by two checksums of 4 bytes."""
    content = file.read_bytes()
    while content:
        (size,) = struct.unpack_from("<Q", content)
        yield Event.FromString(content[12 : 12 + size])
        content = content[16 + size :]


@pytest.fixture
def wandb(monkeypatch):
    module = mock.Mock(Error=KeyError, __spec__=importlib.machinery.ModuleSpec("wandb", None))
    module.init.return_value = mock.MagicMock(id="abc123")
    monkeypatch.setitem(sys.modules, "wandb", module)
    return module


def test_both_get_every_line_of_a_run(run, tiny, tmp_path, wandb):
    changes = {"log.tensorboard": True, "log.wandb": "team/rewards", "train.max_steps": 2}
    changes["data.valid"] = str(run.parent / "valid.jsonl")
    config, seen = (
        runs.config(tiny("llama"), str(run.parent / "train.jsonl"), tmp_path, changes),
        [],
    )
    jaxrm.train(config, lambda line, steps: seen.append(line))
    lines = RunFolder(tmp_path).read_metrics()
    assert len(seen) == len(lines) == 3

    (file,) = (tmp_path / "tensorboard").iterdir()
    scalars = {(v.tag, e.step): v.simple_value for e in events(file) for v in e.summary.value}
    found = [scalars[key] for key in (("train/loss", 1), ("train/loss", 2), ("valid/loss", 2))]
    assert found == pytest.approx([lines[0]["loss"], lines[1]["loss"], lines[2]["valid/loss"]])

    started, remote = wandb.init.call_args.kwargs, wandb.init.return_value
    assert (started["entity"], started["project"], started["id"]) == ("team", "rewards", None)
    assert [call.args[0] for call in remote.log.call_args_list] == lines
    remote.define_metric.assert_called_once_with("*", step_metric="step")
    remote.__exit__.assert_called_once()


def test_a_resumed_run_continues_both(tmp_path, wandb):
    config = jaxrm.Config().override({"log.tensorboard": True, "log.wandb": "rewards"})
    (tmp_path / "wandb_id.txt").write_text("earlier")
    with loggers.watching(config, tmp_path, 40, None) as watch:
        watch({"step": 41, "loss": float("nan"), "lr": 0.5, "valid/predictions": [{}]}, 50)
    assert wandb.init.call_args.kwargs["id"] == "earlier"
    wandb.init.return_value.log.assert_called_once_with({"step": 41, "lr": 0.5})
    (file,) = (tmp_path / "tensorboard").iterdir()
    assert [e.step for e in events(file) if e.session_log.status == SessionLog.START] == [41]


def test_a_missing_extra_is_named_at_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(jaxrm.UserError, match=r"jaxrm\[wandb\]"):
        jaxrm.train(jaxrm.Config().override({"log.wandb": "rewards"}))
