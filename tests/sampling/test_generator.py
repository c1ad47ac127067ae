"""`jaxrm.Generator`: many samples, stops, partial turns and the cache."""

import json
import random
import re

import numpy as np
import pytest
import torch

import jaxrm
from jaxrm.inference.engine import InferenceEngine
from jaxrm.sampling.sampler import Order, Prompt, Sampler
from jaxrm.sampling.settings import Sampling
from jaxrm.sampling.stops import MATCHED, Stops, steps_of
from tests import runs, tiny_models

TOKENIZER = tiny_models.byte_tokenizer()
WARM = {"temperature": 1.0, "max_new_tokens": 12}


@pytest.fixture(scope="module")
def generator(tiny):
    return jaxrm.Generator(tiny(), cpu_devices=1)


@torch.no_grad()
def log_probabilities(model, prompt, ids):
    return model(torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)


def test_many_samples_with_top_k_and_log_probabilities(generator, tiny):
    records = [{"prompt": "red cat", "id": "mine"}]
    (line,) = generator.generate(records, n=5, top_k=3, ids=True, logprobs=True, **WARM)
    assert (line["id"], len({str(ids) for ids in line["ids"]})) == ("mine", 5)
    model, ranks = tiny_models.load(tiny()), set()
    for text, ids, ours in zip(line["texts"], line["ids"], line["logprobs"], strict=True):
        theirs = log_probabilities(model, TOKENIZER.encode("red cat"), ids)
        drawn = theirs[range(len(ids)), ids]
        np.testing.assert_allclose(ours, drawn, atol=1e-4)
        ranks |= set((theirs > drawn[:, None]).sum(-1).tolist())
        assert text == TOKENIZER.decode([i for i in ids if i != 2])
    assert ranks == {0, 1, 2}


def test_draws_depend_on_neither_n_nor_the_batch_nor_the_mesh(generator, tiny):
    prompts, options = ["a", "red cat", "a"], WARM | {"ids": True}
    five = [line["ids"] for line in generator.generate(prompts, n=5, **options)]
    assert five[0] != five[2]
    assert [line["ids"] for line in generator.generate(prompts, **options)] == [x[0] for x in five]
    split = jaxrm.Generator(tiny(), mesh="dp=2,tp=2", cpu_devices=4)
    found = split.generate(prompts, n=3, batch_size=4, **options)
    assert [line["ids"] for line in found] == [x[:3] for x in five]


def test_a_single_samples_draws_are_those_of_the_first_release(generator):
    lines = generator.generate(["a", "red cat"], temperature=2, max_new_tokens=6, seed=3, ids=True)
    assert [line["ids"] for line in lines] == [
        [199, 224, 190, 0, 255, 146],
        [189, 87, 10, 46, 204, 72],
    ]


def test_a_sample_ends_before_its_first_stop(speller, capsys):
    def line(*flags):
        options = ["--temperature", 1, "--n", 8, "--max-new-tokens", 9, "--cpu-devices", 1]
        return json.loads(
            runs.command(capsys, "generate", speller, "--prompt", "a", *options, *flags)[1]
        )

    whole, cut = line(), line("--stop", "ab", "--stop", "e")
    assert cut["texts"] == [re.split("ab|e", text)[0] for text in whole["texts"]] != whole["texts"]
    assert cut["stopped"] == [len(text) < 9 for text in cut["texts"]]


def test_a_partial_turn_is_continued_as_transformers_does(generator, tiny, caplog):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well, "}]
    prompt = TOKENIZER.apply_chat_template(chat, continue_final_message=True)["input_ids"]
    options = WARM | {"ids": True, "logprobs": True}
    own, other = generator.generate(
        [{"messages": chat, "continue_final_message": True}, {"messages": chat}], **options
    )
    for line in (own, other):
        theirs = log_probabilities(tiny_models.load(tiny()), prompt, ids := line["ids"])
        is_same = np.allclose(line["logprobs"], theirs[range(len(ids)), ids], atol=1e-4)
        assert is_same == (line is own)
    assert "--continue-final-message" in caplog.text
    (flagged,) = generator.generate([{"messages": chat}], continue_final_message=True, **options)
    assert flagged["ids"] == own["ids"]


@pytest.mark.parametrize(
    ("family", "mesh"), [("mistral", "dp=2,tp=2"), ("qwen3_5_text", "dp=1"), ("gpt2", "dp=1")]
)
def test_a_kept_step_is_continued_without_computing_it_again(family, mesh, tiny):
    sampler = Sampler(InferenceEngine(tiny(family), **runs.on_mesh(mesh)), end_ids=())
    model, sampling = tiny_models.load(tiny(family)), Sampling(temperature=1, max_new_tokens=5)
    prompts = [list(range(10, 50)), list(range(60, 90))]
    for step in range(3):
        orders = [Order(Prompt(np.int32(p)), n, 3, 5, step) for n, p in enumerate(prompts)]
        drawn = sampler.sample(orders, sampling, logprobs=True, keep=True)
        for prompt, samples in zip(prompts, drawn, strict=True):
            for ids, ours in samples:
                theirs = log_probabilities(model, prompt, ids)[range(5), ids]
                np.testing.assert_allclose(ours, theirs, atol=1e-4)
            prompt += samples[step].ids
        assert (sampler.prefilled, sampler.fed) == (39 + 29, 2 * (step + 1))


def test_the_device_foresees_where_the_text_is_cut():
    rng, tokens = random.Random(0), ["a", "b", "ab", "\n", "\n\n", " ", "b\n", "\na", "bab"]
    for _ in range(300):
        texts = tuple(rng.sample(["aa", "bab", "a\nb", "abba"], rng.randint(0, 2)))
        stops = Stops(texts, rng.choice(["\n", "\n\n"]))
        table, state, text = stops.automaton(tokens), 0, ""
        for token in rng.choices(range(len(tokens)), k=12):
            state, text = table[state, token], text + tokens[token]
            assert (state == MATCHED) == bool(stops.cut(text)), (stops, text)
            if state == MATCHED:
                break


def test_blank_lines_are_no_steps():
    assert steps_of("\na\n\nb\n\n", "\n") == ["\na\n", "\nb\n\n"]
