"""A `Trainer` with a user's loss gives the losses of a PyTorch loop, and goes on after a save."""

import dataclasses
import functools
import logging

import datasets
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import transformers

import jaxrm
from tests import runs, tiny_models

ONE = {"cpu_devices": 1}
BATCHES = [runs.pairs(5, seed) for seed in range(4)]


@jaxrm.pair_loss
def hinge(chosen, rejected):
    return jnp.maximum(0, 1 - (chosen - rejected))


@pytest.fixture(scope="module")
def start(tiny):
    return tiny("llama", "sequence", num_labels=1)


def stock_reward(model, tokenizer, text):
    ids = tokenizer(text + tokenizer.eos_token).input_ids
    return model.score(model.model(torch.tensor([ids])).last_hidden_state)[0, -1, 0]


@functools.cache
def pytorch_loop(folder):
    """The losses of AdamW on the hinge, and the trained model's reward as a function of a text."""
    model, losses = tiny_models.load(folder), []
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    reward = functools.partial(stock_reward, model, tokenizer)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=1e-4)
    for batch in BATCHES:
        leads = [
            reward(pair["prompt"] + pair["chosen"]) - reward(pair["prompt"] + pair["rejected"])
            for pair in batch
        ]
        loss = torch.relu(1 - torch.stack(leads)).mean()
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        losses.append(loss.item())
    return losses, reward


def trainer_of(folder, objective=hinge, loading=(), **options):
    model = jaxrm.load_model(folder, **dict(loading) or ONE)
    return jaxrm.Trainer(model, objective, optax.adamw(1e-3), **options)


@pytest.mark.parametrize("mesh", ["dp=1", "dp=2,fsdp=2,tp=2"])
def test_hinge_gives_a_pytorch_loop_s_losses_also_after_a_load(start, tmp_path, mesh):
    expected, reward = pytorch_loop(start)
    trainer = trainer_of(start, loading=runs.on_mesh(mesh))
    scorer = jaxrm.Scorer(trainer.model)
    steps = [trainer.step(batch) for batch in BATCHES[:2]]
    trainer.save(tmp_path / "saved")
    steps += [trainer.step(batch) for batch in BATCHES[2:]]
    np.testing.assert_allclose([step["loss"] for step in steps], expected, rtol=1e-4)
    apart = sum(
        len(p["prompt"] + p[side]) + 2 for p in BATCHES[0] for side in ("chosen", "rejected")
    )
    assert steps[0]["tokens"] < 0.6 * apart

    again = trainer_of(start)
    again.load(tmp_path / "saved")
    resumed = [again.step(batch) for batch in BATCHES[2:]]
    np.testing.assert_allclose([step["loss"] for step in resumed], expected[2:], rtol=1e-4)
    assert resumed[-1]["step"] == again.steps == 4

    again.save(tmp_path / "saved")
    trainer.model.export(tmp_path / "export")
    models = tmp_path / "saved", tmp_path / "export"
    scorers = [scorer, jaxrm.Scorer(jaxrm.load_model(models[0], **ONE))]
    for each in scorers + [jaxrm.Scorer(model, **ONE) for model in models]:
        assert each.score(["Q: yes"])[0]["score"] == pytest.approx(
            reward("Q: yes").item(), abs=1e-4
        )


def test_a_pair_loss_treats_ties_margins_and_soft_labels_as_bradley_terry_does(start):
    logistic = jaxrm.pair_loss(lambda chosen, rejected: -jax.nn.log_sigmoid(chosen - rejected))
    ranked = [{"prompt": "Q", "responses": [" a", " b", " cc", " d"], "scores": [1, 3, 3, 0]}]
    soft = [pair | {"margin": 0.3 * i, "weight": 1 + i} for i, pair in enumerate(BATCHES[0])]
    soft = [pair | {"preference": 0.2 * i} for i, pair in enumerate(soft)]
    own, built_in = trainer_of(start, logistic), trainer_of(start, "bradley_terry")
    for batch in (ranked, soft, soft):
        assert own.step(batch) == pytest.approx(built_in.step(batch), rel=1e-4)
    assert own.evaluate(ranked) == pytest.approx(built_in.evaluate(ranked), rel=1e-4)


@pytest.mark.parametrize(
    ("function", "scale"),
    [
        (optax.huber_loss, "value"),
        (lambda score, label: jnp.maximum(0.9 * (label - score), 0.1 * (score - label)), "value"),
        (optax.sigmoid_focal_loss, "log_odds"),
        (lambda score, label: jnp.maximum(0, 1 - score * (2 * label - 1)), "log_odds"),
        (lambda score, label: jnp.exp(score) - label * score, "reward"),
    ],
)
def test_a_label_loss_knows_what_its_scores_mean(function, scale):
    assert jaxrm.label_loss(function).scale == scale
    assert jaxrm.label_loss(scale="value")(function).scale == "value"


