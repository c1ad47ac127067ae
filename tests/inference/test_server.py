"""`jaxrm serve` with many requests at once: merging, limits, faults, starting and stopping."""

import concurrent.futures
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading

import httpx
import jax
import numpy as np
import pytest

from jaxrm.data.example import Example, Text
from jaxrm.forest.readouts import Readouts
from jaxrm.server import admission, batcher
from tests import runs
from tests.inference.references import some_texts, stock, stock_scores
from tests.inference.servers import client_of, engine_of, metric, post, serving, wait_until

LIMITS = {"max_queue": 64, "max_request_bytes": 10_000, "max_queue_bytes": 100_000}


@pytest.fixture(scope="module")
def client(stranger):
    with serving(engine_of(stranger), **LIMITS) as client:
        yield client


@contextlib.contextmanager
def stalled(client):
    """No batch ends inside. Gives a way to send requests, and the batches that have started."""
    inner, go, batches = client.server.service.batcher, threading.Event(), []

    def compute(jobs, compute=inner._compute):
        batches.append(jobs)
        go.wait()
        return compute(jobs)

    wait_until(lambda: not inner._running_tokens)
    inner._compute = compute
    with concurrent.futures.ThreadPoolExecutor(128) as clients:
        try:
            yield lambda body: clients.submit(client.post, "/score", json=body), batches
        finally:
            del inner._compute
            go.set()


@contextlib.contextmanager
def queued(client, bodies):
    """Requests that wait together behind a busy model. The list fills with their responses."""
    inner, responses = client.server.service.batcher, []
    with stalled(client) as (send, batches):
        send({"text": "x"})
        wait_until(lambda: len(batches) == 1)
        send({"text": "x"})
        wait_until(lambda: len(batches) == 2)
        sent = list(map(send, bodies))
        wait_until(lambda: len(inner._waiting) + sum(s.done() for s in sent) == len(bodies))
        yield responses
    responses += [each.result() for each in sent]


def test_64_clients_get_their_own_answers_among_bad_requests(client, stranger):
    texts = some_texts(256)
    bad = [(b'{"text": ', 400), (b'{"text": []}', 400), (b" " * 50_000, 413)]

    def one_client(number):
        found = []
        for turn in range(0, 256, 64):
            found.append(post(client, "/score", {"text": texts[turn + number]})["score"])
            body, status = bad[(number + turn) % 3]
            assert client.post("/score", content=body).status_code == status
        return found

    with concurrent.futures.ThreadPoolExecutor(64) as clients:
        found = np.array(list(clients.map(one_client, range(64))))
    np.testing.assert_allclose(found.T.ravel(), stock_scores(stranger, texts), atol=1e-5)
    assert metric(client, "jaxrm_requests_total", route="/score", status="413") >= 85
    assert metric(client, "jaxrm_open_requests") == metric(client, "jaxrm_open_bytes") == 0


def test_rollouts_in_separate_requests_compute_their_prompt_once(client, stranger):
    prompts = [letter * 150 for letter in "ab"]
    texts = [prompt + str(number) * 5 for number in range(8) for prompt in prompts]
    names = "jaxrm_text_tokens_total", "jaxrm_computed_tokens_total"
    before = np.array([metric(client, name) for name in names])
    with queued(client, [{"text": text} for text in texts]) as responses:
        pass
    grown = [metric(client, name) for name in names] - before - 2 * len(["<s>", "x"])
    assert grown.tolist() == [16 * 156, 2 * (151 + 8 * 5)]
    found = [response.json()["score"] for response in responses]
    np.testing.assert_allclose(found, stock_scores(stranger, texts), atol=1e-5)


def test_a_full_batch_still_takes_the_rest_of_its_groups():
    def job(prompt, reply):
        ids = np.int32([prompt] * 90 + [reply] * 10)
        chunk = batcher.Chunk([Readouts(Example((Text(ids),)))], len(ids))
        return batcher._Job(chunk, concurrent.futures.Future())

    waiting = [job(prompt, reply) for reply in (7, 8, 9) for prompt in range(4)]
    assert batcher._choose(waiting, budget=200) == ([0, 1, 4, 5, 8, 9], 240)


def test_the_next_batch_starts_beside_the_running_one_once_it_is_as_large(client):
    inner = client.server.service.batcher
    with stalled(client) as (send, batches):
        sent = [send({"text": "a" * 50})]
        wait_until(lambda: len(batches) == 1)
        sent.append(send({"text": "b" * 30}))
        wait_until(lambda: inner._waiting)
        sent.append(send({"text": "c" * 30}))
        wait_until(lambda: len(batches) == 2)
    assert list(map(len, batches)) == [1, 2]
    assert [each.result().status_code for each in sent] == [200] * 3


def test_a_batch_fills_a_shape_and_leaves_the_rest_for_the_next(client):
    """Five texts of 31 tokens would take a row of 192. Four fill one of 128."""
    inner, sizes = client.server.service.batcher, []
    with queued(client, [{"text": letter * 30} for letter in "abcde"]):
        inner._answer = lambda jobs, then=inner._answer: (sizes.append(len(jobs)), then(jobs))
    del inner._answer
    assert sorted(sizes) == [1, 4]


