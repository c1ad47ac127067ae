"""Training a judge, against PyTorch on separate texts; its temperature, and its export."""

import copy
import json

import numpy as np
import optax
import pytest
import torch
from scipy import optimize, special

import jaxrm
from jaxrm.training.calibration import fit_temperature
from tests import runs
from tests.hf.scores import run_card
from tests.inference.references import stock
from tests.judges import references as ref
from tests.judges.references import QUESTIONS, RUBRIC, STATE, WORDINGS, assert_close, exchange, user

ROWS = {"objective.name": "judge", "data.max_length": 256, "train.micro_batch_tokens": 256}


def loss_of(model, tokenizer, records):
    losses = [
        torch.nn.functional.cross_entropy(
            ref.logits_of(model, tokenizer, [user(record["state"])], *WORDINGS[name]),
            torch.tensor(target, dtype=torch.float32),
        )
        for record in records
        for name, target in ref.targets_of(record)
    ]
    return torch.stack(losses).mean()


@pytest.mark.parametrize(
    ("family", "mesh"),
    [
        ("llama", "dp=1"),
        pytest.param("gemma2", "dp=2,fsdp=2,tp=2", marks=pytest.mark.slow),
        pytest.param("qwen3", "fsdp=2,cp=2", marks=pytest.mark.slow),
        pytest.param("qwen3_5_text", "dp=2", marks=pytest.mark.slow),
    ],
)
def test_the_loss_and_its_gradient_are_pytorchs(tiny, tmp_path, family, mesh):
    records = ref.labelled(7)
    config = runs.config(tiny(family), records, tmp_path, ROWS | runs.on_mesh(mesh))
    job, found, gradients = runs.first_gradients(config)
    model, tokenizer = stock(tiny(family))
    (loss := loss_of(model := copy.deepcopy(model), tokenizer, records)).backward()
    assert found["loss"] == pytest.approx(loss.item(), abs=1e-5)
    runs.assert_decoder_gradients(job, gradients, model, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"model.tune": "all"}),
        ("qwen3_5_text", {"model.tune": "lora", "eval.best_by": "mean_spearman"}),
        ("llama", {"model.tune": "lora", "model.quantize": "nf4"}),
    ],
)
def test_a_run_saves_its_temperature_and_the_card_gives_its_answers(
    tiny, tmp_path, family, changes, monkeypatch
):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    train, valid = (
        runs.write_jsonl(tmp_path / f"{seed}.jsonl", ref.labelled(14, seed)) for seed in (0, 1)
    )
    changes = ROWS | changes | {"data.valid": valid, "data.test": valid, "train.max_steps": 2}
    folder = tiny(family, hidden_size=64, intermediate_size=64)
    config = runs.config(folder, train, run := tmp_path / "run", changes)
    summary = jaxrm.train(config)
    assert jaxrm.train(config)["test/loss"] == pytest.approx(summary["valid/loss"], abs=1e-5)
    temperature, scorer = summary["valid/temperature"], jaxrm.Scorer(run, cpu_devices=1)
    best = scorer.evaluate()["loss"]
    assert temperature != 1 and best == pytest.approx(summary["valid/loss"], abs=1e-5)
    colder = jaxrm.Scorer(run, temperature=temperature / 1.2, cpu_devices=1)
    assert colder.evaluate()["loss"] > best

    card, chat = run_card(run / "export"), exchange("Hi", "You")
    assert "CausalLM" in type(card["model"]).__name__ and card["TEMPERATURE"] == temperature
    records = [{"state": STATE, "questions": QUESTIONS}, {"messages": chat, "rubric": RUBRIC}]
    asked, graded = scorer.score(records)
    for name, answer in asked["answers"].items():
        assert_close(ref.shares(answer), card["answer"](STATE, QUESTIONS[name]), 5e-5)
    state = {"parcel": ["late", "é"]}
    (line,) = scorer.score([{"state": state, "questions": QUESTIONS}])
    assert_close(
        ref.shares(line["answers"]["team"]), card["answer"](state, QUESTIONS["team"]), 5e-5
    )
    assert_close(graded["criteria"], [card["meets"](chat, text) for text in ref.CRITERIA], 5e-5)
    (again,) = jaxrm.Scorer(run / "checkpoints/2", cpu_devices=1).score(records[1:])
    assert_close(again["criteria"], graded["criteria"])
    with pytest.raises(jaxrm.UserError, match="has no question of its own"):
        scorer.score([STATE])
    assert "Upset?" in jaxrm.report(run, cpu_devices=1).read_text()