def test_a_label_loss_trains_attributes_though_it_is_not_finite_on_padding(tiny):
    @jaxrm.label_loss
    def relative(score, label):
        return {"loss": jnp.square(score / label - 1).mean(), "error": jnp.abs(score - label)}

    model = jaxrm.load_model(tiny("llama"), outputs=["tone", "truth"], tune="lora", **ONE)
    trainer = jaxrm.Trainer(model, relative, optax.adamw(1e-2), clip=1)
    rows = datasets.Dataset.from_dict({"text": ["a", "b"], "truth": [2, 4], "tone": [-3, None]})
    first, second = trainer.step(rows[:]), trainer.step(rows)
    assert (first["loss"], first["error"]) == pytest.approx((1, 3))
    assert second["loss"] < 1
    (line,) = jaxrm.Scorer(model).score(["a"])
    assert line["score"][0] < 0 < line["score"][1]


@dataclasses.dataclass
class BestFirst(jaxrm.Objective):
    temperature: float = 1.0
    kinds = ("preference",)

    def readouts(self, example):
        order = np.argsort([text.rank for text in example.texts])
        terms = jaxrm.Terms(reads=[order], targets=[[]], weights=[1], mass=1)
        return jaxrm.Readouts(example, reads=[[-1]] * len(order), terms=terms)

    def loss(self, scores, targets):
        return -jax.nn.log_softmax(scores[:, 0] / self.temperature)[0]


def test_an_objective_of_one_s_own_gives_pytorch_s_loss(start):
    batch = [
        {"prompt": f"Q{i}", "responses": [" a", " b", " c"], "scores": [1, 2, 0]} for i in "12"
    ]
    reward = functools.partial(
        stock_reward, tiny_models.load(start), transformers.AutoTokenizer.from_pretrained(start)
    )
    rewards = torch.tensor(
        [[reward(r["prompt"] + text).item() for text in r["responses"]] for r in batch]
    )
    expected = torch.nn.functional.cross_entropy(rewards / 0.5, torch.tensor([1, 1])).item()
    trainer = trainer_of(start, BestFirst(temperature=0.5))
    assert trainer.evaluate(batch)["loss"] == pytest.approx(expected, rel=1e-4)
    assert trainer.step(batch)["loss"] == pytest.approx(expected, rel=1e-4)
    for column in ("margin", "preference", "weight"):
        with pytest.raises(jaxrm.UserError, match=f"does not use `example.{column}`"):
            trainer.step([BATCHES[0][0] | {column: 0.1}])
    with pytest.raises(jaxrm.UserError, match="same numbers of members"):
        trainer.step([*batch, {"prompt": "Q", "responses": [" a", " b"], "scores": [1, 0]}])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dpo", "causal_lm"])
def test_a_language_model_s_objectives_give_the_losses_of_a_run(tiny, tmp_path, name):
    batch = BATCHES[0] if name == "dpo" else [{"text": pair["prompt"]} for pair in BATCHES[0]]
    changes = {"objective.name": name, "train.max_steps": 3, "optim.schedule": "constant"}
    jaxrm.train(runs.config(tiny("qwen3"), batch, tmp_path, changes))
    model = jaxrm.load_model(tiny("qwen3"), **ONE)
    trainer = jaxrm.Trainer(model, name, optax.adam(1e-3), clip=1)
    losses = [trainer.step(batch)["loss"] for _ in range(3)]
    np.testing.assert_allclose(losses, runs.metrics(tmp_path), rtol=1e-4)


def test_the_first_step_settles_how_prompts_are_read_and_a_cut_is_logged_once(start, caplog):
    trainer = trainer_of(start, data={"max_length": 40})
    turns = [{"role": "user", "content": "Hi"}]
    chat = {"prompt": turns, "chosen": "Hello " * 9, "rejected": "No"}
    with caplog.at_level(logging.WARNING):
        counts = [trainer.step(batch)["truncated"] for batch in ([chat], [chat, chat])]
    assert counts == [1, 2]
    assert sum("are cut to 40" in message for message in caplog.messages) == 1
    plain, as_chat = ({"prompt": prompt, "response": "No"} for prompt in ("Hi", turns))
    scorer = jaxrm.Scorer(trainer.model)
    assert scorer.score([plain], ids=True) == scorer.score([as_chat], ids=True)


def test_a_later_trainer_keeps_the_format_but_not_the_way_to_read_records(start, tmp_path):
    swapped = {"columns": "chosen=rejected,rejected=chosen", "terminator": "none", "max_length": 99}
    model = jaxrm.load_model(start, **ONE)
    first = jaxrm.Trainer(model, hinge, optax.sgd(0), data=swapped)
    accuracy = first.step(BATCHES[0])["accuracy"]
    first.save(tmp_path)
    second = jaxrm.Trainer(model, hinge, optax.sgd(0))
    second.load(tmp_path)  # Its optimizer has no state.
    assert second.step(BATCHES[0])["accuracy"] == pytest.approx(1 - accuracy)
    settings = model.setup.tokenization.settings
    assert (settings.terminator, settings.max_length) == ("none", 99)
    jaxrm.Trainer(model, hinge, optax.sgd(0), data={"terminator": "eos"}).step(BATCHES[0])
    assert model.setup.tokenization.settings.terminator == "eos"


