"""DPO against TRL's `DPOTrainer` and plain PyTorch."""

import itertools

import datasets
import numpy as np
import pytest
import torch
import trl

import jaxrm
from jaxrm.checkpoints.run_folder import RunFolder
from jaxrm.config.inputs import load_data
from jaxrm.data.example import Example, Text
from jaxrm.objectives.dpo import response_starts
from jaxrm.training.reference import fill_reference
from jaxrm.training.resume import load_trainer
from tests import runs, tiny_models

STEPS = 4
DPO = {
    "objective.name": "dpo",
    "objective.beta": 0.3,
    "optim.schedule": "constant",
    "train.max_steps": STEPS,
}
PAIRS = runs.pairs(7)


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dpo")
    jaxrm.train(runs.config(tiny(), PAIRS, folder, DPO | {"data.valid": runs.pairs(3, seed=1)}))
    return folder


def test_losses_and_rewards_equal_trl_over_several_steps(run, tiny, tmp_path):
    arguments = trl.DPOConfig(
        tmp_path,
        beta=0.3,
        per_device_train_batch_size=len(PAIRS),
        max_steps=STEPS,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        logging_steps=1,
        gradient_checkpointing=False,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to="none",
    )
    trainer = trl.DPOTrainer(
        tiny_models.load(tiny()),
        tiny_models.load(tiny()),
        arguments,
        train_dataset=datasets.Dataset.from_list(PAIRS),
        processing_class=tiny_models.byte_tokenizer(),
    )
    trainer.train()
    lines = trainer.state.log_history[:STEPS]
    assert lines[-1]["loss"] < 0.5
    for ours, theirs in (("loss", "loss"), ("chosen_reward", "rewards/chosen")):
        np.testing.assert_allclose(runs.metrics(run, ours), [x[theirs] for x in lines], atol=2e-4)
    assert type(tiny_models.load(run / "export")).__name__ == "LlamaForCausalLM"


@pytest.mark.slow
def test_a_resume_on_another_mesh_needs_no_reference_model(run, tiny, tmp_path, caplog):
    config = runs.config(tiny(), PAIRS, tmp_path, DPO)
    jaxrm.train(config.override({"train.max_steps": 2}))
    with caplog.at_level("INFO", "jaxrm"):
        caplog.clear()
        jaxrm.train(config.override({"train.max_steps": 3} | runs.on_mesh("fsdp=2,cp=2")))
        assert "reference" not in caplog.text
        RunFolder(tmp_path).reference.write_text("{")
        jaxrm.train(config)
        assert "Computing the reference" in caplog.text
    np.testing.assert_allclose(runs.metrics(tmp_path), runs.metrics(run), atol=1e-4)


def test_smoothed_rankings_over_several_micro_batches_equal_pytorch(tiny, tmp_path):
    responses = [" a" * 30, " b" * 25, " b" * 10 + " c" * 20, " d" * 28]
    ranking = [{"prompt": "Rank these:", "responses": responses, "ranks": [0, 1, 2, 3]}]
    changes = DPO | {"objective.label_smoothing": 0.1, "model.tune": "lora"}
    job, state, frozen = runs.start(runs.config(tiny(), ranking, tmp_path, changes))
    fill_reference(job, RunFolder(tmp_path), load_trainer(job, RunFolder(tmp_path))[0].model, 0)
    offsets = np.float32([0.5, -1, 2, 0])
    reference = job.objective.reference
    (item,) = job.items(0)
    known = reference.of(item)
    reference.values[[reference.values.tolist().index(v) for v in known]] += offsets
    assert job.prepare(0).packing.needing_scores()
    _, sums = job.stepper.gradients(state, frozen, job.prepare(0))

    model, theirs = tiny_models.load(tiny()), []
    for text in item.example.texts:
        ids = torch.tensor(text.ids).long()
        each = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        theirs.append(each[text.response_start - 1 :].sum().item())
    np.testing.assert_allclose(known, theirs, rtol=1e-5)
    leads = torch.tensor([0.3 * (b - a) for a, b in itertools.combinations(offsets.tolist(), 2)])
    loss = torch.nn.functional.binary_cross_entropy_with_logits(leads, torch.full_like(leads, 0.9))
    assert sum(float(part["loss"]) for part in sums) == pytest.approx(loss.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("first", "second", "starts"),
    [
        (([1, 2, 3, 4], 2), ([1, 2, 3, 5], 2), (2, 2)),
        (
            ([1, 9, 3], 1),
            ([1, 2, 4], 2),
            (1, 1),
        ),  # The first response merged with the prompt's end.
        (([1, 2, 3, 4], 0), ([1, 2, 5], 0), (2, 2)),
        (([1, 2, 3, 4], 3), ([1, 7, 5], 2), (3, 2)),
    ],
)
def test_both_sides_count_from_the_same_token(first, second, starts):
    texts = tuple(Text(np.int32(ids), start) for ids, start in (first, second))
    assert response_starts(Example(texts)) == starts


def test_a_cut_response_is_not_taught_to_end(tiny, tmp_path):
    pair = [{"prompt": "Q:", "chosen": " a" * 99, "rejected": " b"}]
    _, splits = load_data(runs.config(tiny(), pair, tmp_path, DPO))
    assert [text.ids[-1] == 2 for text in splits.train[0].texts] == [False, True]


def test_a_ranking_of_65_is_validated(tiny, tmp_path):
    """Its loss is the mean over its pairs, which is log 2 while the model is its reference."""
    ranking = {
        "prompt": "Count:",
        "responses": [f" {n}" for n in range(65)],
        "scores": [*range(65)],
    }
    changes = DPO | {"data.valid": [ranking], "train.max_steps": 1, "optim.lr": 1e-12}
    summary = jaxrm.train(runs.config(tiny(), PAIRS, tmp_path, changes))
    assert summary["valid/loss"] == pytest.approx(np.log(2), abs=1e-4)
