"""Each family against `transformers`, on separate texts that are longer than any window."""

import numpy as np
import peft
import pytest
import torch

import jaxrm
from jaxrm.hf.reading.folder import ModelFolder
from jaxrm.hf.writing.export import export
from jaxrm.loading.opening import open_trained
from tests import peft_models, runs, tiny_models
from tests.hf import scores

MESHES = {
    "llama": "dp=1",
    "qwen2": "dp=2,fsdp=2,tp=2",
    "qwen3": "fsdp=2,tp=4",
    "gpt2": "dp=2,tp=4",
    "mixtral": "dp=1",
    "olmo2": "tp=4",  # Two devices have each KV head, under a norm that spans them.
    "ministral3": "tp=2,cp=2",
    "olmo_hybrid": "fsdp=2,cp=2",
}
UNEVEN = "fsdp=3,tp=2"
"""For the other families. It divides neither the hidden state nor the vocabulary."""


def texts_of(job):
    return [text for item in job.items(0) for text in item.example.texts]


def solutions():
    """Trees in which two prompts each have several responses."""
    sides = ("rejected", "chosen")
    return [
        {"prompt": pair["prompt"], "response": pair[side], "label": label}
        for pair in runs.pairs(3)
        for label, side in enumerate(sides)
    ]


def checked_step(folder, model, output, changes):
    """The job and its gradients. `model` is left with those of the same loss.

    A verifier's loss reads the head and the logits at each token, so one program checks both.
    """
    loss = {"objective.name": "verifier", "model.head_init": "normal", "train.batch_size": 6}
    config = runs.config(folder, solutions(), output, loss | changes)
    job, figures, gradients = runs.first_gradients(config)
    assert job.prepare(0).packing.tokens < job.prepare(0).packing.text_tokens

    texts = texts_of(job)
    start = job.definition.initial_readers()["head.kernel"](np.s_[:, :])
    kernel = torch.tensor(start, dtype=torch.float32, requires_grad=True)
    routing = {"output_router_logits": True} if job.definition.spec.moe else {}
    errors, surprises, choices = [], [], []
    for text in texts:
        ids, first = torch.tensor(text.ids.tolist()), text.response_start
        result = model(ids[None], output_hidden_states=True, **routing)
        errors.append(result.hidden_states[-1][0, first:] @ kernel.T - text.labels[0])
        logits = result.logits[0, first - 1 : -1]
        surprises.append(torch.nn.functional.cross_entropy(logits, ids[first:], reduction="none"))
        if routing:
            choices.append(
                torch.stack(result.router_logits).topk(job.definition.spec.moe.chosen)[1]
            )
    v_loss, llm_loss = torch.cat(errors).square().sum() / len(texts), torch.cat(surprises).mean()
    (v_loss + llm_loss).backward()
    assert figures["v_loss"] == pytest.approx(v_loss.item(), rel=2e-6, abs=1e-5)
    assert figures["llm_loss"] == pytest.approx(llm_loss.item(), abs=1e-5)
    np.testing.assert_allclose(gradients["head.kernel"], kernel.grad, atol=1e-5, rtol=1e-4)
    if routing:
        chosen = torch.nn.functional.one_hot(torch.cat(choices, 1), job.definition.spec.moe.count)
        np.testing.assert_array_equal(figures["expert_load"], chosen.sum((1, 2)))
    return job, gradients


