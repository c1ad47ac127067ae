"""`jaxrm.Critic` and the objective `critic`, against a PyTorch loop with verl's loss."""

import json
import logging
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import jaxrm
from jaxrm.loading.opening import open_trained
from tests import runs, tiny_models
from tests.resume import states

SMALL = {"micro_batch_tokens": 128, "mesh": "dp=1", "cpu_devices": 1}
ADAMW = {"lr": 3e-3, "eps": 1e-5}
CLIP = 0.05


def rollouts(seed, prompts=2, responses=3):
    """Some have tool output, and some no old values."""
    rng, made = np.random.default_rng(seed), []
    for prompt in (rng.integers(200, size=rng.integers(17, 25)) for _ in range(prompts)):
        for number in range(responses):
            length = rng.integers(3, 12)
            rollout = {
                "prompt_ids": prompt.tolist(),
                "response_ids": rng.integers(200, size=length).tolist(),
                "returns": rng.normal(size=length).tolist(),
            }
            if number:
                rollout["old_values"] = rng.normal(0, 0.1, length).tolist()
            if number != 1:
                rollout["response_mask"] = [1, 0, *rng.integers(2, size=length - 2).tolist()]
            made.append(rollout)
    return made


def torch_values(model, rollout):
    ids = torch.tensor([rollout["prompt_ids"] + rollout["response_ids"]])
    return model(ids).logits[0, len(rollout["prompt_ids"]) - 1 : -1, 0]


def torch_loss(model, batch):
    errors = []
    for rollout in batch:
        values, returns = torch_values(model, rollout), torch.tensor(rollout["returns"])
        old = torch.tensor(rollout["old_values"]) if "old_values" in rollout else values.detach()
        held = values.clamp(old - CLIP, old + CLIP)
        error = torch.maximum((values - returns) ** 2, (held - returns) ** 2)
        errors.append(error[torch.tensor(rollout.get("response_mask", [1] * len(error))).bool()])
    return torch.cat(errors).mean() / 2


