"""The reward functions: in TRL's own `GRPOTrainer`, and called as verl calls them."""

import concurrent.futures
import dataclasses
import functools
import inspect
import json
import pickle
import pkgutil
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import datasets
import numpy as np
import pytest
import trl
from trl.trainer.utils import get_callable_name

import jaxrm
from jaxrm.loading.options import ScoreOptions
from jaxrm.rewards import Reward, compute_score
from tests.inference.references import CHAT, some_texts, stock_scores
from tests.inference.servers import engine_of, metric, serving, wait_until

HERE = {"cpu_devices": 1, "max_length": 256}


@pytest.fixture(scope="module")
def client(stranger):
    with serving(engine_of(stranger), max_texts=4, api_key="sesame") as client:
        client.headers["Authorization"] = "Bearer sesame"
        yield client


@pytest.fixture(params=["in process", "served"])
def source(request, stranger):
    if request.param == "in process":
        return str(stranger), HERE
    return request.getfixturevalue("client").server.url, {"api_key": "sesame"}


def test_grpo_takes_two_steps(source, stranger, tiny, tmp_path):
    """Plain prompts in process, and chats against the server."""
    (model, options), expected = source, []
    prompts = ["one two", "red", "sun", "up"]
    if model.startswith("http"):
        prompts = [[{"role": "user", "content": prompt}] for prompt in prompts]

    def witness(prompts, completions, **_):
        texts = [prompt + reply for prompt, reply in zip(prompts, completions, strict=True)]
        expected.append(stock_scores(stranger, texts))
        return [0.0] * len(texts)

    settings = trl.GRPOConfig(
        output_dir=tmp_path,
        max_steps=2,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=8,
        learning_rate=1e-2,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to="none",
    )
    reward = pickle.loads(pickle.dumps(Reward(model, name="ours", **options)))
    trainer = trl.GRPOTrainer(
        model=str(tiny("llama")),
        reward_funcs=[reward, witness],
        args=settings,
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
    )
    before = trainer.model.get_input_embeddings().weight.detach().clone()
    trainer.train()
    steps = [line for line in trainer.state.log_history if "rewards/ours/mean" in line]
    found = [[line[f"rewards/ours/{key}"] for key in ("mean", "std")] for line in steps]
    assert len(steps) == trainer.state.global_step == 2
    np.testing.assert_allclose(found, [[e.mean(), e.std(ddof=1)] for e in expected], atol=1e-5)
    assert not before.equal(trainer.model.get_input_embeddings().weight)


def test_trl_finds_a_name_for_each_reward():
    rewards = [Reward(model) for model in ("a/export", "b/export", "http://me:pw@127.0.0.1:1")]
    rewards += [Reward("a/export", verdict_prompt=asked) for asked in ("Right?", "Kind?", "Kind?")]
    names = list(map(get_callable_name, rewards))
    assert names[:3] == ["a_export", "b_export", "127.0.0.1_1"]
    assert len(set(names)) == 5 and names[4] == names[5]
    # Users' dashboards depend on these names.
    assert Reward("rm", mesh="auto", as_chat=False).__name__ == "rm_a85d50"
    assert Reward("rm", reduce="min", verdict_tokens=("No", "Yes")).__name__ == "rm_305ef2"


def test_a_reward_takes_documents_and_passes_on_each_option_of_a_scorer():
    keywords = inspect.signature(Reward).parameters.keys()
    options = {field.name: f"its {field.name}" for field in dataclasses.fields(ScoreOptions)}
    del options["pairwise"]  # A reward is for one completion.
    others = {"model", "name", "api_key", "timeout", "reduce", "log_probability"}
    assert keywords - others == options.keys()
    assert [name for name in keywords if f" {name}: " not in Reward.__doc__] == []
    with mock.patch("jaxrm.inference.engine.InferenceEngine") as engine:
        Reward("rm", **options)([], [])
    engine.assert_called_once_with("rm", **options)