def assert_export_changes_nothing(source, folder):
    export(first := open_trained(source), folder)
    theirs = [tiny_models.load(one) for one in (folder, source)]
    torch.testing.assert_close(*(model.state_dict() for model in theirs), rtol=0, atol=0)
    assert torch.equal(*(model(torch.tensor(scores.IDS[1:2])).logits for model in theirs))
    second = open_trained(folder)
    assert (second.definition.spec, second.score_spec.outputs) == (
        first.definition.spec,
        first.score_spec.outputs,
    )
    np.testing.assert_equal(scores.weights(second), scores.weights(first))
    if first.definition.head:
        (head,) = (one for one in theirs[1].children() if isinstance(one, torch.nn.Linear))
        np.testing.assert_array_equal(first.read("head.kernel"), head.weight.detach())


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_losses_gradients_and_files_equal_transformers(family, tiny, tmp_path):
    model, mesh = tiny_models.load(tiny(family)), runs.on_mesh(MESHES.get(family, UNEVEN))
    job, gradients = checked_step(tiny(family), model, tmp_path, mesh)
    runs.assert_decoder_gradients(job, gradients, model)
    assert_export_changes_nothing(tiny(family), tmp_path / "causal")
    for task in ("sequence", "token"):
        if tiny_models.has_class(family, task):
            assert_export_changes_nothing(tiny(family, task, num_labels=3), tmp_path / task)


STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ADAPTED = {
    "gemma4_text": ("tp=2,cp=2", {"target_parameters": STACKS}),
    "gpt_oss": ("fsdp=2,tp=2,cp=2", {"target_parameters": [*STACKS, "router.weight"]}),
    "qwen3_next": ("fsdp=2,cp=2", {}),
    "olmo_hybrid": ("tp=2", {}),
}
"""Families whose projections are laid out in a way of their own. See also `tests/adapters`."""


@pytest.mark.slow
@pytest.mark.parametrize("family", ADAPTED)
def test_lora_on_nf4_and_its_exports_equal_peft(family, tiny, tmp_path, offered):
    (mesh, settings), ids = ADAPTED[family], torch.tensor(scores.IDS[1:2])
    base = tiny(family, **tiny_models.SHALLOW_GEMMA4 if family == "gemma4_text" else {})
    model = peft_models.save_adapter(tmp_path / "theirs", base, "CAUSAL_LM", **settings)
    export(open_trained(tmp_path / "theirs"), tmp_path / "ours")
    again = peft.PeftModel.from_pretrained(tiny_models.load(base), tmp_path / "ours")
    scores.assert_close(again(ids).logits.detach(), model(ids).logits.detach(), 5e-5)

    peft_models.round_to_nf4(model)
    export(open_trained(tmp_path / "theirs", quantize="nf4"), tmp_path / "merged", form="merged")
    merged = tiny_models.load(tmp_path / "merged")
    scores.assert_close(merged(ids).logits.detach(), model(ids).logits.detach(), 5e-5)

    changes = runs.on_mesh(mesh) | {"model.tune": "lora", "model.quantize": "nf4"}
    if family == "gpt_oss":  # The test above has its biases and its clamp on the portable path.
        offered()
    job, gradients = checked_step(tmp_path / "theirs", model, tmp_path, changes)
    assert job.forward.execution.grouped_moe == (family == "gpt_oss")
    for factor in model.parameters():  # Read as an adapter, their gradients are in our layout.
        factor.data = factor.grad if factor.requires_grad else factor.data
    model.save_pretrained(tmp_path / "gradients")
    expected = scores.weights(open_trained(tmp_path / "gradients"))
    factors = {n.replace(".adapter.", ".lora.") for n in expected if n.endswith((".a", ".b"))}
    assert factors == gradients.keys() - {"head.kernel"}
    for name in factors:
        pair = [
            name.replace("experts.gate", "experts.up"),
            name.replace("experts.up", "experts.gate"),
        ]
        # PEFT gives an expert's gate and up one `a`, whose gradient is the sum of ours.
        ours = sum(gradients.get(n, 0) for n in {*pair}) if name.endswith(".a") else gradients[name]
        theirs = expected[name.replace(".lora.", ".adapter.")]
        np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=1e-4, err_msg=name)


