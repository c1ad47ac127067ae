"""`jaxrm.Generator`: many samples, stops, partial turns and the cache."""

import itertools
import json
import random
import re
import shutil

import numpy as np
import pytest
import torch

import jaxrm
from jaxrm.data.forms import steps_of
from jaxrm.data.tokenization.reasoning import REASONING
from jaxrm.data.tokenization.texts import Rendered
from jaxrm.inference.engine import InferenceEngine
from jaxrm.parallel.runtime import Hardware
from jaxrm.sampling import sampler as sampler_module
from jaxrm.sampling.generator import GenerateParams
from jaxrm.sampling.policy import Prompt, Request
from jaxrm.sampling.sampler import Sampler
from jaxrm.sampling.settings import SamplingParams
from jaxrm.sampling.stops import MATCHED, StopAutomaton, Stops
from tests import runs, tiny_models
from tests.data.test_solutions import TEMPLATES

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


def test_a_partial_turn_is_continued_as_transformers_does(generator, tiny):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well, "}]
    prompt = TOKENIZER.apply_chat_template(chat, continue_final_message=True)["input_ids"]
    options = WARM | {"ids": True, "logprobs": True}
    records = [{"messages": chat, "continue_final_message": True}, {"messages": chat}]
    with pytest.raises(jaxrm.UserError, match=r"record 2: .* --continue-final-message false"):
        generator.generate(records, **options)
    own, other = generator.generate(records, continue_final_message=False, **options)
    for line in (own, other):
        theirs = log_probabilities(tiny_models.load(tiny()), prompt, ids := line["ids"])
        is_same = np.allclose(line["logprobs"], theirs[range(len(ids)), ids], atol=1e-4)
        assert is_same == (line is own)
    (flagged,) = generator.generate([{"messages": chat}], continue_final_message=True, **options)
    assert flagged["ids"] == own["ids"]


def test_a_filter_or_several_samples_turn_sampling_on(generator):
    def texts(**options):
        (line,) = generator.generate(["Hi"], max_new_tokens=9, **options)
        return line.get("texts") or [line["text"]]

    assert texts(top_p=0.9) == texts(top_p=0.9, temperature=1) != texts()
    assert [GenerateParams(**own).temperature for own in ({"top_k": 5}, {"n": 2}, {"n": 1})] == [
        1,
        1,
        0,
    ]
    assert texts(n=2, top_p=0.9, temperature=0) == texts() * 2


def test_a_column_that_the_prompt_lacks_is_refused_until_it_is_ignored(generator):
    records = [{"question": "Who?", "context": "The cat did."}]
    with pytest.raises(jaxrm.UserError, match="--columns 'context='"):
        generator.generate(records, **WARM)
    found = generator.generate(records, columns="context=", **WARM)
    assert found == generator.generate([{"question": "Who?"}], **WARM)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "mesh"), [("mistral", "dp=2,tp=2"), ("qwen3_5_text", "dp=1"), ("gpt2", "dp=1")]
)
def test_a_kept_step_is_continued_without_computing_it_again(family, mesh, tiny, monkeypatch):
    monkeypatch.setattr(
        sampler_module, "FIRST_STEP_ROOM", 5 if family == "gpt2" else 3
    )  # 3 runs out.
    sampler = Sampler(InferenceEngine(tiny(family), **runs.on_mesh(mesh)), end_ids=())
    model, sampling = (
        tiny_models.load(tiny(family)),
        SamplingParams(temperature=1, max_new_tokens=5),
    )
    prompts = [list(range(10, 50)), list(range(60, 90))]
    for step in range(3):
        requests = [Request(Prompt(np.int32(p)), n, 3, 5, step) for n, p in enumerate(prompts)]
        drawn = sampler.sample(requests, sampling, logprobs=True, cache_outputs=True)
        for prompt, samples in zip(prompts, drawn, strict=True):
            for ids, ours in samples:
                theirs = log_probabilities(model, prompt, ids)[range(5), ids]
                np.testing.assert_allclose(ours, theirs, atol=1e-4)
            prompt += samples[step].ids
        assert (sampler.prefilled, sampler.fed) == (39 + 29, 2 * (step + 1))