def torch_updates(model, batches):
    optimizer, losses = torch.optim.AdamW(model.parameters(), weight_decay=0, **ADAMW), []
    for batch in batches:
        optimizer.zero_grad()
        (loss := torch_loss(model, batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses


def as_verl_loads(folder, **options):
    config = transformers.AutoConfig.from_pretrained(folder, num_labels=1)
    config.update(options)
    model, info = transformers.AutoModelForTokenClassification.from_pretrained(
        folder, config=config, output_loading_info=True
    )
    assert not info["missing_keys"] and not info["unexpected_keys"]
    return model.eval()


def assert_values(critic, model, batch):
    for found, rollout in zip(critic.values(batch), batch, strict=True):
        np.testing.assert_allclose(found, torch_values(model, rollout).detach(), atol=2e-5)


@pytest.fixture(scope="module")
def reward_model(tiny):
    return tiny("llama", "sequence")


@pytest.fixture(scope="module")
def critic(reward_model):
    return jaxrm.Critic(reward_model, value_clip=CLIP, **ADAMW, **SMALL)


def test_five_updates_equal_pytorch_s_across_a_save_and_a_change_of_mesh(reward_model, tmp_path):
    batches = [rollouts(seed) for seed in range(5)]
    model = as_verl_loads(reward_model, token_classification_bias=False)
    critic = jaxrm.Critic(reward_model, value_clip=CLIP, **ADAMW, **SMALL)
    assert_values(critic, model, batches[0])
    metrics = []
    for batch in batches[:2]:
        metrics.append(critic.update(batch))
        critic.save(tmp_path / "saved")
    assert [path.name for path in (tmp_path / "saved/checkpoints").iterdir()] == ["2"]
    critic = jaxrm.Critic.load(tmp_path / "saved", **runs.on_mesh("fsdp=3,tp=2"))
    critic.save(tmp_path / "saved")
    metrics += [critic.update(batch) for batch in batches[2:]]

    assert [m["loss"] for m in metrics] == pytest.approx(torch_updates(model, batches), abs=1e-5)
    assert [m["step"] for m in metrics] == [1, 2, 3, 4, 5]
    assert all(0 < m["clipped_share"] < 1 for m in metrics)
    assert metrics[0]["tokens"] < sum(len(r["prompt_ids"]) for r in batches[0])
    critic.export(tmp_path / "export")
    exported = as_verl_loads(tmp_path / "export").state_dict()
    assert exported.keys() == model.state_dict().keys() and "score.bias" not in exported
    for name, expected in model.state_dict().items():
        np.testing.assert_allclose(exported[name], expected, atol=2e-5, err_msg=name)


def test_train_learns_the_same_from_a_file_and_a_critic_goes_on(reward_model, tmp_path, capsys):
    batch = rollouts(0)
    path = runs.write_jsonl(tmp_path / "rollouts.jsonl", batch)
    changes = {"objective.name": "critic", "objective.value_clip": CLIP, "train.max_steps": 2}
    changes |= {"optim.schedule": "constant"} | {f"optim.{k}": v for k, v in ADAMW.items()}
    jaxrm.train(runs.config(reward_model, path, tmp_path / "run", changes))
    model = as_verl_loads(reward_model, token_classification_bias=False)
    losses = torch_updates(model, [batch] * 3)
    assert runs.metrics(tmp_path / "run") == pytest.approx(losses[:2], abs=1e-5)

    status, out, err = runs.command(
        capsys, "eval", tmp_path / "run", path, "--json", "--cpu-devices=1"
    )
    assert status == 0, err
    assert json.loads(out)["loss"] == pytest.approx(losses[2], abs=1e-5)
    anew = jaxrm.Critic(tmp_path / "run", value_clip=CLIP, **SMALL)
    assert anew.update(batch)["loss"] == pytest.approx(losses[2], abs=1e-5)
    critic = jaxrm.Critic.load(tmp_path / "run", **SMALL)
    assert critic.update(batch)["step"] == 3
    assert_values(critic, model, batch)
    with pytest.raises(jaxrm.UserError, match="holds a run of `train`"):
        critic.save(tmp_path / "run")


def test_a_rollout_that_is_cut_keeps_its_returns_with_its_tokens(reward_model, tmp_path):
    rollout = {"prompt_ids": [1, 2, 3], "response_ids": [4, 5, 6, 7], "response_mask": [1, 0, 1, 1]}
    rollout |= {"returns": [0.5, None, 2, 3], "old_values": [4, None, 6, 7]}
    for side, ids, reads, targets in (
        ("right", [1, 2, 3, 4, 5], [2, 4], [[0.5, 4, 1], [2, 6, 1]]),
        ("left", [3, 4, 5, 6], [0, 2, 3], [[0.5, 4, 1], [2, 6, 1], [3, 7, 1]]),
    ):
        changes = {"objective.name": "critic", "data.max_length": 5, "data.truncate": side}
        config = runs.config(reward_model, [rollout], tmp_path, changes)
        (item,) = runs.TrainingJob(config, runs.runtime.start("dp=1", 1)).items(0)
        assert item.example.texts[0].ids.tolist() == ids
        assert (item.reads[0].tolist(), item.terms.targets.tolist()) == (reads, targets)


def test_lora_on_a_language_model_exports_without_a_bias(tiny, tmp_path):
    batch = rollouts(0)
    critic = jaxrm.Critic(tiny(), tune="lora", lora_rank=2, lora_targets="q_proj", lr=0.01, **SMALL)
    losses = [critic.update(batch)["loss"] for _ in range(3)]
    assert losses[2] < losses[0]
    critic.export(tmp_path)
    assert_values(critic, as_verl_loads(tmp_path), batch)
    assert {n for n in load_file(tmp_path / "model.safetensors") if "score" in n} == {
        "score.weight"
    }
    assert json.loads((tmp_path / "config.json").read_text())["value_head_prefix"] == "score"


def test_a_class_that_always_has_a_bias_gets_zeros_which_do_not_come_back(tiny, tmp_path):
    jaxrm.Critic(tiny("gpt2"), tune="head", **SMALL).export(tmp_path)
    assert as_verl_loads(tmp_path).classifier.bias.item() == 0
    assert "head.bias" not in open_trained(tmp_path).definition.param_specs


def test_an_inherited_bias_is_kept_and_the_export_says_who_drops_it(tiny, tmp_path, caplog):
    source = tiny("llama", "token")
    with caplog.at_level(logging.WARNING):
        jaxrm.Critic(source, **SMALL).export(tmp_path)
    assert "OpenRLHF" in caplog.text and "OpenRLHF" in (tmp_path / "README.md").read_text()
    found, expected = (tiny_models.load(folder).score.bias for folder in (tmp_path, source))
    assert found.item() == pytest.approx(expected.item())


def test_arrays_tensors_and_empty_responses_are_fine(critic):
    batch = rollouts(0)
    expected = critic.values(batch)
    for convert in (np.array, torch.tensor):
        converted = [{key: convert(value) for key, value in r.items()} for r in batch]
        empty = {"prompt_ids": convert([1]), "response_ids": convert([])}
        found = critic.values([empty, *converted[::-1]])
        assert found[0].shape == (0,)
        for one, other in zip(found[:0:-1], expected, strict=True):
            np.testing.assert_allclose(one, other, atol=1e-6)
    half = torch.ones(len(batch[1]["returns"]), dtype=torch.bfloat16, requires_grad=True)
    assert critic.update([batch[1] | {"returns": half}])["mean_return"] == pytest.approx(1)


PLAIN = {"prompt_ids": [31, 32, 33], "response_ids": [41, 42, 52, 1], "returns": [1, 0, 2, -1]}
MASK, OLD = [1, 0, 1, 1], [0.9, 0, -0.9, 0.7]
PADDED = {"prompt_ids": [0, 0, 31, 32, 33], "response_ids": [41, 42, 52, 1, 0]}
ATTENDED = {"attention_mask": [0, 0, 1, 1, 1, 1, 1, 1, 1, 0]}
SPELLINGS = [
    *({name: MASK, "values": OLD} for name in ("loss_mask", "action_mask", "completion_mask")),
    {"response_mask": MASK, "loss_mask": [0, 0, 0, *MASK], "old_values": OLD, "values": OLD},
    {"response_mask": MASK, "values": OLD, "advantages": [9], "uid": "a", "prompt_mask": [0] * 3},
    {"action_mask": [0, 0, *MASK], "values": [7, 7, *OLD], "returns": [7, 7, *PLAIN["returns"]]},
    PADDED  # As verl has it.
    | ATTENDED
    | {"position_ids": [0, 0, *range(8)], "response_mask": [*MASK, 0], "values": [*OLD, 7]}
    | {"returns": [*PLAIN["returns"], 7]},
    PADDED  # As TRL has it.
    | {"response_ids": None, "completion_ids": PADDED["response_ids"], "values": [*OLD, 7]}
    | {"prompt_mask": [0, 0, 1, 1, 1], "completion_mask": [1, 1, 1, 1, 0], "tool_mask": [*MASK, 1]}
    | {"returns": [*PLAIN["returns"], 7]},
]


def test_other_trainers_names_and_padding_give_pytorch_s_values_and_loss(reward_model):
    critic = jaxrm.Critic(reward_model, value_clip=CLIP, lr=0, **SMALL)
    model = as_verl_loads(reward_model, token_classification_bias=False)
    meant = PLAIN | {"response_mask": MASK, "old_values": OLD}
    loss = torch_loss(model, [meant]).item()
    for lost in ("response_mask", "old_values"):
        without = {key: value for key, value in meant.items() if key != lost}
        assert abs(torch_loss(model, [without]).item() - loss) > 1e-3
    for spelling in SPELLINGS:
        assert critic.update([PLAIN | spelling])["loss"] == pytest.approx(loss, abs=1e-5), spelling
    (values,) = critic.values([PADDED | ATTENDED])
    np.testing.assert_allclose(values, [*torch_values(model, PLAIN).tolist(), 0], atol=2e-5)
    weighted = critic.update([meant | {"weight": torch.tensor(2)}, PLAIN, GOOD | {"weight": 0}])
    assert weighted["loss"] == pytest.approx(torch_loss(model, [meant, meant, PLAIN]).item(), 1e-4)


GOOD = {"prompt_ids": [1, 2], "response_ids": [3, 4], "returns": [0, 1]}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"returns": None}, r"rollouts\[1\]: field 'returns' is missing"),
        ({"returns": [1]}, "1 items for 2 tokens"),
        ({"returns": [0, float("nan")]}, "not a finite number"),
        ({"returns": 1.0}, "list of numbers"),
        ({"old_values": [[0, 1]]}, "'old_values' has an item"),
        ({"response_mask": [1, 2]}, "ones and zeros"),
        ({"response_mask": [1, 1], "loss_mask": [1, 0]}, "'loss_mask' disagrees with 'resp"),
        ({"old_values": [1, 1], "values": [1, 0]}, "'values' disagrees with 'old_values'"),
        ({"completion_ids": [3]}, "disagrees with 'response_ids'"),
        ({"loss_mask": [0, 1, 1, 1]}, "marks a token of the prompt"),
        ({"values": [0, 1, 1]}, "3 items for 2 tokens"),
        ({"attention_mask": [0, 1]}, "2 items for 4 tokens"),
        ({"position_ids": [0, 0, 1, 2]}, "Mark any padding"),
        ({"multi_modal_inputs": {"pixel_values": [1]}}, "holds images"),
        ({"prompt_ids": []}, "is empty"),
        ({"response_ids": [3, -100]}, "token ids"),
        ({"response_ids": [3, 10**6]}, "the id 1000000"),
        ({"returns": [0, 1e30]}, "not finite"),
    ],
    ids=str,
)
def test_a_bad_batch_raises_and_changes_nothing(change, words, critic):
    def state():
        return jax.tree.map(np.array, critic._trainer.state[:2]), critic._trainer.steps

    before = state()
    with pytest.raises((jaxrm.UserError, jaxrm.RunError), match=words):
        critic.update([GOOD, GOOD | change])
    jax.tree.map(np.testing.assert_array_equal, state(), before)


