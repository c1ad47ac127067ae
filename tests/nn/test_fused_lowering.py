"""What can be known of the cuDNN path without a GPU: when it is chosen, and that it lowers."""

import dataclasses
import re

import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from jaxrm.nn import target
from jaxrm.nn.attention.backends import BACKENDS, Requirements
from jaxrm.nn.stack import Execution
from jaxrm.parallel import runtime
from jaxrm.parallel.runtime import Hardware
from jaxrm.training.job import TrainingJob
from tests import runs

H100 = Hardware("gpu", 80 * 10**9, capability=9.0)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"hardware": dataclasses.replace(H100, capability=7.5)}, "Ampere"),
        ({"dtype": jnp.dtype("float16")}, "float16"),
        ({"requirements": Requirements(128, soft_cap=True)}, "soft cap"),
        ({"requirements": Requirements(128, sinks=True)}, "sinks"),
        ({"requirements": Requirements(264)}, "up to 256"),
        (
            {
                "hardware": dataclasses.replace(H100, capability=8.0),
                "requirements": Requirements(256),
            },
            "up to 128",
        ),
    ],
)
def test_cudnn_is_ruled_out_with_a_reason(changes, reason):
    usual = {"hardware": H100, "dtype": jnp.dtype("bfloat16"), "requirements": Requirements(128)}
    assert not BACKENDS["cudnn"].unsupported_reason(**usual)
    assert reason in BACKENDS["cudnn"].unsupported_reason(**usual | changes)


@pytest.mark.parametrize(
    ("mesh", "remat", "forward_calls"), [("fsdp=1", "auto", 1), ("dp=2,fsdp=2,tp=2", "full", 2)]
)
def test_the_step_lowers_for_cuda(mesh, remat, forward_calls, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(Hardware, "of", lambda mesh: H100)
    monkeypatch.setattr(target, "on_cpu", lambda: False)
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda capability: True)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda capability: False)
    monkeypatch.setattr(
        "jaxrm.planning.planner.checked_backends",
        lambda model, mesh, hardware, dtype: Execution(dtype, "cudnn"),
    )
    changes = runs.on_mesh(mesh) | {"train.remat": remat, "train.micro_batch_tokens": None}
    config = runs.config(tiny("mistral"), runs.pairs(7), tmp_path, changes)
    job = TrainingJob(config, runtime.start(config.mesh, config.cpu_devices))
    weights = {name: slot.abstract(job.mesh) for name, slot in job.definition.trainable.items()}
    batch = job.forward.send(job.prepare(0).batches[0])
    step = job.stepper.accumulate.trace(job.stepper.abstract_totals(), weights, {}, batch, 1.0)
    text = step.lower(lowering_platforms=("cuda",)).as_text()

    assert batch.ids.shape[1] % 128 == 0
    calls = re.findall(r"@CustomSPMDPartitioning|@__cudnn\$fmha\w+", text)
    assert len(calls) == forward_calls + 1, calls
