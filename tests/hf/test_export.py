"""Exports in stock `transformers`, through the program in their model card."""

import json
import shutil

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

import jaxrm
from jaxrm.config.inputs import load_data
from jaxrm.hf.writing import shards
from jaxrm.hf.writing.export import export, export_bytes
from jaxrm.json_files import read_json, write_json
from jaxrm.loading.opening import open_trained
from jaxrm.parallel import placement
from jaxrm.storage import files
from tests import runs, tiny_models
from tests.hf import folders, scores

VALUE = {"model.head": "vocabulary", "model.head_bias": True, "data.terminator": "none"}
HEADS = {
    "reward": ("llama", {}, "LlamaForSequenceClassification"),
    "value": ("mistral", VALUE, "MistralForTokenClassification"),
    "value, tied": ("gpt_neo", VALUE, "GPTNeoForTokenClassification"),
    "verifier": ("gpt_neox", {"model.head": "verifier"}, "GPTNeoXForTokenClassification"),
    "frozen bottom, wrapped texts": (
        "gpt2",
        {"model.freeze_layers": 1, "data.prefix": "```'\n", "data.terminator": '"""</s>'},
        "GPT2ForSequenceClassification",
    ),
}


@pytest.mark.parametrize("head", HEADS)
def test_stock_transformers_scores_a_padded_batch_as_we_do(head, tiny, tmp_path):
    """The tokenizer pads with EOS, in which most of these texts end."""
    family, changes, architecture = HEADS[head]
    trained = scores.as_if_trained(tiny(family), changes)
    export(trained, tmp_path)
    card = scores.assert_card_scores_equal(tmp_path, trained)
    assert type(card["model"]) is type(tiny_models.load(tmp_path))
    assert type(card["model"]).__name__ == architecture
    assert sum(t.nbytes for t in folders.tensors_of(tmp_path).values()) <= export_bytes(
        trained.definition
    )


@pytest.mark.parametrize("weights", [None, "helpful=1,long=-0.2"])
def test_attributes_from_a_reward_model_are_normalized_for_stock_transformers(
    weights, tiny, tmp_path, capsys
):
    changes = {"objective.name": "regression", "model.tune": "lora"}
    trained = scores.as_if_trained(tiny("llama", "sequence"), changes, ("helpful", "long"))
    export(trained, tmp_path / "raw")
    raw = scores.assert_card_scores_equal(tmp_path / "raw", trained)["score"](scores.TEXTS).numpy()
    raw = raw @ [[1], [-0.2]] if weights else raw

    file = runs.write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in scores.TEXTS])
    flags = ["--normalize", file, "--cpu-devices=1", "--output", tmp_path / "normal"]
    flags += ["--weights", weights, "--format=merged"] if weights else []
    assert runs.command(capsys, "export", tmp_path / "raw", *flags)[0] == 0
    again = open_trained(tmp_path / "normal")
    card = scores.assert_card_scores_equal(tmp_path / "normal", again, atol=1e-4)
    np.testing.assert_allclose(card["score"](scores.TEXTS), (raw - raw.mean(0)) / raw.std(0), 1e-3)
    assert (again.task, again.score_spec.read_at) == ("token", "end")


CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def template_in_config(folder):
    (folder / "chat_template.jinja").unlink()
    changes = {"chat_template": tiny_models.CHAT_TEMPLATE}
    folders.change_json(folder / "tokenizer_config.json", changes)


TEMPLATES = {
    "in its own file": (lambda folder: None, "<s>[user] Hi</s>\n[assistant] Hello</s>\n"),
    "in the config": (template_in_config, "<s>[user] Hi</s>\n[assistant] Hello</s>\n"),
    "missing": (
        lambda folder: (folder / "chat_template.jinja").unlink(),
        "<s>User: Hi\n\nAssistant: Hello</s>",
    ),
}