@pytest.mark.parametrize("family", ["granite", "gpt_neox"])
def test_value_loss_on_logits_and_its_gradient_equal_pytorch(family, tiny, tmp_path):
    head = {"model.head": "vocabulary", "model.head_bias": True, "model.head_init": "normal"}
    config = runs.config(tiny(family), runs.values(7), tmp_path, head)
    job, figures, gradients = runs.first_gradients(config)

    model = tiny_models.load(tiny(family))
    start = job.definition.initial_readers()["head.kernel"](np.s_[:, :])
    kernel = torch.tensor(start, dtype=torch.float32, requires_grad=True)
    bias = torch.zeros(1, requires_grad=True)
    errors = [
        kernel @ model(torch.tensor([text.ids.tolist()])).logits[0, -1] + bias - text.labels[0]
        for text in texts_of(job)
    ]
    loss = torch.cat(errors).square().mean()
    loss.backward()
    assert figures["loss"] == pytest.approx(loss.item(), abs=1e-5)
    runs.assert_decoder_gradients(job, gradients, model)
    np.testing.assert_allclose(gradients["head.kernel"], kernel.grad, atol=1e-5)
    np.testing.assert_allclose(gradients["head.bias"], bias.grad, atol=1e-5)


SETTINGS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
    "window disabled": ("qwen2", {"use_sliding_window": False, "layer_types": None}),
    "serial residual, and a head_dim for RoPE alone": (
        "gpt_neox",
        {"use_parallel_residual": False, "attention_bias": False, "head_dim": 4},
    ),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_settings_that_change_the_layers(name, tiny):
    family, config = SETTINGS[name]
    folder, rng = tiny(family, **config), np.random.default_rng(0)
    texts = [rng.integers(0, 263, length).tolist() for length in (7, 8, 9, 10, 40, 100)]
    scores.assert_logits_equal(open_trained(folder), tiny_models.load(folder), texts)


def test_mistral_without_a_window_is_llama(tiny):
    folders = tiny("mistral", sliding_window=None), tiny("llama")
    mistral, llama = (ModelFolder(str(folder)).spec.layers for folder in folders)
    assert mistral == llama


ORIGINAL = {"original_max_position_embeddings": 128, "factor": 4.0}
ROPES = {
    "linear": {"type": "linear", "factor": 4.0},
    "llama3": ORIGINAL | {"rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 4.0},
    "yarn": ORIGINAL | {"rope_type": "yarn"},
    "yarn, tuned": ORIGINAL
    | {"rope_type": "yarn", "beta_fast": 8.0, "truncate": False}
    | {"mscale": 2.0, "mscale_all_dim": 0.5},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "longrope": ORIGINAL
    | {"rope_type": "longrope", "short_factor": [1, 1.5, 2, 3], "long_factor": [4] * 4},
}


def assert_rope_equals(folder, length):
    rotation = ModelFolder(str(folder)).spec.layers[0].rope.at(np.arange(length)[None])
    rotary = tiny_models.load(folder).base_model.rotary_emb
    for ours, theirs in zip(
        rotation, rotary(torch.zeros(1), torch.arange(length)[None]), strict=True
    ):
        np.testing.assert_allclose(ours[:, :, 0], theirs[..., : ours.shape[-1]], atol=1e-5)


@pytest.mark.parametrize("name", ROPES)
def test_scaled_ropes_turn_as_in_transformers(name, tiny):
    family = "gpt_neox" if name == "yarn, tuned" else "llama"
    theta = {"rope_theta": 5e5} if name == "llama3" else {}
    assert_rope_equals(tiny(family, rope_scaling=ROPES[name], **theta), 100)


@pytest.mark.parametrize(("name", "limit"), [("dynamic", 512), ("longrope", 128)])
def test_length_dependent_rope_is_refused_by_name_past_its_context(name, limit, tiny, tmp_path):
    records, folder = [{"text": "a" * limit, "label": 1}], tiny("llama", rope_scaling=ROPES[name])
    config = runs.config(folder, records, tmp_path, {"data.max_length": 999})
    with pytest.raises(jaxrm.UserError, match=f"stops at {limit}: beyond that, {name} RoPE"):
        jaxrm.train(config)


def test_longrope_with_one_set_of_factors_has_no_limit(tiny):
    folder = tiny("llama", rope_scaling=ROPES["longrope"] | {"short_factor": [4] * 4})
    ModelFolder(str(folder)).spec.check_tokens(longest=300, max_id=0)
    assert_rope_equals(folder, 300)