def test_the_columns_that_a_template_reads_reach_the_model(stranger, tmp_path):
    model = shutil.copytree(stranger, tmp_path / "model")
    template = model / "chat_template.jinja"
    template.write_text("{{ mood }}{{ tools[0].function.name if tools }}" + template.read_text())
    tools = [{"type": "function", "function": {"name": "clock", "parameters": {}}}]
    columns = {
        "tools": [tools, None, None, None],
        "chat_template_kwargs": [None, {"mood": "calm"}, None, None],
        "system": [None, None, "Be brief.", None],
        "answer": ["7"] * 4,
    }
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    records = [{"prompt": CHAT[:1], "response": CHAT[1:]} | row for row in rows]
    expected = [line["score"] for line in jaxrm.Scorer(model, **HERE).score(records)]
    assert len(set(np.round(expected, 4))) == 4
    with serving(engine_of(model)) as client:
        url = client.server.url
        for reward in (Reward(model, **HERE), Reward(url)):
            found = reward([CHAT[:1]] * 4, [CHAT[1:]] * 4, trainer_state=object(), **columns)
            np.testing.assert_allclose(found, expected, atol=1e-5)
        info = {"question": "Hi", "tools": np.array(tools)}
        found = compute_score("", "Hello", "7", info, model=url)
        assert found == pytest.approx(expected[0], abs=1e-5)
    with pytest.raises(jaxrm.UserError, match="one item for each completion"):
        reward(["a", "b"], ["c", "d"], tools=tools)


def test_verl_calls_from_many_threads(source, stranger):
    (model, options), replies = source, some_texts(12)
    call = functools.partial(
        compute_score, data_source="gsm8k", ground_truth="7", model=model, options=options
    )
    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        found = threads.map(lambda r: call(solution_str=r, extra_info={"question": "Hi"}), replies)
    chats = [[CHAT[0], {"role": "assistant", "content": reply}] for reply in replies]
    np.testing.assert_allclose(list(found), stock_scores(stranger, chats), atol=1e-5)

    asked = {"question": "Hi", "turns": np.array(CHAT[:1])}
    found = [call(solution_str="Hello", extra_info=asked, prompt_key="turns")]
    found += [call(solution_str=" you", extra_info=asked, chat=False)]
    np.testing.assert_allclose(found, stock_scores(stranger, [CHAT, "Hi you"]), atol=1e-5)
    with pytest.raises(jaxrm.UserError, match=r"no 'question'.* It has: index"):
        call(solution_str="Hello", extra_info={"index": 0})


def test_a_busy_server_is_asked_again(client, stranger, monkeypatch):
    admission = client.server.service._admission
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        with monkeypatch.context() as patch:
            patch.setattr(admission, "_config", dataclasses.replace(admission._config, max_queue=1))
            with admission.admit():
                asked = thread.submit(Reward(client.server.url, api_key="sesame"), ["a"], ["b"])
                wait_until(lambda: metric(client, "jaxrm_requests_total", status="429") >= 2)
        np.testing.assert_allclose(asked.result(), stock_scores(stranger, ["ab"]), atol=1e-5)


def test_a_failure_is_an_error_and_never_a_reward(client):
    with pytest.raises(jaxrm.UserError, match=r"401.*Bearer"):
        Reward(client.server.url)(["a"], ["b"])
    with pytest.raises(jaxrm.UserError, match="413"):
        Reward(client.server.url, api_key="sesame")(["a" * 5_000_000], ["b"])
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(jaxrm.RunError, match="no reward in"):
            Reward(f"http://127.0.0.1:{deaf.getsockname()[1]}", timeout=0.2)(["a"], ["b"])


BARE_CLIENT = """
import json, sys
root, url, folder = sys.argv[1:]
sys.path.append(root)
from jaxrm import UserError
from jaxrm.rewards import Reward, compute_score

(plain,) = Reward(url, api_key="sesame")(["Hi"], [" you"])
chat = compute_score("", "Hello", "", {"question": "Hi"}, model=url, options={"api_key": "sesame"})
try:
    Reward(folder)(["Hi"], [" you"])
except UserError as error:
    print(json.dumps([[plain, chat], str(error)]))
"""


def test_the_client_needs_only_the_standard_library(client, stranger):
    """`-I -S` hides every installed package."""
    root = Path(jaxrm.__file__).parents[1]
    command = [sys.executable, "-I", "-S", "-c", BARE_CLIENT, root, client.server.url, stranger]
    scores, refusal = json.loads(subprocess.check_output(command))
    np.testing.assert_allclose(scores, stock_scores(stranger, ["Hi you", CHAT]), atol=1e-5)
    assert f"{stranger} is no URL" in refusal and "with its dependencies" in refusal


def test_each_public_name_loads_and_no_submodule_can_hide_it():
    """Python sets an imported submodule as an attribute, which would win over the lazy name."""
    assert {module.name for module in pkgutil.iter_modules(jaxrm.__path__)}.isdisjoint(dir(jaxrm))
    assert "Scorer" in dir(jaxrm) and all(callable(getattr(jaxrm, name)) for name in dir(jaxrm))
    assert not hasattr(jaxrm, "Nothing")
