"""Every way in which a model's weights are stored, and what is refused."""

import json
import shutil

import numpy as np
import pytest
import torch

import jaxrm
from jaxrm.hf.reading import tensors
from jaxrm.hf.reading.folder import ModelFolder
from jaxrm.hf.writing.export import export
from jaxrm.loading.opening import open_trained
from tests import runs, tiny_models
from tests.hf import folders, scores


def without_weights(source, folder):
    return shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))


def sharded_safetensors(model, folder):
    model.save_pretrained(folder, max_shard_size="20KB")
    assert len(list(folder.glob("*.safetensors"))) > 3


def one_pickle(model, folder):
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


def legacy_pickle(model, folder):
    path = folder / "pytorch_model.bin"
    torch.save(model.state_dict(), path, _use_new_zipfile_serialization=False)


def sharded_pickles(model, folder):
    state = model.state_dict()
    files = {name: f"pytorch_model-0000{i % 3 + 1}-of-00003.bin" for i, name in enumerate(state)}
    for file in set(files.values()):
        torch.save({n: t for n, t in state.items() if files[n] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))


def bare_backbone(model, folder):
    model.base_model.save_pretrained(folder)


def assert_same_weights(found, expected, dtype=torch.float32):
    found, expected = (scores.weights(open_trained(folder)) for folder in (found, expected))
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], torch.tensor(array).to(dtype).float(), name)


@pytest.mark.parametrize(
    ("save", "family", "dtype"),
    [
        (sharded_safetensors, "mistral", torch.bfloat16),
        (sharded_safetensors, "gpt_neox", torch.float16),
        (one_pickle, "gpt_neox", torch.float32),
        (legacy_pickle, "gpt2", torch.float16),
        (sharded_pickles, "llama", torch.bfloat16),
        (bare_backbone, "gpt2", torch.float32),
    ],
)
def test_any_storage_gives_the_same_weights(save, family, dtype, tiny, tmp_path):
    folder = without_weights(tiny(family), tmp_path / "model")
    save(tiny_models.load(tiny(family)).to(dtype), folder)
    assert_same_weights(folder, tiny(family), dtype)


@pytest.mark.parametrize(
    ("family", "buffer"),
    [
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"),
        ("gemma4_text", "model.layers.5.self_attn.k_proj.weight"),  # It borrows its keys.
        ("gpt2", "transformer.h.1.attn.bias"),
        ("gpt_neo", "transformer.h.0.attn.attention.masked_bias"),
        ("gpt_neox", "gpt_neox.layers.0.attention.bias"),
    ],
)
def test_the_buffers_of_old_files_are_passed_over(family, buffer, tiny, tmp_path):
    folder = folders.changed(tiny(family), tmp_path / "model", tensors={buffer: torch.ones(4)})
    assert_same_weights(folder, tiny(family))


def test_a_tied_table_may_be_stored_under_its_other_name(tiny, tmp_path):
    embed = "model.embed_tokens.weight"
    moved = {embed: None, "lm_head.weight": folders.tensors_of(tiny("llama"))[embed]}
    assert_same_weights(
        folders.changed(tiny("llama"), tmp_path / "m", tensors=moved), tiny("llama")
    )


