"""Each loss and its gradient, on trees, against PyTorch or TRL on texts that share nothing."""

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl

from tests import runs, tiny_models
from tests.objectives import records, references

ONE_SHAPE = {"train.micro_batch_tokens": 64, "data.max_length": 64, "train.batch_size": 8}


def first_step(folder, data, output, objective, changes=()):
    """The job, its figures, its gradient, and the examples behind them."""
    settings = {f"objective.{name}": value for name, value in objective.items()}
    config = runs.config(folder, data, output, ONE_SHAPE | settings | dict(changes))
    job, figures, gradients = runs.first_gradients(config)
    packing = job.prepare(0).packing
    assert packing.tokens < packing.text_tokens and len(packing.batches) > 1
    return job, figures, gradients, [job.splits.train[i] for i in job.order.indices(0)]


def as_batch(ids):
    return torch.tensor([ids.tolist()])


def assert_equal(loss, figures, job, gradients, model, head=None):
    loss.backward()
    assert figures["loss"] == pytest.approx(loss.item(), rel=1e-5)
    atol = 1e-5 * max(1, loss.item())
    runs.assert_decoder_gradients(job, gradients, model, atol)
    for name, parameter in (head or {}).items():
        np.testing.assert_allclose(gradients[f"head.{name}"], parameter.grad, atol=atol, rtol=1e-4)


CASES = {
    "soft pairs, token by token": (
        records.rich_pairs(8),
        {"name": "bradley_terry", "per_token": True, "label_smoothing": 0.1, "center_rewards": 0.1},
    ),
    "all pairs": (records.rankings(4), {"name": "bradley_terry"}),
    "plackett-luce": (records.rankings(4), {"name": "plackett_luce", "center_rewards": 0.1}),
    "attributes": (records.attributes(8), {"name": "regression"}),
    "outcomes": (records.solutions(2), {"name": "binary", "label_smoothing": 0.1}),
    "steps": (records.steps(8), {"name": "process"}),
}


@pytest.mark.parametrize("case", CASES)
def test_losses_on_scores_equal_pytorch(case, tiny, tmp_path):
    data, objective = CASES[case]
    names = records.ATTRIBUTES if case == "attributes" else ()
    folder = tiny("llama", "sequence", **({"num_labels": 3} if names else {}))
    job, figures, gradients, examples = first_step(
        folder, data, tmp_path, objective, {"data.attributes": names}
    )
    model = tiny_models.load(folder)
    options = {name: value for name, value in objective.items() if name != "name"}
    loss = getattr(references, objective["name"])(
        examples, lambda ids: model.score(model.model(as_batch(ids))[0][0]), **options
    )
    assert_equal(loss, figures, job, gradients, model, {"kernel": model.score.weight})


def test_margins_and_centring_equal_trl(tiny, tmp_path):
    folder, data = tiny("llama", "sequence"), records.pairs_with_margins(8)
    objective = {"name": "bradley_terry", "center_rewards": 0.05}
    job, figures, gradients, _ = first_step(folder, data, tmp_path, objective)

    model, tokenizer = tiny_models.load(folder), tiny_models.byte_tokenizer()
    tokenizer.pad_token = "<unk>"  # With EOS for padding, the stock model reads the token before.
    arguments = trl.RewardConfig(
        tmp_path / "trl",
        center_rewards_coefficient=0.05,
        use_cpu=True,
        bf16=False,
        report_to="none",
    )
    trainer = trl.RewardTrainer(
        model, arguments, train_dataset=datasets.Dataset.from_list(data), processing_class=tokenizer
    )
    loss = trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset)))
    assert_equal(loss, figures, job, gradients, model, {"kernel": model.score.weight})


