"""`load_model` gives an NNX module with the values and gradients of `transformers`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import transformers
from flax import nnx

import jaxrm
from tests import tiny_models

IDS = np.random.default_rng(0).integers(3, 250, (3, 21))
LENGTHS = np.array([21, 5, 12])
MASK = np.arange(21) < LENGTHS[:, None]
LABELS = np.array([0.5, -1.0, 2.0], np.float32)
ONE = {"cpu_devices": 1}


def stock_scores(model):
    each = [model(torch.tensor(IDS[i : i + 1, :n])).logits[0] for i, n in enumerate(LENGTHS)]
    return torch.stack(each)


@nnx.jit
def sgd_step(model, optimizer):
    def loss_of(model):
        return jnp.square(model(IDS, jnp.asarray(LENGTHS))[:, 0] - LABELS).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


@pytest.mark.parametrize(
    ("family", "mesh", "devices"),
    [
        ("llama", "auto", 1),
        ("qwen3", "dp=2,fsdp=2,tp=2", 8),
        pytest.param("qwen3_5_text", "fsdp=2,cp=2", 4, marks=pytest.mark.slow),
    ],
)
def test_a_flax_loop_gives_pytorch_s_losses_and_export(tiny, tmp_path, family, mesh, devices):
    start = jaxrm.load_model(tiny(family), outputs=1, head_init="normal", **ONE)
    start.export(tmp_path / "start")
    stock = tiny_models.load(tmp_path / "start")
    stock_optimizer, expected = torch.optim.SGD(stock.parameters(), 0.01), []
    for _ in range(3):
        loss = (stock_scores(stock)[:, 0] - torch.tensor(LABELS)).square().mean()
        stock_optimizer.zero_grad(), loss.backward(), stock_optimizer.step()
        expected.append(loss.item())

    model = jaxrm.load_model(tmp_path / "start", mesh=mesh, cpu_devices=devices)
    optimizer = nnx.Optimizer(model, optax.sgd(0.01), wrt=nnx.Param)
    losses = [sgd_step(model, optimizer) for _ in range(3)]
    assert expected[2] < 0.9 * expected[0]
    np.testing.assert_allclose(losses, expected, rtol=1e-4)

    model.export(tmp_path / "end")
    trained = stock_scores(stock).detach()
    exported = stock_scores(tiny_models.load(tmp_path / "end")).detach()
    np.testing.assert_allclose(exported, trained, atol=1e-4)
    lines = jaxrm.Scorer(model).score([{"text": "Hello"}], ids=True)
    assert (
        lines[0]["input_ids"] == model.tokenizer("Hello").input_ids
    )  # No loop of ours added an EOS.


def test_hidden_states_are_those_of_transformers_and_train_a_head_of_one_s_own(tiny):
    folder = tiny("qwen3")
    backbone = jaxrm.load_model(folder, tune="lora", mesh="fsdp=2,cp=2", cpu_devices=4)
    stock = transformers.AutoModel.from_pretrained(folder)
    expected = stock(torch.tensor(IDS), torch.tensor(MASK)).last_hidden_state.detach().numpy()
    hidden = backbone.hidden(np.where(MASK, IDS, -100), LENGTHS)
    np.testing.assert_allclose(hidden, expected * MASK[..., None], atol=1e-5)

    class MeanPooled(nnx.Module):
        def __init__(self):
            self.backbone = backbone
            self.head = nnx.Linear(backbone.hidden_size, 1, rngs=nnx.Rngs(0))

        def __call__(self, ids, lengths):
            return self.head(self.backbone.hidden(ids, lengths).sum(1) / lengths[:, None])

    model, before = MeanPooled(), jax.device_get(backbone.weights)
    optimizer = nnx.Optimizer(model, optax.sgd(0.01), wrt=nnx.Param)
    losses = [sgd_step(model, optimizer) for _ in range(3)]
    assert losses[2] < losses[0]
    moved = {n for n, array in backbone.weights.items() if not np.array_equal(array, before[n])}
    params = {".".join(path[1:]) for path, _ in nnx.to_flat_state(nnx.state(backbone, nnx.Param))}
    assert moved == params == {name for name in before if name.endswith((".lora.a", ".lora.b"))}


def test_bad_inputs_are_refused_or_under_jit_are_not_numbers(tiny):
    model = jaxrm.load_model(tiny("llama"), outputs=2, head_init="normal", **ONE)
    too_large = np.where(np.arange(3)[:, None] == 1, 10**6, IDS)
    on_left = np.where(MASK[:, ::-1], IDS, model.tokenizer.pad_token_id)
    for words, arguments in {
        "on the left": (on_left, LENGTHS),
        "the id 1000000": (too_large, LENGTHS),
        "between 0 and 21": (IDS, LENGTHS + 1),
        "mask.sum": (IDS, MASK.astype(int)),
        "integers": (IDS * 1.0, LENGTHS),
        "differ in length": ([[1, 2], [3]],),
        "texts, length": (IDS[0],),
    }.items():
        with pytest.raises(jaxrm.UserError, match=words):
            model(*arguments)
    scores = nnx.jit(jaxrm.Model.__call__)(model, too_large, np.array([22, 5, 0]))
    assert np.isnan(nnx.jit(jaxrm.Model.__call__)(model, on_left, LENGTHS)[:, 0]).tolist() == [
        0,
        1,
        1,
    ]
    assert np.isnan(scores[:2]).all() and scores[2].tolist() == [0, 0]
    with pytest.raises(jaxrm.UserError, match="outputs=1"):
        jaxrm.load_model(tiny("llama"), **ONE)(IDS)
