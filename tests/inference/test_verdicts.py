"""A causal LM's yes or no as a score, against the logits that `transformers` gives."""

import numpy as np
import pytest
import torch
import transformers

import jaxrm
from jaxrm.data.chat import messages
from jaxrm.data.forms import Chat, Templated
from jaxrm.data.tokenization.mode import TokenizationMode
from jaxrm.data.tokenization.texts import Tokenization, TokenizationSettings
from jaxrm.rewards import Reward
from tests import runs, tiny_models
from tests.hf import scores
from tests.inference.references import CHAT, stock
from tests.inference.servers import engine_of, post, serving
from tests.inference.test_elsewhere import TEMPLATES

HERE = {"cpu_devices": 1, "max_length": 256}
WORDS, QUESTION = ("n", "y"), "Is it right?"
ASKED = {"role": "user", "content": QUESTION}
VERDICT = {"verdict_tokens": WORDS, "verdict_prompt": QUESTION}


@torch.no_grad()
def verdicts(folder, *texts):
    model, tokenizer = stock(folder)
    no, yes = tokenizer.convert_tokens_to_ids(list(WORDS))

    def verdict(text):
        if isinstance(text, str):
            ids = tokenizer.encode(text)
        else:
            ids = tokenizer.apply_chat_template(text, add_generation_prompt=True, return_dict=False)
        logits = model(torch.tensor([ids])).logits[0, -1]
        return (logits[yes] - logits[no]).item()

    return [verdict(text) for text in texts]


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "granite"])
def test_a_verdict_is_a_difference_of_logits_also_capped_or_scaled(tiny, family):
    scorer, longer = jaxrm.Scorer(tiny(family), **VERDICT, **HERE), CHAT * 2
    lines = scorer.score(["Hi", {"messages": CHAT}, {"messages": longer}])
    expected = verdicts(tiny(family), f"Hi\n{QUESTION} ", [*CHAT, ASKED], [*longer, ASKED])
    scores.assert_close([line["score"] for line in lines], expected)
    (line,) = scorer.score([{"messages": longer}], turns=True)
    scores.assert_close(line["turn_scores"], expected[1:])


def test_without_a_prompt_the_record_is_the_question(tiny):
    scorer = jaxrm.Scorer(tiny(), verdict_tokens=WORDS, as_chat=True, **HERE)
    records = [{"messages": [ASKED]}, QUESTION, f"[user] {QUESTION}</s>\n[assistant] ", "Hi"]
    expected = verdicts(tiny(), *[[ASKED]] * 3, CHAT[:1])
    scores.assert_close([line["score"] for line in scorer.score(records)], expected)


def asking(name, *turns, question=QUESTION, revision=2, form=None, **arguments):
    tokenizer = tiny_models.byte_tokenizer()
    tokenizer.chat_template = (TEMPLATES / f"{name}.jinja").read_text()
    mode, settings = (
        TokenizationMode("score_text", "reply_start", question=question),
        {"revision": revision},
    )
    form = form or Chat(messages(list(turns[:-1])), messages(turns[-1]), arguments=arguments)
    settings = TokenizationSettings(**settings, allow_omissions=revision == 1)
    return Tokenization(tokenizer, settings, mode=mode).render(form).text


@pytest.mark.parametrize(
    ("name", "stored", "new"),
    [
        ("qwen3", "assistant\n", "assistant\n<think>\n\n</think>\n\n"),
        ("qwen3_5_think", "assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n"),
        ("deepseek_r1_distill", "<think>\n", "<think>\n\n</think>\n\n"),
        ("gptoss", "<|start|>assistant", "<|start|>assistant<|channel|>final<|message|>"),
        ("gemma4_v10", "<channel|>", "model\n<|channel>thought\n<channel|>"),
        ("qwen2_5", "assistant\n", "<|im_start|>assistant\n"),
    ],
)
def test_a_verdict_is_read_where_the_answer_starts_or_where_it_was_trained(name, stored, new):
    assert asking(name, *CHAT).endswith(new)
    assert asking(name, *CHAT, enable_thinking=True).endswith(new)
    assert asking(name, *CHAT, revision=1).endswith(stored)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "gemma4_v10"])
def test_the_question_does_not_hide_the_reasoning(name):
    call = {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"at": "it"}}]}
    for reply in (CHAT[1], call):
        asked = asking(name, CHAT[0], reply | {"thinking": "Hmm"})
        before, _, after = asked.partition("Hmm")
        assert CHAT[0]["content"] in before and after.count(QUESTION) == 1
        assert asking(name, CHAT[0], reply).endswith(after[-len(QUESTION) - 60 :])


def test_nor_does_a_users_last_word_or_a_reply_that_names_its_channels():
    assert "Hmm" in asking("qwen3", CHAT[0], CHAT[1] | {"thinking": "Hmm"}, CHAT[0])
    said = "<|channel|>analysis<|message|>Hmm<|end|><|start|>assistant<|channel|>final<|message|>"
    sampled = asking("gptoss", CHAT[0], CHAT[1] | {"content": said + CHAT[1]["content"]})
    assert sampled == asking("gptoss", CHAT[0], CHAT[1] | {"thinking": "Hmm"})


def test_a_prompt_that_ends_inside_the_reply_gets_no_further_turn():
    opened = "<|im_start|>user\nFit?<|im_end|>\n<|im_start|>assistant\n"
    for begun in ("", "<think>\n", "<think>\n\n</think>\n\n"):
        form = Templated("", opened + begun, is_open=True)
        assert asking("qwen3", question="", form=form) == opened + "<think>\n\n</think>\n\n"