UP = "model.layers.1.mlp.up_proj"
MISTAKES = {
    f"lacks the tensor {UP}.weight": ("llama", "causal", {}, {f"{UP}.weight": None}),
    f"holds the tensor {UP}.bias": ("llama", "causal", {}, {f"{UP}.bias": torch.ones(50)}),
    "holds the tensors model.layers.1.": ("llama", "causal", {"num_hidden_layers": 1}, {}),
    "(263, 32), not (300, 32)": ("llama", "causal", {"vocab_size": 300}, {}),
    "lacks the tensor lm_head.weight": ("mistral", "causal", {}, {"lm_head.weight": None}),
    "lm_head.weight differs": ("mistral", "causal", {"tie_word_embeddings": True}, {}),
    "lacks the tensor score.weight": ("llama", "sequence", {}, {"score.weight": None}),
    "score.bias has the shape": ("llama", "sequence", {}, {"score.bias": torch.ones(2)}),
    "not supported. These are: gemma2, gemma3,": (
        *("llama", "causal"),
        *({"model_type": "mamba"}, {}),
    ),
    "quantized with gptq": (
        "llama",
        "causal",
        {"quantization_config": {"quant_method": "gptq"}},
        {},
    ),
    "activation 'mish'": ("llama", "causal", {"hidden_act": "mish"}, {}),
    "scale_attn_by_inverse": ("gpt2", "causal", {"scale_attn_by_inverse_layer_idx": True}, {}),
    "use_bidirectional_attention": ("gemma2", "causal", {"use_bidirectional_attention": True}, {}),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_loading_is_strict(message, tiny, tmp_path):
    family, task, config, changes = MISTAKES[message]
    folder = folders.changed(tiny(family, task), tmp_path / "model", config, changes)
    with pytest.raises(jaxrm.UserError) as error:
        open_trained(folder)
    assert message in str(error.value)


@pytest.mark.parametrize("save", [sharded_safetensors, sharded_pickles])
def test_a_shard_that_is_cut_short_or_missing_is_named(save, tiny, tmp_path):
    folder = without_weights(tiny("llama"), tmp_path / "model")
    save(tiny_models.load(tiny("llama")), folder)
    (shard,) = folder.glob("*00002-of-*")
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(jaxrm.UserError, match=f"Can't read .*{shard.name}"):
        open_trained(folder)
    shard.unlink()
    with pytest.raises(jaxrm.UserError, match=f"lacks {shard.name}"):
        open_trained(folder)


def test_a_pickle_needs_the_torch_extra_and_holds_only_tensors(tiny, tmp_path, monkeypatch):
    folder = without_weights(tiny("llama"), tmp_path / "model")
    torch.save(torch.nn.Linear(2, 2), folder / "pytorch_model.bin")
    with pytest.raises(jaxrm.UserError, match="never unpickles"):
        open_trained(folder)
    monkeypatch.setattr(tensors, "has_torch", lambda: False)
    with pytest.raises(jaxrm.UserError, match="`torch` extra"):
        open_trained(folder)


def test_a_causal_lm_gets_a_new_head_and_a_classifier_keeps_its_own(tiny):
    def first_head(folder, names=("score",)):
        model = scores.as_if_trained(folder, names=names).definition
        return model.initial_readers()["head.kernel"](np.s_[0:1, 0:32])

    classifier = tiny("llama", "sequence")
    assert not first_head(tiny("llama")).any()
    np.testing.assert_array_equal(
        first_head(classifier), folders.tensors_of(classifier)["score.weight"]
    )
    assert not first_head(classifier, ("helpful", "correct")).any()
    with pytest.raises(jaxrm.UserError, match=r"with 2 outputs, but .* need 1"):
        first_head(tiny("llama", "sequence", num_labels=2))


def test_an_id_equal_to_the_table_size_is_refused(tiny, tmp_path):
    """huggingface/transformers#12842"""
    folder = folders.changed(tiny("llama", "sequence", vocab_size=259), tmp_path / "model")
    tokenizer = tiny_models.byte_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(folder)
    records, message = [{"text": "a <new>", "label": 1}], r"id 259, but .* only 259 rows"
    with pytest.raises(jaxrm.UserError, match=message):
        jaxrm.train(runs.config(folder, records, tmp_path / "run"))
    with pytest.raises(jaxrm.UserError, match=message):
        jaxrm.Scorer(folder, cpu_devices=1).score(records)


def test_a_sequence_classifier_keeps_a_bias_that_it_was_saved_with(tiny, tmp_path):
    source = tiny("llama", "sequence")
    folder = folders.changed(source, tmp_path / "m", tensors={"score.bias": torch.tensor([3.0])})
    trained, expected = open_trained(folder), scores.theirs(tiny_models.load(source)) + 3
    scores.assert_close(scores.ours(trained), expected)
    export(trained, tmp_path / "export")
    scores.assert_close(scores.theirs(tiny_models.load(tmp_path / "export")), expected)
    assert open_trained(tmp_path / "export").score_spec == trained.score_spec


def test_mistrals_own_tokenizer_is_passed_over_where_it_is_installed(tiny, tmp_path, monkeypatch):
    from transformers.integrations.mistral import tokenizer as mistral
    from transformers.models.auto import tokenization_auto

    folder = folders.changed(tiny("mistral"), tmp_path / "m")
    expected = ModelFolder(str(folder)).tokenizer.encode("Hello")
    (folder / "tekken.json").write_text("{}")
    monkeypatch.setattr(mistral, "is_mistral_common_available", lambda: True)
    monkeypatch.setitem(
        tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend"
    )
    assert ModelFolder(str(folder)).tokenizer.encode("Hello") == expected
