"""What each route of `jaxrm serve` answers, against `jaxrm score` and stock `transformers`."""

import base64
import shutil

import numpy as np
import pytest
from scipy import special

import jaxrm
from tests.inference import references
from tests.inference.references import CHAT, stock, stock_logits, stock_scores
from tests.inference.servers import engine_of, post, serving


@pytest.fixture(scope="module")
def client(run):
    with serving(engine_of(run, max_length=None)) as client:
        yield client


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_score_answers_as_the_command_does_for_every_sort_of_record(client, run):
    records = [
        {"text": "Hi there"},
        {"text": "long " * 99},
        {"messages": CHAT},
        {"prompt": CHAT[:1], "response": ""},
        {"prompt": "Hi", "responses": [" you", " me", 1.5]},
        {"prompt": "Hi", "chosen": " you", "rejected": " me"},
        {"prompt": "Hi", "steps": ["one", "two"]},
    ]
    scorer = jaxrm.Scorer(run, cpu_devices=1)
    together = post(client, "/score", {"records": records, "ids": True})["results"]
    for record, line in zip(records, together, strict=True):
        (expected,) = scorer.score([record], ids=True)
        assert line.keys() == expected.keys()
        for key, value in post(client, "/score", record).items():
            close([value, line[key]], [expected[key]] * 2)
        assert all(line[key] == expected[key] for key in line if key.endswith("input_ids"))
    close(
        [together[0]["score"], together[2]["score"]],
        stock_scores(run / "export", ["Hi there</s>", CHAT]),
    )
    assert post(client, "/score", {"records": []}) == {"results": []}


def test_rendered_text_gets_nothing_twice_and_the_terminator_once(client, run):
    """verl strips the BOS, OpenRLHF sends a rollout up to its EOS, and plain text may lack it."""
    chat = stock(run / "export")[1].apply_chat_template(CHAT, tokenize=False)
    texts = [chat, chat.removeprefix("<s>"), chat.rstrip(), "Hi", "<s>Hi", "Hi</s>"]
    expected = stock_scores(run / "export", [CHAT, "Hi</s>"]).repeat(3)
    reply = post(client, "/get_reward", {"query": texts, "prompts": texts, "labels": [None] * 6})
    assert reply.keys() == {"rewards", "scores", "extra_logs"}
    close([reply["rewards"], reply["scores"]], [expected] * 2)
    reply = post(client, "/classify", {"model": "any", "input": texts, "use_activation": False})
    close([entry["probs"][-1] for entry in reply["data"]], expected)
    reply = post(client, "/score", {"records": texts})
    close([line["score"] for line in reply["results"]], expected)


def test_classify_takes_and_gives_vllms_shapes(client, run):
    ids = stock(run / "export")[1].apply_chat_template(CHAT, return_dict=False)
    (logit,) = stock_scores(run / "export", [CHAT])
    for body in (
        {"messages": CHAT},
        {"input": ids},
        {"input": [ids], "truncate_prompt_tokens": -1},
    ):
        reply = post(client, "/classify", body)
        assert reply.keys() == {"id", "object", "created", "model", "data", "usage"}
        assert (reply["object"], reply["usage"]["prompt_tokens"]) == ("list", len(ids))
        probs = pytest.approx([special.expit(logit)], abs=1e-5)
        assert reply["data"] == [{"index": 0, "label": "score", "probs": probs, "num_classes": 1}]
    reply = post(client, "/classify", {"messages": CHAT, "add_generation_prompt": True})
    assert reply["usage"]["prompt_tokens"] == len(ids) + len("[assistant] ")


def test_a_process_model_on_a_mesh_gives_steps_and_tokens(step_rater):
    (record,) = references.solutions(1)
    steps, logits = references.stock_steps(step_rater, record), stock_logits(step_rater, "Hi you")
    engine = engine_of(step_rater, mesh="fsdp=2,tp=2", cpu_devices=4, max_length=64)
    with serving(engine) as client:
        line = post(client, "/score", record | {"reduce": "product"})
        close([*line["step_scores"], line["score"]], [*steps, steps.prod()])

        def pooled(**options):
            (entry,) = post(client, "/pooling", {"input": "Hi you"} | options)["data"]
            assert (entry["index"], entry["object"]) == (0, "pooling")
            return entry["data"]

        close(pooled(), logits.softmax(-1))
        close(pooled(task="token_classify", use_activation=False), logits)
        close(pooled(task="classify", use_activation=False), logits[-1])
        packed = base64.b64decode(pooled(encoding_format="base64", use_activation=False))
        close(np.frombuffer(packed, "<f4"), logits.ravel())
        (entry,) = post(client, "/classify", {"input": "Hi you"})["data"]
        assert entry["label"] == f"LABEL_{logits[-1].argmax()}"
        close(post(client, "/get_reward", {"query": ["Hi you"]})["rewards"], [entry["probs"][1]])