def test_each_text_gets_the_words_with_the_spacing_that_a_model_would_write(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **shape)
    config.initializer_range, _ = 0.3, torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(folder := tmp_path / "lm"), tokenizer.save_pretrained(folder)

    @torch.no_grad()
    def expected(text, *words):
        (no,), (yes,) = (tokenizer.encode(word) for word in words)
        logits = model(torch.tensor([tokenizer.encode(text)])).logits[0, -1]
        return (logits[yes] - logits[no]).item()

    chat = tokenizer.apply_chat_template([ASKED], add_generation_prompt=True, tokenize=False)
    texts = ["Right?", "Answer: ", "Right?\n", {"messages": [ASKED]}]
    lines = jaxrm.Scorer(folder, verdict_tokens=("No", "Yes"), **HERE).score(texts)
    spaced = [expected(text, " No", " Yes") for text in ("Right?", "Answer:")]
    bare = [expected(text, "No", "Yes") for text in ("Right?\n", chat)]
    scores.assert_close([line["score"] for line in lines], spaced + bare)
    (line,) = jaxrm.Scorer(folder, verdict_tokens=("0", "1"), **HERE).score(["Right?"])
    assert line["score"] == pytest.approx(expected("Right? ", "0", "1"), abs=1e-5)

    changes = {"objective.name": "binary", "model.verdict_tokens": ("No", "Yes")}
    changes |= {"model.tune": "head", "train.max_steps": 1, "train.batch_size": 1}
    jaxrm.train(runs.config(folder, [{"text": "Right?", "label": 1}], tmp_path / "run", changes))
    assert runs.metrics(tmp_path / "run")[0] == pytest.approx(np.logaddexp(0, -spaced[0]), abs=1e-5)


def test_eval_the_server_and_a_reward_ask_it_and_a_cut_keeps_the_question(tiny):
    (expected,) = verdicts(tiny(), [*CHAT, ASKED])
    scorer = jaxrm.Scorer(tiny(), **VERDICT, **HERE)
    loss = scorer.evaluate([{"messages": CHAT, "label": 1}])["loss"]
    assert loss == pytest.approx(np.logaddexp(0, -expected), abs=1e-5)
    found = Reward(tiny(), **VERDICT, **HERE)([CHAT[:1]], [CHAT[1:]])
    with serving(engine_of(tiny(), **VERDICT)) as client:
        query = "[user] Hi</s>\n[assistant] Hello</s>"
        found += post(client, "/get_reward", {"query": [query]})["rewards"]
    np.testing.assert_allclose(found, [expected] * 2, atol=1e-5)

    long_chat = [CHAT[0], {"role": "assistant", "content": "la " * 200}]
    lines = scorer.score(["la " * 200, {"messages": long_chat}], ids=True)
    plain, chat = (stock(tiny())[1].decode(line["input_ids"]) for line in lines)
    assert plain.endswith(f" {QUESTION} ")
    assert chat.endswith(f"</s>\n[user] {QUESTION}</s>\n[assistant] ")


@pytest.mark.parametrize("head", ["hidden", "vocabulary"])
def test_training_starts_from_the_verdict_and_the_export_remembers_its_prompt(tiny, tmp_path, head):
    records = [{"messages": CHAT, "label": 1}, {"messages": CHAT * 2, "label": 0}]
    changes = {f"model.{name}": value for name, value in VERDICT.items()}
    changes |= {"objective.name": "binary", "model.head": head, "model.tune": "head"}
    changes |= {"train.max_steps": 2, "train.batch_size": 2, "data.max_length": 128}
    jaxrm.train(runs.config(tiny(), records, tmp_path, changes))
    right, wrong = verdicts(tiny(), [*CHAT, ASKED], [*CHAT, *CHAT, ASKED])
    first = np.logaddexp(0, [-right, wrong]).mean()
    assert runs.metrics(tmp_path)[0] == pytest.approx(first, abs=1e-5)

    card = scores.run_card(tmp_path / "export")
    assert type(card["model"]).__name__.endswith("ForSequenceClassification")
    lines = jaxrm.Scorer(tmp_path / "export", cpu_devices=1).score([records[0], "Hi"], ids=True)
    assert [line["input_ids"] for line in lines] == [card["encode"](CHAT), card["encode"]("Hi")]
    assert QUESTION in card["tokenizer"].decode(lines[0]["input_ids"])
    scores.assert_close([line["score"] for line in lines], card["score"]([CHAT, "Hi"]))


def test_a_plain_language_model_is_a_reward_only_on_request(tiny):
    with pytest.raises(jaxrm.UserError, match=r"verdict_tokens.* log_probability=True"):
        Reward(tiny(), **HERE)(["Hi"], [" you"])
    assert Reward(tiny(), log_probability=True, **HERE)(["Hi"], [" you"]) < [0]


@pytest.mark.parametrize(
    ("task", "options", "words"),
    [
        ("causal", {"verdict_tokens": ("n", "Yes")}, r"one token, and is \['Y', 'e', 's'\]"),
        ("causal", {"verdict_tokens": ("y", "y")}, "the same token"),
        ("causal", {"verdict_tokens": "ny"}, "a list of two"),
        ("sequence", {"verdict_prompt": QUESTION}, "has a head"),
        ("sequence", {"temperature": 2}, "is for a judge"),
        ("sequence", VERDICT, "has a head"),
    ],
)
def test_a_verdict_that_cannot_be_read_is_refused(tiny, task, options, words):
    with pytest.raises(jaxrm.UserError, match=words):
        jaxrm.Scorer(tiny("llama", task), cpu_devices=1, **options)
