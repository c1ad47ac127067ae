"""The commands of docs/search.md as they are typed, with a small policy that thinks."""

import importlib.util
import json
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

import jaxrm
from jaxrm.planning import sizes
from tests import runs, tiny_models
from tests.hf.scores import run_card
from tests.manual import pages

PAGE = Path(__file__).parents[2] / "docs/search.md"
POLICY, QUESTION = "Qwen/Qwen3-0.6B", "What is 6 times 7?"
RIGHT = "<think>\nSix sevens.\n\nThat makes 42.\n</think>\n\nIt is \\boxed{42}."
WRONG = "<think>\nSix sevens.\n\nNot \\boxed{42} but 48.\n</think>\n\nIt is \\boxed{48}."
FLAGS = {
    "label": "--max-new-tokens 48 --batch-size 16 --rollouts 16",
    "search": "--max-new-tokens 48 --batch-size 16",
    "train": "--train.epochs 20 --optim.lr 3e-3 --train.micro_batch_tokens 256",
}


def qwen_tokenizer():
    """With Qwen3's template, and its way to split words, by which `.\\n\\n` is one token."""
    core = Tokenizer(models.BPE())
    bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated")
    core.pre_tokenizer, core.decoder = (
        pre_tokenizers.Sequence([words, bytes_]),
        decoders.ByteLevel(),
    )
    trainer = trainers.BpeTrainer(
        show_progress=False,
        initial_alphabet=bytes_.alphabet(),
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
    )
    core.train_from_iterator([QUESTION, RIGHT, WRONG, "user\nassistant"], trainer)
    core.add_tokens(["<think>", "</think>"])
    template = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates/qwen3.jinja"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=template.read_text(),
    )


def ids_of(tokenizer, reply):
    """As the policy writes it: the generation prompt, and then its own text."""
    asked = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
    return tokenizer.encode(prompt + reply)


def save_policy(tokenizer):
    """It knows the two replies by heart, and gives each half of the time."""
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": len(tokenizer)}
    model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**shape, eos_token_id=0))
    rows = [ids_of(tokenizer, reply + "<|im_end|>") for reply in (RIGHT, WRONG)]
    ids = tokenizer.pad({"input_ids": rows}, return_tensors="pt").input_ids
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, betas=(0.9, 0.9))
    for _ in range(150):
        model(ids, labels=ids.masked_fill(ids == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(POLICY)
    tokenizer.save_pretrained(POLICY)


def lines_of(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.slow
def test_label_train_search_and_improve(tmp_path, monkeypatch, capsys):
    def run(call):
        _, *argv = call
        argv += [*FLAGS.get(argv[0], "").split(), "--cpu-devices", "1"]
        status, out, err = runs.command(capsys, *argv)
        assert status == 0, err
        return out

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sizes, "CPU_TOKENS", 256)
    save_policy(tokenizer := qwen_tokenizer())
    label, train, search = pages.calls(pages.block_with(PAGE, "--method rollouts").text)

    run(label)
    labelled = {line["outcome"]: line for line in lines_of(Path("steps.jsonl").read_text())}
    for outcome, reply in ((True, RIGHT), (False, WRONG)):
        assert "\n".join(labelled[outcome]["completions"]) == reply
        undecided, decided = labelled[outcome]["labels"][:2], labelled[outcome]["labels"][2:]
        assert all(0 < share < 1 for share in undecided) and decided == [outcome] * 3

    run(train)
    picks = lines_of(run(search))
    assert "<svg" in Path("search.html").read_text()
    assert [(pick["response"], pick["correct"]) for pick in picks[2:]] == [(RIGHT, True)] * 2
    start, verifier = len(ids_of(tokenizer, "")), tiny_models.load("runs/prm/export")

    def least_score(reply):
        ids = ids_of(tokenizer, reply + "\n")
        ends = [n for n in range(start, len(ids)) if "\n" in tokenizer.decode(ids[n])]
        return verifier(torch.tensor([ids])).logits[0, ends].sigmoid().min().item()

    assert picks[-1]["score"] == pytest.approx(least_score(RIGHT), abs=1e-4)
    steps = labelled[True]["completions"]
    rendered = tokenizer.decode(ids_of(tokenizer, RIGHT + "<|im_end|>\n"))
    records = [{"question": QUESTION, "steps": steps}, {"text": rendered}]
    in_steps, in_one = jaxrm.Scorer("runs/prm", cpu_devices=1).score(records)
    asked = [{"role": "user", "content": QUESTION}]
    by_card = run_card(Path("runs/prm/export"))["step_scores"](asked, steps).sigmoid()[:, 0]
    for found in (in_one["step_scores"], by_card.tolist()):
        assert found == pytest.approx(in_steps["step_scores"], abs=1e-4)
    assert least_score(WRONG) < least_score(RIGHT) - 0.1

    only_right, improve, search_again = pages.calls(pages.block_with(PAGE, "--only-right").text)
    run(only_right)
    (kept,) = lines_of(Path("right.jsonl").read_text())
    assert {output["response"] for output in kept["outputs"]} == {RIGHT}
    run(improve)

    def chance_of_the_right_reply(folder):
        ids = torch.tensor([ids_of(tokenizer, RIGHT + "<|im_end|>")])
        chances = tiny_models.load(folder)(ids).logits[0, :-1].softmax(-1)
        return chances.gather(1, ids[0, 1:, None])[start - 1 :].prod().item()

    assert chance_of_the_right_reply(POLICY) < 0.7 < chance_of_the_right_reply("runs/policy/export")
    run(search_again)
    changes = {"objective.name": "causal_lm", "data.as_chat": True}
    job, _, _ = runs.start(runs.config(POLICY, "picks.jsonl", "runs/next", changes))
    ((text,),) = (example.texts for example in job.splits.train)
    assert text.ids.tolist() == ids_of(tokenizer, RIGHT + "<|im_end|>\n")
