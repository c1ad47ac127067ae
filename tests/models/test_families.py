"""Each family against `transformers`, on separate texts that are longer than any window."""

import numpy as np
import pytest
import torch

import jaxrm
from jaxrm.hf.writing.export import export
from jaxrm.inference.loading import open_trained
from tests import runs, tiny_models
from tests.hf import folders, scores

FAMILIES = list(tiny_models.FAMILIES)
CLASSIFIERS = [family for family in FAMILIES if tiny_models.has_class(family, "sequence")]
BOTH = ["dp=1", "fsdp=2,tp=2"]
MESHES = (
    dict.fromkeys(("llama", "mistral", "smollm3", "gpt_neox"), BOTH[:1])
    | {
        "qwen2": ["dp=2,fsdp=2,tp=2"],
        "qwen3": ["fsdp=2,tp=4"],
        "gemma2": ["fsdp=3,tp=2"],
        "gpt2": ["dp=2,tp=4"],
        "gpt_neo": ["fsdp=3,tp=2"],
        "ministral": BOTH[1:],
        "olmo2": ["tp=4"],  # Two devices have each KV head, under a norm that spans them.
        "qwen3_5_text": BOTH[1:],
    }
)
"""A family that is not listed runs on `BOTH`."""


def texts_of(job):
    return [item.example.texts for item in job.items(0)]


@pytest.mark.parametrize(
    ("family", "mesh"), [(f, m) for f in CLASSIFIERS for m in MESHES.get(f, BOTH)]
)
def test_pair_loss_and_gradient_equal_pytorch(family, mesh, tiny, tmp_path):
    folder = tiny(family, "sequence")
    config = runs.config(folder, runs.pairs(7), tmp_path, runs.on_mesh(mesh))
    job, figures, gradients = runs.first_gradients(config)

    model = tiny_models.load(folder)
    pairs = [[tiny_models.last_scores(model, t.ids) for t in pair] for pair in texts_of(job)]
    loss = -torch.nn.functional.logsigmoid(torch.cat([a - b for a, b in pairs])).mean()
    loss.backward()
    assert job.prepare(0).packing.tokens < job.prepare(0).packing.text_tokens
    assert figures["loss"] == pytest.approx(loss.item(), abs=1e-5)
    runs.assert_decoder_gradients(job, gradients, model)
    np.testing.assert_allclose(gradients["head.kernel"], model.score.weight.grad, atol=1e-5)


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt_neox"])
def test_value_loss_on_logits_and_its_gradient_equal_pytorch(family, tiny, tmp_path):
    head = {"model.head": "vocabulary", "model.head_bias": True, "model.head_init": "normal"}
    config = runs.config(tiny(family), runs.values(7), tmp_path, head)
    job, figures, gradients = runs.first_gradients(config)

    model = tiny_models.load(tiny(family))
    start = job.model.initial_readers()["head.kernel"](np.s_[:, :])
    kernel = torch.tensor(start, dtype=torch.float32, requires_grad=True)
    bias = torch.zeros(1, requires_grad=True)
    errors = [
        kernel @ model(torch.tensor([text.ids.tolist()])).logits[0, -1] + bias - text.labels[0]
        for (text,) in texts_of(job)
    ]
    loss = torch.cat(errors).square().mean()
    loss.backward()
    assert figures["loss"] == pytest.approx(loss.item(), abs=1e-5)
    runs.assert_decoder_gradients(job, gradients, model)
    np.testing.assert_allclose(gradients["head.kernel"], kernel.grad, atol=1e-5)
    np.testing.assert_allclose(gradients["head.bias"], bias.grad, atol=1e-5)


def assert_logits_equal(folder, mesh="fsdp=1"):
    rng = np.random.default_rng(0)
    around_the_window = [rng.integers(0, 263, length).tolist() for length in (7, 8, 9, 10, 40, 100)]
    scores.assert_logits_equal(
        open_trained(folder), tiny_models.load(folder), around_the_window, mesh
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_equal_transformers(family, tiny):
    assert_logits_equal(tiny(family), "fsdp=3,tp=2")


@pytest.mark.parametrize("family", CLASSIFIERS)
def test_scores_of_several_outputs_equal_transformers(family, tiny):
    folder = tiny(family, "sequence", num_labels=3)
    scores.assert_close(scores.ours(open_trained(folder)), scores.theirs(tiny_models.load(folder)))


@pytest.mark.parametrize(
    ("family", "task"),
    [
        (f, task)
        for f in FAMILIES
        for task in tiny_models.AUTO_CLASSES
        if tiny_models.has_class(f, task)
    ],
)
def test_import_export_and_reload_change_nothing(family, task, tiny, tmp_path):
    source = tiny(family, task, **{} if task == "causal" else {"num_labels": 3})
    export(first := open_trained(source), tmp_path)
    torch.testing.assert_close(*map(folders.tensors_of, (tmp_path, source)), rtol=0, atol=0)
    ids = torch.tensor(scores.IDS[1:2])
    assert torch.equal(*(tiny_models.load(folder)(ids).logits for folder in (tmp_path, source)))
    second = open_trained(tmp_path)
    assert (second.model.spec, second.account.outputs) == (first.model.spec, first.account.outputs)
    np.testing.assert_equal(scores.weights(second), scores.weights(first))


ORIGINAL = {"original_max_position_embeddings": 128}
SETTINGS = {
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "llama3": (
        "llama",
        {
            "rope_theta": 5e5,
            "rope_scaling": ORIGINAL
            | {
                "rope_type": "llama3",
                "factor": 4.0,
                "low_freq_factor": 0.5,
                "high_freq_factor": 4.0,
            },
        },
    ),
    "yarn": ("llama", {"rope_scaling": ORIGINAL | {"rope_type": "yarn", "factor": 4.0}}),
    "yarn, tuned": (
        "gpt_neox",
        {
            "rope_scaling": ORIGINAL
            | {"rope_type": "yarn", "factor": 4.0, "beta_fast": 8.0, "truncate": False}
            | {"mscale": 2.0, "mscale_all_dim": 0.5}
        },
    ),
    "dynamic": ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}),
    "longrope": (
        "llama",
        {
            "rope_scaling": ORIGINAL
            | {"rope_type": "longrope", "short_factor": [1, 1.5, 2, 3], "long_factor": [4] * 4}
        },
    ),
    "a head_dim for RoPE alone": ("gpt_neox", {"head_dim": 4}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
    "no window": ("mistral", {"sliding_window": None}),
    "window disabled": ("qwen2", {"use_sliding_window": False, "layer_types": None}),
    "serial residual": ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False}),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_settings_that_change_the_maths(name, tiny):
    family, config = SETTINGS[name]
    assert_logits_equal(tiny(family, **config))


@pytest.mark.parametrize(("name", "limit"), [("dynamic", 512), ("longrope", 128)])
def test_length_dependent_rope_is_refused_by_name_past_its_context(name, limit, tiny, tmp_path):
    records = [{"text": "a" * limit, "label": 1}]
    config = runs.config(
        tiny("llama", **SETTINGS[name][1]), records, tmp_path, {"data.max_length": 999}
    )
    with pytest.raises(jaxrm.UserError, match=f"stops at {limit}: beyond that, {name} RoPE"):
        jaxrm.train(config)