@pytest.mark.parametrize("template", TEMPLATES)
def test_training_scoring_and_the_card_give_the_same_ids(template, tiny, tmp_path):
    """RLHFlow/RLHF-Reward-Modeling#16 and thinking-machines-lab/tinker-cookbook#582."""
    change, rendered = TEMPLATES[template]
    change(base := folders.changed(tiny("llama"), tmp_path / "base"))
    export(scores.as_if_trained(base), folder := tmp_path / "export")
    card, scorer = scores.run_card(folder), jaxrm.Scorer(folder, cpu_devices=1)
    assert card["tokenizer"].decode(card["encode"](CHAT)) == rendered
    for field, text in (("text", "Hi"), ("text", "Hi</s>"), ("messages", CHAT)):
        records = [{field: text, "label": 1}]
        (trained,) = load_data(runs.config(base, records, tmp_path))[1].train[0].texts
        (scored,) = scorer._engine.read(records, scoring=True)[0].texts
        assert trained.ids.tolist() == scored.ids.tolist() == card["encode"](text)


def base_with(tiny, folder, vocab=263, added=(), **roles):
    folders.changed(tiny("llama", vocab_size=vocab), folder)
    tokenizer = tiny_models.byte_tokenizer()
    tokenizer.add_special_tokens(roles | {"extra_special_tokens": list(added)})
    tokenizer.save_pretrained(folder)
    return folder


def test_a_tokenizer_with_a_safe_pad_is_copied_byte_for_byte(tiny, tmp_path):
    base = base_with(tiny, tmp_path / "base", pad_token="[PAD]")
    export(scores.as_if_trained(base), tmp_path / "export")
    for name in ("tokenizer.json", "chat_template.jinja"):
        assert (tmp_path / "export" / name).read_bytes() == (base / name).read_bytes()
    saved, written = (read_json(f / "tokenizer_config.json") for f in (base, tmp_path / "export"))
    assert written["pad_token"] == saved["pad_token"]


def test_a_pad_that_only_the_class_supplies_is_written_down(tiny, tmp_path):
    """As pythia's is. In `transformers` 4 that class has no pad of its own."""
    base = base_with(tiny, tmp_path / "base", added=["<|padding|>"])
    saved = read_json(base / "tokenizer_config.json")
    saved.pop("pad_token", None)
    write_json(base / "tokenizer_config.json", saved | {"tokenizer_class": "GPTNeoXTokenizer"})
    trained = scores.as_if_trained(base)
    assert trained.tokenization.tokenizer.pad_token == "<|padding|>"
    export(trained, tmp_path / "export")
    assert read_json(tmp_path / "export/tokenizer_config.json")["pad_token"] == "<|padding|>"


@pytest.mark.parametrize(
    ("tokenizer", "terminator", "pad", "rows"),
    [
        ({}, "eos", "<s>", 263),
        ({"added": ["<tool>"]}, "eos", "<tool>", 263),
        ({"added": ["<tool>", "<right_pad>"]}, "eos", "<right_pad>", 263),
        ({"pad_token": "[PAD]"}, "[PAD]", "<s>", 263),
        ({}, "<s>", "<|pad|>", 263),
        ({"vocab": 259}, "<s>", "<|pad|>", 260),
    ],
)
def test_the_pad_is_never_a_token_that_is_scored(tokenizer, terminator, pad, rows, tiny, tmp_path):
    base, folder = base_with(tiny, tmp_path / "base", **tokenizer), tmp_path / "export"
    trained = scores.as_if_trained(base, {"data.terminator": terminator})
    export(trained, folder)
    card = scores.assert_card_scores_equal(folder, trained)
    assert (card["tokenizer"].pad_token, card["model"].config.vocab_size) == (pad, rows)
    assert card["model"].config.pad_token_id == card["tokenizer"].pad_token_id
    assert (folder / "tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()


def test_a_language_model_is_exported_whole(tiny, tmp_path):
    trained = scores.as_if_trained(tiny("gpt_neox"), {"objective.name": "causal_lm"}, names=())
    export(trained, tmp_path)
    scores.assert_logits_equal(trained, scores.run_card(tmp_path)["model"])
    assert (tmp_path / "generation_config.json").exists()


def test_a_large_model_is_sharded_in_the_type_asked_for(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(shards, "SHARD_BYTES", 20_000)
    source = tiny("llama", "sequence")
    assert (
        runs.command(capsys, "export", source, "--output", tmp_path, "--dtype", "bfloat16")[0] == 0
    )
    assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) > 2
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    expected = tiny_models.load(source).to(torch.bfloat16).state_dict()
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt_neox", {}),  # Fused, with interleaved rows.
        ("gpt_oss", {}),  # Stacked and transposed experts.
        ("gpt2", {"model.tune": "lora"}),  # Transposed.
        ("phi3", {"model.tune": "lora", "model.quantize": "nf4"}),
    ],
)
def test_small_blocks_give_the_file_that_whole_tensors_give(
    family, changes, tiny, tmp_path, monkeypatch
):
    trained = scores.as_if_trained(tiny(family), changes)
    export(trained, tmp_path / "whole", form="merged")
    monkeypatch.setattr(shards, "BLOCK_VALUES", 100)
    monkeypatch.setattr(placement, "STAGING_BYTES", 0)
    export(trained, tmp_path / "blocks", form="merged")
    found, expected = (load_file(tmp_path / n / "model.safetensors") for n in ("blocks", "whole"))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)