MISTAKES = [
    ("/score", b"{", 400, "not JSON"),
    ("/score", b"\xff", 400, "not JSON"),
    ("/score", b"[" * 100_000, 400, "not JSON"),
    ("/score", b"[]", 400, "JSON object"),
    ("/score", b'{"text": "\\ud800"}', 400, "UTF-8"),
    ("/score", {"body": "a"}, 400, "no known layout"),
    ("/score", {"records": ["a", {"text": {"a": 1}}]}, 400, "record 2: field 'text'"),
    ("/score", {"records": ["a", None]}, 400, "record 2"),
    ("/score", {"text": "a", "reduce": "max"}, 400, "'reduce'"),
    ("/score", {"records": ["a"] * 1025}, 413, "1,024 texts"),
    ("/score", {"records": [{"prompt": "a", "responses": ["b"] * 600}] * 2}, 413, "1,024 texts"),
    ("/score", {"prompt": "a" * 40_000, "responses": ["b"] * 101}, 413, "4,000,000 characters"),
    ("/score", {"text": "a" * 4_000_000}, 413, "4,000,000 bytes"),
    ("/get_reward", {"prompts": ["a"]}, 400, "'query'"),
    ("/get_reward", {"query": [None]}, 400, "'query.0'"),
    ("/score", {"records": [{"messages": CHAT}], "system": "Be kind."}, 400, "in each record"),
    ("/classify", {}, 400, "either"),
    ("/classify", {"input": []}, 400, "'input'"),
    ("/classify", {"input": ["a", 1]}, 400, "'input'"),
    ("/classify", {"input": [263]}, 400, "0 to 262"),
    ("/classify", {"input": [[1], [-1]]}, 400, "0 to 262"),
    ("/classify", {"input": [1] * 129}, 413, "limit of 128"),
    ("/classify", {"input": "abc", "truncate_prompt_tokens": 2}, 400, "--max-length"),
    ("/classify", {"messages": CHAT, "chat_template": "{{ 1 }}"}, 400, "'chat_template'"),
    ("/classify", {"input": "a", "activation": False}, 400, "'use_activation'"),
    ("/pooling", {"input": "a", "softmax": False}, 400, "'use_activation'"),
    ("/pooling", {"input": "a", "task": "embed"}, 400, "'task'"),
]


def test_a_mistake_gets_a_status_and_its_cause(client):
    for path, body, status, cause in MISTAKES:
        response = client.post(path, **{"content" if isinstance(body, bytes) else "json": body})
        assert (response.status_code, cause in response.text) == (status, True), response.text
        assert response.json()["error"]["code"] == status
    of_unknown_length = (b" " * 100_000 for _ in range(50))
    assert client.post("/score", content=of_unknown_length).status_code == 413
    assert post(client, "/score", {"text": "a"}).keys() == {"score"}


def test_a_column_that_goes_unused_is_refused_or_logged_once(client, caplog):
    record = {"prompt": "Hi", "response": " you"}
    assert client.post("/score", json=record | {"context": "A greeting."}).status_code == 400
    for _ in range(2):
        post(client, "/score", record | {"query": "A greeting."})
    assert caplog.text.count("The column 'query' does not reach the model") == 1


def test_a_chats_tools_reach_the_model_on_vllms_routes(stranger, tmp_path):
    template = shutil.copytree(stranger, tmp_path / "model") / "chat_template.jinja"
    template.write_text("{{ tools | tojson }}" + template.read_text())
    body = {"messages": CHAT, "tools": [{"type": "function", "function": {"name": "add"}}]}
    with serving(engine_of(template.parent)) as client:
        (entry,) = post(client, "/classify", body | {"use_activation": False})["data"]
    model, tokenizer = stock(template.parent)
    ids = tokenizer.apply_chat_template(CHAT, tools=body["tools"], return_tensors="pt")
    close(entry["probs"], model(**ids).logits[0].tolist())