def test_a_sample_gets_more_room_only_if_it_needs_that(tiny, monkeypatch):
    monkeypatch.setattr(sampler_module, "MIN_SAMPLE_ROOM", 2)
    sampler = Sampler(InferenceEngine(tiny(), cpu_devices=1), end_ids=())
    prompt, sampling = list(range(10, 50)), SamplingParams(temperature=1, max_new_tokens=11)
    for limit, rooms in ((3, [3]), (11, [3, 11])):
        request = Request(Prompt(np.int32(prompt)), 0, 1, limit)
        (((ids, ours),),) = sampler.sample([request], sampling, logprobs=True)
        assert [key[-1] for key in sampler._programs if isinstance(key, tuple)] == rooms
        theirs = log_probabilities(tiny_models.load(tiny()), prompt, ids)[range(limit), ids]
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_one_problem_keeps_every_shard_busy_and_draws_the_same(generator, tiny, monkeypatch):
    def beam(sampler):
        sampling, prompts, steps = SamplingParams(temperature=1, max_new_tokens=3), [[5, 6, 7]], []
        for step, samples in enumerate((16, 4)):
            requests = [
                Request(Prompt(np.int32(p)), 0, samples, 3, step + n) for n, p in enumerate(prompts)
            ]
            steps.append(sampler.sample(requests, sampling, cache_outputs=True))
            prompts = [[5, 6, 7, *one.ids] for one in steps[0][0][:4]]
        return [[one.ids for one in drawn] for step in steps for drawn in step]

    expected, loads, prefill = beam(Sampler(generator._policy.engine, ())), [], Sampler._prefill

    def counting(self, batch, width):
        loads.append([sum(len(group.numbers) for group in groups) for groups in batch])
        return prefill(self, batch, width)

    monkeypatch.setattr(Sampler, "_prefill", counting)
    spread = Sampler(InferenceEngine(tiny(), cpu_devices=4), ())
    assert (beam(spread), loads) == (expected, [[4, 4, 4, 4]] * 2)
    assert spread.prefilled == 4 * 2 + 3 * 5  # The prompt on each, and steps that moved.


def test_a_cache_that_would_not_fit_is_made_smaller_or_refused(tiny, monkeypatch, caplog):
    caplog.set_level("INFO")
    generator, options = jaxrm.Generator(tiny(), cpu_devices=1), WARM | {"n": 16, "ids": True}
    with pytest.raises(jaxrm.UserError, match="Lower --max-new-tokens"):
        generator.generate(["a"], max_new_tokens=10**12)
    sampler = generator._policy.sampler
    assert not sampler._programs
    expected = generator.generate(["a"], **options | {"max_new_tokens": 200})
    enough = sampler._bytes_needed(sampler_module._Shape(1, 6), 2, 200) / 0.9
    monkeypatch.setattr(Hardware, "of", lambda mesh: Hardware("cpu", int(enough)))
    assert generator.generate(["a"], **options | {"max_new_tokens": 200}) == expected
    assert "drawn 4 at a time" in caplog.text


def test_sampling_ends_with_the_turn_though_the_config_names_another_eos(tiny, tmp_path):
    shutil.copytree(tiny(), tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 0}')
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(template)
    assert jaxrm.Generator(tmp_path, cpu_devices=1)._policy._end_ids == {0, TOKENIZER.eos_token_id}


def read(stops, pieces, prompt="", response_so_far="", is_token=True):
    finder = stops.finder(
        Request(Rendered(prompt + response_so_far, False), 0, 1, 9, response_so_far=response_so_far)
    )
    any(finder.read(piece, is_token) for piece in pieces)
    return finder.text, finder.end, finder.stop


