"""Updates against PyTorch's AdamW, and the guards around them."""

import jax
import numpy as np
import pytest
import torch

import jaxrm
from jaxrm.checkpoints.opening import find_checkpoint
from tests import runs, tiny_models


def test_steps_equal_pytorch_with_clipping_decay_and_a_schedule(tiny, tmp_path):
    folder = tiny("llama", "sequence")
    optim = {"optim.weight_decay": 0.5, "optim.clip": 0.5, "optim.eps": 1e-5, "optim.warmup": 2}
    config = runs.config(folder, runs.pairs(30), tmp_path / "run", optim | {"train.max_steps": 6})
    job, _, _ = runs.start(config)
    jaxrm.train(config)

    model = tiny_models.load(folder)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": decay}
        for n, decay in ((1, 0.0), (2, 0.5))
    ]
    optimizer, losses, norms = torch.optim.AdamW(groups, 1e-3, eps=1e-5), [], []
    schedule = tiny_models.transformers.get_scheduler("linear", optimizer, 2, 6)
    for step in range(6):
        pairs = [item.example.texts for item in job.items(step)]
        scores = [[tiny_models.last_scores(model, text.ids) for text in pair] for pair in pairs]
        loss = -torch.nn.functional.logsigmoid(torch.cat([a - b for a, b in scores])).mean()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    assert max(norms) > 0.5
    np.testing.assert_allclose(runs.metrics(config.output), losses, atol=1e-5)
    np.testing.assert_allclose(runs.metrics(config.output, "grad_norm"), norms, rtol=1e-4)
    exported = tiny_models.load(tmp_path / "run" / "export").state_dict()
    for name, expected in model.state_dict().items():
        np.testing.assert_allclose(exported[name], expected, atol=1e-5, err_msg=name)


def test_a_non_finite_gradient_changes_nothing_and_the_next_step_is_clean(tiny, tmp_path):
    job, state, frozen = runs.start(
        runs.config(tiny("llama", "sequence"), runs.pairs(30), tmp_path)
    )
    state, _ = job.stepper.step(state, frozen, job.prepare(0), 1e-3)
    before = jax.tree.map(np.array, state)

    poisoned = job.prepare(1)
    poisoned.batches[0].terms.weights[0, 0] = np.nan
    state, report = job.stepper.step(state, frozen, poisoned, 1e-3)
    assert np.isnan(report.grad_norm)
    jax.tree.map(np.testing.assert_array_equal, state[:2], before[:2])
    assert state.counters.updates == 1

    state, report = job.stepper.step(state, frozen, job.prepare(2), 1e-3)
    assert np.isfinite(report.grad_norm) and state.counters.updates == 2


def test_huge_margins_give_a_finite_loss_and_gradient(tiny, tmp_path):
    records = [pair | {"margin": (-1) ** i * 1e4} for i, pair in enumerate(runs.pairs(7))]
    config = runs.config(tiny("llama", "sequence"), records, tmp_path)
    _, figures, gradients = runs.first_gradients(config)
    assert figures["loss"] == pytest.approx(4e4 / 7, rel=1e-3)
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())


def test_a_tiny_rate_moves_weights_that_came_in_bfloat16(tiny, tmp_path):
    model = tiny_models.load(tiny("llama", "sequence")).bfloat16()
    model.save_pretrained(tmp_path / "model")
    tiny_models.byte_tokenizer().save_pretrained(tmp_path / "model")
    changes = {"model.dtype": "bfloat16", "optim.lr": 1e-6, "optim.schedule": "constant"}
    config = runs.config(tmp_path / "model", runs.pairs(7), tmp_path / "run", changes)
    for steps in (25, 50):
        jaxrm.train(config.override({"train.max_steps": steps}))

    saved = find_checkpoint(tmp_path / "run")
    readers = saved.readers() | saved.readers("optimizer")
    norm = [readers[f"decoder.norm.scale{end}"](np.s_[0:32,]) for end in ("", ".0.mu", ".0.nu")]
    assert [array.dtype for array in norm] == [np.float32] * 3
    moved = np.abs(norm[0] - model.model.norm.weight.detach().float().numpy())
    assert 2e-5 < np.median(moved) < 1e-4

    _, figures, _ = runs.first_gradients(
        config.override({"model.dtype": "float32", "output": str(tmp_path)})
    )
    assert runs.metrics(config.output)[0] == pytest.approx(figures["loss"], abs=0.02)


def test_a_backbone_s_dropout_setting_adds_no_noise(tiny, tmp_path):
    folders = [tiny("llama", "sequence", attention_dropout=0.5), tiny("llama", "sequence")]
    found = [
        runs.first_gradients(runs.config(folder, runs.pairs(7), tmp_path, {"train.seed": seed}))[1]
        for seed, folder in enumerate(folders)
    ]
    assert found[0] == pytest.approx(found[1], abs=1e-6)
