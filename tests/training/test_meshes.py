"""The mesh, the micro-batch size and the remat policy never change the result."""

import numpy as np
import pytest

import jaxrm
from tests import runs

MESHES = ["dp=2,fsdp=4", "fsdp=2,tp=4", "fsdp=3"]
VALUE_HEAD = {"model.head": "vocabulary", "model.head_bias": True}
TASKS = {"pairs": (runs.pairs(30), {}), "values": (runs.values(30), VALUE_HEAD)}


@pytest.fixture(scope="module", params=TASKS)
def ten_steps(request, tiny, tmp_path_factory):
    """Batches of 7 from 30 records: nothing divides them, and each epoch has a short tail."""
    records, changes = TASKS[request.param]

    def train(mesh):
        output = tmp_path_factory.mktemp("run")
        settings = changes | runs.on_mesh(mesh) | {"train.max_steps": 10, "optim.weight_decay": 0.1}
        jaxrm.train(runs.config(tiny("mistral"), records, output, settings))
        return runs.metrics(output), runs.metrics(output, "grad_norm")

    return train, train("fsdp=1")


@pytest.mark.slow
@pytest.mark.parametrize("mesh", MESHES)
def test_ten_steps_equal_one_device(mesh, ten_steps, capfd):
    train, (losses, norms) = ten_steps
    found_losses, found_norms = train(mesh)
    assert len(losses) == 10 and len(set(losses)) == 10
    np.testing.assert_allclose(found_losses, losses, atol=1e-5)
    np.testing.assert_allclose(found_norms, norms, rtol=1e-4)
    log = capfd.readouterr().err.lower()
    assert "rematerialization" not in log and "spmd" not in log


def long_pairs():
    """Each text fits in a row of 64, and no pair does."""
    return [
        {"prompt": f"Q{i}:", "chosen": f" {i} yes" * (6 + i % 3), "rejected": f" no {i}" * 9}
        for i in range(7)
    ]


@pytest.mark.parametrize(
    "changes",
    [
        {"train.micro_batch_tokens": 64},
        {"train.micro_batch_tokens": 64, "train.remat": "full"} | runs.on_mesh("dp=2,fsdp=2,tp=2"),
        {"train.micro_batch_tokens": 512, "train.remat": "attention", "data.share_prefixes": False},
    ],
    ids=["pairs span micro-batches", "pairs span devices", "nothing shared"],
)
def test_gradient_does_not_depend_on_how_a_step_is_split(changes, tiny, tmp_path):
    config = runs.config(tiny("llama", "sequence"), long_pairs(), tmp_path)
    _, figures, gradients = runs.first_gradients(config)
    job, found_figures, found = runs.first_gradients(config.override(changes))
    assert bool(job.prepare(0).packing.needing_scores()) == (job.forward.shapes[0].length == 64)
    assert found_figures == pytest.approx(figures, abs=1e-5)
    for name, gradient in gradients.items():
        np.testing.assert_allclose(found[name], gradient, atol=1e-5, err_msg=name)


def test_only_float32_sums_leave_a_bfloat16_gradient_as_replicas_have_it(tiny, tmp_path):
    """Three devices, so that the shards are padded."""
    model = tiny("llama", "sequence")
    config = runs.config(model, runs.pairs(14), tmp_path, {"model.dtype": "bfloat16"})

    def of_layers(mesh, reduce_dtype):
        changes = runs.on_mesh(mesh) | {"optim.reduce_dtype": reduce_dtype}
        gradients = runs.first_gradients(config.override(changes))[2]
        return np.concatenate([g.ravel() for name, g in gradients.items() if "layers" in name])

    replicas = of_layers("dp=3", "compute")
    wide, narrow = (
        np.linalg.norm(of_layers("fsdp=3", name) - replicas) / np.linalg.norm(replicas)
        for name in ("float32", "compute")
    )
    assert wide < 1e-5 and 1e-4 < narrow < 1e-2


def test_a_tp_that_splits_heads_is_refused_with_the_sizes_that_work(tiny, tmp_path):
    folder = tiny("llama", hidden_size=36, num_attention_heads=6)
    with pytest.raises(jaxrm.UserError, match=r"Valid sizes for tp: 1, 2, 6\."):
        jaxrm.train(runs.config(folder, runs.pairs(3), tmp_path, runs.on_mesh("tp=4")))
