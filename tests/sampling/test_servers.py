"""A policy behind a URL: llama.cpp's server, and a mock for what goes wrong."""

import contextlib
import http.server
import json
import shutil
import socket
import subprocess
import threading
import time

import pytest

import jaxrm
from tests.sampling import gguf_files


@pytest.fixture(scope="module")
def llama_cpp(speller, tmp_path_factory):
    if not shutil.which("llama-server"):
        pytest.skip("llama.cpp's llama-server is not installed")
    gguf_files.save(speller, path := tmp_path_factory.mktemp("gguf") / "model.gguf")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --api-key secret --offline -t 1 -np 2 -c 512".split()
    with (
        subprocess.Popen(["llama-server", "-m", path, *flags]) as process,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("OPENAI_API_KEY", "secret")
        yield f"http://127.0.0.1:{port}"
        process.kill()


def test_llama_cpp_gives_the_greedy_text_of_the_model(llama_cpp, speller):
    records = ["One?", {"messages": [{"role": "user", "content": "Two?"}]}]
    options = {"max_new_tokens": 8, "logprobs": True}
    ours = jaxrm.Generator(speller, cpu_devices=1).generate(records, **options)
    theirs = jaxrm.Generator(llama_cpp, tokenizer=speller, timeout=60).generate(records, **options)
    assert theirs == [x | {"logprobs": pytest.approx(x["logprobs"], abs=0.02)} for x in ours]


def test_llama_cpp_samples_by_the_seed_and_stops(llama_cpp):
    server, options = jaxrm.Generator(llama_cpp + "/v1", timeout=60), {"n": 6, "temperature": 1}
    (line,) = server.generate(["One?"], **options)
    assert len(set(line["texts"])) > 3
    (cut,) = server.generate(["One?"], stop="b", batch_size=1, **options)
    assert cut["texts"] == [text.partition("b")[0] for text in line["texts"]] != line["texts"]


def test_a_search_takes_its_steps_from_llama_cpp(llama_cpp, speller, tiny):
    policies = jaxrm.Generator(speller, cpu_devices=1), jaxrm.Generator(llama_cpp, timeout=60)
    scorer, records = jaxrm.Scorer(tiny("llama", "sequence"), cpu_devices=1), [{"question": "One?"}]
    text = policies[0].generate(["One?\n"], max_new_tokens=8)[0]["text"]
    options = {"method": "beam", "samples": 1, "temperature": 0, "max_new_tokens": 8}
    ours, theirs = (
        jaxrm.search(policy, scorer, records, step_separator=text[0], **options)
        for policy in policies
    )
    assert (theirs, ours[0]["response"], text.count(text[0]) > 1) == (ours, text, True)
    options |= {"samples": 4, "temperature": 1, "max_new_tokens": 100, "step_separator": "e"}
    assert "cut" not in jaxrm.search(policies[1], scorer, records, **options)[0]


def test_llama_cpp_refuses_a_wrong_key(llama_cpp, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "wrong")
    with pytest.raises(jaxrm.UserError, match="401"):
        jaxrm.Generator(llama_cpp, timeout=60).generate(["One?"])


@contextlib.contextmanager
def mock(answer, models=("only",)):
    """`answer` is from a request's body to a status and a reply."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, {"data": [{"id": name} for name in models]})

        def do_POST(self):
            self.reply(*answer(json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

        def reply(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_requests_are_bounded_and_tried_again():
    seen, open_now, most = set(), [], []

    def answer(body):
        open_now.append(1)
        most.append(len(open_now))
        time.sleep(0.05)
        open_now.pop()
        if body["seed"] not in seen:
            seen.add(body["seed"])
            return (429, 500, 503)[len(seen) % 3], {}
        return 200, {"choices": [{"text": body["prompt"].upper(), "finish_reason": "stop"}]}

    with mock(answer) as url:
        lines = jaxrm.Generator(url).generate(list("abcd"), n=2, batch_size=3)
    assert [line["texts"] for line in lines] == [[letter] * 2 for letter in "ABCD"]
    assert (len(most), 1 < max(most) <= 3) == (16, True)


@pytest.mark.parametrize(
    ("reply", "error", "message"),
    [
        ((400, "too long"), jaxrm.UserError, "400.*too long"),
        ((503, "busy"), jaxrm.RunError, "gave no text in 0.5 s"),
        ((200, {}), jaxrm.RunError, "unknown form"),
        ((200, {"choices": [{"text": "a", "finish_reason": "abort"}]}), jaxrm.RunError, "abort"),
    ],
)
def test_a_servers_fault_is_no_sample(reply, error, message):
    with mock(lambda body: reply) as url, pytest.raises(error, match=message):
        jaxrm.Generator(url, timeout=0.5).generate(["a"])


def test_what_a_server_lacks_is_named():
    with mock(None, models=("a", "b")) as url:
        for record, options, message in [
            ("a", {}, "--served-model"),
            ("a", {"ids": True}, "--ids needs"),
            ({"messages": [{"role": "user", "content": "a"}]}, {}, "--tokenizer"),
        ]:
            with pytest.raises(jaxrm.UserError, match=message):
                jaxrm.Generator(url).generate([record], **options)
