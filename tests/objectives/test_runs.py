"""What the recipes ask of a run: float16, named validation sets, schedules and bounded logits."""

import re

import numpy as np
import pytest
import torch
import transformers

import jaxrm
from jaxrm.training.optimizer import learning_rate
from tests import runs
from tests.objectives import records

SMALL = {"train.micro_batch_tokens": 64, "data.max_length": 64, "train.batch_size": 8}


def torch_scales(skipped, **settings):
    """The scale of each step under PyTorch's rule, if the same steps overflow."""
    scaler, weight = torch.amp.GradScaler("cpu", **settings), torch.ones(1, requires_grad=True)
    descent, scales = torch.optim.SGD([weight], lr=0), []
    for overflows in skipped:
        scales.append(scaler.get_scale())
        descent.zero_grad()
        scaler.scale(weight * (np.inf if overflows else 1)).backward()
        scaler.step(descent)
        scaler.update()
    return scales


@pytest.mark.slow
def test_the_loss_scale_follows_pytorch_and_survives_a_resume(tiny, tmp_path, monkeypatch):
    """The scale starts too high and grows early. The stop falls inside a run of finite steps."""
    monkeypatch.setattr("jaxrm.training.step.INITIAL_LOSS_SCALE", 2.0**19)
    monkeypatch.setattr("jaxrm.training.step.GROWTH_INTERVAL", 3)
    folder, data = tiny("llama", "sequence"), records.pairs_with_margins(24)
    changes = SMALL | {"model.dtype": "float16", "train.max_steps": 16, "optim.schedule_steps": 16}
    whole = runs.config(folder, data, tmp_path / "whole", changes)
    jaxrm.train(whole)
    scales, skipped = (runs.metrics(whole.output, key) for key in ("loss_scale", "skipped"))
    assert skipped[0] and 2 in np.divide(scales[1:], scales[:-1])
    assert scales == torch_scales(skipped, init_scale=2.0**19, growth_interval=3)

    first = skipped.index(False)
    broken = whole.override({"output": str(tmp_path / "broken")})
    jaxrm.train(broken.override({"train.max_steps": first + 1}))
    assert jaxrm.train(broken)["resumed_from"] == first + 1
    for key in ("loss", "loss_scale"):
        assert runs.metrics(broken.output, key) == runs.metrics(whole.output, key)

    # No weight had changed by then, so float32 gives that step's gradient too.
    job, state, frozen = runs.start(runs.config(folder, data, tmp_path / "float32", SMALL))
    _, report = job.stepper.step(state, frozen, job.prepare(first), 0)
    found = runs.metrics(whole.output, "grad_norm")[first]
    assert found == pytest.approx(float(report.grad_norm), rel=0.01)


def test_the_first_of_several_validation_sets_picks_the_best_model(tiny, tmp_path):
    """Training moves every score up, which helps one set and harms the other."""
    up, down = (
        runs.write_jsonl(
            tmp_path / f"{label}.jsonl", [r | {"label": label} for r in runs.values(3)]
        )
        for label in (1, 0)
    )
    changes = SMALL | {"objective.name": "binary", "train.epochs": 3, "model.tune": "head"}
    changes |= {"data.valid": f"down={down},up={up}"}
    summary = jaxrm.train(runs.config(tiny(), up, tmp_path / "run", changes))
    rising, falling = (runs.metrics(tmp_path / "run", f"valid/{n}/loss") for n in ("down", "up"))
    assert rising[0] < rising[1] < rising[2] and falling[0] > falling[1] > falling[2]
    assert (summary["best_step"], summary["valid/loss"]) == (1, rising[0])


@pytest.mark.parametrize("warmup", [0, 4])
@pytest.mark.parametrize(
    "name",
    ["linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup"],
)
def test_schedules_equal_those_of_transformers(name, warmup):
    descent = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=5e-5)
    restarts = {"num_cycles": 3} if name == "cosine_with_restarts" else None
    schedule = transformers.get_scheduler(name, descent, warmup, 23, restarts)
    for step in range(24):
        rate = learning_rate(name, 5e-5, step, warmup=warmup, total=23, cycles=3)
        assert rate == pytest.approx(schedule.get_last_lr()[0], abs=1e-11)
        descent.step()
        schedule.step()


def test_a_step_takes_less_memory_than_one_row_s_logits(tiny, tmp_path):
    length, vocabulary = 4096, 40_000
    folder = tiny("gpt2", vocab_size=vocabulary, max_position_embeddings=length, n_layer=1)
    changes = {"objective.name": "causal_lm", "data.max_length": length}
    job, state, frozen = runs.start(
        runs.config(folder, [{"text": "a" * length}], tmp_path, changes)
    )
    (batch,) = job.prepare(0).batches
    assert batch.ids.shape == (1, length)
    totals, scale = job.stepper.abstract_totals(), state.counters.loss_scale
    step = job.stepper.accumulate.lower(
        totals, state.weights, frozen, job.forward.send(batch), scale
    )
    assert step.compile().memory_analysis().temp_size_in_bytes < 4 * length * vocabulary


@pytest.mark.parametrize(
    ("flags", "data", "words"),
    [
        ("--objective.name ppo", records.rich_pairs(2), "'ppo' is not one of .*bradley_terry"),
        ("--objective.lm_weight 0.5", records.rich_pairs(2), "does not apply to .* bradley_terry"),
        ("--objective.label_smoothing 0.5", records.rich_pairs(2), "must be below 0.5"),
        ("--objective.name plackett_luce", records.rich_pairs(2), "has a margin"),
        ("--objective.name binary", [{"text": "a", "label": 3}], "record 1: label is 3"),
        ("--config verifier_qlora --data.attributes short polite", records.attributes(4), "has 2"),
        ("--config clm_gpt_neo --objective.response_only", records.dialogues(2), "join_blocks"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_settings_that_do_not_suit_the_objective(flags, data, words, tiny, tmp_path, capsys):
    path = runs.write_jsonl(tmp_path / "a.jsonl", data)
    where = ("--model.name", tiny(), "--data.train", path, "--output", tmp_path / "run")
    status, _, err = runs.command(capsys, "train", *flags.split(), *where, "--data.valid", "")
    assert status == 2 and re.search(words, err), err