@pytest.mark.parametrize(("count", "size", "cause"), [(70, 1, "are open"), (12, 9000, "bytes")])
def test_a_full_queue_answers_429_and_loses_nothing_it_took(client, count, size, cause):
    with queued(client, [{"text": "a" * size}] * count) as responses:
        assert metric(client, "jaxrm_open_bytes") <= LIMITS["max_queue_bytes"]
    taken = [response.json()["score"] for response in responses if response.status_code == 200]
    refused = [response for response in responses if response.status_code == 429]
    assert len(taken) + len(refused) == count
    assert len(taken) == 62 if size == 1 else 0 < len(taken) < 10
    assert np.ptp(taken) < 1e-5
    assert all(cause in each.text and each.headers["retry-after"] == "1" for each in refused)


def test_a_text_that_overflows_fails_alone(client, stranger, monkeypatch):
    weights, bang = client.server.service._engine.weights, stock(stranger)[1].encode("!")[-1]
    table = weights["decoder.embed"]
    broken = np.array(table)
    broken[bang] = np.inf
    monkeypatch.setitem(weights, "decoder.embed", jax.device_put(broken, table.sharding))
    with queued(client, [{"text": text} for text in ("one", "two!", "three")]) as responses:
        pass
    assert [response.status_code for response in responses] == [200, 500, 200]
    assert "not finite" in responses[1].text
    found = [response.json()["score"] for response in responses[::2]]
    np.testing.assert_allclose(found, stock_scores(stranger, ["one", "three"]), atol=1e-5)


def test_a_request_that_breaks_its_batch_fails_alone(client, monkeypatch):
    forward = client.server.service.batcher._forward

    def fragile(items, pack=forward.pack):
        if any(len(item.example.texts[0].ids) == 14 for item in items):
            raise RuntimeError("a secret")
        return pack(items)

    monkeypatch.setattr(forward, "pack", fragile)
    with queued(client, [{"text": "a" * size} for size in (12, 13, 14)]) as responses:
        pass
    assert [response.status_code for response in responses] == [200, 500, 200]
    assert "secret" not in responses[1].text


def half_sent(url):
    """A connection whose request still lacks the end of its body: `"}`."""
    connection = socket.create_connection((url.host, url.port), timeout=120)
    connection.sendall(b"POST /score HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer sesame\r\n")
    connection.sendall(b'Content-Length: 13\r\n\r\n{"text": "a')
    return connection


def test_a_client_that_stalls_or_leaves_gives_up_its_place(client, monkeypatch):
    with half_sent(client.base_url):
        wait_until(lambda: metric(client, "jaxrm_open_requests") == 1)
    wait_until(lambda: metric(client, "jaxrm_open_requests") == 0)
    monkeypatch.setattr(admission, "BODY_SECONDS", 0.1)
    with half_sent(client.base_url) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_health_says_503_until_the_model_is_ready(stranger, monkeypatch):
    go = threading.Event()

    def late(self, when_ready, run=batcher.Batcher.run):
        go.wait(60)
        run(self, when_ready)

    monkeypatch.setattr(batcher.Batcher, "run", late)
    with serving(engine_of(stranger), wait=False) as client:
        statuses = client.get("/health").status_code, client.post("/score", json={}).status_code
        go.set()
        assert statuses == (503, 503)
        wait_until(lambda: client.get("/health").status_code == 200)


def test_mistakes_are_named_before_serving(client, tiny, stranger, capsys):
    mistakes = {
        "should be one token": (tiny("llama"), "--port", 0, "--verdict-tokens", "No", "Yes"),
        "Address already in use": (stranger, "--port", client.base_url.port),
        "--max-queue must be at least 1": (stranger, "--port", 0, "--max-queue", 0),
        "--port must be at most 65535": (stranger, "--port", 65536),
    }
    for message, argv in mistakes.items():
        status, _, err = runs.command(capsys, "serve", *argv, "--cpu-devices", 1)
        assert (status, message in err) == (2, True), err


def test_the_command_asks_for_its_key_and_finishes_its_work_on_sigterm(stranger):
    command = [sys.executable, "-m", "jaxrm", "serve", stranger, "--port", "0"]
    command += ["--cpu-devices", "1", "--max-length", "64", "--row-tokens", "64"]
    environment = os.environ | {"JAXRM_API_KEY": "sesame"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as child:
        try:
            url = next(line for line in child.stderr if line.startswith("Ready")).split()[-1]
            assert url.startswith("http://127.0.0.1:")
            with client_of(url) as client:
                assert client.get("/health").json()["status"] == "ready"
                for key in ("", "Bearer sesam", "Basic sesame"):
                    client.headers["Authorization"] = key
                    assert client.post("/score", json={"text": "a"}).status_code == 401
                    assert client.get("/metrics").status_code == 401
                client.headers["Authorization"] = "Bearer sesame"

                def is_closed():
                    with contextlib.suppress(httpx.TransportError):
                        return not client.get("/health")
                    return True

                with half_sent(client.base_url) as accepted:
                    wait_until(lambda: metric(client, "jaxrm_open_requests") == 1)
                    child.send_signal(signal.SIGTERM)
                    wait_until(is_closed)
                    accepted.sendall(b'"}')
                    reply = accepted.makefile().read()
            score = float(reply.rpartition(" ")[2].rstrip("}"))
            assert score == pytest.approx(stock_scores(stranger, ["a"])[0], abs=1e-5)
            assert child.wait(60) == 128 + signal.SIGTERM
            assert "Traceback" not in child.stderr.read()
        finally:
            child.kill()