def test_where_a_sample_ends():
    stops, reply = Stops(("Q:", "</a>")), "Q: hm</think> 4</a> Q:"
    thought = "Q: hm</think> 4</a>"
    assert read(stops, reply) == ("Q:", "stop", "Q:")
    assert read(stops, "<think>" + reply) == ("<think>" + thought, "stop", "</a>")
    assert read(stops, reply, prompt="Hi\n<think>\n") == (thought, "stop", "</a>")
    assert read(stops, reply, response_so_far="<think>So") == (thought, "stop", "</a>")
    assert read(stops, reply, prompt="Use <think> tags.\n")[0] == "Q:"
    assert read(stops, reply, prompt="<think>\n\n</think>\n\n")[0] == "Q:"
    assert read(Stops(("</think>",)), "<think>" + reply)[0] == "<think>Q: hm</think>"
    assert read(Stops(("\nQ:",), "\n"), "Q: x", response_so_far="a\n") == ("Q:", "stop", "\nQ:")
    assert read(Stops(("Q:",), end_of_turn="<e>"), "<think>a<e>b") == ("<think>a", "stop", "")
    steps = Stops(separator="\n")
    assert read(steps, ["\n", "a", ".\n\n", "b"]) == ("\na.\n\n", "step", "")
    assert read(steps, ["a.\n\nb\n"], is_token=False) == ("a.\n\n", "step", "")


@pytest.mark.parametrize("template", ["gptoss", "gemma4", "gemma4_v2", "mistral_medium_3_5"])
def test_a_stop_ends_nothing_inside_a_models_own_marks_of_reasoning(template):
    opening, closing = {
        "gptoss": ("<|channel|>analysis<|message|>", "<|end|><|channel|>final<|message|>"),
        "gemma4": ("<|channel>thought\n", "<channel|>"),
        "mistral_medium_3_5": ("[THINK]", "[/THINK]"),
    }[template.removesuffix("_v2")]
    own = REASONING.of((TEMPLATES / f"{template}.jinja").read_text())
    assert len(own.opens) == 2
    pieces = [opening, "Q:", closing, "4", "Q:"]
    for stops in (Stops(("Q:",)), Stops(("Q:",), reasoning=own)):
        assert read(stops, pieces) == ("".join(pieces), "stop", "Q:")
        for start in ({"response_so_far": opening}, {"prompt": opening}):
            assert read(stops, pieces[1:], **start)[0] == "".join(pieces[1:])
        assert read(stops, pieces[1:], prompt=opening + closing)[0] == "Q:"
    automaton = StopAutomaton(stops, pieces)
    start = automaton.state_ids[stops.start(Request(Rendered("", False), 0, 1, 9))]
    states = itertools.accumulate(range(5), lambda at, t: automaton.table[t, at], initial=start)
    assert [state == MATCHED for state in states] == [False] * 5 + [True]


def test_the_device_foresees_where_the_text_is_cut():
    rng = random.Random(0)
    tokens = [
        "a",
        "b",
        "ab",
        "\n",
        "\n\n",
        " ",
        "b\n",
        "\na",
        "bab",
        "",
        "x",
        "<think>",
        "</think>",
    ]
    for _ in range(40):
        texts = tuple(rng.sample(["aa", "bab", "a\nb", "abba"], rng.randint(0, 2)))
        stops = Stops(texts, rng.choice(["\n", "\n\n"]))
        automaton = StopAutomaton(stops, tokens)
        for response_so_far in ("", "a", "ab", "a\n", "<think>a") * 3:
            request = Request(
                Rendered(response_so_far, False), 0, 1, 12, response_so_far=response_so_far
            )
            state, finder = automaton.state_ids[stops.start(request)], stops.finder(request)
            for token in rng.choices(range(len(tokens)), k=12):
                state = automaton.table[token, state]
                assert (state == MATCHED) == finder.read(tokens[token], True), (stops, finder.text)
                if state == MATCHED:
                    break


def test_blank_lines_are_no_steps():
    assert steps_of("\na\n\nb\n\n", "\n") == ["\na\n", "\nb\n\n"]


def test_several_samples_of_several_prompts_are_drawn_in_bfloat16(generator, tiny):
    prompts, options = ["a b", "hello there", "x", "the y"], {"n": 4, "max_new_tokens": 2}
    narrow = jaxrm.Generator(tiny(), cpu_devices=1, dtype="bfloat16")
    found, expected = (g.generate(prompts, top_k=1, **options) for g in (narrow, generator))
    assert found == expected