def test_a_table_that_tp_does_not_divide_keeps_its_rows(tiny, tmp_path):
    """huggingface/text-generation-inference#523: 263 rows, and a tokenizer of 259."""
    changes = {"model.head": "vocabulary", "model.head_init": "normal", "optim.schedule_steps": 2}
    config = runs.config(tiny("llama"), runs.values(3)[:1], tmp_path, changes)
    jaxrm.train(config.override(runs.on_mesh("tp=4") | {"train.max_steps": 1}))
    summary = jaxrm.train(config.override(runs.on_mesh("tp=2") | {"train.max_steps": 2}))
    assert summary["resumed_from"] == 1

    model = tiny_models.load(tmp_path / "export")
    assert model.get_input_embeddings().weight.shape == (263, 32)
    trained = open_trained(tmp_path / "checkpoints" / "2")
    scores.assert_close(scores.ours(trained, mesh="tp=4"), scores.theirs(model))


def test_exporting_again_replaces_only_what_an_export_wrote(tiny, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shards, "SHARD_BYTES", 20_000)
        export(open_trained(tiny("llama")), tmp_path)
    (tmp_path / ".git").mkdir()
    (tmp_path / "results.json").write_text("{}")
    export(open_trained(tiny("gpt2", "sequence")), tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {
        *(".git", "results.json", "README.md", "jaxrm.json", "config.json", "model.safetensors"),
        *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    }


def test_a_failed_export_leaves_the_one_before(tiny, tmp_path, monkeypatch, capsys):
    def full_disk(*args, **kwargs):
        raise OSError("No space left on device")

    export(open_trained(tiny("llama")), folder := tmp_path / "export")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr(files, "write_and_start_flush", full_disk)
    status, _, err = runs.command(capsys, "export", tiny("gpt2"), "--output", folder)
    assert status == 2 and "No space left" in err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path != folder} == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "with --output"),
        ("--output mine", "is not an export of jaxrm's"),
        ("--output model", "is read from model"),
        ("--output new --format adapter", "it has no LoRA weights"),
        ("--output new --format state_dict", "--model.head vocabulary"),
        ("--output new --step 3", "--step needs a run folder"),
        ("--output new --base model", "takes no base"),
    ],
)
def test_mistakes_are_named(flags, message, tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    folders.changed(tiny("llama", "sequence"), tmp_path / "model")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").touch()
    before = set(tmp_path.rglob("*"))
    status, out, err = runs.command(capsys, "export", "model", *flags.split())
    assert (status, out) == (2, "") and message in " ".join(err.split())
    assert set(tmp_path.rglob("*")) == before


def test_the_text_model_of_a_multimodal_one_keeps_its_tokenizer(tiny, tmp_path):
    """Qwen3.5's files name Qwen2's tokenizer, which would split a word at its combining marks."""
    base, word = shutil.copytree(tiny("qwen3_5"), tmp_path / "base"), "नमस्ते"
    core, steps = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers
    core.pre_tokenizer = steps.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=262,
        initial_alphabet=steps.ByteLevel.alphabet(),
        special_tokens=["<|endoftext|>"],
    )
    core.train_from_iterator([word] * 5, trainer)
    core.save(str(base / "tokenizer.json"))
    settings = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|endoftext|>"}
    (base / "tokenizer_config.json").write_text(json.dumps(settings))
    export(scores.as_if_trained(base, {}), tmp_path / "export")
    before, after = map(transformers.AutoTokenizer.from_pretrained, (base, tmp_path / "export"))
    assert after(word).input_ids == before(word).input_ids == core.encode(word).ids