def test_other_mistakes_are_named(critic, reward_model, tmp_path):
    critic.update([GOOD])
    critic.save(tmp_path / "saved")
    (tmp_path / "config.json").write_text("{}")
    for words, mistake in {
        "no response token": lambda: critic.update([GOOD | {"response_mask": [0, 0]}]),
        "should be a list": lambda: critic.values(GOOD),
        "Critic.load": lambda: jaxrm.Critic(tmp_path / "saved"),
        "holds a critic after": lambda: jaxrm.Critic(reward_model, **SMALL).save(
            tmp_path / "saved"
        ),
        "not a run's": lambda: critic.save(tmp_path),
    }.items():
        with pytest.raises(jaxrm.UserError, match=words):
            mistake()


def test_a_save_replaces_only_this_critic_s_checkpoints(critic, reward_model, tmp_path):
    other = jaxrm.Critic(reward_model, **SMALL)
    other.save(tmp_path / "other")
    critic.update([GOOD])
    before = states.contents(tmp_path / "other")
    with pytest.raises(jaxrm.UserError, match="holds another critic"):
        critic.save(tmp_path / "other")
    assert states.contents(tmp_path / "other") == before

    critic.save(tmp_path / "a")
    critic.save(tmp_path / "b")
    loaded = jaxrm.Critic.load(tmp_path / "b", value_clip=2, **SMALL)
    loaded.lr = 0.25
    loaded.save(tmp_path / "b")
    again = jaxrm.Critic.load(tmp_path / "b", **SMALL)
    assert (again.lr, again._trainer.config.objective.value_clip) == (0.25, 2)
    np.testing.assert_array_equal(again.values([GOOD]), critic.values([GOOD]))
    step = again.update([GOOD])["step"]
    again.save(tmp_path / "a")
    assert [path.name for path in (tmp_path / "a/checkpoints").iterdir()] == [str(step)]


def test_batches_of_new_lengths_soon_stop_changing_the_shapes(reward_model):
    critic, shapes = jaxrm.Critic(reward_model, mesh="dp=1", cpu_devices=1), []
    rng = np.random.default_rng(0)
    for _ in range(100):
        prompt = rng.integers(200, size=rng.integers(50, 300))
        batch = [
            {"prompt_ids": prompt, "response_ids": ids, "returns": np.zeros(len(ids))}
            for ids in (rng.integers(200, size=rng.integers(1, 200)) for _ in range(4))
        ]
        read = critic._read(batch, to_learn=True)
        items = [critic._trainer.stepper.objective.readouts(example) for example, _ in read]
        critic._trainer._make_room(items, with_gradient=True)
        shapes.append(tuple(critic._trainer.stepper.forward.shapes))
    assert len(set(shapes)) <= 5 and len(set(shapes[50:])) == 1


def test_the_ppo_example_s_reward_rises(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/ppo.py"))
    rewards = example["train"](str(tmp_path))
    assert rewards[0] < 0.2 and np.mean(rewards[-5:]) > 0.6
