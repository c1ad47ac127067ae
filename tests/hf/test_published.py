"""Tiny models in the layouts of published reward models, against what their model cards compute."""

import itertools
import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import jaxrm
from jaxrm.hf.writing.export import export
from jaxrm.json_files import read_json, write_json
from jaxrm.loading.opening import open_trained
from tests import runs, tiny_models
from tests.hf import scores

PROBLEM, STEPS = "Sum 2 and 3.", ["It is 2+3.", "So 5.", "Done"]
OPENRLHF = {"value_head_prefix": "critic", "normalize_reward": False, "mean": 0.7, "std": 2.5}
LAYOUTS = {
    "qwen_rm": ("Qwen2ForRewardModel", "score", {}),
    "qwen_prm": ("Qwen2ForProcessRewardModel", "score", {}),
    "skywork": ("Qwen2ForPrmModel", "v_head.summary", {}),
    "skywork_as_rm": ("Qwen2ForRewardModel", "v_head.summary", {}),
    "openrlhf": ("RewardModel", "critic", OPENRLHF),
    "openrlhf_old": ("LLMForSequenceRegression", "value_head", {}),
}


def save_tokenizer(folder):
    """As in Qwen's, a full stop and a line break are one token, and no BOS is added."""
    vocab = tiny_models.byte_tokenizer().get_vocab()
    tokenizer = transformers.Qwen2Tokenizer(
        vocab=vocab | {".Ċ": len(vocab)},
        merges=[(".", "Ċ")],
        **{"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>"},
        extra_special_tokens=["<extra_0>"],
        chat_template=tiny_models.CHAT_TEMPLATE,
    )
    tokenizer.save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture
def published(tiny, tmp_path):
    """Makes the folder, its tokenizer, and a function from ids to each token's outputs."""

    def make(layout, **changes):
        name, prefix, extra = LAYOUTS[layout]
        folder = shutil.copytree(tiny("qwen2", tie_word_embeddings=False), tmp_path / layout)
        backbone = tiny_models.load(folder).model
        torch.manual_seed(1)
        width, linear = backbone.config.hidden_size, torch.nn.Linear
        head = linear(width, 1, bias=prefix == "v_head.summary")
        if prefix == "score":
            last = linear(width, 1 + (layout == "qwen_prm"))
            head = torch.nn.Sequential(linear(width, width), torch.nn.ReLU(), last)
        tensors = backbone.state_dict(prefix="model.") | head.state_dict(prefix=f"{prefix}.")
        safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        config = read_json(folder / "config.json")
        config = {k: v for k, v in config.items() if k not in ("id2label", "label2id")}
        config |= {"architectures": [name], "auto_map": {"AutoModel": f"modeling_own.{name}"}}
        write_json(folder / "config.json", config | extra | changes)
        (folder / "modeling_own.py").write_text("raise SystemExit('Remote code was run.')")

        @torch.no_grad()
        def outputs(ids):
            return head(backbone(torch.tensor([ids])).last_hidden_state[0])

        return folder, save_tokenizer(folder), outputs

    return make


def chat_ids(tokenizer, reply):
    turns = [{"role": "user", "content": PROBLEM}, {"role": "assistant", "content": reply}]
    return tokenizer.encode(tokenizer.apply_chat_template(turns, tokenize=False))


def assert_scored(folder, record, ids, key, expected):
    """By the model as it was published, and by its export."""
    export(open_trained(folder), folder.with_name("export"))
    for model in (folder, folder.with_name("export")):
        scorer = jaxrm.Scorer(model, mesh="fsdp=1", cpu_devices=1, max_length=128)
        (line,) = scorer.score([{"prompt": PROBLEM} | record], ids=True)
        assert line["input_ids"] == ids
        np.testing.assert_allclose(line[key], expected, atol=1e-5)


def test_qwens_reward_model_scores_the_end_of_a_chat(published):
    folder, tokenizer, outputs = published("qwen_rm")
    ids = chat_ids(tokenizer, "It is 5.")
    assert_scored(folder, {"response": "It is 5."}, ids, "score", outputs(ids)[-1, 0])


@pytest.mark.parametrize(
    "record",
    [{"steps": STEPS}, {"response": "\n\n".join(STEPS)}, {"response": "<extra_0>".join(STEPS)}],
)
def test_qwens_process_model_rates_each_step_token(published, record):
    folder, tokenizer, outputs = published("qwen_prm")
    ids = chat_ids(tokenizer, "".join(f"{step}<extra_0>" for step in STEPS))
    at_steps = torch.tensor(ids) == tokenizer.convert_tokens_to_ids("<extra_0>")
    assert_scored(folder, record, ids, "step_scores", outputs(ids).softmax(-1)[at_steps, 1])


@pytest.mark.parametrize(
    ("layout", "steps", "record"),
    [
        ("skywork", STEPS, {"steps": STEPS}),
        ("skywork_as_rm", ["One.", "", "Two."], {"steps": ["One.", "", "Two."]}),
        ("skywork", ["One.", "", "Two.", ""], {"response": "One.\n\nTwo.\n"}),
    ],
)
def test_skyworks_process_model_rates_each_line(published, layout, steps, record):
    folder, tokenizer, outputs = published(layout)
    pieces = [tokenizer.encode(f"<s>{PROBLEM}\n")]
    pieces += [tokenizer.encode(step) + tokenizer.encode("\n") for step in steps]
    ids, ends = [*itertools.chain(*pieces)], np.cumsum([len(piece) for piece in pieces])[1:] - 1
    assert ids != tokenizer.encode(tokenizer.decode(ids)), "one piece would do"
    assert_scored(folder, record, ids, "step_scores", outputs(ids).sigmoid()[ends, 0])