def test_a_two_way_token_classifier_has_the_stock_loss(tiny, tmp_path):
    """That is the loss of TRL's process trainer: class labels at step ends, and -100 elsewhere."""
    folder = tiny("qwen2", "token", num_labels=2)
    job, figures, gradients, examples = first_step(
        folder, records.steps(8, soft=False), tmp_path, {"name": "process"}
    )
    features = []
    for (text,) in (example.texts for example in examples):
        labels = np.full(len(text.ids), -100)
        labels[text.step_ends] = np.where(text.step_labels_known, text.step_labels, -100)
        features.append({"input_ids": text.ids.tolist(), "labels": labels.tolist()})
    batch = transformers.DataCollatorForTokenClassification(tiny_models.byte_tokenizer())(features)
    model = tiny_models.load(folder)
    head = {"kernel": model.score.weight, "bias": model.score.bias}
    assert_equal(model(**batch).loss, figures, job, gradients, model, head)


@pytest.mark.parametrize("step_labels", [False, True])
def test_the_verifier_equals_pytorch(step_labels, tiny, tmp_path):
    folder, head = tiny("mistral"), {"model.head": "verifier", "model.head_init": "mean_embedding"}
    objective = {"name": "verifier", "step_labels": step_labels}
    job, figures, gradients, examples = first_step(
        folder, records.solutions(2), tmp_path, objective, head
    )
    line_break = job.tokenization.tokenizer.encode("\n")[-1] if step_labels else None
    model = tiny_models.load(folder)
    kernel = model.lm_head.weight.mean(0, keepdim=True).detach().requires_grad_()
    gain, shift = torch.ones(1, requires_grad=True), torch.zeros(1, requires_grad=True)
    v_loss = references.value_loss(
        examples,
        lambda ids: (gain * model.model(as_batch(ids))[0][0] + shift) @ kernel.T,
        line_break,
    )
    llm_loss = references.response_loss(examples, lambda ids: model(as_batch(ids)).logits[0])
    assert figures["v_loss"] == pytest.approx(v_loss.item(), rel=1e-5)
    assert figures["llm_loss"] == pytest.approx(llm_loss.item(), rel=1e-5)
    head = {"kernel": kernel, "gain": gain, "shift": shift}
    assert_equal(v_loss + llm_loss, figures, job, gradients, model, head)


def test_the_loss_on_responses_equals_trl_with_the_vocabulary_split(tiny, tmp_path):
    folder, data = tiny("gpt_neo"), records.dialogues(8)
    objective = {"name": "causal_lm", "response_only": True}
    job, figures, gradients, _ = first_step(folder, data, tmp_path, objective, runs.on_mesh("tp=2"))

    model = tiny_models.load(folder)
    arguments = trl.SFTConfig(tmp_path / "trl", use_cpu=True, bf16=False, report_to="none")
    features = []
    for same_layout in (data[:2] + data[4:6], data[2:4] + data[6:]):
        trainer = trl.SFTTrainer(
            tiny_models.load(folder),
            arguments,
            train_dataset=datasets.Dataset.from_list(same_layout),
            processing_class=tiny_models.byte_tokenizer(),
        )
        features += trainer.train_dataset
    assert_equal(model(**trainer.data_collator(features)).loss, figures, job, gradients, model)


@pytest.mark.parametrize("join_blocks", [True, False])
def test_the_loss_on_blocks_or_documents_equals_transformers(join_blocks, tiny, tmp_path):
    folder, texts = tiny("gpt_neo"), [pair["prompt"] + pair["chosen"] for pair in runs.pairs(7)]
    changes = ONE_SHAPE | {"objective.name": "causal_lm", "data.join_blocks": join_blocks}
    config = runs.config(folder, [{"text": t} for t in texts], tmp_path, changes)
    job, figures, gradients = runs.first_gradients(config.override(runs.on_mesh("tp=2")))

    model, tokenizer = tiny_models.load(folder), tiny_models.byte_tokenizer()
    rows = [tokenizer.encode(text + tokenizer.eos_token) for text in texts]
    if join_blocks:
        stream = [token for row in rows for token in row]
        rows = [stream[start : start + 64] for start in range(0, len(stream), 64)]
    features = [{"input_ids": row, "labels": row} for row in rows]
    batch = transformers.DataCollatorForTokenClassification(tokenizer)(features)
    assert_equal(model(**batch).loss, figures, job, gradients, model)