def test_an_output_keeps_its_name(tiny, tmp_path):
    model = jaxrm.load_model(tiny("llama"), outputs=["a", "b"], **ONE)
    model.export(tmp_path)
    trainer = jaxrm.Trainer(model, "regression", optax.sgd(1), data={"attributes": ("b", "a")})
    with pytest.raises(jaxrm.UserError, match="are a, b, in that order"):
        trainer.step([{"text": "x", "a": 0, "b": 1}])
    with pytest.raises(jaxrm.UserError, match="are a, b, in that order"):
        jaxrm.load_model(tmp_path, outputs=["b", "a"], **ONE)
    for outputs, names in ((2, ("a", "b")), (["x", "y"], ("x", "y"))):
        assert (
            jaxrm.Scorer(jaxrm.load_model(tmp_path, outputs=outputs, **ONE)).output_names == names
        )


@pytest.mark.slow
def test_dpo_s_reference_is_the_model_as_the_trainer_found_it(tiny, tmp_path):
    def after_fine_tuning():
        model = jaxrm.load_model(tiny("llama"), **ONE)
        jaxrm.Trainer(model, "causal_lm", optax.sgd(0.1)).step([{"text": "Q: yes yes"}])
        return jaxrm.Trainer(model, "dpo", optax.sgd(0.1))

    trainer = after_fine_tuning()
    assert trainer.step(BATCHES[0])["loss"] == pytest.approx(np.log(2))
    trainer.save(tmp_path)
    again = after_fine_tuning()
    again.load(tmp_path)
    assert again.step(BATCHES[1]) == pytest.approx(trainer.step(BATCHES[1]))
    with pytest.raises(jaxrm.UserError, match="another reference"):
        jaxrm.Trainer(jaxrm.load_model(tmp_path, **ONE), "dpo", optax.sgd(0.1)).load(tmp_path)


def test_mistakes_are_named_and_change_nothing(start, tiny, tmp_path):
    class OffByOne(BestFirst):
        def readouts(self, example):
            reads = [[len(text.ids)] for text in example.texts]
            return dataclasses.replace(super().readouts(example), reads=reads)

    trainer = trainer_of(start)
    model = trainer.model
    trainer.step(BATCHES[0]), trainer.save(tmp_path)
    before = jax.device_get(model.weights)
    vector = jaxrm.pair_loss(lambda chosen, rejected: jnp.stack([chosen, rejected]))
    warm_up = optax.adamw(optax.linear_schedule(0, 1e-7, 1000))
    clipped = optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1), warm_up), 4)
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "No"}]
    for words, mistake in {
        "@jaxrm.pair_loss": lambda: jaxrm.Trainer(model, lambda a, b: a - b, optax.sgd(1)),
        "Optax": lambda: jaxrm.Trainer(model, hinge, 1e-5),
        "Trainer's `clip`": lambda: jaxrm.Trainer(model, hinge, clipped),
        "a list of records": lambda: trainer.step({"chosen": turns, "rejected": turns}),
        "'promt' does not reach": lambda: trainer.step(
            [{"promt": "Q", "chosen": "a", "rejected": "b"}]
        ),
        "argument 'wide'": lambda: hinge.with_options(wide=2),
        "one number": lambda: jaxrm.Trainer(model, vector, optax.sgd(1)).step(BATCHES[0]),
        "has the index": lambda: jaxrm.Trainer(model, OffByOne(), optax.sgd(1)).step(BATCHES[0]),
        "with outputs=1": lambda: trainer_of(tiny("llama")),
        "labelled": lambda: trainer.step([{"text": "a", "label": 1}]),
        "another structure": lambda: jaxrm.Trainer(model, hinge, optax.sgd(1)).load(tmp_path),
        "tune was 'all'": lambda: trainer_of(start, loading=ONE | {"tune": "head"}).load(tmp_path),
        "with tune='all'": lambda: jaxrm.load_model(tmp_path, tune="lora", **ONE),
        "holds a trainer after 1": lambda: trainer_of(start).save(tmp_path),
        "takes no mesh": lambda: jaxrm.Scorer(model, mesh="dp=1"),
    }.items():
        with pytest.raises(jaxrm.UserError, match=words):
            mistake()
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(model.weights), before)

    model.network.head.kernel[...] += 1
    with pytest.raises(jaxrm.UserError, match="holds a trainer after 1"):
        trainer.save(tmp_path)  # The folder has this step, but no longer these weights.