@pytest.mark.slow
@pytest.mark.parametrize("as_chat", [True, False])
def test_labelled_texts_train_a_verdict_that_names_a_column(tiny, tmp_path, as_chat):
    records = [
        {"text": "Hi", "reference": "x", "label": 1},
        {"text": "Yo", "reference": "y", "label": 0},
    ]
    changes = ROWS | {"model.verdict_prompt": "Like {reference}?", "data.as_chat": as_chat}
    jaxrm.train(runs.config(tiny(), records, tmp_path, changes | {"data.valid": records}))
    untrained = jaxrm.Scorer(
        tiny(), verdict_prompt="Like {reference}?", as_chat=as_chat, **ref.HERE
    )
    assert runs.metrics(tmp_path)[0] == pytest.approx(untrained.evaluate(records)["loss"], abs=1e-5)
    card = run_card(tmp_path / "export")
    (line,) = jaxrm.Scorer(tmp_path, cpu_devices=1).score(records[:1])
    assert line["score"] == pytest.approx(card["score"]("Hi", reference="x"), abs=1e-5)


@pytest.mark.slow
def test_a_trainer_teaches_a_causal_lm_to_judge(tiny):
    records, model = ref.labelled(4), jaxrm.load_model(tiny(), tune="lora", cpu_devices=1)
    trainer = jaxrm.Trainer(model, "judge", optax.adam(1e-2), data={"max_length": 256})
    first = trainer.step(records)["loss"]
    assert first == pytest.approx(loss_of(*stock(tiny()), records).item(), abs=1e-5)
    after = jaxrm.Scorer(model).evaluate(records)["loss"]
    assert after < first and after == pytest.approx(trainer.evaluate(records)["loss"], abs=1e-5)


def test_the_temperature_is_the_minimum_that_scipy_finds():
    rng = np.random.default_rng(0)
    logits = [3 * rng.normal(size=n) for n in rng.integers(1, 6, 300)]
    labels = [rng.multinomial(2, special.softmax(z / 2)) / 2 for z in logits]
    weights = rng.random(300)

    def loss(t):
        pairs = zip(logits, labels, strict=True)
        smoothed = ((z, (300 * y + 2 / len(y)) / 302) for z, y in pairs)
        return weights @ [-y @ special.log_softmax(z / t) for z, y in smoothed]

    best = optimize.minimize_scalar(loss, bounds=(0.5, 10)).x
    assert fit_temperature(logits, labels, weights) == pytest.approx(best, 1e-4)


@pytest.mark.parametrize("wrong", [0, 1, 5])
def test_a_calibrated_judge_is_as_sure_as_laplaces_rule_says(wrong):
    labels = [np.eye(2)[int(n >= wrong)] for n in range(100)]
    temperature = fit_temperature([np.array([0, 2.0])] * 100, labels, np.ones(100))
    assert special.expit(2 / temperature) == pytest.approx((101 - wrong) / 102)


@pytest.mark.slow
@pytest.mark.parametrize("side", ["right", "left", "middle"])
def test_a_long_record_trains_however_it_is_cut(tiny, side):
    model = jaxrm.load_model(tiny(), tune="lora", cpu_devices=1)
    trainer = jaxrm.Trainer(
        model, "judge", optax.sgd(0), data={"max_length": 256, "truncate": side}
    )
    long = {"prompt": "Hi", "response": STATE * 30, "questions": QUESTIONS}
    assert 0 < trainer.step([long])["loss"] < 10


def test_a_rubric_among_a_verdicts_records_is_refused(tiny, tmp_path):
    records = [{"text": f"Hi {n}", "label": n % 2} for n in range(120)]
    records[-1]["rubric"] = ["Is kind"]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    changes = ROWS | {"model.verdict_prompt": "Good?"}
    with pytest.raises(jaxrm.UserError, match=r"120.*the first records have no rubric"):
        jaxrm.train(runs.config(tiny(), str(tmp_path / "a.jsonl"), tmp_path / "run", changes))


@pytest.mark.slow
def test_a_verdict_validates_on_runs_with_labelled_turns(tiny, tmp_path):
    records = [
        {"messages": exchange("Hi", "a") + exchange("So", x), "reward": y, "turn_labels": [1, y]}
        for x, y in (("b", 0), ("c", 1), ("red", 1), ("sun", 0))
    ]
    changes = {"model.verdict_prompt": "Good?", "eval.best_by": "auc", "data.valid": records}
    summary = jaxrm.train(runs.config(tiny(), records, tmp_path, ROWS | changes))
    found = jaxrm.Scorer(tmp_path, cpu_devices=1).evaluate(records)
    assert summary["valid/auc"] == found["auc"]