@pytest.mark.parametrize(
    ("layout", "mean", "std"), [("openrlhf", 0.7, 2.5), ("openrlhf_old", 0, 1)]
)
def test_openrlhfs_reward_is_normalized_once(published, layout, mean, std):
    folder, tokenizer, outputs = published(layout)
    ids = tokenizer.encode(f"{PROBLEM} 5 </s>")
    expected = (outputs(ids)[-1, 0] - mean) / std
    assert_scored(folder, {"response": " 5\n"}, ids, "score", expected)
    stock = tiny_models.load(folder.with_name("export"))
    np.testing.assert_allclose(scores.theirs(stock, [ids]), expected, atol=1e-5)
    assert not OPENRLHF.keys() & stock.config.to_dict().keys()


def test_openrlhfs_reward_is_read_at_the_eos_of_a_chat(published):
    """Its data set strips the line break that the template writes after that."""
    folder, tokenizer, outputs = published("openrlhf_old")
    *ids, line_break = chat_ids(tokenizer, "5")
    assert [ids[-1], line_break] == tokenizer.encode("</s>\n")
    turns = [{"role": "user", "content": PROBLEM}, {"role": "assistant", "content": "5"}]
    expected = outputs(ids)[-1, 0]
    assert_scored(folder, {"prompt": turns[:1], "response": turns[1:]}, ids, "score", expected)
    card = scores.run_card(folder.with_name("export"))
    np.testing.assert_allclose(card["score"]([turns, "A longer text " * 9])[0], expected, atol=1e-5)

    scorer = jaxrm.Scorer(folder, mesh="fsdp=1", cpu_devices=1, max_length=128)
    whole, cut = scorer.score([{"messages": turns * 2}, "long " * 50], turns=True, ids=True)
    np.testing.assert_allclose(whole["turn_scores"], [expected, whole["score"]], atol=1e-5)
    assert cut["input_ids"][-1] == tokenizer.eos_token_id


def test_both_layers_train_and_the_card_loads_them(published, tmp_path):
    folder = published("qwen_prm")[0]
    records = [{"prompt": PROBLEM, "completions": STEPS, "labels": [True, False, True]}] * 4
    changes = {"objective.name": "process", "model.tune": "lora", "train.max_steps": 2}
    jaxrm.train(runs.config(folder, records, tmp_path / "run", changes))
    done = tmp_path / "run/export"
    lines = (jaxrm.Scorer(f, cpu_devices=1).score(records[:1], ids=True) for f in (folder, done))
    assert len({tuple(line["input_ids"]) for (line,) in lines}) == 1
    assert read_json(done / "config.json")["architectures"] == ["Qwen2ForProcessRewardModel"]
    old, new = (safetensors.torch.load_file(f / "model.safetensors") for f in (folder, done))
    assert old.keys() == new.keys()
    for name in ("score.0.weight", "score.2.weight"):
        assert 0 < (new[name] - old[name]).abs().max() < 0.1
    scores.assert_card_scores_equal(done, open_trained(tmp_path / "run/checkpoints/2"))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architectures": ["LlamaForRewardModelWithGating"]}, "is a LlamaForRewardModelWithG"),
        ({"architectures": ["Qwen2ForQuestionAnswering"]}, "is a Qwen2ForQuestionAnswering"),
        ({"std": 0}, "std above 0"),
        ({"mean": "0.7"}, "must be numbers"),
        ({"value_head_prefix": "other"}, "critic.weight"),
    ],
)
def test_a_head_that_cannot_be_read_is_named(published, changes, words):
    with pytest.raises(jaxrm.UserError, match=words):
        open_trained(published("openrlhf", **changes)[0])


def test_a_tokenizer_is_written_as_transformers_4_reads_it(published, tiny, tmp_path):
    folder, tokenizer, _ = published("qwen_prm")
    for source in (folder, tiny("llama", "sequence")):
        export(open_trained(source), done := tmp_path / f"{source.name}-export")
        settings = read_json(done / "tokenizer_config.json")
        assert "TokenizersBackend" not in json.dumps(settings)
        assert not isinstance(settings.get("extra_special_tokens"), list)
    again = transformers.AutoTokenizer.from_pretrained(tmp_path / "qwen_prm-export")
    assert "<extra_0>" in again.all_special_tokens
    assert again.encode("a<extra_0>.\n") == tokenizer.encode("a<extra_0>.\n")


@pytest.mark.parametrize(
    ("family", "task", "route", "commands"),
    [
        ("llama", "sequence", "/classify", ["--runner pooling", "--is-embedding"]),
        ("mistral", "sequence", "/classify", ["--runner pooling"]),
        ("llama", "token", "/pooling", ["--runner pooling"]),
        ("gpt2", "token", "jaxrm serve", []),
    ],
)
def test_the_card_serves_in_a_named_type(tiny, tmp_path, family, task, route, commands):
    export(open_trained(tiny(family, task)), tmp_path)
    section = (tmp_path / "README.md").read_text().partition("## In vLLM and SGLang")[2]
    lines = [line for line in section.splitlines() if line.startswith(("vllm ", "python -m"))]
    assert [line.partition("--dtype bfloat16 ")[2] for line in lines] == commands
    assert route in section
