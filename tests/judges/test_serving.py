"""A judge behind the server: for TypeSafe's SDK, and as the reward of TRL's `GRPOTrainer`."""

import dataclasses

import datasets
import numpy as np
import pytest
import trl
import typesafe_sdk

import jaxrm
from jaxrm.rewards import Reward, compute_score
from tests.inference.references import stock
from tests.inference.servers import engine_of, metric, serving
from tests.judges import references as ref
from tests.judges.references import (
    HERE,
    QUESTIONS,
    RUBRIC,
    STATE,
    WORDINGS,
    assert_close,
    exchange,
    user,
)

UNLABELLED = {name: {k: v for k, v in q.items() if k != "label"} for name, q in QUESTIONS.items()}


@pytest.fixture(scope="module")
def client(tiny, _short_rows):
    with serving(engine_of(tiny()), row_tokens=1024, max_request_bytes=100_000) as client:
        yield client


@pytest.fixture
def sdk(client):
    with typesafe_sdk.TypeSafeClient(api_key="unused", base_url=client.server.url) as sdk:
        yield sdk


def test_the_sdk_gets_the_answers_of_transformers(sdk, tiny):
    questions = {
        "damage": typesafe_sdk.Noul(instructions="Broken?"),
        "team": typesafe_sdk.Choice(**UNLABELLED["team"]),
        "anger": typesafe_sdk.Score(**UNLABELLED["anger"]),
    }
    result = sdk.system_one(state=STATE, questions=questions)
    for name, answer in result.answers.items():
        expected = ref.probabilities(tiny(), [user(STATE)], *WORDINGS[name])
        assert_close(ref.shares(answer.model_dump()), expected)
    alone = [ref.ids_of(stock(tiny())[1], [user(STATE)], text) for text, _ in WORDINGS.values()]
    assert result.usage.input_tokens == ref.distinct_tokens(alone)
    assert result.request_id and [model.name for model in sdk.models.list().models] == [
        result.model
    ]


def test_the_sdk_may_compress_a_body_but_not_past_the_limit(sdk):
    many = {f"question {n}": UNLABELLED["damage"] for n in range(40)}
    result = sdk.system_one(state=STATE, questions=many)
    assert result.raw_http_response.request.headers["content-encoding"] == "zstd"
    assert list(result.nouls) == list(many)
    with pytest.raises(typesafe_sdk.TypeSafeAPIError, match="413 The body is larger"):
        sdk.system_one(state="a" * 200_000, questions=UNLABELLED)


@pytest.mark.parametrize(
    ("state", "questions", "words"),
    [
        ("la " * 100, UNLABELLED, "413 The state and a question have more than 256 tokens"),
        (STATE, {str(n): UNLABELLED["damage"] for n in range(1025)}, "400 .* The limit is 1,024"),
        (STATE, {"q": {"type": "score", "criteria": ["a"] * 11}}, "400 .* from 1 to 10 levels"),
        (STATE, {"q": {"type": "box"}}, "400 .* noul, choice or score"),
    ],
)
def test_the_sdk_is_told_of_a_limit(sdk, state, questions, words):
    with pytest.raises(typesafe_sdk.TypeSafeAPIError, match=words):
        sdk.system_one(state=state, questions=questions)


def test_a_group_pays_for_its_prompt_once(client, tiny):
    prompt, responses = "Tell me about the weather.", ["It rains.", "Go away", "Sunny"]
    before = metric(client, "jaxrm_computed_tokens_total")
    rewards = Reward(client.server.url)([prompt] * 3, responses, Rubrics=[RUBRIC] * 3, id=[1, 2, 3])
    chats = [exchange(prompt, response) for response in responses]
    assert_close(rewards, [ref.reward(tiny(), chat) for chat in chats])
    asked = map(ref.criterion, ref.CRITERIA)
    alone = [ref.ids_of(stock(tiny())[1], chat, text) for text in asked for chat in chats]
    assert metric(client, "jaxrm_computed_tokens_total") - before == ref.distinct_tokens(alone)
    with pytest.raises(jaxrm.UserError, match="Give the record a `rubric`"):
        Reward(client.server.url)([prompt], ["Hi"])


@pytest.mark.slow
def test_a_reward_sends_the_columns_that_the_servers_prompt_names(tiny):
    no, yes = ref.probabilities(tiny(), exchange("Hi", "You"), "Like 42?")
    with serving(engine_of(tiny(), verdict_prompt="Like {ground_truth}?")) as client:
        extra_info = {"question": "Hi", "unread": object()}
        found = compute_score("", "You", 42, extra_info, model=client.server.url)
    assert found == pytest.approx(np.log(yes / no), abs=1e-5)


def test_a_named_column_does_not_replace_the_completion(tiny):
    reward = Reward(tiny(), verdict_prompt="Like {text}?", as_chat=True, **HERE)
    found = reward(["Hi"] * 2, ["You", "Go"], text=["it"] * 2)
    shares = (ref.probabilities(tiny(), exchange("Hi", x), "Like it?") for x in ("You", "Go"))
    assert_close(found, [np.log(yes / no) for no, yes in shares])
    scorer = jaxrm.Scorer(tiny(), verdict_prompt="Like {text}?", **HERE)
    with pytest.raises(jaxrm.UserError, match="also judged, in the place of 'response'"):
        scorer.score([{"prompt": "Hi", "response": "You", "text": "it"}])


def test_a_tuned_lm_never_mixes_log_probabilities_with_rubrics(tiny):
    engine = engine_of(tiny())
    engine.score_spec = dataclasses.replace(engine.score_spec, tokens_known=True)
    refused = pytest.raises(jaxrm.UserError, match="completion 2 has no rubric")
    with serving(engine, row_tokens=1024) as client, refused:
        Reward(client.server.url)(["Hi"] * 2, ["You"] * 2, rubric=[["Is kind"], "[]"])


def test_a_reward_model_says_that_it_passes_over_rubrics(tiny, caplog):
    reward = Reward(tiny("llama", "sequence"), **HERE)
    assert reward(["Hi"], [" you"], rubric=[RUBRIC]) == reward(["Hi"], [" you"])
    assert caplog.text.count("The rubrics are passed over") == 1


@pytest.mark.slow
@pytest.mark.parametrize("is_served", [False, True])
def test_grpo_learns_from_a_rubric_column(client, tiny, tmp_path, is_served):
    expected = []

    def witness(prompts, completions, **_):
        chats = (prompt + reply for prompt, reply in zip(prompts, completions, strict=True))
        expected.append(np.mean([ref.reward(tiny(), chat) for chat in chats]))
        return [0.0] * len(prompts)

    settings = trl.GRPOConfig(
        output_dir=tmp_path,
        max_steps=2,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=8,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to="none",
    )
    rubric = [*RUBRIC[:2], {"criterion": RUBRIC[2], "points": 1}]
    rows = [{"prompt": [user(prompt)], "rubric": rubric} for prompt in ("one two", "red")]
    source, options = (client.server.url, {}) if is_served else (tiny(), HERE)
    trainer = trl.GRPOTrainer(
        model=str(tiny()),
        reward_funcs=[Reward(source, name="ours", **options), witness],
        args=settings,
        train_dataset=datasets.Dataset.from_list(rows),
    )
    trainer.train()
    means = [line.get("rewards/ours/mean") for line in trainer.state.log_history[:2]]
    assert_close(means, expected)
